//! What happens when a lane has no fit: clean memory, growth, a wait on the stream, remapping, and only then an error.

use std::alloc::Layout;
use std::mem::DropGuard;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use memres_driver::Timeline;

use super::claim::{Allowed, Claim};
use super::engine::{Engine, rounded};
use super::heap::{GRAIN, padded};
use super::lane::{Lane, Zone};
use super::ledger::{Ledger, Seal};
use super::policy::small_span;
use crate::late_frees::LateFrees;
use crate::sync::{MutexGuard, thread};
use crate::{Block, Device, DriverError, Error, OutOfMemory, Result, Stream};

/// Until memory runs short, a lane keeps this much free for small blocks, so that busy threads do not rob each other.
const KEEP_SMALL: usize = 32 << 20;
/// How often a request starts over because other threads had memory in their hands.
const MAX_ROUNDS: u32 = 40;
/// So many times as often while a trim has it, since unmapping a whole device takes seconds.
const TRIM_PATIENCE: u32 = 250;
/// For so long, the host takes whichever seal completes first. Then it blocks on the oldest.
const POLL_FOR: Duration = Duration::from_millis(50);

pub(super) struct Request<'a> {
    pub(super) stream: &'a Stream,
    pub(super) timeline: Timeline,
    pub(super) zone: Zone,
    len: usize,
    align: usize,
    /// Any free range of this length serves it.
    pub(super) need: usize,
    /// What its lane would like to take.
    pub(super) want: usize,
    /// The block that the memory must directly follow, and become part of.
    pub(super) extends: Option<Range<usize>>,
}

impl<'a> Request<'a> {
    pub(super) fn new(layout: Layout, stream: &'a Stream) -> Result<Self> {
        let (len, align) = (rounded(layout.size()), layout.align());
        let need = padded(len, align).filter(|&need| isize::try_from(need).is_ok()).ok_or(Error::TooLarge)?;
        Ok(Self {
            stream,
            timeline: stream.timeline(),
            zone: Zone::of(len),
            len,
            align,
            need,
            want: need,
            extends: None,
        })
    }

    pub(super) fn serve_from(&self, lane: &mut Lane) -> Option<usize> {
        match &self.extends {
            Some(block) => lane.heaps[self.zone].extend(block.start, self.len),
            None => lane.heaps[self.zone].allocate_aligned(self.len, self.align),
        }
    }
}

/// Returns from the enclosing function if a step has served the request.
macro_rules! return_if_served {
    ($step:expr) => {
        if let Some(address) = $step {
            return Ok(address);
        }
    };
}

impl Engine {
    #[cold]
    #[inline(never)]
    pub(super) fn allocate_slowly(&self, layout: Layout, stream: &Stream) -> Result<usize> {
        self.origin.check()?;
        if layout.size() == 0 {
            return Ok(Block::empty(layout, self.kind).address());
        }
        return_if_served!(self.take_over_aligned(layout, stream));
        self.serve(Request::new(layout, stream)?).map_err(|error| self.explain(layout.size(), error))
    }

    /// The hot path leaves these alone, but they need the shared lock no more than others do.
    fn take_over_aligned(&self, layout: Layout, stream: &Stream) -> Option<usize> {
        let len = rounded(layout.size());
        let key = (layout.align() > GRAIN && len <= self.policy.capacity).then(|| stream.timeline_key())?;
        let mut lane = self.lanes.get(key.slot).map(|lane| lane.lock()).filter(|lane| lane.timeline == key.id)?;
        lane.heaps[Zone::of(len)].allocate_aligned(len, layout.align())
    }

    pub(super) fn serve(&self, mut request: Request) -> Result<usize> {
        if request.need > self.policy.capacity {
            return Err(self.refusal());
        }
        return_if_served!(self.take_clean(&mut request, self.policy.shares_zones));
        let (mut pause, mut rounds_left) = (Duration::ZERO, MAX_ROUNDS * TRIM_PATIENCE);
        loop {
            let ended_before = self.misses_ended.load(Ordering::SeqCst);
            let outcome = self.with_memory_in_hand(|| self.gather(&mut request));
            let was_alone = self.misses_begun.load(Ordering::SeqCst) == ended_before + 1;
            match outcome {
                Err(error) if error.is_out_of_memory() && !was_alone && rounds_left > 0 && self.could_fit(&request) => {
                    let cost = if self.trims.load(Ordering::SeqCst) > 0 { 1 } else { TRIM_PATIENCE };
                    rounds_left = rounds_left.saturating_sub(cost);
                    pause = (pause + Duration::from_micros(50)).min(Duration::from_millis(2));
                    thread::sleep(pause);
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs work that may take free memory out of the ledger, so that a request which fails meanwhile tries again.
    pub(super) fn with_memory_in_hand<T>(&self, work: impl FnOnce() -> T) -> T {
        self.misses_begun.fetch_add(1, Ordering::SeqCst);
        // A hook beneath may panic.
        let _ends = DropGuard::new(&self.misses_ended, |ended| _ = ended.fetch_add(1, Ordering::SeqCst));
        work()
    }

    fn gather(&self, request: &mut Request) -> Result<usize> {
        self.upstream.device().into_iter().for_each(Device::run_deferred);
        let shares = self.policy.shares_zones;
        let poll_and_take = |request: &mut Request| {
            self.poll_in_turn();
            self.take_clean(request, shares)
        };
        if self.poll_in_turn() {
            return_if_served!(self.take_clean(request, shares));
        }
        if self.seal_likeliest(request) {
            return_if_served!(poll_and_take(request));
        }
        if self.is_past_pending_bound(request) {
            return_if_served!(self.take_pending(request, true)?);
        }
        if self.seal_others(request) {
            return_if_served!(poll_and_take(request));
        }
        let waits = self.is_past_pending_bound(request);
        match self.grow(request, waits, None) {
            Err(error) if error.is_out_of_memory() => self.gather_despite_late_frees(request, error),
            outcome => outcome,
        }
    }

    fn gather_despite_late_frees(&self, request: &mut Request, refusal: Error) -> Result<usize> {
        let outcome = self.gather_under_pressure(request, refusal);
        let late_frees = LateFrees::of(self.kind, self.upstream.device().or(request.stream.device()));
        let again = || self.gather_under_pressure(request, self.refusal());
        late_frees.retry(Error::is_out_of_memory, outcome, again)
    }

    fn gather_under_pressure(&self, request: &mut Request, mut refusal: Error) -> Result<usize> {
        let waits = self.can_wait_on_stream(request);
        return_if_served!(self.take_pending(request, waits)?);
        let mut waits_left = {
            let mut ledger = self.ledger.lock();
            ledger.is_tight = true;
            // Other threads could go on making seals for ever.
            2 * (ledger.seals.len() + ledger.tenants.len()) + 16
        };
        // Dropped graphs, and the frees that no stream could carry, may be holding our bytes.
        let mut deferred = self.upstream.device().or(request.stream.device()).map(Device::watch_deferred);
        let mut finish_deferred = || deferred.take().is_some_and(|finish| finish());
        loop {
            self.settle();
            return_if_served!(self.take_clean(request, true));
            request.want = request.need;
            return_if_served!(self.take_pending(request, waits)?);
            // The driver needs a little memory of its own to map some, and does not say how much.
            for spare in [4 << 20, usize::MAX].into_iter().filter(|_| self.policy.grows) {
                match self.grow(request, waits, Some(spare)) {
                    Err(error) if error.is_out_of_memory() => refusal = error,
                    outcome => return outcome,
                }
            }
            waits_left -= 1;
            let can_progress =
                waits_left > 0 && ((self.could_fit(request) && self.wait_for_any_seal()?) || finish_deferred());
            if !can_progress {
                // Another thread may have made the last seal clean since we looked.
                return self.take_clean(request, true).ok_or(refusal);
            }
        }
    }

    /// Serves the request from its lane, or from clean memory of its zone or, if `borrows`, of the other.
    fn take_clean(&self, request: &mut Request, borrows: bool) -> Option<usize> {
        let mut ledger = self.ledger.lock();
        if ledger.have_seals_piled_up() {
            // While clean memory lasts, nothing else looks at them.
            MutexGuard::unlocked(&mut ledger, || self.poll());
        }
        let mut lane = ledger.lane(&self.lanes, &request.timeline);
        if let Some(address) = request.serve_from(&mut lane) {
            return Some(address);
        }
        if request.zone == Zone::Small {
            request.want = small_span(request.need, lane.heaps[Zone::Small].live_bytes());
        }
        let zones = [request.zone, request.zone.other()].into_iter().take(1 + usize::from(borrows));
        let fit = |zone: Zone| ledger.clean[zone].fit(request.want).or_else(|| ledger.clean[zone].fit(request.need));
        let (zone, (id, range)) = zones.into_iter().find_map(|zone| Some((zone, fit(zone)?)))?;
        let len = request.want.min(range.len());
        // Borrowing from the far end keeps the two sizes of block apart.
        let start = if zone == request.zone { range.start } else { range.end - len };
        ledger.clean[zone].remove(id, start..start + len);
        ledger.grant(&mut lane, &request.timeline, request.zone, start..start + len);
        request.serve_from(&mut lane)
    }

    /// Seals the blocks that were freed on other streams than their own, and the best fit in any other lane in turn.
    fn seal_likeliest(&self, request: &Request) -> bool {
        let mut ledger = self.ledger.lock();
        let mut sealed = false;
        let mut best: Option<(usize, usize)> = None;
        for index in ledger.tenants_in_turn() {
            let tenant = &ledger.tenants[index];
            let is_candidate = request.zone == Zone::Large && tenant.timeline != request.timeline;
            sealed |= ledger.seal(&self.lanes, index, |lane, _| {
                if is_candidate && let Some((_, range)) = lane.heaps[Zone::Large].fit(request.need) {
                    best = Some(best.map_or((range.len(), index), |best| best.min((range.len(), index))));
                }
            });
        }
        let Some((_, index)) = best else { return sealed };
        ledger.make_eager(&self.lanes, index);
        ledger.seal(&self.lanes, index, |lane, ranges| {
            if let Some((id, range)) = lane.heaps[Zone::Large].fit(request.need) {
                lane.heaps[Zone::Large].remove(id, range.clone());
                ranges.push(range);
            }
        }) || sealed
    }

    /// Seals what the other lanes can spare in the request's zone.
    fn seal_others(&self, request: &Request) -> bool {
        let mut ledger = self.ledger.lock();
        let mut sealed = ledger.retire_ended(&self.lanes);
        let keep = if request.zone == Zone::Small { KEEP_SMALL } else { 0 };
        for index in 0..ledger.tenants.len() {
            let is_other = ledger.tenants[index].timeline != request.timeline;
            let mut had_large_ranges = false;
            sealed |= ledger.seal(&self.lanes, index, |lane, ranges| {
                if is_other && lane.heaps[request.zone].free_bytes() > keep {
                    had_large_ranges = request.zone == Zone::Large;
                    lane.heaps[request.zone].drain_free(ranges);
                }
            });
            if had_large_ranges {
                ledger.make_eager(&self.lanes, index);
            }
        }
        sealed
    }

    pub(super) fn can_wait_on_stream(&self, request: &Request) -> bool {
        !self.kind.is_host_accessible() && request.timeline.is_stream()
    }

    fn is_past_pending_bound(&self, request: &Request) -> bool {
        let mut ledger = self.ledger.lock();
        if ledger.seals.is_empty() || !self.can_wait_on_stream(request) {
            return false;
        }
        let (mut pending, mut working_sets) = (0, 0);
        let (bound, tolerance) =
            (self.policy.pending_bound(ledger.space.total_held()), self.tolerance(&mut ledger, request));
        let others = ledger.seals.iter().filter(|seal| *seal.fence.timeline() != request.timeline);
        others.filter(|seal| seal.fence.is_recorded()).any(|seal| {
            pending += seal.bytes();
            working_sets += if seal.fence.timeline().has_ended() { 0 } else { seal.range_bytes() };
            pending - working_sets.min(tolerance) > bound
        })
    }

    /// How much of the other streams' pending working sets does not count against the bound. A stream that is starting
    /// a job gets memory of its own, or equal jobs on several streams would run one after the other.
    fn tolerance(&self, ledger: &mut Ledger, request: &Request) -> usize {
        let live = ledger.lane(&self.lanes, &request.timeline).heaps[Zone::Large].live_bytes();
        let has_freed_nothing =
            ledger.index_of(request.timeline.key()).is_some_and(|index| ledger.tenants[index].granted <= live);
        let tolerance = match self.policy.max_pending {
            None if has_freed_nothing => usize::MAX,
            None if live == 0 => request.need.saturating_mul(ledger.tenants.len() - 1),
            _ => 0,
        };
        tolerance.min(self.policy.offer / 2)
    }

    /// Serves the request without growing, from memory that is in several places or, if `waits`, still in use.
    pub(super) fn take_pending(&self, request: &Request, waits: bool) -> Result<Option<usize>> {
        if waits && let Some(address) = self.take_back_blocks(request)? {
            return Ok(Some(address));
        }
        let claim = self.ledger.lock().claim(&self.lanes, request, request.need, Allowed { waits, granule: None });
        claim.map_or(Ok(None), |claim| self.redeem(request, claim))
    }

    /// Makes the stream wait for the streams that its blocks were freed on, oldest first, until one serves.
    pub(super) fn take_back_blocks(&self, request: &Request) -> Result<Option<usize>> {
        loop {
            let mut ledger = self.ledger.lock();
            let lane = ledger.lane(&self.lanes, &request.timeline);
            let own = ledger.seals.iter_mut().filter(|seal| seal.fence.is_recorded()).find_map(|seal| {
                let is_own = |address| lane.heaps[request.zone].is_live(address);
                let blocks: Vec<_> = seal.blocks.extract_if(.., |block| is_own(block.address)).collect();
                (!blocks.is_empty()).then(|| Seal { blocks, ..Seal::new(seal.fence.clone()) })
            });
            let Some(own) = own else { return Ok(None) };
            ledger.seals.retain(|seal| !seal.is_empty());
            drop((lane, ledger));

            let waited = request.stream.wait(&own.fence);
            let mut ledger = self.ledger.lock();
            if let Err(error) = waited {
                ledger.add_seal(own);
                return Err(error.into());
            }
            ledger.return_to_owners(&self.lanes, &own.blocks);
            if let Some(address) = request.serve_from(&mut ledger.lane(&self.lanes, &request.timeline)) {
                return Ok(Some(address));
            }
        }
    }

    /// Makes the stream wait for whoever used the claim's memory last, and serves the request from it.
    pub(super) fn redeem(&self, request: &Request, claim: Claim) -> Result<Option<usize>> {
        let mut foreign = claim.parts.iter().filter_map(|part| part.1.as_ref());
        let waited = foreign.try_for_each(|fence| match *fence.timeline() == request.timeline {
            true => Ok(()),
            false => request.stream.wait(fence),
        });
        let mut ledger = self.ledger.lock();
        match waited {
            Ok(()) => Ok(ledger.redeem(&self.lanes, request, claim)),
            Err(error) => {
                ledger.unclaim(claim);
                Err(error.into())
            }
        }
    }

    /// Blocks until some seal is complete. Returns false if none ever could be.
    fn wait_for_any_seal(&self) -> Result<bool> {
        let fences = self.sealed_fences();
        let waitable = || fences.iter().filter(|fence| fence.is_recorded());
        let on_one_timeline = waitable().zip(waitable().skip(1)).all(|(a, b)| a.timeline() == b.timeline());
        let start = Instant::now();
        while !on_one_timeline && start.elapsed() < POLL_FOR {
            if self.poll() || fences.iter().any(|fence| fence.is_known_complete()) {
                return Ok(true);
            }
            thread::yield_now();
        }
        for fence in &fences {
            match fence.wait() {
                Err(DriverError::Capturing(_)) => {}
                waited => return Ok(waited.map(|()| true)?),
            }
        }
        Ok(false)
    }

    /// Whether the request would fit if all free and pending memory could be put together.
    fn could_fit(&self, request: &Request) -> bool {
        self.available().is_none_or(|available| available >= request.need)
    }

    pub(super) fn available(&self) -> Option<usize> {
        let usage = self.ledger.lock().usage(&self.lanes);
        let headroom = self.policy.headroom(usage.held());
        let upstream = if headroom == 0 { Some(0) } else { self.upstream.available() };
        let room = upstream.map(|bytes| bytes.min(headroom)).or(self.policy.max.map(|_| headroom))?;
        Some(room.saturating_add(usage.cached + usage.pending))
    }

    /// A refusal of the pool's own, which `explain` completes.
    pub(super) fn refusal(&self) -> Error {
        Error::out_of_memory("", 0, crate::Usage::default())
    }

    pub(super) fn explain(&self, requested: usize, error: Error) -> Error {
        let Error::OutOfMemory(cause) = error else { return error };
        let usage = self.ledger.lock().usage(&self.lanes);
        let upstream = Some(cause).filter(|cause| !cause.refused_by.is_empty());
        OutOfMemory { requested, refused_by: self.policy.name.into(), usage, limit: self.policy.max, upstream }.into()
    }
}
