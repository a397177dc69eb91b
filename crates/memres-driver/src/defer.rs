use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, ReentrantMutex, RwLock};

use crate::Fence;
use crate::context::Context;

/// The owner of the actions that end the timelines of dropped graphs, on which anyone's actions may depend.
pub(crate) const DROPPED_GRAPH: usize = usize::MAX;

/// Runs `action` once all `fences` are complete, or their device has failed for good: now if they are, else on some
/// thread later. `owner` names it for [`Device::finish_deferred`](crate::Device::finish_deferred).
pub fn defer(owner: usize, fences: Vec<Fence>, action: impl FnOnce() + Send + 'static) {
    if fences.iter().any(|fence| fence.timeline().is_inherited()) {
        return std::mem::forget(action);
    }
    Deferred { owner, fences, action: Box::new(action) }.advance();
}

fn is_over(fence: &Fence) -> bool {
    fence.query().unwrap_or_else(|error| error.is_fatal())
}

struct Deferred {
    owner: usize,
    fences: Vec<Fence>,
    action: Box<dyn FnOnce() + Send>,
}

impl Deferred {
    fn advance(mut self) {
        self.fences.retain(|fence| !is_over(fence));
        let next = self.fences.iter().find_map(|fence| Some((fence.timeline().context()?.clone(), fence.clone())));
        match next {
            Some((context, fence)) => Backlog::push(&context, fence, self),
            None => (self.action)(),
        }
    }
}

/// One device's deferred actions.
#[derive(Default)]
pub(crate) struct Backlog {
    waiting: Mutex<Waiting>,
    /// Actions that wait or run.
    len: AtomicUsize,
    /// Held while actions run, so that `finish` does not return while another thread is still at one.
    running: ReentrantMutex<()>,
}

#[derive(Default)]
struct Waiting {
    /// In order for each timeline, so that only the first of each needs a query.
    by_timeline: BTreeMap<u64, VecDeque<(Fence, Deferred)>>,
    has_watcher: bool,
}

impl Backlog {
    fn push(context: &Arc<Context>, fence: Fence, deferred: Deferred) {
        let mut waiting = context.backlog.waiting.lock();
        waiting.by_timeline.entry(fence.timeline().key().id).or_default().push_back((fence, deferred));
        context.backlog.len.fetch_add(1, Ordering::AcqRel);
        if context.driver.runs_unattended() && !waiting.has_watcher {
            let context = context.clone();
            // Without a thread, the next allocation or synchronisation runs the actions.
            waiting.has_watcher = thread::Builder::new().name("memres-frees".into()).spawn(|| watch(context)).is_ok();
        }
    }

    pub(crate) fn run_ready(&self) {
        // An action that frees comes back here, and would nest as deep as the backlog is long.
        if self.is_empty() || self.running.is_owned_by_current_thread() {
            return;
        }
        if let Some(_running) = self.running.try_lock() {
            self.run_while_locked();
        }
    }

    fn run_while_locked(&self) {
        let timelines: Vec<u64> = self.waiting.lock().by_timeline.keys().copied().collect();
        for timeline in timelines {
            while let Some(deferred) = self.pop_ready(timeline) {
                // An action may drop a user's value. Its panic is no concern of the call that happens to run it.
                let _ = catch_unwind(AssertUnwindSafe(|| deferred.advance()));
                self.len.fetch_sub(1, Ordering::AcqRel);
            }
        }
    }

    fn pop_ready(&self, timeline: u64) -> Option<Deferred> {
        let first = self.waiting.lock().by_timeline.get(&timeline)?.front()?.0.clone();
        if !is_over(&first) {
            return None;
        }
        let mut waiting = self.waiting.lock();
        let queue = waiting.by_timeline.get_mut(&timeline)?;
        let (_, deferred) = queue.pop_front()?;
        if queue.is_empty() {
            waiting.by_timeline.remove(&timeline);
        }
        Some(deferred)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len.load(Ordering::Acquire) == 0
    }

    pub(crate) fn finish(&self, owner: Option<usize>) {
        if self.is_empty() {
            return;
        }
        let waiting = self.waiting.lock();
        let entries = waiting.by_timeline.values().flatten().filter(|entry| owner.is_none_or(|id| id == entry.1.owner));
        let fences: Vec<Fence> = entries.flat_map(|entry| entry.1.fences.iter().cloned()).collect();
        drop(waiting);
        for fence in &fences {
            // What cannot be waited for stays deferred.
            let _ = fence.wait();
        }
        let _running = self.running.lock();
        self.run_while_locked();
    }
}

/// Set when the process exits, after which calling CUDA is undefined. Watchers hold it to read while they call.
static EXITING: RwLock<bool> = RwLock::new(false);

extern "C" fn stop_watchers() {
    // A watcher may be stuck in a free behind a stalled stream, which must not keep the process alive.
    if let Some(mut exiting) = EXITING.try_write_for(Duration::from_secs(2)) {
        *exiting = true;
    }
}

/// Runs deferred actions in a program that makes no further call, and ends when there are none.
fn watch(context: Arc<Context>) {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind. It is registered after the driver's own, so it
    // runs before them.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(stop_watchers) });
    let mut pause = Duration::from_micros(200);
    loop {
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
        let exiting = EXITING.read();
        if *exiting {
            return;
        }
        context.backlog.run_ready();
        let mut waiting = context.backlog.waiting.lock();
        if waiting.by_timeline.is_empty() {
            waiting.has_watcher = false;
            return;
        }
    }
}
