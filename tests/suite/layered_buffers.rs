//! Containers over the allocators and adaptors.

use memres::{
    Bump, DeviceBuffer, Error, Fail, FailurePlan, Guard, HostBuffer, Limit, MemoryResource, Statistics, Tracking,
};

use crate::support::*;

on_both_back_ends! {
    fn a_buffer_keeps_its_contents_as_it_grows_through_any_layer(rig) {
        for description in [
            "guard(pool(device))",
            "bins(pool(device))",
            "fixed(device, block=16MiB)",
            "bump(device, size=64MiB)",
            "align(pool(device), to=1MiB, threshold=3MiB)",
            "align(device, to=4KiB)",
            "prefetch(pool(managed))",
            "fallback(pool(device, max=2MiB), pool(managed))",
            "fallback(pool(device, max=2MiB), pool(pinned))",
        ] {
            let (resource, [stream]) = (rig.stack(description), rig.streams());
            let mut expected: Vec<u8> = (0..=250).collect();
            let mut buffer = DeviceBuffer::from_slice_in(&expected, &stream, resource.clone()).unwrap();
            for (step, len) in [300, MIB + 1, 2 * MIB, 5 * MIB, 6 * MIB].into_iter().enumerate() {
                buffer.resize(len, step as u8, &stream).unwrap();
                expected.resize(len, step as u8);
            }
            assert!(buffer.to_vec(&stream).unwrap() == expected, "{description}");
            drop(buffer);
            assert!(resource.find::<Guard>().is_none_or(|guard| guard.check().unwrap().is_empty()));
            resource.trim().unwrap();
            assert_eq!(resource.usage().live, 0, "{description}");
        }
    }

    fn pinned_memory_that_passes_for_pageable_is_copied_in_order(rig) {
        let (resource, [stream]) = (rig.stack("fallback(pool(pinned, max=2MiB), host)"), rig.streams());
        for len in [MIB, 3 * MIB] {
            let mut host = HostBuffer::filled_in(len, 1u8, resource.clone()).unwrap();
            let mut device = DeviceBuffer::<u8>::zeroed(len, &stream).unwrap();
            let _stalled = brief_stall(&stream);
            memres::copy(&host, &mut device, &stream).unwrap();
            host.fill(2);
            assert!(device.to_vec(&stream).unwrap().iter().all(|&byte| byte == 1));
        }
    }
}

#[test]
fn a_block_grows_in_place_through_the_layers_and_each_counts_it() {
    let rig = Rig::with_capacity(100 * MIB);
    let description = "track(trace(stats(limit(align(fallback(bins(pool(device)), async), to=4KiB), max=1GiB))))";
    let (resource, [stream], _scope) = (rig.stack(description), rig.streams(), memres::label("table"));
    let mut block = take(&resource, 60 * MIB, &stream).unwrap();
    // SAFETY: the block is live, and the new size is larger.
    assert!(unsafe { resource.grow_in_place(&mut block, 90 * MIB, &stream) });
    // SAFETY: the same.
    assert!(!unsafe { resource.grow_in_place(&mut block, 200 * MIB, &stream) });
    let counted = || {
        let labelled = resource.find::<Statistics>().unwrap().by_label()[0].1.current_bytes as usize;
        [
            labelled,
            resource.find::<Tracking>().unwrap().report().bytes(),
            resource.find::<Limit>().unwrap().used_bytes(),
        ]
    };
    assert_eq!((block.layout(), counted()), (memres::layout(90 * MIB).unwrap(), [90 * MIB; 3]));
    give(&resource, block, &stream);
    assert_eq!((counted(), resource.usage().live), ([0; 3], 0));
}

#[test]
fn an_injected_failure_reaches_a_buffer_that_could_have_grown_in_place() {
    let rig = Rig::with_capacity(GIB);
    let (resource, [stream]) = (rig.stack("fail(pool(device), times=0)"), rig.streams());
    let mut buffer = DeviceBuffer::<u8>::zeroed_in(2 * MIB, &stream, resource.clone()).unwrap();
    resource.find::<Fail>().unwrap().set_plan(FailurePlan::always());
    assert!(buffer.resize(3 * MIB, 0, &stream).unwrap_err().is_out_of_memory());
    assert_eq!(buffer.len(), 2 * MIB);
}

#[test]
fn a_bump_resets_once_its_buffers_are_dropped() {
    let rig = Rig::with_capacity(GIB);
    let (resource, [a, b]) = (rig.stack("bump(device, size=1MiB)"), rig.streams());
    let bump = resource.find::<Bump>().unwrap();
    for frame in 0..4u8 {
        let buffer = DeviceBuffer::filled_in(MIB, frame, &a, resource.clone()).unwrap();
        let copy = buffer.view([MIB]).unwrap().to_vec(&b).unwrap();
        assert!(copy == [frame; MIB] && matches!(bump.reset(), Err(Error::BlocksLive(1))));
        drop(buffer);
        bump.reset().unwrap();
    }
    rig.verify();
}
