use std::alloc::Layout;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use dashmap::DashMap;
use memres_driver::cudarc::driver::sys::CUmemoryPool;
use memres_driver::{PoolUsage, RawPool, RawStream, Timeline};

use super::tally::{Tally, check_alignment, note_capture, take_graph_fence, with_retry};
use crate::device_state::DeviceState;
use crate::late_frees::finish_drops;
use crate::{Block, Device, DriverError, Error, Identity, MemoryKind, MemoryResource, Result, Stream, Usage};

/// The driver's stream-ordered pool, through `cuMemAllocFromPoolAsync`.
///
/// During a capture it gives real memory that the graph keeps, like every resource, and adds no allocation nodes.
#[derive(Clone, Debug)]
pub struct AsyncResource(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    device: Device,
    pool: RawPool,
    is_ours: bool,
    /// Stands in where the caller's stream cannot be given to the driver.
    side_stream: Stream,
    tally: Arc<Tally>,
    /// The timelines on which the driver may have allocations or frees pending, by id.
    timelines: DashMap<u64, Timeline>,
    last_noted: AtomicU64,
    prune_above: AtomicUsize,
}

impl AsyncResource {
    /// A new driver pool, which keeps its memory across synchronisations until it is trimmed or dropped.
    ///
    /// # Errors
    /// If the device has no driver pools.
    pub fn new(device: &Device) -> Result<Self> {
        Self::over(device, true, || device.driver().pool_create(None))
    }

    /// Makes such a pool the device's current one, for as long as the device lives or until another is made so.
    ///
    /// Plain `cudaMallocAsync` calls, and so cudarc and candle, then keep their memory too, and the result reports and
    /// trims it. Drivers from CUDA 12.2 on hold it to `max` bytes, which they round up to their chunk of 32 MiB.
    pub fn install(device: &Device, max: Option<usize>) -> Result<Self> {
        let state = DeviceState::of(device);
        let resource = Self::over(&state.device, true, || device.driver().pool_create(max))?;
        // SAFETY: the pool is new and this device's. If it is destroyed, the driver goes back to its default.
        unsafe { device.driver().pool_make_current(resource.0.pool) }?;
        *state.installed_pool.lock() = Some(resource.clone());
        Ok(resource)
    }

    /// Borrows the device's current pool, which plain `cudaMallocAsync` calls use, and changes none of its settings.
    ///
    /// # Safety
    /// That pool is not destroyed while this resource or any of its blocks lives. The device's default pool never is.
    pub unsafe fn borrow_current(device: &Device) -> Result<Self> {
        Self::over(device, false, || device.driver().pool_current())
    }

    /// Borrows a pool, and changes none of its settings.
    ///
    /// # Safety
    /// `pool` is a pool of `device`'s memory that is not destroyed while this resource or any of its blocks lives.
    pub unsafe fn borrow(device: &Device, pool: CUmemoryPool) -> Result<Self> {
        Self::over(device, false, || Ok(RawPool::new(pool)))
    }

    fn over(device: &Device, is_ours: bool, pool: impl FnOnce() -> Result<RawPool, DriverError>) -> Result<Self> {
        if !device.info().capabilities.driver_pools {
            return Err(DriverError::Unsupported("driver pools").into());
        }
        Ok(Self(Arc::new(Shared {
            side_stream: device.new_stream()?,
            pool: pool()?,
            device: device.clone(),
            is_ours,
            tally: Arc::default(),
            timelines: DashMap::new(),
            last_noted: AtomicU64::new(0),
            prune_above: AtomicUsize::new(64),
        })))
    }
}

impl Shared {
    fn side(&self) -> Result<&RawStream, DriverError> {
        self.side_stream.raw_for(&self.device, "allocating")
    }

    fn pool_usage(&self) -> PoolUsage {
        // SAFETY: the pool lives as long as `self`.
        unsafe { self.device.driver().pool_usage(self.pool) }.unwrap_or_default()
    }

    #[inline]
    fn note_use_of(&self, stream: &Stream) {
        let id = stream.uncaptured_key().id;
        if self.last_noted.load(Ordering::Acquire) == id {
            return;
        }
        if !self.timelines.contains_key(&id) {
            self.timelines.insert(id, stream.uncaptured_timeline());
            stream.device().into_iter().for_each(|device| self.tally.note_device(device));
            if self.timelines.len() > self.prune_above.load(Ordering::Relaxed) {
                self.timelines
                    .retain(|_, timeline| !(timeline.has_ended() && timeline.late_fence().query() == Ok(true)));
                self.prune_above.store(64 + 2 * self.timelines.len(), Ordering::Relaxed);
            }
        }
        self.last_noted.store(id, Ordering::Release);
    }
}

// SAFETY: the driver orders blocks on the caller's stream. Where it cannot, the host waits for the allocation, and
// the free is put off until the block's work and its graph are done.
unsafe impl MemoryResource for AsyncResource {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Device(self.0.device.ordinal() as u32)
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        if layout.size() == 0 {
            return Ok(Block::empty(layout, self.kind()));
        }
        check_alignment("async", layout.align())?;
        let Shared { device, pool, side_stream, .. } = &*self.0;
        let allocate_on = |stream: &Stream| {
            let raw = stream.raw_for(device, "allocating")?;
            let refusal = || Error::out_of_memory(self.name(), layout.size(), self.usage());
            // SAFETY: the pool lives as long as `self`, and the call is made unless capturing.
            let allocate = || unsafe { device.driver().pool_allocate(*pool, layout.size(), raw) };
            let address = with_retry(device, self.kind(), refusal, || stream.unless_capturing("allocating", allocate));
            address.map(|address| Block::new(address, layout, self.kind()))
        };
        match allocate_on(stream) {
            Err(Error::Driver(DriverError::Capturing(_) | DriverError::NoStream(_) | DriverError::ForeignStream)) => {}
            in_order => return in_order.inspect(|_| self.0.note_use_of(stream)),
        }
        let block = allocate_on(side_stream)?;
        if let Err(error) = side_stream.synchronize() {
            // SAFETY: nobody has seen the block.
            unsafe { self.deallocate(block, side_stream) };
            return Err(error.into());
        }
        note_capture(block.address(), stream);
        Ok(block)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if block.size() == 0 {
            return;
        }
        let graph = take_graph_fence(&block);
        let device = &self.0.device;
        // SAFETY: the caller's promise, and the call is made unless capturing.
        let free_in_order =
            || unsafe { device.driver().pool_free(block.address(), stream.raw_for(device, "freeing")?) };
        if graph.is_none() && stream.unless_capturing("freeing", free_in_order).is_ok() {
            return self.0.note_use_of(stream);
        }
        let shared = self.0.clone();
        // SAFETY: by the time of the call, nothing uses the block. Nobody else has the side stream, to capture it.
        let free = move |address| unsafe { shared.device.driver().pool_free(address, shared.side()?) };
        // Even a block that was never used is the driver's to free only after its allocation, on whichever stream.
        let allocations =
            self.0.timelines.iter().take_while(|_| stream.is_none()).map(|timeline| timeline.late_fence());
        let allocations: Vec<_> = allocations.collect();
        self.0
            .tally
            .free_later(block.size(), stream, graph.into_iter().chain(allocations), move || free(block.address()));
    }

    fn name(&self) -> &str {
        "async"
    }

    fn device(&self) -> Option<&Device> {
        Some(&self.0.device)
    }

    fn usage(&self) -> Usage {
        let PoolUsage { reserved, used } = self.0.pool_usage();
        let pending = self.0.tally.usage().pending.min(used);
        Usage { live: used - pending, pending, cached: reserved.saturating_sub(used), largest_free: 0 }
    }

    fn reserved_bytes(&self) -> usize {
        self.0.pool_usage().reserved
    }

    fn available(&self) -> Option<usize> {
        Some(self.0.device.free_memory().ok()? + self.usage().cached)
    }

    fn trim(&self) -> Result<usize> {
        let before = self.reserved_bytes();
        finish_drops(self);
        self.0.tally.finish_frees();
        self.0.side_stream.synchronize()?;
        let timelines: Vec<_> = self.0.timelines.iter().map(|timeline| timeline.clone()).collect();
        for timeline in timelines {
            match timeline.synchronize() {
                Err(DriverError::Capturing(_)) => {}
                waited => waited?,
            }
        }
        // SAFETY: the pool lives as long as `self`.
        unsafe { self.0.device.driver().pool_trim(self.0.pool) }?;
        Ok(before.saturating_sub(self.reserved_bytes()))
    }

    fn identity(&self) -> Identity {
        // The driver finds a block's pool by its address.
        Identity::shared("async", (self.0.device.driver().family(), self.0.device.ordinal()))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.is_ours
            // SAFETY: the pool is ours, and this is its last use. The driver keeps the memory of pending frees.
            && let Err(error) = unsafe { self.device.driver().pool_destroy(self.pool) }
        {
            tracing::error!(%error, "a driver pool could not be destroyed");
        }
    }
}
