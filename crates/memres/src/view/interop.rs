//! cudarc's traits for our types.

use std::sync::Arc;

use bytemuck::Pod;
use memres_driver::cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
    sys,
};

use super::{InUse, InUseMut};
use crate::{HostBuffer, MemoryResource, PinnedVec, Registered};

impl<T> InUse<'_, T> {
    /// The pointer for a call of cudarc's, which the host orders if it is on another stream than was declared.
    fn pointer_on<'a>(&self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        let is_on_same_device = self.stream.device().is_some_and(|own| own.ordinal() == stream.context().ordinal());
        // The per-thread default stream has one handle, and is another stream on each thread.
        let is_on_same_thread = self.stream.uncaptured_key() == self.timeline.key();
        let is_same = is_on_same_device && is_on_same_thread && stream.cu_stream() == self.stream.as_raw();
        // After a failure the work is over too, and cudarc's call will meet it again.
        // A fence also reaches another thread's default stream, and the work from before a capture.
        let wait = || (is_on_same_thread && self.stream.synchronize().is_ok()) || self.timeline.fence().wait().is_ok();
        let waited = (!is_same).then(wait);
        (self.address, SyncOnDrop::Sync(waited.map(|_| stream)))
    }
}

macro_rules! device_pointers {
    ($($guard:ident),*) => {$(
        impl<T> DeviceSlice<T> for $guard<'_, T> {
            /// Zero unless the elements are dense, so that cudarc never touches the gaps between them.
            fn len(&self) -> usize {
                if self.shape().is_row_major() { self.shape().len() } else { 0 }
            }

            /// The declared stream if cudarc made it, and else its device's default stream.
            ///
            /// # Panics
            /// On the simulated device, which cudarc cannot name, since this call has no way to fail.
            fn stream(&self) -> &Arc<CudaStream> {
                self.stream.as_cudarc().unwrap_or_else(|| self.stand_in.get_or_init(|| default_stream(self)))
            }
        }

        impl<T> DevicePtr<T> for $guard<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
                self.pointer_on(stream)
            }
        }

        // SAFETY: the argument is a device pointer that lives as long as the launch's arguments.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $guard<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'b $guard<'_, T>) -> &mut Self {
                self.arg(&guard.address)
            }
        }
    )*};
}

device_pointers!(InUse, InUseMut);

fn default_stream<T>(guard: &InUse<'_, T>) -> Arc<CudaStream> {
    let device = guard.stream.device().filter(|device| device.simulator().is_none());
    let context = device.and_then(|device| CudaContext::new(device.ordinal()).ok());
    context.expect("cudarc was given memory of a device that it cannot use").default_stream()
}

impl<T> DevicePtrMut<T> for InUseMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.pointer_on(stream)
    }
}

// SAFETY: as for the shared guard.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut InUseMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b mut InUseMut<'_, T>) -> &mut Self {
        self.arg(&guard.0.address)
    }
}

macro_rules! host_slices {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        /// cudarc waits for its copy, which it does not for a plain slice.
        impl<T: Pod, $($generics)*> HostSlice<T> for $type {
            fn len(&self) -> usize {
                <[T]>::len(self)
            }

            unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
                (self, SyncOnDrop::sync_stream(stream))
            }

            unsafe fn stream_synced_mut_slice<'a>(&'a mut self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
                (self, SyncOnDrop::sync_stream(stream))
            }
        }
    )*};
}

host_slices!([R: MemoryResource + 'static] HostBuffer<T, R>, [R: MemoryResource] PinnedVec<T, R>, [H] Registered<T, H>);
