//! Memory that is lent to another runtime outlasts the streams that the runtime records, destroys or never names.

use memres::sim::{Call, Config};
use memres::{Device, GraphFamily, Lender, MemoryResource, PeerAccess, Pool, Stack, Stream};

use crate::support::*;

memres::conformance_tests!(lender, |device| memres::stack("pool(device)", device).map(Lender::new));

/// Stamps a block on `stream`, and gives it back to the lender as a runtime does that can no longer name that stream.
fn use_in_passing(rig: &Rig, lender: &Lender, bytes: usize, stream: &Stream) -> usize {
    let block = lender.allocate_in_passing(lender, memres::layout(bytes).unwrap(), stream).unwrap();
    let address = block.address();
    // SAFETY: the block was just allocated on `stream`, which stamps and then reads it.
    unsafe { rig.probe.read(&rig.probe.stamp(block, stream).unwrap(), stream) }.unwrap();
    give(lender, same_block(lender, address, bytes), &Stream::NONE);
    address
}

/// A runtime frees by address and size.
fn same_block(lender: &Lender, address: usize, bytes: usize) -> memres::Block {
    memres::Block::new(address, memres::layout(bytes).unwrap(), lender.kind())
}

/// Another wrapper of the same stream, such as a runtime's handle gives at each call.
fn rewrapped(stream: &Stream) -> Stream {
    // SAFETY: the clone keeps the handle alive.
    unsafe { Stream::from_raw_owned(stream.device().unwrap(), stream.as_raw(), stream.clone()) }
}

on_both_back_ends! {
    fn a_recorded_stream_keeps_the_block_and_no_stream_waits(rig) {
        for description in ["pool(device)", "arena(device, size=64MiB)", "async", "device"] {
            let (lender, [loading, computing]) = (Lender::new(rig.stack(description)), rig.streams());
            let batch = rig.allocate(&lender, 4 * MIB, &loading);
            computing.wait_for(&loading).unwrap();
            let stalled = stall(&computing);
            // SAFETY: `computing` has waited for the filling, and the lender is alive.
            unsafe { rig.probe.read(&batch, &computing) }.unwrap();
            lender.record_stream(batch.address(), &computing);
            rig.free(&lender, batch, &loading);
            rig.cycle(&lender, 4 * MIB, &loading);
            if description != "async" && description != "device" {
                loading.synchronize().unwrap();
                assert!(!stalled.has_timed_out());
            }
            drop(stalled);
            rig.verify();
            lender.trim().unwrap();
            assert!(eventually(|| lender.usage().live == 0), "{description}: {}", lender.usage());
        }
    }

    fn a_block_outlives_its_destroyed_stream_and_a_recycled_handle_does_not_get_it(rig) {
        let (lender, [old]) = (Lender::new(rig.stack("pool(device)")), rig.streams());
        let stalled = stall(&old);
        let address = use_in_passing(rig, &lender, 4 * MIB, &rewrapped(&old));
        drop(old);
        let [new] = rig.streams();
        for _ in 0..4 {
            assert_ne!(use_in_passing(rig, &lender, 4 * MIB, &rewrapped(&new)), address);
            new.synchronize().unwrap();
        }
        assert!(!stalled.has_timed_out());
        drop(stalled);
        lender.trim().unwrap();
        assert_eq!(lender.reserved_bytes(), 0);
    }

    fn a_stream_that_turns_up_again_gets_its_blocks_back_with_no_wait_for_the_device(rig) {
        let (lender, [passing, other]) = (Lender::new(rig.stack("pool(device)")), rig.streams());
        let stalled = [stall(&other), stall(&passing)];
        for _ in 0..20 {
            use_in_passing(rig, &lender, 300 * MIB, &rewrapped(&passing));
        }
        assert!(!stalled.iter().any(|stall| stall.has_timed_out()));
        assert!(lender.reserved_bytes() <= 320 * MIB, "{}", lender.usage());
    }

    fn the_graphs_of_a_family_share_memory_and_keep_it_until_the_last_is_gone(rig) {
        for is_passing in [false, true] {
            let (lender, [captured, other]) = (Lender::new(rig.stack("pool(device)")), rig.streams());
            let family = GraphFamily::new();
            let temporary = || {
                let stream = if is_passing { rewrapped(&captured) } else { captured.clone() };
                // SAFETY: both graphs run on `captured`, and keep nothing in their blocks between runs.
                unsafe { family.admit(&stream) };
                if is_passing { use_in_passing(rig, &lender, 8 * MIB, &stream) } else { rig.cycle(&lender, 8 * MIB, &stream) }
            };
            let capture = || {
                lender.trim().unwrap();
                captured.capture(|| Ok::<_, memres::Error>([temporary(), temporary()])).unwrap()
            };
            let ((first, addresses), (last, again)) = (capture(), capture());
            assert_eq!([addresses, again], [[addresses[0]; 2]; 2]);
            // SAFETY: the graph uses only its family's blocks, on the stream of all their runs.
            unsafe { first.launch(&captured) }.unwrap();
            drop((first, family));
            lender.trim().unwrap();
            let bystander = rig.allocate(&lender, 8 * MIB, &other);
            assert_ne!(bystander.address(), addresses[0]);
            // SAFETY: the same.
            unsafe { last.launch(&captured) }.unwrap();
            rig.free(&lender, bystander, &other);
            rig.verify();
            drop(last);
            assert!(eventually(|| lender.trim().is_ok() && lender.reserved_bytes() == 0), "{}", lender.usage());
        }
    }

    fn an_exposed_block_is_reused_only_after_the_whole_device(rig) {
        for description in ["pool(device, max=16MiB)", "pool(pinned, max=16MiB)"] {
            let (lender, [unknown, next]) = (Lender::new(rig.stack(description)), rig.streams());
            let _stalled = brief_stall(&unknown);
            let block = take(&lender, 16 * MIB, &Stream::NONE).unwrap();
            let address = block.address();
            lender.expose(address);
            // SAFETY: the block is live and fresh, and one stream stamps and then reads it.
            unsafe { rig.probe.read(&rig.probe.stamp(block, &unknown).unwrap(), &unknown) }.unwrap();
            give(&lender, same_block(&lender, address, 16 * MIB), &Stream::NONE);
            assert_eq!((lender.usage().live, lender.usage().pending), (0, 16 * MIB));
            assert_eq!(rig.cycle(&lender, 16 * MIB, &next), address);
            rig.verify();
        }
    }

    fn a_graph_keeps_a_recorded_or_exposed_block_that_was_freed_in_it(rig) {
        for exposes in [false, true] {
            let (lender, [captured, side]) = (Lender::new(rig.stack("pool(device)")), rig.streams());
            let block = rig.allocate(&lender, 4 * MIB, &captured);
            let address = block.address();
            if exposes { lender.expose(address) } else { lender.record_stream(address, &side) }
            // SAFETY: the block is the lender's, and was used only on `captured`.
            let (graph, ()) = captured.capture(|| unsafe { rig.probe.free(&lender, block, &captured) }).unwrap();
            lender.trim().unwrap();
            assert_ne!(rig.cycle(&lender, 4 * MIB, &side), address);
            // SAFETY: the graph keeps the block that was freed in its capture.
            unsafe { graph.launch(&captured) }.unwrap();
            rig.verify();
            drop(graph);
            assert!(eventually(|| lender.trim().is_ok() && lender.reserved_bytes() == 0), "{}", lender.usage());
        }
    }
}

#[test]
fn parked_blocks_stay_bounded_at_the_price_of_rare_waits() {
    for (bytes, most) in [(16 * MIB, 300 * MIB), (256, 4 * MIB)] {
        let rig = Rig::simulated(Config::default());
        let lender = Lender::new(rig.stack("pool(device)"));
        for _ in 0..20_000 {
            let block = take(&lender, bytes, &Stream::NONE).unwrap();
            lender.expose(block.address());
            give(&lender, block, &Stream::NONE);
        }
        assert!(lender.reserved_bytes() <= most, "{}", lender.usage());
        assert!((1..=20_000 / 16).contains(&rig.simulator().calls(Call::DeviceWait)));
    }
}

#[test]
fn dropping_a_lender_frees_its_parked_blocks() {
    let rig = Rig::simulated(Config::default());
    let (source, [stream]) = (rig.stack("device"), rig.streams());
    use_in_passing(&rig, &Lender::new(source.clone()), MIB, &stream);
    assert_eq!(source.reserved_bytes(), 0);
    rig.verify();
}

#[test]
fn a_peer_that_comes_late_reaches_old_and_new_blocks() {
    for description in ["pool(device)", "device"] {
        let devices = Device::simulated_group::<3>(Config::default());
        let reach = |address| devices.each_ref().map(|device| device.simulator().unwrap().can_reach(address));
        let on_demand = |source| Ok(std::sync::Arc::new(PeerAccess::on_demand(source)?) as _);
        let resource = description.parse::<Stack>().unwrap().build_with(&devices[0], on_demand).unwrap();
        give(&resource, take(&resource, 64 * MIB, &Stream::NONE).unwrap(), &Stream::NONE);
        resource.trim().unwrap();
        let old = take(&resource, 8 * MIB, &Stream::NONE).unwrap();
        assert_eq!(reach(old.address()), [true, false, false]);
        resource.find::<PeerAccess>().unwrap().open_to(2).unwrap();
        let new = take(&resource, 64 * MIB, &Stream::NONE).unwrap();
        for block in [old, new] {
            assert_eq!(reach(block.address() + block.size() - 1), [true, false, true]);
            give(&resource, block, &Stream::NONE);
        }
        assert_eq!(resource.find::<Pool>().is_some(), description != "device");
    }
}

#[test]
fn a_graph_that_was_admitted_once_keeps_its_familys_memory() {
    let rig = Rig::simulated(memres::sim::Config::default());
    let (pool, [stream], family) = (rig.stack("pool(device)"), rig.streams(), GraphFamily::new());
    let temporary = || {
        // SAFETY: neither graph is ever run.
        unsafe { family.admit(&stream) };
        Ok::<_, memres::Error>(rig.cycle(&pool, MIB, &stream))
    };
    let [first, last] = [(); 2].map(|()| stream.capture(temporary).unwrap());
    let held = || pool.trim().map(|_| pool.reserved_bytes()).unwrap();
    drop((first, family));
    assert_ne!(held(), 0);
    drop(last);
    assert_eq!(held(), 0);
}
