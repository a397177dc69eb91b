//! A block, the resource that it goes back to, and the work that it must outlive.

use std::alloc::Layout;
use std::mem::{DropGuard, ManuallyDrop};

use super::Mode;
use super::entry::{Entry, Work};
use super::uses::Uses;
use crate::late_frees::{DROPPED_BUFFER, Promise};
use crate::view::{Memory, Owner};
use crate::{Block, Device, DriverError, Error, Fence, MemoryResource, Result, Stream};

pub(super) struct Storage<R: MemoryResource + 'static> {
    parts: ManuallyDrop<(Block, R)>,
    pub(super) uses: Uses,
}

impl<R: MemoryResource + 'static> Storage<R> {
    #[inline]
    pub(super) fn allocate<T>(capacity: usize, stream: &Stream, resource: R) -> Result<Self> {
        Self::with_layout(Layout::array::<T>(capacity).map_err(|_| Error::TooLarge)?, stream, resource)
    }

    #[inline]
    fn with_layout(layout: Layout, stream: &Stream, resource: R) -> Result<Self> {
        let block = resource.allocate(layout, stream)?;
        // SAFETY: the block is new, and was allocated on this stream.
        Ok(unsafe { Self::from_parts(block, resource, stream) })
    }

    /// # Safety
    /// `block` is a live block of `resource` that nothing else owns, and its uses are ordered before `stream`'s next.
    #[inline]
    pub(super) unsafe fn from_parts(block: Block, resource: R, stream: &Stream) -> Self {
        Self { parts: ManuallyDrop::new((block, resource)), uses: Uses::new(stream) }
    }

    /// Makes `stream` wait for every use, so that the block can be used and freed on it.
    pub(super) fn order_before(&self, stream: &Stream) -> Result<()> {
        if self.uses.is_held_by_graph() {
            return Err(DriverError::Capturing("giving up a buffer's memory").into());
        }
        self.uses.begin(0..usize::MAX, Mode::Write, stream).map(drop)
    }

    /// Gives the block up, whatever work is pending.
    pub(super) fn into_parts(self) -> (Block, R) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so each field is moved out once.
        unsafe {
            drop((&raw const this.uses).read());
            ManuallyDrop::take(&mut this.parts)
        }
    }

    #[inline]
    pub(super) fn block(&self) -> &Block {
        &self.parts.0
    }

    #[inline]
    pub(super) fn resource(&self) -> &R {
        &self.parts.1
    }

    pub(super) fn device(&self) -> Option<&Device> {
        self.resource().device().or(self.uses.home.device())
    }

    /// The memory as views see it.
    pub(super) fn memory(&self) -> Memory<'_> {
        Memory { kind: self.block().kind(), device: self.device(), owner: Owner::Buffer(&self.uses) }
    }

    pub(super) fn grow_in_place(&mut self, bytes: usize) -> bool {
        let ((block, resource), uses) = (&mut *self.parts, &self.uses);
        let old_size = block.size();
        // Also if a hook panics once it has grown.
        let mut block = DropGuard::new(block, |block| {
            if block.size() > old_size {
                uses.note_use(block.address() + old_size..block.address() + block.size(), &uses.home);
            }
        });
        // SAFETY: the block is the resource's, and the sizes are checked.
        (1..=bytes).contains(&old_size) && unsafe { resource.grow_in_place(&mut block, bytes, &uses.home) }
    }
}

impl<R: MemoryResource + 'static> Drop for Storage<R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the only place, but for `into_parts`, that takes them.
        let (block, resource) = unsafe { ManuallyDrop::take(&mut self.parts) };
        match self.uses.take_outstanding() {
            // SAFETY: nothing has used the block since its allocation on this stream.
            None => unsafe { resource.deallocate(block, &self.uses.home) },
            Some(entries) => free_after(entries, block, resource, &self.uses.home, None),
        }
    }
}

/// Frees a block behind the work that is now on `home` and on the `others`.
///
/// # Safety
/// `block` is a live block of `resource`, and each of its uses is ordered before this point of one of the streams.
pub(crate) unsafe fn free_after_streams(
    block: Block,
    resource: impl MemoryResource + 'static,
    home: &Stream,
    others: &[Stream],
) {
    // SAFETY: the caller's promise, since the other streams are entered before the drop.
    let storage = unsafe { Storage::from_parts(block, resource, home) };
    others.iter().for_each(|stream| storage.uses.note_use(0..usize::MAX, stream));
}

/// Lends `queue` the address of a new block, which lasts as long as the work that it gives `stream`.
pub(crate) fn with_block(
    layout: Layout,
    resource: impl MemoryResource + 'static,
    stream: &Stream,
    queue: impl FnOnce(usize) -> Result<()>,
) -> Result<()> {
    let storage = Storage::with_layout(layout, stream, resource)?;
    let _in_use = storage.uses.begin(0..usize::MAX, Mode::Write, stream)?;
    queue(storage.block().address())
}

/// Frees a block behind its outstanding work, with no wait by the host or by any stream of the program's.
fn free_after(
    mut entries: Vec<Entry>,
    block: Block,
    resource: impl MemoryResource + 'static,
    home: &Stream,
    promise: Option<Promise>,
) {
    if entries.len() > 1 {
        entries
            .retain(|entry| !entry.is_known_complete() && entry.fence().is_none_or(|fence| fence.query() != Ok(true)));
    }
    if let Some(index) = entries.iter().position(|entry| matches!(entry.work, Work::Job(..))) {
        if let Work::Job(job, _) = entries.swap_remove(index).work {
            let promise = promise.or_else(|| (!job.is_done()).then(|| Promise::to(&resource)));
            job.then(move || free_after(entries, block, resource, &Stream::NONE, promise));
        }
        return;
    }
    let stream = match entries.first().map(|entry| &entry.work) {
        // Its own stream has the quickest use for it, unless the CPU must wait for that stream or a graph would keep it.
        None if block.kind().is_host_accessible() || home.is_capturing() => Some(Stream::NONE),
        None => Some(home.clone()),
        Some(Work::Queued { stream, timeline, .. }) => {
            // A free joins a capture only if the graph uses the buffer, and the capture cannot end first.
            let is_steady = if timeline.is_graph() { stream.keeps_its_capture() } else { !stream.is_capturing() };
            let is_current = is_steady && stream.timeline_key() == timeline.key();
            if is_current && entries.iter().all(|entry| entry.timeline() == Some(timeline)) {
                Some(stream.clone())
            } else {
                joined(&entries, stream)
            }
        }
        Some(Work::Job(..)) => None,
    };
    match stream {
        // SAFETY: every use is complete, or is ordered before this point of the stream.
        Some(stream) => unsafe { resource.deallocate(block, &stream) },
        None => memres_driver::defer(DROPPED_BUFFER, entries.iter().filter_map(Entry::fence).collect(), move || {
            // SAFETY: every use is complete.
            unsafe { resource.deallocate(block, &Stream::NONE) }
        }),
    }
}

/// A new stream, on the device of `beside`, that waits for all the entries. There is none if a graph is among them.
fn joined(entries: &[Entry], beside: &Stream) -> Option<Stream> {
    let fences: Vec<Fence> = entries.iter().filter_map(Entry::fence).inspect(Fence::record).collect();
    let stream = beside.device().filter(|_| fences.iter().all(Fence::is_recorded))?.new_stream().ok()?;
    fences.iter().all(|fence| stream.wait(fence).is_ok()).then_some(stream)
}
