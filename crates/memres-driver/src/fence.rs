use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::context::Context;
use crate::{DriverError, RawEvent, RawStream, Result, Timeline};

/// A driver event that was recorded once, outside any capture, and is not recorded again while anyone holds it.
pub(crate) struct Event {
    context: Arc<Context>,
    raw: RawEvent,
    complete: AtomicBool,
}

impl Event {
    pub(crate) fn record(context: &Arc<Context>, stream: &RawStream) -> Result<Mark> {
        let event = Self::record_and_query(context, stream)?;
        Ok(if event.complete.load(Ordering::Relaxed) { Mark::Done } else { Mark::Event(Arc::new(event)) })
    }

    pub(crate) fn synchronize_after(context: &Arc<Context>, stream: &RawStream) -> Result<()> {
        context.driver.event_synchronize(&Self::record_and_query(context, stream)?.raw)
    }

    fn record_and_query(context: &Arc<Context>, stream: &RawStream) -> Result<Self> {
        let driver = &context.driver;
        let raw = context.take_event()?;
        // A query of a captured event breaks the capture, and can crash the driver if that is just ending. A capture
        // that is not ours may begin at any moment, so check again after the record.
        let recorded = context.unless_capturing(stream, "waiting", || {
            driver.event_record(&raw, stream)?;
            if driver.is_capturing(stream) { Err(DriverError::Capturing("waiting")) } else { Ok(()) }
        });
        match recorded.and_then(|()| driver.event_query(&raw)) {
            Ok(complete) => Ok(Self { context: context.clone(), raw, complete: complete.into() }),
            Err(error) => {
                driver.event_destroy(raw);
                Err(error)
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.recycle_event(RawEvent(self.raw.0));
    }
}

/// How to tell that a timeline has passed a point.
#[derive(Clone)]
pub(crate) enum Mark {
    Done,
    Event(Arc<Event>),
    /// The stream went away when no event could be recorded. Only this device-wide synchronisation tells.
    WholeDevice(Arc<Context>, u64),
}

impl Mark {
    pub(crate) fn whole_device(context: &Arc<Context>) -> Self {
        Self::WholeDevice(context.clone(), context.synchronizations.next())
    }

    fn is_known_complete(&self) -> bool {
        match self {
            Self::Done => true,
            Self::Event(event) => event.complete.load(Ordering::Acquire),
            Self::WholeDevice(context, number) => context.synchronizations.has_done(*number),
        }
    }
}

/// The work that a stream had been given at some moment. Clones are cheap and share one driver event.
///
/// Making one cannot fail. If no event can be recorded, because of a capture or a driver error, the fence tries again
/// whenever it is looked at, and so covers more work but never less.
#[derive(Clone)]
pub struct Fence(Arc<Shared>);

struct Shared {
    timeline: Timeline,
    mark: OnceLock<Mark>,
    /// The host waits that make it complete, whether or not it was ever recorded.
    synchronizations: [u64; 2],
}

impl Fence {
    pub(crate) fn on(timeline: Timeline) -> Self {
        Self(Arc::new(Shared { synchronizations: timeline.next_synchronizations(), timeline, mark: OnceLock::new() }))
    }

    fn mark(&self) -> Result<&Mark> {
        static DONE: Mark = Mark::Done;
        if self.0.timeline.has_synchronized(self.0.synchronizations) {
            return Ok(&DONE);
        }
        if let Some(mark) = self.0.mark.get() {
            return Ok(mark);
        }
        let mark = self.0.timeline.mark()?;
        Ok(self.0.mark.get_or_init(|| mark))
    }

    /// Records a late fence now, if that is possible.
    #[doc(hidden)]
    pub fn record(&self) {
        // A failure is met again, and reported, by whoever waits.
        let _ = self.mark();
    }

    /// Whether it has been recorded, so that it can be waited for.
    #[doc(hidden)]
    pub fn is_recorded(&self) -> bool {
        self.0.mark.get().is_some() || self.is_known_complete()
    }

    /// The timeline that it is on.
    #[doc(hidden)]
    pub fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }

    /// Whether an earlier query, wait or synchronisation saw it complete. This makes no driver call.
    pub fn is_known_complete(&self) -> bool {
        self.0.mark.get().is_some_and(Mark::is_known_complete)
            || self.0.timeline.has_synchronized(self.0.synchronizations)
    }

    /// Whether the work is done. This does not block.
    pub fn query(&self) -> Result<bool> {
        let was_recorded = self.is_recorded();
        match self.mark() {
            // Recording has just queried it, unless it is the older event that a timeline keeps after its end.
            Ok(Mark::Event(event)) if (was_recorded || Arc::strong_count(event) > 1) && !self.is_known_complete() => {
                let complete = event.context.driver.event_query(&event.raw)?;
                Ok(event.complete.fetch_or(complete, Ordering::AcqRel) || complete)
            }
            Ok(mark) => Ok(mark.is_known_complete()),
            Err(DriverError::Capturing(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Blocks until the work is done.
    ///
    /// # Errors
    /// [`DriverError::Capturing`] if a capture or a graph holds the work, since that wait might never end.
    pub fn wait(&self) -> Result<()> {
        match self.mark()? {
            mark if mark.is_known_complete() => {}
            Mark::Done => {}
            Mark::Event(event) => {
                event.context.driver.event_synchronize(&event.raw)?;
                event.complete.store(true, Ordering::Release);
            }
            Mark::WholeDevice(context, _) => context.synchronize()?,
        }
        Ok(())
    }

    /// Calls `done` once a [`wait`](Self::wait) would no longer block: at once, or on a thread that the device's fences
    /// share. No thread spins meanwhile.
    pub fn notify(&self, done: impl FnOnce() + Send + 'static) -> Result<()> {
        match self.mark()? {
            Mark::Event(event) => {
                // The driver's own thread must not call the driver, which `done` or its destructor may.
                let notifier = event.context.notifier()?;
                event.context.driver.event_notify(&event.raw, Box::new(move || drop(notifier.send(Box::new(done)))))
            }
            _ => self.wait().map(|()| done()),
        }
    }

    /// Makes `stream` wait, or the host where the stream cannot.
    pub(crate) fn hold_back(&self, context: &Context, stream: &RawStream) -> Result<()> {
        match self.mark()? {
            mark if mark.is_known_complete() => Ok(()),
            Mark::Event(event) if event.context.driver.family() == context.driver.family() => {
                match context.unless_capturing(stream, "waiting", || context.driver.stream_wait(stream, &event.raw)) {
                    Err(DriverError::Capturing(_)) => self.wait(),
                    queued => queued,
                }
            }
            _ => self.wait(),
        }
    }
}

/// Equal for clones.
impl PartialEq for Fence {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Fence {}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence").field("on", self.timeline()).field("complete", &self.is_known_complete()).finish()
    }
}
