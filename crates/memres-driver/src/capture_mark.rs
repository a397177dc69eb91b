//! Finding out afterwards which graphs may have captured a stream's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::raw_stream::OwnCapture;
use crate::{Stream, Timeline, push_pruning};

/// How often any stream has entered a capture through memres.
static ENTRIES: AtomicU64 = AtomicU64::new(0);

/// One queue's captures, oldest first, each with the count of entries that it made.
pub(crate) type Graphs = Mutex<Vec<(u64, Timeline)>>;

/// A moment on one stream, relative to the captures that memres begins or joins. Any thread may ask about it.
#[derive(Debug)]
pub struct CaptureMark {
    entries: u64,
    /// For a thread's default stream, which other threads cannot name, and which ends with its thread.
    of_thread: Option<Arc<Graphs>>,
}

impl CaptureMark {
    /// This moment.
    #[inline]
    pub fn now(stream: &Stream) -> Self {
        let of_thread = (!stream.is_same_on_all_threads()).then(|| stream.graphs());
        Self { entries: ENTRIES.load(Ordering::SeqCst), of_thread }
    }

    /// True only if no stream has entered such a capture since. It makes no driver call.
    #[inline]
    pub fn is_current(&self) -> bool {
        !OwnCapture::is_any_going_on() && self.entries == ENTRIES.load(Ordering::SeqCst)
    }

    /// The capture that its `stream` is in, and those that it has entered through memres since.
    pub fn graphs_since(&self, stream: &Stream) -> Vec<Timeline> {
        // First, since a capture is noted only some time after it begins.
        let current = stream.timeline();
        let noted = self.of_thread.clone().unwrap_or_else(|| stream.graphs());
        let mut graphs: Vec<_> =
            noted.lock().iter().rev().take_while(|noted| noted.0 > self.entries).map(|noted| noted.1.clone()).collect();
        graphs.retain(|graph| *graph != current);
        graphs.push(current);
        graphs.retain(Timeline::is_graph);
        graphs
    }
}

impl Stream {
    fn graphs(&self) -> Arc<Graphs> {
        self.with_queue(|queue| queue.graphs.get_or_init(Arc::default).clone())
    }

    /// To be called when the stream has entered a capture, and before that ends.
    pub(crate) fn note_capture(&self) {
        let (graph, graphs) = (self.timeline(), self.graphs());
        let mut graphs = graphs.lock();
        graphs.pop_if(|(_, last)| *last == graph);
        let entries = ENTRIES.fetch_add(1, Ordering::SeqCst) + 1;
        push_pruning(&mut graphs, (entries, graph), |(_, earlier)| earlier.is_live_graph());
    }
}
