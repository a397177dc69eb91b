//! The owners of timelines. A timeline ends, and its slot is reused, when its queue is dropped.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;

use parking_lot::Mutex;

use crate::RawStream;
use crate::capture_mark::Captures;
use crate::context::Context;
use crate::fence::Mark;
use crate::timeline::{State, Timeline, TimelineKey};

struct Keys {
    last_id: u64,
    slots_made: usize,
    free_slots: Vec<usize>,
}

static KEYS: Mutex<Keys> = Mutex::new(Keys { last_id: 0, slots_made: 0, free_slots: Vec::new() });

fn new_key() -> TimelineKey {
    let mut keys = KEYS.lock();
    keys.last_id += 1;
    let slot = keys.free_slots.pop().unwrap_or_else(|| {
        keys.slots_made += 1;
        keys.slots_made - 1
    });
    TimelineKey { slot, id: keys.last_id }
}

pub(crate) struct Queue {
    /// The timeline's key, one load closer to the pools' hot path.
    pub(crate) key: TimelineKey,
    pub(crate) timeline: Timeline,
    /// The latest capture on this queue, by the driver's number for it.
    capture: Mutex<Option<(u64, Arc<Queue>)>>,
    /// How often memres has begun a capture on it, or made it join one.
    pub(crate) captures_entered: AtomicU64,
    /// Those of them whose graphs may be alive. They are made when first needed.
    pub(crate) graphs: OnceLock<Arc<Captures>>,
}

thread_local! {
    static HOST: Queue = Queue::new(None, State::Host);
    static DEFAULT_STREAMS: RefCell<Vec<(Weak<Context>, Queue)>> = const { RefCell::new(Vec::new()) };
}

impl Queue {
    fn new(context: Option<&Arc<Context>>, state: State) -> Self {
        let key = new_key();
        let timeline = Timeline::new(key, context.cloned(), state);
        Self { key, timeline, capture: Mutex::new(None), captures_entered: AtomicU64::new(0), graphs: OnceLock::new() }
    }

    pub(crate) fn on_stream(context: &Arc<Context>, raw: RawStream) -> Self {
        Self::new(Some(context), State::Stream { raw, before_capture: None })
    }

    pub(crate) fn ended(context: &Arc<Context>, at: Mark) -> Self {
        Self::new(Some(context), State::Ended(at))
    }

    /// Visits the queue of this thread's host code.
    #[inline]
    pub(crate) fn with_host<T>(visit: impl Fn(&Queue) -> T) -> T {
        HOST.try_with(&visit).unwrap_or_else(|_| visit(&Self::new(None, State::Host)))
    }

    /// Visits the queue of this thread's default stream.
    #[inline]
    pub(crate) fn with_per_thread<T>(context: &Arc<Context>, visit: impl Fn(&Queue) -> T) -> T {
        let known = DEFAULT_STREAMS.try_with(|queues| {
            let queues = queues.borrow();
            queues.iter().find(|entry| entry.0.as_ptr() == Arc::as_ptr(context)).map(|entry| visit(&entry.1))
        });
        match known {
            Ok(Some(result)) => result,
            Ok(None) => Self::with_new_per_thread(context, &visit),
            // The thread is exiting. A queue for this one call is slow but right.
            Err(_) => visit(&Self::on_stream(context, RawStream::PER_THREAD)),
        }
    }

    #[cold]
    fn with_new_per_thread<T>(context: &Arc<Context>, visit: &dyn Fn(&Queue) -> T) -> T {
        let queue = Self::new(Some(context), State::PerThread(thread::current().id()));
        let result = visit(&queue);
        DEFAULT_STREAMS.with_borrow_mut(|queues| {
            // A queue that alone keeps its context alive belongs to a device that is gone.
            queues.retain(|entry| entry.0.strong_count() > 1);
            queues.push((Arc::downgrade(context), queue));
        });
        result
    }

    /// The timeline of the capture that `stream`, this queue's stream, is in; its own if that is void or over.
    #[cold]
    pub(crate) fn captured_timeline(&self, context: &Arc<Context>, stream: &RawStream) -> Timeline {
        let Some(id) = context.driver.capture_id(stream) else { return self.timeline.clone() };
        let mut capture = self.capture.lock();
        if let Some((_, queue)) = capture.as_ref().filter(|known| known.0 == id) {
            return queue.timeline.clone();
        }
        let graph = Arc::new(());
        if !context.retain_in_capture(stream, id, graph.clone()) {
            return self.timeline.clone();
        }
        capture.insert((id, self.of_graph(context, &graph))).1.timeline.clone()
    }

    /// The queue of work that is captured on this one, and may run for as long as `graph` lives.
    pub(crate) fn of_graph(&self, context: &Arc<Context>, graph: &Arc<()>) -> Arc<Self> {
        Arc::new(Self::new(Some(context), State::Graph { graph: Arc::downgrade(graph), base: self.timeline.clone() }))
    }

    /// Has the capture `id` go to `queue`. Returns whether it did not already.
    pub(crate) fn enter_capture(&self, id: u64, queue: &Arc<Self>) -> bool {
        let before = self.capture.lock().replace((id, queue.clone()));
        before.is_none_or(|before| before.0 != id || !Arc::ptr_eq(&before.1, queue))
    }

    /// Ends the timeline, unless nobody could ever ask.
    pub(crate) fn end(&mut self) {
        *self.capture.get_mut() = None;
        self.graphs.take();
        if self.timeline.is_watched() && !self.timeline.is_inherited() {
            self.timeline.end();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.end();
        if !self.timeline.is_inherited() {
            KEYS.lock().free_slots.push(self.key.slot);
        }
    }
}
