//! Living with cudarc, which needs a GPU.

use memres::cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t};
use memres::cudarc::driver::CudaContext;
use memres::{AsyncResource, Device, DeviceBuffer, Foreign, ForeignMut, MemoryResource, PinnedVec, Stream};

use crate::support::*;

#[test]
#[ignore = "needs a GPU"]
fn gpu_our_buffers_go_into_cudarcs_copies_and_cublas() {
    let context = CudaContext::new(0).unwrap();
    let (theirs, undeclared) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (stream, rig) = (Stream::try_from(theirs.clone()).unwrap(), Rig::gpu());
    let [filling] = rig.streams();
    let blas = CudaBlas::new(theirs.clone()).unwrap();
    let mut vector = PinnedVec::new(&rig.device).unwrap();
    vector.extend([1.0f32, 2.0, 3.0]).unwrap();
    let (mut x, mut y) =
        (DeviceBuffer::<f32>::zeroed(3, &stream).unwrap(), DeviceBuffer::<f32>::zeroed(2, &stream).unwrap());

    let _stalled = brief_stall(&stream);
    theirs.memcpy_htod(&vector, &mut x.on_mut(&stream).unwrap()).unwrap();
    vector.fill(0.0);
    let _stalled = brief_stall(&filling);
    let matrix = DeviceBuffer::filled(6, 2.0f32, &filling).unwrap();
    let config = GemvConfig {
        trans: cublasOperation_t::CUBLAS_OP_N,
        m: 2,
        n: 3,
        alpha: 1.0,
        lda: 2,
        incx: 1,
        beta: 0.0,
        incy: 1,
    };
    // SAFETY: the sizes in `config` are those of the three buffers.
    unsafe {
        blas.gemv(config, &matrix.on(&stream).unwrap(), &x.on(&stream).unwrap(), &mut y.on_mut(&stream).unwrap())
    }
    .unwrap();
    assert_eq!(undeclared.clone_dtoh(&y.on(&stream).unwrap()).unwrap(), [12.0; 2]);
    assert_eq!(theirs.clone_dtoh(&theirs.clone_dtod(&y.on(&filling).unwrap()).unwrap()).unwrap(), [12.0; 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_cuda_slice_can_be_borrowed_with_no_host_wait() {
    let (context, rig) = (CudaContext::new(0).unwrap(), Rig::gpu());
    for theirs in [context.new_stream().unwrap(), context.default_stream(), context.per_thread_stream()] {
        let ([ours], owner) = (rig.streams(), Stream::try_from(theirs.clone()).unwrap());
        let mut slice = theirs.clone_htod(&[1u32; 1000]).unwrap();
        let mut copy = DeviceBuffer::<u32>::zeroed(1000, &ours).unwrap();
        let stalled = stall(&owner);
        memres::copy(&Foreign::from_cudarc(&slice).unwrap(), &mut copy, &ours).unwrap();
        ForeignMut::from_cudarc(&mut slice).unwrap().fill(2, &ours).unwrap();
        assert!(!stalled.has_timed_out());
        drop(stalled);
        assert_eq!((theirs.clone_dtoh(&slice).unwrap(), copy.to_vec(&ours).unwrap()), (vec![2; 1000], vec![1; 1000]));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_plain_cudarc_gains_from_an_installed_pool() {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let pool = AsyncResource::install(&Device::cuda(0).unwrap(), Some(256 * MIB)).unwrap();
    drop(theirs.alloc_zeros::<u8>(64 * MIB).unwrap());
    theirs.synchronize().unwrap();
    assert!(pool.reserved_bytes() >= 64 * MIB && theirs.alloc_zeros::<u8>(GIB).is_err());
    assert!(pool.trim().unwrap() >= 64 * MIB && pool.reserved_bytes() == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_containers_work_in_a_capture_that_cudarc_began() {
    use memres::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let stream = Stream::try_from(theirs.clone()).unwrap();
    let (mut source, mut result) =
        (DeviceBuffer::filled(4, 1u64, &stream).unwrap(), DeviceBuffer::<u64>::zeroed(4, &stream).unwrap());
    theirs.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let temporary = source.try_clone(&stream).unwrap();
    memres::copy(&temporary.slice(memres::s![..;-1]).unwrap(), &mut result, &stream).unwrap();
    drop(temporary);
    assert!(result.to_vec(&stream).is_err());
    let graph = theirs.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap().unwrap();
    source.copy_from_host(&[1, 2, 3, 4], &stream).unwrap();
    graph.launch().unwrap();
    assert_eq!(result.to_vec(&stream).unwrap(), [4, 3, 2, 1]);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_buffer_needs_no_cuda_runtime() {
    let stream = Device::cuda(0).unwrap().new_stream().unwrap();
    assert_eq!(DeviceBuffer::filled(2, 1.5f64, &stream).unwrap().to_vec(&stream).unwrap(), [1.5; 2]);
    let libraries = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(libraries.contains("libcuda.so") && !libraries.contains("libcudart"));
}
