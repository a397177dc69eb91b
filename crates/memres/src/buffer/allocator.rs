use std::alloc::Layout;
use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use allocator_api2::alloc::{AllocError, Allocator};

use super::require_host_access;
use crate::{AnyResource, Block, Error, MemoryResource, Result, Stream};

thread_local!(static LAST_REFUSAL: Cell<Option<Error>> = const { Cell::new(None) });

/// Why this thread's latest allocation through a [`HostAllocator`] failed, which `AllocError` cannot say.
pub(super) fn take_refusal() -> Option<Error> {
    LAST_REFUSAL.try_with(Cell::take).ok().flatten()
}

/// An allocator for [`std`](std::alloc::Allocator) and [`allocator_api2`], over a resource whose memory the CPU can touch.
///
/// It frees at once, so no GPU work may be using a collection when that is dropped or grows. `std` forbids an allocator
/// to unwind, so to its collections a resource that panics is one that refuses.
///
/// ```
/// use memres::{Device, HostAllocator};
///
/// let pinned = HostAllocator::new(memres::stack("pool(pinned)", &Device::simulated())?)?;
/// let mut numbers = Vec::new_in(pinned.clone());
/// numbers.extend([1, 2, 3]);
/// let mut sums = hashbrown::HashMap::new_in(pinned.clone());
/// sums.insert("all", Box::new_in(numbers.iter().sum::<i32>(), pinned.clone()));
/// assert_eq!(*sums["all"], 6);
///
/// // allocator-api2's own collections have more methods that take an allocator.
/// let mut queue = memres::allocator_api2::vec::Vec::new_in(pinned.clone());
/// queue.extend(memres::allocator_api2::boxed::Box::try_new_in([4, 5], pinned).unwrap().iter().copied());
/// assert!(queue.drain(..).eq([4, 5]));
/// # Ok::<(), memres::Error>(())
/// ```
// Shared, because a clone must free the same blocks, which a resource's own `Clone` does not promise.
pub struct HostAllocator<R = AnyResource>(Arc<Contained<R>>);

/// A resource whose drop does not unwind.
struct Contained<R>(ManuallyDrop<R>);

impl<R> Drop for Contained<R> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        without_unwinding(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

/// Gives none if `call` panics, which the panic hook has then reported.
#[inline]
fn without_unwinding<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Dropping a payload can panic in turn.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    catch_unwind(AssertUnwindSafe(call)).map_err(discard).ok()
}

impl<R: MemoryResource> HostAllocator<R> {
    /// Allocates from `resource`.
    ///
    /// # Errors
    /// If that gives device memory.
    pub fn new(resource: R) -> Result<Self> {
        require_host_access("a HostAllocator", &resource)
            .map(|()| Self(Arc::new(Contained(ManuallyDrop::new(resource)))))
    }

    /// The resource that it allocates from.
    pub fn resource(&self) -> &R {
        &self.0.0
    }
}

// SAFETY: the resource keeps blocks valid until they are freed or it is dropped, which the last clone does.
unsafe impl<R: MemoryResource> Allocator for HostAllocator<R> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = self.resource().allocate(layout, &Stream::NONE).map_err(|error| {
            let _ = LAST_REFUSAL.try_with(|last| last.set(Some(error)));
            AllocError
        })?;
        Ok(NonNull::slice_from_raw_parts(NonNull::new(block.as_ptr()).ok_or(AllocError)?, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, pointer: NonNull<u8>, layout: Layout) {
        let block = || Block::new(pointer.as_ptr() as usize, layout, self.resource().kind());
        // A collection that is growing would keep the old block if this unwound.
        // SAFETY: the caller gives back a block of ours with its layout, and is done with it.
        without_unwinding(|| unsafe { self.resource().deallocate(block(), &Stream::NONE) });
    }
}

// SAFETY: the same, and neither these calls nor the drop unwind.
unsafe impl<R: MemoryResource> std::alloc::Allocator for HostAllocator<R> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, std::alloc::AllocError> {
        without_unwinding(|| Allocator::allocate(self, layout).ok()).flatten().ok_or(std::alloc::AllocError)
    }

    #[inline]
    unsafe fn deallocate(&self, pointer: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { Allocator::deallocate(self, pointer, layout) }
    }
}

impl<R> Clone for HostAllocator<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: MemoryResource> fmt::Debug for HostAllocator<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostAllocator").field(&(self.resource() as &dyn MemoryResource)).finish()
    }
}
