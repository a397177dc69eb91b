//! What every source does alike: it counts its bytes, and puts a free off until the block's work is done.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use memres_driver::Timeline;
use parking_lot::Mutex;

use crate::late_frees::{LateFrees, finish_drops};
use crate::{Block, Device, DriverError, Error, Fence, MIN_ALIGN, MemoryKind, MemoryResource, Result, Stream, Usage};

/// The blocks that were allocated during a capture, by address. Any equal source may be the one to free them.
static IN_GRAPHS: LazyLock<DashMap<usize, Timeline>> = LazyLock::new(DashMap::new);
static BLOCKS_IN_GRAPHS: AtomicUsize = AtomicUsize::new(0);

/// Keeps a new block for the graph, if `stream` is being captured.
pub(super) fn note_capture(address: usize, stream: &Stream) {
    if stream.is_capturing() {
        BLOCKS_IN_GRAPHS.fetch_add(1, Ordering::AcqRel);
        IN_GRAPHS.insert(address, stream.timeline());
    }
}

/// The fence of the graph that the block was allocated for, which is forgotten.
pub(super) fn take_graph_fence(block: &Block) -> Option<Fence> {
    if BLOCKS_IN_GRAPHS.load(Ordering::Acquire) == 0 {
        return None;
    }
    let (_, timeline) = IN_GRAPHS.remove(&block.address())?;
    BLOCKS_IN_GRAPHS.fetch_sub(1, Ordering::AcqRel);
    Some(timeline.late_fence())
}

pub(super) fn check_alignment(resource: &'static str, requested: usize) -> Result<()> {
    if requested > MIN_ALIGN { Err(Error::Alignment { resource, requested, max: MIN_ALIGN }) } else { Ok(()) }
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Signed, because a block may be freed through an equal source.
    live: AtomicIsize,
    pending: AtomicUsize,
    /// The devices on whose streams frees have had to wait.
    devices: Mutex<Vec<Device>>,
}

impl Tally {
    pub(super) fn add(&self, bytes: usize) {
        self.live.fetch_add(bytes as isize, Ordering::Relaxed);
    }

    pub(super) fn subtract(&self, bytes: usize) {
        self.live.fetch_sub(bytes as isize, Ordering::Relaxed);
    }

    pub(super) fn usage(&self) -> Usage {
        let live = self.live.load(Ordering::Relaxed).max(0) as usize;
        Usage { live, pending: self.pending.load(Ordering::Acquire), ..Usage::default() }
    }

    /// Calls `free` once the work on `stream` is done and `others` are complete.
    pub(super) fn free_later(
        self: &Arc<Self>,
        bytes: usize,
        stream: &Stream,
        others: impl IntoIterator<Item = Fence>,
        free: impl FnOnce() -> Result<(), DriverError> + Send + 'static,
    ) {
        self.pending.fetch_add(bytes, Ordering::AcqRel);
        // Asking is cheaper than an event.
        let own = (stream.is_idle() != Ok(true)).then(|| stream.timeline().late_fence());
        let fences = others.into_iter().chain(own).collect();
        if let Some(device) = stream.device() {
            self.note_device(device);
        }
        let tally = self.clone();
        memres_driver::defer(self.owner(), fences, move || {
            if let Err(error) = free() {
                tracing::error!(%error, bytes, "the driver did not take a block back");
            }
            tally.pending.fetch_sub(bytes, Ordering::AcqRel);
        });
    }

    /// Notes a device whose streams frees may have to wait for.
    pub(super) fn note_device(&self, device: &Device) {
        let mut devices = self.devices.lock();
        if !devices.contains(device) {
            devices.push(device.clone());
        }
    }

    /// Waits for the pending frees, and returns their size.
    pub(super) fn finish_frees(self: &Arc<Self>) -> usize {
        let before = self.pending.load(Ordering::Acquire);
        let devices = self.devices.lock().clone();
        for device in devices {
            device.finish_deferred(Some(self.owner()));
        }
        before.saturating_sub(self.pending.load(Ordering::Acquire))
    }

    /// The whole trim of `source`, whose tally this is, if it keeps nothing for reuse.
    pub(super) fn trim(self: &Arc<Self>, source: &dyn MemoryResource) -> usize {
        let before = self.usage().held();
        finish_drops(source);
        self.finish_frees().max(before.saturating_sub(self.usage().held()))
    }

    fn owner(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }
}

/// Makes a driver call that takes memory. If there is none, it tries again after everyone's pending frees.
pub(super) fn with_retry<T>(
    device: &Device,
    kind: MemoryKind,
    refusal: impl FnOnce() -> Error,
    call: impl Fn() -> Result<T, DriverError>,
) -> Result<T> {
    device.run_deferred();
    let after_deferred = || {
        let finish_deferred = device.watch_deferred();
        call().or_else(|error| if error.is_out_of_memory() && finish_deferred() { call() } else { Err(error) })
    };
    let mut outcome = after_deferred();
    if outcome.as_ref().is_err_and(DriverError::is_out_of_memory) {
        outcome = LateFrees::of(kind, Some(device)).retry(DriverError::is_out_of_memory, outcome, after_deferred);
    }
    outcome.map_err(|error| if error.is_out_of_memory() { refusal() } else { error.into() })
}
