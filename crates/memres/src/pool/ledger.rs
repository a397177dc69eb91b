//! The state that a pool's lanes share, under one lock that is taken before any lane's. Nothing here calls the driver.

use std::ops::Range;

use foldhash::HashMap;
use memres_driver::{Timeline, TimelineKey};
use smallvec::SmallVec;

use super::heap::Heap;
use super::lane::{ByZone, Freed, Lane, LaneGuard, Lanes, Zone};
use super::policy::{QUIET_SEALS, open_bound};
use super::rota::{Rota, TURN};
use super::space::Space;
use crate::{Fence, Usage};

/// One hint covers so many addresses, and the table repeats after so many hints.
const HINT_SPAN: usize = 128 << 10;
const OWNER_HINTS: usize = 1 << 16;
/// Every miss looks at every seal, so beyond this many, each new one takes in its timeline's last.
const MAX_SEPARATE_SEALS: usize = 64;

pub(super) type Fences = SmallVec<Fence, 8>;

/// Free memory that work before `fence` may still be using.
pub(super) struct Seal {
    pub(super) fence: Fence,
    /// These become clean.
    pub(super) ranges: SmallVec<Range<usize>, 4>,
    /// These go back to their owners, whose own earlier work on them may be pending too.
    pub(super) blocks: Vec<Freed>,
}

impl Seal {
    pub(super) fn new(fence: Fence) -> Self {
        Self { fence, ranges: SmallVec::new(), blocks: Vec::new() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.range_bytes() + self.blocks.iter().map(|block| block.len).sum::<usize>()
    }

    pub(super) fn range_bytes(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.blocks.is_empty()
    }
}

/// A timeline that has a lane.
pub(super) struct Tenant {
    pub(super) timeline: Timeline,
    pub(super) is_graph: bool,
    /// All the bytes that its large zone was ever given.
    pub(super) granted: usize,
    /// How many seals in a row it has made unasked while no other lane took large memory.
    quiet_seals: u32,
    /// Its own share of `Ledger::large_grants`, and the others' share at its last such seal.
    own_grants: usize,
    others_grants: usize,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// Whether the CPU can touch the memory. Lanes then hold only memory that is finished with.
    host_accessible: bool,
    pub(super) tenants: Vec<Tenant>,
    /// The index of each slot's tenant.
    tenant_of_slot: HashMap<usize, usize>,
    tenant_rota: Rota,
    pub(super) space: Space,
    /// Free memory that no work can be using.
    pub(super) clean: ByZone<Heap>,
    /// Oldest first.
    pub(super) seals: Vec<Seal>,
    seal_rota: Rota,
    /// Those added since all were last looked at, less those that have been swept.
    unpolled_seals: usize,
    /// The slot that the addresses near one were last granted to or found in, which saves asking every lane.
    owner_hints: Vec<u32>,
    large_grants: usize,
    /// Live blocks whose lane is gone, by address, with their length and that lane's last fence.
    pub(super) orphans: HashMap<usize, (usize, Fence)>,
    /// Free bytes that a thread has taken out while it calls the driver.
    pub(super) in_transit: usize,
    /// What the pool may hold before it moves free pages rather than take more.
    pub(super) lean_bound: usize,
    /// Whether upstream has refused memory, after which pages are small and growth is exact.
    pub(super) is_tight: bool,
}

impl Ledger {
    pub(super) fn new(host_accessible: bool) -> Self {
        Self { host_accessible, owner_hints: vec![0; OWNER_HINTS], ..Self::default() }
    }

    /// Locks the timeline's lane, which it first takes over if it has to.
    pub(super) fn lane<'a>(&mut self, lanes: &'a Lanes, timeline: &Timeline) -> LaneGuard<'a> {
        let key = timeline.key();
        let lane = lanes.lock(key.slot);
        if lane.timeline == key.id {
            return lane;
        }
        drop(lane);
        if let Some(&index) = self.tenant_of_slot.get(&key.slot) {
            self.retire(lanes, index);
        }
        let mut lane = lanes.lock(key.slot);
        lane.timeline = key.id;
        lane.reuses_at_once = !self.host_accessible || timeline.is_host();
        lane.seal_above = usize::MAX;
        drop(lane);
        let (timeline, is_graph) = (timeline.clone(), timeline.is_graph());
        self.tenant_of_slot.insert(key.slot, self.tenants.len());
        self.tenants.push(Tenant { timeline, is_graph, granted: 0, quiet_seals: 0, own_grants: 0, others_grants: 0 });
        match self.tenants.len() {
            1 => {}
            2 => (0..2).for_each(|index| self.make_eager(lanes, index)),
            count => self.make_eager(lanes, count - 1),
        }
        lanes.lock(key.slot)
    }

    pub(super) fn index_of(&self, key: TimelineKey) -> Option<usize> {
        self.tenant_of_slot.get(&key.slot).copied().filter(|&index| self.tenants[index].timeline.key() == key)
    }

    pub(super) fn tenants_in_turn(&mut self) -> impl Iterator<Item = usize> + use<> {
        self.tenant_rota.turn(self.tenants.len())
    }

    /// Makes a tenant hand in its large free ranges as they arise, because other lanes may have a use for them.
    pub(super) fn make_eager(&mut self, lanes: &Lanes, index: usize) {
        let tenant = &mut self.tenants[index];
        if !tenant.is_graph {
            tenant.quiet_seals = 0;
            lanes.lock(tenant.timeline.key().slot).seal_above = open_bound(self.space.total_held());
        }
    }

    /// Seals what a lane has too much of. While no other lane takes any, its bound grows, so that this gets ever rarer.
    pub(super) fn seal_surplus(&mut self, lanes: &Lanes, index: usize) -> bool {
        let tenant = &mut self.tenants[index];
        let others_grants = self.large_grants - tenant.own_grants;
        let is_quiet = std::mem::replace(&mut tenant.others_grants, others_grants) == others_grants;
        tenant.quiet_seals = if is_quiet { tenant.quiet_seals.saturating_add(1) } else { 0 };
        let (backs_off, bound) = (tenant.quiet_seals > QUIET_SEALS, open_bound(self.space.total_held()));
        self.seal(lanes, index, |lane, ranges| {
            if lane.has_surplus() {
                lane.seal_above = lane.seal_above.saturating_mul(1 + usize::from(backs_off)).max(bound);
                lane.heaps[Zone::Large].drain_free(ranges);
            }
        })
    }

    /// Empties a tenant's lane: its free memory is sealed, and its live blocks become orphans.
    pub(super) fn retire(&mut self, lanes: &Lanes, index: usize) {
        let timeline = self.tenants.swap_remove(index).timeline;
        self.tenant_of_slot.remove(&timeline.key().slot);
        self.tenant_of_slot.extend(self.tenants.get(index).map(|moved| (moved.timeline.key().slot, index)));
        let lane = std::mem::take(&mut *lanes.lock(timeline.key().slot));
        let mut seal = Seal::new(timeline.late_fence());
        for heap in &lane.heaps.0 {
            seal.ranges.extend(heap.free_ranges().map(|entry| entry.1));
            self.orphans.extend(heap.live_ranges().map(|block| (block.start, (block.len(), seal.fence.clone()))));
        }
        seal.blocks = lane.freed;
        self.add_seal(seal);
    }

    /// Returns whether any had ended.
    pub(super) fn retire_ended(&mut self, lanes: &Lanes) -> bool {
        let tenants = self.tenants.len();
        for index in (0..tenants).rev() {
            if self.tenants[index].timeline.has_ended() {
                self.retire(lanes, index);
            }
        }
        self.tenants.len() < tenants
    }

    /// Seals the ranges that `take` removes from a tenant's lane, and the blocks that were freed on it.
    /// Returns whether there was anything.
    pub(super) fn seal(
        &mut self,
        lanes: &Lanes,
        index: usize,
        take: impl FnOnce(&mut Lane, &mut SmallVec<Range<usize>, 4>),
    ) -> bool {
        let tenant = &self.tenants[index];
        if tenant.is_graph {
            // Nothing of it could be used before the graph is gone, and then it is retired.
            return false;
        }
        let mut lane = lanes.lock(tenant.timeline.key().slot);
        let mut ranges = SmallVec::new();
        take(&mut lane, &mut ranges);
        if ranges.is_empty() && lane.freed.is_empty() {
            return false;
        }
        lane.freed_bytes = 0;
        let mut seal = Seal { fence: tenant.timeline.late_fence(), ranges, blocks: std::mem::take(&mut lane.freed) };
        drop(lane);
        if self.host_accessible {
            seal.ranges.drain(..).for_each(|range| self.make_clean(range));
        }
        if self.seals.len() >= MAX_SEPARATE_SEALS
            && let Some(index) = self.seals.iter().rposition(|last| last.fence.timeline() == seal.fence.timeline())
        {
            // The new fence covers the older work too.
            let mut last = self.seals.remove(index);
            last.ranges.append(&mut seal.ranges);
            last.blocks.append(&mut seal.blocks);
            seal = Seal { fence: seal.fence, ..last };
        }
        self.add_seal(seal);
        true
    }

    pub(super) fn seal_everything(&mut self, lanes: &Lanes) {
        self.retire_ended(lanes);
        for index in 0..self.tenants.len() {
            self.seal(lanes, index, |lane, ranges| lane.heaps.0.iter_mut().for_each(|heap| heap.drain_free(ranges)));
        }
    }

    pub(super) fn add_seal(&mut self, seal: Seal) {
        if !seal.is_empty() {
            self.seals.push(seal);
            self.unpolled_seals += 1;
        }
    }

    /// Whether so many seals are new that a look at all of them is due, at a constant cost for each.
    pub(super) fn have_seals_piled_up(&self) -> bool {
        self.unpolled_seals > MAX_SEPARATE_SEALS.max(self.seals.len() / 2)
    }

    /// For a look at all of them.
    pub(super) fn sealed_fences(&mut self) -> Fences {
        self.unpolled_seals = 0;
        self.seals.iter().map(|seal| seal.fence.clone()).collect()
    }

    /// The fences to look at now. Each timeline's cost a driver call, so where those are many they take turns.
    pub(super) fn fences_in_turn(&mut self) -> Fences {
        if self.tenants.len() <= TURN && self.seals.len() <= MAX_SEPARATE_SEALS + TURN {
            return self.sealed_fences();
        }
        let in_turn = self.seal_rota.turn(self.seals.len()).map(|index| &self.seals[index].fence);
        let new = self.seals.iter().map(|seal| &seal.fence).filter(|fence| !fence.is_recorded());
        in_turn.filter(|fence| fence.is_recorded()).chain(new).cloned().collect()
    }

    /// Frees the memory of the seals that are known to be complete. Returns whether there were any.
    pub(super) fn sweep(&mut self, lanes: &Lanes) -> bool {
        let complete: SmallVec<Seal, 2> = self.seals.extract_if(.., |seal| seal.fence.is_known_complete()).collect();
        let any = !complete.is_empty();
        self.unpolled_seals = self.unpolled_seals.saturating_sub(complete.len());
        for seal in complete {
            seal.ranges.into_iter().for_each(|range| self.make_clean(range));
            self.return_to_owners(lanes, &seal.blocks);
        }
        any
    }

    /// Frees blocks whose freeing stream is finished with them, or has been waited for by their owner.
    pub(super) fn return_to_owners(&mut self, lanes: &Lanes, blocks: &[Freed]) {
        // Neighbours in the list mostly have the same owner.
        let mut last_owner: Option<LaneGuard<'_>> = None;
        for block in blocks {
            let free_in = |lane: &mut LaneGuard<'_>| lane.heaps[Zone::of(block.len)].free(block.address);
            if last_owner.as_mut().is_some_and(free_in) {
                continue;
            }
            drop(last_owner.take());
            if self.free_orphan(block) {
                continue;
            }
            let hint = &mut self.owner_hints[block.address / HINT_SPAN % OWNER_HINTS];
            let slots = self.tenants.iter().map(|tenant| tenant.timeline.key().slot);
            last_owner = [*hint as usize].into_iter().chain(slots).find_map(|slot| {
                let mut lane = lanes.get(slot)?.lock();
                *hint = slot as u32;
                free_in(&mut lane).then_some(lane)
            });
            if last_owner.is_none() {
                tracing::error!(block.address, block.len, "a pool was given a block that is not live in it");
            }
        }
    }

    /// Returns whether it was one.
    fn free_orphan(&mut self, block: &Freed) -> bool {
        let Some((len, fence)) = self.orphans.remove(&block.address) else { return false };
        let range = block.address..block.address + len;
        if fence.is_known_complete() {
            self.make_clean(range);
        } else if let Some(seal) = self.seals.iter_mut().rfind(|seal| seal.fence == fence) {
            seal.ranges.push(range);
        } else {
            self.seals.push(Seal { ranges: [range].into_iter().collect(), ..Seal::new(fence) });
        }
        true
    }

    pub(super) fn make_clean(&mut self, range: Range<usize>) {
        let (region, zone) = self.space.home(range.start);
        self.clean[zone].insert(range, &region);
    }

    /// Gives `range`, which is in no heap or seal, to a zone of the timeline's lane.
    pub(super) fn grant(&mut self, lane: &mut Lane, timeline: &Timeline, zone: Zone, range: Range<usize>) {
        if zone == Zone::Large
            && let Some(index) = self.index_of(timeline.key())
        {
            let tenant = &mut self.tenants[index];
            tenant.granted = tenant.granted.saturating_add(range.len());
            tenant.own_grants += 1;
            self.large_grants += 1;
        }
        // A large range is for one block, at its start.
        let hinted = if zone == Zone::Large { range.start } else { range.end - 1 };
        for span in range.start / HINT_SPAN..=hinted / HINT_SPAN {
            self.owner_hints[span % OWNER_HINTS] = timeline.key().slot as u32;
        }
        let (region, _) = self.space.home(range.start);
        lane.heaps[zone].insert(range, &region);
    }

    pub(super) fn usage(&self, lanes: &Lanes) -> Usage {
        self.usage_with(lanes, Heap::largest_free)
    }

    /// The same without the largest free range, which is most of the work.
    pub(super) fn totals(&self, lanes: &Lanes) -> Usage {
        self.usage_with(lanes, |_| 0)
    }

    fn usage_with(&self, lanes: &Lanes, largest_free: impl Fn(&Heap) -> usize) -> Usage {
        let mut usage = Usage { pending: self.seals.iter().map(Seal::bytes).sum(), ..Usage::default() };
        let add_cached = |usage: &mut Usage, heap: &Heap| {
            usage.cached += heap.free_bytes();
            usage.largest_free = usage.largest_free.max(largest_free(heap));
        };
        self.clean.0.iter().for_each(|heap| add_cached(&mut usage, heap));
        for tenant in &self.tenants {
            let lane = lanes.lock(tenant.timeline.key().slot);
            usage.pending += lane.freed_bytes;
            for heap in &lane.heaps.0 {
                if tenant.is_graph { usage.pending += heap.free_bytes() } else { add_cached(&mut usage, heap) }
            }
        }
        usage.cached += self.in_transit;
        usage.live = self.space.total_held().saturating_sub(usage.cached + usage.pending);
        usage
    }

    /// Checks the heaps, and that every byte held is in exactly one place. No other thread may be using the pool.
    pub(super) fn validate(&self, lanes: &Lanes) -> Result<(), String> {
        let mut ranges: Vec<_> = self.seals.iter().flat_map(|seal| seal.ranges.iter().cloned()).collect();
        ranges.extend(self.orphans.iter().map(|(&address, (len, _))| address..address + len));
        for heap in &self.clean.0 {
            ranges.extend(heap.validate()?);
        }
        for tenant in &self.tenants {
            for heap in &lanes.lock(tenant.timeline.key().slot).heaps.0 {
                ranges.extend(heap.validate()?);
            }
        }
        let (found, held) = (ranges.iter().map(Range::len).sum::<usize>(), self.space.total_held());
        if found != held || self.in_transit != 0 {
            return Err(format!("the pool holds {held} bytes, but has {found} and {} in transit", self.in_transit));
        }
        ranges.extend(Zone::BOTH.into_iter().flat_map(|zone| self.space.vacancies(zone)));
        ranges.sort_by_key(|range| range.start);
        if let Some([this, next]) = ranges.array_windows().find(|[this, next]| this.end > next.start) {
            return Err(format!("{this:#x?} overlaps {next:#x?}"));
        }
        match ranges.iter().find(|range| range.end > self.space.home(range.start).0.end) {
            Some(range) => Err(format!("{range:#x?} leaves its region")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Device, DeviceResource, MemoryResource, Pool, Stream};

    #[test]
    fn the_validator_notices_memory_that_is_in_two_places_or_in_transit() {
        let pool = Pool::new(DeviceResource::new(&Device::simulated())).unwrap();
        let block = pool.allocate(crate::layout(256).unwrap(), &Stream::NONE).unwrap();
        pool.0.ledger.lock().in_transit += 1;
        assert!(pool.validate().is_err());
        pool.0.ledger.lock().in_transit -= 1;
        pool.validate().unwrap();
        pool.0.ledger.lock().orphans.insert(block.address(), (256, Stream::NONE.fence()));
        assert!(pool.validate().is_err());
    }
}
