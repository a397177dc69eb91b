//! Exits, forks, fatal errors and other threads' captures, for every kind of layer.

use std::cell::RefCell;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use memres::conformance::Stall;
use memres::cudarc::driver::{CudaContext, sys};
use memres::sim::{Call, Config, Fault};
use memres::{AnyResource, Block, Error, MemoryResource, Stream, code};
#[cfg(unix)]
use memres::{DeviceBuffer, DriverError};

use crate::support::*;

const STACKS: [&str; 9] = [
    "device",
    "async",
    "pool(device)",
    "arena(pinned, size=64MiB)",
    "bins(pool(device))",
    "bump(device, size=256MiB)",
    "guard(pool(device), quarantine=0)",
    "track(stats(align(prefetch(pool(managed)), to=4KiB)))",
    "fallback(fixed(device, block=1KiB), pool(async))",
];

/// Set, to the path of a log, for the run of a test that has a process to itself.
const CHILD_LOG: &str = "MEMRES_TEST_CHILD_LOG";

/// Runs the calling test again in a process of its own, where it does `work` with a logged pool. That process must end
/// well and quietly. Returns the number of rows in its log.
pub fn rows_logged_by_own_process(rig: fn() -> Rig, work: fn(Rig, AnyResource)) -> usize {
    if let Ok(path) = std::env::var(CHILD_LOG) {
        let rig = rig();
        let logged = rig.stack(&format!("log(pool(device), path='{path}')"));
        work(rig, logged);
        std::process::exit(0);
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let (path, mut command) = (folder.path().join("run.csv"), Command::new(std::env::current_exe().unwrap()));
    // An exit with work pending, and a forked child, leave memory behind on purpose.
    command.env("LSAN_OPTIONS", "detect_leaks=0");
    let output =
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD_LOG, &path).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    let log = std::fs::read_to_string(path).unwrap();
    assert!(log.ends_with('\n') && log.lines().all(|row| row.split(',').count() == 6));
    log.lines().count() - 1
}

/// Defines tests of `$work` in a process of its own, which must leave `$rows` rows in its log.
macro_rules! in_own_process {
    ($name:ident, $work:expr, $rows:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn simulated() {
                assert_eq!(rows_logged_by_own_process(|| Rig::simulated(Config::default()), $work), $rows);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                assert_eq!(rows_logged_by_own_process(Rig::gpu, $work), $rows);
            }
        }
    };
}

/// Allocates once more, and frees its block, as its thread ends.
struct Straggler(AnyResource, Option<Block>, Stream);

impl Drop for Straggler {
    fn drop(&mut self) {
        give(&self.0, take(&self.0, KIB, &Stream::NONE).unwrap(), &Stream::NONE);
        give(&self.0, self.1.take().unwrap(), &self.2);
    }
}

fn exit_with_work_pending(rig: Rig, logged: AnyResource) {
    static FOR_EVER: OnceLock<Vec<AnyResource>> = OnceLock::new();
    thread_local!(static STRAGGLERS: RefCell<Vec<Straggler>> = const { RefCell::new(Vec::new()) });
    let leave_stragglers = || {
        STRAGGLERS.with_borrow_mut(|stragglers| {
            for (resource, stream) in STACKS.map(|description| (rig.stack(description), rig.device.per_thread_stream()))
            {
                rig.cycle(&resource, MIB, &stream);
                stragglers.push(Straggler(resource.clone(), take(&resource, MIB, &stream).ok(), stream));
            }
        });
    };
    on_another_thread(leave_stragglers);
    leave_stragglers();
    let ([stream], statics) = (rig.streams(), FOR_EVER.get_or_init(|| STACKS.map(|text| rig.stack(text)).into()));
    let cycle_all = || statics.iter().chain([&logged]).for_each(|resource| _ = rig.cycle(resource, MIB, &stream));
    cycle_all();
    std::mem::forget(Stall::new(&stream, Duration::from_millis(300)).unwrap());
    cycle_all();
    (0..500).for_each(|_| give(&logged, take(&logged, KIB, &stream).unwrap(), &stream));
    std::mem::forget((rig, logged, stream));
}

in_own_process!(a_process_exits_with_pools_in_statics_and_thread_locals, exit_with_work_pending, 1004);

#[cfg(unix)]
fn fork_with_work_pending(rig: Rig, logged: AnyResource) {
    let [stream] = rig.streams();
    let resources: Vec<_> = STACKS.iter().map(|description| rig.stack(description)).chain([logged]).collect();
    let blocks: Vec<_> = resources.iter().map(|resource| rig.allocate(resource, MIB, &stream)).collect();
    let spares: Vec<_> = resources.iter().map(|resource| take(resource, MIB, &stream).unwrap()).collect();
    let upload = |resource: &AnyResource| DeviceBuffer::from_slice_in(&[7u8; 100], &stream, resource.clone()).unwrap();
    let buffers: Vec<_> = resources.iter().map(upload).collect();
    let gate = stream.stall().unwrap();
    // SAFETY: the child has this thread alone, and exits without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(10) };
        let listener = crate::debugging::Listener::default();
        let _listening = tracing::subscriber::set_default(listener.clone());
        let is_refused =
            |resource, bytes| matches!(take(resource, bytes, &stream), Err(Error::Driver(DriverError::Forked)));
        // The pools have room for the small block, and would have to grow for the large one.
        let all_refuse = resources.iter().all(|resource| is_refused(resource, 100) && is_refused(resource, MIB));
        resources.iter().zip(spares).for_each(|(resource, block)| give(resource, block, &stream));
        drop((buffers, resources, gate, stream, rig));
        let fresh = Rig::simulated(Config::default());
        fresh.cycle(&fresh.stack("stats(pool(device))"), MIB, &fresh.device.legacy_stream());
        std::process::exit(i32::from(!all_refuse) + 2 * i32::from(!listener.heard().is_empty()));
    }
    let mut status = -1;
    // SAFETY: `status` is valid to write.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    gate.open();
    assert!(buffers.into_iter().all(|buffer| buffer.to_vec(&stream).unwrap() == [7; 100]));
    for ((resource, block), spare) in resources.iter().zip(blocks).zip(spares) {
        rig.free(resource, block, &stream);
        give(resource, spare, &stream);
    }
    rig.verify();
}

#[cfg(unix)]
in_own_process!(a_forked_child_gets_clear_errors_and_leaves_its_parent_alone, fork_with_work_pending, 6);

#[cfg(unix)]
#[test]
fn a_forked_child_copies_without_its_parents_threads() {
    rows_logged_by_own_process(
        || Rig::simulated(Config::default()),
        |_, _| {
            let (data, mut target) = (pattern(4 * MIB, 1), vec![0; 4 * MIB]);
            memres::fill(&mut target, 1, &Stream::NONE).unwrap();
            holds_in_forked_child(|| memres::copy(&data, &mut target, &Stream::NONE).is_ok() && target == data);
        },
    );
}

#[cfg(unix)]
#[test]
fn a_forked_child_leaves_a_lenders_parked_blocks_alone() {
    rows_logged_by_own_process(
        || Rig::simulated(Config::default()),
        |rig, _| {
            let source = rig.stack("device");
            let lender = memres::Lender::new(source.clone());
            let block = take(&lender, MIB, &Stream::NONE).unwrap();
            lender.expose(block.address());
            give(&lender, block, &Stream::NONE);
            holds_in_forked_child(|| (drop(lender), source.usage().live).1 == MIB);
            assert_eq!(source.usage().live, 0);
        },
    );
}

#[test]
fn after_a_fatal_error_calls_return_it_and_nothing_hangs() {
    for description in STACKS {
        let rig = Rig::simulated(Config::default());
        let (resource, [a, b]) = (rig.stack(description), rig.streams());
        let _never_opened = a.stall().unwrap();
        rig.cycle(&resource, 4 * MIB, &a);
        let (live, pending) = (take(&resource, MIB, &a).unwrap(), a.fence());
        let outcome = std::thread::scope(|scope| {
            let waiter = scope.spawn(|| pending.wait());
            rig.simulator().inject(Fault::new(Call::Launch, code::ILLEGAL_ADDRESS));
            // SAFETY: the block is live, and the injected fault keeps the fill from running.
            unsafe { b.fill_raw(live.address(), 0, 1) }.unwrap_err();
            waiter.join().unwrap()
        });
        for outcome in [outcome, a.synchronize(), b.wait(&pending), rig.device.synchronize()] {
            assert_eq!(outcome.unwrap_err().code(), Some(code::ILLEGAL_ADDRESS), "{description}");
        }
        // Memory that a resource holds already is handed out with no call to the driver.
        match take(&resource, 32 * MIB, &b) {
            Ok(block) if description.starts_with("arena") || description.starts_with("bump") => {
                give(&resource, block, &b)
            }
            Err(Error::Driver(error)) if error.is_fatal() => {}
            other => panic!("{description}: {other:?}"),
        }
        give(&resource, live, &a);
        assert!(resource.trim().err().is_none_or(|error| matches!(error, Error::Driver(error) if error.is_fatal())));
    }
}

/// Has another thread use the resource, while `captured` is being captured.
fn work_beside_a_capture(rig: &Rig, resource: &AnyResource, captured: &Stream) {
    rig.cycle(resource, MIB, captured);
    let bystander = || {
        let [stream] = rig.streams();
        for bytes in [KIB, MIB, 8 * MIB] {
            rig.cycle(resource, bytes, &stream);
            stream.synchronize().unwrap();
        }
    };
    on_another_thread(bystander);
    rig.cycle(resource, KIB, captured);
}

on_both_back_ends! {
    fn allocating_while_another_thread_captures_breaks_neither(rig) {
        for description in STACKS {
            let (resource, [stream]) = (rig.stack(description), rig.streams());
            let work = || {
                work_beside_a_capture(rig, &resource, &stream);
                Ok::<_, Error>(())
            };
            let (graph, ()) = stream.capture(work).unwrap_or_else(|error| panic!("{description}: {error}"));
            // SAFETY: the graph uses only blocks that its capture allocated.
            unsafe { graph.launch(&stream) }.unwrap();
            rig.verify();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_layer_honours_a_global_capture_begun_through_cudarc() {
    let (rig, theirs) = (Rig::gpu(), CudaContext::new(0).unwrap().new_stream().unwrap());
    let stream = Stream::try_from(theirs.clone()).unwrap();
    for description in STACKS {
        let resource = rig.stack(description);
        theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        work_beside_a_capture(&rig, &resource, &stream);
        let graph = theirs.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        graph.unwrap_or_else(|error| panic!("{description}: {error}")).unwrap().launch().unwrap();
        rig.verify();
    }
}

#[test]
fn any_number_of_buffers_can_go_with_their_graph() {
    let rig = Rig::simulated(memres::sim::Config::default());
    let (source, [stream]) = (rig.stack("device"), rig.streams());
    let new_buffer = |_| memres::DeviceBuffer::<u8>::zeroed_in(8, &stream, source.clone());
    let mut buffers = (0..3000).map(new_buffer).collect::<Result<Vec<_>, _>>().unwrap();
    let (graph, ()) = stream.capture(|| buffers.iter_mut().try_for_each(|buffer| buffer.fill(1, &stream))).unwrap();
    drop((buffers, graph));
    // Too small a stack for frees that run inside each other.
    let small_stack = std::thread::Builder::new().stack_size(256 * KIB);
    std::thread::scope(|scope| small_stack.spawn_scoped(scope, || rig.device.synchronize()).unwrap().join())
        .unwrap()
        .unwrap();
    assert_eq!(source.reserved_bytes(), 0);
}
