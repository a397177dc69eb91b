//! The frees that dropped buffers and transfers have yet to make, and which no resource knows of.

use std::fmt;
use std::sync::{Arc, LazyLock};

use memres_driver::{Origin, push_pruning};
use parking_lot::Mutex;

use crate::buffer::Job;
use crate::device_state::DeviceState;
use crate::{Budget, Bump, Device, MemoryKind, MemoryResource};

/// The owners of the frees that wait for a fence. Sources use their addresses, which are never so low.
pub(crate) const DROPPED_BUFFER: usize = 0;
pub(crate) const DROPPED_TRANSFER: usize = 1;
/// Other threads may take the room and drop it again, for ever.
const MAX_ROUNDS: usize = 8;

/// Waits for all such frees that may be `resource`'s.
pub(crate) fn finish_drops(resource: &dyn MemoryResource) {
    LateFrees::of(resource.kind(), resource.device()).wait();
    finish_fenced_drops(resource);
}

fn finish_fenced_drops(resource: &dyn MemoryResource) {
    let Some(device) = resource.device() else { return };
    // A transfer cannot tell whose memory it owns, but that is the host's.
    if resource.kind().is_host_accessible() {
        device.finish_deferred(Some(DROPPED_TRANSFER));
    }
    device.finish_deferred(Some(DROPPED_BUFFER));
}

/// A free that waits for a transfer's thread, and so for no fence. Dropping it says that it has been, or never will be.
pub(crate) struct Promise(Job);

impl Promise {
    /// Tells the layers of `resource` that could refuse a request for lack of the block.
    pub(crate) fn to(resource: &dyn MemoryResource) -> Self {
        let promise = Self(Job::new());
        for layer in resource.layers() {
            LateFrees::of(layer.kind(), layer.device()).add(&promise);
            let Some(handle) = layer.handle() else { continue };
            handle.downcast_ref::<Budget>().inspect(|budget| budget.late_frees.add(&promise));
            handle.downcast_ref::<Bump>().inspect(|bump| bump.late_frees.add(&promise));
        }
        promise
    }

    /// The same where the resource is not known.
    pub(crate) fn of_pageable_memory() -> Self {
        let promise = Self(Job::new());
        LateFrees::of(MemoryKind::Host, None).add(&promise);
        promise
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.finish(Ok(()));
    }
}

/// The promises to one layer, or of one kind of memory.
#[derive(Default)]
pub(crate) struct LateFrees(Mutex<State>);

#[derive(Default)]
struct State {
    open: Vec<Job>,
    ever_made: u64,
}

impl LateFrees {
    /// Pageable memory is of no device, so the process has one list for it.
    pub(crate) fn of(kind: MemoryKind, device: Option<&Device>) -> Arc<Self> {
        static PAGEABLE: LazyLock<(Origin, Arc<LateFrees>)> = LazyLock::new(|| (Origin::here(), Arc::default()));
        let index = match kind {
            // A thread that the child does not have may hold its lock.
            MemoryKind::Host if PAGEABLE.0.is_inherited() => return Arc::default(),
            MemoryKind::Host => return PAGEABLE.1.clone(),
            MemoryKind::Pinned => 0,
            MemoryKind::Managed => 1,
            MemoryKind::Device(_) => 2,
        };
        device.map_or_else(Arc::default, |device| DeviceState::of(device).late_frees[index].clone())
    }

    fn add(&self, promise: &Promise) {
        let State { open, ever_made } = &mut *self.0.lock();
        push_pruning(open, promise.0.clone(), |earlier| !earlier.is_done());
        *ever_made += 1;
    }

    /// Waits for those that are open now, and returns how many had been made by then.
    ///
    /// A transfer takes only pinned memory, and none while it holds pinned memory up, so it never waits for itself here.
    pub(crate) fn wait(&self) -> u64 {
        let mut state = self.0.lock();
        state.open.retain(|promise| !promise.is_done());
        let (open, ever_made) = (state.open.clone(), state.ever_made);
        drop(state);
        // A user's drop may run on the very thread that has to keep them.
        open.iter().filter(|_| !Job::is_continuing_here()).for_each(Job::wait);
        ever_made
    }

    /// Repeats `attempt` behind the promises, while its error `is_shortage` and there are any that it has not waited for.
    pub(crate) fn retry<T, E>(
        &self,
        is_shortage: impl Fn(&E) -> bool,
        mut outcome: Result<T, E>,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut awaited = 0;
        for _ in 0..MAX_ROUNDS {
            if !outcome.as_ref().is_err_and(&is_shortage) || self.0.lock().ever_made == awaited {
                break;
            }
            awaited = self.wait();
            outcome = attempt();
        }
        outcome
    }

    /// The same for a layer over `upstream` that counts its own blocks, and so needs only the promises to itself.
    pub(crate) fn recount<T, E>(
        &self,
        upstream: &dyn MemoryResource,
        attempt: impl Fn() -> Result<T, E>,
    ) -> Result<T, E> {
        if upstream.kind() == MemoryKind::Host {
            Self::of(MemoryKind::Host, None).wait();
        }
        finish_fenced_drops(upstream);
        self.retry(|_| true, attempt(), attempt)
    }
}

impl fmt::Debug for LateFrees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LateFrees").finish_non_exhaustive()
    }
}
