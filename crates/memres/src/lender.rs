//! Lending memory to another runtime, which picks its own streams and may destroy them.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memres_driver::{Origin, StreamName};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::address_map::AddressMap;
use crate::buffer::free_after_streams;
use crate::late_frees::DROPPED_BUFFER;
use crate::{AnyResource, Block, Device, DriverError, MIN_ALIGN, MemoryResource, Result, Stream, Usage};

/// More parked bytes than this, and than an eighth of the stack's, are worth a wait for the device.
const MAX_PARKED_BYTES: usize = 256 << 20;
const MAX_PARKED_BLOCKS: usize = 4096;
const MAX_STAND_INS: usize = 64;

/// The top of a stack whose blocks go to another runtime, such as PyTorch or CuPy, that uses them on more streams than
/// it frees them on.
///
/// A block whose streams may be gone when it is freed is *parked*. It goes upstream when its stream is next known to be
/// alive, or after a wait for every device in use. An allocation makes that wait when memory runs out, or when 4,096 blocks
/// are parked, or 256 MiB that are also an eighth of the stack. So do [`trim`](MemoryResource::trim) and dropping.
/// A drop during [`Stream::capture`] leaves the wait to the next [`Device::synchronize`], or to a trim or shortage of any of
/// the device's resources. A drop's wait breaks another runtime's capture, so let it happen before one begins.
///
/// It knows a block by the address that it gave out, and must see its free. So only an [`Adaptor`](crate::Adaptor), such as
/// `stats`, may stand over it: not `guard`, `align` or an allocator.
///
/// ```
/// use memres::{Device, Lender, MemoryResource};
///
/// let device = Device::simulated();
/// let (loading, computing) = (device.new_stream()?, device.new_stream()?);
/// let lender = Lender::new(memres::stack("pool(device)", &device)?);
/// let batch = lender.allocate(memres::layout(1 << 20)?, &loading)?;
/// lender.record_stream(batch.address(), &computing);
/// // SAFETY: the block is the lender's, which knows both of its streams.
/// unsafe { lender.deallocate(batch, &loading) };
/// # Ok::<(), memres::Error>(())
/// ```
pub struct Lender {
    upstream: AnyResource,
    origin: Origin,
    notes: AddressMap<Note>,
    parked: Arc<Mutex<Parked>>,
    is_crowded: AtomicBool,
    /// Held while parked blocks are in a thread's hands, so that no other takes them for gone.
    reclaiming: Mutex<()>,
    /// By the unique id of the stream that each stands in for, latest first.
    stand_ins: Mutex<VecDeque<(u64, Stream)>>,
}

#[derive(Default)]
struct Note {
    also_on: SmallVec<Stream, 1>,
    /// Whether it is to be parked, and if so, for what.
    parks: Option<Until>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    /// The stream with this unique id turns up again, or the device is waited for.
    Stream(u64),
    /// The same for this capture, on this stream.
    Capture(u64, StreamName),
    Device,
}

/// It outlives its lender while a graph holds a block that is yet to be parked, or a capture has put the last wait off.
struct Parked {
    upstream: AnyResource,
    blocks: Vec<(Block, Until)>,
    bytes: usize,
}

impl Parked {
    fn push(&mut self, block: Block, until: Until) {
        self.bytes += block.size().next_multiple_of(MIN_ALIGN);
        self.blocks.push((block, until));
    }

    fn take(&mut self, is_wanted: impl Fn(Until) -> bool) -> Vec<(Block, Until)> {
        let taken: Vec<_> = self.blocks.extract_if(.., |entry| is_wanted(entry.1)).collect();
        self.bytes -= taken.iter().map(|entry| entry.0.size().next_multiple_of(MIN_ALIGN)).sum::<usize>();
        taken
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        for (block, _) in self.blocks.drain(..) {
            // SAFETY: its graph is gone, and the devices have been waited for since the lender was dropped.
            unsafe { self.upstream.deallocate(block, &Stream::NONE) };
        }
    }
}

impl Lender {
    /// Lends the memory of `upstream`.
    pub fn new(upstream: AnyResource) -> Self {
        Self {
            parked: Arc::new(Mutex::new(Parked { upstream: upstream.clone(), blocks: Vec::new(), bytes: 0 })),
            upstream,
            origin: Origin::here(),
            notes: AddressMap::new(),
            is_crowded: AtomicBool::new(false),
            reclaiming: Mutex::default(),
            stand_ins: Mutex::default(),
        }
    }

    /// Makes the free of the live block at `address` also come after the work that `stream` then has. No stream waits
    /// for another on that account. A capture of a thread's default stream keeps the block only if that thread frees it.
    pub fn record_stream(&self, address: usize, stream: &Stream) {
        self.note(address, |note| {
            let is_same = |known: &Stream| (known.as_raw(), known.device()) == (stream.as_raw(), stream.device());
            if !stream.is_same_on_all_threads() {
                note.parks = Some(Until::Device);
            }
            if !note.also_on.iter().any(is_same) {
                note.also_on.push(stream.clone());
            }
        });
    }

    /// Allocates from `top`, which is this or an adaptor over it, for a stream that may be destroyed at any later time. The
    /// block may be freed with [`Stream::NONE`], whatever is pending on that stream.
    pub fn allocate_in_passing(&self, top: &dyn MemoryResource, layout: Layout, stream: &Stream) -> Result<Block> {
        self.origin.check()?;
        let (until, on) = match (stream.capture_id(), stream.unique_id().zip(stream.device())) {
            (Some(capture), _) => (Until::Capture(capture, stream.name()), stream.clone()),
            (None, Some((id, device))) => (Until::Stream(id), self.stand_in(id, device)?),
            (None, None) => (Until::Device, stream.clone()),
        };
        let returned = self.take_parked(|theirs| theirs == until && until != Until::Device);
        if !returned.is_empty() {
            self.free_parked(returned, on.wait_for(stream), &on)?;
        }
        let block = top.allocate(layout, &on)?;
        if let Err(error) = stream.wait_for(&on) {
            // SAFETY: the block is new, and unused.
            unsafe { top.deallocate(block, &on) };
            return Err(error.into());
        }
        self.note(block.address(), |note| note.parks = Some(until));
        Ok(block)
    }

    /// A stream of ours that upstream may keep, and so reuse memory on at once.
    fn stand_in(&self, id: u64, device: &Device) -> Result<Stream> {
        let mut stand_ins = self.stand_ins.lock();
        let known = stand_ins.iter().position(|entry| entry.0 == id).and_then(|index| stand_ins.remove(index));
        let stream = known.map_or_else(|| device.new_stream(), |entry| Ok(entry.1))?;
        stand_ins.truncate(MAX_STAND_INS - 1);
        stand_ins.push_front((id, stream.clone()));
        Ok(stream)
    }

    /// Says that any stream may use the live block at `address`, so that it may be freed whatever is
    /// pending.
    pub fn expose(&self, address: usize) {
        self.note(address, |note| note.parks = Some(Until::Device));
    }

    fn note(&self, address: usize, change: impl FnOnce(&mut Note)) {
        if !self.origin.is_inherited() {
            self.notes.update(address, change);
        }
    }

    #[cold]
    fn free_as_noted(&self, block: Block, note: Note, stream: &Stream) {
        let Some(until) = note.parks else {
            // SAFETY: the block is upstream's, and these are all its streams.
            return unsafe { free_after_streams(block, self.upstream.clone(), stream, &note.also_on) };
        };
        let streams = || note.also_on.iter().chain([stream]);
        let graphs: Vec<_> = streams().filter(|stream| stream.is_capturing()).map(Stream::fence).collect();
        if !graphs.is_empty() {
            let parked = self.parked.clone();
            return memres_driver::defer(DROPPED_BUFFER, graphs, move || parked.lock().push(block, Until::Device));
        }
        let until = if streams().all(Stream::is_none) { until } else { Until::Device };
        self.with_parked(|parked| parked.push(block, until));
    }

    fn with_parked<T>(&self, change: impl FnOnce(&mut Parked) -> T) -> T {
        let bound = MAX_PARKED_BYTES.max(self.upstream.reserved_bytes() / 8);
        let mut parked = self.parked.lock();
        let result = change(&mut parked);
        self.is_crowded.store(parked.bytes > bound || parked.blocks.len() > MAX_PARKED_BLOCKS, Ordering::Relaxed);
        result
    }

    fn take_parked(&self, is_wanted: impl Fn(Until) -> bool) -> Vec<(Block, Until)> {
        self.with_parked(|parked| parked.take(is_wanted))
    }

    /// Frees the blocks on `stream` if the wait for their uses has succeeded, and else parks them again.
    fn free_parked(
        &self,
        blocks: Vec<(Block, Until)>,
        waited: Result<(), DriverError>,
        stream: &Stream,
    ) -> Result<(), DriverError> {
        for (block, until) in blocks {
            match waited {
                // SAFETY: its uses are done, or ordered before this point of the stream.
                Ok(()) => unsafe { self.upstream.deallocate(block, stream) },
                Err(_) => self.with_parked(|parked| parked.push(block, until)),
            }
        }
        waited
    }

    /// Waits for the devices and frees the parked blocks. Returns whether there were any.
    #[cold]
    fn reclaim(&self) -> Result<bool, DriverError> {
        self.origin.check()?;
        let was_busy = self.reclaiming.is_locked();
        let _reclaiming = self.reclaiming.lock();
        let blocks = self.take_parked(|_| true);
        if blocks.is_empty() {
            return Ok(was_busy);
        }
        let waited = self.upstream.device().map_or(Ok(()), Device::synchronize_with_others);
        self.free_parked(blocks, waited, &Stream::NONE).map(|()| true)
    }

    /// Not during a capture, which a wait for the device would break.
    fn reclaim_for(&self, stream: &Stream) -> Result<bool> {
        if stream.is_capturing() {
            return Ok(false);
        }
        match self.reclaim() {
            Err(DriverError::Capturing(_)) => Ok(false),
            outcome => Ok(outcome?),
        }
    }
}

// SAFETY: the blocks are upstream's, which gets them back no sooner than it would have.
unsafe impl MemoryResource for Lender {
    layer_over!("lend", upstream);

    #[inline]
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        if self.is_crowded.load(Ordering::Relaxed) {
            self.reclaim_for(stream)?;
        }
        match self.upstream.allocate(layout, stream) {
            Err(error) if error.is_out_of_memory() && self.reclaim_for(stream)? => {
                self.upstream.allocate(layout, stream)
            }
            outcome => outcome,
        }
    }

    #[inline]
    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if self.origin.is_inherited() {
            return;
        }
        match self.notes.remove(block.address()) {
            Some(note) => self.free_as_noted(block, note, stream),
            // SAFETY: the caller's promise.
            None => unsafe { self.upstream.deallocate(block, stream) },
        }
    }

    fn usage(&self) -> Usage {
        let usage = self.upstream.usage();
        let parked = self.parked.lock().bytes.min(usage.live);
        Usage { live: usage.live - parked, pending: usage.pending + parked, ..usage }
    }

    fn trim(&self) -> Result<usize> {
        let before = self.upstream.reserved_bytes();
        self.upstream.device().inspect(|device| device.finish_deferred(Some(DROPPED_BUFFER)));
        self.reclaim()?;
        Ok(self.upstream.trim()?.max(before.saturating_sub(self.upstream.reserved_bytes())))
    }
}

findable!(Lender);

impl Drop for Lender {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // Another thread may have been changing the list at the fork.
            return std::mem::forget(self.parked.clone());
        }
        let is_held_by_graph = Arc::strong_count(&self.parked) > 1;
        if is_held_by_graph || !self.parked.lock().blocks.is_empty() {
            free_after_wait(self.parked.clone(), self.upstream.clone(), Device::synchronize_with_others);
        }
    }
}

/// Frees the blocks of a dropped lender. If `wait` fails, as during a capture, it leaves them to the next wait for the device.
fn free_after_wait(parked: Arc<Mutex<Parked>>, upstream: AnyResource, wait: fn(&Device) -> Result<(), DriverError>) {
    if let Some(device) = upstream.device().filter(|device| wait(device).is_err_and(|error| !error.is_fatal())) {
        let fences = vec![device.fence_of_all()];
        let again = move || free_after_wait(parked, upstream, Device::synchronize_others);
        return memres_driver::defer(DROPPED_BUFFER, fences, again);
    }
    let blocks = parked.lock().take(|_| true);
    drop(Parked { upstream, blocks, bytes: 0 });
}
