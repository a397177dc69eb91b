//! The allocators and adaptors in the conformance suite: alone, and stacked at random.

use memres::sim::Config;
use memres::{AnyResource, Callbacks, Device, MemoryKind, MemoryResource, OomHandler, conformance, conformance_tests};

stacks! {
    fixed: "fixed(device, block=8MiB)",
    fixed_pinned: "fixed(pinned, block=8MiB)",
    bins: "bins(pool(device))",
    bins_of_two_kinds: "bins(pool(managed), pool(device), max=4KiB)",
    bump: "bump(device, size=512MiB)",
    bump_that_resets_itself: "fallback(bump(device, size=64MiB), pool(device))",
    pinned_bump_that_resets_itself: "fallback(bump(pinned, size=64MiB), pool(pinned))",
    fallback_to_managed: "fallback(pool(device, max=16MiB), pool(managed))",
    fallback_to_pageable: "fallback(pool(pinned, max=16MiB), host)",
    fallback_from_failures: "fallback(fail(pool(device), percent=40), async)",
    aligned_pool: "align(pool(device), to=4KiB)",
    aligned_source: "align(device, to=64KiB, threshold=300)",
    prefetch: "prefetch(pool(managed), advice=prefer_device)",
    prefetch_under_pool: "pool(prefetch(managed))",
    track_and_trace: "track(trace(pool(track(device))))",
    guard: "guard(pool(device))",
    guard_of_full_pool: "guard(pool(device, max=96MiB), quarantine=1GiB)",
    guard_of_driver_pool: "guard(async, quarantine=0)",
    guard_of_pinned: "guard(pool(pinned))",
    guard_of_host: "guard(host)",
}

fn through_callbacks(pool: AnyResource) -> impl MemoryResource {
    let (kind, device, theirs) = (pool.kind(), pool.device().cloned(), pool.clone());
    let allocate = move |layout, stream: &_| pool.allocate(layout, stream).map(|block| block.address());
    // SAFETY: both functions forward to one pool, which keeps the contract.
    unsafe { Callbacks::new(kind, device.as_ref(), allocate, move |block, stream| theirs.deallocate(block, stream)) }
}

conformance_tests!(callbacks, |device| memres::stack("pool(device)", device).map(through_callbacks));
conformance_tests!(oom_handler, |device| {
    let flaky = memres::stack("fail(pool(device), after=3, times=2)", device)?;
    Ok(OomHandler::new(flaky, |_| true))
});

#[test]
fn peer_access_conforms() {
    for description in ["pool(peer(device))", "peer(device)"] {
        let [device, _peer] = Device::simulated_group(Config::default());
        conformance::check(&device, |device| memres::stack(description, device)).unwrap();
    }
}

/// A stack of `layers` layers over `source`. A layer that can run out stands in a fallback, which is not counted.
pub fn random_stack(random: &mut fastrand::Rng, source: &str, layers: usize) -> String {
    (0..layers).fold(source.into(), |up, _| match random.usize(..16) {
        0 | 1 => format!("pool({up})"),
        2 => format!("fallback(arena({up}, size=48MiB), {source})"),
        3 => format!("fallback(bump({up}, size=48MiB), {source})"),
        4 => format!("fallback(fixed({up}, block=1MiB), {source})"),
        5 => format!("fallback(fail({source}, percent=50), {up})"),
        6 => format!("bins({up}, min=4KiB, max=16KiB)"),
        7 => format!("bins({source}, {up}, max=300)"),
        8 => format!("align({up}, to=8KiB)"),
        9 | 10 => format!("guard({up}, poison=1KiB)"),
        11 => format!("limit({up}, max=64GiB)"),
        12 => format!("stats({up})"),
        13 => format!("track({up})"),
        14 if source == "managed" => format!("prefetch({up})"),
        _ => format!("trace({up})"),
    })
}

fn check_random_stacks(seeds: std::ops::Range<u64>, device: impl Fn(u64) -> Device) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let source = ["device", "device", "async", "pinned", "managed", "host"][random.usize(..6)];
        let layers = random.usize(2..=5);
        let description = random_stack(&mut random, source, layers);
        conformance::check(&device(seed), |device| memres::stack(&description, device))
            .unwrap_or_else(|failure| panic!("seed {seed}, {description}: {failure}"));
    }
}

#[test]
fn random_stacks_conform() {
    let count = crate::support::setting("MEMRES_RANDOM_STACKS", 24);
    check_random_stacks(0..count, |seed| Device::simulated_with(Config { seed, ..Config::default() }));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_stacks_conform() {
    check_random_stacks(0..6, |_| Device::cuda(0).expect("the GPU tests were asked for"));
}

#[test]
fn mixed_memory_has_the_kind_that_both_can_be_used_as() {
    for (first, second, kind) in [
        ("device", "managed", MemoryKind::Device(0)),
        ("pinned", "device", MemoryKind::Device(0)),
        ("pinned", "host", MemoryKind::Host),
        ("pinned", "managed", MemoryKind::Managed),
        ("pool(pinned)", "pinned", MemoryKind::Pinned),
    ] {
        assert_eq!(memres::stack(&format!("fallback({first}, {second})"), &Device::simulated()).unwrap().kind(), kind);
    }
}
