use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Mutex, RecursiveRwLock};

use crate::defer::Backlog;
use crate::graph::Hold;
use crate::synchronizations::Synchronizations;
use crate::{Driver, DriverError, Origin, RawEvent, RawStream, Result};

const MAX_SPARE_EVENTS: usize = 1024;

type Call = Box<dyn FnOnce() + Send>;

/// A driver and the state that its streams and fences share.
pub(crate) struct Context {
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) backlog: Backlog,
    pub(crate) origin: Origin,
    spare_events: Mutex<Vec<RawEvent>>,
    pub(crate) synchronizations: Synchronizations,
    notifier: Mutex<Option<Sender<Call>>>,
    /// How many captures memres has going on. A wait for the whole device would break them, and holds this to read.
    pub(crate) captures: RecursiveRwLock<usize>,
    /// What each of them has been given to keep so far, by the driver's number for it.
    pub(crate) own_holds: Mutex<BTreeMap<u64, Vec<Weak<Hold>>>>,
}

impl Context {
    pub(crate) fn new(driver: Box<dyn Driver>) -> Arc<Self> {
        Arc::new(Self {
            driver,
            backlog: Backlog::default(),
            origin: Origin::here(),
            spare_events: Mutex::default(),
            synchronizations: Synchronizations::default(),
            notifier: Mutex::default(),
            captures: RecursiveRwLock::default(),
            own_holds: Mutex::default(),
        })
    }

    /// Makes a driver call, unless it would be captured or break a capture. Ours cannot begin in between.
    #[inline]
    pub(crate) fn unless_capturing<T>(
        &self,
        stream: &RawStream,
        operation: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.origin.check()?;
        let checked = || if self.driver.is_capturing(stream) { Err(DriverError::Capturing(operation)) } else { call() };
        stream.between_changes(&*self.driver, checked)
    }

    /// Has the graph of the stream's capture `id` keep `token`. Returns false if another thread has ended that capture.
    pub(crate) fn retain_in_capture(&self, stream: &RawStream, id: u64, token: Arc<()>) -> bool {
        stream.between_changes(&*self.driver, || {
            let goes_on = self.driver.capture_id(stream) == Some(id);
            if goes_on {
                let hold = Arc::new(Hold::new(Some(token)));
                self.own_holds.lock().entry(id).and_modify(|holds| holds.push(Arc::downgrade(&hold)));
                self.driver.capture_retain(stream, hold);
            }
            goes_on
        })
    }

    pub(crate) fn take_event(&self) -> Result<RawEvent> {
        self.origin.check()?;
        let spare = self.spare_events.lock().pop();
        spare.map_or_else(|| self.driver.event_create(), Ok)
    }

    pub(crate) fn recycle_event(&self, event: RawEvent) {
        if self.origin.is_inherited() {
            return;
        }
        let mut spare = self.spare_events.lock();
        if spare.len() < MAX_SPARE_EVENTS {
            spare.push(event);
        } else {
            drop(spare);
            self.driver.event_destroy(event);
        }
    }

    /// The way to a thread that makes the calls sent to it, in order. It starts on first use and ends with the device.
    pub(crate) fn notifier(&self) -> Result<Sender<Call>> {
        self.origin.check()?;
        let mut notifier = self.notifier.lock();
        if let Some(sender) = &*notifier {
            return Ok(sender.clone());
        }
        let (sender, calls) = mpsc::channel::<Call>();
        let call_each = || calls.into_iter().for_each(|call| drop(catch_unwind(AssertUnwindSafe(call))));
        let started = thread::Builder::new().name("memres-notify".into()).spawn(call_each);
        started.map(|_| notifier.insert(sender).clone()).map_err(|_| DriverError::Unsupported("starting a thread"))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.origin.check()?;
        match *self.captures.read() {
            0 => self.synchronizations.count(|| self.driver.synchronize()),
            _ => Err(DriverError::Capturing("synchronising the device")),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.notifier.get_mut().take());
        }
        for event in self.spare_events.get_mut().drain(..) {
            self.driver.event_destroy(event);
        }
    }
}
