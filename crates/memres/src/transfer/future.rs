//! Copies that stay in flight, and own their host memory meanwhile.

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use aliasable::boxed::AliasableBox;
use bytemuck::Pod;
use memres_driver::Uncaptured;
use parking_lot::Mutex;

use super::ends::Ends;
use super::plan::Plan;
use super::{CopyOptions, Line, Path};
use crate::buffer::{Conflicts, Job, Mode, Uses};
use crate::device_state::DeviceState;
use crate::late_frees::{DROPPED_TRANSFER, Promise};
use crate::view::{Owner, RawView, dense_like};
use crate::{AsView, AsViewMut, Error, Fence, MemoryKind, Rejected, Result, Stream, View, ViewMut};

/// Below this, a pageable copy that need not wait takes about as long as handing it to a thread.
const THREAD_FROM: usize = 4 << 20;

/// An upload or download in flight. It gives its host memory back on [`wait`](Self::wait), on `.await` with any
/// executor, and in an error.
///
/// It does not borrow the device's buffer, whose later uses come after it. If it is dropped, the copy goes on and the
/// host memory is dropped afterwards.
///
/// Pinned memory is copied in stream order. Pageable memory is copied by a thread, after the work and the transfers that
/// the stream had been given; the stream does not wait for that thread, but a conflicting use of the buffer blocks until it is done.
#[must_use = "it has the host memory, and tells whether the copy succeeded"]
pub struct Transfer<H: Send + 'static> {
    /// The elements may be inside it, so it must not move, and moving a `Box` would claim that nothing else uses them.
    host: Option<AliasableBox<H>>,
    progress: Progress,
    wakeup: Option<Arc<Mutex<Wakeup>>>,
}

enum Progress {
    Done,
    Queued(Fence),
    Job(Job),
}

enum Wakeup {
    Awaited(Waker),
    Sent,
}

fn outside(bounds: (Bound<usize>, Bound<usize>), len: usize) -> Error {
    Error::OutOfBounds(format!("the range {bounds:?} is outside {len} elements of host memory"))
}

impl<H: Send + 'static> Transfer<H> {
    pub(crate) fn upload<T: Pod>(
        to: ViewMut<'_, T>,
        host: H,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<Self, Rejected<H>>
    where
        H: Deref<Target: AsRef<[T]>>,
    {
        Self::holding(host, |host| {
            let (all, bounds): (&[T], _) =
                ((**host).as_ref(), (range.start_bound().cloned(), range.end_bound().cloned()));
            let from = all.get(bounds).ok_or_else(|| outside(bounds, all.len()))?.as_view().raw;
            // SAFETY: the transfer keeps `host` where it is, and does not touch it, until the copy is done.
            unsafe { start(&dense_like(&to.raw, from, Mode::Read)?, &to.raw, Mode::Write, stream) }
        })
    }

    pub(crate) fn download<T: Pod>(
        from: View<'_, T>,
        host: H,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<Self, Rejected<H>>
    where
        H: DerefMut<Target: AsMut<[T]>>,
    {
        Self::holding(host, |host| {
            let (all, bounds): (&mut [T], _) =
                ((**host).as_mut(), (range.start_bound().cloned(), range.end_bound().cloned()));
            let len = all.len();
            let to = all.get_mut(bounds).ok_or_else(|| outside(bounds, len))?.as_view_mut().raw;
            // SAFETY: as in `upload`.
            unsafe { start(&from.raw, &dense_like(&from.raw, to, Mode::Write)?, Mode::Read, stream) }
        })
    }

    fn holding(host: H, start: impl FnOnce(&mut H) -> Result<Progress>) -> Result<Self, Rejected<H>> {
        let mut host = AliasableBox::from_unique(Box::new(host));
        match start(&mut host) {
            Ok(progress) => Ok(Self { host: Some(host), progress, wakeup: None }),
            Err(error) => Err(Rejected { error, value: *AliasableBox::into_unique(host) }),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        match &self.progress {
            Progress::Done => true,
            Progress::Queued(fence) => fence.query().unwrap_or_else(|error| error.is_fatal()),
            Progress::Job(job) => job.is_done(),
        }
    }

    /// Blocks until the copy is done, and gives the host memory back.
    ///
    /// # Panics
    /// If it has been polled to completion, which gave the host memory back.
    pub fn wait(mut self) -> Result<H, Rejected<H>> {
        self.finish().expect("a transfer was waited for after it had been awaited")
    }

    fn finish(&mut self) -> Option<Result<H, Rejected<H>>> {
        let outcome = match std::mem::replace(&mut self.progress, Progress::Done) {
            Progress::Done => Ok(()),
            // The fence is recorded, so even after a failure the work is over.
            Progress::Queued(fence) => fence.wait().map_err(Error::from),
            Progress::Job(job) => job.outcome(),
        };
        let value = *AliasableBox::into_unique(self.host.take()?);
        Some(match outcome {
            Ok(()) => Ok(value),
            Err(error) => Err(Rejected { error, value }),
        })
    }

    /// Sees to it that `waker` is woken when the copy is done. Returns false if there will be no further wake-up.
    fn will_wake(&mut self, waker: &Waker) -> bool {
        if let Some(wakeup) = &self.wakeup {
            let Wakeup::Awaited(known) = &mut *wakeup.lock() else { return false };
            known.clone_from(waker);
            return true;
        }
        let wakeup = self.wakeup.insert(Arc::new(Mutex::new(Wakeup::Awaited(waker.clone())))).clone();
        let wake = move || {
            let before = std::mem::replace(&mut *wakeup.lock(), Wakeup::Sent);
            if let Wakeup::Awaited(waker) = before {
                waker.wake();
            }
        };
        match &self.progress {
            Progress::Done => return false,
            Progress::Queued(fence) => return fence.notify(wake).is_ok(),
            Progress::Job(job) => job.then(wake),
        }
        true
    }
}

impl<H: Send + 'static> Future for Transfer<H> {
    type Output = Result<H, Rejected<H>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() && self.will_wake(context.waker()) {
            return Poll::Pending;
        }
        self.finish().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<H: Send + 'static> Drop for Transfer<H> {
    fn drop(&mut self) {
        let host = self.host.take();
        match &self.progress {
            Progress::Done => {}
            Progress::Queued(fence) => memres_driver::defer(DROPPED_TRANSFER, vec![fence.clone()], move || drop(host)),
            Progress::Job(job) => {
                let promise = (!job.is_done()).then(Promise::of_pageable_memory);
                job.then(move || drop((host, promise)));
            }
        }
    }
}

impl<H: Send + 'static> fmt::Debug for Transfer<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}

/// Starts a copy between the transfer's host memory and a view that it uses in `mode`. After an error, none is pending.
///
/// # Safety
/// The host memory stays valid, and free of conflicting access, until the result says that the copy is done.
unsafe fn start(from: &RawView<'_>, to: &RawView<'_>, mode: Mode, stream: &Stream) -> Result<Progress> {
    let uncaptured = Uncaptured::new(stream, "an upload or download")?;
    let view = if mode == Mode::Write { to } else { from };
    // Taking pinned memory can wait for the frees of pinned buffers, which wait for their transfers.
    let is_pinned = view.memory.kind == MemoryKind::Pinned;
    let options = &if is_pinned { CopyOptions::DEFAULT.no_scratch() } else { CopyOptions::DEFAULT };
    let (plan, ends) = options.plan_raw(from, to)?;
    if plan.path != Path::Nothing && !plan.needs_host(&ends) {
        let in_use = view.begin(mode, stream)?;
        // SAFETY: the caller's promise for one side, and the other's uses are ordered with the stream.
        let queued = unsafe { plan.run(&ends, true, options, stream) };
        drop(in_use);
        return match uncaptured.fence().filter(|_| queued.is_ok()) {
            Some(fence) => Ok(Progress::Queued(fence)),
            None => queued.and(uncaptured.finish().map_err(Into::into)).map(|()| Progress::Done),
        };
    }
    match (view.memory.owner, view.memory.device) {
        // A thread is worth its cost only if the caller would otherwise wait for long.
        (Owner::Buffer(uses), Some(device))
            if plan.bytes() >= THREAD_FROM || (plan.bytes() > 0 && !is_ready(uses, stream)) =>
        {
            // SAFETY: the caller's promise for one side. The buffer keeps the other, and holds its conflicting uses
            // back, until the job is done; and the job first waits for the earlier ones.
            let copy = unsafe { for_another_thread(plan, &ends, stream) }?;
            let (state, line) = (DeviceState::of(device), Line::new(stream, view.memory.kind));
            let submit = |earlier: Conflicts| state.workers.submit(line, move || earlier.wait().and_then(|()| copy()));
            uses.begin_job(view.span(), mode, line, submit).map(Progress::Job)
        }
        _ => options.run_planned(&plan, &ends, from, to, stream).map(|()| Progress::Done),
    }
}

fn is_ready(uses: &Uses, stream: &Stream) -> bool {
    uses.is_only_on(stream) && stream.is_idle() == Ok(true)
}

/// A function that waits for the work now queued on `stream`, and makes the copy.
///
/// # Safety
/// While that function runs, the memory that was planned for is valid and free of conflicting access.
unsafe fn for_another_thread(
    plan: Plan,
    ends: &Ends<'_>,
    stream: &Stream,
) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
    let (reach, devices) = ((ends.from, ends.to), ends.devices.map(|(from, to)| (from.clone(), to.clone())));
    // Looked up here, where the caller's scopes hold.
    let scratch = devices.as_ref().map(|(_, device)| CopyOptions::DEFAULT.scratch_on(device)).transpose()?;
    let options = scratch.into_iter().fold(CopyOptions::DEFAULT, CopyOptions::scratch);
    let queued_before = stream.fence();
    Ok(move || {
        queued_before.wait()?;
        let ends = Ends { from: reach.0, to: reach.1, devices: devices.as_ref().map(|(from, to)| (from, to)) };
        // SAFETY: the caller's promise.
        unsafe { plan.run(&ends, false, &options, &Stream::NONE) }
    })
}
