//! Pools during graph capture.

use std::sync::atomic::{AtomicBool, Ordering};

use memres::cudarc::driver::{CudaContext, sys};
use memres::{DeviceBuffer, DriverError, Error, Graph, GraphFamily, HostBuffer, MemoryResource, Stream};

use crate::support::*;

/// One stack for each thing that a free may do with its stream.
const FREES: [&str; 6] =
    ["pool(device)", "device", "pinned", "async", "guard(pool(device))", "bump(device, size=8MiB)"];

fn is_all_free(stack: &impl MemoryResource) -> bool {
    stack.trim().is_ok() && stack.usage().live + stack.usage().pending == 0
}

/// Drops `buffer`, which `graph` writes, and checks that a run leaves its resource's next buffer alone.
fn assert_is_kept_by(graph: &Graph, buffer: DeviceBuffer<u8>, stream: &Stream) {
    let pool = buffer.resource().clone();
    drop(buffer);
    pool.trim().unwrap();
    let other = DeviceBuffer::filled_in(KIB, 1u8, stream, pool).unwrap();
    // SAFETY: the graph keeps the buffer that it uses.
    unsafe { graph.launch(stream) }.unwrap();
    assert_eq!(other.to_vec(stream).unwrap(), [1; KIB]);
}

on_both_back_ends! {
    fn buffers_may_be_dropped_while_another_thread_begins_and_ends_captures_of_their_stream(rig) {
        for description in FREES {
            let (stack, [stream, joined]) = (rig.stack(description), rig.streams());
            let on_either = [&stream, &joined].into_iter().cycle().take(2000);
            let buffers: Vec<_> = on_either.map(|on| DeviceBuffer::<u8>::zeroed_in(8, on, stack.clone()).unwrap()).collect();
            std::thread::scope(|scope| {
                let dropper = scope.spawn(|| drop(buffers));
                while !dropper.is_finished() {
                    let captured = stream.capture(|| joined.wait_for(&stream).and_then(|()| stream.wait_for(&joined)));
                    assert_eq!(captured.err(), None, "{description}");
                }
            });
            assert!(eventually(|| is_all_free(&stack)), "{description}: {:?}", stack.usage());
        }
    }

    fn copies_and_waits_that_race_with_captures_of_their_stream_are_right_or_fail_and_break_none(rig) {
        for description in ["pool(device)", "async"] {
            let (pool, [stream, other]) = (rig.stack(description), rig.streams());
            let round_trip = |value| DeviceBuffer::from_slice_in(&[value; 8], &stream, pool.clone())?.to_vec(&stream);
            std::thread::scope(|scope| {
                let copier = scope.spawn(|| {
                    for value in 0..2000u32 {
                        assert!(round_trip(value).map_or(true, |back| back == [value; 8]));
                        for wait in [other.wait(&stream.fence()), stream.synchronize(), rig.device.synchronize()] {
                            assert_matches!(wait, Ok(()) | Err(DriverError::Capturing(_)));
                        }
                    }
                });
                while !copier.is_finished() {
                    // The driver may refuse a graph that has captured a copy of memory which is gone.
                    if let Err(error) = stream.capture(|| Ok::<_, DriverError>(())) {
                        assert!(!error.is_about_capture(), "{description}: {error}");
                    }
                }
            });
            assert_eq!(round_trip(7).unwrap(), [7; 8]);
            assert!(eventually(|| is_all_free(&pool)), "{description}: {:?}", pool.usage());
        }
    }

    fn a_buffer_of_the_legacy_stream_may_be_dropped_during_a_capture_that_forbids_that_stream(rig) {
        for description in FREES {
            let stack = rig.stack(description);
            let buffer = DeviceBuffer::<u8>::zeroed_in(8, &rig.device.legacy_stream(), stack.clone()).unwrap();
            let captured = rig.device.per_thread_stream().capture(|| {
                drop(buffer);
                Ok::<_, Error>(())
            });
            assert!(captured.is_ok(), "{description}: {captured:?}");
            drop(captured);
            assert!(eventually(|| is_all_free(&stack)), "{description}");
        }
    }

    fn a_graph_keeps_its_temporaries_until_it_is_gone(rig) {
        let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
        let captured = stream.capture(|| Ok::<_, Error>([(); 3].map(|()| rig.cycle(&pool, 8 * MIB, &stream))));
        let (graph, temporaries) = captured.unwrap();
        assert_eq!(temporaries, [temporaries[0]; 3], "a capture reuses its own blocks");

        let bystander = rig.allocate(&pool, 8 * MIB, &stream);
        assert_ne!(bystander.address(), temporaries[0]);
        pool.trim().unwrap();
        assert_eq!(pool.usage().pending, 8 * MIB);
        // SAFETY: the graph uses only blocks that its capture allocated.
        unsafe { graph.launch(&stream) }.unwrap();
        rig.free(&pool, bystander, &stream);
        rig.verify();

        drop(graph);
        assert!(eventually(|| pool.trim().is_ok() && pool.reserved_bytes() == 0), "{}", pool.usage());
        rig.cycle(&pool, 8 * MIB, &stream);
    }

    fn a_use_that_is_open_during_captures_keeps_its_buffer_for_each_graph(rig) {
        for kept in 0..2 {
            let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
            let mut buffer = DeviceBuffer::<u8>::zeroed_in(KIB, &stream, pool).unwrap();
            let in_use = buffer.on_mut(&stream).unwrap();
            // SAFETY: the guard lends the memory to the stream.
            let capture = |_| stream.capture(|| unsafe { stream.fill_raw(in_use.address(), 7, KIB) }).unwrap().0;
            let graph = [0, 1].map(capture).into_iter().nth(kept).unwrap();
            drop(in_use);
            assert_is_kept_by(&graph, buffer, &stream);
        }
    }

    fn the_cpu_waits_for_a_use_that_outlasts_the_capture_in_which_it_began(rig) {
        for is_forgotten in [false, true] {
            let [stream] = rig.streams();
            let mut host = HostBuffer::<u8>::zeroed(KIB, &rig.device).unwrap();
            let (_graph, in_use) = stream.capture(|| host.on_mut(&stream)).unwrap();
            let _stalled = brief_stall(&stream);
            // SAFETY: the guard lends the memory to the stream.
            unsafe { stream.fill_raw(in_use.address(), 7, KIB) }.unwrap();
            if is_forgotten { std::mem::forget(in_use) } else { drop(in_use) }
            let later = (!is_forgotten).then(|| stall(&stream));
            assert_eq!(host[..], [7; KIB]);
            assert!(later.is_none_or(|later| !later.has_timed_out()));
        }
    }

    fn a_use_of_one_threads_default_stream_keeps_its_buffer_for_a_graph_when_another_drops_it(rig) {
        let (pool, stream) = (rig.stack("pool(device)"), rig.device.per_thread_stream());
        let mut buffer = DeviceBuffer::<u8>::zeroed_in(KIB, &stream, pool).unwrap();
        let (in_use, graph) = on_another_thread(|| {
            let in_use = buffer.on_mut(&stream).unwrap();
            // SAFETY: the guard lends the memory to the stream.
            let (graph, ()) = stream.capture(|| unsafe { stream.fill_raw(in_use.address(), 7, KIB) }).unwrap();
            (in_use, graph)
        });
        drop(in_use);
        assert_is_kept_by(&graph, buffer, &stream);
    }

    fn another_thread_waits_for_a_use_that_outlasts_its_capture_on_a_default_stream(rig) {
        for is_forgotten in [false, true] {
            let (stream, family) = (rig.device.per_thread_stream(), GraphFamily::new());
            let mut host = HostBuffer::<u8>::zeroed(KIB, &rig.device).unwrap();
            // SAFETY: its graphs never run.
            let admit = || unsafe { family.admit(&stream) };
            on_another_thread(|| stream.capture(|| (admit(), Ok::<_, Error>(())).1).unwrap());
            let (_graph, in_use) = stream.capture(|| (admit(), host.on_mut(&stream)).1).unwrap();
            let _stalled = brief_stall(&stream);
            // SAFETY: the guard lends the memory to the stream.
            unsafe { stream.fill_raw(in_use.address(), 7, KIB) }.unwrap();
            if is_forgotten { std::mem::forget(in_use) } else { on_another_thread(|| drop(in_use)) }
            assert_eq!(on_another_thread(|| host.to_vec()), [7; KIB]);
        }
    }

    fn the_cpu_waits_for_a_forgotten_use_during_its_familys_next_capture(rig) {
        let ([stream], family) = (rig.streams(), GraphFamily::new());
        let mut host = HostBuffer::<u8>::zeroed(KIB, &rig.device).unwrap();
        // SAFETY: its graphs never run.
        let admit = || unsafe { family.admit(&stream) };
        let (_graph, in_use) = stream.capture(|| (admit(), host.on_mut(&stream)).1).unwrap();
        let _stalled = brief_stall(&stream);
        // SAFETY: the guard lends the memory to the stream.
        unsafe { stream.fill_raw(in_use.address(), 7, KIB) }.unwrap();
        std::mem::forget(in_use);
        assert_eq!(stream.capture(|| (admit(), Ok::<_, Error>(host.to_vec())).1).unwrap().1, [7; KIB]);
    }

    fn captured_work_is_refused_if_it_cannot_follow_another_threads_default_stream(rig) {
        let (stream, [joined], family) = (rig.device.per_thread_stream(), rig.streams(), GraphFamily::new());
        let mut buffer = DeviceBuffer::<u8>::zeroed(KIB, &stream).unwrap();
        let captured = stream.capture(|| {
            joined.wait_for(&stream)?;
            for _ in 0..2 {
                buffer.fill(1, &stream)?;
                let elsewhere = on_another_thread(|| buffer.fill(2, &joined));
                assert_matches!(elsewhere, Err(Error::Driver(DriverError::Capturing(_))));
                // SAFETY: the family has one graph.
                unsafe { family.admit(&stream) };
            }
            buffer.fill(3, &joined)?;
            Ok::<_, Error>(stream.wait_for(&joined)?)
        });
        // SAFETY: the graph keeps the buffer that it uses.
        unsafe { captured.unwrap().0.launch(&stream) }.unwrap();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [3; KIB]);
    }

    fn a_capture_moves_only_the_buffers_that_it_made(rig) {
        let [stream, joined] = rig.streams();
        let mut older = DeviceBuffer::filled(KIB, 5u32, &stream).unwrap();
        older.truncate(4);
        let captured = stream.capture(|| {
            assert_matches!(older.shrink_to_fit(&stream), Err(Error::Driver(DriverError::Capturing(_))));
            assert_matches!(older.resize(16 * MIB, 0, &stream), Err(Error::Driver(DriverError::Capturing(_))));
            let mut own = DeviceBuffer::filled(KIB, 6u32, &stream)?;
            own.truncate(4);
            joined.wait_for(&stream)?;
            own.shrink_to_fit(&joined)?;
            stream.wait_for(&joined)?;
            Ok::<_, Error>(own)
        });
        let (graph, own) = captured.unwrap();
        assert_eq!(older.to_vec(&stream).unwrap(), [5; 4]);
        // SAFETY: the graph keeps the buffers that it uses.
        unsafe { graph.launch(&stream) }.unwrap();
        assert_eq!(own.to_vec(&stream).unwrap(), [6; 4]);
    }

    fn a_capture_can_use_the_memory_of_its_warm_up(rig) {
        let (pool, [stream]) = (rig.stack("pool(device, max=64MiB)"), rig.streams());
        let _stalled = brief_stall(&stream);
        rig.cycle(&pool, 60 * MIB, &stream);
        let (graph, _) = stream.capture(|| rig.probe.cycle(&pool, 60 * MIB, &stream)).unwrap();
        // SAFETY: the graph uses only a block that its capture allocated.
        unsafe { graph.launch(&stream) }.unwrap();
        assert!(take(&pool, 60 * MIB, &stream).unwrap_err().is_out_of_memory());
    }

    fn a_graph_outlives_its_pool(rig) {
        let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
        let (graph, _) = stream.capture(|| rig.probe.cycle(&pool, 4 * MIB, &stream)).unwrap();
        drop(pool);
        // SAFETY: the graph keeps the block that its capture allocated, also without the pool.
        unsafe { graph.launch(&stream) }.unwrap();
    }

    fn captures_on_another_thread_are_not_disturbed(rig) {
        let (pool, [captured, robber]) = (rig.stack("pool(device, max_pending=0)"), rig.streams());
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    give(&pool, take(&pool, 6 * MIB, &robber).unwrap(), &robber);
                    pool.trim().unwrap();
                }
            });
            let outcome = (0..200).try_for_each(|_| {
                rig.probe.cycle(&pool, 6 * MIB, &captured)?;
                let (graph, _) = captured.capture(|| rig.probe.cycle(&pool, 2 * MIB, &captured))?;
                // SAFETY: the graph uses only a block that its capture allocated.
                Ok::<_, Error>(unsafe { graph.launch(&captured) }?)
            });
            done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_global_capture_begun_through_cudarc_is_honoured() {
    let rig = Rig::gpu();
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let (stream, [other]) = (Stream::try_from(theirs.clone()).unwrap(), rig.streams());
    for description in ["pool(device)", "pool(pinned)", "device", "async"] {
        let resource = rig.stack(description);
        rig.cycle(&resource, 4 * MIB, &stream);
        theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let temporary = rig.cycle(&resource, 4 * MIB, &stream);
        std::thread::scope(|scope| drop(scope.spawn(|| rig.cycle(&resource, 64 * MIB, &other))));
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = theirs.end_capture(flags).unwrap_or_else(|error| panic!("{description}: {error}")).unwrap();
        let bystander = rig.allocate(&resource, 4 * MIB, &stream);
        assert_ne!(bystander.address(), temporary, "{description}");
        graph.launch().unwrap();
        rig.free(&resource, bystander, &stream);
        rig.verify();
        drop(graph);
        assert!(eventually(|| resource.trim().is_ok() && resource.reserved_bytes() == 0), "{description}");
    }
}
