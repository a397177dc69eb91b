//! The CUDA back end.

mod api;
mod calls;
mod peers;

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use parking_lot::Mutex;

use self::api::{Api, Location, Properties, call, fetch};
use crate::{Capabilities, DeviceInfo, DriverError, Origin, RawStream, Result};

const CAPTURE_RELAXED: u32 = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;

/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, which older bindings lack.
const HOST_NUMA_ID: u32 = 134;

pub(crate) struct Cuda {
    api: &'static Api,
    origin: Origin,
    context: usize,
    info: DeviceInfo,
    /// Pinned words that no stream has stalled on yet.
    unused_gates: Mutex<&'static [AtomicU32]>,
    _context_owner: Option<Arc<CudaContext>>,
}

impl Cuda {
    pub(crate) fn device_count() -> Result<usize> {
        // SAFETY: it writes one integer.
        unsafe { fetch!(Api::get()?, cuDeviceGetCount()) }.map(|count| count as usize)
    }

    pub(crate) fn current_ordinal() -> Option<usize> {
        // SAFETY: it writes one integer, and fails if the thread has no context.
        unsafe { fetch!(Api::get().ok()?, cuCtxGetDevice()) }.ok().map(|ordinal| ordinal as usize)
    }

    /// Whether anything in the process has made the device's primary context.
    pub(crate) fn is_in_use(ordinal: usize) -> Result<bool> {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: it writes the two locals.
        unsafe { call!(Api::get()?, cuDevicePrimaryCtxGetState(ordinal as i32, &raw mut flags, &raw mut is_active)) }?;
        Ok(is_active != 0)
    }

    /// The primary context's handle. It is never released.
    pub(crate) fn primary_context(ordinal: usize) -> Result<usize> {
        let count = Self::device_count()?;
        if ordinal >= count {
            return Err(DriverError::NoDevice { ordinal, count });
        }
        // SAFETY: it writes one handle, and the device exists.
        unsafe { fetch!(Api::get()?, cuDevicePrimaryCtxRetain(ordinal as i32)) }
    }

    pub(crate) fn new(context: usize, ordinal: usize, owner: Option<Arc<CudaContext>>) -> Result<Self> {
        let api = Api::get()?;
        Ok(Self {
            api,
            origin: Origin::here(),
            context,
            info: describe(api, ordinal)?,
            unused_gates: Mutex::default(),
            _context_owner: owner,
        })
    }

    fn location(&self) -> Location {
        Location::device(self.info.ordinal as i32)
    }

    /// Runs `calls` with our context current, and then restores the thread's own.
    #[inline]
    fn in_context<T>(&self, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.origin.check()?;
        // SAFETY: it writes one handle.
        if unsafe { fetch!(self.api, cuCtxGetCurrent()) }? == self.context {
            return calls(self.api);
        }
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(self.api, cuCtxPushCurrent(self.context)) }?;
        let result = calls(self.api);
        // SAFETY: this undoes the push, which leaves nothing that could fail.
        let _ = unsafe { fetch!(self.api, cuCtxPopCurrent()) };
        result
    }

    /// The same for calls that a global-mode capture on any thread would otherwise forbid, and be broken by.
    #[inline]
    fn despite_captures<T>(&self, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.in_context(|api| {
            let mut mode = CAPTURE_RELAXED;
            // SAFETY: it swaps one integer with the thread's mode.
            let mut exchange = || unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
            exchange()?;
            let result = calls(api);
            let _ = exchange();
            result
        })
    }

    /// [`in_context`](Self::in_context), for calls that are given `stream`.
    #[inline]
    fn on_stream<T>(&self, stream: &RawStream, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.in_context(|api| stream.between_changes(self, || calls(api)))
    }

    #[inline]
    fn on_stream_despite_captures<T>(&self, stream: &RawStream, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.despite_captures(|api| stream.between_changes(self, || calls(api)))
    }
}

fn describe(api: &Api, ordinal: usize) -> Result<DeviceInfo> {
    let device = ordinal as i32;
    // SAFETY: it writes one integer.
    let read = |attribute: u32| unsafe { fetch!(api, cuDeviceGetAttribute(attribute, device)) };
    let has = |attribute: Attribute| read(attribute as u32).map(|value| value != 0);
    // SAFETY: it writes one integer.
    let reaches = |peer| peer != device && unsafe { fetch!(api, cuDeviceCanAccessPeer(device, peer)) } == Ok(1);
    let capabilities = Capabilities {
        virtual_memory: has(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)?,
        driver_pools: has(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?,
        managed_memory: has(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?,
        prefetch: has(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?,
        peer_access: (0..Cuda::device_count()? as i32).any(reaches),
    };
    let properties = Properties::at(Location::device(device));
    let granularity = match capabilities.virtual_memory {
        // SAFETY: it reads the properties and writes one integer.
        true => unsafe { fetch!(api, cuMemGetAllocationGranularity(&raw const properties, 0)) }?,
        false => 2 << 20,
    };
    let mut name = [0u8; 256];
    // SAFETY: it writes at most the given length.
    unsafe { call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)) }?;
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        ordinal,
        // SAFETY: it writes one integer.
        total_memory: unsafe { fetch!(api, cuDeviceTotalMem(device)) }?,
        granularity,
        numa_node: read(HOST_NUMA_ID).ok().and_then(|node| node.try_into().ok()),
        capabilities,
    })
}
