use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cudarc::driver::CudaContext;
use parking_lot::{Mutex, RwLock};

use crate::context::Context;
use crate::cuda::Cuda;
use crate::defer::DROPPED_GRAPH;
use crate::fence::Mark;
use crate::queue::Queue;
use crate::{Driver, DriverError, Fence, RawStream, Result, Stream};

/// The optional features of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Address space can be reserved, and pages mapped into it.
    pub virtual_memory: bool,
    /// The driver has stream-ordered pools.
    pub driver_pools: bool,
    /// Managed memory can be allocated.
    pub managed_memory: bool,
    /// Managed memory can be prefetched, and touched by the CPU while kernels run.
    pub prefetch: bool,
    /// The device can reach the memory of another.
    pub peer_access: bool,
}

impl Capabilities {
    /// Every feature.
    pub const ALL: Self =
        Self { virtual_memory: true, driver_pools: true, managed_memory: true, prefetch: true, peer_access: true };
}

/// The fixed properties of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name, or "simulated device".
    pub name: String,
    /// The device's number.
    pub ordinal: usize,
    /// Its memory, in bytes.
    pub total_memory: usize,
    /// The smallest page that can be mapped, in bytes.
    pub granularity: usize,
    /// The NUMA node that it is closest to, if the driver knows.
    pub numa_node: Option<u32>,
    /// What it supports.
    pub capabilities: Capabilities,
}

/// A GPU, real or [simulated](crate::sim). Clones are cheap and equal.
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    anchor: Option<Arc<Anchor>>,
}

/// Drops the attachment with the last handle from outside it, since the attachment has handles of its own.
struct Anchor(Arc<Shared>);

impl Drop for Anchor {
    fn drop(&mut self) {
        let attachment = self.0.attachment.write().take();
        drop(attachment);
    }
}

struct Shared {
    id: u64,
    legacy: Queue,
    context: Arc<Context>,
    attachment: RwLock<Option<Arc<dyn Any + Send + Sync>>>,
}

/// The CUDA devices in use, by context handle, so that each context has one `Device`.
static CUDA_DEVICES: Mutex<Vec<(usize, Weak<Anchor>)>> = Mutex::new(Vec::new());

impl Device {
    /// The primary context of CUDA device `ordinal`, which the CUDA runtime, PyTorch and cudarc share.
    ///
    /// # Errors
    /// If there is no driver or no such device. It never falls back to the simulated device.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::for_context(Cuda::primary_context(ordinal)?, ordinal, None)
    }

    /// How many CUDA devices there are.
    ///
    /// # Errors
    /// If there is no driver.
    pub fn cuda_count() -> Result<usize> {
        Cuda::device_count()
    }

    /// The ordinal of the CUDA device that another runtime has made current on this thread, if one has.
    pub fn cuda_current() -> Option<usize> {
        Cuda::current_ordinal()
    }

    fn for_context(handle: usize, ordinal: usize, owner: Option<Arc<CudaContext>>) -> Result<Self> {
        let mut known = CUDA_DEVICES.lock();
        known.retain(|(_, device)| device.strong_count() > 0);
        if let Some(device) = known.iter().filter(|entry| entry.0 == handle).find_map(|entry| entry.1.upgrade()) {
            return Ok(Self { shared: device.0.clone(), anchor: Some(device) });
        }
        let is_primary = owner.is_none();
        let device = Self::new(Box::new(Cuda::new(handle, ordinal, owner)?));
        known.extend(device.anchor.iter().map(|anchor| (handle, Arc::downgrade(anchor))));
        if is_primary {
            // Like the primary context, its `Device` lasts as long as the process.
            std::mem::forget(device.clone());
        }
        Ok(device)
    }

    pub(crate) fn new(driver: Box<dyn Driver>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, context) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Context::new(driver));
        let legacy = Queue::on_stream(&context, RawStream::LEGACY);
        let shared = Arc::new(Shared { id, legacy, context, attachment: RwLock::default() });
        Self { anchor: Some(Arc::new(Anchor(shared.clone()))), shared }
    }

    /// A number that only its clones share.
    #[doc(hidden)]
    #[inline]
    pub fn unique_id(&self) -> u64 {
        self.shared.id
    }

    /// The one value that the layer above keeps with the device. `make` gets a handle that is fit to keep in it.
    #[doc(hidden)]
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce(Device) -> T) -> Arc<T> {
        let known = |attachment: &Option<Arc<dyn Any + Send + Sync>>| attachment.clone()?.downcast().ok();
        if let Some(value) = known(&self.shared.attachment.read()) {
            return value;
        }
        let mut attachment = self.shared.attachment.write();
        known(&attachment).unwrap_or_else(|| {
            let value = Arc::new(make(Self { shared: self.shared.clone(), anchor: None }));
            *attachment = Some(value.clone());
            value
        })
    }

    /// The device's name, size and capabilities.
    pub fn info(&self) -> &DeviceInfo {
        self.driver().info()
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.info().ordinal
    }

    /// Bytes of device memory that are free now.
    pub fn free_memory(&self) -> Result<usize> {
        self.driver().free_memory()
    }

    /// Waits for all work on the device, and carries out the frees that were waiting for it.
    pub fn synchronize(&self) -> Result<()> {
        self.shared.context.synchronize()?;
        self.run_deferred();
        Ok(())
    }

    /// The same for the primary context of every other device that the process uses.
    #[doc(hidden)]
    pub fn synchronize_others(&self) -> Result<()> {
        // A wait for a simulated device covers its whole machine.
        let count = if self.simulator().is_some() { 0 } else { Self::cuda_count()? };
        let wait = |other| if Cuda::is_in_use(other)? { Self::cuda(other)?.synchronize() } else { Ok(()) };
        // A failed device runs nothing any more.
        let waits = (0..count).filter(|&other| other != self.ordinal()).map(wait);
        waits.filter(|waited| !waited.as_ref().is_err_and(DriverError::is_fatal)).collect()
    }

    /// The same for those and this one.
    #[doc(hidden)]
    pub fn synchronize_with_others(&self) -> Result<()> {
        self.synchronize_others().and_then(|()| self.synchronize())
    }

    /// A fence that only the next wait for all the device's work completes.
    #[doc(hidden)]
    pub fn fence_of_all(&self) -> Fence {
        Queue::ended(self.context(), Mark::whole_device(self.context())).timeline.fence()
    }

    /// Makes a stream that runs independently of all others.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::create(self)
    }

    /// The legacy default stream, which programs get when they name none.
    pub fn legacy_stream(&self) -> Stream {
        Stream::legacy(self)
    }

    /// The per-thread default stream: on each use, that of the calling thread.
    pub fn per_thread_stream(&self) -> Stream {
        Stream::per_thread(self)
    }

    /// Runs the [deferred](crate::defer) actions whose fences are complete.
    #[doc(hidden)]
    pub fn run_deferred(&self) {
        if !self.shared.context.origin.is_inherited() {
            self.shared.context.backlog.run_ready();
        }
    }

    /// To be called before an attempt that may need a deferred action, which another thread may run at any time.
    ///
    /// The result finishes those actions, and says whether there have been any, so that another attempt may succeed.
    #[doc(hidden)]
    pub fn watch_deferred(&self) -> impl FnOnce() -> bool {
        let backlog = &self.shared.context.backlog;
        let was_empty = backlog.is_empty();
        move || (!was_empty || !backlog.is_empty()).then(|| self.finish_deferred(None)).is_some()
    }

    /// Waits for the runs of dropped graphs, and then for the deferred actions of `owner`, or of everyone, except those
    /// that a live graph holds back.
    #[doc(hidden)]
    pub fn finish_deferred(&self, owner: Option<usize>) {
        if !self.shared.context.origin.is_inherited() {
            [Some(DROPPED_GRAPH), owner].into_iter().for_each(|owner| self.shared.context.backlog.finish(owner));
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn driver(&self) -> &dyn Driver {
        &*self.shared.context.driver
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.shared.context
    }

    #[inline]
    pub(crate) fn legacy_queue(&self) -> &Queue {
        &self.shared.legacy
    }
}

/// The device of a cudarc context, primary or not. It keeps the context alive.
impl TryFrom<Arc<CudaContext>> for Device {
    type Error = DriverError;

    fn try_from(context: Arc<CudaContext>) -> Result<Self> {
        if context.is_primary() {
            return Self::cuda(context.ordinal());
        }
        Self::for_context(context.cu_ctx() as usize, context.ordinal(), Some(context))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}: {})", self.ordinal(), self.info().name)
    }
}
