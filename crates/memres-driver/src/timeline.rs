use std::fmt;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::{RwLock, RwLockWriteGuard};

use crate::context::Context;
use crate::defer::DROPPED_GRAPH;
use crate::fence::{Event, Mark};
use crate::synchronizations::Synchronizations;
use crate::{DriverError, Fence, RawGraph, RawStream, Result, Stream};

/// Tells timelines apart without touching them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimelineKey {
    /// A small index for tables. Another timeline gets it once this one has ended.
    pub slot: usize,
    /// A number that is never zero and never used again.
    pub id: u64,
}

/// A sequence of work that runs in order.
///
/// It does not keep its stream alive, yet can be fenced from any thread at any time, also after the stream is gone.
#[derive(Clone)]
pub struct Timeline(Arc<Shared>);

struct Shared {
    key: TimelineKey,
    context: Option<Arc<Context>>,
    state: RwLock<State>,
    is_graph: bool,
    synchronizations: Synchronizations,
}

pub(crate) enum State {
    /// Host code, which leaves nothing pending.
    Host,
    /// A stream, and while we capture on it, the mark of the work before that.
    Stream { raw: RawStream, before_capture: Option<Mark> },
    /// One thread's default stream.
    PerThread(ThreadId),
    /// What was captured on `base`. It may run for as long as `graph` lives.
    Graph { graph: Weak<()>, base: Timeline },
    /// It has ended, at this mark.
    Ended(Mark),
}

impl Timeline {
    pub(crate) fn new(key: TimelineKey, context: Option<Arc<Context>>, state: State) -> Self {
        let is_graph = matches!(state, State::Graph { .. });
        Self(Arc::new(Shared {
            key,
            context,
            state: RwLock::new(state),
            is_graph,
            synchronizations: Default::default(),
        }))
    }

    /// The timeline's identity.
    #[inline]
    pub fn key(&self) -> TimelineKey {
        self.0.key
    }

    /// A fence after all the work given so far.
    pub fn fence(&self) -> Fence {
        let fence = self.late_fence();
        fence.record();
        fence
    }

    /// The same without a driver call: it is recorded when first looked at, and covers the work up to then.
    pub fn late_fence(&self) -> Fence {
        Fence::on(self.clone())
    }

    /// Waits for all the work given so far, in the way that a driver pool takes note of: a query is not enough for it.
    pub fn synchronize(&self) -> Result<()> {
        self.late_fence().wait()?;
        match (&*self.0.state.read(), self.context()) {
            (State::Stream { raw, .. }, Some(context)) => Event::synchronize_after(context, raw),
            (State::PerThread(_), Some(context)) => Event::synchronize_after(context, &RawStream::LEGACY),
            _ => Ok(()),
        }
    }

    /// Whether it can be given no more work.
    pub fn has_ended(&self) -> bool {
        match &*self.0.state.read() {
            State::Ended(_) => true,
            State::Graph { graph, .. } => graph.strong_count() == 0,
            _ => false,
        }
    }

    /// Whether it is a capture, whose work runs later and any number of times.
    pub fn is_graph(&self) -> bool {
        self.0.is_graph
    }

    /// Whether it is a capture whose work may yet run. This does not block.
    pub fn is_live_graph(&self) -> bool {
        self.is_graph() && !self.has_ended()
    }

    /// If it is a live graph, waits for the runs of its device's dropped graphs, so that it ends if it is one of those.
    pub fn end_if_dropped(&self) {
        if let Some(context) = self.context().filter(|_| !self.is_inherited() && self.is_live_graph()) {
            context.backlog.finish(Some(DROPPED_GRAPH));
        }
    }

    /// Whether it is host code, which leaves nothing pending.
    pub fn is_host(&self) -> bool {
        self.0.context.is_none()
    }

    /// Whether it can wait for a fence without blocking the host.
    pub fn is_stream(&self) -> bool {
        matches!(*self.0.state.read(), State::Stream { .. } | State::PerThread(_))
    }

    /// Whether its device was made before a fork, and this is the child.
    pub(crate) fn is_inherited(&self) -> bool {
        self.context().is_some_and(|context| context.origin.is_inherited())
    }

    pub(crate) fn context(&self) -> Option<&Arc<Context>> {
        self.0.context.as_ref()
    }

    pub(crate) fn synchronizations(&self) -> &Synchronizations {
        &self.0.synchronizations
    }

    /// The numbers of the next wait for it and for its device. Either will cover its work so far, unless it is a graph.
    pub(crate) fn next_synchronizations(&self) -> [u64; 2] {
        let of_device = self.context().filter(|_| !self.is_graph()).map(|context| context.synchronizations.next());
        [self.0.synchronizations.next(), of_device.unwrap_or(u64::MAX)]
    }

    pub(crate) fn has_synchronized(&self, [own, of_device]: [u64; 2]) -> bool {
        self.0.synchronizations.has_done(own)
            || self.context().is_some_and(|context| context.synchronizations.has_done(of_device))
    }

    pub(crate) fn mark(&self) -> Result<Mark> {
        // Held throughout, so that a borrowed stream cannot be released under us.
        self.mark_in(&self.0.state.read())
    }

    fn mark_in(&self, state: &State) -> Result<Mark> {
        let Some(context) = self.context() else { return Ok(Mark::Done) };
        match state {
            State::Host => Ok(Mark::Done),
            State::Ended(mark) | State::Stream { before_capture: Some(mark), .. } => Ok(mark.clone()),
            State::Stream { raw, .. } => Event::record(context, raw),
            State::PerThread(owner) if *owner == thread::current().id() => {
                Event::record(context, &RawStream::PER_THREAD)
            }
            // The legacy stream waits for every thread's default stream.
            State::PerThread(_) => Event::record(context, &RawStream::LEGACY),
            State::Graph { graph, base } if graph.strong_count() == 0 => base.mark(),
            State::Graph { .. } => Err(DriverError::Capturing("waiting")),
        }
    }

    /// Takes the last mark, after which the stream's handle is not used again.
    pub(crate) fn end(&self) {
        let mut state = self.0.state.write();
        let mark = match (&*state, self.context()) {
            (State::Graph { .. } | State::Ended(_), _) => return,
            // This runs on the owning thread as it exits, when it can no longer be asked for its id.
            (State::PerThread(_), Some(context)) => Event::record(context, &RawStream::PER_THREAD),
            (state, _) => self.mark_in(state),
        };
        *state = State::Ended(mark.unwrap_or_else(|_| self.context().map_or(Mark::Done, Mark::whole_device)));
    }

    /// Begins a capture. The earlier work is marked first, because nothing can mark it during the capture.
    pub(crate) fn begin_capture(&self, stream: &Stream) -> Result<()> {
        let (device, raw) = stream.parts("capturing")?;
        // In one step, or another thread's work could come after the mark and yet not be captured.
        let mark_and_begin = || {
            let mark = Event::record(device.context(), raw)?;
            device.driver().capture_begin(raw).map(|()| mark)
        };
        loop {
            let mut state = self.0.state.write();
            if let Some(mark) = stream.try_enter_capture(mark_and_begin)? {
                if let State::Stream { before_capture, .. } = &mut *state {
                    *before_capture = Some(mark);
                }
                return Ok(());
            }
            // Fences must get their turn while another thread waits for the stream.
            RwLockWriteGuard::unlock_fair(state);
        }
    }

    pub(crate) fn end_capture(&self, context: &Context, stream: &RawStream) -> Result<RawGraph> {
        let mut state = self.0.state.write();
        if let State::Stream { before_capture, .. } = &mut *state {
            *before_capture = None;
        }
        context.driver.capture_end(stream)
    }

    /// Whether anything but its queue refers to it.
    pub(crate) fn is_watched(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl PartialEq for Timeline {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Timeline {}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timeline({})", self.0.key.id)
    }
}
