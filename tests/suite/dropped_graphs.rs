//! The memory of a graph that is dropped while its runs are pending.

use std::sync::Arc;

use memres::sim::Config;
use memres::{AnyResource, DeviceBuffer, DriverError, Error, Graph, Lender, MemoryResource, Stream};

use crate::support::*;

/// Each has room for one block of 6 MiB.
const TIGHT: [&str; 6] = [
    "pool(device, max=8MiB)",
    "arena(device, size=8MiB)",
    "bump(device, size=8MiB)",
    "guard(pool(device, max=8MiB))",
    "limit(pool(device), max=8MiB)",
    "pool(pinned, max=8MiB)",
];

fn with_a_temporary(rig: &Rig, resource: &AnyResource, stream: &Stream) -> Graph {
    stream.capture(|| rig.probe.cycle(resource, 6 * MIB, stream)).unwrap().0
}

fn launch(graph: &Graph, stream: &Stream) {
    // SAFETY: each test's graph uses only memory that it keeps, and its runs do not overlap.
    unsafe { graph.launch(stream) }.unwrap();
}

on_both_back_ends! {
    fn a_request_waits_for_the_last_run(rig) {
        for description in TIGHT {
            let (resource, [captured, running]) = (rig.stack(description), rig.streams());
            let graph = with_a_temporary(rig, &resource, &captured);
            let _stalled = brief_stall(&running);
            launch(&graph, &running);
            drop(graph);
            rig.probe.cycle(&resource, 6 * MIB, &captured).expect(description);
            rig.verify();
        }
    }

    fn so_it_does_for_a_buffer_that_outlived_the_capture(rig) {
        for description in TIGHT {
            let (resource, [captured, running]) = (rig.stack(description), rig.streams());
            let new = || DeviceBuffer::<u8>::zeroed_in(6 * MIB, &captured, resource.clone());
            let (graph, buffer) = captured.capture(new).unwrap();
            let _stalled = brief_stall(&running);
            launch(&graph, &running);
            drop((buffer, graph));
            new().expect(description);
            assert!(running.is_idle().unwrap(), "{description}");
        }
    }

    fn one_trim_gives_all_of_it_back(rig) {
        for description in ["device", "async", "pinned", "pool(device)", "guard(pool(device))", "pool(pool(device))"] {
            let (resource, [captured, running]) = (rig.stack(description), rig.streams());
            let graph = with_a_temporary(rig, &resource, &captured);
            let _stalled = brief_stall(&running);
            launch(&graph, &running);
            drop(graph);
            assert_eq!(resource.trim().map(|_| resource.reserved_bytes()).unwrap(), 0, "{description}");
        }
    }

    fn it_is_kept_while_a_run_on_any_stream_is_pending(rig) {
        let (pool, streams) = (rig.stack("pool(device)"), rig.streams::<12>());
        let graph = with_a_temporary(rig, &pool, &streams[0]);
        let stalled = stall(&streams[0]);
        for pair in streams.windows(2) {
            launch(&graph, &pair[0]);
            pair[1].wait_for(&pair[0]).unwrap();
        }
        drop(graph);
        assert_eq!(pool.usage().pending, 6 * MIB);
        drop(stalled);
        streams[10].synchronize().unwrap();
        assert_eq!(pool.trim().unwrap(), 6 * MIB);
    }

    fn what_follows_its_last_run_is_not_waited_for(rig) {
        let (pool, [captured, running]) = (rig.stack("pool(device)"), rig.streams());
        let (graph, full) = (with_a_temporary(rig, &pool, &captured), rig.stack("limit(pool(device), max=1MiB)"));
        let _all = DeviceBuffer::<u8>::zeroed_in(MIB, &captured, full.clone()).unwrap();
        launch(&graph, &running);
        let stalled = stall(&running);
        drop(graph);
        assert!(take(&full, KIB, &captured).unwrap_err().is_out_of_memory() && !stalled.has_timed_out());
    }

    fn a_lender_that_is_dropped_during_a_capture_frees_its_blocks_after_their_work(rig) {
        for is_in_graph in [false, true] {
            let (pool, [stream, unknown]) = (rig.stack("pool(device, max=8MiB)"), rig.streams());
            let lender = Arc::new(Lender::new(pool.clone()));
            let mut buffer = DeviceBuffer::filled_in(6 * MIB, 1u8, &stream, lender.clone()).unwrap();
            let address = buffer.on(&stream).unwrap().address();
            lender.expose(address);
            stream.synchronize().unwrap();
            let _stalled = brief_stall(&unknown);
            // SAFETY: any stream may use an exposed block.
            unsafe { unknown.fill_raw(address, 2, KIB) }.unwrap();
            let drop_both = || {
                let filled = if is_in_graph { buffer.fill(3, &stream) } else { Ok(()) };
                filled.map(|()| drop((buffer, lender)))
            };
            drop(stream.capture(drop_both).unwrap());
            let next = DeviceBuffer::filled_in(6 * MIB, 4u8, &stream, pool.clone()).unwrap();
            assert!(unknown.is_idle().unwrap() && next.to_vec(&stream).unwrap() == vec![4; 6 * MIB]);
        }
    }

    fn a_graph_keeps_only_its_own_block_of_a_lender_that_is_dropped_in_its_capture(rig) {
        let (pool, [loading], stream) = (rig.stack("pool(device)"), rig.streams(), rig.device.per_thread_stream());
        let lender = Lender::new(pool.clone());
        let [captured, parked] = [KIB, 6 * MIB].map(|bytes| take(&lender, bytes, &loading).unwrap());
        lender.expose(parked.address());
        give(&lender, parked, &loading);
        let free_and_drop = || {
            lender.record_stream(captured.address(), &stream);
            give(&lender, captured, &loading);
            drop(lender);
            Ok::<_, memres::Error>(())
        };
        let graph = stream.capture(free_and_drop).unwrap();
        assert_eq!(rig.device.synchronize().map(|()| pool.trim().map(|_| pool.usage().live).unwrap()), Ok(KIB));
        drop(graph);
        assert_eq!(pool.trim().map(|_| pool.reserved_bytes()).unwrap(), 0);
    }

    fn a_lender_that_is_dropped_first_keeps_its_blocks_and_then_frees_them(rig) {
        let (pool, [stream, other]) = (rig.stack("pool(device)"), rig.streams());
        for keeps_pool in [true, false] {
            let lender = Arc::new(Lender::new(if keeps_pool { pool.clone() } else { rig.stack("pool(device)") }));
            let mut buffer = DeviceBuffer::filled_in(KIB, 1u8, &stream, lender.clone()).unwrap();
            lender.expose(buffer.on(&stream).unwrap().address());
            stream.synchronize().unwrap();
            let (graph, ()) = stream.capture(|| buffer.fill(2, &stream).map(|()| drop(buffer))).unwrap();
            let parked = take(&*lender, 6 * MIB, &stream).unwrap();
            lender.expose(parked.address());
            give(&*lender, parked, &stream);
            drop(lender);
            assert!(pool.usage().live <= KIB);
            launch(&graph, &stream);
            let stalled = stall(&other);
            drop(graph);
            stream.synchronize().unwrap();
            assert!(!stalled.has_timed_out());
            drop(stalled);
            pool.trim().unwrap();
            assert_eq!((stream.synchronize(), pool.reserved_bytes()), (Ok(()), 0));
        }
    }

    fn a_launch_during_a_capture_is_refused_and_leaves_it_valid(rig) {
        let [stream] = rig.streams();
        let (graph, ()) = stream.capture(|| Ok::<_, Error>(())).unwrap();
        // SAFETY: the graph is empty.
        let (_, launched) = stream.capture(|| Ok::<_, Error>(unsafe { graph.launch(&stream) })).unwrap();
        assert_matches!(launched, Err(DriverError::Capturing(_)));
    }

    fn a_buffer_that_it_used_can_be_taken_apart(rig) {
        let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
        let (graph, buffer) = stream.capture(|| DeviceBuffer::<u8>::zeroed_in(KIB, &stream, pool.clone())).unwrap();
        let buffer = buffer.into_raw_parts(&stream).map(drop).unwrap_err().value;
        let _stalled = brief_stall(&stream);
        launch(&graph, &stream);
        drop(graph);
        let (block, ..) = buffer.into_raw_parts(&stream).unwrap();
        give(&pool, block, &stream);
    }
}

#[test]
fn a_source_waits_before_it_refuses() {
    for description in ["device", "async"] {
        let rig = Rig::with_capacity(64 * MIB);
        let (source, [stream]) = (rig.stack(description), rig.streams());
        let (graph, _) = stream.capture(|| rig.probe.cycle(&source, 40 * MIB, &stream)).unwrap();
        let _stalled = brief_stall(&stream);
        launch(&graph, &stream);
        drop(graph);
        rig.probe.cycle(&source, 40 * MIB, &stream).expect(description);
    }
}

#[test]
fn a_graph_that_is_not_dropped_is_not_waited_for() {
    let rig = Rig::simulated(Config::default());
    let (pool, [captured, running]) = (rig.stack(TIGHT[0]), rig.streams());
    let (graph, stalled) = (with_a_temporary(&rig, &pool, &captured), stall(&running));
    launch(&graph, &running);
    assert!(take(&pool, 6 * MIB, &captured).unwrap_err().is_out_of_memory() && pool.trim().unwrap() == 0);
    assert!(!stalled.has_timed_out());
}

#[test]
fn a_trim_waits_for_the_first_run_after_many_on_other_streams() {
    let rig = Rig::simulated(Config::default());
    let (pool, [captured, first, others @ ..]) = (rig.stack("pool(device)"), rig.streams::<12>());
    let (graph, ()) =
        captured.capture(|| take(&pool, KIB, &captured).map(|block| give(&pool, block, &captured))).unwrap();
    let _stalled = brief_stall(&first);
    [&first].into_iter().chain(&others).for_each(|stream| launch(&graph, stream));
    drop(graph);
    assert!(pool.trim().unwrap() > 0 && first.is_idle().unwrap());
}
