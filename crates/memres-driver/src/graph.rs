use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::defer::{DROPPED_GRAPH, defer};
use crate::raw_stream::OwnCapture;
use crate::{Device, DriverError, Fence, RawGraph, Result, Stream, push_pruning};

/// What keeps a captured timeline going. The driver drops it some time after the graph's last run, which cannot be waited
/// for, so a [`Graph`] empties it first.
pub(crate) type Hold = Mutex<Option<Arc<()>>>;

/// Captured work that can be run again and again. Its memory is free once it is dropped and its runs are done.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    raw: RawGraph,
    holds: Vec<Weak<Hold>>,
    /// After the last run on each stream.
    runs: Mutex<Vec<Fence>>,
}

impl Graph {
    /// Queues one run on `stream`.
    ///
    /// # Errors
    /// [`DriverError::Capturing`] if `stream` is being captured.
    ///
    /// # Safety
    /// The run does not overlap any conflicting access to the memory that the graph uses, and that memory is still
    /// allocated. The graph itself keeps the containers that it uses, and blocks allocated or freed during its capture.
    /// The exception is a container under a guard from before the capture, if that guard is forgotten, or if its stream
    /// entered the capture through another runtime or another wrapper.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let raw = stream.raw_for(&self.device, "launching a graph")?;
        // SAFETY: the caller's promise.
        let launch = || unsafe { self.device.driver().graph_launch(&self.raw, raw) };
        let launched = stream.unless_capturing("launching a graph", || Ok(launch()))?;
        self.note_run(stream);
        launched
    }

    fn note_run(&self, stream: &Stream) {
        let mut runs = self.runs.lock();
        // Made under the lock, so that it never replaces a later one.
        let run = stream.uncaptured_timeline().fence();
        runs.retain(|earlier| earlier.timeline() != run.timeline());
        push_pruning(&mut runs, run, |earlier| earlier.query() != Ok(true));
    }
}

impl Stream {
    /// Captures the work that `queue_work` gives this stream, instead of running it.
    ///
    /// It first waits until no other thread is in a call on this stream, or is waiting for the whole device.
    ///
    /// A capture begun by other means, such as cudarc's `begin_capture`, is honoured as well.
    pub fn capture<T, E>(&self, queue_work: impl FnOnce() -> Result<T, E>) -> Result<(Graph, T), E>
    where
        E: From<DriverError>,
    {
        let (device, raw) = self.parts("capturing")?;
        device.context().origin.check()?;
        let (timeline, own) = (self.uncaptured_timeline(), OwnCapture::new(&device.context().captures));
        timeline.begin_capture(self)?;
        let id = self.capture_id();
        own.has_begun(id);
        device.context().own_holds.lock().extend(id.map(|id| (id, Vec::new())));
        self.note_capture();
        let outcome = panic::catch_unwind(AssertUnwindSafe(queue_work));
        let ended = timeline.end_capture(device.context(), raw);
        let holds = id.and_then(|id| device.context().own_holds.lock().remove(&id)).unwrap_or_default();
        let graph = ended.map(|raw| Graph { device: device.clone(), raw, holds, runs: Mutex::default() });
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok((graph?, value))
    }

    /// False if the stream may be in a capture that another thread is about to end through memres.
    #[doc(hidden)]
    pub fn keeps_its_capture(&self) -> bool {
        OwnCapture::is_not_another_threads(|| self.capture_id())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.device.context().origin.is_inherited() {
            return;
        }
        self.device.driver().graph_destroy(RawGraph(self.raw.0));
        let holds = std::mem::take(&mut self.holds);
        let let_go = move || holds.iter().filter_map(Weak::upgrade).for_each(|hold| *hold.lock() = None);
        defer(DROPPED_GRAPH, std::mem::take(self.runs.get_mut()), let_go);
    }
}
