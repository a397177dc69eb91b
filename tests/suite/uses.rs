//! A buffer's record of its uses: exact while they are few, and safe when they are many.

use memres::sim::{Access, Call, Config};
use memres::{AsViewMut, DeviceBuffer, DriverError, Error, HostBuffer, MemoryResource, Stream};

use crate::support::*;

/// A rig, streams, and a buffer of the first stream with no work pending.
fn idle_buffer<const N: usize>() -> (Rig, [Stream; N], DeviceBuffer<u8>) {
    let rig = Rig::simulated(Config::default());
    let streams: [Stream; N] = rig.streams();
    let buffer = DeviceBuffer::zeroed_in(KIB, &streams[0], rig.stack("pool(device)")).unwrap();
    streams[0].synchronize().unwrap();
    (rig, streams, buffer)
}

/// Whether a new stream is held back by reading or writing one byte.
fn is_held_back(rig: &Rig, buffer: &mut DeviceBuffer<u8>, at: usize, writes: bool) -> bool {
    let ([stream], before) = (rig.streams(), rig.simulator().calls(Call::StreamWait));
    let mut byte = buffer.slice_mut(at..=at).unwrap();
    if writes { byte.on_mut(&stream).map(drop) } else { byte.on(&stream).map(drop) }.unwrap();
    rig.simulator().calls(Call::StreamWait) > before
}

#[test]
fn a_use_holds_back_its_own_bytes_and_not_their_neighbours() {
    let (rig, [stream], mut buffer) = idle_buffer();
    let _gate = stream.stall().unwrap();
    buffer.slice_mut(8..16).unwrap().fill(1, &stream).unwrap();
    assert_eq!([7, 8, 15, 16].map(|at| is_held_back(&rig, &mut buffer, at, true)), [false, true, true, false]);
}

#[test]
fn hundreds_of_uses_still_keep_reads_writes_and_streams_apart() {
    let (rig, streams @ [_, _, _], mut buffer) = idle_buffer();
    let _gates = streams.each_ref().map(|stream| stream.stall().unwrap());
    for at in 0..100 {
        buffer.slice_mut(at..=at).unwrap().fill(1, &streams[0]).unwrap();
        drop(buffer.slice(200 + at..=200 + at).unwrap().on(&streams[0]).unwrap());
        buffer.slice_mut(400 + at..=400 + at).unwrap().fill(1, &streams[1]).unwrap();
    }
    let reads = [0, 50, 99, 150, 200, 299, 350, 400, 499].map(|at| is_held_back(&rig, &mut buffer, at, false));
    assert_eq!(reads, [true, true, true, false, false, false, false, true, true]);
    assert!([201, 250, 298].into_iter().all(|at| is_held_back(&rig, &mut buffer, at, true)));
}

#[test]
fn a_writer_waits_for_few_fences_however_many_uses_a_stream_has_made() {
    let (rig, [first, second], mut buffer) = idle_buffer();
    let _gate = first.stall().unwrap();
    (0..KIB).for_each(|at| buffer.slice_mut(at..=at).unwrap().fill(1, &first).unwrap());
    assert_eq!(rig.simulator().calls(Call::Record), 0);
    buffer.fill(2, &second).unwrap();
    assert!((1..=32).contains(&rig.simulator().calls(Call::StreamWait)));
}

#[test]
fn a_write_stands_in_for_the_uses_that_it_covers() {
    let (rig, [first, second, third], mut buffer) = idle_buffer();
    let _gate = first.stall().unwrap();
    buffer.slice_mut(8..16).unwrap().fill(1, &first).unwrap();
    for stream in [&second, &third] {
        buffer.fill(2, stream).unwrap();
    }
    drop(buffer);
    assert_eq!(rig.simulator().calls(Call::StreamWait), 2, "each waits for the one before, and the free for none");
}

#[test]
fn a_buffer_cannot_be_taken_apart_while_a_graph_has_it() {
    let (_rig, [stream], mut buffer) = idle_buffer();
    let (graph, ()) = stream.capture(|| buffer.fill(1, &stream)).unwrap();
    let refused = buffer.into_raw_parts(&stream).map(drop).unwrap_err();
    assert_matches!(refused.error, Error::Driver(DriverError::Capturing(_)));
    drop(graph);
    let (block, resource) = refused.value.into_raw_parts(&stream).map(|parts| (parts.0, parts.2)).unwrap();
    give(&resource, block, &stream);
}

#[test]
fn uses_are_still_merged_when_dozens_of_streams_have_one_each() {
    let (rig, streams, mut buffer) = idle_buffer::<41>();
    let _gates = streams.each_ref().map(|stream| stream.stall().unwrap());
    streams[1..].iter().for_each(|stream| drop(buffer.slice(..1).unwrap().on(stream).unwrap()));
    (1..100).for_each(|at| buffer.slice_mut(at..=at).unwrap().fill(1, &streams[0]).unwrap());
    buffer.fill(2, &rig.streams::<1>()[0]).unwrap();
    assert!((41..=41 + 32).contains(&rig.simulator().calls(Call::StreamWait)));
}

#[test]
fn a_buffer_whose_readers_have_finished_goes_straight_back_to_its_own_stream() {
    let (rig, [home, readers @ .., observer], buffer) = idle_buffer::<4>();
    let (address, resource) = (buffer.on(&home).unwrap().address(), buffer.resource().clone());
    home.synchronize().unwrap();
    for reader in &readers {
        let _gate = reader.stall().unwrap();
        drop(buffer.on(reader).unwrap());
        observer.wait_for(reader).unwrap();
    }
    observer.synchronize().unwrap();
    drop(buffer);
    assert_eq!(rig.cycle(&resource, KIB, &home), address);
}

#[test]
fn memory_that_a_buffer_grows_into_is_used_only_after_its_last_tenant() {
    let (rig, [home, other], mut buffer) = idle_buffer();
    let (address, gate) = (buffer.on(&home).unwrap().address(), home.synchronize().and_then(|()| home.stall()));
    assert_eq!(rig.cycle(buffer.resource(), KIB, &home), address + KIB);
    buffer.resize(2 * KIB, 1, &other).unwrap();
    assert_eq!(buffer.on(&other).unwrap().address(), address);
    gate.unwrap().open();
    rig.verify();
}

#[test]
fn a_capture_waits_for_earlier_uses_on_other_streams_but_not_on_its_own() {
    let (_rig, [captured, other], mut buffer) = idle_buffer();
    let (_brief, long) = (brief_stall(&other), stall(&captured));
    buffer.slice_mut(..8).unwrap().fill(1, &captured).unwrap();
    buffer.slice_mut(8..).unwrap().fill(1, &other).unwrap();
    let _graph = captured.capture(|| buffer.fill(2, &captured)).unwrap();
    assert!(other.is_idle().unwrap() && !long.has_timed_out());
}

#[test]
fn a_buffer_from_one_threads_default_stream_does_not_wait_for_anothers() {
    let rig = Rig::simulated(Config::default());
    let (stream, pool) = (rig.device.per_thread_stream(), rig.stack("pool(device)"));
    // SAFETY: no element is read.
    let allocate = || unsafe { DeviceBuffer::<u8>::uninit_in(KIB, &stream, pool) }.unwrap();
    let mut buffer = on_another_thread(allocate);
    rig.device.synchronize().unwrap();
    let _gate = stream.stall().unwrap();
    assert!(!is_held_back(&rig, &mut buffer, 0, true));
}

#[test]
fn two_streams_of_one_capture_are_ordered_by_their_uses() {
    let (rig, [captured, side], mut buffer) = idle_buffer();
    let waits_for_the_use = || {
        side.wait_for(&captured)?;
        buffer.fill(1, &captured)?;
        let before = rig.simulator().calls(Call::StreamWait);
        buffer.fill(2, &side)?;
        let waits = rig.simulator().calls(Call::StreamWait) - before;
        Ok::<_, Error>(captured.wait_for(&side).map(|()| waits)?)
    };
    assert_eq!(captured.capture(waits_for_the_use).unwrap().1, 1);
}

#[test]
fn a_small_pageable_upload_with_nothing_before_it_needs_no_thread() {
    let (_rig, [stream], mut buffer) = idle_buffer();
    assert!((0..50).all(|_| buffer.upload(vec![1; KIB], &stream).unwrap().is_done()));
}

#[test]
fn readers_that_have_come_and_gone_are_forgotten() {
    for readers in [60, 200] {
        let (rig, [writer], mut buffer) = idle_buffer();
        for _ in 0..readers {
            let [reader] = rig.streams();
            let gate = reader.stall().unwrap();
            drop((buffer.on(&reader).unwrap(), gate));
            Stream::NONE.wait_for(&reader).unwrap();
        }
        buffer.fill(1, &writer).unwrap();
        assert!(rig.simulator().calls(Call::StreamWait) <= 33);
    }
}

#[test]
fn a_guard_closes_its_own_use_and_not_one_that_was_opened_later() {
    let (rig, [first, second, writer], mut buffer) = idle_buffer();
    let (earlier, later) = (buffer.on(&first).unwrap(), buffer.on(&second).unwrap());
    drop(earlier);
    // SAFETY: the kernel touches nothing.
    unsafe { rig.simulator().launch(&second, vec![Access::read(later.address(), KIB)], |_| ()) }.unwrap();
    drop(later);
    buffer.fill(1, &writer).unwrap();
    rig.verify();
}

#[test]
fn a_forgotten_guard_holds_back_every_later_use() {
    let (rig, [forgetful, next], mut buffer) = idle_buffer();
    std::mem::forget(buffer.on_mut(&forgetful).unwrap());
    buffer.fill(1, &next).and_then(|()| Ok(next.synchronize()?)).unwrap();
    let _gate = forgetful.stall().unwrap();
    assert!(is_held_back(&rig, &mut buffer, 0, false));
}

#[test]
fn a_small_pageable_upload_takes_a_thread_only_for_another_streams_use() {
    let (rig, [stream, other], mut buffer) = idle_buffer();
    for _ in 0..20 {
        drop(buffer.on(&stream).unwrap());
        assert!(buffer.upload(vec![1; KIB], &stream).unwrap().is_done());
    }
    let stalled = stall(&other);
    buffer.fill(2, &other).unwrap();
    let upload = buffer.upload(vec![3; KIB], &stream).unwrap();
    assert!(!upload.is_done() && !stalled.has_timed_out());
    drop(stalled);
    assert_eq!(buffer.to_vec(&stream).unwrap(), [3; KIB]);
    rig.verify();
}

#[test]
fn the_cpu_waits_to_write_what_a_kernel_reads_also_after_reading_it() {
    let (rig, [stream], _) = idle_buffer();
    let mut host = HostBuffer::<u8>::zeroed(KIB, &rig.device).unwrap();
    let (_stalled, guard) = (brief_stall(&stream), host.on(&stream).unwrap());
    // SAFETY: the kernel touches nothing.
    unsafe { rig.simulator().launch(&stream, vec![Access::read(guard.address(), KIB)], |_| ()) }.unwrap();
    drop(guard);
    assert_eq!(host[0], 0);
    rig.simulator().host_access(Access::write(host.as_mut_ptr() as usize, KIB));
    rig.verify();
}

#[test]
fn a_graph_does_not_keep_a_buffer_that_was_only_dropped_during_its_capture() {
    for is_pending in [false, true] {
        let (rig, [stream], mut buffer) = idle_buffer();
        let pool = buffer.resource().clone();
        if is_pending {
            buffer.fill(1, &stream).unwrap();
        }
        let drop_it = || {
            drop(buffer);
            Ok::<_, Error>(())
        };
        let _graph = stream.capture(drop_it).unwrap();
        rig.device.synchronize().unwrap();
        pool.trim().unwrap();
        assert_eq!(pool.reserved_bytes(), 0);
    }
}

#[test]
fn a_buffer_that_two_streams_still_read_goes_back_to_its_resource_at_once() {
    let (rig, readers @ [_, _], buffer) = idle_buffer();
    let (pool, gates) = (buffer.resource().clone(), readers.each_ref().map(|reader| reader.stall().unwrap()));
    readers.iter().for_each(|reader| drop(buffer.on(reader).unwrap()));
    drop(buffer);
    assert_eq!((pool.usage().live, pool.usage().pending), (0, KIB));
    drop(gates);
    rig.verify();
}

#[test]
fn one_half_of_a_split_does_not_wait_for_work_on_the_other() {
    let (_rig, [first, second], mut buffer) = idle_buffer();
    buffer.fill(1, &first).unwrap();
    let (mut left, mut right) = buffer.as_view_mut().split_at(0, 8).unwrap();
    let stalled = stall(&first);
    left.fill(2, &first).and_then(|()| right.fill(3, &second)).unwrap();
    second.synchronize().unwrap();
    assert!(!stalled.has_timed_out());
}

#[test]
fn a_free_waits_for_a_reader_whose_guard_was_open_beside_one_that_a_write_has_followed() {
    let (rig, [first, second, writer], mut buffer) = idle_buffer();
    let _gates = [&first, &second].map(|reader| reader.stall().unwrap());
    let (left, right) = (buffer.slice(..8).unwrap(), buffer.slice(8..).unwrap());
    drop([left.on(&first).unwrap(), right.on(&second).unwrap()]);
    buffer.slice_mut(..8).unwrap().fill(1, &writer).unwrap();
    let before = rig.simulator().calls(Call::StreamWait);
    drop(buffer);
    assert_eq!(rig.simulator().calls(Call::StreamWait) - before, 2, "for the writer and the second reader");
}

#[test]
fn a_stream_that_uses_a_buffer_of_a_capture_is_not_drawn_into_it() {
    let (_rig, [captured, outsider], mut buffer) = idle_buffer();
    let use_on_both = || {
        buffer.fill(1, &captured)?;
        buffer.fill(2, &outsider).map(|()| outsider.is_capturing())
    };
    assert!(!captured.capture(use_on_both).unwrap().1);
    assert_eq!(buffer.to_vec(&outsider).unwrap(), [2; KIB]);
}

#[test]
fn a_captured_write_does_not_stand_in_for_the_work_from_before_its_capture() {
    let (rig, [stream], mut buffer) = idle_buffer();
    let _gate = stream.stall().unwrap();
    buffer.fill(1, &stream).unwrap();
    let _graph = stream.capture(|| buffer.fill(2, &stream)).unwrap();
    assert!(is_held_back(&rig, &mut buffer, 0, false));
}

#[test]
fn a_graph_from_before_a_guard_does_not_keep_its_buffer() {
    let (_rig, [stream, other], mut buffer) = idle_buffer();
    let (pool, capture_nothing) = (buffer.resource().clone(), |on: &Stream| on.capture(|| Ok::<_, Error>(())).unwrap());
    let (_earlier, in_use) = (capture_nothing(&stream), buffer.on_mut(&stream).unwrap());
    let _elsewhere = capture_nothing(&other);
    drop(in_use);
    drop(buffer);
    assert_eq!(pool.trim().map(|_| pool.reserved_bytes()).unwrap(), 0);
}
