//! The standard library's collections over a resource.

use std::panic::panic_any;
use std::sync::Arc;

use memres::sim::Config;
use memres::{Block, Callbacks, HostAllocator, HostResource, MemoryKind, MemoryResource, Statistics, Stream};

use crate::support::*;

#[test]
fn a_vec_and_a_box_live_in_the_resource_and_survive_a_refusal() {
    #[repr(align(4096))]
    struct Page(u8);

    let rig = Rig::simulated(Config::default());
    for description in
        ["stats(pool(pinned, max=8MiB))", "stats(pool(managed, max=8MiB))", "stats(limit(host, max=8MiB))"]
    {
        let allocator = HostAllocator::new(rig.stack(description)).unwrap();
        let live = || allocator.resource().find::<Statistics>().unwrap().snapshot().current_bytes as usize;
        let (page, nothing) = (Box::new_in(Page(7), allocator.clone()), Box::new_in((), allocator.clone()));
        let mut numbers = Vec::new_in(allocator.clone());
        (0..100_000u32).for_each(|number| numbers.push(number));
        numbers.try_reserve(8 * MIB).unwrap_err();
        assert!(numbers.iter().copied().eq(0..100_000), "{description}");
        assert_eq!((page.0, (&raw const *page).addr() % 4096), (7, 0), "{description}");
        assert_eq!(live(), 4096 + 4 * numbers.capacity(), "{description}");
        drop((page, nothing, numbers));
        assert_eq!(live(), 0, "{description}");
    }
}

#[test]
fn no_panic_of_a_resource_unwinds_into_a_collection() {
    /// Panics when it is dropped, with a payload that does the same.
    struct Bomb(u8);

    impl Drop for Bomb {
        fn drop(&mut self) {
            if let Some(left) = self.0.checked_sub(1) {
                panic_any(Bomb(left));
            }
        }
    }

    let host = Arc::new(HostResource::new());
    let (allocating, freeing, bomb) = (host.clone(), host.clone(), Bomb(2));
    let allocate = move |layout: std::alloc::Layout, stream: &Stream| {
        assert!(layout.size() <= KIB, "{}", std::hint::black_box(&bomb).0);
        allocating.allocate(layout, stream).map(|block| block.address())
    };
    let deallocate = move |block: Block, stream: &Stream| {
        give(&freeing, block, stream);
        panic!("after a free");
    };
    // SAFETY: both functions forward to one resource, which keeps the contract.
    let resource = unsafe { Callbacks::new(MemoryKind::Host, None, allocate, deallocate) };

    let mut bytes = Vec::new_in(HostAllocator::new(resource).unwrap());
    bytes.resize(KIB / 2, 1u8);
    bytes.resize(KIB, 2);
    bytes.try_reserve(1).unwrap_err();
    assert!(bytes == [[1; KIB / 2], [2; KIB / 2]].concat());
    drop(bytes);
    assert_eq!((host.usage().live, Arc::strong_count(&host)), (0, 1));
}

#[test]
fn a_hook_that_panics_while_a_pinned_vec_grows_leaves_it_its_memory() {
    struct Panics;
    impl memres::Hook for Panics {
        const NAME: &'static str = "panics";

        fn returned(&self, _: usize) {
            panic!("as a user's hook may");
        }
    }
    let pool = memres::stack("pool(pinned)", &memres::Device::simulated()).unwrap();
    let mut grown =
        memres::PinnedVec::with_capacity_in(1024, memres::Adaptor::with_hook(pool.clone(), Panics)).unwrap();
    grown.resize(1024, 1u8).and_then(|()| grown.push(1)).unwrap();
    let _other = memres::HostBuffer::filled_in(1024, 9u8, pool).unwrap();
    assert_eq!(grown[..], [1; 1025]);
}
