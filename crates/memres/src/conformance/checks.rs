use std::alloc::Layout;
use std::thread;
use std::time::Duration;

use super::{Probe, Stall, Stamped, ensure};
use crate::{AnyResource, Error, MIN_ALIGN, MemoryKind, Result, Stream};

type Check = fn(AnyResource, &Probe) -> Result<()>;

pub(super) const ALL: &[(&str, Check)] = &[
    ("live blocks are disjoint and keep their bytes", blocks_are_disjoint),
    ("every alignment is honoured or refused", alignments),
    ("empty blocks work on many threads", empty_blocks),
    ("huge sizes give an error", huge_sizes),
    ("pending work is not overtaken by another stream", pending_work_is_not_overtaken),
    ("a block allocated with no stream has no work pending", no_stream_means_finished),
    ("a block may be freed on another stream", free_on_another_stream),
    ("a new stream with an old handle is a new stream", recycled_stream_handles),
    ("the default streams work from several threads", default_streams),
    ("a graph keeps its blocks", graphs),
    ("random calls on several threads and streams corrupt nothing", churn),
];

/// The one check that gets the only handle. The others' resources outlive the probe's work, also if they fail.
pub(super) const DROPPING: (&str, Check) = ("trimming and dropping spare pending work", trim_and_drop);

const SIZES: [usize; 7] = [1, 255, 257, 4096, 100_000, (1 << 20) + 1, 5 << 20];

fn stall(probe: &Probe, stream: &Stream) -> Result<Stall> {
    // The simulated device's checker does not need the work to be pending for long.
    Stall::new(stream, Duration::from_millis(if probe.device().simulator().is_some() { 10 } else { 100 }))
}

fn streams<const N: usize>(probe: &Probe) -> Result<[Stream; N]> {
    let mut streams = [Stream::NONE; N];
    for stream in &mut streams {
        *stream = probe.device().new_stream()?;
    }
    Ok(streams)
}

fn on_threads(count: u64, work: impl Fn(u64) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn allocate_each(resource: &AnyResource, probe: &Probe, stream: &Stream) -> Result<Vec<Stamped>> {
    SIZES.iter().map(|&size| allocate(resource, probe, size, stream)).collect()
}

/// Not for the check that drops its resource.
fn allocate(resource: &AnyResource, probe: &Probe, size: usize, stream: &Stream) -> Result<Stamped> {
    // SAFETY: the resource outlives the probe's work.
    unsafe { probe.allocate(resource, size, stream) }
}

/// # Safety
/// As [`Probe::free`].
unsafe fn free_each(resource: &AnyResource, probe: &Probe, blocks: Vec<Stamped>, stream: &Stream) -> Result<()> {
    // SAFETY: the caller's promise.
    blocks.into_iter().try_for_each(|block| unsafe { probe.free(resource, block, stream) })
}

fn cycle_each(resource: &AnyResource, probe: &Probe, stream: &Stream) -> Result<()> {
    // SAFETY: only this stream uses the blocks.
    unsafe { free_each(resource, probe, allocate_each(resource, probe, stream)?, stream) }
}

fn blocks_are_disjoint(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [stream] = streams(probe)?;
    let mut blocks = allocate_each(&resource, probe, &stream)?;
    blocks.extend(allocate_each(&resource, probe, &stream)?);
    let mut ranges: Vec<_> = blocks.iter().zip(SIZES.iter().cycle()).map(|(b, size)| (b.address(), size)).collect();
    ranges.sort_unstable();
    ensure(ranges.array_windows().all(|[this, next]| this.0 + this.1 <= next.0), || "two blocks overlap".into())?;
    // SAFETY: only this stream has used the blocks.
    unsafe { free_each(&resource, probe, blocks, &stream) }
}

fn alignments(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [stream] = streams(probe)?;
    let least = if resource.kind() == MemoryKind::Host { 1 } else { MIN_ALIGN };
    for size in [1000, 3 << 19] {
        let mut blocks = Vec::new();
        for align in (0..=21).map(|power| 1 << power) {
            let layout = Layout::from_size_align(size, align).map_err(|_| Error::TooLarge)?;
            let block = match resource.allocate(layout, &stream) {
                Err(Error::Alignment { .. }) if align > MIN_ALIGN => continue,
                outcome => outcome?,
            };
            let is_right = block.address().is_multiple_of(align.max(least))
                && (block.layout(), block.kind()) == (layout, resource.kind());
            ensure(is_right, || format!("asked for {layout:?} and got {block:x?}"))?;
            // SAFETY: the block is new, and was allocated on this stream.
            blocks.push(unsafe { probe.stamp(block, &stream) }?);
        }
        // SAFETY: only this stream has used the blocks.
        unsafe { free_each(&resource, probe, blocks, &stream) }?;
        stream.synchronize()?;
    }
    Ok(())
}

fn empty_blocks(resource: AnyResource, probe: &Probe) -> Result<()> {
    let before = resource.usage();
    on_threads(4, |_| {
        let [stream] = streams(probe)?;
        (0..100).try_for_each(|_| {
            let address = probe.cycle(&resource, 0, &stream)?;
            ensure(address != 0 && address.is_multiple_of(MIN_ALIGN), || format!("an empty block is at {address:#x}"))
        })
    })?;
    ensure(resource.usage() == before, || format!("they took memory: {}", resource.usage()))
}

fn huge_sizes(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [stream] = streams(probe)?;
    let before = resource.usage().live;
    let largest = isize::MAX as usize;
    for (size, align) in [(largest, 1), (largest - 255, 256), (1 << 62, 1 << 62), (1 << 60, 256)] {
        let outcome = resource.allocate(Layout::from_size_align(size, align).map_err(|_| Error::TooLarge)?, &stream);
        ensure(outcome.is_err(), || format!("{size} bytes were allocated"))?;
    }
    ensure(resource.usage().live == before, || format!("the failures count as live: {}", resource.usage()))?;
    cycle_each(&resource, probe, &stream)
}

fn pending_work_is_not_overtaken(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [a, b, c] = streams(probe)?;
    let stalled = stall(probe, &a)?;
    // More than a pool lets be pending before it makes streams wait.
    for stream in [&a, &b, &c, &b, &c] {
        let blocks = (0..7).map(|_| allocate(&resource, probe, 8 << 20, stream)).collect::<Result<_>>()?;
        cycle_each(&resource, probe, stream)?;
        // SAFETY: only this stream has used the blocks.
        unsafe { free_each(&resource, probe, blocks, stream) }?;
    }
    let survivors = allocate_each(&resource, probe, &c)?;
    drop(stalled);
    a.synchronize()?;
    // SAFETY: only this stream has used the blocks.
    unsafe { free_each(&resource, probe, survivors, &c) }
}

fn no_stream_means_finished(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [a, b] = streams(probe)?;
    let stalled = stall(probe, &a)?;
    cycle_each(&resource, probe, &a)?;
    let mut blocks = Vec::new();
    for size in SIZES {
        let block = resource.allocate(crate::layout(size)?, &Stream::NONE)?;
        if block.kind().is_host_accessible() {
            probe.touch(&block);
        }
        // SAFETY: a block with no work pending may be used on any stream.
        blocks.push(unsafe { probe.stamp(block, &b) }?);
        let unused = resource.allocate(crate::layout(size)?, &a)?;
        // SAFETY: nothing has used it.
        unsafe { resource.deallocate(unused, &Stream::NONE) };
    }
    drop(stalled);
    a.synchronize()?;
    // SAFETY: only this stream has used the blocks.
    unsafe { free_each(&resource, probe, blocks, &b) }
}

fn free_on_another_stream(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [producer, consumer] = streams(probe)?;
    let _stalled = stall(probe, &consumer)?;
    (0..6).try_for_each(|_| {
        let blocks = allocate_each(&resource, probe, &producer)?;
        consumer.wait(&producer.fence())?;
        // SAFETY: the consumer has waited for the producer.
        unsafe { free_each(&resource, probe, blocks, &consumer) }
    })
}

fn recycled_stream_handles(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [old] = streams(probe)?;
    let _stalled = stall(probe, &old)?;
    cycle_each(&resource, probe, &old)?;
    let outliving = allocate_each(&resource, probe, &old)?;
    let filled = old.fence();
    drop(old);
    let [new] = streams(probe)?;
    cycle_each(&resource, probe, &new)?;
    new.wait(&filled)?;
    // SAFETY: the new stream has waited for the old one.
    unsafe { free_each(&resource, probe, outliving, &new) }?;
    cycle_each(&resource, probe, &new)
}

fn default_streams(resource: AnyResource, probe: &Probe) -> Result<()> {
    let (legacy, per_thread) = (probe.device().legacy_stream(), probe.device().per_thread_stream());
    let stalled = stall(probe, &per_thread)?;
    cycle_each(&resource, probe, &per_thread)?;
    on_threads(3, |_| cycle_each(&resource, probe, &per_thread))?;
    drop(stalled);
    on_threads(2, |_| cycle_each(&resource, probe, &legacy))
}

fn trim_and_drop(resource: AnyResource, probe: &Probe) -> Result<()> {
    let [stream] = streams(probe)?;
    let stalled = stall(probe, &stream)?;
    cycle_each(&resource, probe, &stream)?;
    let before = resource.reserved_bytes();
    let released = resource.trim()?;
    let fall = before.saturating_sub(resource.reserved_bytes());
    ensure(released <= before, || format!("it held {before} bytes, and says that it released {released}"))?;
    ensure(released >= fall, || format!("it released {fall} bytes, and says {released}"))?;
    ensure(resource.usage().live == 0, || format!("all is freed, but: {}", resource.usage()))?;
    drop(stalled);
    let _stalled = stall(probe, &stream)?;
    cycle_each(&resource, probe, &stream)?;
    drop(resource);
    Ok(())
}

fn graphs(resource: AnyResource, probe: &Probe) -> Result<()> {
    if !resource.kind().is_device_accessible() {
        return Ok(());
    }
    let [captured, launching, other] = streams(probe)?;
    cycle_each(&resource, probe, &captured)?;
    let inputs = allocate_each(&resource, probe, &captured)?;
    let inputs_filled = captured.fence();
    let (graph, outputs) = captured.capture(|| {
        cycle_each(&resource, probe, &captured)?;
        cycle_each(&resource, probe, &other)?;
        // SAFETY: the inputs were filled on this stream, and every launch waits for that.
        unsafe { free_each(&resource, probe, inputs, &captured) }?;
        allocate_each(&resource, probe, &captured)
    })?;
    launching.wait(&inputs_filled)?;
    // SAFETY: the graph uses only blocks that were allocated or freed during its capture.
    unsafe { graph.launch(&launching) }?;
    // SAFETY: this stream has run the graph that fills the outputs.
    unsafe { free_each(&resource, probe, outputs, &launching) }?;
    resource.trim()?;

    let bystanders = [allocate_each(&resource, probe, &captured)?, allocate_each(&resource, probe, &other)?];
    let stalled = stall(probe, &launching)?;
    // SAFETY: as before.
    unsafe { graph.launch(&launching) }?;
    drop(graph);
    cycle_each(&resource, probe, &other)?;
    drop(stalled);
    launching.synchronize()?;
    for (blocks, stream) in bystanders.into_iter().zip([&captured, &other]) {
        // SAFETY: only this stream has used the blocks.
        unsafe { free_each(&resource, probe, blocks, stream) }?;
    }
    // The driver tells of a graph's end on a thread of its own.
    for _ in 0..200 {
        probe.device().synchronize()?;
        resource.trim()?;
        if resource.usage().live + resource.usage().pending == 0 {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    ensure(false, || format!("the graph is gone, but its memory has not come back: {}", resource.usage()))
}

fn churn(resource: AnyResource, probe: &Probe) -> Result<()> {
    on_threads(4, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut own: [Stream; 2] = streams(probe)?;
        let mut live: Vec<(Stamped, Stream)> = Vec::new();
        for step in 0..240 {
            let stream = own[random.usize(..2)].clone();
            if live.len() < 6 && step < 230 && random.u8(..5) < 3 {
                let most = 1 << random.usize(8..=21);
                live.push((allocate(&resource, probe, random.usize(1..=most), &stream)?, stream));
            } else if !live.is_empty() {
                let (block, filled_on) = live.swap_remove(random.usize(..live.len()));
                stream.wait(&filled_on.fence())?;
                // SAFETY: this stream has waited for the one that filled the block.
                unsafe { probe.free(&resource, block, &stream) }?;
            }
            if random.u8(..40) == 0 {
                own[0] = probe.device().new_stream()?;
            }
        }
        Ok(())
    })?;
    resource.trim()?;
    ensure(resource.usage().live == 0, || format!("all is freed, but: {}", resource.usage()))
}
