//! Gathering one run of addresses from the places where its parts are.

use std::ops::Range;

use smallvec::SmallVec;

use super::lane::{Lanes, Zone};
use super::ledger::{Ledger, Seal};
use super::miss::Request;
use super::window::{Piece, Source, cheapest};
use crate::Fence;

/// What a window may be made of, besides the requester's own memory and clean memory.
#[derive(Clone, Copy)]
pub(super) struct Allowed {
    /// Memory that another stream may still be using.
    pub(super) waits: bool,
    /// Unmapped addresses, which are then taken in multiples of this.
    pub(super) granule: Option<usize>,
}

/// Addresses that one thread has taken out of the ledger, to make them usable without holding its lock.
pub(super) struct Claim {
    pub(super) window: Range<usize>,
    /// The parts with memory, each with the fence after its last use. Fresh pages may stick out of the window.
    pub(super) parts: SmallVec<(Range<usize>, Option<Fence>), 4>,
    pub(super) vacant: SmallVec<Range<usize>, 2>,
    pub(super) zone: Zone,
}

impl Claim {
    pub(super) fn vacant_bytes(&self) -> usize {
        self.vacant.iter().map(Range::len).sum()
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// What is left of `whole` on either side of `part`.
fn remainders(whole: &Range<usize>, part: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    [whole.start..part.start.min(whole.end), part.end.max(whole.start)..whole.end]
        .into_iter()
        .filter(|rest| !rest.is_empty())
}

impl Ledger {
    /// Takes out the cheapest window of `len` bytes. Its vacant parts count as held from now on.
    pub(super) fn claim(&mut self, lanes: &Lanes, request: &Request, len: usize, allowed: Allowed) -> Option<Claim> {
        let (zone, timeline) = (request.zone, &request.timeline);
        let mut lane = self.lane(lanes, timeline);
        let own = lane.heaps[zone].free_edges().map(|(id, range)| Piece { range, source: Source::Open(id) });
        let mut pieces: Vec<_> = own.collect();
        for (index, seal) in self.seals.iter().enumerate() {
            let waits = seal.fence.timeline() != timeline;
            if !waits || (allowed.waits && seal.fence.is_recorded()) {
                let source = Source::Sealed { seal: index, waits };
                pieces.extend(seal.ranges.iter().map(|range| Piece { range: range.clone(), source }));
            }
        }
        if allowed.granule.is_some() {
            pieces.extend(self.space.vacancies(zone).map(|range| Piece { range, source: Source::Vacant }));
        }
        // No clean range is enough alone, so only those next to another piece matter.
        let seeds: SmallVec<_, 8> =
            pieces.iter().map(|piece| piece.range.clone()).chain(request.extends.clone()).collect();
        for range in seeds {
            let clean = Zone::BOTH.into_iter().flat_map(|home| self.clean[home].free_neighbours(&range));
            pieces.extend(clean.map(|(id, range)| Piece { range, source: Source::Clean(id) }));
        }
        pieces.sort_unstable_by_key(|piece| piece.range.start);
        pieces.dedup_by_key(|piece| piece.range.start);
        let is_seam = |address| self.space.home(address).0.start == address;
        let window = match &request.extends {
            None => cheapest(&pieces, len, is_seam)?,
            Some(block) => {
                let wanted = block.end..block.end.checked_add(len).filter(|_| !is_seam(block.end))?;
                let within = pieces.iter().map(|piece| Piece { range: overlap(&piece.range, &wanted), ..*piece });
                cheapest(&within.filter(|piece| !piece.range.is_empty()).collect::<Vec<_>>(), len, is_seam)?
            }
        };

        let home = self.space.home(window.start).1;
        let mut claim = Claim { window: window.clone(), parts: SmallVec::new(), vacant: SmallVec::new(), zone: home };
        for piece in pieces.into_iter().filter(|piece| !overlap(&piece.range, &window).is_empty()) {
            let part = overlap(&piece.range, &window);
            let fence = match piece.source {
                Source::Open(id) => {
                    lane.heaps[zone].remove(id, part.clone());
                    Some(timeline.late_fence())
                }
                Source::Clean(id) => {
                    self.clean[home].remove(id, part.clone());
                    None
                }
                Source::Sealed { seal, .. } => {
                    let seal = &mut self.seals[seal];
                    seal.ranges.retain(|range| *range != piece.range);
                    seal.ranges.extend(remainders(&piece.range, &part));
                    Some(seal.fence.clone())
                }
                Source::Vacant => {
                    let granule = allowed.granule.unwrap_or(1);
                    let end = piece.range.start + (part.end - piece.range.start).next_multiple_of(granule);
                    let start = piece.range.start + (part.start - piece.range.start) / granule * granule;
                    let pages = overlap(&(start..end), &piece.range);
                    self.space.set_vacant(pages.clone(), false);
                    self.space.held[home] += pages.len();
                    self.in_transit += pages.len();
                    claim.vacant.push(pages);
                    continue;
                }
            };
            self.in_transit += part.len();
            claim.parts.push((part, fence));
        }
        self.seals.retain(|seal| !seal.is_empty());
        Some(claim)
    }

    /// Puts a claim back, as if it had not been made.
    pub(super) fn unclaim(&mut self, claim: Claim) {
        for pages in claim.vacant {
            self.in_transit -= pages.len();
            self.space.held[claim.zone] -= pages.len();
            self.space.set_vacant(pages, true);
        }
        for (range, fence) in claim.parts {
            self.in_transit -= range.len();
            match fence {
                Some(fence) => self.add_seal(Seal { ranges: [range].into_iter().collect(), ..Seal::new(fence) }),
                None => self.make_clean(range),
            }
        }
    }

    /// Serves the request from a claim that is all mapped and waited for.
    pub(super) fn redeem(&mut self, lanes: &Lanes, request: &Request, claim: Claim) -> Option<usize> {
        for (range, _) in claim.parts {
            self.in_transit -= range.len();
            remainders(&range, &claim.window).for_each(|extra| self.make_clean(extra));
        }
        let mut lane = self.lane(lanes, &request.timeline);
        self.grant(&mut lane, &request.timeline, request.zone, claim.window);
        request.serve_from(&mut lane)
    }
}
