use std::alloc::Layout;
use std::sync::Mutex;

use memres::sim::Config;
use memres::{
    AsyncResource, Block, Capabilities, Device, DeviceResource, Logging, MemoryKind, MemoryResource, Pool, Stream,
    conformance, conformance_tests,
};

use crate::support::Rig;

stacks! {
    device: "device",
    driver_pool: "async",
    pinned: "pinned",
    managed: "managed",
    host: "host",
    pool: "pool(device)",
    pool_that_always_waits: "pool(device, max_pending=0)",
    pool_under_pressure: "pool(device, max=72MiB)",
    pool_with_initial_size: "pool(device, initial=32MiB)",
    pool_of_driver_pool: "pool(async)",
    pool_of_pool: "pool(pool(device))",
    pool_of_pinned: "pool(pinned)",
    full_pool_of_pinned: "pool(pinned, max=96MiB)",
    pool_of_managed: "pool(managed)",
    pool_of_host: "pool(host)",
    arena: "arena(device)",
    small_arena: "arena(device, size=96MiB)",
    arena_of_pinned: "arena(pinned, size=128MiB)",
    adaptors_over_pool: "stats(limit(pool(device), max=1GiB))",
    adaptors_under_pool: "pool(limit(stats(device), max=72MiB))",
}

conformance_tests!(logged_pool, |device| Logging::to_writer(Pool::new(DeviceResource::new(device))?, std::io::sink()));
conformance_tests!(borrowed_driver_pool, |device| {
    // SAFETY: it is the device's default pool, which is never destroyed.
    unsafe { AsyncResource::borrow_current(device) }
});

#[test]
fn a_pool_conforms_without_virtual_memory() {
    let capabilities = Capabilities { virtual_memory: false, ..Capabilities::ALL };
    let device = Device::simulated_with(Config { capabilities, capacity: 96 << 20, ..Config::default() });
    conformance::check(&device, |device| memres::stack("pool(device)", device)).unwrap();
}

#[test]
fn a_pool_with_its_cross_stream_wait_removed_fails() {
    let device = Device::simulated();
    device.simulator().unwrap().ignore_stream_waits();
    let failure = conformance::check(&device, |device| memres::stack("pool(device, max=72MiB)", device)).unwrap_err();
    // This check makes no wait of its own, so only the pool's can be missing.
    assert_eq!(failure.check, "pending work is not overtaken by another stream");
    assert!(failure.to_string().contains("Race"), "{failure}");
}

/// Hands a freed block to whoever asks next.
struct Careless(DeviceResource, Mutex<Vec<Block>>);

// SAFETY: it breaks point 4 on purpose, and runs only on the simulated device, which reports that as a race.
unsafe impl MemoryResource for Careless {
    fn kind(&self) -> MemoryKind {
        self.0.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> memres::Result<Block> {
        let reused = self.1.lock().unwrap().extract_if(.., |block| block.layout() == layout).next();
        reused.map_or_else(|| self.0.allocate(layout, stream), Ok)
    }

    unsafe fn deallocate(&self, block: Block, _: &Stream) {
        self.1.lock().unwrap().push(block);
    }
}

on_both_back_ends! {
    fn a_resource_that_ignores_streams_fails(rig) {
        let make = |device: &Device| Ok(Careless(DeviceResource::new(device), Mutex::default()));
        let failure = conformance::check(&rig.device, make).unwrap_err();
        assert_eq!(failure.check, "pending work is not overtaken by another stream", "{failure}");
    }
}
