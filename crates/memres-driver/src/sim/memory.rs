//! What is allocated where, and what it holds.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;
use rangemap::RangeMap;

use super::span;
use crate::Space;

/// Device addresses begin here, where no process has memory, and are never reused.
const DEVICE_BASE: usize = 0xf0 << 48;
/// What device memory reads as before it is written.
const GARBAGE: u8 = 0xa5;
/// Freed host memory keeps its addresses for a while, so that a late access is seen and harmless.
const QUARANTINE_BYTES: usize = 256 << 20;
const QUARANTINE_REGIONS: usize = 1024;

static NEXT_DEVICE_ADDRESS: AtomicUsize = AtomicUsize::new(DEVICE_BASE);

pub(super) fn new_device_addresses(bytes: usize, align: usize) -> Option<usize> {
    let after = |next: usize| next.checked_next_multiple_of(align)?.checked_add(bytes);
    let before = NEXT_DEVICE_ADDRESS.try_update(Ordering::Relaxed, Ordering::Relaxed, after).ok()?;
    Some(before.next_multiple_of(align))
}

pub(super) enum Backing {
    Device { ordinal: usize },
    Page { ordinal: usize },
    FromPool { pool: usize },
    Host(MmapMut, Space),
    Registered,
    Quarantined(#[expect(dead_code, reason = "keeps the addresses taken")] MmapMut),
}

pub(super) struct Region {
    pub(super) bytes: usize,
    pub(super) backing: Backing,
}

#[derive(Clone)]
enum Content {
    Filled(u8),
    /// The byte at `origin` is the first of `data`.
    Bytes {
        origin: usize,
        data: Arc<[u8]>,
    },
}

impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Filled(a), Self::Filled(b)) => a == b,
            (Self::Bytes { origin: a, data: x }, Self::Bytes { origin: b, data: y }) => a == b && Arc::ptr_eq(x, y),
            _ => false,
        }
    }
}

impl Eq for Content {}

/// The memory of a simulated machine, as a stand-in kernel sees it.
pub struct Memory {
    pub(super) regions: BTreeMap<usize, Region>,
    /// Start to end.
    pub(super) reservations: BTreeMap<usize, usize>,
    contents: RangeMap<usize, Content>,
    quarantine: VecDeque<Range<usize>>,
}

impl Memory {
    pub(super) fn new() -> Self {
        Self {
            regions: BTreeMap::new(),
            reservations: BTreeMap::new(),
            contents: RangeMap::new(),
            quarantine: [].into(),
        }
    }

    /// Reads bytes that the kernel declared.
    pub fn read(&self, address: usize, into: &mut [u8]) {
        if address < DEVICE_BASE {
            // SAFETY: only queued work gets a `Memory`, and whoever queued it vouched for its host addresses.
            return unsafe { std::ptr::copy(address as *const u8, into.as_mut_ptr(), into.len()) };
        }
        into.fill(GARBAGE);
        let wanted = span(address, into.len());
        for (part, content) in self.contents.overlapping(&wanted) {
            let (start, end) = (part.start.max(wanted.start), part.end.min(wanted.end));
            let into = &mut into[start - address..end - address];
            match content {
                Content::Filled(value) => into.fill(*value),
                Content::Bytes { origin, data } => into.copy_from_slice(&data[start - origin..end - origin]),
            }
        }
    }

    /// Writes bytes that the kernel declared.
    pub fn write(&mut self, address: usize, data: &[u8]) {
        if address < DEVICE_BASE {
            // SAFETY: as in `read`.
            unsafe { std::ptr::copy(data.as_ptr(), address as *mut u8, data.len()) };
        } else if !data.is_empty() {
            self.contents.insert(span(address, data.len()), Content::Bytes { origin: address, data: data.into() });
        }
    }

    /// Fills bytes that the kernel declared.
    pub fn fill(&mut self, address: usize, value: u8, bytes: usize) {
        if address < DEVICE_BASE {
            // SAFETY: as in `read`.
            unsafe { (address as *mut u8).write_bytes(value, bytes) };
        } else if bytes > 0 {
            self.contents.insert(span(address, bytes), Content::Filled(value));
        }
    }

    pub(super) fn copy(&mut self, to: usize, from: usize, bytes: usize) {
        const STEP: usize = 1 << 20;
        if to.min(from) >= DEVICE_BASE && bytes > 0 {
            return self.share_contents(to, span(from, bytes));
        }
        let mut buffer = vec![0; bytes.min(STEP)];
        for done in (0..bytes).step_by(STEP) {
            let buffer = &mut buffer[..STEP.min(bytes - done)];
            self.read(from + done, buffer);
            self.write(to + done, buffer);
        }
    }

    /// A copy within device memory, which costs no host memory.
    fn share_contents(&mut self, to: usize, from: Range<usize>) {
        let moved = |address: usize| address.wrapping_sub(from.start).wrapping_add(to);
        let parts = self.contents.overlapping(&from).map(|(part, content)| {
            let content = match content.clone() {
                Content::Bytes { origin, data } => Content::Bytes { origin: moved(origin), data },
                filled => filled,
            };
            (moved(part.start.max(from.start))..moved(part.end.min(from.end)), content)
        });
        let parts: Vec<_> = parts.collect();
        self.forget_contents(span(to, from.len()));
        self.contents.extend(parts);
    }

    pub(super) fn region_at(&self, address: usize) -> Option<(Range<usize>, &Backing)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes).then(|| (span(start, region.bytes), &region.backing))
    }

    pub(super) fn reservation_at(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.reservations.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    /// Whether the range lies in one allocation, in mapped pages of one reservation, or in the program's own memory.
    pub(super) fn is_accessible(&self, range: &Range<usize>) -> bool {
        match self.region_at(range.start) {
            None => range.end < DEVICE_BASE,
            Some((_, Backing::Quarantined(_))) => false,
            Some((first, Backing::Page { .. })) => {
                let mut mapped_to = first.end;
                while let Some(page) = self.regions.get(&mapped_to).filter(|_| mapped_to < range.end) {
                    mapped_to += page.bytes;
                }
                mapped_to >= range.end && self.reservation_at(range.start).is_some_and(|all| range.end <= all.end)
            }
            Some((allocation, _)) => range.end <= allocation.end,
        }
    }

    pub(super) fn forget_contents(&mut self, range: Range<usize>) {
        self.contents.remove(range);
    }

    /// Takes freed host memory. If work may still touch it, it is kept for good.
    pub(super) fn quarantine(&mut self, range: Range<usize>, mapping: MmapMut, in_use: bool) {
        self.regions.insert(range.start, Region { bytes: range.len(), backing: Backing::Quarantined(mapping) });
        if !in_use {
            self.quarantine.push_back(range);
        }
        while self.quarantine.len() > QUARANTINE_REGIONS
            || self.quarantine.iter().map(Range::len).sum::<usize>() > QUARANTINE_BYTES
        {
            self.quarantine.pop_front().map(|oldest| self.regions.remove(&oldest.start));
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("regions", &self.regions.len()).finish_non_exhaustive()
    }
}
