use std::cell::Cell;
use std::fmt;
use std::mem::DropGuard;

use super::{Adaptor, Event, Hook};
use crate::{AnyResource, Error, MemoryResource, Result};

/// A handler that says it has made room, when none can be seen, is believed so often for one request.
const MAX_FRUITLESS_CALLS: u32 = 3;

thread_local! {
    /// While a handler runs on this thread: the bytes that it has freed through the adaptor, less those it has taken.
    static RELIEF: Cell<Option<isize>> = const { Cell::new(None) };
}

/// Calls a function when upstream is out of memory, which can free or spill something, and then tries again.
///
/// No lock is held meanwhile, so the handler may free into, allocate from, trim and query any layer of the stack. If
/// an allocation of its own fails, it gets the error and no handler is called. Several threads may be in it at once.
///
/// Put it above a pool, where it is called only once the pool has done all that it can. Beneath one it is called
/// whenever the pool cannot grow, and should free all the bytes that are asked for in one call.
///
/// ```
/// use std::sync::Mutex;
/// use memres::{Block, Device, MemoryResource, OomHandler, Stream};
///
/// static CACHE: Mutex<Vec<Block>> = Mutex::new(Vec::new());
///
/// let pool = memres::stack("pool(device, max=64MiB)", &Device::simulated())?;
/// let resource = OomHandler::new(pool, |shortage| {
///     let Some(victim) = CACHE.lock().unwrap().pop() else { return false };
///     // SAFETY: the cache holds blocks of this pool that no work is using.
///     unsafe { shortage.upstream.deallocate(victim, &Stream::NONE) };
///     true
/// });
/// for _ in 0..10 {
///     let block = resource.allocate(memres::layout(30 << 20)?, &Stream::NONE)?;
///     CACHE.lock().unwrap().push(block);
/// }
/// # Ok::<(), memres::Error>(())
/// ```
pub type OomHandler<R = AnyResource> = Adaptor<Retry, R>;

impl<R: MemoryResource> OomHandler<R> {
    /// `handler` returns whether to try again. It is called for as long as it frees memory, and three more times at most.
    pub fn new(upstream: R, handler: impl Fn(Shortage<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self::with_hook(upstream, Retry(Box::new(handler)))
    }
}

/// What the function of an [`OomHandler`] is told.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Shortage<'a> {
    /// The bytes that were asked for.
    pub requested: usize,
    /// How often the handler has been called for this request before.
    pub earlier_calls: usize,
    /// The refusal.
    pub error: &'a Error,
    /// The resource that refused.
    pub upstream: &'a dyn MemoryResource,
}

/// The state of an [`OomHandler`].
pub struct Retry(Box<dyn Fn(Shortage<'_>) -> bool + Send + Sync>);

impl Retry {
    /// Gives none if the handler gives up, and else whether it was seen to make room.
    fn call(&self, shortage: Shortage<'_>) -> Option<bool> {
        let upstream = shortage.upstream;
        let (live, available) = (upstream.usage().live, upstream.available());
        RELIEF.set(Some(0));
        let _in_handler = DropGuard::new((), |()| RELIEF.set(None));
        // Other threads can hide the change in upstream's figures, but not in this thread's own.
        let made_room = || RELIEF.get() > Some(0) || upstream.usage().live < live || upstream.available() > available;
        (self.0)(shortage).then(made_room)
    }

    #[cold]
    fn retry<T>(
        &self,
        requested: usize,
        upstream: &dyn MemoryResource,
        mut error: Error,
        call: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let (mut earlier_calls, mut fruitless) = (0, 0);
        while error.is_out_of_memory() && fruitless < MAX_FRUITLESS_CALLS && RELIEF.get().is_none() {
            let Some(made_room) = self.call(Shortage { requested, earlier_calls, error: &error, upstream }) else {
                break;
            };
            fruitless += u32::from(!made_room);
            earlier_calls += 1;
            error = match call() {
                Err(error) => error,
                served => return served,
            };
        }
        Err(error)
    }
}

#[inline]
fn note_relief(bytes: isize) {
    if let Some(relief) = RELIEF.get() {
        RELIEF.set(Some(relief.saturating_add(bytes)));
    }
}

impl Hook for Retry {
    const NAME: &'static str = "oom_handler";

    #[inline]
    fn around<T>(&self, size: usize, upstream: &dyn MemoryResource, call: impl Fn() -> Result<T>) -> Result<T> {
        call().or_else(|error| self.retry(size, upstream, error, call))
    }

    #[inline]
    fn allocated(&self, event: Event<'_>) {
        note_relief(-(event.size as isize));
    }

    #[inline]
    fn freed(&self, event: Event<'_>) {
        note_relief(event.size as isize);
    }
}

impl fmt::Debug for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry").finish_non_exhaustive()
    }
}
