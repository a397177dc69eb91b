use std::any::Any;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use crate::{DeviceInfo, RawStream, Result};

/// An owned event handle.
#[derive(Debug)]
pub struct RawEvent(pub(crate) usize);

/// An owned handle of an executable graph.
#[derive(Debug)]
pub struct RawGraph(pub(crate) usize);

/// A loaded kernel, which lasts as long as its device.
#[derive(Debug)]
pub struct RawKernel(pub(crate) usize);

/// Equal runs of bytes at fixed distances, for one two-dimensional copy.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The first byte written, and the distance from row to row.
    pub to: (usize, usize),
    /// The same for reading.
    pub from: (usize, usize),
    /// Bytes in a row: no more than either distance.
    pub width: usize,
    /// The number of rows.
    pub count: usize,
}

impl Rows {
    /// The longest distance that the driver takes.
    pub const MAX_PITCH: usize = i32::MAX as usize;
}

/// A handle of one of the driver's stream-ordered pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawPool(pub(crate) usize);

impl RawPool {
    /// Names a `CUmemoryPool`. Every use of the handle is `unsafe`.
    pub fn new(pool: cudarc::driver::sys::CUmemoryPool) -> Self {
        Self(pool as usize)
    }
}

/// What a driver pool holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUsage {
    /// Physical bytes.
    pub reserved: usize,
    /// Those of them that are allocated.
    pub used: usize,
}

/// The kinds of memory that the driver allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// On the device.
    Device,
    /// Page-locked on the host.
    Pinned,
    /// Migrating between the two.
    Managed,
}

/// An allocation or registration that the driver knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Known {
    /// Its kind.
    pub space: Space,
    /// The device that it was made through.
    pub ordinal: usize,
    /// Its addresses.
    pub range: Range<usize>,
}

/// A processor that managed memory can be near.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Processor {
    /// The CPU.
    Host,
    /// The device with this ordinal.
    Device(usize),
}

/// A hint about how managed memory will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// It is seldom written, so every processor may keep a copy.
    ReadMostly,
    /// It should stay with this processor.
    PreferredLocation(Processor),
    /// This processor should have it mapped wherever it is.
    AccessedBy(Processor),
}

/// One device's driver calls. They work on any thread, leave its current context as it was, and do not disturb a graph
/// capture on another stream.
///
/// This is the seam between memres's crates, not an interface for programs. Its safe calls trust that every raw handle
/// comes from a driver of the same [`family`](Self::family).
pub trait Driver: Any + Send + Sync {
    /// The device's fixed properties.
    fn info(&self) -> &DeviceInfo;
    /// Equal for drivers that understand each other's handles and addresses.
    fn family(&self) -> usize;
    /// Whether queued work advances with no call from the host.
    fn runs_unattended(&self) -> bool;
    /// Bytes of device memory that are free.
    fn free_memory(&self) -> Result<usize>;
    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<()>;

    /// Allocates a non-zero number of bytes, aligned to 256.
    fn allocate(&self, space: Space, bytes: usize) -> Result<usize>;
    /// Frees at once.
    ///
    /// # Safety
    /// `address` came from [`allocate`](Self::allocate) with this `space`, and nothing uses it any more.
    unsafe fn free(&self, space: Space, address: usize) -> Result<()>;

    /// Pins existing host memory for every device.
    ///
    /// # Safety
    /// The range is writable, and stays allocated until it is unregistered.
    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()>;
    /// Unpins at once. On a GPU it waits for the whole device.
    ///
    /// # Safety
    /// `address` was given to [`register`](Self::register), and no work uses the range any more.
    unsafe fn unregister(&self, address: usize) -> Result<()>;
    /// What is at an address; none for pageable memory.
    fn look_up(&self, address: usize) -> Option<Known>;
    /// Queues a move of managed memory. It changes no byte.
    fn prefetch(&self, address: usize, bytes: usize, to: Processor, stream: &RawStream) -> Result<()>;
    /// Gives a hint about managed memory.
    fn advise(&self, address: usize, bytes: usize, advice: Advice) -> Result<()>;

    /// Reserves address space, in whole granules.
    fn reserve(&self, bytes: usize) -> Result<usize>;
    /// Gives address space back.
    ///
    /// # Safety
    /// The range is one whole reservation of the caller's, with nothing mapped in it.
    unsafe fn unreserve(&self, address: usize, bytes: usize) -> Result<()>;
    /// Backs a range with `count` new pages of `page` bytes, or fails and backs none of it.
    ///
    /// # Safety
    /// The range is an unmapped part of a reservation of the caller's.
    unsafe fn map(&self, address: usize, page: usize, count: usize) -> Result<()>;
    /// Frees one page at once.
    ///
    /// # Safety
    /// The range is one whole page of the caller's, and nothing uses it any more.
    unsafe fn unmap(&self, address: usize, page: usize) -> Result<()>;

    /// The ordinals of the other devices whose kernels can be let at this device's memory.
    fn peers(&self) -> Result<Vec<usize>>;
    /// Lets a peer's kernels touch some mapped pages or, with none, all of this device's plain allocations.
    fn open_to_peer(&self, pages: Option<Range<usize>>, peer: usize) -> Result<()>;

    /// Makes a driver pool that keeps its memory across synchronisations, and holds at most about `max` bytes.
    fn pool_create(&self, max: Option<usize>) -> Result<RawPool>;
    /// The pool that plain `cuMemAllocAsync` calls use.
    fn pool_current(&self) -> Result<RawPool>;
    /// Makes plain `cuMemAllocAsync` calls use `pool`, until it is destroyed.
    ///
    /// # Safety
    /// `pool` is alive, and is this device's.
    unsafe fn pool_make_current(&self, pool: RawPool) -> Result<()>;
    /// Destroys a pool once its blocks are freed.
    ///
    /// # Safety
    /// `pool` is the caller's, and is not used again.
    unsafe fn pool_destroy(&self, pool: RawPool) -> Result<()>;
    /// Allocates in stream order.
    ///
    /// # Safety
    /// `pool` is alive, and no capture of `stream` is going on or begins during the call.
    unsafe fn pool_allocate(&self, pool: RawPool, bytes: usize, stream: &RawStream) -> Result<usize>;
    /// Frees in stream order.
    ///
    /// # Safety
    /// `address` came from [`pool_allocate`](Self::pool_allocate), and its uses are ordered before this on `stream`.
    /// No capture of `stream` is going on or begins during the call.
    unsafe fn pool_free(&self, address: usize, stream: &RawStream) -> Result<()>;
    /// Releases the memory of frees that the host has seen complete.
    ///
    /// # Safety
    /// `pool` is alive.
    unsafe fn pool_trim(&self, pool: RawPool) -> Result<()>;
    /// What the pool holds.
    ///
    /// # Safety
    /// `pool` is alive.
    unsafe fn pool_usage(&self, pool: RawPool) -> Result<PoolUsage>;

    /// Makes a stream that does not synchronise with the legacy stream.
    fn stream_create(&self) -> Result<RawStream>;
    /// Destroys a stream. Its queued work still runs.
    ///
    /// # Safety
    /// The handle came from [`stream_create`](Self::stream_create), and is not used again.
    unsafe fn stream_destroy(&self, stream: &RawStream);
    /// Waits for the stream's work.
    fn stream_synchronize(&self, stream: &RawStream) -> Result<()>;
    /// A number that no other stream of the process has had or will have, unlike its handle.
    fn stream_id(&self, stream: &RawStream) -> Result<u64>;
    /// Whether the stream's work is done.
    fn stream_query(&self, stream: &RawStream) -> Result<bool>;
    /// Holds the stream's later work back until the event is complete.
    fn stream_wait(&self, stream: &RawStream, event: &RawEvent) -> Result<()>;
    /// Holds the stream's later work back until the returned function is called.
    fn stream_stall(&self, stream: &RawStream) -> Result<Box<dyn FnOnce() + Send>>;

    /// Makes an event.
    fn event_create(&self) -> Result<RawEvent>;
    /// Destroys an event.
    fn event_destroy(&self, event: RawEvent);
    /// Makes the event stand for the work now on the stream.
    fn event_record(&self, event: &RawEvent, stream: &RawStream) -> Result<()>;
    /// Whether that work is done.
    fn event_query(&self, event: &RawEvent) -> Result<bool>;
    /// Waits for that work.
    fn event_synchronize(&self, event: &RawEvent) -> Result<()>;
    /// Calls `done` on some thread once that work is done or has failed. It must not call the driver.
    fn event_notify(&self, event: &RawEvent, done: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// Whether work given to the stream would be captured or break a capture. This is on the pools' hot path.
    fn is_capturing(&self, stream: &RawStream) -> bool;
    /// The unique number of the stream's capture, if it has a valid one.
    fn capture_id(&self, stream: &RawStream) -> Option<u64>;
    /// Keeps `value` until the graph being captured, its executables and their launches are gone; on failure, for ever.
    /// Dropping `value` must not call the driver, and no other thread may end the capture during this call.
    fn capture_retain(&self, stream: &RawStream, value: Arc<dyn Any + Send + Sync>);
    /// Begins a capture.
    fn capture_begin(&self, stream: &RawStream) -> Result<()>;
    /// Ends a capture and makes its graph executable.
    fn capture_end(&self, stream: &RawStream) -> Result<RawGraph>;
    /// Queues one run of a graph.
    ///
    /// # Safety
    /// The graph is this driver's, and its accesses are valid and free of conflict whenever it runs.
    unsafe fn graph_launch(&self, graph: &RawGraph, stream: &RawStream) -> Result<()>;
    /// Destroys a graph. Its queued launches still run.
    fn graph_destroy(&self, graph: RawGraph);

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// The ranges are disjoint, and are valid and free of conflicting access whenever the copy runs.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: &RawStream) -> Result<()>;
    /// Queues a copy between the memory of two devices of this family, directly or through the host as they allow.
    ///
    /// # Safety
    /// As [`copy`](Self::copy).
    unsafe fn copy_between(
        &self,
        to: (&dyn Driver, usize),
        from: (&dyn Driver, usize),
        bytes: usize,
        stream: &RawStream,
    ) -> Result<()>;
    /// Queues a two-dimensional copy.
    ///
    /// # Safety
    /// As [`copy`](Self::copy), for each row.
    unsafe fn copy_rows(&self, rows: Rows, stream: &RawStream) -> Result<()>;
    /// Compiles PTX and finds the named kernels in it. This may wait for the whole device.
    fn load_kernels(&self, ptx: &CStr, names: &[&CStr]) -> Result<Vec<RawKernel>>;
    /// Queues a kernel that takes one argument, on a one-dimensional grid of (blocks, threads).
    ///
    /// # Safety
    /// The kernel is this driver's, `argument` is what it expects, and its accesses are valid whenever it runs.
    unsafe fn launch(&self, kernel: &RawKernel, grid: (u32, u32), argument: &[u8], stream: &RawStream) -> Result<()>;
    /// Queues a fill with `count` copies of a word.
    ///
    /// # Safety
    /// As [`fill`](Self::fill), and `address` is aligned to 4.
    unsafe fn fill_words(&self, address: usize, word: [u8; 4], count: usize, stream: &RawStream) -> Result<()>;
    /// Queues a fill of memory that the device can reach.
    ///
    /// # Safety
    /// The range is valid and free of other access whenever the fill runs.
    unsafe fn fill(&self, address: usize, value: u8, bytes: usize, stream: &RawStream) -> Result<()>;
}
