//! Rare cases of containers and copies: empty, forgotten, spilled, foreign, captured, or on a failed device.

use memres::cudarc::driver::{CudaContext, sys};
use memres::sim::{Call, Config, Fault};
use memres::{
    AsView, AsViewMut, Device, DeviceBuffer, DriverError, Error, Fallback, HostBuffer, MemoryResource, Path,
    Registered, Shape, Statistics, Stream, View, ViewMut, code,
};

use crate::support::*;

/// Captures a copy of `shape`'s elements that takes `path`. Returns whether it replays with new data; if not, it was
/// refused by name.
fn replays(
    from: &mut dyn AsViewMut<u8>,
    to: &mut dyn AsViewMut<u8>,
    shape: Shape,
    path: Path,
    stream: &Stream,
) -> bool {
    let (source, mut target) = (View::new(&*from, shape).unwrap(), ViewMut::new(&mut *to, shape).unwrap());
    assert_eq!(memres::plan(&source, &target).unwrap().path(), path);
    let graph = match stream.capture(|| memres::copy(&source, &mut target, stream)) {
        Err(Error::Driver(DriverError::Capturing(_))) => return false,
        captured => captured.unwrap().0,
    };
    for value in [1, 2] {
        memres::fill(from, value, stream).unwrap();
        let writing = target.on_mut(stream).unwrap();
        // SAFETY: the source was last written on `stream`, and the guard lends it the target.
        unsafe { graph.launch(stream) }.unwrap();
        drop(writing);
        assert!(target.to_vec(stream).unwrap().iter().all(|&byte| byte == value), "{path:?}");
    }
    true
}

on_both_back_ends! {
    fn each_copy_path_replays_with_new_data_or_is_refused_by_name(rig) {
        let [stream] = rig.streams();
        let [small, large] = [KIB, 2 * MIB].map(|len| Shape::row_major(&[len]).unwrap());
        let [wide_rows, narrow_rows] = [512, 8].map(|width| Shape::pitched(16, width, 600).unwrap());
        for (from, to, shape, path, can_be_captured) in [
            ("pinned buffer", "device", small, Path::Dma, true),
            ("pinned buffer", "device", wide_rows, Path::RowDma, true),
            ("device", "device", narrow_rows, Path::Kernel, true),
            ("pinned", "device", small, Path::Dma, false),
            ("pageable", "device", small, Path::DriverPageable, false),
            ("device", "pageable", large, Path::Staged, false),
            ("pinned buffer", "pageable", small, Path::Cpu, false),
        ] {
            let [mut source, mut target] = [from, to].map(|kind| rig.holding(kind, &vec![0u8; 2 * MIB], &stream));
            assert_eq!(replays(&mut *source, &mut *target, shape, path, &stream), can_be_captured, "{from} to {to}");
        }
    }

    fn a_dropped_upload_from_a_fallbacks_block_sends_the_original_bytes(rig) {
        let (pinned, [stream]) = (rig.stack("fallback(pool(pinned, max=2MiB), pool(pinned))"), rig.streams());
        let mut device = DeviceBuffer::<u8>::zeroed(MIB, &stream).unwrap();
        let _filler = HostBuffer::<u8>::zeroed_in(2 * MIB, pinned.clone()).unwrap();
        let source = HostBuffer::filled_in(MIB, 1u8, pinned.clone()).unwrap();
        assert_eq!(pinned.find::<Fallback>().unwrap().blocks_from_second(), 1);
        let _stalled = brief_stall(&stream);
        drop(device.upload(source, &stream).unwrap());
        let _overwriter = HostBuffer::filled_in(MIB, 2u8, pinned).unwrap();
        assert!(device.to_vec(&stream).unwrap() == vec![1; MIB]);
    }

    fn forgotten_containers_keep_their_memory_for_pending_work(rig) {
        let ([stream], pool, pinned) = (rig.streams(), rig.stack("pool(device)"), rig.stack("pool(pinned)"));
        let mut seen = DeviceBuffer::<u8>::zeroed(3 * KIB, &stream).unwrap();
        let device = DeviceBuffer::filled_in(KIB, 1u8, &stream, pool.clone()).unwrap();
        let host = HostBuffer::filled_in(KIB, 2u8, pinned.clone()).unwrap();
        let registered = Registered::new(vec![3u8; MIB], &rig.device).unwrap();
        let _stalled = brief_stall(&stream);
        memres::copy(&device, &mut seen.slice_mut(..KIB).unwrap(), &stream).unwrap();
        std::mem::forget(device);
        std::mem::forget(seen.slice_mut(KIB..2 * KIB).unwrap().upload(host, &stream).unwrap());
        std::mem::forget(seen.slice_mut(2 * KIB..).unwrap().upload_part(registered, ..KIB, &stream).unwrap());
        assert_eq!([&pool, &pinned].map(|resource| resource.usage().live), [KIB; 2]);
        drop((pool, pinned));
        assert!(seen.to_vec(&stream).unwrap() == [[1; KIB], [2; KIB], [3; KIB]].concat());
    }

    fn a_slice_that_someone_else_has_pinned_is_not_staged(rig) {
        let ([stream], theirs, data) = (rig.streams(), rig.stack("pinned"), pattern(MIB + KIB, 1));
        let block = take(&theirs, data.len(), &Stream::NONE).unwrap();
        // SAFETY: the block is pinned memory of that length that only this slice uses until it is freed.
        let slice = unsafe {
            block.as_ptr().copy_from(data.as_ptr(), data.len());
            std::slice::from_raw_parts(block.as_ptr(), data.len())
        };
        let device = DeviceBuffer::from_slice(slice, &stream).unwrap();
        assert_eq!([slice, &data].map(|from| memres::plan(from, &device).unwrap().path()), [Path::Dma, Path::Staged]);
        assert!(device.to_vec(&stream).unwrap() == data);
        give(&theirs, block, &Stream::NONE);
    }

    fn empty_buffers_pass_through_every_layer_on_many_threads(rig) {
        let layers = "guard(align(bins(fallback(fixed(pool(device), block=1KiB), bump(device, size=1MiB))), to=4KiB))";
        let resource = rig.stack(&format!("stats(track(trace(limit(fail({layers}, times=0), max=0))))"));
        let before = resource.usage();
        let work = || {
            let [stream] = rig.streams();
            for _ in 0..50 {
                let units = DeviceBuffer::filled_in(9, (), &stream, resource.clone()).unwrap();
                assert_eq!(units.try_clone(&stream).unwrap().to_vec(&stream).unwrap().len(), 9);
                let mut empty = DeviceBuffer::<u32>::zeroed_in(0, &stream, resource.clone()).unwrap();
                memres::copy(&View::new(&[0; 0], [3, 0]).unwrap(), &mut empty.view_mut([3, 0]).unwrap(), &stream).unwrap();
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(work))));
        let counts = resource.find::<Statistics>().unwrap().snapshot();
        assert_eq!((counts.current_count, counts.total_count, counts.total_bytes), (0, 8 * 50 * 3, 0));
        assert_eq!(resource.usage(), before);
    }

    fn a_refusal_counts_the_memory_that_a_graph_holds_as_pending(rig) {
        let (pool, [stream]) = (rig.stack("pool(device, max=8MiB)"), rig.streams());
        let (graph, _) = stream.capture(|| rig.probe.cycle(&pool, 6 * MIB, &stream)).unwrap();
        let Err(Error::OutOfMemory(refusal)) = take(&pool, 4 * MIB, &stream) else { panic!("it fits") };
        assert_eq!((refusal.usage.live, refusal.usage.pending), (0, 6 * MIB));
        // SAFETY: the graph uses only a block that its capture allocated.
        unsafe { graph.launch(&stream) }.unwrap();
    }
}

#[test]
fn copies_between_two_devices_replay_with_new_data_or_are_refused_by_name() {
    let rigs = Device::simulated_group::<2>(Config::default()).map(Rig::on);
    let streams = rigs.each_ref().map(|rig| rig.device.new_stream().unwrap());
    let [mut from, mut to] = streams.each_ref().map(|stream| DeviceBuffer::zeroed(KIB, stream).unwrap());
    assert!(replays(&mut from, &mut to, Shape::row_major(&[KIB]).unwrap(), Path::PeerDma, &streams[0]));
    assert!(!replays(&mut from, &mut to, Shape::pitched(4, 8, 16).unwrap(), Path::Staged, &streams[0]));
    rigs[0].verify();
}

#[test]
fn after_a_fatal_error_cached_memory_gives_no_usable_buffer() {
    let rig = Rig::simulated(Config::default());
    let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
    rig.cycle(&pool, MIB, &stream);
    rig.simulator().inject(Fault::new(Call::HostWait, code::ILLEGAL_ADDRESS));
    stream.synchronize().unwrap_err();
    // SAFETY: the device has failed, so no read gives an element.
    let unwritten = unsafe { DeviceBuffer::<u8>::uninit_in(KIB * KIB, &stream, pool.clone()) };
    let read = unwritten.and_then(|buffer| buffer.as_view().get(0, &stream));
    for outcome in [read.map(drop), DeviceBuffer::<u8>::zeroed_in(MIB, &stream, pool).map(drop)] {
        assert_matches!(&outcome, Err(Error::Driver(error)) if error.is_fatal());
    }
}

/// The CPU reads write-combined memory many times slower. Larger blocks are ordinary pages that have been registered.
#[test]
#[ignore = "needs a GPU"]
fn gpu_pinned_memory_is_not_write_combined() {
    let (rig, _current) = (Rig::gpu(), CudaContext::new(0).unwrap());
    let (mut buffer, mut flags) = (HostBuffer::<u8>::zeroed_in(KIB, rig.stack("pinned")).unwrap(), u32::MAX);
    // SAFETY: `flags` is valid to write, and a context is current.
    unsafe { sys::cuMemHostGetFlags(&raw mut flags, buffer.as_mut_ptr().cast()) }.result().unwrap();
    assert_eq!(flags & sys::CU_MEMHOSTALLOC_WRITECOMBINED, 0);
}
