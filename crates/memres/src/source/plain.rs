//! The sources that make one driver call for each block.

use std::alloc::Layout;
use std::sync::Arc;

use memres_driver::{Space, code};

use super::huge_pages;
use super::tally::{Tally, check_alignment, note_capture, take_graph_fence, with_retry};
use crate::{Block, Device, DriverError, Error, Identity, MemoryKind, MemoryResource, Pages, Result, Stream, Usage};

/// Finding out by trying that so much cannot be mapped would take longer than asking first.
const ASK_BEFORE_MAPPING: usize = 256 << 20;

#[derive(Clone, Debug)]
struct Plain {
    name: &'static str,
    space: Space,
    kind: MemoryKind,
    device: Device,
    tally: Arc<Tally>,
}

impl Plain {
    fn new(name: &'static str, space: Space, kind: MemoryKind, device: &Device) -> Self {
        Self { name, space, kind, device: device.clone(), tally: Arc::default() }
    }

    fn take<T>(&self, bytes: usize, call: impl Fn() -> Result<T, DriverError>) -> Result<T> {
        let refusal = || Error::out_of_memory(self.name, bytes, self.tally.usage());
        with_retry(&self.device, self.kind, refusal, call).inspect(|_| self.tally.add(bytes))
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        if layout.size() == 0 {
            return Ok(Block::empty(layout, self.kind));
        }
        check_alignment(self.name, layout.align())?;
        let address = self.take(layout.size(), || {
            let pinned = (self.space == Space::Pinned).then(|| huge_pages::pin(&self.device, layout.size())).flatten();
            pinned.map_or_else(|| self.device.driver().allocate(self.space, layout.size()), Ok)
        })?;
        note_capture(address, stream);
        Ok(Block::new(address, layout, self.kind))
    }

    /// # Safety
    /// As [`MemoryResource::deallocate`].
    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        if block.size() == 0 {
            return;
        }
        self.device.run_deferred();
        self.tally.subtract(block.size());
        let (device, space) = (self.device.clone(), self.space);
        // SAFETY: the block is the driver's, and by the time of the call its work is done.
        let free = move |address| unsafe {
            let unpinned = (space == Space::Pinned).then(|| huge_pages::unpin(&device, address)).flatten();
            unpinned.unwrap_or_else(|| device.driver().free(space, address))
        };
        self.tally.free_later(block.size(), stream, take_graph_fence(&block), move || free(block.address()));
    }

    fn pages(&self) -> Option<&dyn Pages> {
        (self.space == Space::Device && self.device.info().capabilities.virtual_memory).then_some(self)
    }
}

// SAFETY: the driver maps new memory of the device.
unsafe impl Pages for Plain {
    unsafe fn map(&self, address: usize, page: usize, count: usize) -> Result<()> {
        let bytes = page * count;
        self.take(bytes, || {
            if bytes >= ASK_BEFORE_MAPPING && self.device.free_memory()? < bytes {
                return Err(DriverError::Call { call: "mapping", code: code::OUT_OF_MEMORY });
            }
            // SAFETY: the caller's promise.
            unsafe { self.device.driver().map(address, page, count) }
        })
    }

    unsafe fn unmap(&self, address: usize, page: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.driver().unmap(address, page) }?;
        self.tally.subtract(page);
        Ok(())
    }
}

/// Device memory from `cuMemAlloc`, which takes tens of microseconds: put a [`Pool`](crate::Pool) over it.
///
/// Like every source but the host's, it aligns to 256 bytes and refuses more. It counts the bytes allocated less those
/// freed through it and its clones.
#[derive(Clone, Debug)]
pub struct DeviceResource(Plain);

impl DeviceResource {
    /// The memory of `device`.
    pub fn new(device: &Device) -> Self {
        Self(Plain::new("device", Space::Device, MemoryKind::Device(device.ordinal() as u32), device))
    }
}

/// Page-locked host memory from `cuMemHostAlloc`, as `cudaMallocHost` gives it. Every device can reach it.
///
/// On Linux, blocks of 2 MiB and more are made of huge pages on the GPU's NUMA node and then registered, which is faster.
#[derive(Clone, Debug)]
pub struct PinnedResource(Plain);

impl PinnedResource {
    /// Pinned memory, allocated through `device`.
    pub fn new(device: &Device) -> Self {
        Self(Plain::new("pinned", Space::Pinned, MemoryKind::Pinned, device))
    }
}

/// Managed memory from `cuMemAllocManaged`.
#[derive(Clone, Debug)]
pub struct ManagedResource(Plain);

impl ManagedResource {
    /// Managed memory, allocated through `device`.
    ///
    /// # Errors
    /// If the device has no managed memory.
    pub fn new(device: &Device) -> Result<Self> {
        if !device.info().capabilities.managed_memory {
            return Err(DriverError::Unsupported("managed memory").into());
        }
        Ok(Self(Plain::new("managed", Space::Managed, MemoryKind::Managed, device)))
    }
}

macro_rules! plain_sources {
    ($($source:ident),*) => {$(
        // SAFETY: each block is fresh from the driver, and goes back only after its work and its graph.
        unsafe impl MemoryResource for $source {
            fn kind(&self) -> MemoryKind {
                self.0.kind
            }

            fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
                self.0.allocate(layout, stream)
            }

            unsafe fn deallocate(&self, block: Block, stream: &Stream) {
                // SAFETY: the caller's promise.
                unsafe { self.0.deallocate(block, stream) }
            }

            fn name(&self) -> &str {
                self.0.name
            }

            fn device(&self) -> Option<&Device> {
                Some(&self.0.device)
            }

            fn usage(&self) -> Usage {
                self.0.tally.usage()
            }

            fn reserved_bytes(&self) -> usize {
                self.usage().held()
            }

            fn available(&self) -> Option<usize> {
                (self.0.space != Space::Pinned).then(|| self.0.device.free_memory().ok()).flatten()
            }

            fn trim(&self) -> Result<usize> {
                Ok(self.0.tally.trim(self))
            }

            fn identity(&self) -> Identity {
                let ordinal = if self.0.space == Space::Device { self.0.device.ordinal() } else { 0 };
                Identity::shared(self.0.name, (self.0.device.driver().family(), ordinal))
            }

            fn pages(&self) -> Option<&dyn Pages> {
                self.0.pages()
            }
        }
    )*};
}

plain_sources!(DeviceResource, PinnedResource, ManagedResource);
