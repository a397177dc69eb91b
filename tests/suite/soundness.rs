//! Safe code that tries to free or read memory which the device is still using, or to leave a call hanging.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use memres::conformance::Probe;
use memres::sim::{Access, Call, Config, Fault};
use memres::{
    Adaptor, AnyResource, AsView, AsViewMut, Current, Device, DeviceBuffer, DriverError, Error, Event, ForeignMut,
    Hook, HostBuffer, MemoryKind, MemoryResource, Stream, View, ViewMut,
};

use crate::support::*;

/// Runs its function whenever a block is freed, which a copy does between queuing its work and waiting for it.
struct OnFree(Box<dyn Fn() + Send + Sync>);

impl Hook for OnFree {
    const NAME: &'static str = "on_free";

    fn freed(&self, _: Event<'_>) {
        (self.0)();
    }
}

fn pinned_with(rig: &Rig, on_free: impl Fn() + Send + Sync + 'static) -> AnyResource {
    Arc::new(Adaptor::with_hook(rig.stack("pool(pinned)"), OnFree(Box::new(on_free))))
}

/// Until the scope ends, each free of pinned memory tells the receiver, and waits for the sender's answer.
fn pausing_pinned_frees(rig: &Rig) -> (memres::CurrentScope, mpsc::Receiver<()>, mpsc::Sender<()>) {
    let ((tell, told), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    let answered = Mutex::new(answered);
    let pause = move || tell.send(()).map(|()| answered.lock().unwrap().recv().unwrap()).unwrap();
    (Current::pinned(&rig.device).scoped(pinned_with(rig, pause)).unwrap(), told, answer)
}

fn panic_quietly() {
    resume_unwind(Box::new(()));
}

/// Whether the CPU would race with queued work if it wrote these bytes now.
fn is_in_use(rig: &Rig, bytes: &[u8]) -> bool {
    rig.simulator().host_access(Access::write(bytes.as_ptr() as usize, bytes.len()));
    !rig.simulator().take_violations().is_empty()
}

/// Gives none if `work` hangs.
fn within_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    outcome.recv_timeout(Duration::from_secs(20)).ok()
}

type Download = fn(&DeviceBuffer<u8>, &mut [u8], &Stream) -> memres::Result<()>;

/// The copies into borrowed memory that call a resource while their work is pending.
const DOWNLOADS: [Download; 2] = [
    |from, to, stream| memres::gather(from, &[3, 2, 1, 0], to, stream),
    |from, to, stream| memres::copy_batch([(from.as_view(), to.as_view_mut())], stream),
];

#[test]
fn a_copy_that_a_hook_makes_panic_is_done_with_borrowed_memory() {
    for (download, has_stream) in DOWNLOADS.into_iter().flat_map(|download| [(download, true), (download, false)]) {
        let rig = Rig::simulated(Config::default());
        let ([stream], mut host) = (rig.streams(), HostBuffer::<u8>::zeroed(4, &rig.device).unwrap());
        let device = DeviceBuffer::filled(4, 7u8, &stream).unwrap();
        let _scope = Current::pinned(&rig.device).scoped(pinned_with(&rig, panic_quietly)).unwrap();
        let stream = if has_stream { stream } else { Stream::NONE };
        let has_panicked = catch_unwind(AssertUnwindSafe(|| download(&device, &mut host, &stream))).is_err();
        assert!(!is_in_use(&rig, &host) && (has_panicked || !has_stream));
    }
}

#[test]
fn a_batch_that_a_hook_makes_panic_is_done_with_its_scratch_memory() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let device = DeviceBuffer::filled(4, 7u8, &stream).unwrap();
    let _scopes = [
        Current::staging(&rig.device).scoped(rig.stack("pinned")).unwrap(),
        Current::pinned(&rig.device).scoped(pinned_with(&rig, panic_quietly)).unwrap(),
    ];
    assert!(catch_unwind(AssertUnwindSafe(|| DOWNLOADS[1](&device, &mut [0; 4], &stream))).is_err());
    rig.verify();
}

#[test]
fn a_copy_whose_stream_another_thread_begins_to_capture_is_done_with_borrowed_memory() {
    for (download, joins) in DOWNLOADS.into_iter().flat_map(|download| [(download, true), (download, false)]) {
        let rig = Rig::simulated(Config::default());
        let ([stream, other], mut host) = (rig.streams(), HostBuffer::<u8>::zeroed(4, &rig.device).unwrap());
        let device = DeviceBuffer::filled(4, 7u8, &stream).unwrap();
        let (_scope, asked, confirm) = pausing_pinned_frees(&rig);
        let (captured, origin) = (stream.clone(), if joins { other } else { stream.clone() });
        let capturer = thread::spawn(move || {
            asked.recv().unwrap();
            let graph = origin.capture(|| {
                captured.wait_for(&origin)?;
                confirm.send(()).unwrap();
                thread::sleep(Duration::from_millis(50));
                origin.wait_for(&captured)
            });
            graph.map(drop)
        });
        let outcome = download(&device, &mut host, &stream);
        assert_matches!(outcome, Err(Error::Driver(DriverError::Capturing(_))));
        assert!(!is_in_use(&rig, &host));
        capturer.join().unwrap().unwrap();
    }
}

#[test]
fn a_copy_that_fell_into_another_threads_capture_does_not_claim_to_be_done() {
    /// Has a capture begin before a block is allocated, and end when it is freed.
    struct Bracket(mpsc::Sender<()>, Mutex<mpsc::Receiver<()>>);
    impl Hook for Bracket {
        const NAME: &'static str = "bracket";

        fn allocated(&self, _: Event<'_>) {
            self.0.send(()).unwrap();
            self.1.lock().unwrap().recv().unwrap();
        }

        fn freed(&self, event: Event<'_>) {
            self.allocated(event);
        }
    }
    let rig = Rig::simulated(Config::default());
    let ([stream], mut host) = (rig.streams(), HostBuffer::<u8>::zeroed(4, &rig.device).unwrap());
    let (device, captured) = (DeviceBuffer::filled(4, 7u8, &stream).unwrap(), stream.clone());
    let ((ask, asked), (confirm, confirmed)) = (mpsc::channel(), mpsc::channel());
    let bracketed = Adaptor::with_hook(rig.stack("pool(pinned)"), Bracket(ask, Mutex::new(confirmed)));
    let _scope = Current::pinned(&rig.device).scoped(Arc::new(bracketed)).unwrap();
    thread::spawn(move || {
        asked.recv().unwrap();
        let hold_open = || Ok::<_, Error>(confirm.send(()).map(|()| asked.recv()));
        captured.capture(hold_open).map(|_| confirm.send(()))
    });
    let outcome = DOWNLOADS[0](&device, &mut host, &stream);
    assert_matches!(outcome, Err(Error::Driver(DriverError::Capturing(_))), "{outcome:?} with {host:?}");
}

#[test]
fn a_buffer_that_another_thread_drops_as_its_capture_ends_stays_with_the_graph() {
    /// Lets the capture end before the pool gets the block.
    fn pool_that_awaits_the_end(rig: &Rig, is_freeing: mpsc::Sender<()>, has_ended: mpsc::Receiver<()>) -> AnyResource {
        let has_ended = Mutex::new(has_ended);
        let pause = move || _ = is_freeing.send(()).map(|()| has_ended.lock().unwrap().recv());
        Arc::new(Adaptor::with_hook(rig.stack("pool(device)"), OnFree(Box::new(pause))))
    }
    let rig = Rig::simulated(Config::default());
    let ([stream], (tell, told), (end, has_ended)) = (rig.streams(), mpsc::channel(), mpsc::channel());
    let pool = pool_that_awaits_the_end(&rig, tell.clone(), has_ended);
    let mut buffer = DeviceBuffer::<u8>::zeroed_in(256, &stream, pool.clone()).unwrap();
    let captured = stream.capture(|| {
        buffer.as_view_mut().fill(1, &stream)?;
        let dropper = thread::spawn(move || (drop(buffer), tell.send(())).1);
        told.recv().unwrap();
        Ok::<_, Error>(dropper)
    });
    let (graph, dropper) = captured.unwrap();
    drop(end);
    dropper.join().unwrap().unwrap();
    let held = || rig.device.synchronize().map(|()| pool.trim().map(|_| pool.reserved_bytes())).unwrap().unwrap();
    assert_ne!(held(), 0);
    drop(graph);
    assert!(eventually(|| held() == 0));
}

#[test]
fn a_capture_that_waits_for_another_threads_call_holds_no_fence_up() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let stalled = stall(&stream);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| stream.synchronize());
        thread::sleep(Duration::from_millis(30));
        let capturer = scope.spawn(|| stream.capture(|| Ok::<_, Error>(())).map(drop));
        thread::sleep(Duration::from_millis(30));
        assert_eq!(stream.fence().query(), Ok(false));
        assert!(!stalled.has_timed_out());
        drop(stalled);
        assert_matches!(waiter.join().unwrap(), Ok(()) | Err(DriverError::Capturing(_)));
        capturer.join().unwrap().unwrap();
    });
}

#[test]
fn the_owner_of_foreign_memory_waits_for_a_use_whose_stream_has_since_begun_a_capture() {
    let rig = Rig::simulated(Config::default());
    let [owner, user] = rig.streams();
    let mut buffer = DeviceBuffer::<u8>::zeroed(256, &owner).unwrap();
    let (address, kind) = (buffer.on_mut(&owner).unwrap().address(), MemoryKind::Device(0));
    // SAFETY: the buffer outlives the view, and is used only on `owner`.
    let mut foreign = unsafe { ForeignMut::from_raw_parts(address as *mut u8, 256, kind, &owner) }.unwrap();
    let source = DeviceBuffer::filled(256, 7u8, &user).unwrap();
    let (_scope, asked, confirm) = pausing_pinned_frees(&rig);
    let (end, may_end) = mpsc::channel::<()>();
    let captured = user.clone();
    let capturer = thread::spawn(move || {
        asked.recv().unwrap();
        captured.capture(|| Ok::<_, Error>(confirm.send(()).map(|()| may_end.recv()))).map(drop)
    });
    memres::gather(&source, &[0; 256], &mut foreign, &user).unwrap();
    drop(end);
    capturer.join().unwrap().unwrap();
    assert_eq!(buffer.to_vec(&owner).unwrap(), [7; 256]);
    rig.verify();
}

/// Queues a write of sevens. The guard is dropped or forgotten.
fn write_by_kernel(rig: &Rig, host: &mut HostBuffer<u8>, stream: &Stream, forgets: bool) {
    let in_use = host.on_mut(stream).unwrap();
    let address = in_use.address();
    // SAFETY: the kernel writes only the 4 bytes that it declares, which the guard lends to `stream`.
    unsafe { rig.simulator().launch(stream, [Access::write(address, 4)], move |memory| memory.fill(address, 7, 4)) }
        .unwrap();
    if forgets { std::mem::forget(in_use) } else { drop(in_use) }
}

#[test]
fn a_host_buffer_waits_for_its_kernel_though_no_event_can_be_recorded() {
    let rig = Rig::simulated(Config::default());
    let ([stream], mut host) = (rig.streams(), HostBuffer::<u8>::zeroed(4, &rig.device).unwrap());
    rig.simulator().inject(Fault::new(Call::Record, memres::code::UNKNOWN).times(u64::MAX));
    write_by_kernel(&rig, &mut host, &stream, false);
    assert!(!is_in_use(&rig, &host) && *host == [7; 4]);
}

#[test]
fn a_host_buffer_waits_for_a_kernel_whose_stream_has_since_joined_a_capture() {
    for forgets in [false, true] {
        let rig = Rig::simulated(Config::default());
        let ([stream, origin], mut host) = (rig.streams(), HostBuffer::<u8>::zeroed(4, &rig.device).unwrap());
        let _stalled = brief_stall(&stream);
        write_by_kernel(&rig, &mut host, &stream, forgets);
        let mut seen = None;
        let captured = origin.capture(|| {
            stream.wait_for(&origin)?;
            seen = catch_unwind(AssertUnwindSafe(|| host.to_vec())).ok();
            origin.wait_for(&stream)
        });
        // Nothing marks the end of a forgotten guard's work, so there a panic is the only way not to race with it.
        assert_eq!(seen, (!forgets).then(|| vec![7; 4]));
        captured.unwrap();
    }
}

#[test]
fn a_threaded_transfer_that_a_hook_makes_panic_ends_with_an_error() {
    let outcome = within_time(|| {
        let rig = Rig::simulated(Config::default());
        let [stream] = rig.streams();
        let mut device = DeviceBuffer::<u8>::zeroed(4 * MIB, &stream).unwrap();
        let scope = Current::staging(&rig.device).scoped(pinned_with(&rig, panic_quietly)).unwrap();
        let failing = device.upload(vec![1; 4 * MIB], &stream).unwrap();
        drop(scope);
        let next = device.upload(vec![2; 4 * MIB], &stream).unwrap();
        (failing.wait().is_err(), next.wait().is_ok(), device.get(0, &stream).unwrap())
    });
    assert_eq!(outcome, Some((true, true, 2)));
}

/// Tells which thread drops it, which for a dropped transfer is the one that made the copy.
struct Witness(Vec<u32>, mpsc::Sender<thread::ThreadId>);

impl std::ops::Deref for Witness {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.0
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.1.send(thread::current().id()).unwrap();
    }
}

/// Makes a pool with no room left the staging resource.
fn without_staging_memory(rig: &Rig) -> (memres::CurrentScope, HostBuffer<u8>) {
    let pool = rig.stack("pool(pinned, max=4MiB)");
    (Current::staging(&rig.device).scoped(pool.clone()).unwrap(), HostBuffer::zeroed_in(4 * MIB, pool).unwrap())
}

on_both_back_ends! {
    fn the_pending_pageable_transfers_of_a_stream_share_a_thread_and_keep_their_order(rig) {
        const COUNT: usize = 300;
        let ([stream], (tell, threads)) = (rig.streams(), mpsc::channel());
        let mut device = DeviceBuffer::<u32>::zeroed(COUNT + 1, &stream).unwrap();
        let stalled = stall(&stream);
        for index in 0..COUNT {
            let mut pair = device.slice_mut(index..index + 2).unwrap();
            drop(pair.upload(Witness(vec![index as u32; 2], tell.clone()), &stream).map_err(Error::from).unwrap());
        }
        assert!(!stalled.has_timed_out());
        drop((stalled, tell));
        assert!(device.to_vec(&stream).unwrap().into_iter().eq((0..COUNT as u32).chain([COUNT as u32 - 1])));
        assert_eq!(threads.into_iter().collect::<std::collections::HashSet<_>>().len(), 1);
    }

    fn a_transfer_that_finds_no_staging_memory_does_not_wait_for_those_behind_it(rig) {
        let [stream] = rig.streams();
        let _full = without_staging_memory(rig);
        let mut device = DeviceBuffer::<u8>::zeroed(4 * MIB, &stream).unwrap();
        let mut pinned = DeviceBuffer::<u8>::zeroed_in(4, &stream, rig.stack("pool(pinned)")).unwrap();
        let stalled = stall(&stream);
        let transfers = [device.upload(vec![1; 4 * MIB], &stream), pinned.upload(vec![2; 4], &stream)];
        drop((pinned, stalled));
        assert_eq!(within_time(|| transfers.map(|transfer| transfer.unwrap().wait().is_ok())), Some([true; 2]));
    }
}

#[test]
fn a_transfer_into_a_pinned_buffer_does_not_wait_for_that_buffers_free() {
    let outcome = within_time(|| {
        let rig = Rig::simulated(Config::default());
        let [stream] = rig.streams();
        let _full = without_staging_memory(&rig);
        let mut pinned = DeviceBuffer::<u8>::zeroed_in(256 * KIB, &stream, rig.stack("pool(pinned)")).unwrap();
        let managed = HostBuffer::filled_in(128 * KIB, 1u8, rig.stack("managed")).unwrap();
        let stalled = stall(&stream);
        let transfer = pinned.slice_mut(memres::s![..;2]).unwrap().upload(managed, &stream).unwrap();
        drop((pinned, stalled));
        transfer.wait().is_ok()
    });
    assert_eq!(outcome, Some(true));
}

#[test]
fn every_error_that_ends_a_context_counts_as_fatal() {
    // Those after which, as cuda.h says, the process has to be started again.
    for code in [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911] {
        let device = Device::simulated();
        let stream = device.new_stream().unwrap();
        let (mut buffer, _gate) = (DeviceBuffer::<u8>::zeroed(4, &stream).unwrap(), stream.stall().unwrap());
        let transfer = buffer.upload(HostBuffer::<u8>::zeroed(4, &device).unwrap(), &stream).unwrap();
        device.simulator().unwrap().inject(Fault::new(Call::Query, code));
        assert!(transfer.is_done(), "a program that polls would never learn of error {code}");
    }
}

#[test]
fn a_current_resource_of_another_back_end_is_refused() {
    let (own, other) = (Device::simulated(), Device::simulated());
    for (current, description) in
        [(Current::device(&own), "device"), (Current::pinned(&own), "pinned"), (Current::staging(&own), "pinned")]
    {
        let outcome = current.set(memres::stack(description, &other).unwrap());
        assert_matches!(outcome, Err(Error::Driver(DriverError::ForeignStream)));
    }
}

#[test]
fn a_probe_outlasts_its_work_on_another_devices_stream() {
    let (own, other) = (Device::simulated(), Device::simulated());
    let (probe, stream) = (Probe::new(&own).unwrap(), other.new_stream().unwrap());
    let _stalled = brief_stall(&stream);
    probe.cycle(&memres::stack("device", &other).unwrap(), 4, &stream).unwrap();
    let after_its_work = stream.fence();
    drop(probe);
    assert!(after_its_work.is_known_complete());
}

#[test]
fn zero_sized_elements_reach_ndarray_only_in_shapes_that_it_allows() {
    let too_many = [(); usize::MAX];
    assert_matches!(ndarray::ArrayViewD::try_from(too_many.as_view()), Err(Error::TooLarge));
    let (mut one, repeated) = ([(); 1], memres::Shape::strided(&[5], &[0], 0).unwrap());
    assert_eq!(ndarray::ArrayViewMutD::try_from(ViewMut::new(&mut one, repeated).unwrap()).unwrap().len(), 5);
    assert_eq!(ndarray::ArrayViewD::try_from(View::new(&one, repeated).unwrap()).unwrap().len(), 5);
}

#[cfg(unix)]
#[test]
fn a_forked_child_is_notified_without_its_parents_thread() {
    fn is_notified(device: &Device) -> bool {
        let (stream, (tell, told)) = (device.new_stream().unwrap(), mpsc::channel());
        let gate = stream.stall().unwrap();
        stream.fence().notify(move || tell.send(()).unwrap()).unwrap();
        gate.open();
        told.recv_timeout(Duration::from_secs(5)).is_ok()
    }
    crate::lifetime::rows_logged_by_own_process(
        || Rig::simulated(Config::default()),
        |rig, _| {
            assert!(is_notified(&rig.device));
            holds_in_forked_child(|| is_notified(&Device::simulated()));
        },
    );
}

#[cfg(unix)]
#[test]
fn a_forked_child_does_not_wait_for_its_parents_transfers() {
    crate::lifetime::rows_logged_by_own_process(
        || Rig::simulated(Config::default()),
        |rig, _| {
            let [stream] = rig.streams();
            let mut device = DeviceBuffer::<u8>::zeroed(4, &stream).unwrap();
            let registered = memres::Registered::new(vec![0u8; 4], &rig.device).unwrap();
            let (_gate, transfer) = (stream.stall().unwrap(), device.upload(vec![1; 4], &stream).unwrap());
            // So that the transfer's thread is asleep, and holds no lock.
            thread::sleep(Duration::from_millis(200));
            holds_in_forked_child(move || {
                let listener = crate::debugging::Listener::default();
                let _listening = tracing::subscriber::set_default(listener.clone());
                let outcomes = [
                    transfer.wait().map(drop).map_err(Error::from),
                    device.fill(2, &stream),
                    device.upload(vec![3; 4], &stream).and_then(memres::Transfer::wait).map(drop).map_err(Error::from),
                ];
                drop((device, registered));
                outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Driver(DriverError::Forked))))
                    && listener.heard().is_empty()
            });
        },
    );
}
