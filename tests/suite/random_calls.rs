//! Seeded random calls with injected failures, against a model of the counters and the pool's validator.

use memres::conformance::Stamped;
use memres::sim::{Call, Config, Fault};
use memres::{Capabilities, Error, Gate, Graph, Limit, MemoryResource, Pool, Statistics, Stream, code};

use crate::support::*;

const CAPACITY: usize = 192 * MIB;

#[derive(Debug, Default, PartialEq)]
struct Model {
    bytes: usize,
    peak_bytes: usize,
    total_bytes: u64,
    count: usize,
    peak_count: usize,
    total_count: u64,
}

fn run(seed: u64, description: &str) {
    let mut random = fastrand::Rng::with_seed(seed);
    let capabilities = Capabilities { virtual_memory: seed % 4 != 3, ..Capabilities::ALL };
    let rig = Rig::simulated(Config { seed, capacity: CAPACITY, capabilities, ..Config::default() });
    let resource = rig.stack(description);
    let mut streams = Vec::from(rig.streams::<3>());
    streams.extend([rig.device.legacy_stream(), rig.device.per_thread_stream()]);
    let mut live: Vec<(Stamped, usize, Stream)> = Vec::new();
    let mut graphs: Vec<Graph> = Vec::new();
    let [launching] = rig.streams();
    let mut model = Model::default();
    let count = |change: isize, model: &mut Model| {
        model.bytes = model.bytes.checked_add_signed(change).unwrap();
        model.count = model.count.checked_add_signed(change.signum()).unwrap();
        model.total_bytes += change.max(0) as u64;
        model.total_count += u64::from(change > 0);
        (model.peak_bytes, model.peak_count) = (model.peak_bytes.max(model.bytes), model.peak_count.max(model.count));
    };
    // The test's own waits must succeed, so faults strike only within the resource's calls.
    let with_faults = |call: &mut dyn FnMut()| {
        for call in [Call::Map, Call::Allocate] {
            rig.simulator().inject(Fault::new(call, code::OUT_OF_MEMORY).with_probability(0.1));
        }
        for call in [Call::Map, Call::Unmap, Call::Reserve, Call::Record, Call::Query, Call::StreamWait, Call::HostWait]
        {
            rig.simulator().inject(Fault::new(call, code::UNKNOWN).with_probability(0.05));
        }
        call();
        rig.simulator().heal();
    };

    for step in 0..500 {
        let stream = streams[random.usize(..streams.len())].clone();
        let most = 1 << random.usize(6..=26);
        let bytes = random.usize(1..=most);
        match random.u8(..100) {
            // SAFETY: the resource outlives every block in `live`.
            0..50 => with_faults(&mut || match unsafe { rig.probe.allocate(&resource, bytes, &stream) } {
                Ok(block) => {
                    count(bytes as isize, &mut model);
                    live.push((block, bytes, stream.clone()));
                }
                Err(error) => assert!(matches!(error, Error::OutOfMemory(_) | Error::Driver(_)), "{error}"),
            }),
            50..93 if !live.is_empty() => {
                let (block, bytes, filled_on) = live.swap_remove(random.usize(..live.len()));
                let stream = if random.bool() { filled_on.clone() } else { stream };
                stream.wait(&filled_on.fence()).unwrap();
                let mut block = Some(block);
                with_faults(&mut || rig.free(&resource, block.take().unwrap(), &stream));
                count(-(bytes as isize), &mut model);
            }
            93..95 => streams[random.usize(..3)] = rig.device.new_stream().unwrap(),
            95 => with_faults(&mut || drop(resource.trim())),
            96..98 => {
                let captured = &streams[0];
                if let Ok((graph, _)) = captured.capture(|| rig.probe.cycle(&resource, bytes, captured)) {
                    [bytes as isize, -(bytes as isize)].into_iter().for_each(|change| count(change, &mut model));
                    // SAFETY: the graph uses only a block of its own, and all graphs run on `launching`.
                    unsafe { graph.launch(&launching) }.unwrap();
                    graphs.push(graph);
                }
            }
            // SAFETY: the same.
            _ if !graphs.is_empty() => unsafe { graphs.swap_remove(0).launch(&launching) }.unwrap(),
            _ => stream.stall().map(Gate::open).unwrap(),
        }
        let place = format!("{description}, seed {seed}, step {step}");
        resource.find::<Pool>().unwrap().validate().unwrap_or_else(|error| panic!("{place}: {error}"));
        let counts = resource.find::<Statistics>().unwrap().snapshot();
        let (bytes, count) = (counts.current_bytes as usize, counts.current_count as usize);
        let memres::Snapshot { peak_bytes, total_bytes, peak_count, total_count, .. } = counts;
        assert_eq!(Model { bytes, peak_bytes, total_bytes, count, peak_count, total_count }, model, "{place}");
        assert_eq!(resource.find::<Limit>().unwrap().used_bytes(), model.bytes, "{place}");
        let padded: usize = live.iter().map(|entry| entry.1.next_multiple_of(256)).sum();
        let usage = resource.usage();
        assert_eq!((usage.live, usage.held()), (padded, resource.reserved_bytes()), "{place}");
    }
    live.into_iter().for_each(|(block, _, stream)| rig.free(&resource, block, &stream));
    drop(graphs);
    rig.verify();
    resource.trim().unwrap();
    assert_eq!((resource.reserved_bytes(), rig.device.free_memory().unwrap()), (0, CAPACITY), "seed {seed}");
}

#[test]
fn a_device_pool_matches_the_model() {
    (0..40).for_each(|seed| run(seed, "stats(limit(pool(device), max=180MiB))"));
}

#[test]
fn a_device_pool_that_always_waits_matches_the_model() {
    (40..60).for_each(|seed| run(seed, "stats(limit(pool(device, max_pending=0, initial=9MiB, max=150MB), max=1GiB))"));
}

#[test]
fn a_pinned_pool_matches_the_model() {
    (60..64).for_each(|seed| run(seed, "stats(limit(pool(pinned, max=64MiB), max=1GiB))"));
}
