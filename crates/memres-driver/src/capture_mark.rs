//! Finding out afterwards which graphs may have captured a stream's work.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::raw_stream::OwnCapture;
use crate::{Stream, Timeline, push_pruning};

/// How often any stream has entered a capture through memres.
static ENTRIES: AtomicU64 = AtomicU64::new(0);

/// A moment, relative to the captures that memres begins or joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CaptureMark(u64);

impl CaptureMark {
    /// This moment.
    #[inline]
    pub fn now() -> Self {
        Self(ENTRIES.load(Ordering::SeqCst))
    }

    /// True only if no stream has entered such a capture since. It makes no driver call.
    #[inline]
    pub fn is_current(self) -> bool {
        !OwnCapture::is_any_going_on() && self == Self::now()
    }
}

impl Stream {
    /// To be called when the stream has entered a capture, and before that ends.
    pub(crate) fn note_capture(&self) {
        let graph = self.timeline();
        self.with_queue(|queue| {
            let mut graphs = queue.graphs.lock();
            graphs.pop_if(|(_, last)| *last == graph);
            let entered = CaptureMark(ENTRIES.fetch_add(1, Ordering::SeqCst) + 1);
            push_pruning(&mut graphs, (entered, graph.clone()), |(_, earlier)| earlier.is_live_graph());
        });
    }

    /// The capture that the stream is in, and those that it has entered through memres since `mark`.
    #[doc(hidden)]
    pub fn graphs_since(&self, mark: CaptureMark) -> Vec<Timeline> {
        // First, since a capture is noted only some time after it begins.
        let current = self.timeline();
        let mut graphs: Vec<_> = self.with_queue(|queue| {
            queue.graphs.lock().iter().rev().take_while(|noted| noted.0 > mark).map(|noted| noted.1.clone()).collect()
        });
        graphs.retain(|graph| *graph != current);
        graphs.push(current);
        graphs.retain(Timeline::is_graph);
        graphs
    }
}
