//! Choosing a run of addresses that is made of several kinds of free memory.

use std::ops::Range;

use super::heap::Id;

/// Where a piece of a window is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// Free in the requester's own lane.
    Open(Id),
    Clean(Id),
    /// In the seal with this index, oldest first. `waits` is whether another timeline may still be using it.
    Sealed {
        seal: usize,
        waits: bool,
    },
    /// Not mapped.
    Vacant,
}

#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub(super) range: Range<usize>,
    pub(super) source: Source,
}

/// Bytes to map, and then bytes to wait for, weighted by how recently they were sealed.
type Cost = (u128, u128);

impl Piece {
    fn cost(&self, bytes: usize) -> Cost {
        match self.source {
            Source::Vacant => (bytes as u128, 0),
            Source::Sealed { seal, waits: true } => (0, bytes as u128 * (seal as u128 + 1)),
            _ => (0, 0),
        }
    }
}

/// The cheapest `len` contiguous addresses, lowest first among equals. `pieces` are sorted and disjoint.
pub(super) fn cheapest(pieces: &[Piece], len: usize, is_seam: impl Fn(usize) -> bool) -> Option<Range<usize>> {
    let runs = pieces.chunk_by(|a, b| a.range.end == b.range.start && !is_seam(b.range.start));
    runs.filter_map(|run| cheapest_in_run(run, len)).min().map(|(_, start)| start..start + len)
}

fn cheapest_in_run(run: &[Piece], len: usize) -> Option<(Cost, usize)> {
    let first = run.first()?.range.start;
    let last = run.last()?.range.end.checked_sub(len).filter(|&last| last >= first)?;
    let add = |a: Cost, b: Cost| (a.0 + b.0, a.1 + b.1);
    let sums =
        run.iter().scan((0, 0), |sum, piece| Some(std::mem::replace(sum, add(*sum, piece.cost(piece.range.len())))));
    let before_piece: Vec<Cost> = sums.collect();
    let below = |address: usize| {
        let index = run.partition_point(|piece| piece.range.end < address);
        add(before_piece[index], run[index].cost(address - run[index].range.start))
    };
    // The cost is linear between the points where an end of the window meets the end of a piece.
    let starts = run.iter().flat_map(|piece| [piece.range.start, piece.range.end.saturating_sub(len)]);
    let cost = |start: usize| {
        let (low, high) = (below(start), below(start + len));
        (high.0 - low.0, high.1 - low.1)
    };
    starts.filter(|start| (first..=last).contains(start)).map(|start| (cost(start), start)).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(list: &[(Range<usize>, Source)]) -> Vec<Piece> {
        list.iter().map(|(range, source)| Piece { range: range.clone(), source: *source }).collect()
    }

    #[test]
    fn it_maps_as_little_as_it_can() {
        let all = pieces(&[(0..50, Source::Vacant), (50..80, Source::Clean(1)), (90..100, Source::Open(1))]);
        assert_eq!(cheapest(&all, 40, |_| false), Some(40..80));
        assert_eq!(cheapest(&all, 81, |_| false), None);
        assert_eq!(cheapest(&all, 40, |address| address == 50), Some(0..40));
    }

    #[test]
    fn it_waits_for_the_oldest_seal_or_for_none() {
        let sealed = |seal, waits| Source::Sealed { seal, waits };
        let all = pieces(&[(0..10, sealed(1, true)), (20..30, sealed(0, true)), (40..45, sealed(2, false))]);
        assert_eq!(cheapest(&all, 10, |_| false), Some(20..30));
        assert_eq!(cheapest(&all, 5, |_| false), Some(40..45));
    }

    #[test]
    fn no_window_of_a_random_run_is_cheaper() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut run: Vec<Piece> = Vec::new();
            for seal in 0..6 {
                let start = run.last().map_or(0, |piece| piece.range.end);
                let sources = [Source::Vacant, Source::Clean(1), Source::Sealed { seal: seal * 5 % 6, waits: true }];
                run.push(Piece { range: start..start + random.usize(2..9), source: sources[random.usize(..3)] });
            }
            let bytes: Vec<_> = run.iter().flat_map(|piece| piece.range.clone().map(|_| piece.cost(1))).collect();
            let len = random.usize(1..12);
            let sum = |window: &[Cost]| window.iter().fold((0, 0), |sum, byte| (sum.0 + byte.0, sum.1 + byte.1));
            let found = cheapest(&run, len, |_| false).map(|window| sum(&bytes[window]));
            assert_eq!(found, bytes.windows(len).map(sum).min(), "{len} of {run:?}");
        }
    }
}
