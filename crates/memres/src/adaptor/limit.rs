use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Adaptor, Event, Hook};
use crate::late_frees::LateFrees;
use crate::{AnyResource, MemoryResource, OutOfMemory, Result, Usage};

/// Refuses an allocation that would take the bytes allocated through it, as they were asked for, above a limit.
///
/// It first waits for its buffers that were dropped with a transfer pending, and for the runs of the device's dropped graphs.
pub type Limit<R = AnyResource> = Adaptor<Budget, R>;

impl<R: MemoryResource> Limit<R> {
    /// Lets at most `max` bytes of `upstream` be allocated at a time.
    pub fn new(upstream: R, max: usize) -> Self {
        Self::with_hook(upstream, Budget { max, used: AtomicUsize::new(0), late_frees: LateFrees::default() })
    }
}

/// The state of a [`Limit`].
#[derive(Debug)]
pub struct Budget {
    max: usize,
    used: AtomicUsize,
    pub(crate) late_frees: LateFrees,
}

impl Budget {
    /// The limit, in bytes.
    pub fn max_bytes(&self) -> usize {
        self.max
    }

    /// The bytes that are allocated now.
    pub fn used_bytes(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Gives the bytes in use, also if there is no room.
    #[inline]
    fn take(&self, size: usize) -> Result<usize, usize> {
        let within = |used: usize| used.checked_add(size).filter(|&sum| sum <= self.max);
        self.used.try_update(Ordering::Acquire, Ordering::Relaxed, within)
    }

    #[cold]
    fn take_after_drops(&self, requested: usize, upstream: &dyn MemoryResource) -> Result<()> {
        let take = || self.take(requested);
        let taken = if requested <= self.max { self.late_frees.recount(upstream, take) } else { take() };
        let Err(live) = taken else { return Ok(()) };
        let (usage, limit) = (Usage { live, ..upstream.usage() }, Some(self.max));
        Err(OutOfMemory { requested, refused_by: Self::NAME.into(), usage, limit, upstream: None }.into())
    }
}

impl Hook for Budget {
    const NAME: &'static str = "limit";

    #[inline]
    fn admit(&self, size: usize, upstream: &dyn MemoryResource) -> Result<()> {
        self.take(size).map(drop).or_else(|_| self.take_after_drops(size, upstream))
    }

    #[inline]
    fn failed(&self, event: Event<'_>) {
        self.withdrawn(event.size);
    }

    #[inline]
    fn returned(&self, size: usize) {
        self.withdrawn(size);
    }

    fn grown(&self, _: Event<'_>, _: usize) {}

    fn withdrawn(&self, size: usize) {
        self.used.fetch_sub(size, Ordering::Release);
    }

    fn headroom(&self) -> Option<usize> {
        Some(self.max.saturating_sub(self.used_bytes()))
    }
}
