//! One use of a buffer, and how to wait for it.

use std::ops::Range;

use memres_driver::{Capture, Timeline};

use super::Job;
use crate::transfer::Line;
use crate::{DriverError, Fence, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
}

#[derive(Clone)]
pub(super) struct Entry {
    /// Later entries have higher ones.
    pub(super) serial: u64,
    pub(super) range: Range<usize>,
    pub(super) mode: Mode,
    pub(super) work: Work,
    /// Whether another entry's work is known to come after this one's.
    pub(super) is_followed: bool,
}

#[derive(Clone)]
pub(super) enum Work {
    /// It has no fence while the use is open.
    Queued {
        stream: Stream,
        timeline: Timeline,
        /// If that is a graph.
        capture: Option<Box<Capture>>,
        fence: Option<Fence>,
    },
    Job(Job, Line),
}

impl Work {
    /// What this thread gives `stream`, whose timeline is `timeline`.
    pub(super) fn queued(stream: &Stream, timeline: Timeline, fence: Option<Fence>) -> Self {
        Self::Queued { stream: stream.clone(), capture: Capture::of(stream, &timeline).map(Box::new), timeline, fence }
    }
}

impl Entry {
    pub(super) fn conflicts(&self, range: &Range<usize>, mode: Mode) -> bool {
        (mode == Mode::Write || self.mode == Mode::Write)
            && self.range.start < range.end
            && range.start < self.range.end
    }

    pub(super) fn is_within(&self, range: &Range<usize>) -> bool {
        range.start <= self.range.start && self.range.end <= range.end
    }

    pub(super) fn timeline(&self) -> Option<&Timeline> {
        if let Work::Queued { timeline, .. } = &self.work { Some(timeline) } else { None }
    }

    /// The timeline, unless the use is still open.
    pub(super) fn closed_on(&self) -> Option<&Timeline> {
        if let Work::Queued { timeline, fence: Some(_), .. } = &self.work { Some(timeline) } else { None }
    }

    /// Whether the work of the later of the two entries comes after all of the other's.
    pub(super) fn is_in_sequence_with(&self, other: &Self) -> bool {
        match (&self.work, &other.work) {
            (Work::Job(_, own), Work::Job(_, theirs)) => own == theirs,
            _ => self.closed_on().is_some_and(|timeline| other.closed_on() == Some(timeline)),
        }
    }

    pub(super) fn fence(&self) -> Option<Fence> {
        let Work::Queued { timeline, fence, .. } = &self.work else { return None };
        Some(fence.clone().unwrap_or_else(|| timeline.late_fence()))
    }

    pub(super) fn is_known_complete(&self) -> bool {
        match &self.work {
            Work::Queued { fence, .. } => fence.as_ref().is_some_and(Fence::is_known_complete),
            Work::Job(job, _) => job.is_done(),
        }
    }

    /// Holds `stream`, whose timeline is `own`, back until this work is done. Returns whether it could.
    pub(super) fn hold_back(&self, stream: &Stream, own: &Timeline) -> Result<bool, DriverError> {
        match &self.work {
            Work::Job(job, _) => job.wait(),
            Work::Queued { timeline, .. } if timeline == own => {}
            Work::Queued { stream: theirs, capture: Some(capture), fence, .. } => {
                // Whoever launches a graph orders it with other work. Only within one capture is that our task.
                if capture.includes(stream) {
                    if theirs.uncaptured_timeline() != capture.base {
                        return Err(DriverError::Capturing("waiting for another thread's default stream"));
                    }
                    stream.wait_for(theirs)?;
                } else if fence.is_none() && !capture.includes(theirs) {
                    // The use is still open, and its work since the capture really runs.
                    hold_back_until(&capture.base.late_fence(), stream, own)?;
                }
                return Ok(false);
            }
            Work::Queued { .. } => return self.fence().map_or(Ok(true), |fence| hold_back_until(&fence, stream, own)),
        }
        Ok(true)
    }

    pub(super) fn wait_on_host(&self) -> Result<(), DriverError> {
        self.hold_back(&Stream::NONE, &Stream::NONE.timeline()).map(drop)
    }
}

/// [`Entry::hold_back`] for work that is not captured. What a capture cannot wait for is left to whoever launches it.
fn hold_back_until(fence: &Fence, stream: &Stream, own: &Timeline) -> Result<bool, DriverError> {
    if *fence.timeline() == stream.uncaptured_timeline() {
        return Ok(!own.is_graph());
    }
    match stream.wait(fence) {
        Err(DriverError::Capturing(_)) if own.is_graph() => Ok(false),
        waited => waited.map(|()| true),
    }
}
