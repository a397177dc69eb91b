use std::alloc::Layout;
use std::sync::Arc;

use foldhash::HashMap;
use memres_driver::{Origin, Timeline};

use crate::late_frees::LateFrees;
use crate::layer::keep_until_idle;
use crate::lock::BriefLock;
use crate::{
    Block, DriverError, Error, Fence, MIN_ALIGN, MemoryKind, MemoryResource, OutOfMemory, Result, Stream, Usage,
};

/// Scratch memory for one frame or step at a time: each block follows the last in one region, and a
/// [`reset`](Self::reset) starts over.
///
/// Freeing a block makes no room. If a request does not fit and no block is live, it resets by itself.
///
/// ```
/// use memres::{Bump, Device, DeviceResource, MemoryResource};
///
/// let device = Device::simulated();
/// let stream = device.new_stream()?;
/// let scratch = Bump::new(DeviceResource::new(&device), 64 << 20)?;
/// for _frame in 0..3 {
///     let block = scratch.allocate(memres::layout(40 << 20)?, &stream)?;
///     // SAFETY: the block is this resource's, and no other stream has used it.
///     unsafe { scratch.deallocate(block, &stream) };
///     scratch.reset()?;
/// }
/// # Ok::<(), memres::Error>(())
/// ```
pub struct Bump {
    region: Arc<Region>,
    frame: BriefLock<Frame>,
    origin: Origin,
    pub(crate) late_frees: LateFrees,
}

/// The memory, which outlives its `Bump` while work is pending.
struct Region {
    upstream: Box<dyn MemoryResource>,
    start: usize,
    layout: Layout,
    kind: MemoryKind,
}

/// What has happened since the last reset.
#[derive(Default)]
struct Frame {
    number: u64,
    used_bytes: usize,
    live_bytes: usize,
    live_blocks: usize,
    /// The timelines that have allocated or freed, by id.
    users: HashMap<u64, User>,
    /// The work of earlier frames that may be pending.
    earlier: Vec<Fence>,
}

struct User {
    timeline: Timeline,
    /// Whether it is ordered after the earlier frames, and so may allocate.
    has_waited: bool,
}

impl Frame {
    fn user(&mut self, timeline: Timeline) -> &mut User {
        self.users.entry(timeline.key().id).or_insert(User { timeline, has_waited: false })
    }

    fn live_graph(&self) -> Option<&Timeline> {
        self.users.values().map(|user| &user.timeline).find(|timeline| timeline.is_live_graph())
    }

    /// Turns the users into fences. A timeline's new fence stands in for its old one.
    fn fence_users(&mut self) {
        let users = &mut self.users;
        self.earlier.retain(|fence| !fence.is_known_complete() && !users.contains_key(&fence.timeline().key().id));
        self.earlier.extend(users.drain().map(|(_, user)| user.timeline.late_fence()));
    }
}

fn footprint(size: usize) -> usize {
    size.next_multiple_of(MIN_ALIGN)
}

impl Bump {
    /// Takes a region of `bytes` bytes from `upstream`.
    ///
    /// # Errors
    /// If the size is zero, or cannot be had.
    pub fn new(upstream: impl MemoryResource + 'static, bytes: usize) -> Result<Self> {
        let layout = crate::layout(bytes)?.pad_to_align();
        if bytes == 0 {
            return Err(Error::Invalid("`bump` needs a size above zero".into()));
        }
        let start = upstream.allocate(layout, &Stream::NONE)?.address();
        let region = Region { kind: upstream.kind(), upstream: Box::new(upstream), start, layout };
        Ok(Self {
            region: Arc::new(region),
            frame: BriefLock::default(),
            origin: Origin::here(),
            late_frees: LateFrees::default(),
        })
    }

    /// Makes the whole region free again. It blocks only if it would otherwise fail, for dropped transfers and graphs.
    ///
    /// The first allocation on each stream afterwards is ordered after the work now queued on the streams that used
    /// the region. For device memory that stream waits, and for memory that the CPU can touch, the host.
    ///
    /// # Errors
    /// [`Error::BlocksLive`] unless every block has been freed, and [`DriverError::Capturing`] while a graph that was
    /// given a block is alive.
    pub fn reset(&self) -> Result<()> {
        self.origin.check()?;
        let emptied = || match self.frame.lock() {
            frame if frame.live_blocks == 0 => Ok(frame),
            frame => Err(Error::BlocksLive(frame.live_blocks)),
        };
        let emptied = || emptied().or_else(|_| self.late_frees.recount(&*self.region.upstream, emptied));
        let mut frame = emptied()?;
        if let Some(graph) = frame.live_graph().cloned() {
            drop(frame);
            graph.end_if_dropped();
            frame = emptied()?;
        }
        if frame.live_graph().is_some() {
            return Err(DriverError::Capturing("resetting `bump`").into());
        }
        frame.fence_users();
        frame.number += 1;
        frame.used_bytes = 0;
        let fences = frame.earlier.clone();
        drop(frame);
        // This records the new fences before they could cover the next frame. Whoever waits gets any error.
        fences.iter().for_each(|fence| _ = fence.query());
        Ok(())
    }

    /// Orders `stream` after the earlier frames. Returns its timeline's id, which on an exiting thread is new each time.
    #[cold]
    fn admit(&self, stream: &Stream) -> Result<u64> {
        let timeline = stream.timeline();
        let id = timeline.key().id;
        let (number, earlier) = {
            let frame = self.frame.lock();
            (frame.number, frame.earlier.clone())
        };
        for fence in &earlier {
            if self.region.kind.is_host_accessible() {
                fence.wait()?;
            } else if *fence.timeline() != timeline {
                stream.wait(fence)?;
            }
        }
        let mut frame = self.frame.lock();
        if frame.number == number {
            frame.user(timeline).has_waited = true;
        }
        Ok(id)
    }

    /// Where a block would begin and end, as offsets, after `used` bytes.
    fn place(&self, used: usize, layout: Layout) -> Option<(usize, usize)> {
        let start = (self.region.start + used).checked_next_multiple_of(layout.align())? - self.region.start;
        let end = start.checked_add(footprint(layout.size()))?;
        (end <= self.region.layout.size()).then_some((start, end))
    }

    #[cold]
    fn refusal(&self, requested: usize) -> Error {
        let limit = Some(self.region.layout.size());
        OutOfMemory { requested, refused_by: self.name().into(), usage: self.usage(), limit, upstream: None }.into()
    }
}

// SAFETY: the blocks of a frame are disjoint, and none is live across a reset. A timeline gets a block only once it
// is ordered after all that used the region in earlier frames.
unsafe impl MemoryResource for Bump {
    layer_over!("bump", region.upstream);

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        self.origin.check()?;
        if layout.size() == 0 {
            return Ok(Block::empty(layout, self.region.kind));
        }
        let mut timeline = stream.timeline_key().id;
        loop {
            let mut frame = self.frame.lock();
            let Some((start, end)) = self.place(frame.used_bytes, layout) else {
                drop(frame);
                if self.place(0, layout).is_none() || self.reset().is_err() {
                    return Err(self.refusal(layout.size()));
                }
                continue;
            };
            if frame.users.get(&timeline).is_some_and(|user| user.has_waited) {
                frame.used_bytes = end;
                frame.live_bytes += end - start;
                frame.live_blocks += 1;
                return Ok(Block::new(self.region.start + start, layout, self.region.kind));
            }
            drop(frame);
            timeline = self.admit(stream)?;
        }
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if block.size() == 0 || self.origin.is_inherited() {
            return;
        }
        let id = stream.timeline_key().id;
        let mut frame = self.frame.lock();
        if !frame.users.contains_key(&id) {
            drop(frame);
            let timeline = stream.timeline();
            frame = self.frame.lock();
            frame.user(timeline);
        }
        frame.live_bytes = frame.live_bytes.saturating_sub(footprint(block.size()));
        frame.live_blocks = frame.live_blocks.saturating_sub(1);
    }

    /// What has been freed since the last reset counts as pending.
    fn usage(&self) -> Usage {
        let frame = self.frame.lock();
        let cached = self.region.layout.size() - frame.used_bytes;
        Usage { live: frame.live_bytes, pending: frame.used_bytes - frame.live_bytes, cached, largest_free: cached }
    }

    fn available(&self) -> Option<usize> {
        let usage = self.usage();
        Some(if usage.live == 0 { usage.held() } else { usage.cached })
    }

    /// Resets it if it can be. The region itself is kept.
    fn trim(&self) -> Result<usize> {
        match self.reset() {
            Ok(()) | Err(Error::BlocksLive(_) | Error::Driver(DriverError::Capturing(_))) => {
                self.region.upstream.trim()
            }
            Err(error) => Err(error),
        }
    }
}

findable!(Bump);

impl Drop for Bump {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.region.clone());
        }
        let mut frame = std::mem::take(&mut *self.frame.lock());
        frame.fence_users();
        let leaked_on = self.region.upstream.device().filter(|_| frame.live_blocks > 0);
        keep_until_idle(self.region.clone(), frame.earlier, leaked_on);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is upstream's block, and the host has seen all work on it finish.
        unsafe { self.upstream.deallocate(Block::new(self.start, self.layout, self.kind), &Stream::NONE) };
    }
}
