//! Alignment, prefetching, peer access and the stream pool.

use memres::sim::{Call, Config, Fault};
use memres::{Capabilities, Device, DriverError, Error, MemoryResource, Stream, StreamPool, code};

use crate::support::*;

const NONE: &Stream = &Stream::NONE;

on_both_back_ends! {
    fn blocks_from_the_threshold_up_are_aligned_and_go_back_whole(rig) {
        for upstream in ["device", "pool(device)", "pinned", "host"] {
            let (resource, [stream]) = (rig.stack(&format!("align({upstream}, to=1MiB, threshold=1000)")), rig.streams());
            let small = rig.allocate(&resource, 999, &stream);
            assert!(resource.usage().live <= KIB, "{upstream}");
            let large = [1000, 5000, 3 * MIB].map(|bytes| rig.allocate(&resource, bytes, &stream));
            assert!(large.iter().all(|block| block.address().is_multiple_of(MIB)), "{upstream}");
            large.into_iter().chain([small]).for_each(|block| rig.free(&resource, block, &stream));
            resource.trim().unwrap();
            assert_eq!(resource.reserved_bytes(), 0, "{upstream}");
        }
    }

    fn a_stream_pool_forks_from_a_stream_and_joins_it_again(rig) {
        let (pool, [main]) = (rig.stack("pool(device)"), rig.streams());
        let (workers, _stalled) = (StreamPool::new(&rig.device, 3).unwrap(), brief_stall(&main));
        let input = rig.allocate(&pool, MIB, &main);
        workers.fork_from(&main).unwrap();
        let used: Vec<_> = (0..6).map(|_| workers.next_stream()).collect();
        // SAFETY: each stream was forked from the one that filled the block.
        used.iter().for_each(|stream| unsafe { rig.probe.read(&input, stream) }.unwrap());
        let handles: Vec<_> = used.iter().map(|stream| stream.as_raw()).collect();
        assert!(handles[..3] == handles[3..] && handles[0] != handles[1] && workers.stream_for(4).as_raw() == handles[1]);
        workers.join_into(&main).unwrap();
        rig.free(&pool, input, &main);
        rig.cycle(&pool, MIB, &main);

        let (_, refusal) = main.capture(|| Ok::<_, Error>(workers.fork_from(&main))).unwrap();
        assert_matches!(refusal, Err(Error::Driver(DriverError::Capturing(_))));
        assert!(StreamPool::new(&rig.device, 0).is_err() && StreamPool::new(&rig.device, usize::MAX).is_err());
    }
}

#[test]
fn hints_are_given_where_they_can_be_and_never_fail_an_allocation() {
    for (prefetch, expected) in [(true, 2), (false, 0)] {
        let rig = Rig::simulated(Config {
            capabilities: Capabilities { prefetch, ..Capabilities::ALL },
            ..Config::default()
        });
        let (resource, [stream]) = (rig.stack("prefetch(pool(managed), advice=read_mostly)"), rig.streams());
        rig.cycle(&resource, MIB, &stream);
        rig.cycle(&resource, 0, &stream);
        assert_eq!(rig.simulator().calls(Call::Hint), expected);
        rig.simulator().inject(Fault::new(Call::Hint, code::UNKNOWN));
        rig.cycle(&resource, MIB, &stream);
        rig.verify();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_driver_sees_the_prefetch_and_the_advice() {
    use memres::cudarc::driver::sys::{self, CUmem_range_attribute::*};
    let rig = Rig::gpu();
    let _current = memres::cudarc::driver::CudaContext::new(0).unwrap();
    for (description, expected) in [
        ("pool(managed)", [-2, -2]),
        ("prefetch(pool(managed), advice=prefer_host)", [0, -1]),
        ("pool(prefetch(managed, to=host, advice=prefer_device))", [-1, 0]),
    ] {
        let (resource, [stream]) = (rig.stack(description), rig.streams());
        let block = take(&resource, 2 * MIB, &stream).unwrap();
        rig.device.synchronize().unwrap();
        let found =
            [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION].map(|name| {
                let mut processor = 7i32;
                let place = (&raw mut processor).cast();
                // SAFETY: the range is a live managed block, and `place` has room for 4 bytes.
                unsafe { sys::cuMemRangeGetAttribute(place, 4, name, block.address() as _, block.size()) }
                    .result()
                    .unwrap();
                processor
            });
        assert_eq!(found, expected, "{description}");
        give(&resource, block, &stream);
    }
}

fn who_reaches<const N: usize>(devices: &[Device; N], address: usize) -> [bool; N] {
    devices.each_ref().map(|device| device.simulator().unwrap().can_reach(address))
}

#[test]
fn peers_reach_the_memory_of_their_pool_and_of_no_other() {
    let devices = Device::simulated_group::<3>(Config::default());
    for (description, expected) in [
        ("pool(peer(stats(device)))", [true; 3]),
        ("pool(peer(device, with=2))", [true, false, true]),
        ("pool(device)", [true, false, false]),
    ] {
        let pool = memres::stack(description, &devices[0]).unwrap();
        // The second round maps new pages.
        for _ in 0..2 {
            let block = take(&pool, 50 * MIB, NONE).unwrap();
            for address in [block.address(), block.address() + 50 * MIB - 1] {
                assert_eq!(who_reaches(&devices, address), expected, "{description}");
            }
            give(&pool, block, NONE);
            pool.trim().unwrap();
        }
    }
}

#[test]
fn peers_reach_slabs_where_there_is_no_virtual_memory() {
    let capabilities = Capabilities { virtual_memory: false, ..Capabilities::ALL };
    let devices = Device::simulated_group::<3>(Config { capabilities, ..Config::default() });
    let pool = memres::stack("pool(peer(device, with=1))", &devices[0]).unwrap();
    assert_eq!(who_reaches(&devices, take(&pool, MIB, NONE).unwrap().address()), [true, true, false]);
}

#[test]
fn pages_that_cannot_be_opened_are_given_back() {
    let [device, _peer] = Device::simulated_group(Config::default());
    let pool = memres::stack("pool(peer(device))", &device).unwrap();
    device.simulator().unwrap().inject(Fault::new(Call::Other, code::UNKNOWN));
    assert_matches!(take(&pool, 4 * MIB, NONE), Err(Error::Driver(_)));
    assert_eq!((device.simulator().unwrap().calls(Call::Map), pool.reserved_bytes()), (1, 0));
}

/// All that one GPU can show: the driver takes the call, here for the pages' own device.
#[test]
#[ignore = "needs a GPU"]
fn gpu_pages_can_be_opened_to_a_device() {
    let rig = Rig::gpu();
    let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
    let block = rig.allocate(&pool, 4 * MIB, &stream);
    let pages = block.address()..block.address() + 4 * MIB;
    rig.device.driver().open_to_peer(Some(pages.clone()), 0).unwrap();
    assert!(rig.device.driver().open_to_peer(Some(pages), 4096).is_err());
    assert!(!rig.device.driver().peers().unwrap().contains(&0));
    rig.free(&pool, block, &stream);
    rig.verify();
}

#[test]
fn asking_for_peer_access_without_a_peer_names_what_is_missing() {
    let error = memres::stack("pool(peer(device))", &Device::simulated()).unwrap_err();
    assert_eq!(error.to_string(), "the device does not support peer access");
}

on_both_back_ends! {
    // The first use of a managed page is by far the dearest, so marching through fresh memory is slow.
    fn a_pool_of_managed_memory_reuses_finished_blocks_before_it_has_touched_all_the_rest(rig) {
        let (pool, [stream]) = (rig.stack("pool(managed, initial=512MiB)"), rig.streams());
        let cycle = |_| {
            let block = take(&pool, 4 * MIB, &stream).unwrap();
            let (address, gate) = (block.address(), stream.stall().unwrap());
            give(&pool, block, &stream);
            gate.open();
            stream.synchronize().unwrap();
            address
        };
        let touched: std::collections::HashSet<_> = (0..100).map(cycle).collect();
        assert!(touched.len() <= 16, "{} blocks", touched.len());
    }
}
