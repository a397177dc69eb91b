pub use std::assert_matches;
use std::time::Duration;

use memres::conformance::{Probe, Stall, Stamped};
use memres::sim::{Config, Simulator};
use memres::{AnyResource, AsViewMut, Block, Current, Device, DeviceBuffer, HostBuffer, MemoryResource, Pod, Stream};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Defines tests that run with a `Rig` on the simulated device, under several seeds, and on a GPU.
macro_rules! on_both_back_ends {
    ($(fn $name:ident($rig:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn run($rig: &Rig) {
                $body
                $rig.verify();
            }

            #[test]
            fn simulated() {
                (0..4).for_each(|seed| run(&Rig::simulated(memres::sim::Config { seed, ..Default::default() })));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                run(&Rig::gpu());
            }
        }
    )*};
}

/// Defines the conformance tests of stacks.
macro_rules! stacks {
    ($($name:ident: $description:literal,)*) => {$(
        memres::conformance_tests!($name, |device| memres::stack($description, device));
    )*};
}

/// A device and a probe, with calls that unwrap. The tests keep the promises that these calls leave unchecked.
pub struct Rig {
    pub device: Device,
    pub probe: Probe,
    pub seed: u64,
}

impl Rig {
    pub fn on(device: Device) -> Self {
        Self { probe: Probe::new(&device).unwrap(), device, seed: 0 }
    }

    pub fn gpu() -> Self {
        Self::on(Device::cuda(0).expect("the GPU tests were asked for"))
    }

    pub fn simulated(config: Config) -> Self {
        Self { seed: config.seed, ..Self::on(Device::simulated_with(config)) }
    }

    pub fn with_capacity(capacity: usize) -> Self {
        Self::simulated(Config { capacity, ..Config::default() })
    }

    pub fn simulator(&self) -> &Simulator {
        self.device.simulator().unwrap()
    }

    pub fn stack(&self, description: &str) -> AnyResource {
        memres::stack(description, &self.device).unwrap_or_else(|error| panic!("{description}: {error}"))
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.device.new_stream().unwrap())
    }

    #[track_caller]
    pub fn allocate(&self, resource: &dyn MemoryResource, bytes: usize, stream: &Stream) -> Stamped {
        // SAFETY: the tests keep a resource until its blocks are freed or filled.
        unsafe { self.probe.allocate(resource, bytes, stream) }.unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn free(&self, resource: &dyn MemoryResource, block: Stamped, stream: &Stream) {
        // SAFETY: the tests free a block to its own resource, on a stream that is ordered after its uses.
        unsafe { self.probe.free(resource, block, stream) }.unwrap();
    }

    #[track_caller]
    pub fn cycle(&self, resource: &dyn MemoryResource, bytes: usize, stream: &Stream) -> usize {
        self.probe.cycle(resource, bytes, stream).unwrap_or_else(|error| panic!("{error}"))
    }

    #[track_caller]
    pub fn verify(&self) {
        self.probe.verify().unwrap_or_else(|error| panic!("{error}"));
    }
}

/// A stall that nothing is expected to wait for. It ends by itself only so that a failing test does not hang.
pub fn stall(stream: &Stream) -> Stall {
    Stall::new(stream, Duration::from_secs(10)).unwrap()
}

/// A stall that something is expected to wait for.
pub fn brief_stall(stream: &Stream) -> Stall {
    Stall::new(stream, Duration::from_millis(60)).unwrap()
}

/// Allocates without touching the memory.
pub fn take(resource: &dyn MemoryResource, bytes: usize, stream: &Stream) -> memres::Result<Block> {
    resource.allocate(memres::layout(bytes)?, stream)
}

pub fn give(resource: &dyn MemoryResource, block: Block, stream: &Stream) {
    // SAFETY: the tests give back live blocks whose uses are ordered before `stream`, or test a layer that checks that.
    unsafe { resource.deallocate(block, stream) }
}

/// For what a GPU's driver, or the thread that runs deferred frees, does in its own time.
pub fn eventually(holds: impl Fn() -> bool) -> bool {
    (0..1000).any(|_| {
        holds() || {
            std::thread::sleep(Duration::from_millis(5));
            false
        }
    })
}

/// Runs `in_child` in a forked child of a process that has only this test's threads, and expects true of it.
#[cfg(unix)]
pub fn holds_in_forked_child(in_child: impl FnOnce() -> bool) {
    // SAFETY: the child has this thread alone, and exits without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(10) };
        // SAFETY: it only ends the process.
        unsafe {
            libc::_exit(i32::from(!std::panic::catch_unwind(std::panic::AssertUnwindSafe(in_child)).unwrap_or(false)))
        };
    }
    let mut status = -1;
    // SAFETY: `status` is valid to write.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
}

/// A number from the environment, which scales a test.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Bytes that differ from place to place and from seed to seed.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The places where elements can be. A buffer is a `DeviceBuffer`; the others on the host are lent by host code.
pub const KINDS: [&str; 6] = ["pageable", "pinned", "managed", "device", "pinned buffer", "managed buffer"];

impl Rig {
    pub fn holding<T: Pod>(&self, kind: &str, data: &[T], stream: &Stream) -> Box<dyn AsViewMut<T>> {
        match kind {
            "pageable" => Box::new(data.to_vec()),
            "pinned" => Box::new(HostBuffer::from_slice(data, &self.device).unwrap()),
            "managed" => Box::new(HostBuffer::from_slice_in(data, self.stack(kind)).unwrap()),
            "device" => Box::new(DeviceBuffer::from_slice(data, stream).unwrap()),
            "pinned buffer" => Box::new(
                DeviceBuffer::from_slice_in(data, stream, Current::pinned(&self.device).get().unwrap()).unwrap(),
            ),
            _ => Box::new(DeviceBuffer::from_slice_in(data, stream, self.stack("managed")).unwrap()),
        }
    }
}

/// Dense and strided copies from the first device to the second, for each pair of resources and on either's stream.
pub fn copy_between(rigs: &[Rig; 2]) {
    let descriptions = ["pool(device)", "device", "async", "pinned", "managed"];
    let (streams, data) = (rigs.each_ref().map(|rig| rig.device.new_stream().unwrap()), pattern(64 * 64, 1));
    for (from, to) in descriptions.into_iter().flat_map(|from| descriptions.map(|to| (from, to))) {
        for stream in &streams {
            let source = DeviceBuffer::from_slice_in(&data, &streams[0], rigs[0].stack(from)).unwrap();
            let mut target = DeviceBuffer::<u8>::zeroed_in(data.len(), &streams[1], rigs[1].stack(to)).unwrap();
            memres::copy(&source, &mut target, stream).unwrap();
            assert!(target.to_vec(&streams[1]).unwrap() == data, "{from} to {to}");
            memres::copy(&source.view([64, 64]).unwrap().transpose(), &mut target.view_mut([64, 64]).unwrap(), stream)
                .unwrap();
            assert!(
                target.view([64, 64]).unwrap().transpose().to_vec(&streams[0]).unwrap() == data,
                "{from} to {to}, transposed"
            );
        }
    }
    rigs.iter().for_each(Rig::verify);
}

pub fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}
