//! The threads that large copies and pinning share.
//!
//! The calling thread always works too, and a helper is sent only if one is idle. So nobody queues behind a long copy,
//! and helpers leave a job that has more than its share of them. Waking a thread takes long, so each sends for just
//! one more before it starts on a piece.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};

use memres_driver::Origin;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// More threads gain nothing on a PCIe link, and these leave room in the default staging memory for two more callers.
const MAX_THREADS: usize = 14;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS)));
static HELPERS: LazyLock<Option<(ThreadPool, Origin)>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().num_threads(*THREADS - 1).thread_name(|_| "memres-copy".into());
    (*THREADS > 1).then(|| builder.build().ok()).flatten().map(|pool| (pool, Origin::here()))
});
static JOBS: AtomicUsize = AtomicUsize::new(0);
static HELPERS_AT_WORK: AtomicUsize = AtomicUsize::new(0);

/// The most threads that work on one job.
pub(crate) fn size() -> usize {
    *THREADS
}

struct Job<'a> {
    count: usize,
    next: AtomicUsize,
    max_helpers: AtomicUsize,
    helpers: AtomicUsize,
    is_abandoned: AtomicBool,
    work: &'a (dyn Fn(&mut Share<'_>) + Sync),
}

impl Job<'_> {
    fn fair_helpers(&self) -> usize {
        (size() / JOBS.load(SeqCst).max(1)).saturating_sub(1).min(self.max_helpers.load(SeqCst))
    }

    /// Sends for one more helper, if the job needs one and one is idle.
    ///
    /// # Safety
    /// The job lives until every clone of `outcomes` has been dropped.
    unsafe fn recruit(&self, pool: &'static ThreadPool, outcomes: &Sender<std::thread::Result<()>>) {
        let is_needed = |helpers: usize| helpers < self.fair_helpers() && self.next.load(SeqCst) + helpers < self.count;
        if self.helpers.try_update(SeqCst, SeqCst, |helpers| is_needed(helpers).then_some(helpers + 1)).is_err() {
            return;
        }
        let one_more = |busy: usize| (busy + JOBS.load(SeqCst) < size()).then_some(busy + 1);
        if HELPERS_AT_WORK.try_update(SeqCst, SeqCst, one_more).is_err() {
            self.helpers.fetch_sub(1, SeqCst);
            return;
        }
        let (address, outcomes) = (std::ptr::from_ref(self).expose_provenance(), outcomes.clone());
        pool.spawn(move || {
            // SAFETY: the caller's promise, and a job is `Sync`.
            let job = unsafe { &*std::ptr::with_exposed_provenance::<Job<'_>>(address) };
            // SAFETY: the caller's promise covers clones of clones.
            let recruit = || unsafe { job.recruit(pool, &outcomes) };
            let mut share = Share { job, recruit: &recruit, is_helper: true, has_left: false };
            let outcome = catch_unwind(AssertUnwindSafe(|| (job.work)(&mut share)));
            job.helpers.fetch_sub(usize::from(!share.has_left), SeqCst);
            HELPERS_AT_WORK.fetch_sub(1, SeqCst);
            let _ = outcomes.send(outcome);
        });
    }
}

/// One thread's part of a job: the indices that it is to work on.
pub(crate) struct Share<'a> {
    job: &'a Job<'a>,
    recruit: &'a dyn Fn(),
    is_helper: bool,
    has_left: bool,
}

impl Share<'_> {
    pub(crate) fn is_helper(&self) -> bool {
        self.is_helper
    }

    /// Asks for no more helpers, because they would find nothing to work with.
    pub(crate) fn stop_recruiting(&self) {
        self.job.max_helpers.fetch_min(self.job.helpers.load(SeqCst).saturating_sub(1), SeqCst);
    }

    /// Hands out no more indices, to any thread.
    pub(crate) fn abandon(&self) {
        self.job.is_abandoned.store(true, SeqCst);
    }
}

impl Iterator for Share<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let job = self.job;
        if self.is_helper && !self.has_left {
            let one_fewer = |helpers: usize| (helpers > job.fair_helpers()).then(|| helpers - 1);
            self.has_left = job.helpers.try_update(SeqCst, SeqCst, one_fewer).is_ok();
        }
        if self.has_left || job.is_abandoned.load(SeqCst) {
            return None;
        }
        let index = Some(job.next.fetch_add(1, SeqCst)).filter(|&index| index < job.count)?;
        (self.recruit)();
        Some(index)
    }
}

/// Calls `work` on at most `threads` threads at a time, whose shares together are `0..count`.
pub(crate) fn run(count: usize, threads: usize, work: impl Fn(&mut Share<'_>) + Sync) {
    let max_helpers = AtomicUsize::new(threads.saturating_sub(1));
    let job = Job { count, next: 0.into(), max_helpers, helpers: 0.into(), is_abandoned: false.into(), work: &work };
    let lead = |recruit: &dyn Fn()| {
        catch_unwind(AssertUnwindSafe(|| work(&mut Share { job: &job, recruit, is_helper: false, has_left: false })))
    };
    JOBS.fetch_add(1, SeqCst);
    // A forked child has the pool, but none of its threads.
    let helpers = || HELPERS.as_ref().filter(|(_, origin)| !origin.is_inherited()).map(|(pool, _)| pool);
    let outcome = match (count > 1 && threads > 1).then(helpers).flatten() {
        // Not a rayon scope: on a thread of the caller's own pool, that would run the caller's other tasks as it waits.
        Some(pool) => {
            let (sender, outcomes) = mpsc::channel();
            // SAFETY: `lead` does not unwind, and the channel is then read until it has no sender left.
            let own = lead(&|| unsafe { job.recruit(pool, &sender) });
            drop(sender);
            outcomes.into_iter().collect::<Vec<_>>().into_iter().fold(own, Result::and)
        }
        None => lead(&|| {}),
    };
    JOBS.fetch_sub(1, SeqCst);
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
}

pub(crate) fn for_each(count: usize, work: impl Fn(usize) + Sync) {
    run(count, size(), |share| share.for_each(&work));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rival_jobs_each_get_every_index_once() {
        std::thread::scope(|scope| {
            for count in [0, 1, 2, 1000, 20_000] {
                scope.spawn(move || {
                    let seen: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    for_each(count, |index| _ = seen[index].fetch_add(1, SeqCst));
                    assert!(seen.iter().all(|times| times.load(SeqCst) == 1));
                });
            }
        });
    }
}
