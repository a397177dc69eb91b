use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::queue::Queue;
use crate::{Stream, StreamName};

/// Graphs that share their memory, as PyTorch's do with `pool=`. What one frees during its capture on a stream, a later
/// one may reuse on that stream, and all of it is kept until this and every one of the graphs are gone.
#[derive(Default)]
pub struct GraphFamily {
    token: Arc<()>,
    queues: Mutex<Vec<(StreamName, Arc<Queue>)>>,
}

impl GraphFamily {
    /// A family with no graph yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the capture that `stream` is in, if any, one of the family for the calls that are given this `stream` from
    /// now on.
    ///
    /// # Safety
    /// The family's graphs are of one device. They never run at the same time, and none needs the contents of a block to
    /// outlast a run of a graph that was captured after the block was freed.
    pub unsafe fn admit(&self, stream: &Stream) {
        let (Ok((device, raw)), Some(id)) = (stream.parts("capturing"), stream.capture_id()) else { return };
        let (name, mut queues) = (stream.name(), self.queues.lock());
        let index = queues.iter().position(|entry| entry.0 == name).unwrap_or_else(|| {
            queues.push((name, stream.with_queue(|queue| queue.of_graph(device.context(), &self.token))));
            queues.len() - 1
        });
        if stream.with_queue(|queue| queue.enter_capture(id, &queues[index].1)) {
            device.context().retain_in_capture(raw, id, self.token.clone());
        }
    }
}

impl fmt::Debug for GraphFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphFamily").finish_non_exhaustive()
    }
}
