//! Free memory serves a request wherever it is, and a refusal explains itself.

use memres::conformance::Stall;
use memres::sim::{Call, Config, Fault};
use memres::{AnyResource, AsyncResource, Error, Limit, MemoryResource, Pool, Statistics, code};

use crate::support::*;

/// Leaves most of 256 MiB free, but in holes, on several streams and in both size classes. Then asks for it in one piece.
fn gather_scattered_memory(rig: &Rig, pool: &AnyResource) {
    let streams = rig.streams::<3>();
    let (mut kept, mut freed) = (Vec::new(), Vec::new());
    for index in 0..12 {
        let stream = &streams[index % 3];
        freed.push((rig.allocate(pool, 14 * MIB, stream), stream));
        kept.push((rig.allocate(pool, 2 * MIB, stream), stream));
        freed.extend((0..8).map(|_| (rig.allocate(pool, 512 * KIB, stream), stream)));
    }
    freed.into_iter().for_each(|(block, stream)| rig.free(pool, block, stream));
    rig.cycle(pool, 230 * MIB, &streams[0]);
    kept.into_iter().for_each(|(block, stream)| rig.free(pool, block, stream));
    rig.cycle(pool, 256 * MIB, &streams[1]);
    pool.find::<Pool>().unwrap().validate().unwrap();
}

on_both_back_ends! {
    fn scattered_memory_serves_one_large_request(rig) {
        gather_scattered_memory(rig, &rig.stack("pool(device, max=256MiB)"));
    }

    fn adaptors_under_a_pool_count_its_pages_and_keep_its_remapping(rig) {
        let pool = rig.stack("pool(limit(stats(device), max=256MiB))");
        gather_scattered_memory(rig, &pool);
        let counts = pool.find::<Statistics>().unwrap().snapshot();
        assert_eq!((counts.current_bytes as usize, counts.peak_bytes), (256 * MIB, 256 * MIB));
        assert_eq!([pool.find::<Limit>().unwrap().used_bytes(), pool.usage().held()], [256 * MIB; 2]);
    }

    fn early_slabs_make_way_for_a_large_one(rig) {
        let (pool, [stream]) = (rig.stack("pool(limit(async, max=128MiB))"), rig.streams());
        for bytes in [KIB, 10 * MIB, 30 * MIB, 70 * MIB, 128 * MIB] {
            rig.cycle(&pool, bytes, &stream);
        }
    }

    fn small_survivors_do_not_hold_large_memory_hostage(rig) {
        for description in ["pool(device, max=128MiB)", "arena(device, size=128MiB)", "pool(async, max=128MiB)"] {
            let (pool, [stream]) = (rig.stack(description), rig.streams());
            let (large, small): (Vec<_>, Vec<_>) =
                (0..12).map(|_| (rig.allocate(&pool, 10 * MIB, &stream), rig.allocate(&pool, KIB, &stream))).unzip();
            large.into_iter().for_each(|block| rig.free(&pool, block, &stream));
            rig.cycle(&pool, 124 * MIB, &stream);
            small.into_iter().for_each(|block| rig.free(&pool, block, &stream));
        }
    }

    fn a_limit_that_is_not_whole_pages_can_be_used_up(rig) {
        let [stream] = rig.streams();
        for (description, bytes) in [
            ("pool(device, max=1MiB)", MIB),
            ("pool(device, max=100MB)", 100_000_000),
            ("pool(limit(device, max=3MiB))", 3 * MIB),
            ("pool(limit(pinned, max=300KiB))", 300 * KIB),
            ("pool(device, initial=5MiB, max=5MiB)", 5 * MIB),
        ] {
            let pool = rig.stack(description);
            rig.cycle(&pool, KIB, &stream);
            rig.cycle(&pool, bytes, &stream);
            assert!(take(&pool, bytes + 256, &stream).unwrap_err().is_out_of_memory(), "{description}");
        }
    }

    fn the_driver_pool_keeps_its_memory_and_leaves_others_alone(rig) {
        let [stream] = rig.streams();
        // SAFETY: it is the device's default pool, which is never destroyed.
        let default_pool = unsafe { AsyncResource::borrow_current(&rig.device) }.unwrap();
        let (before, own) = (default_pool.reserved_bytes(), rig.stack("async"));
        rig.cycle(&own, 64 * MIB, &stream);
        rig.verify();
        assert!(own.reserved_bytes() >= 64 * MIB && default_pool.reserved_bytes() <= before);
        assert!(own.trim().unwrap() >= 64 * MIB && own.reserved_bytes() == 0);
        if rig.device.simulator().is_none() {
            // The default pool still lets go of its memory at a synchronisation.
            rig.cycle(&default_pool, 64 * MIB, &stream);
            rig.verify();
            assert_eq!(default_pool.reserved_bytes(), 0);
        }
    }

    fn trim_reaches_through_adaptors_and_pending_frees(rig) {
        let [a, b] = rig.streams();
        for source in ["pool(device)", "pool(pool(device))", "pool(pinned)", "device", "async"] {
            let resource = rig.stack(&format!("stats(limit({source}, max=1GiB))"));
            let blocks = [64 * MIB, 32 * MIB].map(|bytes| rig.allocate(&resource, bytes, &a));
            let _stalled = Stall::new(&a, std::time::Duration::from_millis(200)).unwrap();
            b.wait(&a.fence()).unwrap();
            blocks.into_iter().zip([&a, &b]).for_each(|(block, stream)| rig.free(&resource, block, stream));
            assert_eq!((resource.trim().unwrap(), resource.reserved_bytes()), (96 * MIB, 0), "{source}");
        }
    }

    fn a_refusal_says_who_refused_and_where_the_memory_is(rig) {
        let (pool, [stream]) = (rig.stack("stats(pool(limit(device, max=64MiB)))"), rig.streams());
        let kept = rig.allocate(&pool, 41 * MIB, &stream);
        let Err(Error::OutOfMemory(refusal)) = take(&pool, 30 * MIB, &stream) else { panic!("it fits") };
        assert_eq!((refusal.requested, &*refusal.refused_by), (30 * MIB, "pool"));
        assert_eq!((refusal.usage.live, refusal.usage.cached, refusal.usage.largest_free), (41 * MIB, MIB, MIB));
        assert_eq!(refusal.upstream.as_ref().unwrap().limit, Some(64 * MIB));
        let text = refusal.to_string();
        let start = "out of memory: `pool` refused 30.00 MiB (41.00 MiB live, 0 B pending, 1.00 MiB cached, largest free";
        assert!(text.starts_with(start) && text.contains("because `limit` refused"), "{text}");
        rig.cycle(&pool, 23 * MIB, &stream);
        rig.free(&pool, kept, &stream);
    }

    fn the_whole_device_can_be_used_and_refused(rig) {
        let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
        let free = rig.device.free_memory().unwrap();
        let most = take(&pool, free - 512 * MIB, &stream).unwrap();
        assert!(take(&pool, GIB, &stream).unwrap_err().is_out_of_memory());
        rig.cycle(&pool, 256 * MIB, &stream);
        give(&pool, most, &stream);
        pool.trim().unwrap();
        assert_eq!(pool.reserved_bytes(), 0);
    }

    fn threads_that_fit_together_are_never_refused(rig) {
        let pool = rig.stack("pool(device, max=160MiB)");
        std::thread::scope(|scope| {
            for seed in 0..6 {
                let pool = &pool;
                scope.spawn(move || {
                    let (mut random, [stream]) = (fastrand::Rng::with_seed(seed), rig.streams());
                    (0..150).for_each(|_| _ = rig.cycle(pool, random.usize(1..20 * MIB), &stream));
                });
            }
        });
        pool.find::<Pool>().unwrap().validate().unwrap();
    }
}

#[test]
fn scattered_memory_serves_one_large_request_when_the_device_is_full() {
    let rig = Rig::with_capacity(256 * MIB);
    gather_scattered_memory(&rig, &rig.stack("pool(device)"));
}

#[test]
fn a_request_succeeds_when_only_the_growth_step_is_refused() {
    for description in ["pool(device)", "pool(async)"] {
        let rig = Rig::simulated(Config::default());
        let (pool, rival, [stream]) = (rig.stack(description), rig.stack("device"), rig.streams());
        let _large = take(&pool, 20 * GIB, &stream).unwrap();
        let _rest = take(&rival, rig.device.free_memory().unwrap() - 4 * MIB, &stream).unwrap();
        rig.cycle(&pool, 4 * MIB, &stream);
        rig.verify();
    }
}

#[test]
fn frees_work_while_upstream_fails_and_a_repeating_pattern_stops_calling_it() {
    for description in ["pool(device)", "pool(pinned)", "pool(async)"] {
        let rig = Rig::simulated(Config::default());
        let (pool, [stream]) = (rig.stack(description), rig.streams());
        let pattern = || {
            let blocks = [3 * MIB, 100, 40 * MIB, 70 * KIB, 9 * MIB].map(|bytes| rig.allocate(&pool, bytes, &stream));
            blocks.into_iter().for_each(|block| rig.free(&pool, block, &stream));
            stream.synchronize().unwrap();
        };
        (0..3).for_each(|_| pattern());
        let upstream_calls = [Call::Allocate, Call::Free, Call::Map, Call::Unmap, Call::Reserve];
        let after_warm_up = upstream_calls.map(|call| rig.simulator().calls(call));
        upstream_calls.into_iter().for_each(|call| rig.simulator().inject(Fault::new(call, code::UNKNOWN)));
        (0..50).for_each(|_| pattern());
        assert_eq!(upstream_calls.map(|call| rig.simulator().calls(call)), after_warm_up, "{description}");
        assert_eq!(pool.usage().live, 0);
        rig.simulator().heal();
        rig.verify();
    }
}

#[test]
fn an_arena_takes_half_of_the_free_memory_once() {
    let rig = Rig::with_capacity(GIB);
    let (arena, [stream]) = (rig.stack("arena(stats(device))"), rig.streams());
    rig.cycle(&arena, 512 * MIB, &stream);
    assert!(take(&arena, 512 * MIB + 1, &stream).unwrap_err().is_out_of_memory());
    assert_eq!(arena.trim().unwrap(), 0);
    let counts = arena.find::<Statistics>().unwrap().snapshot();
    assert_eq!((counts.total_count, counts.current_bytes as usize), (1, 512 * MIB));
}

#[test]
fn an_initial_size_serves_small_and_large_blocks() {
    let rig = Rig::simulated(Config::default());
    let (pool, [stream]) = (rig.stack("pool(device, initial=64MiB)"), rig.streams());
    let _blocks = [KIB, 30 * MIB, 500 * KIB, 20 * MIB].map(|bytes| rig.allocate(&pool, bytes, &stream));
    assert_eq!(pool.reserved_bytes(), 64 * MIB);
    let too_large = memres::stack("pool(device, initial=2GiB, max=1GiB)", &rig.device).unwrap_err();
    assert!(too_large.to_string().contains("above its maximum"), "{too_large}");
}

#[test]
fn a_plain_source_waits_for_pending_frees_before_it_refuses() {
    let rig = Rig::with_capacity(64 * MIB);
    let (source, [stream]) = (rig.stack("device"), rig.streams());
    let _stalled = brief_stall(&stream);
    (0..2).for_each(|_| _ = rig.cycle(&source, 64 * MIB, &stream));
    rig.verify();
}

#[test]
fn a_request_outlasts_a_slow_trim() {
    struct SlowToUnmap(std::sync::mpsc::Sender<()>);

    impl memres::Hook for SlowToUnmap {
        const NAME: &'static str = "slow";

        fn freed(&self, _: memres::Event<'_>) {
            let _ = self.0.send(());
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }

    let (rig, (unmapping, has_begun)) = (Rig::with_capacity(8 * MIB), std::sync::mpsc::channel());
    let pool = memres::Pool::new(memres::Adaptor::with_hook(rig.stack("device"), SlowToUnmap(unmapping))).unwrap();
    let [stream] = rig.streams();
    rig.cycle(&pool, 8 * MIB, &stream);
    std::thread::scope(|scope| {
        scope.spawn(|| pool.trim().unwrap());
        has_begun.recv().unwrap();
        rig.cycle(&pool, 8 * MIB, &stream);
    });
    rig.verify();
}
