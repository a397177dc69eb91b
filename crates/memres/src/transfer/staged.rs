//! Copying through pinned slots. Each thread has two, and fills one while a device drains the other, or the reverse.

use memres_kernel::{Side, Strided};
use parking_lot::Mutex;

use super::CopyOptions;
use super::execute::{STREAM_FROM, queue};
use super::plan::{Plan, direct_path};
use crate::crew::{self, Share};
use crate::device_state::DeviceState;
use crate::{AnyResource, Device, Error, Fence, MemoryResource, Result, Stream};

/// So many keep a download going with one piece each. A second would only wait, while another thread could take it.
const THREADS_THAT_FILL_THE_LINK: usize = 8;

/// A device's side of the copy.
struct Leg<'a> {
    device: &'a Device,
    streams: Vec<Stream>,
}

impl<'a> Leg<'a> {
    fn new(device: &'a Device, streams: usize) -> Result<Self> {
        let state = DeviceState::of(device);
        Ok(Self { device, streams: (0..streams).map(|_| state.take_idle_stream()).collect::<Result<_>>()? })
    }

    fn stream(&self, piece: usize) -> &Stream {
        &self.streams[piece % self.streams.len()]
    }
}

impl Drop for Leg<'_> {
    fn drop(&mut self) {
        let state = DeviceState::of(self.device);
        self.streams.drain(..).for_each(|stream| state.return_idle_stream(stream));
    }
}

struct Slot {
    address: usize,
    /// After the device's work on it.
    fence: Option<Fence>,
    /// What the CPU is to do with it then.
    unpack: Option<Strided>,
}

struct Staging<'a> {
    plan: &'a Plan,
    scratch: AnyResource,
    from: Option<Leg<'a>>,
    to: Option<Leg<'a>>,
}

/// Makes the copy, and returns when it is done.
///
/// # Safety
/// The memory that it was planned for is valid, and free of conflicting access.
pub(super) unsafe fn run(plan: &Plan, from: &Device, to: &Device, options: &CopyOptions) -> Result<()> {
    // Several streams hide the gaps between one kernel, or one leg, and the next.
    let streams = match plan.copy.axes() {
        // The DMA engine is faster with one.
        [] if plan.legs != (true, true) => 1,
        // The checker takes a strided piece for all of its span, and would see races between pieces that interleave.
        [_, ..] if to.simulator().is_some() => 1,
        _ => 4,
    };
    let staging = Staging {
        plan,
        scratch: options.scratch_on(to)?,
        from: plan.legs.0.then(|| Leg::new(from, streams)).transpose()?,
        to: plan.legs.1.then(|| Leg::new(to, streams)).transpose()?,
    };
    let failure = Mutex::new(None);
    crew::run(plan.copy.piece_count(plan.piece), plan.threads, |share| {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { staging.work(share) } {
            share.abandon();
            failure.lock().get_or_insert(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

impl Staging<'_> {
    /// # Safety
    /// As [`run`].
    unsafe fn work(&self, share: &mut Share<'_>) -> Result<()> {
        let bytes = 2 * self.plan.slot;
        match self.scratch.allocate(crate::layout(bytes)?, &Stream::NONE) {
            Ok(block) => {
                // SAFETY: the caller's promise, and the block is ours until all work on it is done.
                unsafe {
                    let outcome = self.relay(share, block.address(), self.plan.kernels);
                    self.scratch.deallocate(block, &Stream::NONE);
                    outcome
                }
            }
            Err(_) if share.is_helper() => {
                share.stop_recruiting();
                Ok(())
            }
            // The driver can copy pageable slots too, though no kernel can reach them.
            Err(_) => {
                share.stop_recruiting();
                let mut pageable = Vec::<u8>::new();
                pageable
                    .try_reserve_exact(bytes)
                    .map_err(|_| Error::out_of_memory("host", bytes, Default::default()))?;
                // SAFETY: the same.
                unsafe { self.relay(share, pageable.as_mut_ptr() as usize, false) }
            }
        }
    }

    /// Returns with no work pending on the slots, whatever happens.
    ///
    /// # Safety
    /// As [`run`], and there are two slots at `address` that nothing else uses.
    unsafe fn relay(&self, share: &mut Share<'_>, address: usize, kernels: bool) -> Result<()> {
        let mut slots = [address, address + self.plan.slot].map(|address| Slot { address, fence: None, unpack: None });
        let drains_at_once = self.to.is_none() && self.plan.threads >= THREADS_THAT_FILL_THE_LINK;
        let sent = share.try_for_each(|piece| {
            slots.swap(0, 1);
            // SAFETY: the caller's promise, and each piece goes to one thread.
            unsafe {
                self.drain(&mut slots[0])?;
                self.send(piece, &mut slots[0], kernels)?;
                if drains_at_once { self.drain(&mut slots[0]) } else { Ok(()) }
            }
        });
        // SAFETY: the same.
        let outcome = sent.and_then(|()| slots.iter_mut().rev().try_for_each(|slot| unsafe { self.drain(slot) }));
        if outcome.is_err() {
            let streams = self.from.iter().chain(&self.to).flat_map(|leg| &leg.streams);
            // Even if this fails, the work is over.
            streams.for_each(|stream| drop(stream.synchronize()));
        }
        outcome
    }

    /// # Safety
    /// As [`relay`](Self::relay), and the slot is drained.
    unsafe fn send(&self, piece: usize, slot: &mut Slot, kernels: bool) -> Result<()> {
        let (pack, unpack) = self.plan.copy.piece(self.plan.piece, piece).through(slot.address);
        // Stores that bypass the cache suit the DMA that reads them, but `memcpy` is faster at reading uncached memory.
        let streaming = !pack.axes().is_empty() || self.plan.bytes() < STREAM_FROM;
        let queue_leg = |leg: &Leg<'_>, copy: &Strided, link: Side| {
            let (path, stream) = (direct_path(copy, Some(link), kernels), leg.stream(piece));
            // SAFETY: the caller's promise; the slot is kept until this fence is complete.
            unsafe { queue(path, copy, Some(link), leg.device, stream) }.map(|()| stream.fence())
        };
        match &self.from {
            Some(leg) => slot.fence = Some(queue_leg(leg, &pack, Side::To)?),
            // SAFETY: the caller's promise.
            None => unsafe { pack.copy_on_cpu(streaming) },
        }
        match &self.to {
            Some(leg) => {
                slot.fence.iter().try_for_each(|filled| leg.stream(piece).wait(filled))?;
                slot.fence = Some(queue_leg(leg, &unpack, Side::From)?);
            }
            None => slot.unpack = Some(unpack),
        }
        Ok(())
    }

    /// # Safety
    /// As [`relay`](Self::relay).
    unsafe fn drain(&self, slot: &mut Slot) -> Result<()> {
        slot.fence.take().map(|fence| fence.wait()).transpose()?;
        if let Some(unpack) = slot.unpack.take() {
            // SAFETY: the caller's promise, and the device has filled the slot.
            unsafe { unpack.copy_on_cpu(self.plan.bytes() >= STREAM_FROM) };
        }
        Ok(())
    }
}
