//! How much a pool takes and keeps, and how many driver calls that costs.

use std::collections::HashSet;

use memres::sim::{Call, Config, Fault};
use memres::{AnyResource, Block, Capabilities, MemoryResource, Pool, Stream, code};

use crate::support::*;

fn pool_with_streams<const N: usize>(description: &str) -> (Rig, AnyResource, [Stream; N]) {
    let rig = Rig::simulated(Config::default());
    let (pool, streams) = (rig.stack(description), rig.streams());
    (rig, pool, streams)
}

fn take_many(pool: &AnyResource, count: usize, bytes: usize, stream: &Stream) -> Vec<Block> {
    (0..count).map(|_| take(pool, bytes, stream).unwrap()).collect()
}

fn give_all(pool: &AnyResource, blocks: Vec<Block>, stream: &Stream) {
    blocks.into_iter().for_each(|block| give(pool, block, stream));
}

#[test]
fn pages_are_mapped_in_steps_that_grow_but_waste_under_a_hundredth() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    assert!(format!("{:?}", pool.find::<Pool>()).contains("up to 16.00 MiB"));
    for blocks in 1..=2048 {
        let _kept = take(&pool, 2 * MIB, &stream).unwrap();
        assert!(pool.reserved_bytes() <= blocks * 2 * MIB * 101 / 100, "{}", pool.usage());
    }
    let [maps, reservations] = [Call::Map, Call::Reserve].map(|call| rig.simulator().calls(call));
    assert!(maps <= 700 && reservations == 1, "{maps} maps, {reservations} reservations");
}

#[test]
fn slabs_are_shared_and_waste_at_most_a_quarter_or_32_mib() {
    let capabilities = Capabilities { virtual_memory: false, ..Capabilities::ALL };
    let rig = Rig::simulated(Config { capabilities, ..Config::default() });
    let (pool, [stream], before) = (rig.stack("pool(device)"), rig.streams(), rig.simulator().calls(Call::Allocate));
    for blocks in 1..=512 {
        let (_kept, live) = (take(&pool, 2 * MIB, &stream).unwrap(), blocks * 2 * MIB);
        assert!(pool.reserved_bytes() - live <= (live / 4).min(32 * MIB), "{}", pool.usage());
    }
    assert!(rig.simulator().calls(Call::Allocate) - before <= 52);
}

#[test]
fn hundreds_of_streams_each_take_little_and_reuse_their_own() {
    let (rig, pool, streams) = pool_with_streams::<320>("pool(device)");
    let _gates = streams.each_ref().map(|stream| stream.stall().unwrap());
    let cycle_all = || streams.each_ref().map(|stream| rig.cycle(&pool, KIB, stream));
    let addresses = cycle_all();
    assert_eq!((cycle_all(), pool.reserved_bytes()), (addresses, 320 * 128 * KIB));
    assert_eq!(rig.simulator().calls(Call::Record), 0);
}

#[test]
fn a_stream_keeps_some_small_memory_from_others_but_not_much() {
    for (mebibytes, is_taken_over) in [(16, false), (48, true)] {
        let (_rig, pool, [first, second]) = pool_with_streams("pool(device)");
        give_all(&pool, take_many(&pool, 2 * mebibytes, MIB / 2, &first), &first);
        let held = pool.reserved_bytes();
        let _kept = take_many(&pool, 16, MIB / 2, &second);
        assert_eq!(pool.reserved_bytes() == held, is_taken_over, "{mebibytes} MiB");
    }
}

#[test]
fn holes_are_unmapped_once_the_pool_is_a_quarter_larger_than_it_ever_needed_to_be() {
    let (rig, pool, [stream, other]) = pool_with_streams("pool(device)");
    rig.cycle(&pool, KIB, &other);
    let pair = |_| (take(&pool, 32 * MIB, &stream).unwrap(), take(&pool, 2 * MIB, &stream).unwrap());
    let (holes, _kept): (Vec<_>, Vec<_>) = (0..60).map(pair).unzip();
    let peak = pool.usage().live;
    give_all(&pool, holes, &stream);
    rig.device.synchronize().unwrap();
    let _within_the_bound = take_many(&pool, 8, 64 * MIB, &other);
    assert_eq!(rig.simulator().calls(Call::Unmap), 0);
    let _beyond_it = take_many(&pool, 16, 64 * MIB, &other);
    assert!((127..=135).contains(&(pool.reserved_bytes() * 100 / peak)), "{}", pool.usage());
}

#[test]
fn a_stream_hands_in_its_surplus_only_while_another_takes_memory() {
    let (rig, pool, [busy, other]) = pool_with_streams("pool(device)");
    rig.cycle(&pool, KIB, &other);
    let events_of_cycles = |stream: &[&Stream]| {
        let before = rig.simulator().calls(Call::Record);
        stream
            .iter()
            .cycle()
            .take(200)
            .for_each(|stream| give_all(&pool, take_many(&pool, 1, 16 * MIB, stream), stream));
        rig.simulator().calls(Call::Record) - before
    };
    assert!((10..30).contains(&events_of_cycles(&[&busy])));
    assert_eq!(events_of_cycles(&[&busy]), 0);
    assert_eq!((events_of_cycles(&[&other, &busy]) >= 200, pool.reserved_bytes()), (true, 18 * MIB));
}

#[test]
fn a_miss_takes_the_best_fit_of_the_other_streams_and_leaves_them_the_rest() {
    let (rig, pool, [first, second, third, taker]) = pool_with_streams("pool(device)");
    let sizes = [(4, &first), (2, &second), (4, &third)];
    let blocks = sizes.map(|(size, stream)| (take(&pool, size * MIB, stream).unwrap(), stream));
    let best_fit = blocks[1].0.address();
    blocks.into_iter().for_each(|(block, stream)| give(&pool, block, stream));
    assert_eq!(take(&pool, 2 * MIB, &taker).unwrap().address(), best_fit);
    assert_eq!(rig.simulator().calls(Call::Record), 1);
}

#[test]
fn a_hole_is_used_before_the_free_top_that_fits_better_and_counts_as_the_largest() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(device)");
    let [hole, _kept, top] = [8, 2, 2].map(|size| take(&pool, size * MIB, &stream).unwrap());
    let address = hole.address();
    give_all(&pool, vec![hole, top], &stream);
    assert_eq!(pool.usage().largest_free, 8 * MIB);
    assert_eq!(take(&pool, 2 * MIB, &stream).unwrap().address(), address);
}

#[test]
fn finished_seals_are_looked_at_while_clean_memory_lasts() {
    let (rig, arena, [owner, other]) = pool_with_streams("arena(device, size=16GiB)");
    let addresses = (0..200).map(|_| {
        let (block, gate) = (take(&arena, 32 * MIB, &owner).unwrap(), other.stall().unwrap());
        let address = block.address();
        give(&arena, block, &other);
        drop(gate);
        rig.device.synchronize().unwrap();
        address
    });
    assert!(addresses.collect::<HashSet<_>>().len() <= 70);
}

#[test]
fn a_stream_waits_only_once_the_pending_bytes_exceed_the_bound() {
    for (pending, waits) in [(8, false), (10, true)] {
        let (rig, pool, [stalled, other]) = pool_with_streams("pool(device, max_pending=8MiB)");
        let _gate = stalled.stall().unwrap();
        rig.cycle(&pool, pending * MIB, &stalled);
        let _block = take(&pool, 8 * MIB, &other).unwrap();
        assert_eq!((rig.simulator().calls(Call::StreamWait) > 0, pool.reserved_bytes() < 16 * MIB), (waits, waits));
    }
}

#[test]
fn a_large_pool_lets_a_thirty_second_of_itself_be_pending() {
    for (pending, waits) in [(200, false), (300, true)] {
        let (rig, pool, [owner, stalled]) = pool_with_streams("pool(device)");
        let (_kept, _gate) = (take(&pool, 8 * GIB, &owner).unwrap(), stalled.stall().unwrap());
        give(&pool, take(&pool, pending * MIB, &owner).unwrap(), &stalled);
        let _block = take(&pool, pending * MIB, &owner).unwrap();
        assert_eq!(rig.simulator().calls(Call::StreamWait) > 0, waits, "{pending} MiB");
    }
}

#[test]
fn a_pool_gives_back_every_slab_for_a_block_of_its_whole_maximum() {
    let capabilities = Capabilities { virtual_memory: false, ..Capabilities::ALL };
    let rig = Rig::simulated(Config { capabilities, ..Config::default() });
    let (pool, [stream]) = (rig.stack("pool(device, max=8MiB)"), rig.streams());
    give_all(&pool, take_many(&pool, 4, 2 * MIB, &stream), &stream);
    assert_eq!(take(&pool, 8 * MIB, &stream).unwrap().size(), pool.reserved_bytes());
}

#[test]
fn a_pool_asks_for_fewer_addresses_before_it_gives_up_on_pages() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    rig.simulator().inject(Fault::new(Call::Reserve, code::OUT_OF_MEMORY).times(3));
    let _block = take(&pool, 2 * MIB, &stream).unwrap();
    assert_eq!([Call::Reserve, Call::Map].map(|call| rig.simulator().calls(call)), [4, 1]);
}

#[test]
fn available_memory_is_the_room_to_grow_and_all_that_is_free_or_pending() {
    for description in ["pool(device, max=64MiB)", "pool(limit(device, max=64MiB))", "pool(pinned, max=64MiB)"] {
        let (_rig, pool, [stream, stalled]) = pool_with_streams(description);
        let [_live, cached, pending] = [2, 4, 6].map(|size| take(&pool, size * MIB, &stream).unwrap());
        let _gate = stalled.stall().unwrap();
        give(&pool, cached, &stream);
        give(&pool, pending, &stalled);
        assert_eq!(pool.available(), Some(62 * MIB), "{description}");
    }
}

#[test]
fn a_trim_gives_unused_addresses_back_and_keeps_those_in_use() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    let _small = take(&pool, KIB, &stream).unwrap();
    for reservations in [2, 3] {
        [2 * MIB, 900 * KIB].into_iter().for_each(|bytes| _ = rig.cycle(&pool, bytes, &stream));
        assert_eq!((pool.trim().unwrap(), rig.simulator().calls(Call::Reserve)), (2 * MIB, reservations));
    }
}

#[test]
fn a_block_grows_in_place_into_free_or_fresh_memory_and_no_further() {
    for description in ["pool(device, max=64MiB)", "arena(device, size=64MiB)"] {
        let (_rig, pool, [stream]) = pool_with_streams(description);
        let mut block = take(&pool, 3 * MIB - 100, &stream).unwrap();
        for (bytes, grows) in [(3 * MIB, true), (4 * MIB, true), (65 * MIB, false), (64 * MIB, true)] {
            // SAFETY: the block is live, and no size is less than its own.
            assert_eq!(unsafe { pool.grow_in_place(&mut block, bytes, &stream) }, grows, "{description}: {bytes}");
            assert_eq!((pool.usage().live, block.size() == bytes), (block.size(), grows), "{description}");
        }
    }
}

#[test]
fn a_block_that_is_larger_than_the_device_is_refused_without_a_driver_call() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    assert!(take(&pool, 80 * GIB + 1, &stream).unwrap_err().is_out_of_memory());
    assert_eq!(rig.simulator().calls(Call::Reserve), 0);
    assert!(take(&pool, 80 * GIB, &stream).is_ok());
}

#[test]
fn an_arena_takes_whole_huge_pages_unless_there_is_too_little() {
    for (capacity, size) in [(11 * MIB, 4 * MIB), (MIB, MIB / 2)] {
        let rig = Rig::with_capacity(GIB);
        assert_eq!(rig.stack(&format!("arena(limit(device, max={capacity}))")).usage().held(), size);
    }
}

#[test]
fn an_arena_takes_one_gib_where_upstream_cannot_tell_what_it_has() {
    assert_eq!(Rig::with_capacity(GIB).stack("arena(host)").usage().held(), GIB);
}

#[test]
fn an_empty_block_takes_nothing_from_a_stream_that_has_free_memory() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    let dangling = take(&pool, 0, &stream).unwrap().address();
    rig.cycle(&pool, KIB, &stream);
    assert_eq!(take(&pool, 0, &stream).unwrap().address(), dangling);
    pool.find::<Pool>().unwrap().validate().unwrap();
}

#[test]
fn a_pool_that_is_dropped_with_a_live_block_waits_for_streams_that_it_does_not_know() {
    let (rig, pool, [known, unknown]) = pool_with_streams("pool(device)");
    let (block, _stalled) = (take(&pool, MIB, &known).unwrap(), brief_stall(&unknown));
    // SAFETY: the block is live, and the pool's drop waits for the fill, which the simulator checks.
    unsafe { unknown.fill_raw(block.address(), 1, MIB) }.unwrap();
    drop(pool);
    rig.verify();
}

#[test]
fn a_trim_does_not_wait_for_a_stream_that_ended_with_nothing_free() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(device)");
    let (_live, stalled) = (take(&pool, 2 * MIB, &stream).unwrap(), stall(&stream));
    drop(stream);
    assert!(pool.trim().unwrap() == 0 && !stalled.has_timed_out());
}

#[test]
fn the_host_does_not_spin_while_it_waits_for_one_stream() {
    let (rig, pool, [stream]) = pool_with_streams("pool(pinned, max=2MiB)");
    let _stalled = brief_stall(&stream);
    (0..2).for_each(|_| _ = rig.cycle(&pool, 2 * MIB, &stream));
    assert!(rig.simulator().calls(Call::Query) < 20);
}

#[test]
fn growth_is_exact_after_a_refusal_and_in_steps_again_once_there_is_room() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    let (_most, rival) = (take(&pool, 50 * GIB, &stream).unwrap(), rig.stack("device"));
    let rest = take(&rival, 30 * GIB, &stream).unwrap();
    assert!(take(&pool, 2 * MIB, &stream).unwrap_err().is_out_of_memory());
    give(&rival, rest, &stream);
    let growth = [(); 2].map(|()| take(&pool, 2 * MIB, &stream).map(|_| pool.reserved_bytes() - 50 * GIB).unwrap());
    assert_eq!(growth, [2 * MIB, 18 * MIB]);
}

#[test]
fn small_blocks_of_an_arena_cost_no_event() {
    let (rig, arena, [stream]) = pool_with_streams("arena(device, size=64MiB)");
    [2 * MIB, KIB].into_iter().for_each(|bytes| _ = rig.cycle(&arena, bytes, &stream));
    assert_eq!(rig.simulator().calls(Call::Record), 0);
}

#[test]
fn a_seal_that_takes_in_an_older_one_waits_for_the_newer_work() {
    let (_rig, pool, [stream, other]) = pool_with_streams("pool(device, max_pending=1GiB)");
    let mut blocks = take_many(&pool, 100, 2 * MIB, &stream);
    let mut seal_one_by_one = |count| {
        for block in blocks.drain(..count) {
            give(&pool, block, &stream);
            let _kept = take(&pool, 2 * MIB, &other).unwrap();
        }
    };
    let older_work = stream.stall().unwrap();
    seal_one_by_one(90);
    let (between, _newer_work) = (stream.fence(), stream.stall().unwrap());
    seal_one_by_one(10);
    older_work.open();
    between.wait().unwrap();
    assert!(pool.usage().pending >= 20 * MIB, "{}", pool.usage());
}

#[test]
fn a_seal_never_takes_in_that_of_another_stream() {
    let (_rig, pool, [quick, slow, other]) = pool_with_streams("pool(device, max_pending=1GiB)");
    let mut blocks = [&quick, &slow].map(|stream| take_many(&pool, 60, 2 * MIB, stream));
    let [quick_work, _slow_work] = [&quick, &slow].map(|stream| stream.stall().unwrap());
    for turn in (0..120).rev().map(|turn| turn % 2) {
        give(&pool, blocks[turn].pop().unwrap(), [&quick, &slow][turn]);
        let _kept = take(&pool, 2 * MIB, &other).unwrap();
    }
    quick_work.open();
    quick.synchronize().unwrap();
    assert_eq!(pool.usage().pending, 120 * MIB);
}

#[test]
fn blocks_of_other_streams_are_sealed_together_once_they_pass_16_mib() {
    let (rig, pool, [owner, other]) = pool_with_streams("pool(device)");
    let mut blocks = take_many(&pool, 9, 2 * MIB, &owner);
    let last = blocks.split_off(8);
    give_all(&pool, blocks, &other);
    assert_eq!(rig.simulator().calls(Call::Record), 0);
    give_all(&pool, last, &other);
    assert_eq!(rig.simulator().calls(Call::Record), 1);
}

#[test]
fn freeing_an_empty_block_leaves_nothing_to_wait_for() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    give(&pool, take(&pool, 0, &stream).unwrap(), &stream);
    assert_eq!((pool.trim().unwrap(), rig.simulator().calls(Call::Record)), (0, 0));
}

#[test]
fn a_driver_error_that_follows_a_refusal_is_not_retried() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    rig.simulator().inject(Fault::new(Call::Map, code::OUT_OF_MEMORY).times(1));
    rig.simulator().inject(Fault::new(Call::Map, code::UNKNOWN));
    assert!(!take(&pool, MIB, &stream).unwrap_err().is_out_of_memory());
    assert_eq!(rig.simulator().calls(Call::Map), 2);
}

#[test]
fn an_over_aligned_request_does_not_get_the_pending_memory_of_a_stream_that_is_gone() {
    let rig = Rig::simulated(Config::default());
    let (pool, [gone]) = (rig.stack("pool(device)"), rig.streams());
    let gate = gone.stall().unwrap();
    rig.cycle(&pool, 8 * KIB, &gone);
    drop(gone);
    let ([next], layout) = (rig.streams(), std::alloc::Layout::from_size_align(4 * KIB, 4 * KIB).unwrap());
    // SAFETY: the block was just allocated on `next`.
    let block = unsafe { rig.probe.stamp(pool.allocate(layout, &next).unwrap(), &next) }.unwrap();
    rig.free(&pool, block, &next);
    gate.open();
    rig.verify();
}

#[test]
fn a_block_that_outlives_its_stream_waits_for_that_stream_and_no_other() {
    let rig = Rig::simulated(Config::default());
    let (pool, [slow, quick, next]) = (rig.stack("pool(device)"), rig.streams());
    let [slow_gate, quick_gate] = [&slow, &quick].map(|stream| stream.stall().unwrap());
    let address = rig.cycle(&pool, 4 * MIB, &slow);
    let unused = take(&pool, 4 * MIB, &slow).unwrap();
    assert_eq!(unused.address(), address);
    rig.cycle(&pool, 4 * MIB, &quick);
    drop((slow, quick));
    assert_eq!(pool.usage().pending, 4 * MIB);
    give(&pool, unused, &Stream::NONE);
    // A miss makes the pool look at that free.
    let bystander = rig.allocate(&pool, 4 * MIB, &next);
    assert_eq!(pool.usage().pending, 8 * MIB);
    quick_gate.open();
    assert!(eventually(|| pool.usage().pending <= 4 * MIB));
    let blocks = [(); 2].map(|()| rig.allocate(&pool, 4 * MIB, &next));
    assert!(blocks.iter().all(|block| block.address() != address));
    blocks.into_iter().chain([bystander]).for_each(|block| rig.free(&pool, block, &next));
    slow_gate.open();
    rig.verify();
}

#[test]
fn a_block_that_spans_a_hole_and_free_memory_maps_only_the_end_of_the_hole() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(device)");
    let [hole, free, _kept] = [64, 8, 2].map(|size| take(&pool, size * MIB, &stream).unwrap());
    let free_at = free.address();
    give(&pool, hole, &stream);
    pool.trim().unwrap();
    give(&pool, free, &stream);
    assert_eq!(take(&pool, 11 * MIB, &stream).unwrap().address(), free_at - 3 * MIB);
    assert_eq!(pool.reserved_bytes(), 14 * MIB);
}

#[test]
fn a_pool_that_wastes_under_64_mib_moves_no_pages() {
    let (rig, pool, [stream, other]) = pool_with_streams("pool(device)");
    rig.cycle(&pool, KIB, &other);
    let [hole, _kept] = [32, 2].map(|size| take(&pool, size * MIB, &stream).unwrap());
    give(&pool, hole, &stream);
    rig.device.synchronize().unwrap();
    let _larger = take(&pool, 40 * MIB, &other).unwrap();
    assert_eq!(rig.simulator().calls(Call::Unmap), 0);
}

#[test]
fn only_a_stream_that_is_starting_a_job_grows_past_what_another_has_pending() {
    // What the stream has freed before and still has, what it asks for, and whether it waits.
    let cases = [(0, 2, 50, false), (2, 2, 50, true), (2, 2, 100, true), (2, 0, 50, true), (2, 0, 100, false)];
    for (freed, live, asked, waits) in cases {
        let (rig, pool, [stalled, own]) = pool_with_streams("pool(device)");
        let [earlier, _live] = [freed, live].map(|size| take(&pool, size * MIB, &own).unwrap());
        let (_gate, pending) = (stalled.stall().unwrap(), take(&pool, 150 * MIB, &stalled).unwrap());
        give(&pool, earlier, &own);
        give(&pool, pending, &stalled);
        let _block = take(&pool, asked * MIB, &own).unwrap();
        assert_eq!(rig.simulator().calls(Call::StreamWait) > 0, waits, "{freed}, {live}, {asked}");
    }
}

#[test]
fn a_starting_stream_waits_once_half_of_the_device_is_pending() {
    let (rig, pool, [stalled, own]) = pool_with_streams("pool(device)");
    let _gate = stalled.stall().unwrap();
    give(&pool, take(&pool, 50 * GIB, &stalled).unwrap(), &stalled);
    let _block = take(&pool, GIB, &own).unwrap();
    assert_eq!((rig.simulator().calls(Call::StreamWait) > 0, pool.reserved_bytes()), (true, 50 * GIB));
}

#[test]
fn a_request_that_pending_memory_could_not_serve_is_refused_without_a_wait() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(pinned, max=8MiB)");
    let ([_live, pending], stalled) = ([6, 2].map(|size| take(&pool, size * MIB, &stream).unwrap()), stall(&stream));
    give(&pool, pending, &stream);
    assert!(take(&pool, 4 * MIB, &stream).unwrap_err().is_out_of_memory() && !stalled.has_timed_out());
}

#[test]
fn a_pool_with_an_initial_size_keeps_its_holes_mapped() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device, initial=1GiB)");
    let [hole, _kept] = [1000, 24].map(|size| take(&pool, size * MIB, &stream).unwrap());
    give(&pool, hole, &stream);
    let _larger = take(&pool, 1002 * MIB, &rig.device.new_stream().unwrap()).unwrap();
    assert_eq!(rig.simulator().calls(Call::Unmap), 0);
}

#[test]
fn a_first_large_block_is_mapped_in_large_pages() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(stats(device))");
    let _kept = take(&pool, GIB, &stream).unwrap();
    assert_eq!(pool.find::<memres::Statistics>().unwrap().snapshot().current_count, 64);
}

#[test]
fn a_full_pool_moves_only_the_pages_that_a_request_needs() {
    let (_rig, pool, [stream]) = pool_with_streams("pool(device, max=64MiB)");
    let every_other = take_many(&pool, 32, 2 * MIB, &stream).into_iter().step_by(2).collect();
    give_all(&pool, every_other, &stream);
    let _kept = take(&pool, 4 * MIB, &stream).unwrap();
    assert_eq!(pool.reserved_bytes(), 64 * MIB);
}

#[test]
fn growth_stays_exact_after_a_refusal_while_there_is_little_room() {
    let (rig, pool, [stream]) = pool_with_streams("pool(device)");
    let (_most, rival) = (take(&pool, 50 * GIB, &stream).unwrap(), rig.stack("device"));
    let [_kept, rest] = [29, 1].map(|gib| take(&rival, gib * GIB, &stream).unwrap());
    assert!(take(&pool, 2 * MIB, &stream).unwrap_err().is_out_of_memory());
    give(&rival, rest, &stream);
    let growth = [(); 2].map(|()| take(&pool, 2 * MIB, &stream).map(|_| pool.reserved_bytes() - 50 * GIB).unwrap());
    assert_eq!(growth, [2 * MIB, 4 * MIB]);
}
