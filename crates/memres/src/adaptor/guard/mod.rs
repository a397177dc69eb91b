mod canary;
mod finding;
mod records;

use std::alloc::Layout;
use std::sync::Arc;

use memres_driver::Origin;

use self::canary::Canary;
pub use self::finding::{Finding, Misuse};
use self::records::{Record, Records};
use crate::late_frees::finish_drops;
use crate::layer::padded_layout;
use crate::{Block, Device, Error, Fence, Label, MIN_ALIGN, MemoryResource, Result, Stream, Usage};

/// The settings of a [`Guard`].
#[derive(Clone, Copy, Debug)]
pub struct GuardOptions {
    zone: usize,
    poison: usize,
    quarantine: usize,
}

impl Default for GuardOptions {
    fn default() -> Self {
        Self { zone: MIN_ALIGN, poison: 64 << 10, quarantine: 16 << 20 }
    }
}

impl GuardOptions {
    /// The bytes that are watched on either side of a block. The default is 256.
    #[must_use]
    pub fn zone(self, bytes: usize) -> Self {
        Self { zone: bytes, ..self }
    }

    /// The bytes at the start of a block that are poisoned when it is allocated and freed. The default is 64 KiB.
    #[must_use]
    pub fn poison(self, bytes: usize) -> Self {
        Self { poison: bytes, ..self }
    }

    /// The bytes of freed blocks that are kept from reuse, to see whether they are written. The default is 16 MiB.
    #[must_use]
    pub fn quarantine(self, bytes: usize) -> Self {
        Self { quarantine: bytes, ..self }
    }
}

/// Catches writes outside a block or after its free, and double and foreign frees. Put it above a pool, within
/// whose memory compute-sanitizer sees no bounds.
///
/// Each block lies between two red zones of the byte `0xfd`, which are checked once the work before its free is done.
/// A freed block is poisoned with that byte, kept in quarantine, and checked when it leaves. Each [`Finding`] goes to
/// standard error at once, and [`check`](Self::check) returns them.
///
/// It does not see reads, nor writes to a block that is allocated or freed during a graph capture. No call waits for
/// the program's streams, except `check`, `trim` and an allocation that would otherwise fail.
///
/// ```
/// use memres::{Device, Guard, MemoryResource, Misuse};
///
/// let device = Device::simulated();
/// let stream = device.new_stream()?;
/// let guard = Guard::new(memres::stack("pool(device)", &device)?)?;
/// let block = guard.allocate(memres::layout(1000)?, &stream)?;
/// // SAFETY: the extra byte is in the red zone.
/// unsafe { stream.fill_raw(block.address(), 0, 1001) }?;
/// assert_eq!(guard.check()?[0].misuse, Misuse::OutOfBounds { offset: 1000 });
/// # Ok::<(), memres::Error>(())
/// ```
pub struct Guard {
    records: Arc<Records>,
    origin: Origin,
}

impl Guard {
    /// A guard with the default options.
    pub fn new(upstream: impl MemoryResource + 'static) -> Result<Self> {
        Self::with_options(upstream, GuardOptions::default())
    }

    /// A guard with the given options.
    ///
    /// # Errors
    /// If the red zones have no size, or upstream gives device memory and does not name its device.
    pub fn with_options(upstream: impl MemoryResource + 'static, options: GuardOptions) -> Result<Self> {
        if crate::layout(options.zone)?.size() == 0 {
            return Err(Error::Invalid("`guard` needs red zones of at least one byte".into()));
        }
        let canary = Canary::for_memory_of(&upstream)?;
        let (books, findings) = Default::default();
        let records = Records { upstream: Box::new(upstream), options, canary, books, findings };
        Ok(Self { records: Arc::new(records), origin: Origin::here() })
    }

    /// Waits for the device, checks every live and quarantined block, and takes the findings so far: at most 1,000.
    ///
    /// Like any wait for a whole device, it must not be called while a stream is being captured.
    pub fn check(&self) -> Result<Vec<Finding>> {
        self.origin.check()?;
        let newest = self.records.books.lock().allocations;
        self.devices().iter().try_for_each(Device::synchronize)?;
        self.finish_frees();
        self.records.inspect_all(newest)?;
        Ok(std::mem::take(&mut self.records.findings.lock()))
    }

    /// The devices whose streams it has met, and upstream's.
    fn devices(&self) -> Vec<Device> {
        self.note_device(self.device());
        self.records.books.lock().devices.clone()
    }

    fn note_device(&self, device: Option<&Device>) {
        let known = &mut self.records.books.lock().devices;
        let new = device.filter(|device| !known.contains(device)).cloned();
        known.extend(new);
    }

    fn owner(&self) -> usize {
        Arc::as_ptr(&self.records).addr()
    }

    fn finish_frees(&self) {
        self.devices().iter().for_each(|device| device.finish_deferred(Some(self.owner())));
    }

    fn give_all_back(&self) {
        self.finish_frees();
        self.records.shrink_quarantine(0);
    }

    /// Writes a new block's red zones and poison, and returns the fence after that.
    fn arm(&self, record: &Record, stream: &Stream) -> Result<Fence> {
        let Records { canary, options, .. } = &*self.records;
        let [front, back] = record.red_zones();
        let is_queued = !stream.is_none() && !record.whole.kind().is_host_accessible();
        for range in [front.start..record.head(options.poison).end, back] {
            // SAFETY: the block is new. So its stream may write it, or else it has no work pending.
            unsafe { if is_queued { canary.queue(range, stream) } else { canary.write(range) } }?;
        }
        Ok(if is_queued { stream.fence() } else { Stream::NONE.fence() })
    }

    /// Poisons a freed block in stream order, where that can be done without waiting for the stream.
    fn poison(&self, record: &mut Record, stream: &Stream) {
        let Records { canary, options, .. } = &*self.records;
        let head = record.head(options.poison);
        let is_idle = || record.armed.as_ref().is_none_or(|armed| armed.query() == Ok(true));
        let written = if stream.is_none() {
            // SAFETY: whoever frees with no stream has no work pending, and neither have we.
            is_idle() && unsafe { canary.write(head.clone()) }.is_ok()
        } else {
            // SAFETY: every use of the block is ordered before this point of the stream.
            record.whole.kind().is_device_accessible() && unsafe { canary.queue(head.clone(), stream) }.is_ok()
        };
        record.poisoned = if written { head.len() } else { 0 };
    }

    /// Puts a withheld block in quarantine once the work on `stream`, and our own, is done.
    fn retire(&self, record: Record, stream: &Stream) {
        self.note_device(stream.device());
        let fences = [stream.fence()].into_iter().chain(record.armed.clone()).collect();
        let records = self.records.clone();
        memres_driver::defer(self.owner(), fences, move || records.quarantine(record));
    }
}

// SAFETY: each block lies within one of upstream's, which goes back only after the caller's work on it and ours.
unsafe impl MemoryResource for Guard {
    layer_over!("guard", records.upstream);

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        self.origin.check()?;
        if layout.size() == 0 {
            return Ok(Block::empty(layout, self.kind()));
        }
        let Records { upstream, options, books, .. } = &*self.records;
        stream.device().into_iter().for_each(Device::run_deferred);
        self.note_device(stream.device());
        let front = options.zone.next_multiple_of(layout.align().max(MIN_ALIGN));
        let padded = padded_layout(layout.size(), front.saturating_add(options.zone), layout.align())?;
        let whole = upstream.allocate(padded, stream).or_else(|error| {
            if !error.is_out_of_memory() || books.lock().withheld_bytes == 0 {
                return Err(error);
            }
            self.give_all_back();
            upstream.allocate(padded, stream)
        })?;
        let (address, kind) = (whole.address() + front, whole.kind());
        let inner = address..address + layout.size();
        let (label, is_in_graph) = (Label::current(), stream.is_capturing());
        let mut record = Record { whole, inner, label, number: 0, is_in_graph, armed: None, poisoned: 0 };
        if !is_in_graph {
            match self.arm(&record, stream) {
                Ok(fence) => record.armed = Some(fence),
                Err(error) => {
                    books.lock().withheld_bytes += record.whole.size();
                    self.retire(record, stream);
                    return Err(error);
                }
            }
        }
        let mut books = books.lock();
        books.allocations += 1;
        record.number = books.allocations;
        books.live.insert(address, record);
        Ok(Block::new(address, layout, kind))
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if block.size() == 0 || self.origin.is_inherited() {
            return;
        }
        let taken = self.records.books.lock().take_live(&block);
        let mut record = match taken {
            Ok(record) => record,
            Err(finding) => return self.records.report(finding),
        };
        if block.size() != record.inner.len() {
            self.records.report(record.finding(Misuse::WrongSize { given: block.size() }));
        }
        if record.is_in_graph || stream.is_capturing() {
            // SAFETY: the caller's promise, by which the allocation, and so our writing, counts as a use.
            return unsafe { self.records.release(record, stream) };
        }
        self.poison(&mut record, stream);
        self.retire(record, stream);
    }

    /// Red zones count as live, and the quarantine as pending.
    fn usage(&self) -> Usage {
        let usage = self.records.upstream.usage();
        let withheld = self.records.books.lock().withheld_bytes.min(usage.live);
        Usage { live: usage.live - withheld, pending: usage.pending + withheld, ..usage }
    }

    fn trim(&self) -> Result<usize> {
        self.origin.check()?;
        let before = self.reserved_bytes();
        finish_drops(self);
        self.give_all_back();
        Ok(self.records.upstream.trim()?.max(before.saturating_sub(self.reserved_bytes())))
    }
}

findable!(Guard);

impl Drop for Guard {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.records.clone());
        }
        self.devices().iter().for_each(Device::run_deferred);
    }
}
