//! Replay on resources of memres and of its users.

use std::alloc::Layout;
use std::assert_matches;
use std::sync::{Arc, Mutex};

use memres::sim::Config;
use memres::{Block, Device, DeviceResource, Logging, MemoryKind, MemoryResource, Pool, Statistics, Stream};
use memres_trace::{Ballast, Pattern, PatternError, Replay, ReplayError, StreamKind, Trace, Workload};

fn generated(pattern: &str) -> Workload {
    pattern.parse::<Pattern>().unwrap().generate()
}

fn logged(rows: impl IntoIterator<Item = String>) -> Workload {
    Trace::read(rows.into_iter().collect::<String>().as_bytes()).unwrap().workload().clone()
}

/// Each of three threads frees what the one before it allocated, on its own default stream.
fn relay() -> Workload {
    logged((1..=300).map(|n| {
        let (from, to, size) = (n % 3, (n + 1) % 3, n * 10_000);
        format!("{from},00:00:00.0,allocate,0x10,{size},0x2\n{to},00:00:00.0,free,0x10,{size},0x2\n")
    }))
}

fn small_device(capacity: usize) -> Device {
    Device::simulated_with(Config { capacity, ..Config::default() })
}

#[test]
fn a_resource_sees_exactly_the_workload() {
    let device = Device::simulated();
    for workload in [generated("random:50:1e6"), generated("handoff:10:64KiB"), generated("threads:2"), relay()] {
        for make in [Replay::new, Replay::concurrent] {
            let counted = Statistics::new(Pool::new(DeviceResource::new(&device)).unwrap());
            let peak = make(&workload, &device).unwrap().peak(&counted).unwrap();
            let seen = counted.snapshot();
            assert_eq!((seen.total_count as usize, seen.current_count), (workload.allocations(), 0));
            assert!(peak.live_bytes <= seen.peak_bytes && seen.peak_bytes <= peak.reserved_bytes);
        }
    }
}

#[test]
fn the_log_of_a_replay_has_its_streams_and_its_peak() {
    let (device, folder) = (Device::simulated(), tempfile::tempdir().unwrap());
    let path = folder.path().join("log.csv");
    for kind in [StreamKind::Created, StreamKind::Legacy, StreamKind::PerThread] {
        let workload = generated("handoff:20:1e5").on_stream(kind);
        let log = Logging::to_file(Pool::new(DeviceResource::new(&device)).unwrap(), &path).unwrap();
        Replay::new(&workload, &device).unwrap().play(&log).unwrap();
        drop(log);
        assert!(Trace::open(&path).unwrap().workload() == &workload, "{kind:?}");
    }
}

#[test]
fn a_concurrent_replay_calls_from_each_of_the_logs_threads() {
    let (device, folder, workload) = (Device::simulated(), tempfile::tempdir().unwrap(), relay());
    let path = folder.path().join("log.csv");
    let log = Logging::to_file(DeviceResource::new(&device), &path).unwrap();
    Replay::concurrent(&workload, &device).unwrap().play(&log).unwrap();
    drop(log);
    let seen = Trace::open(&path).unwrap();
    assert_eq!((seen.events(), seen.workload().threads()), (600, 3));
    assert_eq!(seen.workload().streams(), [StreamKind::PerThread; 3]);
}

#[test]
fn running_out_stops_every_thread_and_leaves_nothing_allocated() {
    let (device, workload) = (small_device(2 << 20), relay());
    for make in [Replay::new, Replay::concurrent] {
        let counted = Statistics::new(DeviceResource::new(&device));
        assert!(make(&workload, &device).unwrap().measure(&counted).unwrap_err().is_out_of_memory());
        assert_eq!(counted.snapshot().current_count, 0);
    }
}

/// Hands a freed block to the next caller, whatever its stream.
struct Careless(Pool, Mutex<Vec<usize>>);

// SAFETY: it breaks the contract on purpose, with simulated memory only.
unsafe impl MemoryResource for Careless {
    fn kind(&self) -> MemoryKind {
        self.0.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> memres::Result<Block> {
        let fresh = || self.0.allocate(memres::layout(4 << 20)?, stream).map(|block| block.address());
        Ok(Block::new(self.1.lock().unwrap().pop().map_or_else(fresh, Ok)?, layout, self.kind()))
    }

    unsafe fn deallocate(&self, block: Block, _: &Stream) {
        self.1.lock().unwrap().push(block.address());
    }
}

#[test]
fn the_busy_pass_accepts_a_pool_and_catches_early_reuse() {
    let device = Device::simulated();
    let workload = logged((1..200).map(|n| format!("00:00:00.0,allocate,0x10,{n},7\n00:00:00.0,free,0x10,{n},8\n")));
    let (replay, pool) = (Replay::new(&workload, &device).unwrap(), Pool::new(DeviceResource::new(&device)).unwrap());
    assert_eq!(replay.busy(&pool).unwrap().peak_reserved_bytes, 2 << 20);
    assert_matches!(replay.busy(&Careless(pool, Mutex::default())), Err(ReplayError::Corrupted(_)));
    assert_matches!(replay.busy(&memres::HostResource::new()), Err(ReplayError::Unreachable(_)));
}

#[test]
fn no_more_managed_memory_is_asked_for_than_is_free() {
    let (device, workload) = (small_device(2 << 20), relay());
    let counted = Arc::new(Statistics::new(memres::stack("managed", &device).unwrap()));
    assert!(Replay::new(&workload, &device).unwrap().play(&counted).unwrap_err().is_out_of_memory());
    assert_eq!(counted.snapshot().total_count, 0);
}

#[test]
fn ballast_leaves_only_so_much_free_until_it_is_dropped() {
    let device = small_device(1 << 30);
    let ballast = Ballast::leaving_free(&device, 100 << 20).unwrap();
    assert_eq!(device.free_memory().unwrap(), 100 << 20);
    assert_matches!(Ballast::leaving_free(&device, 101 << 20), Err(ReplayError::NotFree { .. }));
    drop(ballast);
    assert_eq!(device.free_memory().unwrap(), 1 << 30);
}

#[test]
fn patterns_out_of_range_are_refused() {
    let error = |text: &str| text.parse::<Pattern>().unwrap_err();
    assert_eq!(error("random:5"), PatternError::Unknown);
    assert_eq!([error("random:5:nan"), error("handoff:5:1e30")], [PatternError::Size, PatternError::Size]);
    assert!(matches!(
        [error("threads:0"), error("random:99999999999:1e6")],
        [PatternError::Count(..), PatternError::Count(..)]
    ));
}
