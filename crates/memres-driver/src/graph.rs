use std::panic::{self, AssertUnwindSafe};

use crate::raw_stream::OwnCapture;
use crate::{Device, DriverError, RawGraph, Result, Stream};

/// Captured work that can be run again and again. Memory that it uses goes back to its resource after it is dropped.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    raw: RawGraph,
}

impl Graph {
    /// Queues one run on `stream`.
    ///
    /// # Safety
    /// The run does not overlap any conflicting access to the memory that the graph uses, and memory that was
    /// neither allocated nor freed during the capture is still allocated.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let raw = stream.raw_for(&self.device, "launching a graph")?;
        // SAFETY: the caller's promise.
        unsafe { self.device.driver().graph_launch(&self.raw, raw) }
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
        own.has_begun(self.capture_id());
        self.note_capture();
        let outcome = panic::catch_unwind(AssertUnwindSafe(queue_work));
        let graph = timeline.end_capture(device.context(), raw).map(|raw| Graph { device: device.clone(), raw });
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
        if !self.device.context().origin.is_inherited() {
            self.device.driver().graph_destroy(RawGraph(self.raw.0));
        }
    }
}
