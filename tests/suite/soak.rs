//! Sixteen threads and 64 streams keep a pool near the device's capacity, and check every block before its free.
//!
//! On a GPU it runs for `MEMRES_SOAK_SECONDS`, by default 5, and wants the device to itself.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use memres::{AnyResource, DeviceBuffer, HostBuffer, MemoryResource, Pool, Result, Statistics, Stream, Transfer, s};

use crate::support::*;

const THREADS: u64 = 16;
const STREAMS_PER_THREAD: usize = 4;
/// Blocks begin at multiples of 256 bytes, so two that overlap share the first words of such a row.
const ROW: usize = 256 / size_of::<u32>();

/// Each row is the block's tag inverted, and then the tag again and again.
struct Patterned {
    buffer: DeviceBuffer<u32>,
    tag: u32,
}

/// The first two words of every row, on their way to the host.
struct Reading {
    transfer: Transfer<HostBuffer<u32>>,
    tag: u32,
}

impl Reading {
    fn verify(self) {
        let (words, tag) = (self.transfer.wait().unwrap(), self.tag);
        assert_eq!(words.chunks(2).position(|row| row != [!tag, tag]), None, "block {tag} has a wrong row");
    }
}

struct Soak<'a> {
    rig: &'a Rig,
    pool: AnyResource,
    /// The bytes that the threads try to keep live.
    goal: usize,
    largest: usize,
    live_bytes: AtomicUsize,
    last_tag: AtomicU32,
    refusals: AtomicUsize,
    /// Any thread may be the one to check a block and free it.
    live: Mutex<Vec<Patterned>>,
}

impl Soak<'_> {
    fn write(&self, rows: usize, stream: &Stream) -> Result<Patterned> {
        let tag = self.last_tag.fetch_add(1, Relaxed) + 1;
        let mut buffer = DeviceBuffer::filled_in(rows * ROW, tag, stream, self.pool.clone())?;
        buffer.view_mut([rows, ROW])?.slice(s![.., 0])?.fill(!tag, stream)?;
        Ok(Patterned { buffer, tag })
    }

    /// The block is freed while its reading is pending.
    fn read(&self, Patterned { buffer, tag }: Patterned, stream: &Stream) -> Result<Reading> {
        let rows = buffer.len() / ROW;
        let host = HostBuffer::zeroed(2 * rows, &self.rig.device)?;
        self.live_bytes.fetch_sub(rows * 256, Relaxed);
        Ok(Reading { transfer: buffer.view([rows, ROW])?.slice(s![.., ..2])?.download(host, stream)?, tag })
    }

    /// Returns whether there was room.
    fn add_block(&self, random: &mut fastrand::Rng, stream: &Stream) -> bool {
        let most = if random.bool() { self.largest } else { self.largest >> random.u8(..12) };
        let bytes = random.usize(1..=most).next_multiple_of(256);
        let within_goal = |live| Some(live + bytes).filter(|&sum| sum <= self.goal);
        if self.live_bytes.try_update(Relaxed, Relaxed, within_goal).is_err() {
            return false;
        }
        let written = self.write(bytes / 256, stream).map(|block| self.live.lock().unwrap().push(block));
        let note_refusal = |error: &memres::Error| {
            assert!(error.is_out_of_memory(), "{error}");
            self.refusals.fetch_add(1, Relaxed);
            self.live_bytes.fetch_sub(bytes, Relaxed);
        };
        written.inspect_err(note_refusal).is_ok()
    }

    fn take_block(&self, random: &mut fastrand::Rng) -> Option<Patterned> {
        let mut live = self.live.lock().unwrap();
        random.choice(0..live.len()).map(|index| live.swap_remove(index))
    }

    /// Returns how many blocks it has verified.
    fn work(&self, seed: u64, streams: &[Stream], goes_on: impl Fn(u32) -> bool) -> usize {
        let (mut random, mut readings, mut blocks) = (fastrand::Rng::with_seed(seed), VecDeque::new(), 0);
        loop {
            let (stream, is_ending) = (random.choice(streams).unwrap(), !goes_on(self.last_tag.load(Relaxed)));
            if !is_ending && self.add_block(&mut random, stream) {
                continue;
            }
            match self.take_block(&mut random) {
                Some(block) => readings.push_back(self.read(block, stream).unwrap()),
                None if is_ending => break,
                None => continue,
            }
            blocks += 1;
            readings.drain(..readings.len().saturating_sub(streams.len())).for_each(Reading::verify);
        }
        readings.into_iter().for_each(Reading::verify);
        blocks
    }
}

/// Writes new blocks for as long as `goes_on` says, given how many there have been.
fn soak(rig: &Rig, largest_share: usize, goes_on: impl Fn(u32) -> bool + Sync) {
    let streams = rig.streams::<{ THREADS as usize * STREAMS_PER_THREAD }>();
    let memory = rig.device.free_memory().unwrap();
    let soak = Soak {
        rig,
        // The driver needs a little for events and page tables.
        pool: rig.stack(&format!("stats(pool(device, max={}))", memory / 100 * 99)),
        goal: memory / 100 * 95,
        largest: memory / largest_share,
        live_bytes: AtomicUsize::new(0),
        last_tag: AtomicU32::new(0),
        refusals: AtomicUsize::new(0),
        live: Mutex::default(),
    };
    let verified: usize = thread::scope(|scope| {
        let (soak, goes_on) = (&soak, &goes_on);
        let start = |(seed, streams)| scope.spawn(move || soak.work(seed, streams, goes_on));
        let threads: Vec<_> = (0..THREADS).zip(streams.chunks(STREAMS_PER_THREAD)).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    let Soak { pool, refusals, .. } = soak;
    let counts = pool.find::<Statistics>().unwrap().snapshot();
    let fullness = counts.peak_bytes as f64 / memory as f64;
    println!(
        "{verified} blocks of {} bytes verified, {refusals:?} refused, {fullness:.3} of the memory live",
        counts.total_bytes
    );
    assert_eq!((verified as u64, counts.current_count), (counts.total_count, 0));
    assert!(fullness > 0.8, "only {fullness:.3} of the memory was ever live");
    rig.verify();
    pool.find::<Pool>().unwrap().validate().unwrap();
    pool.trim().unwrap();
    assert_eq!(pool.reserved_bytes(), 0);
}

#[test]
fn simulated() {
    soak(&Rig::with_capacity(96 * MIB), 48, |blocks| blocks < 600);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu() {
    let (rig, duration) = (Rig::gpu(), Duration::from_secs(setting("MEMRES_SOAK_SECONDS", 5)));
    let start = Instant::now();
    soak(&rig, 512, |blocks| blocks < 4000 || start.elapsed() < duration);
}
