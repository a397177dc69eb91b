//! Buffers on several streams: every wait that is needed, and no other.

use std::thread;

use memres::sim::{Call, Config};
use memres::{AsView, DeviceBuffer, DriverError, Error, Foreign, ForeignMut, HostBuffer, MemoryResource, Stream, s};

use crate::support::*;

fn filled(rig: &Rig, description: &str, value: u8, stream: &Stream) -> DeviceBuffer<u8> {
    DeviceBuffer::filled_in(4 * MIB, value, stream, rig.stack(description)).unwrap()
}

fn another(like: &DeviceBuffer<u8>, value: u8, stream: &Stream) -> DeviceBuffer<u8> {
    DeviceBuffer::filled_in(like.len(), value, stream, like.resource().clone()).unwrap()
}

#[track_caller]
fn assert_all(buffer: &impl AsView<u8>, value: u8) {
    assert!(buffer.as_view().to_vec(&Stream::NONE).unwrap().iter().all(|&byte| byte == value));
}

on_both_back_ends! {
    fn stalled_readers_see_the_old_data_of_a_dropped_buffer(rig) {
        for description in ["pool(device)", "pool(pinned)", "async", "device"] {
            for readers in [1, 3] {
                let ([a], streams) = (rig.streams(), rig.streams::<3>());
                let source = filled(rig, description, 1, &a);
                let mut copies: Vec<_> = streams[..readers].iter().map(|stream| (filled(rig, "pool(device)", 0, stream), stream)).collect();
                let stalls: Vec<_> = streams.iter().map(stall).collect();
                copies.iter_mut().for_each(|(copy, stream)| memres::copy(&source, copy, stream).unwrap());
                let resource = source.resource().clone();
                drop(source);
                let next = DeviceBuffer::filled_in(4 * MIB, 2u8, &a, resource).unwrap();
                a.synchronize().unwrap();
                assert!(!stalls.iter().any(|stalled| stalled.has_timed_out()), "{description}: something waited");
                drop(stalls);
                copies.iter().for_each(|(copy, _)| assert_all(copy, 1));
                assert_all(&next, 2);
                drop((next, copies));
                rig.verify();
            }
        }
    }

    fn a_buffer_dropped_on_another_thread_waits_for_the_first_ones_default_stream(rig) {
        let (stream, [other]) = (rig.device.per_thread_stream(), rig.streams());
        let mut copy = filled(rig, "pool(device)", 0, &other);
        let pool = rig.stack("pool(device, max=4MiB)");
        let _stalled = brief_stall(&stream);
        let buffer = DeviceBuffer::filled_in(4 * MIB, 1u8, &stream, pool.clone()).unwrap();
        memres::copy(&buffer, &mut copy, &stream).unwrap();
        let reuse = || {
            drop(buffer);
            DeviceBuffer::filled_in(4 * MIB, 2u8, &stream, pool).unwrap()
        };
        let next = on_another_thread(reuse);
        assert_all(&next, 2);
        assert_all(&copy, 1);
    }

    fn growing_on_another_stream_waits_for_the_fill(rig) {
        let [a, b] = rig.streams();
        let stalled = stall(&a);
        let mut buffer = filled(rig, "pool(device)", 1, &a);
        let _in_the_way = another(&buffer, 9, &a);
        buffer.resize(8 * MIB, 1, &b).unwrap();
        let reuser = DeviceBuffer::filled_in(4 * MIB, 2u8, &a, buffer.resource().clone()).unwrap();
        assert!(!stalled.has_timed_out());
        drop(stalled);
        assert_all(&buffer, 1);
        assert_all(&reuser, 2);
    }

    fn a_stalled_reader_delays_neither_readers_nor_writers_of_other_parts(rig) {
        let [a, b] = rig.streams();
        let mut buffer = filled(rig, "pool(device)", 1, &a);
        let (mut seen_by_a, mut seen_by_b) = (another(&buffer, 0, &a), another(&buffer, 0, &b));
        a.synchronize().unwrap();
        let stalled = stall(&a);
        memres::copy(&buffer.slice(..MIB).unwrap(), &mut seen_by_a.slice_mut(..MIB).unwrap(), &a).unwrap();
        memres::copy(&buffer, &mut seen_by_b, &b).unwrap();
        let (mut left, mut right) = buffer.split_at_mut(MIB).unwrap();
        right.fill(2, &b).unwrap();
        b.synchronize().unwrap();
        assert!(!stalled.has_timed_out());
        left.fill(3, &b).unwrap();
        assert!(!b.fence().query().unwrap(), "the writer of the part that is being read must wait");
        drop(stalled);
        assert_all(&seen_by_a.slice(..MIB).unwrap(), 1);
        assert_all(&seen_by_b, 1);
    }

    fn a_pipeline_waits_for_a_use_and_not_for_what_its_stream_does_later(rig) {
        let [copying, computing] = rig.streams();
        let mut buffer = filled(rig, "pool(device)", 1, &copying);
        drop(buffer.on(&computing).unwrap());
        let later_work = stall(&computing);
        buffer.fill(2, &copying).unwrap();
        copying.synchronize().unwrap();
        assert!(!later_work.has_timed_out());
    }

    fn a_forgotten_guard_still_orders_its_kernel(rig) {
        let [a, b] = rig.streams();
        let mut buffer = filled(rig, "pool(device)", 1, &b);
        let mut host = HostBuffer::from_slice(&[1u8; 64], &rig.device).unwrap();
        let _stalled = brief_stall(&a);
        for guard in [buffer.on_mut(&a).unwrap(), host.on_mut(&a).unwrap()] {
            // SAFETY: the guard lends this range to `a`, and forgetting it only prolongs the loan.
            unsafe { a.fill_raw(guard.address(), 2, guard.shape().len()) }.unwrap();
            std::mem::forget(guard);
        }
        assert_eq!((host[63], buffer.get(MIB, &b).unwrap()), (2, 2));
    }

    fn threads_read_one_buffer_on_many_short_lived_streams(rig) {
        let [writer] = rig.streams();
        let mut shared = DeviceBuffer::filled(4096, 0u32, &writer).unwrap();
        for round in 1..4 {
            shared.fill(round, &writer).unwrap();
            let read = |index: usize| {
                let [stream] = rig.streams();
                let mut copy = DeviceBuffer::zeroed(1, &stream).unwrap();
                memres::copy(&shared.slice(index..=index).unwrap(), &mut copy, &stream).map(|()| copy).unwrap()
            };
            let copies = thread::scope(|scope| {
                [0, 1, 2].map(|thread| scope.spawn(move || (0..40).map(|i| read(3 * i + thread)).collect::<Vec<_>>())).map(|t| t.join().unwrap())
            });
            shared.fill(99, &writer).unwrap();
            assert!(copies.iter().flatten().all(|copy| copy.get(0, &writer).unwrap() == round));
        }
    }

    fn foreign_memory_is_ordered_on_its_owners_stream_and_never_freed(rig) {
        let ([owner, ours], theirs) = (rig.streams(), rig.stack("device"));
        let block = take(&theirs, MIB, &owner).unwrap();
        let mut copy = DeviceBuffer::<u8>::zeroed(MIB, &ours).unwrap();
        let stalled = stall(&owner);
        // SAFETY: the block is live, and was allocated on `owner`.
        unsafe { owner.fill_raw(block.address(), 1, MIB) }.unwrap();
        // SAFETY: the block was just filled on `owner`, is used only there, and is freed last.
        let mut foreign = unsafe { ForeignMut::from_raw_parts(block.as_ptr(), MIB, block.kind(), &owner) }.unwrap();
        memres::copy(&foreign, &mut copy, &ours).unwrap();
        foreign.slice_mut(1..).unwrap().fill(2, &ours).unwrap();
        drop(foreign);
        // SAFETY: the range is within the block, whose view has been dropped.
        unsafe { owner.fill_raw(block.address() + 2, 3, MIB - 2) }.unwrap();
        assert!(!stalled.has_timed_out());
        drop(stalled);
        assert_all(&copy, 1);
        // SAFETY: as for the first view.
        let foreign = unsafe { Foreign::from_raw_parts(block.as_ptr(), 3, block.kind(), &owner) }.unwrap();
        assert_eq!((foreign.to_vec(&ours).unwrap(), theirs.reserved_bytes()), (vec![1, 2, 3], MIB));
        give(&theirs, block, &owner);
    }

    fn foreign_memory_is_refused_where_its_owner_could_not_be_made_to_wait(rig) {
        let (owner, [other], theirs) = (rig.device.per_thread_stream(), rig.streams(), rig.stack("device"));
        let block = take(&theirs, KIB, &owner).unwrap();
        // SAFETY: the block is used only through this view, which never reads it, and is freed last.
        let mut foreign = unsafe { ForeignMut::from_raw_parts(block.as_ptr(), KIB, block.kind(), &owner) }.unwrap();
        assert!(foreign.on_mut(&owner).is_ok() && matches!(foreign.on_mut(&other), Err(Error::Invalid(_))));
        let elsewhere = on_another_thread(|| foreign.fill(1, &other));
        assert_matches!(elsewhere, Err(Error::Invalid(_)));
        give(&theirs, block, &owner);
    }

    fn captured_copies_replay_with_new_data_or_are_refused_by_name(rig) {
        let [stream, side] = rig.streams();
        let pool = rig.stack("pool(device)");
        let on = |resource| DeviceBuffer::<u32>::zeroed_in(64, &stream, resource).unwrap();
        let (mut source, mut result, mut pinned) = (on(pool.clone()), on(pool.clone()), on(rig.stack("pool(pinned)")));
        let doomed = DeviceBuffer::filled_in(4, 5u32, &stream, pool.clone()).unwrap();
        source.view([8, 8]).unwrap();
        let (graph, ()) = stream.capture(|| {
            let mut temporary = source.try_clone(&stream)?;
            side.wait_for(&stream)?;
            memres::copy(&temporary.view([8, 8])?.transpose(), &mut pinned.view_mut([8, 8])?, &side)?;
            temporary.fill(0, &stream)?;
            memres::gather(&pinned, &[1, 8], &mut result.slice_mut(..2)?, &stream)?;
            memres::copy_batch([(doomed.slice(..)?, result.slice_mut(2..6)?)], &stream)?;
            drop(doomed);
            for refused in [source.to_vec(&stream).map(drop), source.download(vec![0; 64], &stream).map(drop).map_err(Error::from)] {
                assert_matches!(refused, Err(Error::Driver(DriverError::Capturing(_))));
            }
            Ok::<_, Error>(())
        }).unwrap();
        for round in 1..3 {
            let _churn: Vec<_> = (0..8).map(|_| DeviceBuffer::filled_in(64, 77u32, &stream, pool.clone()).unwrap()).collect();
            source.copy_from_host(&(0..64).map(|n| n * round).collect::<Vec<_>>(), &stream).unwrap();
            // SAFETY: the graph's buffers are alive, and are used only on `stream`.
            unsafe { graph.launch(&stream) }.unwrap();
            assert_eq!(result.view([8, 8]).unwrap().slice(s![0, ..6]).unwrap().to_vec(&stream).unwrap(), [8 * round, round, 5, 5, 5, 5]);
        }
        drop((source, result, graph));
        assert!(eventually(|| rig.device.synchronize().is_ok() && pool.trim().is_ok() && pool.reserved_bytes() == 0), "{}", pool.usage());
    }
}

#[test]
fn no_use_of_a_buffer_waits_for_the_whole_device() {
    let rig = Rig::simulated(Config::default());
    let [a, b] = rig.streams();
    let mut buffer = filled(&rig, "device", 1, &a);
    buffer.fill(2, &b).unwrap();
    assert_all(&buffer, 2);
    drop(buffer);
    assert_eq!(rig.simulator().calls(Call::DeviceWait), 0);
}

/// Random work on parts of a few buffers, against a model. The checker sees any missing wait.
#[test]
fn random_uses_on_random_streams_match_a_model() {
    const LEN: usize = 256;
    for seed in 0..30 {
        let rig = Rig::simulated(Config { seed, ..Config::default() });
        let mut random = fastrand::Rng::with_seed(seed);
        let mut streams = Vec::from(rig.streams::<4>());
        streams.extend([rig.device.legacy_stream(), Stream::NONE]);
        let pool = rig.stack(["pool(device, max=2MiB)", "pool(pinned)", "async"][seed as usize % 3]);
        let new = |stream| (DeviceBuffer::<u16>::zeroed_in(LEN, stream, pool.clone()).unwrap(), vec![0u16; LEN]);
        let mut buffers = [(); 3].map(|()| new(&streams[0]));
        for step in 0..400 {
            let stream = &streams[random.usize(..streams.len())];
            let len = random.usize(..LEN / 4);
            let [from, to] = [(); 2].map(|()| random.usize(..LEN - len)).map(|start| start..start + len);
            random.shuffle(&mut buffers);
            let [(source, source_model), (target, model), _] = &mut buffers;
            match random.u8(..40) {
                0..14 => (target.slice_mut(to.clone()).unwrap().fill(step, stream).unwrap(), model[to].fill(step)).0,
                14..37 => {
                    memres::copy(
                        &source.slice(from.clone()).unwrap(),
                        &mut target.slice_mut(to.clone()).unwrap(),
                        stream,
                    )
                    .unwrap();
                    model[to].copy_from_slice(&source_model[from]);
                }
                37 => drop(
                    target
                        .slice_mut(to.clone())
                        .unwrap()
                        .upload(vec![step; len], stream)
                        .inspect(|_| model[to].fill(step)),
                ),
                38 => assert_eq!(source.slice(from.clone()).unwrap().to_vec(stream).unwrap(), source_model[from]),
                _ => buffers[0] = new(stream),
            }
        }
        assert!(buffers.iter().all(|(buffer, model)| buffer.to_vec(&streams[1]).unwrap() == *model), "seed {seed}");
        rig.verify();
    }
}

#[test]
fn many_guards_on_one_stream_cost_few_events() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let buffer = filled(&rig, "pool(device)", 1, &stream);
    let guards: Vec<_> = (0..200).map(|_| buffer.on(&stream).unwrap()).collect();
    let before = rig.simulator().calls(Call::Record);
    drop(guards);
    let events = rig.simulator().calls(Call::Record) - before;
    assert!(events <= 200, "{events} events");
}
