//! The [`Driver`] trait in CUDA's terms. A borrowed raw handle is a live one, which the SAFETY comments rely on.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUmemPool_attribute as PoolAttribute};
use parking_lot::Mutex;

use super::api::{Access, Api, Properties, call, fetch};
use super::{CAPTURE_RELAXED, Cuda};
use crate::fork::quiet_in_child;
use crate::raw_stream::change_captures;
use crate::{
    Advice, DeviceInfo, Driver, DriverError, Known, PoolUsage, Processor, RawEvent, RawGraph, RawKernel, RawPool,
    RawStream, Result, Rows, Space, code,
};

const CAPTURE_ACTIVE: u32 = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
const GATES_PER_PAGE: usize = 1 << 14;

type Callback = Box<dyn FnOnce() + Send>;
type Retained = Arc<dyn Any + Send + Sync>;

#[inline(always)]
fn ask_if_capturing(api: &Api, stream: &RawStream) -> bool {
    let mut status = 0;
    // SAFETY: the handle is live, and it writes one integer.
    let code = unsafe { (api.cuStreamIsCapturing)(stream.0, &raw mut status) };
    status != 0 || code == code::CAPTURE_IMPLICIT
}

impl Cuda {
    #[inline(never)]
    fn is_default_capturing(&self, stream: &RawStream) -> bool {
        self.in_context(|api| Ok(ask_if_capturing(api, stream))).unwrap_or(false)
    }

    /// The id and the graph of the stream's capture.
    fn capture_info(&self, stream: &RawStream) -> Option<(u64, usize)> {
        let (mut status, mut id, mut graph) = (0, 0, 0);
        // SAFETY: it writes the three locals; the dependencies are optional.
        let found = self.on_stream(stream, |api| unsafe {
            call!(
                api,
                cuStreamGetCaptureInfo(stream.0, &raw mut status, &raw mut id, &raw mut graph, null_mut(), null_mut())
            )
        });
        (found.is_ok() && status == CAPTURE_ACTIVE).then_some((id, graph))
    }

    /// A zeroed word of pinned memory. It is never freed, since that would wait for the stalled stream.
    fn new_gate(&self) -> Result<&'static AtomicU32> {
        let mut unused = self.unused_gates.lock();
        if unused.is_empty() {
            let page = self.allocate(Space::Pinned, GATES_PER_PAGE * size_of::<u32>())? as *mut AtomicU32;
            // SAFETY: the page is ours for ever, aligned, and of this size.
            *unused = unsafe {
                page.write_bytes(0, GATES_PER_PAGE);
                std::slice::from_raw_parts(page, GATES_PER_PAGE)
            };
        }
        let (gate, rest) = unused.split_at(1);
        *unused = rest;
        Ok(&gate[0])
    }
}

/// # Safety
/// As [`Driver::map`], for one page.
unsafe fn map_page(api: &Api, properties: &Properties, address: usize, page: usize) -> Result<()> {
    // SAFETY: it reads the properties and writes one handle.
    let memory = unsafe { fetch!(api, cuMemCreate(page, properties, 0)) }?;
    // SAFETY: the caller owns the range. The mapping keeps the memory alive, so unmapping frees it.
    unsafe {
        let mapped = call!(api, cuMemMap(address, page, 0, memory, 0));
        let _ = call!(api, cuMemRelease(memory));
        mapped
    }
}

/// # Safety
/// `value` is a boxed `Retained` that is not used again.
unsafe extern "C" fn release_retained(value: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(value.cast::<Retained>()) });
}

/// # Safety
/// `done` is a boxed `Callback` that is not used again.
unsafe extern "C" fn call_back(_stream: usize, _status: i32, done: *mut c_void) {
    // SAFETY: the caller's promise.
    let done = unsafe { Box::from_raw(done.cast::<Callback>()) };
    done();
}

fn is_ready(answer: Result<()>) -> Result<bool> {
    match answer {
        Err(error) if error.code() == Some(code::NOT_READY) => Ok(false),
        answer => answer.map(|()| true),
    }
}

fn processor_id(processor: Processor) -> i32 {
    match processor {
        Processor::Host => -1,
        Processor::Device(ordinal) => i32::try_from(ordinal).unwrap_or(i32::MAX),
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn family(&self) -> usize {
        0
    }

    fn runs_unattended(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: it writes two integers.
        self.despite_captures(|api| unsafe { fetch!(api, cuMemGetInfo(&raw mut total)) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        self.despite_captures(|api| unsafe { call!(api, cuCtxSynchronize()) })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<usize> {
        const GLOBAL: u32 = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: each writes one address.
        self.despite_captures(|api| unsafe {
            match space {
                Space::Device => fetch!(api, cuMemAlloc(bytes)),
                Space::Pinned => fetch!(api, cuMemHostAlloc(bytes, sys::CU_MEMHOSTALLOC_PORTABLE)),
                Space::Managed => fetch!(api, cuMemAllocManaged(bytes, GLOBAL)),
            }
        })
    }

    unsafe fn free(&self, space: Space, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        quiet_in_child(self.despite_captures(|api| unsafe {
            match space {
                Space::Pinned => call!(api, cuMemFreeHost(address)),
                Space::Device | Space::Managed => call!(api, cuMemFree(address)),
            }
        }))
    }

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe {
            call!(api, cuMemHostRegister(address, bytes, sys::CU_MEMHOSTREGISTER_PORTABLE))
        })
    }

    unsafe fn unregister(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuMemHostUnregister(address)) })
    }

    fn look_up(&self, address: usize) -> Option<Known> {
        use sys::CUpointer_attribute::*;
        const HOST: u64 = sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64;
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let mut values = [0u64; 6];
        let places = values.each_mut().map(std::ptr::from_mut);
        let ask = |count| {
            // SAFETY: no attribute is wider than its place, and every target is little-endian. Any address will do.
            self.in_context(|api| unsafe {
                call!(api, cuPointerGetAttributes(count, names.as_ptr(), places.as_ptr(), address))
            })
        };
        // Each attribute of a pageable address costs a search, so the first goes alone.
        ask(1).ok()?;
        // SAFETY: it points into `values`, which the driver has just written.
        (unsafe { places[0].read() } != 0).then(|| ask(names.len() as u32))?.ok()?;
        let [kind, is_managed, ordinal, start, bytes, on_device] = values;
        let space = match (kind, is_managed) {
            // On some systems, kernels see registered memory at other addresses.
            _ if on_device != address as u64 => return None,
            (_, 1..) => Space::Managed,
            (HOST, _) => Space::Pinned,
            _ => Space::Device,
        };
        Some(Known { space, ordinal: ordinal as usize, range: start as usize..(start + bytes) as usize })
    }

    fn prefetch(&self, address: usize, bytes: usize, to: Processor, stream: &RawStream) -> Result<()> {
        // SAFETY: the handle is live, and the driver checks the range.
        self.on_stream_despite_captures(stream, |api| unsafe {
            call!(api, cuMemPrefetchAsync(address, bytes, processor_id(to), stream.0))
        })
    }

    fn advise(&self, address: usize, bytes: usize, advice: Advice) -> Result<()> {
        use sys::CUmem_advise::*;
        let (advice, processor) = match advice {
            Advice::ReadMostly => (CU_MEM_ADVISE_SET_READ_MOSTLY, Processor::Host),
            Advice::PreferredLocation(processor) => (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, processor),
            Advice::AccessedBy(processor) => (CU_MEM_ADVISE_SET_ACCESSED_BY, processor),
        };
        // SAFETY: the driver checks the range.
        self.despite_captures(|api| unsafe { call!(api, cuMemAdvise(address, bytes, advice, processor_id(processor))) })
    }

    fn reserve(&self, bytes: usize) -> Result<usize> {
        // SAFETY: it writes one address.
        self.despite_captures(|api| unsafe { fetch!(api, cuMemAddressReserve(bytes, self.info.granularity, 0, 0)) })
    }

    unsafe fn unreserve(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuMemAddressFree(address, bytes)) })
    }

    unsafe fn map(&self, address: usize, page: usize, count: usize) -> Result<()> {
        let (properties, access) = (Properties::at(self.location()), Access::read_write(self.location()));
        self.despite_captures(|api| {
            let mut mapped = 0;
            let result = (0..count)
                .try_for_each(|index| {
                    // SAFETY: each page lies in the caller's range.
                    unsafe { map_page(api, &properties, address + index * page, page) }.map(|()| mapped += 1)
                })
                // SAFETY: the whole range is mapped now, and there is one descriptor.
                .and_then(|()| unsafe { call!(api, cuMemSetAccess(address, page * count, &raw const access, 1)) });
            if result.is_err() {
                for index in 0..mapped {
                    // SAFETY: we have just mapped this page, and nobody has seen it.
                    let _ = unsafe { call!(api, cuMemUnmap(address + index * page, page)) };
                }
            }
            result
        })
    }

    unsafe fn unmap(&self, address: usize, page: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuMemUnmap(address, page)) })
    }

    fn peers(&self) -> Result<Vec<usize>> {
        self.devices_that_reach_us()
    }

    fn open_to_peer(&self, pages: Option<Range<usize>>, peer: usize) -> Result<()> {
        pages.map_or_else(|| self.open_allocations(peer), |pages| self.open_pages(pages, peer))
    }

    fn pool_create(&self, max: Option<usize>) -> Result<RawPool> {
        let mut properties = Properties::at(self.location());
        properties.max_size = max.map_or(0, |max| max.max(1));
        self.despite_captures(|api| {
            // SAFETY: it reads the properties and writes one handle.
            let pool = unsafe { fetch!(api, cuMemPoolCreate(&raw const properties)) }?;
            // SAFETY: the pool is new and ours, and this attribute is a 64-bit number.
            unsafe {
                call!(api, cuMemPoolSetAttribute(pool, PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &u64::MAX))
                    .inspect_err(|_| _ = call!(api, cuMemPoolDestroy(pool)))
            }?;
            Ok(RawPool(pool))
        })
    }

    fn pool_current(&self) -> Result<RawPool> {
        // SAFETY: it writes one handle.
        self.despite_captures(|api| unsafe { fetch!(api, cuDeviceGetMemPool(self.info.ordinal as i32)) }).map(RawPool)
    }

    unsafe fn pool_make_current(&self, pool: RawPool) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuDeviceSetMemPool(self.info.ordinal as i32, pool.0)) })
    }

    unsafe fn pool_destroy(&self, pool: RawPool) -> Result<()> {
        // SAFETY: the caller's promise.
        quiet_in_child(self.despite_captures(|api| unsafe { call!(api, cuMemPoolDestroy(pool.0)) }))
    }

    unsafe fn pool_allocate(&self, pool: RawPool, bytes: usize, stream: &RawStream) -> Result<usize> {
        // SAFETY: the caller's promise; it writes one address.
        self.despite_captures(|api| unsafe { fetch!(api, cuMemAllocFromPoolAsync(bytes, pool.0, stream.0)) })
    }

    unsafe fn pool_free(&self, address: usize, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuMemFreeAsync(address, stream.0)) })
    }

    unsafe fn pool_trim(&self, pool: RawPool) -> Result<()> {
        // SAFETY: the caller's promise.
        self.despite_captures(|api| unsafe { call!(api, cuMemPoolTrimTo(pool.0, 0)) })
    }

    unsafe fn pool_usage(&self, pool: RawPool) -> Result<PoolUsage> {
        self.despite_captures(|api| {
            let read = |attribute| {
                let mut bytes = 0;
                // SAFETY: the caller's promise; both attributes are 64-bit numbers.
                unsafe { call!(api, cuMemPoolGetAttribute(pool.0, attribute, &raw mut bytes)) }.map(|()| bytes)
            };
            Ok(PoolUsage {
                reserved: read(PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
                used: read(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            })
        })
    }

    fn stream_create(&self) -> Result<RawStream> {
        const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        self.despite_captures(|api| unsafe { fetch!(api, cuStreamCreate(NON_BLOCKING)) }).map(RawStream::private)
    }

    unsafe fn stream_destroy(&self, stream: &RawStream) {
        // SAFETY: the caller's promise.
        let _ = self.on_stream_despite_captures(stream, |api| unsafe { call!(api, cuStreamDestroy(stream.0)) });
    }

    fn stream_synchronize(&self, stream: &RawStream) -> Result<()> {
        // SAFETY: the handle is live.
        self.on_stream_despite_captures(stream, |api| unsafe { call!(api, cuStreamSynchronize(stream.0)) })
    }

    fn stream_id(&self, stream: &RawStream) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the handle is live, and it writes one integer.
        self.on_stream(stream, |api| unsafe { call!(api, cuStreamGetId(stream.0, &raw mut id)) }).map(|()| id)
    }

    fn stream_query(&self, stream: &RawStream) -> Result<bool> {
        // SAFETY: the handle is live.
        is_ready(self.on_stream_despite_captures(stream, |api| unsafe { call!(api, cuStreamQuery(stream.0)) }))
    }

    fn stream_wait(&self, stream: &RawStream, event: &RawEvent) -> Result<()> {
        // SAFETY: the handles are live.
        self.on_stream(stream, |api| unsafe { call!(api, cuStreamWaitEvent(stream.0, event.0, 0)) })
    }

    fn stream_stall(&self, stream: &RawStream) -> Result<Box<dyn FnOnce() + Send>> {
        const EQUAL: u32 = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        let gate = self.new_gate()?;
        // SAFETY: the handle is live, and the word stays pinned for ever.
        self.on_stream(stream, |api| unsafe {
            call!(api, cuStreamWaitValue32(stream.0, gate.as_ptr() as usize, 1, EQUAL))
        })?;
        Ok(Box::new(|| gate.store(1, Ordering::SeqCst)))
    }

    fn event_create(&self) -> Result<RawEvent> {
        const UNTIMED: u32 = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes one handle.
        self.despite_captures(|api| unsafe { fetch!(api, cuEventCreate(UNTIMED)) }).map(RawEvent)
    }

    fn event_destroy(&self, event: RawEvent) {
        // SAFETY: we own the handle.
        let _ = self.despite_captures(|api| unsafe { call!(api, cuEventDestroy(event.0)) });
    }

    fn event_record(&self, event: &RawEvent, stream: &RawStream) -> Result<()> {
        // SAFETY: the handles are live.
        self.on_stream(stream, |api| unsafe { call!(api, cuEventRecord(event.0, stream.0)) })
    }

    fn event_query(&self, event: &RawEvent) -> Result<bool> {
        // SAFETY: the handle is live.
        is_ready(self.despite_captures(|api| unsafe { call!(api, cuEventQuery(event.0)) }))
    }

    fn event_synchronize(&self, event: &RawEvent) -> Result<()> {
        // SAFETY: the handle is live.
        self.despite_captures(|api| unsafe { call!(api, cuEventSynchronize(event.0)) })
    }

    // On a stream of its own, since a callback holds its stream up. Unlike a host function, it also runs after an error.
    fn event_notify(&self, event: &RawEvent, done: Callback) -> Result<()> {
        let stream = self.stream_create()?;
        let queued = self.stream_wait(&stream, event).and_then(|()| {
            let done = Box::into_raw(Box::new(done));
            // SAFETY: the driver calls back exactly once if this succeeds; otherwise the box is still ours.
            self.despite_captures(|api| unsafe {
                call!(api, cuStreamAddCallback(stream.0, call_back, done.cast(), 0))
                    .inspect_err(|_| drop(Box::from_raw(done)))
            })
        });
        // SAFETY: we have just made the stream.
        unsafe { self.stream_destroy(&stream) };
        queued
    }

    fn is_capturing(&self, stream: &RawStream) -> bool {
        // Other handles carry their context with them.
        if stream.0 > RawStream::PER_THREAD.0 && !self.origin.is_inherited() {
            ask_if_capturing(self.api, stream)
        } else {
            self.is_default_capturing(stream)
        }
    }

    fn capture_id(&self, stream: &RawStream) -> Option<u64> {
        self.capture_info(stream).map(|(id, _)| id)
    }

    fn capture_retain(&self, stream: &RawStream, value: Retained) {
        const NO_DESTRUCTOR_SYNC: u32 = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        const MOVE: u32 = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // Graphs have no lock of their own, and several streams may be in one capture.
        static RETAINING: Mutex<()> = Mutex::new(());
        let value = Box::into_raw(Box::new(value)).cast();
        let Some((_, graph)) = self.capture_info(stream) else { return };
        let _alone = RETAINING.lock();
        // SAFETY: the graph is being captured, so it is live. It gets the object's one reference, and so the
        // destructor runs at most once.
        let _ = self.despite_captures(|api| unsafe {
            let object = fetch!(api, cuUserObjectCreate(value, release_retained, 1, NO_DESTRUCTOR_SYNC))?;
            call!(api, cuGraphRetainUserObject(graph, object, 1, MOVE))
        });
    }

    fn capture_begin(&self, stream: &RawStream) -> Result<()> {
        // SAFETY: the handle is live.
        self.in_context(|api| unsafe { call!(api, cuStreamBeginCapture(stream.0, CAPTURE_RELAXED)) })
    }

    fn capture_end(&self, stream: &RawStream) -> Result<RawGraph> {
        self.despite_captures(|api| {
            let mut graph = 0;
            // SAFETY: the handle is live, and it writes one handle.
            change_captures(|| unsafe { call!(api, cuStreamEndCapture(stream.0, &raw mut graph)) })?;
            // SAFETY: the graph is ours, and the executable does not need it.
            unsafe {
                let executable = fetch!(api, cuGraphInstantiateWithFlags(graph, 0));
                let _ = call!(api, cuGraphDestroy(graph));
                executable.map(RawGraph)
            }
        })
    }

    unsafe fn graph_launch(&self, graph: &RawGraph, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe { call!(api, cuGraphLaunch(graph.0, stream.0)) })
    }

    fn graph_destroy(&self, graph: RawGraph) {
        // SAFETY: we own the handle.
        let _ = self.despite_captures(|api| unsafe { call!(api, cuGraphExecDestroy(graph.0)) });
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe { call!(api, cuMemcpyAsync(to, from, bytes, stream.0)) })
    }

    unsafe fn copy_between(
        &self,
        to: (&dyn Driver, usize),
        from: (&dyn Driver, usize),
        bytes: usize,
        stream: &RawStream,
    ) -> Result<()> {
        let context = |driver: &dyn Driver| (driver as &dyn Any).downcast_ref::<Self>().map(|cuda| cuda.context);
        let (to_context, from_context) = context(to.0).zip(context(from.0)).ok_or(DriverError::ForeignStream)?;
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe {
            call!(api, cuMemcpyPeerAsync(to.1, to_context, from.1, from_context, bytes, stream.0))
        })
    }

    unsafe fn copy_rows(&self, rows: Rows, stream: &RawStream) -> Result<()> {
        let unified = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED;
        let description = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: unified,
            srcHost: std::ptr::null(),
            srcDevice: rows.from.0 as u64,
            srcArray: null_mut(),
            srcPitch: rows.from.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: unified,
            dstHost: null_mut(),
            dstDevice: rows.to.0 as u64,
            dstArray: null_mut(),
            dstPitch: rows.to.1,
            WidthInBytes: rows.width,
            Height: rows.count,
        };
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe { call!(api, cuMemcpy2DAsync(&raw const description, stream.0)) })
    }

    fn load_kernels(&self, ptx: &CStr, names: &[&CStr]) -> Result<Vec<RawKernel>> {
        self.despite_captures(|api| {
            // SAFETY: it reads a C string and writes one handle.
            let module = unsafe { fetch!(api, cuModuleLoadData(ptx.as_ptr())) }?;
            // SAFETY: the same, and the module is never unloaded.
            let find = |name: &&CStr| unsafe { fetch!(api, cuModuleGetFunction(module, name.as_ptr())) }.map(RawKernel);
            names.iter().map(find).collect()
        })
    }

    unsafe fn launch(
        &self,
        kernel: &RawKernel,
        (blocks, threads): (u32, u32),
        argument: &[u8],
        stream: &RawStream,
    ) -> Result<()> {
        let arguments = [argument.as_ptr()];
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe {
            call!(
                api,
                cuLaunchKernel(kernel.0, blocks, 1, 1, threads, 1, 1, 0, stream.0, arguments.as_ptr(), null_mut())
            )
        })
    }

    unsafe fn fill_words(&self, address: usize, word: [u8; 4], count: usize, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe {
            call!(api, cuMemsetD32Async(address, u32::from_ne_bytes(word), count, stream.0))
        })
    }

    unsafe fn fill(&self, address: usize, value: u8, bytes: usize, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_stream(stream, |api| unsafe { call!(api, cuMemsetD8Async(address, value, bytes, stream.0)) })
    }
}
