//! The findings, as plain data.

use std::cmp::Reverse;

use serde::Serialize;

use super::{Life, changes};
use crate::{Failure, Irregularities, Label, Trace};

const MAX_GROUPS: usize = 20;
const MAX_FAILURES: usize = 10;
const MAX_STREAMS: usize = 100;

/// Where a trace's memory went. Bytes are as requested, and times are in microseconds.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many allocations and frees were logged.
    pub events: usize,
    /// How many blocks were allocated.
    pub allocations: usize,
    /// How many threads made them.
    pub threads: usize,
    /// The time of the last allocation or free.
    pub duration_micros: u64,
    /// The most bytes that were allocated at once.
    pub peak_live_bytes: usize,
    /// When that was first so.
    pub peak_at: Moment,
    /// What was allocated then.
    pub peak: Holdings,
    /// The part of the peak that is in blocks which live for at least half of the log's events.
    pub peak_lasting_bytes: usize,
    /// The most that the program's own allocator held, if the log tells.
    pub recorded_peak_held_bytes: Option<usize>,
    /// What was still allocated at the end.
    pub leaks: Holdings,
    /// How many allocations were refused.
    pub failure_count: usize,
    /// The first ten of them.
    pub failures: Vec<Failure>,
    /// How many streams there are.
    pub stream_count: usize,
    /// The hundred with the highest peaks, highest first.
    pub streams: Vec<StreamUse>,
    /// How much was allocated and freed.
    pub churn: Churn,
    /// What the log lacks.
    pub irregularities: Irregularities,
}

/// A point in a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Moment {
    /// How many allocations and frees had been made.
    pub event: usize,
    /// The time from the start.
    pub micros: u64,
    /// The time by the log's clock, if it has one.
    pub time_of_day: Option<String>,
}

/// The blocks that are allocated at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holdings {
    /// How many there are.
    pub blocks: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The twenty block sizes that come to the most bytes.
    pub by_size: Vec<Group<usize>>,
    /// The same for labels or call sites; empty if the log has none.
    pub by_label: Vec<Group<Label>>,
}

/// Blocks that have something in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Group<K> {
    /// Their size or label.
    pub key: K,
    /// How many there are.
    pub blocks: usize,
    /// Their bytes.
    pub bytes: usize,
}

/// The blocks that were allocated on one stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StreamUse {
    /// Its place in [`Workload::streams`](crate::Workload::streams).
    pub index: usize,
    /// Its handle, or which default stream it is.
    pub name: String,
    /// How many blocks.
    pub allocations: usize,
    /// The most bytes of them at once.
    pub peak_live_bytes: usize,
    /// Their bytes at the peak of the whole trace.
    pub bytes_at_peak: usize,
}

/// How fast memory is turned over.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Churn {
    /// The bytes of all blocks.
    pub total_bytes: usize,
    /// Allocations per second, if any time passed.
    pub allocations_per_second: Option<f64>,
    /// The median lifetime of the blocks that were freed.
    pub median_lifetime_micros: Option<u64>,
    /// How many were freed on another stream than they were allocated on.
    pub cross_stream_frees: usize,
    /// All blocks, by size.
    pub sizes: Vec<Bucket>,
    /// The blocks that were freed, by lifetime.
    pub lifetimes: Vec<Bucket>,
}

/// The blocks with a size or lifetime from `from` to below twice that; or of zero, if `from` is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Bucket {
    /// Zero, or a power of two.
    pub from: u64,
    /// How many there are.
    pub blocks: usize,
    /// Their bytes.
    pub bytes: usize,
}

impl Summary {
    pub(super) fn new(trace: &Trace, lives: &[Life]) -> Self {
        let (events, peak_live_bytes) = (trace.events(), trace.workload.peak_live_bytes());
        let mut live = 0;
        let peak = changes(trace, lives).find(|change| {
            live += change.2;
            live as usize == peak_live_bytes
        });
        let peak = peak.map_or(0, |change| change.0);
        let lasts =
            |life: &&Life| (life.span.until as usize).min(events + 1) - life.span.from as usize >= events.div_ceil(2);
        Self {
            events,
            allocations: lives.len(),
            threads: trace.workload.threads(),
            duration_micros: trace.micros_after(events),
            peak_live_bytes,
            peak_at: Moment::new(trace, peak),
            peak: Holdings::new(trace, lives, peak),
            peak_lasting_bytes: alive_at(lives, peak).filter(lasts).map(|life| life.size).sum(),
            recorded_peak_held_bytes: trace.recorded_held.iter().map(|step| step.1).max(),
            leaks: Holdings::new(trace, lives, events),
            failure_count: trace.failures.len(),
            failures: trace.failures.iter().take(MAX_FAILURES).cloned().collect(),
            stream_count: trace.stream_names.len(),
            streams: stream_uses(trace, lives, peak),
            churn: Churn::new(trace, lives),
            irregularities: trace.irregularities.clone(),
        }
    }
}

fn alive_at(lives: &[Life], moment: usize) -> impl Iterator<Item = &Life> {
    lives.iter().filter(move |life| life.span.contains(moment))
}

impl Moment {
    fn new(trace: &Trace, event: usize) -> Self {
        let micros = trace.micros_after(event);
        let clock = |start: u64| {
            let (seconds, micros) =
                (start.saturating_add(micros) / 1_000_000, start.saturating_add(micros) % 1_000_000);
            format!("{:02}:{:02}:{:02}.{micros:06}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
        };
        Self { event, micros, time_of_day: trace.started_at.map(clock) }
    }
}

impl Holdings {
    fn new(trace: &Trace, lives: &[Life], moment: usize) -> Self {
        let alive = || alive_at(lives, moment);
        let labelled = alive().filter(|_| trace.labels.len() > 1).map(|life| (life.label, life.size));
        let named =
            |Group { key, blocks, bytes }: Group<u32>| Group { key: trace.labels[key as usize].clone(), blocks, bytes };
        Self {
            blocks: alive().count(),
            bytes: alive().map(|life| life.size).sum(),
            by_size: largest_groups(alive().map(|life| (life.size, life.size)), MAX_GROUPS),
            by_label: largest_groups(labelled, MAX_GROUPS).into_iter().map(named).collect(),
        }
    }
}

/// Groups blocks, given as a key and a size, and keeps the `limit` groups with the most bytes.
pub(super) fn largest_groups<K: Copy + Ord>(blocks: impl Iterator<Item = (K, usize)>, limit: usize) -> Vec<Group<K>> {
    let mut blocks: Vec<_> = blocks.collect();
    blocks.sort_unstable_by_key(|block| block.0);
    let group = |same: &[(K, usize)]| Group {
        key: same[0].0,
        blocks: same.len(),
        bytes: total(same.iter().map(|block| block.1)),
    };
    let mut groups: Vec<_> = blocks.chunk_by(|a, b| a.0 == b.0).map(group).collect();
    groups.sort_unstable_by_key(|group| (Reverse(group.bytes), group.key));
    groups.truncate(limit);
    groups.shrink_to_fit();
    groups
}

fn total(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(0, usize::saturating_add)
}

fn stream_uses(trace: &Trace, lives: &[Life], peak: usize) -> Vec<StreamUse> {
    let unused = |(index, name): (usize, &String)| StreamUse { index, name: name.clone(), ..StreamUse::default() };
    let mut uses: Vec<StreamUse> = trace.stream_names.iter().enumerate().map(unused).collect();
    let mut live = vec![0; uses.len()];
    for (_, stream, change) in changes(trace, lives) {
        live[stream] += change;
        uses[stream].peak_live_bytes = uses[stream].peak_live_bytes.max(live[stream] as usize);
    }
    lives.iter().for_each(|life| uses[usize::from(life.stream)].allocations += 1);
    alive_at(lives, peak).for_each(|life| uses[usize::from(life.stream)].bytes_at_peak += life.size);
    uses.sort_by_key(|stream| Reverse(stream.peak_live_bytes));
    uses.truncate(MAX_STREAMS);
    uses
}

impl Churn {
    fn new(trace: &Trace, lives: &[Life]) -> Self {
        let freed = || lives.iter().filter(|life| life.span.has_ended());
        let lifetime =
            |life: &Life| trace.micros_after(life.span.until as usize) - trace.micros_after(life.span.from as usize);
        let mut lifetimes: Vec<u64> = freed().map(lifetime).collect();
        let (middle, duration) = (lifetimes.len() / 2, trace.micros_after(trace.events()));
        Self {
            total_bytes: total(lives.iter().map(|life| life.size)),
            allocations_per_second: (duration > 0).then(|| lives.len() as f64 * 1e6 / duration as f64),
            cross_stream_frees: freed().filter(|life| life.is_handed_over).count(),
            sizes: histogram(lives.iter().map(|life| (life.size as u64, life.size))),
            lifetimes: histogram(lifetimes.iter().copied().zip(freed().map(|life| life.size))),
            median_lifetime_micros: (!lifetimes.is_empty()).then(|| *lifetimes.select_nth_unstable(middle).1),
        }
    }
}

/// The buckets from the first to the last that has any of the blocks, which are given as a measure and a size.
fn histogram(blocks: impl Iterator<Item = (u64, usize)>) -> Vec<Bucket> {
    let bounds = std::iter::once(0).chain((0..u64::BITS).map(|power| 1 << power));
    let mut buckets: Vec<Bucket> = bounds.map(|from| Bucket { from, blocks: 0, bytes: 0 }).collect();
    for (measure, size) in blocks {
        let bucket = &mut buckets[measure.bit_width() as usize];
        bucket.blocks += 1;
        bucket.bytes = bucket.bytes.saturating_add(size);
    }
    buckets.truncate(buckets.iter().rposition(|bucket| bucket.blocks > 0).map_or(0, |last| last + 1));
    buckets.into_iter().skip_while(|bucket| bucket.blocks == 0).collect()
}
