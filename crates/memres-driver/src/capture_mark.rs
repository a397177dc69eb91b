//! Finding out afterwards which graphs may have captured a stream's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::raw_stream::OwnCapture;
use crate::{Stream, Timeline, push_pruning};

/// How often any stream has entered a capture through memres.
static ENTRIES: AtomicU64 = AtomicU64::new(0);

/// One stream's part in one capture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capture {
    /// Where its work goes. The captures of a family share this.
    pub graph: Timeline,
    /// Where the stream's work goes outside captures.
    pub base: Timeline,
    id: Option<u64>,
}

impl Capture {
    /// That of `stream` on this thread, whose timeline is `timeline`.
    #[inline]
    pub fn of(stream: &Stream, timeline: &Timeline) -> Option<Self> {
        let capture = || Self { graph: timeline.clone(), base: stream.uncaptured_timeline(), id: stream.capture_id() };
        timeline.is_graph().then(capture)
    }

    /// Whether `stream` is in the same capture now.
    pub fn includes(&self, stream: &Stream) -> bool {
        self.id.is_some() && self.id == stream.capture_id()
    }
}

/// One queue's, oldest first, each with the count of entries that it made.
pub(crate) type Captures = Mutex<Vec<(u64, Capture)>>;

/// A moment on one stream, relative to the captures that memres begins or joins. Any thread may ask about it.
#[derive(Debug)]
pub struct CaptureMark {
    entries: u64,
    /// For a thread's default stream, which other threads cannot name, and which ends with its thread.
    of_thread: Option<Arc<Captures>>,
}

impl CaptureMark {
    /// This moment.
    #[inline]
    pub fn now(stream: &Stream) -> Self {
        let of_thread = (!stream.is_same_on_all_threads()).then(|| stream.captures());
        Self { entries: ENTRIES.load(Ordering::SeqCst), of_thread }
    }

    /// True only if no stream has entered such a capture since. It makes no driver call.
    #[inline]
    pub fn is_current(&self) -> bool {
        !OwnCapture::is_any_going_on() && self.entries == ENTRIES.load(Ordering::SeqCst)
    }

    /// The capture that its `stream` is in, and those that it has entered through memres since, on either thread.
    pub fn captures_since(&self, stream: &Stream) -> Vec<Capture> {
        // First, since a capture is noted only some time after it begins.
        let current = Capture::of(stream, &stream.timeline());
        let (here, mut since) = (stream.captures(), Vec::new());
        for noted in self.of_thread.iter().filter(|first| !Arc::ptr_eq(first, &here)).chain([&here]) {
            since.extend(
                noted.lock().iter().rev().take_while(|noted| noted.0 > self.entries).map(|noted| noted.1.clone()),
            );
        }
        since.retain(|capture| Some(capture) != current.as_ref());
        since.extend(current);
        since
    }
}

impl Stream {
    fn captures(&self) -> Arc<Captures> {
        self.with_queue(|queue| queue.graphs.get_or_init(Arc::default).clone())
    }

    /// To be called when the stream has entered a capture, and before that ends.
    pub(crate) fn note_capture(&self) {
        let Some(capture) = Capture::of(self, &self.timeline()) else { return };
        let captures = self.captures();
        let mut captures = captures.lock();
        captures.pop_if(|(_, last)| last.graph == capture.graph);
        let entries = ENTRIES.fetch_add(1, Ordering::SeqCst) + 1;
        push_pruning(&mut captures, (entries, capture), |(_, earlier)| earlier.graph.is_live_graph());
    }
}
