use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};

use cudarc::driver::{CudaStream, sys};

use crate::queue::Queue;
use crate::{Device, DriverError, Fence, RawStream, Result, Timeline, TimelineKey};

/// A queue of GPU work that runs in order, or [`Stream::NONE`]. Clones are cheap and are the same stream.
#[derive(Clone)]
pub struct Stream(Option<Arc<Handle>>);

struct Handle {
    order: Order,
    raw: RawStream,
    device: Device,
    owner: Owner,
}

/// The same for all wrappers of a live stream: its handle, and the thread if each has its own stream by that handle.
#[doc(hidden)]
pub type StreamName = (usize, Option<ThreadId>);

/// Where a stream's queue is.
enum Order {
    Own(Queue),
    Legacy,
    PerThread,
}

enum Owner {
    Us,
    Cudarc(Arc<CudaStream>),
    Other(#[expect(dead_code, reason = "it keeps the stream alive")] Box<dyn Any + Send + Sync>),
    Caller,
}

impl Stream {
    /// No stream, for host code. A block allocated with it has no work pending, and freeing with it says the same.
    pub const NONE: Stream = Stream(None);

    fn new(device: &Device, handle: usize, owner: Owner) -> Self {
        let (order, raw) = match handle {
            0 | 1 => (Order::Legacy, RawStream::LEGACY),
            2 => (Order::PerThread, RawStream::PER_THREAD),
            _ => {
                let raw = RawStream::shared(device.driver(), handle);
                (Order::Own(Queue::on_stream(device.context(), raw.duplicate())), raw)
            }
        };
        Self(Some(Arc::new(Handle { order, raw, device: device.clone(), owner })))
    }

    pub(crate) fn create(device: &Device) -> Result<Self> {
        Ok(Self::new(device, device.driver().stream_create()?.0, Owner::Us))
    }

    pub(crate) fn legacy(device: &Device) -> Self {
        Self::new(device, RawStream::LEGACY.0, Owner::Caller)
    }

    pub(crate) fn per_thread(device: &Device) -> Self {
        Self::new(device, RawStream::PER_THREAD.0, Owner::Caller)
    }

    /// Borrows a `CUstream`. Null and `0x1` are the legacy stream, and `0x2` is the per-thread one.
    ///
    /// Wrap a stream once and keep the result: pools treat each wrapper as a stream of its own, which is safe but slow.
    ///
    /// # Safety
    /// `handle` is a stream of `device`, and stays alive until the last clone of the result is dropped. Containers keep
    /// clones of the streams that they were used on.
    pub unsafe fn from_raw(device: &Device, handle: sys::CUstream) -> Self {
        Self::new(device, handle as usize, Owner::Caller)
    }

    /// Shares a `CUstream` that lives for as long as `owner`, which is dropped with the last clone of the result.
    ///
    /// # Safety
    /// `handle` is a stream of `device`, and stays alive until `owner` is dropped.
    pub unsafe fn from_raw_owned(device: &Device, handle: sys::CUstream, owner: impl Any + Send + Sync) -> Self {
        Self::new(device, handle as usize, Owner::Other(Box::new(owner)))
    }

    /// The `CUstream`, for launching kernels. It is null for the legacy stream and for [`Stream::NONE`].
    #[inline]
    pub fn as_raw(&self) -> sys::CUstream {
        match &self.0 {
            Some(handle) if !matches!(handle.order, Order::Legacy) => handle.raw.0 as sys::CUstream,
            _ => std::ptr::null_mut(),
        }
    }

    /// The cudarc stream that this was made from.
    pub fn as_cudarc(&self) -> Option<&Arc<CudaStream>> {
        if let Owner::Cudarc(stream) = &self.0.as_ref()?.owner { Some(stream) } else { None }
    }

    /// The stream's device; none for [`Stream::NONE`].
    #[inline]
    pub fn device(&self) -> Option<&Device> {
        self.0.as_ref().map(|handle| &handle.device)
    }

    /// Whether this is [`Stream::NONE`].
    #[inline]
    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// Whether work given to the stream now is captured into a graph.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.0.as_deref().is_some_and(Handle::is_capturing)
    }

    /// A fence after the work queued so far.
    pub fn fence(&self) -> Fence {
        self.timeline().fence()
    }

    /// Holds later work back until `fence` is complete. With no stream, or during a capture, the host waits instead.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        match &self.0 {
            Some(handle) => fence.hold_back(handle.device.context(), &handle.raw),
            None => fence.wait(),
        }
    }

    /// Holds later work back until the work now queued on `other` is done. If both are in one capture, the graph gets
    /// that dependency; if only `other` is, this stream joins its capture, and must be waited for before that ends.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        match (&self.0, &other.0) {
            _ if self.is_same_as(other) => Ok(()),
            (Some(own), Some(theirs)) if theirs.is_capturing() => {
                let (raw, driver) = (self.raw_for(&theirs.device, "waiting")?, theirs.device.driver());
                let join = || {
                    let event = driver.event_create()?;
                    let recorded = driver.event_record(&event, &theirs.raw);
                    let waited = recorded.and_then(|()| own.device.driver().stream_wait(raw, &event));
                    driver.event_destroy(event);
                    waited
                };
                while self.try_enter_capture(join)?.is_none() {}
                self.note_capture();
                Ok(())
            }
            _ => self.wait(&other.fence()),
        }
    }

    /// The same for the work on `other` that is not captured. It joins no capture.
    #[doc(hidden)]
    pub fn wait_for_uncaptured(&self, other: &Stream) -> Result<()> {
        if self.is_same_as(other) { Ok(()) } else { self.wait(&other.uncaptured_timeline().fence()) }
    }

    fn is_same_as(&self, other: &Stream) -> bool {
        matches!((&self.0, &other.0), (Some(own), Some(theirs)) if own.raw.0 == theirs.raw.0 && own.device == theirs.device)
    }

    /// Makes the driver calls by which the stream begins or joins a capture; none if it is still in another thread's call.
    pub(crate) fn try_enter_capture<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let handle = self.0.as_ref().ok_or(DriverError::NoStream("capturing"))?;
        let is_non_blocking = matches!((&handle.order, &handle.owner), (Order::Own(_), Owner::Us | Owner::Cudarc(_)));
        // Counted in this step, which the capture's end has to wait for.
        let count = |_: &T| _ = handle.with_queue(|queue| queue.captures_entered.fetch_add(1, Ordering::SeqCst));
        handle.raw.try_enter_capture(!is_non_blocking, || calls().inspect(count)).transpose()
    }

    #[inline]
    pub(crate) fn captures_entered(&self) -> u64 {
        self.with_queue(|queue| queue.captures_entered.load(Ordering::SeqCst))
    }

    /// The unique number of the capture that the stream is in.
    #[doc(hidden)]
    pub fn capture_id(&self) -> Option<u64> {
        self.0
            .as_ref()
            .filter(|handle| handle.is_capturing())
            .and_then(|handle| handle.device.driver().capture_id(&handle.raw))
    }

    /// The driver's number for the stream, which unlike the handle is never used again. None during a capture.
    #[doc(hidden)]
    pub fn unique_id(&self) -> Option<u64> {
        let handle = self.0.as_ref().filter(|handle| !handle.is_capturing())?;
        handle.device.driver().stream_id(&handle.raw).ok()
    }

    /// Whether it means the same timeline on every thread, outside captures.
    #[doc(hidden)]
    #[inline]
    pub fn is_same_on_all_threads(&self) -> bool {
        !self.0.as_ref().is_some_and(|handle| matches!(handle.order, Order::PerThread))
    }

    /// Which stream it means to this thread.
    #[doc(hidden)]
    pub fn name(&self) -> StreamName {
        (self.as_raw() as usize, (!self.is_same_on_all_threads()).then(|| thread::current().id()))
    }

    /// Whether the work queued so far is done. During a capture it is not.
    pub fn is_idle(&self) -> Result<bool> {
        let Some(handle) = &self.0 else { return Ok(true) };
        match self.unless_capturing("asking a stream", || handle.device.driver().stream_query(&handle.raw)) {
            Err(DriverError::Capturing(_)) => Ok(false),
            answer => answer,
        }
    }

    /// Makes a driver call on the stream, or refuses the named operation if the call would be captured or break a
    /// capture. No capture of memres's can begin in between.
    #[doc(hidden)]
    #[inline]
    pub fn unless_capturing<T>(&self, operation: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let (device, raw) = self.parts(operation)?;
        device.context().unless_capturing(raw, operation, call)
    }

    /// Blocks until the work queued so far is done. After an error it is done too, or will never run, unless the error
    /// is that the stream is being captured.
    pub fn synchronize(&self) -> Result<()> {
        let Some(handle) = &self.0 else { return Ok(()) };
        let wait = || handle.device.driver().stream_synchronize(&handle.raw);
        let wait = || self.unless_capturing("synchronising a stream", wait);
        self.uncaptured_timeline().synchronizations().count(wait)?;
        handle.device.run_deferred();
        Ok(())
    }

    /// Queues a fill of `bytes` bytes of device, pinned or managed memory.
    ///
    /// # Safety
    /// The range belongs to this stream's back end, and is valid and free of other access whenever the fill runs.
    pub unsafe fn fill_raw(&self, address: usize, value: u8, bytes: usize) -> Result<()> {
        let (device, raw) = self.parts("filling memory")?;
        // SAFETY: the caller's promise.
        if bytes == 0 { Ok(()) } else { unsafe { device.driver().fill(address, value, bytes, raw) } }
    }

    /// Queues the driver's own copy between any two kinds of memory.
    ///
    /// # Safety
    /// The ranges are disjoint, belong to the host or to this stream's back end, and are valid and free of conflicting
    /// access whenever the copy runs.
    pub unsafe fn copy_raw(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let (device, raw) = self.parts("copying memory")?;
        // SAFETY: the caller's promise.
        if bytes == 0 { Ok(()) } else { unsafe { device.driver().copy(to, from, bytes, raw) } }
    }

    /// The timeline that work given to the stream now, by this thread, would join.
    #[doc(hidden)]
    pub fn timeline(&self) -> Timeline {
        match &self.0 {
            Some(handle) if handle.is_capturing() => handle.captured_timeline(),
            _ => self.uncaptured_timeline(),
        }
    }

    /// That timeline's key, at the cost of the capture check alone.
    #[doc(hidden)]
    #[inline(always)]
    pub fn timeline_key(&self) -> TimelineKey {
        match &self.0 {
            Some(handle) if handle.is_capturing() => handle.captured_key(),
            _ => self.uncaptured_key(),
        }
    }

    /// The same for a stream that is known not to be captured.
    #[doc(hidden)]
    #[inline(always)]
    pub fn uncaptured_key(&self) -> TimelineKey {
        match self.0.as_deref() {
            Some(Handle { order: Order::Own(queue), .. }) => queue.key,
            _ => self.with_queue(|queue| queue.key),
        }
    }

    /// The handle to give to `device`'s driver for the named operation.
    #[doc(hidden)]
    #[inline]
    pub fn raw_for(&self, device: &Device, operation: &'static str) -> Result<&RawStream> {
        let (own, raw) = self.parts(operation)?;
        // The default streams' handles mean "of the current device", so they do not travel.
        let travels = || raw.0 > RawStream::PER_THREAD.0 && own.driver().family() == device.driver().family();
        if own == device || travels() { Ok(raw) } else { Err(DriverError::ForeignStream) }
    }

    #[doc(hidden)]
    pub fn uncaptured_timeline(&self) -> Timeline {
        self.with_queue(|queue| queue.timeline.clone())
    }

    #[inline]
    pub(crate) fn parts(&self, operation: &'static str) -> Result<(&Device, &RawStream)> {
        self.0.as_ref().map(|handle| (&handle.device, &handle.raw)).ok_or(DriverError::NoStream(operation))
    }

    #[inline]
    pub(crate) fn with_queue<T>(&self, visit: impl Fn(&Queue) -> T) -> T {
        match &self.0 {
            Some(handle) => handle.with_queue(visit),
            None => Queue::with_host(visit),
        }
    }
}

impl Handle {
    #[inline]
    fn is_capturing(&self) -> bool {
        !matches!(self.order, Order::Legacy) && self.device.driver().is_capturing(&self.raw)
    }

    #[inline]
    fn with_queue<T>(&self, visit: impl Fn(&Queue) -> T) -> T {
        match &self.order {
            Order::Own(queue) => visit(queue),
            Order::Legacy => visit(self.device.legacy_queue()),
            Order::PerThread => Queue::with_per_thread(self.device.context(), visit),
        }
    }

    #[cold]
    fn captured_key(&self) -> TimelineKey {
        self.captured_timeline().key()
    }

    #[cold]
    fn captured_timeline(&self) -> Timeline {
        self.with_queue(|queue| queue.captured_timeline(self.device.context(), &self.raw))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Order::Own(queue) = &mut self.order {
            queue.end();
        }
        if matches!(self.owner, Owner::Us) && !self.device.context().origin.is_inherited() {
            // SAFETY: we made the stream, and its timeline has just let go of the handle.
            unsafe { self.device.driver().stream_destroy(&self.raw) };
        }
    }
}

/// Shares a cudarc stream, on its own context, and keeps it alive.
impl TryFrom<Arc<CudaStream>> for Stream {
    type Error = DriverError;

    fn try_from(stream: Arc<CudaStream>) -> Result<Self> {
        let device = Device::try_from(stream.context().clone())?;
        Ok(Self::new(&device, stream.cu_stream() as usize, Owner::Cudarc(stream)))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device() {
            Some(device) => write!(f, "Stream({:p} on {device:?})", self.as_raw()),
            None => f.write_str("Stream::NONE"),
        }
    }
}
