//! Writing a known byte to any kind of memory, and finding where it has changed.

use std::ops::Range;

use crate::{Error, MemoryKind, MemoryResource, Result, Stream};

/// Conspicuous as a float, an index or an address.
const CANARY: u8 = 0xfd;
/// Device memory is read back in pieces of at most this size.
const READ_STEP: usize = 1 << 20;

pub(super) struct Canary {
    kind: MemoryKind,
    /// For device memory, which the CPU cannot touch. It never waits for the program's streams.
    side_stream: Stream,
}

impl Canary {
    pub(super) fn for_memory_of(resource: &dyn MemoryResource) -> Result<Self> {
        let kind = resource.kind();
        let side_stream = match resource.device() {
            _ if kind.is_host_accessible() => Stream::NONE,
            Some(device) => device.new_stream()?,
            None => return Err(Error::Invalid(format!("`guard` needs to know the device of `{resource:?}`"))),
        };
        Ok(Self { kind, side_stream })
    }

    /// Writes it now.
    ///
    /// # Safety
    /// The range is allocated, and no work on it is pending.
    pub(super) unsafe fn write(&self, range: Range<usize>) -> Result<()> {
        if self.kind.is_host_accessible() {
            // SAFETY: the caller's promise.
            unsafe { (range.start as *mut u8).write_bytes(CANARY, range.len()) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.queue(range, &self.side_stream) }?;
        self.finish_side_work()
    }

    /// Queues its writing, unless a capture is in the way.
    ///
    /// # Safety
    /// As [`Stream::fill_raw`].
    pub(super) unsafe fn queue(&self, range: Range<usize>, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        let fill = || unsafe { stream.fill_raw(range.start, CANARY, range.len()) };
        Ok(stream.unless_capturing("guarding a block", fill)?)
    }

    /// Leaves no work pending, even if it fails. Unlike the stream's own wait, it runs no deferred actions, of which the
    /// caller may be one.
    fn finish_side_work(&self) -> Result<()> {
        let Some(device) = self.side_stream.device() else { return Ok(()) };
        let wait_without_event = |_| device.driver().stream_synchronize(self.side_stream.raw_for(device, "waiting")?);
        Ok(self.side_stream.fence().wait().or_else(wait_without_event)?)
    }

    /// The address of the first byte that is something else.
    ///
    /// # Safety
    /// The range is allocated, and the host has seen its canary written.
    pub(super) unsafe fn first_change(&self, mut range: Range<usize>) -> Result<Option<usize>> {
        if self.kind.is_host_accessible() {
            // SAFETY: the caller's promise. A faulty program may be writing here, hence the volatile read.
            return Ok(range.find(|&address| unsafe { (address as *const u8).read_volatile() } != CANARY));
        }
        for start in range.clone().step_by(READ_STEP) {
            let mut bytes = vec![0u8; READ_STEP.min(range.end - start)];
            // SAFETY: the caller's promise, and `bytes` is left alone until the copy is seen to be done.
            unsafe { self.side_stream.copy_raw(bytes.as_mut_ptr() as usize, start, bytes.len()) }?;
            self.finish_side_work()?;
            if let Some(index) = bytes.iter().position(|&byte| byte != CANARY) {
                return Ok(Some(start + index));
            }
        }
        Ok(None)
    }
}
