//! Stream handles, and the locks that keep calls on a stream apart from the beginning and the end of its captures.
//!
//! CUDA can crash if one thread uses a stream while another begins or ends its capture. A call may block for long, so a
//! beginning waits only for the calls on its own stream. An end concerns every stream that has joined, but calls on those
//! are brief, so one lock serves for all of them. The locks are taken in that order, and around driver calls alone.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RecursiveRwLock};

use crate::{Driver, Origin};

static LEGACY_CALLS: RecursiveRwLock<()> = RecursiveRwLock::new(());
static CAPTURED_CALLS: RecursiveRwLock<()> = RecursiveRwLock::new(());
/// While there are none, no call needs `CAPTURED_CALLS`.
static OWN_CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// So that all wrappers of one stream share its lock.
static BY_HANDLE: Mutex<BTreeMap<Key, Weak<Calls>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Whether this thread holds the locks to write, so that its own calls must not ask for them.
    static IS_CHANGING: Cell<bool> = const { Cell::new(false) };
    /// The innermost capture that this thread has begun through memres, and so will end.
    static BEGUN_HERE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// A driver's family, and a handle.
type Key = (usize, usize);

#[derive(Debug)]
struct Calls {
    lock: RecursiveRwLock<()>,
    key: Key,
    origin: Origin,
}

impl Drop for Calls {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let mut known = BY_HANDLE.lock();
        if known.get(&self.key).is_some_and(|calls| calls.strong_count() == 0) {
            known.remove(&self.key);
        }
    }
}

/// A stream handle that is valid for as long as it is borrowed.
#[derive(Debug)]
pub struct RawStream(pub(crate) usize, Option<Arc<Calls>>);

impl RawStream {
    pub(crate) const LEGACY: Self = Self::private(1);
    pub(crate) const PER_THREAD: Self = Self::private(2);

    /// A stream that no other thread can capture.
    pub(crate) const fn private(handle: usize) -> Self {
        Self(handle, None)
    }

    pub(crate) fn shared(driver: &dyn Driver, handle: usize) -> Self {
        let (key, mut known) = ((driver.family(), handle), BY_HANDLE.lock());
        let entry = known.entry(key).or_default();
        let calls = entry
            .upgrade()
            .unwrap_or_else(|| Arc::new(Calls { lock: RecursiveRwLock::new(()), key, origin: Origin::here() }));
        *entry = Arc::downgrade(&calls);
        Self(handle, Some(calls))
    }

    pub(crate) fn duplicate(&self) -> Self {
        Self(self.0, self.1.clone())
    }

    /// Makes a call, during which memres neither begins nor ends a capture that concerns the stream. Calls may nest.
    #[inline]
    pub(crate) fn between_changes<T>(&self, driver: &dyn Driver, call: impl FnOnce() -> T) -> T {
        if IS_CHANGING.get() {
            return call();
        }
        let calls = self.1.as_ref().map(|calls| &calls.lock).or((self.0 == Self::LEGACY.0).then_some(&LEGACY_CALLS));
        let _none_begins = calls.map(RecursiveRwLock::read);
        let none_ends = OwnCapture::is_any_going_on().then(|| CAPTURED_CALLS.read());
        let _none_ends = none_ends.filter(|_| driver.is_capturing(self));
        call()
    }

    /// Makes the calls by which the stream begins or joins a capture, unless another thread stays in a call on it.
    /// `is_blocking` says that it may synchronise with the legacy stream, which the capture then concerns too.
    pub(crate) fn try_enter_capture<T>(&self, is_blocking: bool, calls: impl FnOnce() -> T) -> Option<T> {
        let locks = self.1.iter().map(|calls| &calls.lock).chain(is_blocking.then_some(&LEGACY_CALLS));
        let _held = locks.map(|lock| lock.try_write_for(Duration::from_millis(1))).collect::<Option<Vec<_>>>()?;
        Some(change_captures(calls))
    }
}

/// Makes calls, which do not unwind, while no other thread is in a call on a stream that memres captures.
pub(crate) fn change_captures<T>(calls: impl FnOnce() -> T) -> T {
    let _captured = CAPTURED_CALLS.write();
    IS_CHANGING.set(true);
    let result = calls();
    IS_CHANGING.set(false);
    result
}

/// Lives from before memres begins a capture on a device until after it has ended it.
pub(crate) struct OwnCapture<'a> {
    on_device: &'a RecursiveRwLock<usize>,
    outer: Option<u64>,
}

impl<'a> OwnCapture<'a> {
    /// Counts one in `on_device`, once no thread is waiting for that whole device.
    pub(crate) fn new(on_device: &'a RecursiveRwLock<usize>) -> Self {
        *on_device.write() += 1;
        OWN_CAPTURES.fetch_add(1, Ordering::SeqCst);
        Self { on_device, outer: BEGUN_HERE.get() }
    }

    pub(crate) fn has_begun(&self, id: Option<u64>) {
        BEGUN_HERE.set(id);
    }

    #[inline]
    pub(crate) fn is_any_going_on() -> bool {
        OWN_CAPTURES.load(Ordering::SeqCst) > 0
    }

    /// Whether no other thread can end a capture through memres, which `id` names if it is asked.
    pub(crate) fn is_not_another_threads(id: impl FnOnce() -> Option<u64>) -> bool {
        !Self::is_any_going_on() || BEGUN_HERE.get().is_some_and(|own| id() == Some(own))
    }
}

impl Drop for OwnCapture<'_> {
    fn drop(&mut self) {
        OWN_CAPTURES.fetch_sub(1, Ordering::SeqCst);
        *self.on_device.write() -= 1;
        BEGUN_HERE.set(self.outer);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;
    use crate::{Device, DriverError, Stream};

    #[test]
    fn no_call_on_a_stream_sees_its_capture_begin_or_end() {
        let device = Device::simulated();
        let (driver, [origin, joined]) = (device.driver(), [(); 2].map(|()| device.new_stream().unwrap()));
        // SAFETY: `origin` outlives it.
        let alias = unsafe { Stream::from_raw(&device, origin.as_raw()) };
        let (is_over, legacy) = (AtomicBool::new(false), device.legacy_stream());
        thread::scope(|scope| {
            let watchers = [&alias, &joined, &legacy].map(|stream| {
                let raw = stream.raw_for(&device, "watching").unwrap();
                let state = move || (driver.is_capturing(raw), driver.capture_id(raw));
                let is_steady = move || raw.between_changes(driver, || (state(), thread::yield_now()).0 == state());
                scope.spawn(move || (0..3000).all(|_| (is_steady(), thread::yield_now()).0))
            });
            scope.spawn(|| {
                for stream in [&origin, &device.per_thread_stream()].into_iter().cycle() {
                    let join =
                        || joined.wait_for(stream).and_then(|()| (thread::yield_now(), stream.wait_for(&joined)).1);
                    stream.capture::<_, DriverError>(join).unwrap();
                    if is_over.load(Ordering::SeqCst) {
                        break;
                    }
                }
            });
            let steady = watchers.map(|watcher| watcher.join().unwrap());
            is_over.store(true, Ordering::SeqCst);
            assert_eq!(steady, [true; 3]);
        });
    }

    #[test]
    fn a_call_on_the_legacy_stream_holds_back_only_the_captures_of_blocking_streams() {
        let device = Device::simulated();
        let stream = RawStream::shared(device.driver(), 78);
        let may_begin = |is_blocking| stream.try_enter_capture(is_blocking, || ()).is_some();
        assert_eq!(RawStream::LEGACY.between_changes(device.driver(), || [true, false].map(may_begin)), [false, true]);
    }

    #[test]
    fn a_capture_lasts_only_for_the_thread_that_will_end_it() {
        let device = Device::simulated();
        let [first, second] = [(); 2].map(|()| device.new_stream().unwrap());
        let kept = || Ok::<_, DriverError>([&first, &second].map(Stream::keeps_its_capture));
        let (_, seen) = first
            .capture(|| {
                let elsewhere = || Ok::<_, DriverError>([kept()?, second.capture(kept)?.1]);
                let [by_a_bystander, by_the_other] = thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
                second.capture(kept)?;
                kept().map(|by_the_owner| [by_a_bystander, by_the_other, by_the_owner])
            })
            .unwrap();
        assert_eq!(seen, [[false, false], [false, true], [true, false]]);
    }

    #[test]
    fn a_lock_goes_with_the_last_wrapper_of_its_stream() {
        let device = Device::simulated();
        let is_known = || BY_HANDLE.lock().contains_key(&(device.driver().family(), 77));
        let [first, second] = [(); 2].map(|()| RawStream::shared(device.driver(), 77));
        drop(first);
        assert!(is_known());
        drop(second);
        assert!(!is_known());
    }
}
