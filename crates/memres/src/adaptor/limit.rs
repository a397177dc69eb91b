use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Adaptor, Event, Hook};
use crate::{AnyResource, MemoryResource, OutOfMemory, Result, Usage};

/// Refuses an allocation that would take the bytes allocated through it, as they were asked for, above a limit.
pub type Limit<R = AnyResource> = Adaptor<Budget, R>;

impl<R: MemoryResource> Limit<R> {
    /// Lets at most `max` bytes of `upstream` be allocated at a time.
    pub fn new(upstream: R, max: usize) -> Self {
        Self::with_hook(upstream, Budget { max, used: AtomicUsize::new(0) })
    }
}

/// The state of a [`Limit`].
#[derive(Debug)]
pub struct Budget {
    max: usize,
    used: AtomicUsize,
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

    #[cold]
    fn refusal(&self, requested: usize, live: usize, upstream: &dyn MemoryResource) -> OutOfMemory {
        let usage = Usage { live, ..upstream.usage() };
        OutOfMemory { requested, refused_by: Self::NAME.into(), usage, limit: Some(self.max), upstream: None }
    }
}

impl Hook for Budget {
    const NAME: &'static str = "limit";

    #[inline]
    fn admit(&self, size: usize, upstream: &dyn MemoryResource) -> Result<()> {
        let within = |used: usize| used.checked_add(size).filter(|&sum| sum <= self.max);
        let admitted = self.used.try_update(Ordering::Relaxed, Ordering::Relaxed, within);
        admitted.map(drop).map_err(|used| self.refusal(size, used, upstream).into())
    }

    #[inline]
    fn failed(&self, event: Event<'_>) {
        self.withdrawn(event.size);
    }

    #[inline]
    fn freed(&self, event: Event<'_>) {
        self.withdrawn(event.size);
    }

    fn grown(&self, _: Event<'_>, _: usize) {}

    fn withdrawn(&self, size: usize) {
        self.used.fetch_sub(size, Ordering::Relaxed);
    }

    fn headroom(&self) -> Option<usize> {
        Some(self.max.saturating_sub(self.used_bytes()))
    }
}
