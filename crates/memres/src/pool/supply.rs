//! Getting memory from upstream and giving it back. No lock is held across a call to upstream.

use std::alloc::Layout;
use std::ops::{Range, RangeInclusive};

use rangemap::RangeSet;
use smallvec::SmallVec;

use super::claim::{Allowed, Claim};
use super::engine::{Engine, rounded};
use super::heap::GRAIN;
use super::lane::Zone;
use super::miss::Request;
use super::policy::{growth_step, lean_bound, page_size, slab_size};
use super::space::{Backing, Region, Unit};
use crate::{Block, Pages, Result, Stream};

impl Engine {
    /// Serves the request with as little new memory as it can. With `spare`, it first gives back what upstream lacks
    /// for that and up to `spare` bytes more, which is how free pages move to where they are needed.
    pub(super) fn grow(&self, request: &Request, waits: bool, spare: Option<usize>) -> Result<usize> {
        if let Some((pages, granule)) = self.upstream.pages().zip(self.policy.granule) {
            if waits && let Some(address) = self.take_back_blocks(request)? {
                return Ok(address);
            }
            match self.grow_by_pages(request, pages, granule, waits, spare) {
                Ok(None) => {}
                // A limit may leave room for the block but not for whole pages.
                Err(error) if error.is_out_of_memory() && spare == Some(usize::MAX) => {
                    return self.grow_by_slab(request, spare).map_err(|_| error);
                }
                outcome => return outcome?.ok_or_else(|| self.refusal()),
            }
        } else if let Some(address) = self.take_pending(request, waits)? {
            return Ok(address);
        }
        self.grow_by_slab(request, spare)
    }

    /// Makes a block longer where it is, if the addresses after it are free or can be mapped.
    pub(super) fn grow_in_place(&self, block: &mut Block, new_size: usize, stream: &Stream) -> Option<()> {
        self.origin.check().ok()?;
        let layout = Layout::from_size_align(new_size, block.layout().align()).ok()?;
        let (len, new_len) = (rounded(block.size()), rounded(new_size));
        if new_len > len {
            let zone =
                Some(Zone::of(len)).filter(|&zone| zone == Zone::of(new_len) && new_len <= self.policy.capacity)?;
            let mut request = Request::new(crate::layout(new_len - len).ok()?, stream).ok()?;
            (request.zone, request.extends) = (zone, Some(block.address()..block.address() + len));
            self.with_memory_in_hand(|| self.extend(&request))?;
        }
        *block = Block::new(block.address(), layout, block.kind());
        Some(())
    }

    fn extend(&self, request: &Request) -> Option<usize> {
        let mut ledger = self.ledger.lock();
        let mut lane = ledger.lane(&self.lanes, &request.timeline);
        request.extends.as_ref().filter(|block| lane.heaps[request.zone].is_live(block.start))?;
        if let Some(address) = request.serve_from(&mut lane) {
            return Some(address);
        }
        // Moving the block is better than a wait for another stream, until memory runs short.
        let waits = ledger.is_tight && self.can_wait_on_stream(request);
        drop((lane, ledger));
        self.poll_in_turn();
        let Some((pages, granule)) = self.upstream.pages().zip(self.policy.granule) else {
            return self.take_pending(request, waits).ok()?;
        };
        let spares = [None, Some(usize::MAX)].into_iter();
        spares.map(|spare| self.grow_by_pages(request, pages, granule, waits, spare)).find_map(Result::ok)?
    }

    /// Gives none if there are no addresses to be had.
    fn grow_by_pages(
        &self,
        request: &Request,
        pages: &dyn Pages,
        granule: usize,
        waits: bool,
        spare: Option<usize>,
    ) -> Result<Option<usize>> {
        let (mut claim, step) = loop {
            let mut ledger = self.ledger.lock();
            let step = growth_step(ledger.space.held[request.zone], page_size(self.policy.offer, granule), granule);
            let step = if ledger.is_tight { granule } else { step };
            if let Some(claim) =
                ledger.claim(&self.lanes, request, request.want, Allowed { waits, granule: Some(step) })
            {
                break (claim, step);
            }
            drop(ledger);
            if request.extends.is_some() || !self.reserve(request, granule) {
                return Ok(None);
            }
        };
        if !claim.vacant.is_empty() {
            if spare.is_none() {
                self.stay_lean(request, claim.vacant_bytes());
            }
            let mapped = self.make_room(claim.vacant_bytes(), spare).and_then(|offer| {
                let page = if spare == Some(usize::MAX) { step } else { page_size(offer, granule) };
                self.map(&mut claim, pages, page)
            });
            if let Err(error) = mapped {
                self.ledger.lock().unclaim(claim);
                return Err(error);
            }
        }
        self.redeem(request, claim)
    }

    /// Streams that share a pool can scatter its free memory so that it grows again and again. Where it has become much
    /// larger than it ever needed to be, this makes up for `growth` with clean pages from elsewhere.
    fn stay_lean(&self, request: &Request, growth: usize) {
        let mut ledger = self.ledger.lock();
        let usage = ledger.totals(&self.lanes);
        ledger.lean_bound = ledger.lean_bound.max(lean_bound(usage.live + request.need, usage.pending));
        let excess = usage.held().saturating_sub(ledger.lean_bound).min(growth);
        if excess > 0 && !self.policy.shares_zones {
            // So that a pattern that needs the memory soon stops moving it.
            ledger.lean_bound += excess / 32;
            drop(ledger);
            // Pages that cannot be unmapped stay of use.
            let _ = self.release(0..=excess);
        }
    }

    /// Sees to it that `bytes`, which count as held already, fit under the maximum and, when memory is tight, upstream.
    /// Returns the memory on offer.
    fn make_room(&self, bytes: usize, spare: Option<usize>) -> Result<usize> {
        let (held, is_tight) = {
            let ledger = self.ledger.lock();
            (ledger.space.total_held(), ledger.is_tight)
        };
        let over_max = bytes.saturating_sub(self.policy.headroom(held - bytes));
        let available = (is_tight && self.policy.grows).then(|| self.upstream.available()).flatten();
        let offer =
            available.map_or(self.policy.offer, |more| more.saturating_add(held - bytes).min(self.policy.capacity));
        let lacking = |spare: usize| bytes.saturating_add(spare).saturating_sub(available.unwrap_or(usize::MAX));
        let least = over_max.max(lacking(0));
        let Some(spare) = spare else {
            if available.is_some() && offer.saturating_sub(held) > offer / 4 {
                self.ledger.lock().is_tight = false;
            }
            return if least == 0 { Ok(offer) } else { Err(self.refusal()) };
        };
        let most = if spare == usize::MAX { spare } else { least.max(lacking(spare)) };
        let released = self.release(least..=most)?;
        // The last try goes to upstream whatever it has said, since it may have pending frees of its own.
        if released >= least || (over_max == 0 && spare == usize::MAX) { Ok(offer) } else { Err(self.refusal()) }
    }

    /// Backs the claim's vacant parts: with whole pages, and one smaller page for the rest of each.
    fn map(&self, claim: &mut Claim, pages: &dyn Pages, page: usize) -> Result<()> {
        while let Some(vacant) = claim.vacant.last_mut() {
            let page = page.min(vacant.len());
            let run = vacant.start..vacant.end - vacant.len() % page;
            // SAFETY: the claim has these vacant addresses of our reservation to itself.
            unsafe { pages.map(run.start, page, run.len() / page) }?;
            vacant.start = run.end;
            claim.vacant.retain(|vacant| vacant.start < vacant.end);
            self.ledger.lock().space.add_pages(run.clone(), page);
            claim.parts.push((run, None));
        }
        Ok(())
    }

    /// Reserves addresses for the request's zone: plenty, so that remapping finds room, or else what the driver allows.
    fn reserve(&self, request: &Request, granule: usize) -> bool {
        let Some(device) = self.upstream.device() else { return false };
        let least = request.want.next_multiple_of(granule);
        let plenty = self.policy.offer.saturating_mul(if request.zone == Zone::Large { 4 } else { 1 }).min(1 << 44);
        let mut sizes = std::iter::successors(Some(plenty.max(least)), |&size| (size > least).then_some(size / 2));
        let reserved = sizes.find_map(|size| {
            let size = size.max(least).next_multiple_of(granule);
            device.driver().reserve(size).ok().map(|start| start..start + size)
        });
        let Some(range) = reserved else { return false };
        let backing = Backing::Reserved { vacant: RangeSet::from([range.clone()]) };
        self.ledger.lock().space.add(Region { range, zone: request.zone, backing });
        true
    }

    pub(super) fn unreserve(&self) {
        let empty = self.ledger.lock().space.take_empty_reservations();
        for (range, device) in empty.into_iter().filter_map(|range| Some((range, self.upstream.device()?))) {
            // SAFETY: it is one whole reservation of ours with no page in it, and the ledger has forgotten it.
            if let Err(error) = unsafe { device.driver().unreserve(range.start, range.len()) } {
                tracing::warn!(%error, "a pool could not give unused addresses back");
            }
        }
    }

    fn grow_by_slab(&self, request: &Request, spare: Option<usize>) -> Result<usize> {
        let preferred = {
            let ledger = self.ledger.lock();
            slab_size(request.want, ledger.space.held[request.zone])
                .min(self.policy.headroom(ledger.space.total_held()))
        };
        if spare.is_none() && preferred > request.need {
            match self.add_slab(request, preferred, None) {
                Err(error) if error.is_lack_of_room() => {}
                outcome => return outcome,
            }
        }
        self.add_slab(request, request.need, spare)
    }

    fn add_slab(&self, request: &Request, len: usize, spare: Option<usize>) -> Result<usize> {
        let zone = request.zone;
        {
            let mut ledger = self.ledger.lock();
            // Also keeps the sums from overflowing, whatever the threads ask for together.
            ledger.space.total_held().checked_add(len).ok_or_else(|| self.refusal())?;
            ledger.space.held[zone] += len;
            ledger.in_transit += len;
        }
        let slab = self.make_room(len, spare).and_then(|_| {
            let layout = Layout::from_size_align(len, GRAIN).map_err(|_| crate::Error::TooLarge)?;
            self.upstream.allocate(layout, &Stream::NONE)
        });
        let mut ledger = self.ledger.lock();
        let slab = slab.inspect_err(|_| {
            ledger.space.held[zone] -= len;
            ledger.in_transit -= len;
        })?;
        let range = slab.address()..slab.address() + len;
        ledger.space.add(Region { range: range.clone(), zone, backing: Backing::Slab(slab) });
        let window = range.start..range.start + request.want.min(len);
        let claim = Claim { window, parts: [(range, None)].into(), vacant: SmallVec::new(), zone };
        ledger.redeem(&self.lanes, request, claim).ok_or_else(|| self.refusal())
    }

    /// Gives back clean pages and slabs: about the quota's end if there are so many, and none if there are fewer than
    /// its start. Returns their size.
    pub(super) fn release(&self, quota: RangeInclusive<usize>) -> Result<usize> {
        let mut ledger = self.ledger.lock();
        let (mut runs, mut bytes) = (Vec::new(), 0);
        // Largest first: that takes the fewest calls, and leaves a layout that a repeating pattern soon settles into.
        let clean =
            Zone::BOTH.into_iter().flat_map(|zone| ledger.clean[zone].free_ranges().map(move |free| (zone, free)));
        for (zone, (id, free)) in clean.collect::<Vec<_>>().into_iter().rev() {
            let units = ledger.space.units_within(free).take_while(|unit| {
                let is_wanted = bytes < *quota.end();
                bytes += if is_wanted { unit.len() } else { 0 };
                is_wanted
            });
            runs.extend(units.reduce(|upper, lower| lower.start..upper.end).map(|run| (zone, id, run)));
        }
        if bytes < *quota.start() {
            return Ok(0);
        }
        let mut units = Vec::new();
        for (zone, id, run) in runs {
            ledger.clean[zone].remove(id, run.clone());
            ledger.space.take_units(run, &mut units);
        }
        ledger.in_transit += bytes;
        drop(ledger);
        self.give_back(units).map(|()| bytes)
    }

    /// A page that cannot be unmapped stays in the pool.
    pub(super) fn give_back(&self, units: Vec<(Unit, Zone)>) -> Result<()> {
        let mut outcome = Ok(());
        for (unit, zone) in units {
            let (len, page) = match unit {
                Unit::Slab(slab) => {
                    let len = slab.size();
                    // SAFETY: the slab is upstream's, and the host has seen all work on it finish.
                    unsafe { self.upstream.deallocate(slab, &Stream::NONE) };
                    (len, None)
                }
                Unit::Page(page) => (page.len(), Some((page.clone(), self.unmap(page)))),
            };
            let mut ledger = self.ledger.lock();
            ledger.in_transit = ledger.in_transit.saturating_sub(len);
            match page {
                Some((page, Err(error))) => {
                    ledger.space.add_pages(page.clone(), len);
                    ledger.make_clean(page);
                    outcome = Err(error);
                    continue;
                }
                Some((page, Ok(()))) => ledger.space.set_vacant(page, true),
                None => {}
            }
            ledger.space.held[zone] -= len;
        }
        outcome
    }

    fn unmap(&self, page: Range<usize>) -> Result<()> {
        // SAFETY: it is one whole page of ours, and the host has seen all work on it finish.
        self.upstream.pages().map_or(Ok(()), |pages| unsafe { pages.unmap(page.start, page.len()) })
    }

    /// Takes `bytes` from upstream as one clean range.
    pub(super) fn prefill(&self, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let none = Stream::NONE;
        let mut request = Request::new(crate::layout(bytes)?, &none)?;
        request.zone = Zone::Large;
        let timeline = request.timeline.clone();
        let address = self.serve(request).map_err(|error| self.explain(bytes, error))?;
        let mut ledger = self.ledger.lock();
        ledger.lane(&self.lanes, &timeline).heaps[Zone::Large].free(address);
        ledger.retire(&self.lanes, 0);
        drop(ledger);
        self.poll();
        Ok(())
    }
}
