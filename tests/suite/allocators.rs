//! Fixed blocks, bins, the bump allocator, fallbacks and callbacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memres::sim::{Call, Config, Fault};
use memres::{
    Bump, Callbacks, Device, DeviceResource, DriverError, Error, Fallback, MemoryKind, MemoryResource, Statistics,
    Stream, code,
};

use crate::support::*;

const NONE: &Stream = &Stream::NONE;

#[test]
fn any_fixed_block_fits_any_request_and_larger_ones_are_refused() {
    let fixed = memres::stack("fixed(device, block=1MiB, max=2MiB)", &Device::simulated()).unwrap();
    let [small, _large] = [1, MIB].map(|bytes| take(&fixed, bytes, NONE).unwrap());
    assert_eq!((small.size(), fixed.usage().live), (1, 2 * MIB));
    assert!(take(&fixed, 1, NONE).unwrap_err().to_string().contains("`fixed` refused"));
    let address = small.address();
    give(&fixed, small, NONE);
    assert_eq!(take(&fixed, MIB, NONE).unwrap().address(), address);
    let error = take(&fixed, MIB + 1, NONE).unwrap_err();
    assert!(matches!(error, Error::BlockSize { max: MIB, .. }) && !error.is_out_of_memory(), "{error}");
}

#[test]
fn a_pool_over_fixed_blocks_asks_for_less_when_its_slab_is_too_large() {
    let pool = memres::stack("pool(fixed(device, block=1MiB))", &Device::simulated()).unwrap();
    assert_eq!(take(&pool, 1000, NONE).unwrap().size(), 1000);
}

#[test]
fn bins_route_by_size_and_every_branch_can_be_found() {
    let bins = memres::stack("bins(stats(device), limit(device, max=1GiB), max=1000)", &Device::simulated()).unwrap();
    assert_eq!(format!("{bins:?}"), "bins(limit(device), stats(device))");
    let blocks = [1, 1000, 1001].map(|bytes| take(&bins, bytes, NONE).unwrap());
    let small = || bins.find::<Statistics>().unwrap().snapshot().current_bytes;
    assert_eq!((small(), bins.usage().live, bins.reserved_bytes()), (1001, 2002, 2002));
    blocks.into_iter().for_each(|block| give(&bins, block, NONE));
    assert_eq!((small(), bins.reserved_bytes()), (0, 0));
}

#[test]
fn bins_over_one_upstream_count_its_memory_once() {
    let bins = memres::stack("bins(pool(device))", &Device::simulated()).unwrap();
    let blocks = [300, 5000, 4 * MIB].map(|bytes| take(&bins, bytes, NONE).unwrap());
    assert_eq!((bins.usage().live, bins.usage().held()), (512 + 8192 + 4 * MIB, bins.reserved_bytes()));
    blocks.into_iter().for_each(|block| give(&bins, block, NONE));
    let held = bins.reserved_bytes();
    assert_eq!((bins.trim().unwrap(), bins.reserved_bytes()), (held, 0));
}

#[test]
fn a_bump_is_not_reset_while_blocks_live() {
    let bump = Bump::new(DeviceResource::new(&Device::simulated()), 1024).unwrap();
    let [first, second] = [1, 300].map(|bytes| take(&bump, bytes, NONE).unwrap());
    let start = first.address();
    assert_eq!(second.address(), start + 256);
    give(&bump, first, NONE);
    assert_matches!(bump.reset(), Err(Error::BlocksLive(1)));
    assert!(take(&bump, 512, NONE).unwrap_err().is_out_of_memory());
    give(&bump, second, NONE);
    bump.reset().unwrap();
    assert_eq!(take(&bump, 1, NONE).unwrap().address(), start);
}

on_both_back_ends! {
    fn a_reset_is_ordered_after_pending_work_without_blocking(rig) {
        let (bump, [a, b]) = (Bump::new(rig.stack("device"), 8 * MIB).unwrap(), rig.streams());
        let stalled = stall(&a);
        let address = rig.cycle(&bump, 4 * MIB, &a);
        // The second reset must not forget what the first was waiting for.
        (0..2).for_each(|_| bump.reset().unwrap());
        let survivor = rig.allocate(&bump, 4 * MIB, &b);
        assert!(survivor.address() == address && !stalled.has_timed_out());
        drop(stalled);
        a.synchronize().unwrap();
        rig.free(&bump, survivor, &b);
    }

    fn the_cpu_gets_bump_memory_only_when_the_last_frame_has_finished(rig) {
        let (bump, [stream]) = (Bump::new(rig.stack("pinned"), MIB).unwrap(), rig.streams());
        let _stalled = brief_stall(&stream);
        assert_eq!(rig.cycle(&bump, MIB, &stream), rig.cycle(&bump, MIB, &stream));
    }

    fn a_bump_is_not_reset_under_a_graph(rig) {
        let (bump, [stream]) = (Bump::new(rig.stack("device"), MIB).unwrap(), rig.streams());
        let (graph, _) = stream.capture(|| rig.probe.cycle(&bump, MIB, &stream)).unwrap();
        assert_matches!(bump.reset(), Err(Error::Driver(DriverError::Capturing(_))));
        // SAFETY: the graph uses only a block that its capture allocated.
        unsafe { graph.launch(&stream) }.unwrap();
        drop(graph);
        assert!(eventually(|| stream.synchronize().is_ok() && bump.reset().is_ok()));
    }

    fn a_block_from_the_fallback_is_not_reused_under_pending_work(rig) {
        let (resource, [stream]) = (rig.stack("fallback(pool(pinned, max=2MiB), pool(pinned))"), rig.streams());
        let (fallback, filler) = (resource.find::<Fallback>().unwrap(), rig.allocate(&resource, 2 * MIB, &stream));
        let _stalled = brief_stall(&stream);
        let spilled = rig.allocate(&resource, MIB, &stream);
        assert_eq!(fallback.blocks_from_second(), 1);
        rig.free(&resource, spilled, &stream);
        rig.cycle(&resource, MIB, &stream);
        rig.free(&resource, filler, &stream);
        assert_eq!(fallback.blocks_from_second(), 0);
    }
}

#[test]
fn a_fallback_covers_only_for_lack_of_room() {
    let rig = Rig::with_capacity(8 * MIB);
    let resource = rig.stack("fallback(pool(device), limit(pinned, max=16MiB))");
    let refusal = take(&resource, 32 * MIB, NONE).unwrap_err().to_string();
    assert!(refusal.contains("`fallback` refused 32.00 MiB") && refusal.contains("because `limit`"), "{refusal}");
    rig.simulator().inject(Fault::new(Call::Map, code::UNKNOWN));
    assert_matches!(take(&resource, MIB, NONE), Err(Error::Driver(_)));
}

#[test]
fn callbacks_that_give_null_or_a_misaligned_address_are_refused() {
    let freed = Arc::new(AtomicUsize::new(0));
    let theirs = freed.clone();
    let note_free = move |block: memres::Block, _: &Stream| theirs.store(block.address(), Ordering::Relaxed);
    // SAFETY: no address that these give is accepted, so there is no block to keep valid.
    let resource = unsafe { Callbacks::new(MemoryKind::Device(0), None, |layout, _| Ok(layout.size() - 1), note_free) };
    assert!(take(&resource, 1, NONE).unwrap_err().is_out_of_memory());
    assert_matches!(take(&resource, 65, NONE), Err(Error::Alignment { requested: 256, max: 64, .. }));
    assert_eq!(freed.load(Ordering::Relaxed), 64);
}

#[test]
fn a_stack_that_makes_no_sense_is_refused_with_the_reason() {
    let [device, other] = Device::simulated_group(Config::default());
    for (description, reason) in [
        ("prefetch(pool(device))", "makes no sense over device 0 memory"),
        ("fallback(pool(device), host)", "cannot mix device 0 memory with pageable host memory"),
        ("bins(host, device, max=1KiB)", "no container could use it"),
        ("bins(device, min=300, max=500)", "no power of two"),
        ("bins(device, device)", "needs `max`"),
        ("peer(pool(device))", "as in pool(peer(device))"),
        ("peer(async)", "directly over `device`"),
        ("peer(device, with=0)", "its peers are [1]"),
        ("align(device, to=3000)", "a power of two"),
        ("fixed(device, block=0)", "above zero"),
        ("bump(device, size=0)", "above zero"),
        ("guard(device, zone=0)", "at least one byte"),
        ("fail(device, percent=101)", "from 0 to 100"),
        ("track(device, backtraces=maybe)", "one of on, off"),
        ("fallback(device)", "write fallback(UPSTREAM, UPSTREAM)"),
    ] {
        let error = memres::stack(description, &device).unwrap_err().to_string();
        assert!(error.contains(reason), "{description}: {error}");
    }
    for (second, reason) in [(other, "with device 1 memory"), (Device::simulated(), "different back ends")] {
        let error = Fallback::new(DeviceResource::new(&device), DeviceResource::new(&second)).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
