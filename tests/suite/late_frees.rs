//! Buffers that are dropped while a transfer's thread still uses them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use memres::sim::Config;
use memres::{Adaptor, AnyResource, DeviceBuffer, Event, Hook, HostBuffer, MemoryResource, Stream};

use crate::support::*;

/// Leaves the buffer's free to the thread of a download, unless the download is small and its stream idle.
fn drop_under_a_download(resource: &AnyResource, bytes: usize, stream: &Stream) -> memres::Result<()> {
    let buffer = DeviceBuffer::<u8>::zeroed_in(bytes, stream, resource.clone())?;
    buffer.download(vec![0; bytes], stream).map(drop).map_err(|rejected| rejected.error)
}

/// A hang fails the test.
fn finishes<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    result.recv_timeout(Duration::from_secs(20)).unwrap()
}

on_both_back_ends! {
    fn a_layer_does_not_wait_for_the_transfers_of_another(rig) {
        let ([own, other], shared) = (rig.streams(), rig.stack("pool(device)"));
        let tenant = || Arc::new(memres::Limit::new(shared.clone(), 8 * MIB)) as AnyResource;
        let (neighbour, layers) = (tenant(), [tenant(), rig.stack("bump(device, size=8MiB)")]);
        let mut target = DeviceBuffer::<u8>::zeroed(16, &other).unwrap();
        let source = HostBuffer::<u8>::zeroed(16, &rig.device).unwrap();
        let doomed = DeviceBuffer::<u8>::zeroed_in(KIB, &other, neighbour).unwrap();
        let kept = layers.each_ref().map(|layer| DeviceBuffer::<u8>::zeroed_in(6 * MIB, &own, layer.clone()).unwrap());
        let stalled = stall(&other);
        drop((target.upload(source, &other).unwrap(), doomed.download(vec![0; KIB], &other).unwrap()));
        drop(doomed);
        assert!(layers.iter().all(|layer| take(layer, 6 * MIB, &own).unwrap_err().is_out_of_memory()));
        assert!(!stalled.has_timed_out());
        drop((stalled, kept));
    }

    fn threads_that_share_just_enough_memory_are_not_refused(rig) {
        let descriptions = ["pool(device, max=16MiB)", "arena(device, size=16MiB)", "limit(pool(device), max=16MiB)"];
        // Few cycles at a time, since a thread that the others overtake again and again is refused in the end.
        for description in descriptions.repeat(4) {
            let resource = rig.stack(description);
            thread::scope(|scope| {
                for stream in rig.streams::<4>() {
                    let resource = &resource;
                    let cycle = move |_| drop_under_a_download(resource, 4 * MIB, &stream).expect(description);
                    scope.spawn(|| (0..3).for_each(cycle));
                }
            });
            resource.trim().unwrap();
        }
    }

    fn a_trim_waits_for_such_a_buffer(rig) {
        for description in ["device", "async", "pinned", "pool(device)", "guard(pool(device))"] {
            let ([stream], resource) = (rig.streams(), rig.stack(description));
            let buffer = DeviceBuffer::<u8>::zeroed_in(MIB, &stream, resource.clone()).unwrap();
            let _stalled = brief_stall(&stream);
            drop((buffer.download(vec![0; MIB], &stream).unwrap(), buffer));
            assert_eq!(resource.trim().map(|_| resource.reserved_bytes()).unwrap(), 0, "{description}");
        }
    }
}

#[test]
fn a_branch_of_another_kind_than_its_layer_waits_too() {
    let rig = Rig::simulated(Config::default());
    let ([stream], bins) = (rig.streams(), rig.stack("bins(pool(managed, max=8MiB), pool(device), max=7MiB)"));
    let _stalled = brief_stall(&stream);
    (0..2).for_each(|_| drop_under_a_download(&bins, 6 * MIB, &stream).unwrap());
}

#[test]
fn a_wait_ends_although_another_thread_always_has_such_a_buffer() {
    let rig = Rig::simulated(Config::default());
    let (streams, pool, full) = (rig.streams::<2>(), rig.stack("pool(device)"), rig.stack("pool(device, max=2MiB)"));
    let (_all, is_over) = (take(&full, 2 * MIB, &Stream::NONE).unwrap(), AtomicBool::new(false));
    let (begin, begun) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            // Each download is let go only once the next is pending.
            let mut _gate = None;
            for stream in streams.iter().cycle().take_while(|_| !is_over.load(Ordering::SeqCst)).take(5000) {
                let gate = stream.stall().unwrap();
                drop_under_a_download(&pool, KIB, stream).unwrap();
                _gate = Some(gate);
                begin.send(()).unwrap();
                thread::sleep(Duration::from_millis(2));
            }
            assert!(is_over.load(Ordering::SeqCst));
        });
        begun.recv().unwrap();
        assert!(take(&full, MIB, &Stream::NONE).unwrap_err().is_out_of_memory() && full.trim().unwrap() == 0);
        is_over.store(true, Ordering::SeqCst);
    });
    pool.trim().unwrap();
}

#[test]
fn a_hook_that_panics_in_such_a_free_holds_nobody_up() {
    struct Panics;
    impl Hook for Panics {
        const NAME: &'static str = "panics";

        fn freed(&self, _: Event<'_>) {
            panic!("as a user's hook may");
        }
    }
    let rig = Rig::simulated(Config::default());
    let ([stream], pool) = (rig.streams(), rig.stack("pool(device)"));
    let gate = stream.stall().unwrap();
    drop_under_a_download(&(Arc::new(Adaptor::with_hook(pool.clone(), Panics)) as AnyResource), KIB, &stream).unwrap();
    gate.open();
    finishes(move || pool.trim()).unwrap();
}

#[test]
fn host_memory_whose_drop_trims_does_not_wait_for_its_own_thread() {
    struct Trims(Vec<u8>, AnyResource);
    impl Deref for Trims {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Trims {
        fn drop(&mut self) {
            self.1.trim().unwrap();
        }
    }
    let rig = Rig::simulated(Config::default());
    let ([stream], pool) = (rig.streams(), rig.stack("pool(device)"));
    let (mut buffer, gate) =
        (DeviceBuffer::<u8>::zeroed_in(KIB, &stream, pool.clone()).unwrap(), stream.stall().unwrap());
    drop(buffer.upload(Trims(vec![0; KIB], pool.clone()), &stream).map_err(|rejected| rejected.error).unwrap());
    drop((buffer, gate));
    assert_eq!(finishes(move || pool.trim().map(|_| pool.reserved_bytes())).unwrap(), 0);
}

#[test]
fn a_trim_of_the_host_source_waits_for_a_dropped_transfer() {
    let rig = Rig::simulated(Config::default());
    let ([stream], host) = (rig.streams(), rig.stack("host"));
    let mut target = DeviceBuffer::<u8>::zeroed(MIB, &stream).unwrap();
    let _stalled = brief_stall(&stream);
    drop(target.upload(HostBuffer::<u8>::zeroed_in(MIB, host.clone()).unwrap(), &stream).unwrap());
    assert_eq!(host.trim().map(|_| host.reserved_bytes()).unwrap(), 0);
}

#[test]
fn the_pageable_memory_that_a_dropped_transfer_owns_is_waited_for() {
    for description in ["pool(host, max=8MiB)", "limit(host, max=8MiB)", "bump(host, size=8MiB)"] {
        let rig = Rig::simulated(Config::default());
        let ([stream], resource) = (rig.streams(), rig.stack(description));
        let mut target = DeviceBuffer::<u8>::zeroed(6 * MIB, &stream).unwrap();
        let source = HostBuffer::from_slice_in(&pattern(6 * MIB, 1), resource.clone()).unwrap();
        let _stalled = brief_stall(&stream);
        drop(target.upload(source, &stream).unwrap());
        drop(HostBuffer::from_slice_in(&pattern(6 * MIB, 2), resource).expect(description));
        assert!(target.to_vec(&stream).unwrap() == pattern(6 * MIB, 1));
    }
}

#[test]
fn a_trim_waits_for_the_first_of_many_such_buffers() {
    let rig = Rig::simulated(Config::default());
    let ([slow, quick], [pool, other]) = (rig.streams(), ["pool(device)"; 2].map(|pool| rig.stack(pool)));
    let _stalled = brief_stall(&slow);
    drop_under_a_download(&pool, KIB, &slow).unwrap();
    let gate = quick.stall().unwrap();
    (0..5).for_each(|_| drop_under_a_download(&other, KIB, &quick).unwrap());
    gate.open();
    assert_eq!(pool.trim().map(|_| pool.reserved_bytes()).unwrap(), 0);
    other.trim().unwrap();
}
