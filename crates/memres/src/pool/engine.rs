//! What `Pool` and `Arena` share: the hot path, trimming and teardown.

use std::alloc::Layout;
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use memres_driver::{Origin, TimelineKey};

use super::heap::GRAIN;
use super::lane::{Freed, Lanes, Zone};
use super::ledger::{Fences, Ledger};
use super::policy::Policy;
use crate::late_frees::finish_drops;
use crate::layer::keep_until_idle;
use crate::sync::{AtomicUsize, Mutex};
use crate::{Block, Fence, MemoryKind, MemoryResource, Result, Stream, Usage};

pub(super) struct Engine {
    pub(super) lanes: Lanes,
    pub(super) kind: MemoryKind,
    pub(super) origin: Origin,
    pub(super) policy: Policy,
    pub(super) upstream: Box<dyn MemoryResource>,
    pub(super) ledger: Mutex<Ledger>,
    /// Misses past clean memory, trims and extensions, so that a thread can tell whether others got in its way.
    pub(super) misses_begun: AtomicUsize,
    pub(super) misses_ended: AtomicUsize,
    /// The trims that are giving memory back now.
    pub(super) trims: AtomicUsize,
}

/// `size` in whole grains. A `Layout`'s size is at most `isize::MAX`, so this cannot overflow.
#[inline(always)]
pub(super) fn rounded(size: usize) -> usize {
    (size + (GRAIN - 1)) & !(GRAIN - 1)
}

impl Engine {
    pub(super) fn new(upstream: Box<dyn MemoryResource>, policy: Policy) -> Self {
        let kind = upstream.kind();
        Self {
            lanes: Lanes::default(),
            kind,
            origin: Origin::here(),
            policy,
            upstream,
            ledger: Mutex::new(Ledger::new(kind.is_host_accessible())),
            misses_begun: AtomicUsize::new(0),
            misses_ended: AtomicUsize::new(0),
            trims: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        let len = rounded(layout.size());
        if len != 0 && layout.align() <= GRAIN && !self.origin.is_inherited() {
            let key = stream.timeline_key();
            if let Some(lane) = self.lanes.get(key.slot) {
                let mut lane = lane.lock();
                if lane.timeline == key.id
                    && let Some(address) = lane.heaps[Zone::of(len)].allocate(len)
                {
                    return Ok(Block::new(address, layout, self.kind));
                }
            }
        }
        self.allocate_slowly(layout, stream).map(|address| Block::new(address, layout, self.kind))
    }

    #[inline(always)]
    pub(super) fn deallocate(&self, block: Block, stream: &Stream) {
        let freed = Freed { address: block.address(), len: rounded(block.size()) };
        if freed.len == 0 || self.origin.is_inherited() {
            return;
        }
        let key = stream.timeline_key();
        let must_seal = match self.lanes.get(key.slot).map(|lane| lane.lock()).filter(|lane| lane.timeline == key.id) {
            Some(mut lane) => lane.free(freed),
            None => self.free_on_new_lane(freed, stream),
        };
        if must_seal {
            self.seal_unasked(key);
        }
    }

    #[cold]
    fn free_on_new_lane(&self, freed: Freed, stream: &Stream) -> bool {
        let timeline = stream.timeline();
        self.ledger.lock().lane(&self.lanes, &timeline).free(freed)
    }

    /// Seals now what others may want later: on a busy stream, an event recorded only then would not be complete.
    #[cold]
    fn seal_unasked(&self, key: TimelineKey) {
        let Some(mut ledger) = self.ledger.try_lock() else {
            // Threads that meet here call so often that their time is worth more than the memory.
            let mut lane = self.lanes.lock(key.slot);
            return lane.seal_above = lane.seal_above.saturating_mul(2);
        };
        let sealed = ledger.index_of(key).is_some_and(|index| ledger.seal_surplus(&self.lanes, index));
        let fence = ledger.seals.last().filter(|_| sealed).map(|seal| seal.fence.clone());
        drop(ledger);
        if fence.is_some_and(|fence| fence.query() == Ok(true)) {
            self.ledger.lock().sweep(&self.lanes);
        } else if sealed && self.kind.is_host_accessible() {
            // All frees of such memory are sealed. Nothing else looks at the older seals while clean memory lasts.
            self.poll_in_turn();
        }
    }

    pub(super) fn sealed_fences(&self) -> Fences {
        self.ledger.lock().sealed_fences()
    }

    /// Records the new seals, and frees the memory of those that are complete. Returns whether there were any.
    pub(super) fn poll(&self) -> bool {
        self.poll_fences(self.sealed_fences())
    }

    /// The same with a bounded number of queries, for where overlooking a complete seal costs only memory.
    pub(super) fn poll_in_turn(&self) -> bool {
        let fences = self.ledger.lock().fences_in_turn();
        self.poll_fences(fences)
    }

    fn poll_fences(&self, mut fences: Fences) -> bool {
        if fences.is_empty() {
            return false;
        }
        fences.sort_by_key(|fence| fence.timeline().key().id);
        for on_one_timeline in fences.chunk_by(|a, b| a.timeline() == b.timeline()) {
            // A fence that cannot be asked stays pending; whoever must wait for it gets the error.
            let first_pending = on_one_timeline.iter().position(|fence| fence.query() != Ok(true));
            on_one_timeline.iter().skip(first_pending.map_or(usize::MAX, |index| index + 1)).for_each(Fence::record);
        }
        self.ledger.lock().sweep(&self.lanes)
    }

    /// Makes all free memory clean that is finished with, and seals the rest.
    pub(super) fn settle(&self) {
        // A block from another stream passes two fences: that stream's, and its owner's. Other threads may go on
        // freeing for ever, so the rounds are bounded.
        for _ in 0..64 {
            self.ledger.lock().seal_everything(&self.lanes);
            if !self.poll() {
                break;
            }
        }
    }

    pub(super) fn usage(&self) -> Usage {
        self.ledger.lock().retire_ended(&self.lanes);
        self.poll();
        self.ledger.lock().usage(&self.lanes)
    }

    /// Waits for pending frees. A pool then gives back every page and slab that holds no live block.
    pub(super) fn trim(&self) -> Result<usize> {
        self.origin.check()?;
        let before = self.upstream.reserved_bytes();
        finish_drops(&*self.upstream);
        self.settle();
        for _ in 0..2 {
            for fence in self.sealed_fences() {
                match fence.wait() {
                    Err(crate::DriverError::Capturing(_)) => {}
                    other => other?,
                }
            }
            self.settle();
        }
        if !self.policy.grows {
            return Ok(0);
        }
        self.trims.fetch_add(1, Ordering::SeqCst);
        let trimming = DropGuard::new(&self.trims, |trims| _ = trims.fetch_sub(1, Ordering::SeqCst));
        let released = self.with_memory_in_hand(|| self.release(0..=usize::MAX))?;
        drop(trimming);
        self.unreserve();
        // What we release to another pool, that one releases too, and a layer beneath may have padded it.
        Ok(released.max(self.upstream.trim()?).max(before.saturating_sub(self.upstream.reserved_bytes())))
    }

    /// Keeps the engine until no work can be using its memory.
    pub(super) fn close(self: &Arc<Self>) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let mut ledger = self.ledger.lock();
        let has_live_blocks = ledger.usage(&self.lanes).live > 0;
        let mut fences: Vec<_> = ledger.tenants.iter().map(|tenant| tenant.timeline.late_fence()).collect();
        fences.extend(ledger.seals.drain(..).map(|seal| seal.fence));
        fences.extend(ledger.orphans.drain().map(|(_, (_, fence))| fence));
        drop(ledger);
        keep_until_idle(self.clone(), fences, self.upstream.device().filter(|_| has_live_blocks));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let mut units = Vec::new();
        let ledger = self.ledger.get_mut();
        for region in ledger.space.regions().collect::<Vec<_>>() {
            ledger.space.take_units(region, &mut units);
        }
        if let Err(error) = self.give_back(units) {
            tracing::error!(%error, "a pool could not give all of its memory back");
        }
        self.unreserve();
    }
}
