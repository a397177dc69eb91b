//! Threads, contexts and drivers that are not the usual ones.

use memres::cudarc::driver::{CudaContext, result, sys};
use memres::sim::{Call, Config, Fault};
use memres::{Capabilities, Device, DeviceResource, DriverError, Error, MemoryResource, Pool, Stream, code};

use crate::support::*;

#[test]
fn asking_for_a_gpu_that_is_not_there_is_an_error() {
    let error = Device::cuda(4096).unwrap_err();
    assert_matches!(error, DriverError::NoDriver(_) | DriverError::NoDevice { .. } | DriverError::Call { .. });
}

/// A second context on device 0, made current. cudarc's own call for this exists only with some CUDA versions.
fn new_context() -> std::sync::Arc<CudaContext> {
    let mut context: sys::CUcontext = std::ptr::null_mut();
    // SAFETY: that is the function's signature, and nothing else owns the context that it makes.
    unsafe {
        let create = sys::culib().get::<unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> i32>(b"cuCtxCreate_v2");
        assert_eq!(create.unwrap()(&raw mut context, 0, 0), 0);
        CudaContext::from_raw_context(0, 0, context).unwrap()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_calls_work_on_any_thread_and_leave_its_context_alone() {
    let rig = Rig::gpu();
    let work = |expected| {
        for description in ["pool(device)", "device", "async", "pool(pinned)"] {
            let (resource, [stream]) = (rig.stack(description), rig.streams());
            for stream in [stream, rig.device.legacy_stream(), rig.device.per_thread_stream()] {
                rig.cycle(&resource, 3 * MIB, &stream);
            }
            resource.trim().unwrap();
        }
        assert_eq!(result::ctx::get_current().unwrap(), expected);
    };
    std::thread::scope(|scope| drop(scope.spawn(|| work(None))));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let other = new_context();
            work(Some(other.cu_ctx()));
            let theirs = Rig::on(Device::try_from(other.clone()).unwrap());
            let stream = Stream::try_from(other.new_stream().unwrap()).unwrap();
            assert!(theirs.device != rig.device && stream.device() == Some(&theirs.device));
            theirs.cycle(&theirs.stack("pool(device)"), MIB, &stream);
            // With one GPU, two contexts are as near as it gets to two devices.
            copy_between(&[Rig::gpu(), theirs]);
        });
    });
    rig.verify();
}

#[test]
fn a_pool_serves_the_streams_of_another_device() {
    let [first, second] = Device::simulated_group(Config::default());
    let (rig, theirs) = (Rig::on(first), second.new_stream().unwrap());
    for description in ["pool(device, max=8MiB)", "async", "device"] {
        let (resource, [ours]) = (rig.stack(description), rig.streams());
        for stream in [&theirs, &ours, &second.legacy_stream(), &ours] {
            rig.cycle(&resource, 8 * MIB, stream);
        }
    }
    rig.verify();
    assert_eq!(second.free_memory().unwrap(), second.info().total_memory);
}

#[test]
fn defaults_work_when_address_space_is_scarce() {
    for max_reservation in [64 * MIB, 0] {
        let rig = Rig::simulated(Config { max_reservation, ..Config::default() });
        let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
        let blocks = [KIB, 40 * MIB, 40 * MIB, 200 * MIB, 2 * MIB].map(|bytes| rig.allocate(&pool, bytes, &stream));
        blocks.into_iter().for_each(|block| rig.free(&pool, block, &stream));
        rig.cycle(&pool, 60 * MIB, &stream);
        pool.trim().unwrap();
        assert_eq!(pool.reserved_bytes(), 0);
        rig.verify();
    }
}

#[test]
fn defaults_work_without_optional_features_and_asking_for_one_names_it() {
    let capabilities = Capabilities {
        virtual_memory: false,
        driver_pools: false,
        managed_memory: false,
        prefetch: false,
        peer_access: false,
    };
    let rig = Rig::simulated(Config { capabilities, ..Config::default() });
    let (pool, [stream]) = (Pool::new(DeviceResource::new(&rig.device)).unwrap(), rig.streams());
    rig.cycle(&pool, 10 * MIB, &stream);
    assert!(format!("{pool:?}").contains("slabs"));
    assert!(format!("{:?}", Pool::new(DeviceResource::new(&Device::simulated())).unwrap()).contains("virtual memory"));
    for (description, missing) in [("pool(async)", "driver pools"), ("managed", "managed memory")] {
        let error = memres::stack(description, &rig.device).unwrap_err();
        assert_eq!(error.to_string(), format!("the device does not support {missing}"));
    }
    rig.verify();
}

#[test]
fn only_out_of_memory_is_retried() {
    let rig = Rig::simulated(Config::default());
    let (pool, [stream]) = (rig.stack("pool(device)"), rig.streams());
    rig.simulator().inject(Fault::new(Call::Map, code::UNKNOWN));
    let error = take(&pool, MIB, &stream).unwrap_err();
    assert_matches!(error, Error::Driver(DriverError::Call { code: code::UNKNOWN, .. }));
    assert_eq!((rig.simulator().calls(Call::Map), pool.reserved_bytes()), (1, 0));
}

#[test]
fn plain_sources_of_one_kind_are_equal_and_pools_only_to_themselves() {
    let [first, second] = Device::simulated_group(Config::default());
    let on = |description, device: &Device| memres::stack(description, device).unwrap();
    assert!(
        on("pinned", &first).is_equal(&on("pinned", &second)) && on("device", &first).is_equal(&on("device", &first))
    );
    assert!(
        !on("device", &first).is_equal(&on("device", &second)) && !on("pinned", &first).is_equal(&on("host", &first))
    );
    assert!(!on("pinned", &first).is_equal(&on("pinned", &Device::simulated())));
    let (pool, other) = (on("stats(pool(device))", &first), on("stats(pool(device))", &first));
    assert!(pool.is_equal(&pool.clone()) && pool.is_equal(&&*pool));
    assert!(!pool.is_equal(&other) && !pool.is_equal(pool.upstream().unwrap()));

    let (a, b) = (on("pinned", &first), on("pinned", &second));
    give(&b, take(&a, MIB, &Stream::NONE).unwrap(), &Stream::NONE);
    assert_eq!((first.simulator().unwrap().calls(Call::Free), b.reserved_bytes()), (1, 0));
}
