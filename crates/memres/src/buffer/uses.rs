//! A buffer's record of the work that reads and writes it.
//!
//! The record lives in the buffer and is made before the work is queued. So a guard that is forgotten only leaves its
//! entry open, which makes later uses wait for everything on that stream.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use memres_driver::{CaptureMark, Timeline};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::entry::{Entry, Work};
use super::{Job, Mode};
use crate::transfer::Line;
use crate::{Device, Fence, Result, Stream};

/// Above so many entries, each timeline's are merged into one for reads and one for writes.
const MAX_ENTRIES: usize = 32;

pub(crate) struct Uses {
    /// The stream that the memory was allocated on.
    pub(super) home: Stream,
    /// Whether `state` is in use. Until then the allocation on `home` is the only work, which keeps new buffers cheap.
    is_active: AtomicBool,
    state: OnceLock<Box<Mutex<State>>>,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    last_serial: u64,
    /// Whether a second timeline, or host code, has had the buffer. Each use then records its fence when it ends, because
    /// a late one would also cover the stream's later work, and so serialise a pipeline.
    is_shared: bool,
    first_timeline: Option<u64>,
    first_capture: Option<u64>,
}

impl State {
    fn push(&mut self, range: Range<usize>, mode: Mode, work: Work) -> u64 {
        if let Work::Queued { timeline, .. } = &work {
            self.is_shared |= *self.first_timeline.get_or_insert(timeline.key().id) != timeline.key().id;
        }
        self.last_serial += 1;
        self.entries.push(Entry { serial: self.last_serial, range, mode, work, is_followed: false });
        self.last_serial
    }

    fn push_closed(&mut self, range: Range<usize>, mode: Mode, stream: &Stream, timeline: Timeline) {
        let fence = Some(timeline.late_fence());
        self.push(range, mode, Work::queued(stream, timeline, fence));
    }

    /// Keeps the entries few, at the price of some needless waits.
    fn merge(&mut self) {
        let mut merged: Vec<Entry> = Vec::new();
        self.entries.sort_by_key(|entry| entry.serial);
        for entry in self.entries.drain(..).rev() {
            let is_alike = |later: &&mut Entry| later.mode == entry.mode && later.is_in_sequence_with(&entry);
            match merged.iter_mut().find(is_alike) {
                Some(later) => {
                    later.range = later.range.start.min(entry.range.start)..later.range.end.max(entry.range.end)
                }
                None => merged.push(entry),
            }
        }
        self.entries = merged;
    }
}

impl Uses {
    /// The record of memory that has just been allocated on `home`.
    #[inline]
    pub(super) fn new(home: &Stream) -> Self {
        let uses = || Self { home: home.clone(), is_active: AtomicBool::new(false), state: OnceLock::new() };
        if home.is_same_on_all_threads() && !home.is_capturing() { uses() } else { uses().with_allocation_entered() }
    }

    /// For when it could not be found out later which timeline `home` stands for.
    #[cold]
    fn with_allocation_entered(self) -> Self {
        let mut state = self.state().lock();
        state.first_capture = self.home.capture_id();
        state.push_closed(0..usize::MAX, Mode::Write, &self.home, self.home.timeline());
        drop(state);
        Self { is_active: AtomicBool::new(true), ..self }
    }

    fn state(&self) -> &Mutex<State> {
        self.state.get_or_init(Box::default)
    }

    fn lock(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state().lock();
        if !self.is_active.load(Ordering::Acquire) {
            if self.home.is_none() {
                // Host code will have to wait for the first stream, which a capture could keep it from fencing by then.
                state.is_shared = true;
            } else {
                state.push_closed(0..usize::MAX, Mode::Write, &self.home, self.home.uncaptured_timeline());
            }
            self.is_active.store(true, Ordering::Release);
        }
        state.entries.retain(|entry| !entry.is_known_complete());
        state
    }

    /// Notes that the work now on `stream` writes `range`, without ordering it after any other.
    pub(super) fn note_use(&self, range: Range<usize>, stream: &Stream) {
        self.lock().push_closed(range, Mode::Write, stream, stream.timeline());
    }

    /// Records the outstanding fences now, because other streams are about to share the buffer.
    pub(crate) fn expect_sharing(&self) {
        let mut state = self.lock();
        state.is_shared = true;
        let fences: SmallVec<Fence, 2> = state.entries.iter().filter_map(Entry::fence).collect();
        drop(state);
        fences.iter().for_each(Fence::record);
    }

    /// The entries that a use has to wait for, except those of timeline `own`.
    fn conflicts(state: &State, range: &Range<usize>, mode: Mode, own: Option<&Timeline>) -> SmallVec<Entry, 2> {
        let others = state.entries.iter().filter(|entry| own.is_none() || entry.timeline() != own);
        others.filter(|entry| entry.conflicts(range, mode)).cloned().collect()
    }

    /// Whether all its outstanding work is on `stream`.
    pub(crate) fn is_only_on(&self, stream: &Stream) -> bool {
        let key = stream.uncaptured_key();
        self.lock().entries.iter().all(|entry| entry.timeline().is_some_and(|timeline| timeline.key() == key))
    }

    /// Makes `stream` wait for the work that conflicts with a use, and opens an entry for it.
    pub(crate) fn begin(&self, range: Range<usize>, mode: Mode, stream: &Stream) -> Result<OpenUse<'_>> {
        let (opened, timeline) = (CaptureMark::now(stream), stream.timeline());
        let mut state = self.lock();
        let conflicts = Self::conflicts(&state, &range, mode, Some(&timeline));
        let mut awaited = SmallVec::<u64, 4>::new();
        if !conflicts.is_empty() {
            drop(state);
            for entry in conflicts {
                // An open use may yet queue more work.
                if entry.hold_back(stream, &timeline)? && entry.closed_on().is_some() {
                    awaited.push(entry.serial);
                }
            }
            state = self.lock();
        }
        state.entries.retain_mut(|entry| {
            let is_before = entry.closed_on() == Some(&timeline) || awaited.contains(&entry.serial);
            entry.is_followed |= is_before;
            // Whatever conflicts with such an entry also conflicts with the new one.
            !(is_before && entry.is_within(&range) && (mode == Mode::Write || entry.mode == Mode::Read))
        });
        let serial = state.push(range, mode, Work::queued(stream, timeline, None));
        Ok(OpenUse { uses: self, serial, opened })
    }

    /// Enters the job that `submit` puts in `line`, which must first wait for the conflicts that it is given.
    ///
    /// Both happen under one lock, so a job waits only for jobs that were submitted before it.
    pub(crate) fn begin_job(
        &self,
        range: Range<usize>,
        mode: Mode,
        line: Line,
        submit: impl FnOnce(Conflicts) -> Result<Job>,
    ) -> Result<Job> {
        let conflicts = Self::conflicts(&self.lock(), &range, mode, None);
        conflicts.iter().filter_map(Entry::fence).for_each(|fence| fence.record());
        let mut state = self.lock();
        let job = submit(Conflicts(Self::conflicts(&state, &range, mode, None)))?;
        state.push(range, mode, Work::Job(job.clone(), line));
        if state.entries.len() > MAX_ENTRIES {
            state.merge();
        }
        Ok(job)
    }

    /// Blocks until the CPU may use all of the memory in this way.
    #[inline]
    pub(super) fn wait_for_host(&self, mode: Mode) {
        if self.is_active.load(Ordering::Acquire) {
            self.wait_for_host_slowly(mode);
        }
    }

    #[cold]
    fn wait_for_host_slowly(&self, mode: Mode) {
        let conflicts = Self::conflicts(&self.lock(), &(0..usize::MAX), mode, None);
        for entry in conflicts {
            let outcome = entry.wait_on_host().or_else(|error| match &entry.work {
                // This needs no event. Unless a capture is in the way, the work is over even if it fails.
                Work::Queued { stream, .. } if !error.is_about_capture() => {
                    stream.device().map_or(Ok(()), Device::synchronize)
                }
                _ => Err(error),
            });
            assert!(
                !outcome.is_err_and(|error| error.is_about_capture()),
                "the CPU cannot wait for a HostBuffer's kernels: their stream entered a capture before the guard was dropped"
            );
        }
        let state = self.lock();
        if state.entries.is_empty() && self.home.is_none() {
            self.is_active.store(false, Ordering::Release);
        }
    }

    /// The entries that a free has to come after; none at all if only the allocation does.
    #[inline]
    pub(super) fn take_outstanding(&mut self) -> Option<Vec<Entry>> {
        let mut entries = std::mem::take(&mut self.state.get_mut()?.get_mut().entries);
        entries.retain(|entry| !entry.is_followed && !entry.is_known_complete());
        Some(entries)
    }

    /// Whether the memory was allocated during the capture that `stream` is in.
    pub(super) fn began_in_capture_of(&self, stream: &Stream) -> bool {
        stream.capture_id().is_some_and(|id| self.lock().first_capture == Some(id))
    }

    pub(super) fn is_held_by_graph(&self) -> bool {
        let is_graph = |timeline: &&Timeline| timeline.is_graph();
        let graphs: Vec<_> = self.lock().entries.iter().filter_map(Entry::timeline).filter(is_graph).cloned().collect();
        graphs.iter().for_each(Timeline::end_if_dropped);
        graphs.iter().any(Timeline::is_live_graph)
    }
}

/// The work that a job has to come after.
pub(crate) struct Conflicts(SmallVec<Entry, 2>);

impl Conflicts {
    pub(crate) fn wait(self) -> Result<()> {
        Ok(self.0.iter().try_for_each(Entry::wait_on_host)?)
    }
}

/// A use whose work is being queued. Dropping it closes the entry.
pub(crate) struct OpenUse<'a> {
    uses: &'a Uses,
    serial: u64,
    opened: CaptureMark,
}

impl OpenUse<'_> {
    /// Enters the other timelines that its work may have gone to, since captures began or ended while it was open.
    #[cold]
    fn follow_captures(&self, Entry { range, mode, work, .. }: Entry) {
        let Work::Queued { stream, capture: own, .. } = work else { return };
        let others = self.opened.captures_since(&stream).into_iter().filter(|other| Some(other) != own.as_deref());
        let mut followed: Vec<_> = others.map(|other| (other.graph.clone(), Some(Box::new(other)))).collect();
        followed.extend(own.filter(|own| !own.includes(&stream)).map(|own| (own.base, None)));
        if followed.is_empty() {
            return;
        }
        for (timeline, capture) in followed {
            let (stream, fence) = (stream.clone(), Some(timeline.late_fence()));
            self.uses.lock().push(range.clone(), mode, Work::Queued { stream, timeline, capture, fence });
        }
        self.uses.expect_sharing();
    }
}

impl Drop for OpenUse<'_> {
    fn drop(&mut self) {
        let mut state = self.uses.state().lock();
        // A new serial, since whoever has waited for the open entry has not waited for all of its work.
        state.last_serial += 1;
        let (serial, is_shared) = (state.last_serial, state.is_shared);
        let Some(entry) = state.entries.iter_mut().rfind(|entry| entry.serial == self.serial) else { return };
        let Work::Queued { timeline, fence, .. } = &mut entry.work else { return };
        entry.serial = serial;
        let fence = fence.insert(timeline.late_fence());
        let to_record = (is_shared || timeline.is_host()).then(|| fence.clone());
        let unsteady = (timeline.is_graph() || !self.opened.is_current()).then(|| entry.clone());
        let is_crowded = state.entries.len() > MAX_ENTRIES;
        let closed = state.entries.iter().take_while(|_| is_crowded).filter(|entry| entry.closed_on().is_some());
        let to_query: Vec<Fence> = closed.filter_map(Entry::fence).collect();
        if is_crowded {
            state.merge();
        }
        let is_still_crowded = state.entries.len() > MAX_ENTRIES / 2;
        drop(state);
        to_record.inspect(Fence::record);
        unsteady.into_iter().for_each(|entry| self.follow_captures(entry));
        // Streams that come and go are forgotten once their work is seen to be done.
        to_query.iter().take_while(|_| is_still_crowded).for_each(|fence| drop(fence.query()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryKind;

    #[test]
    fn pending_jobs_keep_the_entries_few_and_are_all_still_waited_for() {
        let (uses, line) = (Uses::new(&Stream::NONE), Line::new(&Stream::NONE, MemoryKind::Managed));
        let begin = |index| uses.begin_job(index..index + 1, Mode::Write, line, |_| Ok(Job::new())).unwrap();
        let jobs: Vec<_> = (0..1000).map(begin).collect();
        assert!(uses.lock().entries.len() <= MAX_ENTRIES);
        for (index, job) in jobs.iter().enumerate() {
            assert!(!Uses::conflicts(&uses.lock(), &(index..index + 1), Mode::Read, None).is_empty());
            job.finish(Ok(()));
        }
        assert!(uses.lock().entries.is_empty());
    }
}
