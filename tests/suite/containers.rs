//! What the containers hold, and where their memory goes.

use std::io::Write;
use std::sync::Arc;

use memres::half::f16;
use memres::sim::{Call, Config};
use memres::{
    Advice, Arena, AsView, AsyncResource, Capabilities, Current, DeviceBuffer, DeviceResource, DeviceScalar, Error,
    HostBuffer, MemoryKind, MemoryResource, Path, PinnedVec, Pool, Processor, Registered, Statistics, Stream,
};

use crate::support::*;

/// Runs `work` on all of `data` while a part of it is pinned, as another library may leave it.
fn partly_pinned<U>(rig: &Rig, data: &mut [u8], part: std::ops::Range<usize>, work: impl FnOnce(&mut [u8]) -> U) -> U {
    let (driver, address) = (rig.device.driver(), data[part.clone()].as_mut_ptr() as usize);
    // SAFETY: the range is borrowed until it is unpinned below.
    unsafe { driver.register(address, part.len()) }.unwrap();
    let outcome = work(data);
    // SAFETY: it was pinned above, and the copies in `work` have returned.
    unsafe { driver.unregister(address) }.unwrap();
    outcome
}

on_both_back_ends! {
    fn buffers_hold_what_they_are_given_over_every_resource(rig) {
        let [stream] = rig.streams();
        for description in ["pool(device)", "device", "async", "pool(pinned)", "managed"] {
            let resource = rig.stack(description);
            let dirty = DeviceBuffer::filled_in(1000, 0xffu8, &stream, resource.clone()).unwrap();
            assert_eq!(dirty.kind(), resource.kind());
            drop(dirty);
            assert_eq!(DeviceBuffer::<u8>::zeroed_in(1000, &stream, resource.clone()).unwrap().to_vec(&stream).unwrap(), [0; 1000]);
            let halves = DeviceBuffer::filled_in(7, f16::from_f32(1.5), &stream, resource.clone()).unwrap();
            assert_eq!(halves.to_vec(&stream).unwrap(), [f16::from_f32(1.5); 7]);
            let triples = DeviceBuffer::filled_in(99, [1.0f32, 2.0, 3.0], &stream, resource.clone()).unwrap();
            assert_eq!(*triples.to_host(&stream).unwrap(), [[1.0, 2.0, 3.0]; 99]);

            let bytes: Vec<u8> = (0..=16).collect();
            let mut words = DeviceBuffer::<u32>::from_bytes_in(&bytes[1..], &stream, resource).unwrap();
            assert_eq!(words.to_bytes(&stream).unwrap(), bytes[1..]);
            words.set(2, 77, &stream).unwrap();
            let clone = words.try_clone(&stream).unwrap();
            words.fill(5, &stream).unwrap();
            assert_eq!((clone.get(2, &stream).unwrap(), words.get(2, &stream).unwrap()), (77, 5), "{description}");
            assert_eq!(clone.cast::<u64>().unwrap().get(0, &stream).unwrap().to_le_bytes(), bytes[1..9]);
        }
    }

    fn a_concrete_resource_needs_no_dyn(rig) {
        let ([stream], stats) = (rig.streams(), Arc::new(Statistics::new(Pool::new(DeviceResource::new(&rig.device)).unwrap())));
        let mut scalar = DeviceScalar::new_in(2.5f64, &stream, stats.clone()).unwrap();
        assert_eq!((scalar.get(&stream).unwrap(), stats.snapshot().current_bytes), (2.5, 8));
        scalar.set(-1.0, &stream).unwrap();
        assert_eq!(scalar.get(&Stream::NONE).unwrap(), -1.0);
        drop(scalar);
        assert_eq!(stats.snapshot().current_bytes, 0);
    }

    fn mistakes_are_errors_before_any_write(rig) {
        let [stream] = rig.streams();
        let mut buffer = DeviceBuffer::from_slice(&[1u16, 2, 3], &stream).unwrap();
        let mut short = [9u16; 2];
        assert_eq!(buffer.copy_to_host(&mut short, &stream).unwrap_err().to_string(), "cannot copy shape [3] to shape [2]");
        assert_matches!(buffer.copy_from_host(&[0; 4], &stream), Err(Error::Mismatch { .. }));
        assert!(matches!(buffer.get(3, &stream), Err(Error::OutOfBounds(_))) && buffer.slice(2..4).is_err());
        assert_matches!(buffer.reserve(usize::MAX / 2, &stream), Err(Error::TooLarge));
        assert_matches!(DeviceBuffer::<u64>::zeroed(usize::MAX / 4, &stream), Err(Error::TooLarge));
        assert!(DeviceBuffer::<u32>::from_bytes(&[0; 7], &stream).is_err());
        let buffer = buffer.cast::<u32>().unwrap_err().value;
        assert_eq!((buffer.to_vec(&stream).unwrap(), short), (vec![1, 2, 3], [9; 2]));

        let wrong = DeviceBuffer::<u8>::zeroed_in(1, &stream, rig.stack("host")).unwrap_err().to_string();
        assert_eq!(wrong, "a DeviceBuffer needs device, pinned or managed memory, but this is pageable host memory");
        assert_matches!(HostBuffer::<u8>::zeroed_in(1, rig.stack("device")), Err(Error::WrongKind { .. }));
        assert_matches!(PinnedVec::<u8>::new_in(rig.stack("host")), Err(Error::WrongKind { .. }));
        assert_matches!(Current::pinned(&rig.device).set(rig.stack("device")), Err(Error::WrongKind { .. }));
    }

    fn empty_buffers_and_elements_of_no_size_work(rig) {
        let ([stream], resource) = (rig.streams(), rig.stack("stats(pool(device))"));
        let mut empty = DeviceBuffer::<f32>::zeroed_in(0, &stream, resource.clone()).unwrap();
        assert!(empty.to_vec(&stream).unwrap().is_empty() && empty.upload(Vec::new(), &stream).unwrap().wait().is_ok());
        empty.resize(2, 1.0, &stream).unwrap();
        assert_eq!(empty.to_vec(&stream).unwrap(), [1.0; 2]);
        let mut units = DeviceBuffer::filled_in(5, (), &stream, resource.clone()).unwrap();
        units.resize(1 << 20, (), &stream).unwrap();
        assert_eq!(units.to_vec(&stream).unwrap().len(), 1 << 20);
        drop((empty, units));
        assert_eq!(resource.find::<Statistics>().unwrap().snapshot().current_count, 0);
    }

    fn resizing_keeps_the_contents(rig) {
        let [stream] = rig.streams();
        for description in ["pool(device)", "arena(device, size=64MiB)", "async"] {
            let resource = rig.stack(description);
            let mut buffer = DeviceBuffer::filled_in(10, 0u32, &stream, resource.clone()).unwrap();
            let (mut model, mut neighbours) = (vec![0; 10], Vec::new());
            for (step, len) in [11, 5, 300, 1000, 400_000, 700_000, 3, 900_000].into_iter().enumerate() {
                buffer.resize(len, step as u32, &stream).unwrap();
                model.resize(len, step as u32);
                neighbours.extend((step % 2 == 0).then(|| DeviceBuffer::filled_in(len, 99u32, &stream, resource.clone()).unwrap()));
                assert!(buffer.to_vec(&stream).unwrap() == model, "{description}, step {step}");
            }
            buffer.truncate(4);
            buffer.shrink_to_fit(&stream).unwrap();
            assert_eq!((buffer.capacity(), buffer.to_vec(&stream).unwrap()), (4, model[..4].to_vec()));
            assert!(neighbours.iter().all(|neighbour| neighbour.get(0, &stream).unwrap() == 99));
            resource.find::<Pool>().inspect(|pool| pool.validate().unwrap());
        }
    }

    fn a_lone_buffer_at_60_percent_grows_to_90(rig) {
        let [a, b] = rig.streams();
        for description in ["pool(device, max=100MiB)", "stats(limit(pool(device), max=100MiB))", "arena(device, size=100MiB)"] {
            let resource = rig.stack(description);
            let mut buffer = DeviceBuffer::filled_in(60 * MIB, 1u8, &a, resource.clone()).unwrap();
            buffer.resize(90 * MIB, 2, &b).unwrap_or_else(|error| panic!("{description}: {error}"));
            assert_eq!(buffer.slice(60 * MIB - 1..60 * MIB + 1).unwrap().to_vec(&a).unwrap(), [1, 2]);
            assert!(buffer.resize(101 * MIB, 3, &b).unwrap_err().is_out_of_memory() && buffer.len() == 90 * MIB);
            resource.find::<Statistics>().inspect(|stats| assert_eq!(stats.snapshot().peak_bytes, 90 * MIB));
            drop(buffer);
            resource.trim().unwrap();
            assert_eq!(resource.usage().live, 0);
        }
    }

    fn raw_parts_carry_the_pending_work(rig) {
        let [a, b] = rig.streams();
        let stalled = stall(&a);
        let (block, len, resource) = DeviceBuffer::filled(64, 3u8, &a).unwrap().into_raw_parts(&b).unwrap();
        // SAFETY: these are the parts of a buffer whose work was handed to `b`. The length is checked.
        let (block, resource) = unsafe { DeviceBuffer::<u8>::from_raw_parts(block, 65, resource, &b) }.unwrap_err().value;
        // SAFETY: the refusal gave the same parts back.
        let again = unsafe { DeviceBuffer::<u8>::from_raw_parts(block, len, resource, &b) }.unwrap();
        let clone = again.try_clone(&b).unwrap();
        drop(stalled);
        assert_eq!(clone.to_vec(&b).unwrap(), [3; 64]);
    }

    fn a_pinned_vec_behaves_like_a_vec(rig) {
        let (mut pinned, mut model) = (PinnedVec::new(&rig.device).unwrap(), Vec::new());
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let (value, index) = (random.u32(..), random.usize(..=model.len() + 1));
            match random.u8(..9) {
                0..3 => (pinned.push(value).unwrap(), model.push(value)).0,
                3 => assert_eq!(pinned.insert(index, value).ok(), (index <= model.len()).then(|| model.insert(index, value))),
                4 => assert_eq!(pinned.remove(index), (index < model.len()).then(|| model.remove(index))),
                5 => (pinned.extend_from_slice(&[value; 9]).unwrap(), model.extend([value; 9])).0,
                6 if index <= model.len() && value % 8 == 0 => assert_eq!(pinned.split_off(index).unwrap(), model.split_off(index)),
                7 => pinned.shrink_to_fit().unwrap(),
                _ => assert_eq!(pinned.pop(), model.pop()),
            }
            assert_eq!(pinned, model);
        }
        assert!(pinned.try_clone().unwrap().into_iter().eq(model));
    }

    fn a_pinned_vec_that_outgrows_its_cap_keeps_its_contents(rig) {
        let mut bytes = PinnedVec::new_in(rig.stack("pool(pinned, max=8MiB)")).unwrap();
        bytes.write_all(&vec![7; 3 * MIB]).unwrap();
        // Twice the capacity does not fit beside the old block, but one more byte does.
        bytes.push(8).unwrap();
        let refusal = bytes.extend(std::iter::from_fn(|| Some(9))).unwrap_err();
        assert!(refusal.to_string().contains("its limit is 8.00 MiB"), "{refusal}");
        assert!(bytes.len() == 3 * MIB + 1 && bytes[..3 * MIB].iter().all(|&byte| byte == 7));
    }

    fn a_pinned_request_just_over_a_power_of_two_locks_one_granule_more(rig) {
        let pool = rig.stack("pool(pinned)");
        let _buffers = [64 * MIB, 32 * MIB].map(|bytes| {
            let before = pool.reserved_bytes();
            let buffer = HostBuffer::<u8>::zeroed_in(bytes + 1, pool.clone()).unwrap();
            assert_eq!(pool.reserved_bytes() - before, bytes + 2 * MIB);
            buffer
        });
    }

    fn managed_buffers_take_hints_and_kernels(rig) {
        let [stream] = rig.streams();
        let mut managed = HostBuffer::from_slice_in(&[1u8; 5000], rig.stack("managed")).unwrap();
        managed.advise(Advice::PreferredLocation(Processor::Device(0))).unwrap();
        managed.prefetch(Processor::Device(0), &stream).unwrap();
        let _stalled = brief_stall(&stream);
        // SAFETY: the guard lends all 5000 bytes to `stream`.
        unsafe { stream.fill_raw(managed.on_mut(&stream).unwrap().address(), 2, 5000) }.unwrap();
        managed.prefetch(Processor::Host, &stream).unwrap();
        assert_eq!(*managed, [2; 5000]);
        let pinned = HostBuffer::<u8>::zeroed(1, &rig.device).unwrap();
        assert_matches!(pinned.prefetch(Processor::Host, &stream), Err(Error::WrongKind { .. }));
    }

    fn registered_memory_is_not_staged_and_a_partly_registered_range_is_right(rig) {
        let [stream] = rig.streams();
        let mut device = DeviceBuffer::<u8>::zeroed(4 * MIB, &stream).unwrap();
        let data = pattern(4 * MIB, 1);
        let registered = Registered::new(data.clone(), &rig.device).unwrap();
        assert_eq!(memres::plan(&registered, &device).unwrap().path(), Path::Dma);
        let mut data = device.upload(registered, &stream).unwrap().wait().unwrap().into_inner();
        assert_eq!(memres::plan(&data, &device).unwrap().path(), Path::Staged);
        assert!(device.to_vec(&stream).unwrap() == data);
        let path = memres::with_registered(&mut data, &rig.device, |pinned| memres::plan(&*pinned, &device).unwrap().path());
        assert_eq!([path.unwrap(), memres::plan(&data, &device).unwrap().path()], [Path::Dma, Path::Staged]);

        for (part, copied) in [(0..MIB, 4 * MIB), (MIB..2 * MIB, 4 * MIB), (0..8192, 20_000), (8192..16384, 20_000)] {
            device.fill(0, &stream).unwrap();
            let mut target = device.slice_mut(..copied).unwrap();
            partly_pinned(rig, &mut data, part, |whole| target.copy_from_host(&whole[..copied], &stream)).unwrap();
            assert!(target.to_vec(&stream).unwrap() == data[..copied]);
        }
        let mut back = vec![0u8; 20_000];
        partly_pinned(rig, &mut back, 0..8192, |whole| device.slice(..20_000)?.copy_to_host(whole, &stream)).unwrap();
        assert!(back == data[..20_000]);
    }

    fn an_arena_can_live_in_foreign_memory_and_never_frees_it(rig) {
        let ([stream], theirs) = (rig.streams(), rig.stack("device"));
        let region = take(&theirs, 4 * MIB, &Stream::NONE).unwrap();
        // SAFETY: the range is within a fresh block, which is freed only after the arena and its work.
        let arena = Arc::new(unsafe { Arena::over_region(&rig.device, region.kind(), region.address() + 1, 4 * MIB - 1) }.unwrap());
        let buffer = DeviceBuffer::filled_in(4 * MIB - 256, 1u8, &stream, arena.clone()).unwrap();
        assert_eq!(buffer.on(&stream).unwrap().address(), region.address() + 256);
        assert!(DeviceBuffer::<u8, _>::zeroed_in(1, &stream, arena).unwrap_err().is_out_of_memory());
        drop(buffer);
        rig.verify();
        // SAFETY: the block is still live, and the arena's work has finished.
        let still_theirs = unsafe { rig.probe.stamp(region, &stream) }.unwrap();
        rig.free(&theirs, still_theirs, &stream);
    }
}

#[test]
fn buffers_go_back_to_a_default_that_was_replaced() {
    let rig = Rig::simulated(Config::default());
    let ([stream], source) = (rig.streams(), DeviceResource::new(&rig.device));
    Current::device(&rig.device).set(Arc::new(Pool::new(source.clone()).unwrap())).unwrap();
    let old = DeviceBuffer::filled(MIB, 1u8, &stream).unwrap();
    drop(Current::device(&rig.device).set(rig.stack("pool(pinned)")).unwrap());
    let new = DeviceBuffer::filled(MIB, 2u8, &stream).unwrap();
    assert_eq!((old.kind(), new.kind(), old.get(5, &stream).unwrap()), (MemoryKind::Device(0), MemoryKind::Pinned, 1));
    drop(old);
    rig.verify();
    assert_eq!(source.reserved_bytes(), 0);
}

#[test]
fn each_device_has_its_own_default_and_another_threads_replacement_is_seen_at_once() {
    let rigs = [(); 2].map(|()| Rig::simulated(Config::default()));
    let currents = rigs.each_ref().map(|rig| Current::device(&rig.device));
    let names = || currents.map(|current| format!("{:?}", current.get().unwrap()));
    let [_, first] = currents.map(|current| current.get().unwrap());
    std::thread::scope(|scope| drop(scope.spawn(|| currents[1].set(rigs[1].stack("managed")).unwrap())));
    assert_eq!(format!("{:?}", currents[1].get().unwrap()), "managed");
    assert_eq!(names(), ["pool(device)", "managed"]);
    currents[1].set(first).unwrap();
    assert_eq!(names(), ["pool(device)"; 2]);
}

#[test]
fn scopes_nest_on_their_own_thread() {
    let rig = Rig::simulated(Config::default());
    let current = Current::device(&rig.device);
    let name = || format!("{:?}", current.get().unwrap());
    let (outer, inner) = (current.scoped(rig.stack("async")).unwrap(), current.scoped(rig.stack("managed")).unwrap());
    assert_eq!(on_another_thread(name), "pool(device)");
    drop(outer);
    assert_eq!(name(), "managed");
    drop(inner);
    assert_eq!(name(), "pool(device)");
}

#[test]
fn a_device_lets_go_of_its_default_resources() {
    let device = memres::Device::simulated();
    let stream = device.new_stream().unwrap();
    DeviceBuffer::from_slice(&vec![0u8; 2 * MIB], &stream).unwrap().to_host(&stream).unwrap();
    let defaults =
        [Current::device, Current::pinned, Current::staging].map(|role| Arc::downgrade(&role(&device).get().unwrap()));
    drop((stream, device));
    assert!(defaults.iter().all(|resource| resource.strong_count() == 0));
}

#[test]
fn an_installed_driver_pool_is_the_current_one() {
    let rig = Rig::simulated(Config::default());
    let (ours, [stream]) = (AsyncResource::install(&rig.device, Some(64 * MIB)).unwrap(), rig.streams());
    // SAFETY: it is the pool of `ours`, which is dropped later.
    let theirs = unsafe { AsyncResource::borrow_current(&rig.device) }.unwrap();
    rig.cycle(&theirs, 32 * MIB, &stream);
    assert!(ours.reserved_bytes() == 32 * MIB && take(&theirs, 65 * MIB, &stream).unwrap_err().is_out_of_memory());
}

#[test]
fn managed_memory_that_the_cpu_may_not_touch_is_refused_by_name() {
    let rig = Rig::simulated(Config {
        capabilities: Capabilities { prefetch: false, ..Capabilities::ALL },
        ..Config::default()
    });
    let refusal = HostBuffer::<u8>::zeroed_in(1, rig.stack("managed")).unwrap_err();
    assert!(refusal.to_string().contains("prefetching managed memory"), "{refusal}");
}

#[test]
fn a_buffer_on_one_stream_costs_no_event() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let mut buffer = DeviceBuffer::filled(1000, 1u32, &stream).unwrap();
    for index in 0..100 {
        buffer.set(index, 2, &stream).unwrap();
    }
    drop(buffer.try_clone(&stream).unwrap());
    assert_eq!(buffer.as_view().get(99, &stream).unwrap(), 2);
    drop(buffer);
    assert_eq!(rig.simulator().calls(Call::Record), 0);
}
