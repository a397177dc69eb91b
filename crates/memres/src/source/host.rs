use std::alloc::{self, Layout};
use std::sync::Arc;

use super::tally::{Tally, note_capture, take_graph_fence};
use crate::{Block, Error, Identity, MemoryKind, MemoryResource, Result, Stream, Usage};

/// Ordinary host memory from Rust's global allocator, at any alignment. It needs no device.
#[derive(Clone, Debug, Default)]
pub struct HostResource(Arc<Tally>);

impl HostResource {
    /// The host's memory.
    pub fn new() -> Self {
        Self::default()
    }
}

// SAFETY: each block is fresh from the allocator, and goes back only after its work and its graph.
unsafe impl MemoryResource for HostResource {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        if layout.size() == 0 {
            return Ok(Block::empty(layout, MemoryKind::Host));
        }
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) } as usize;
        if address == 0 {
            return Err(Error::out_of_memory(self.name(), layout.size(), self.usage()));
        }
        self.0.add(layout.size());
        note_capture(address, stream);
        Ok(Block::new(address, layout, MemoryKind::Host))
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if block.size() == 0 {
            return;
        }
        self.0.subtract(block.size());
        self.0.free_later(block.size(), stream, take_graph_fence(&block), move || {
            // SAFETY: the block is the allocator's with this layout, and by now its work is done.
            unsafe { alloc::dealloc(block.as_ptr(), block.layout()) };
            Ok(())
        });
    }

    fn name(&self) -> &str {
        "host"
    }

    fn usage(&self) -> Usage {
        self.0.usage()
    }

    fn reserved_bytes(&self) -> usize {
        self.usage().held()
    }

    fn trim(&self) -> Result<usize> {
        Ok(self.0.trim(self))
    }

    fn identity(&self) -> Identity {
        Identity::shared("host", (0, 0))
    }
}
