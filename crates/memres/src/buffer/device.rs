use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use memres_driver::CaptureMark;

use super::device_of;
use super::storage::Storage;
use crate::view::{RawView, cast_len};
use crate::{
    AnyResource, AsView, AsViewMut, Block, Current, Device, DriverError, Error, MemoryKind, MemoryResource, Rejected,
    Result, Stream, View, ViewMut,
};

/// An array in memory that kernels can reach: device, pinned or managed.
///
/// It remembers the streams that read and write it. Using it on another stream inserts the wait that this needs, and
/// dropping it frees the memory behind all of them without blocking. A buffer that is used during a capture is kept
/// until the graph is gone.
///
/// ```
/// use memres::{Device, DeviceBuffer};
///
/// let device = Device::simulated();
/// let (first, second) = (device.new_stream()?, device.new_stream()?);
/// let mut buffer = DeviceBuffer::filled(4, 1.5f32, &first)?;
/// buffer.slice_mut(2..)?.copy_from_host(&[7.0, 8.0], &second)?;
/// assert_eq!(buffer.to_vec(&first)?, [1.5, 1.5, 7.0, 8.0]);
/// # Ok::<(), memres::Error>(())
/// ```
pub struct DeviceBuffer<T, R: MemoryResource + 'static = AnyResource> {
    storage: Storage<R>,
    len: usize,
    element: PhantomData<T>,
}

/// These use the [current resource](Current::device) of the stream's device.
impl<T: Pod> DeviceBuffer<T> {
    /// `len` zeros.
    pub fn zeroed(len: usize, stream: &Stream) -> Result<Self> {
        Self::zeroed_in(len, stream, current(stream)?)
    }

    /// `len` times `value`.
    pub fn filled(len: usize, value: T, stream: &Stream) -> Result<Self> {
        Self::filled_in(len, value, stream, current(stream)?)
    }

    /// A copy of `data`.
    pub fn from_slice(data: &[T], stream: &Stream) -> Result<Self> {
        Self::from_slice_in(data, stream, current(stream)?)
    }

    /// A copy of `bytes`, which need no alignment but must be whole elements.
    pub fn from_bytes(bytes: &[u8], stream: &Stream) -> Result<Self> {
        Self::from_bytes_in(bytes, stream, current(stream)?)
    }

    /// `len` elements with whatever the memory held before.
    ///
    /// # Safety
    /// No element is read before it is written.
    #[inline]
    pub unsafe fn uninit(len: usize, stream: &Stream) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::uninit_in(len, stream, current(stream)?) }
    }
}

pub(super) fn current(stream: &Stream) -> Result<AnyResource> {
    Current::device(device_of(stream)?).get()
}

impl<T: Pod, R: MemoryResource + 'static> DeviceBuffer<T, R> {
    /// `len` zeros in memory from `resource`.
    pub fn zeroed_in(len: usize, stream: &Stream, resource: R) -> Result<Self> {
        Self::filled_in(len, T::zeroed(), stream, resource)
    }

    /// `len` times `value` in memory from `resource`.
    pub fn filled_in(len: usize, value: T, stream: &Stream, resource: R) -> Result<Self> {
        // SAFETY: it is given out only once it is filled.
        let mut buffer = unsafe { Self::uninit_in(len, stream, resource) }?;
        buffer.fill(value, stream).map(|()| buffer)
    }

    /// A copy of `data` in memory from `resource`.
    pub fn from_slice_in(data: &[T], stream: &Stream, resource: R) -> Result<Self> {
        // SAFETY: it is given out only once it is filled.
        let mut buffer = unsafe { Self::uninit_in(data.len(), stream, resource) }?;
        buffer.copy_from_host(data, stream).map(|()| buffer)
    }

    /// A copy of `bytes`, which need no alignment but must be whole elements, in memory from `resource`.
    pub fn from_bytes_in(bytes: &[u8], stream: &Stream, resource: R) -> Result<Self> {
        // SAFETY: it is given out only once it is filled.
        let mut buffer = unsafe { Self::uninit_in(cast_len::<T>(0, bytes.len())?, stream, resource) }?;
        buffer.as_view_mut().cast::<u8>()?.copy_from_host(bytes, stream).map(|()| buffer)
    }

    /// `len` elements from `resource`, with whatever the memory held before.
    ///
    /// # Safety
    /// No element is read before it is written.
    #[inline]
    pub unsafe fn uninit_in(len: usize, stream: &Stream, resource: R) -> Result<Self> {
        Self::check(&resource, stream)?;
        Ok(Self { storage: Storage::allocate::<T>(len, stream, resource)?, len, element: PhantomData })
    }

    #[inline]
    fn check(resource: &R, stream: &Stream) -> Result<()> {
        match resource.kind() {
            found @ MemoryKind::Host => {
                Err(Error::WrongKind { user: "a DeviceBuffer", needs: "device, pinned or managed memory", found })
            }
            _ if stream.is_none() && resource.device().is_none() => {
                Err(DriverError::NoStream("a resource with no device").into())
            }
            _ => Ok(()),
        }
    }

    /// Takes over a block whose first `len` elements are initialised.
    ///
    /// # Safety
    /// `block` is a live block of `resource` that nothing else owns, and all its uses are ordered before `stream`'s next.
    pub unsafe fn from_raw_parts(
        block: Block,
        len: usize,
        resource: R,
        stream: &Stream,
    ) -> Result<Self, Rejected<(Block, R)>> {
        let fits = block.address().is_multiple_of(align_of::<T>())
            && len.checked_mul(size_of::<T>()).is_some_and(|bytes| bytes <= block.size());
        let misfit =
            || Error::OutOfBounds(format!("{block:?} cannot hold {len} aligned elements of {} bytes", size_of::<T>()));
        match Self::check(&resource, stream).and_then(|()| if fits { Ok(()) } else { Err(misfit()) }) {
            Ok(()) => {
                // SAFETY: the caller's promise.
                Ok(Self { storage: unsafe { Storage::from_parts(block, resource, stream) }, len, element: PhantomData })
            }
            Err(error) => Err(Rejected { error, value: (block, resource) }),
        }
    }

    /// Gives up the block, the length and the resource. The block may then be used and deallocated on `stream`.
    pub fn into_raw_parts(self, stream: &Stream) -> Result<(Block, usize, R), Rejected<Self>> {
        if let Err(error) = self.storage.order_before(stream) {
            return Err(Rejected { error, value: self });
        }
        let (block, resource) = self.storage.into_parts();
        Ok((block, self.len, resource))
    }

    /// The same bytes as elements of another type, which must fill them exactly.
    pub fn cast<U: Pod>(self) -> Result<DeviceBuffer<U, R>, Rejected<Self>> {
        match cast_len::<U>(self.storage.block().address(), self.len * size_of::<T>()) {
            Ok(len) => Ok(DeviceBuffer { storage: self.storage, len, element: PhantomData }),
            Err(error) => Err(Rejected { error, value: self }),
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many elements fit without growing.
    pub fn capacity(&self) -> usize {
        self.storage.block().size().checked_div(size_of::<T>()).unwrap_or(usize::MAX)
    }

    /// The kind of its memory.
    pub fn kind(&self) -> MemoryKind {
        self.storage.block().kind()
    }

    /// The resource that its memory goes back to.
    pub fn resource(&self) -> &R {
        self.storage.resource()
    }

    /// The device that its memory came from.
    pub fn device(&self) -> Option<&Device> {
        self.storage.device()
    }

    /// Shortens it to at most `len` elements, and keeps the memory.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

/// If one of these fails, the buffer is as it was. During a capture, elements from before it are not moved, since they would
/// be lost until the graph runs: that gives [`DriverError::Capturing`].
impl<T: Pod, R: MemoryResource + Clone + 'static> DeviceBuffer<T, R> {
    /// A copy in memory from the same resource.
    pub fn try_clone(&self, stream: &Stream) -> Result<Self> {
        self.clone_with_capacity(self.len, stream)
    }

    fn clone_with_capacity(&self, capacity: usize, stream: &Stream) -> Result<Self> {
        // SAFETY: it is given out only once the part that it keeps is filled.
        let mut clone = unsafe { Self::uninit_in(capacity, stream, self.resource().clone()) }?;
        clone.len = self.len;
        crate::copy(self, &mut clone, stream).map(|()| clone)
    }

    fn move_to_capacity(&mut self, capacity: usize, stream: &Stream) -> Result<()> {
        let start = CaptureMark::now(stream);
        let check = || match start.captures_since(stream).is_empty() || self.storage.uses.began_in_capture_of(stream) {
            false if !self.is_empty() => Err(DriverError::Capturing("moving a buffer's elements")),
            _ => Ok(()),
        };
        check()?;
        let moved = self.clone_with_capacity(capacity, stream)?;
        // Another thread may have begun a capture meanwhile.
        check()?;
        *self = moved;
        Ok(())
    }

    /// Makes room for exactly `additional` more elements, unless it has it: in place if the resource can.
    pub fn reserve(&mut self, additional: usize, stream: &Stream) -> Result<()> {
        let capacity = self.len.checked_add(additional).ok_or(Error::TooLarge)?;
        let bytes = capacity.checked_mul(size_of::<T>()).ok_or(Error::TooLarge)?;
        if capacity <= self.capacity() || self.storage.grow_in_place(bytes) {
            return Ok(());
        }
        match self.move_to_capacity(capacity, stream) {
            // In trying, a pool has gathered its free memory, some of which may lie just after ours.
            Err(error) if error.is_out_of_memory() && self.storage.grow_in_place(bytes) => Ok(()),
            outcome => outcome,
        }
    }

    /// Makes it `len` elements long. New ones are `value`.
    ///
    /// Where it can grow in place, it takes only what it needs, and statistics and logs count a free and an allocation.
    /// Where it has to move, it takes up to twice the room if there is any, like a `Vec`.
    pub fn resize(&mut self, len: usize, value: T, stream: &Stream) -> Result<()> {
        let old_len = self.len;
        if len > self.capacity()
            && !len.checked_mul(size_of::<T>()).is_some_and(|bytes| self.storage.grow_in_place(bytes))
        {
            let ample = len.max(old_len.saturating_mul(2));
            match self.reserve(ample - old_len, stream) {
                Err(_) if ample > len => self.reserve(len - old_len, stream)?,
                outcome => outcome?,
            }
        }
        self.len = len;
        let filled = self.slice_mut(old_len.min(len)..).and_then(|mut added| added.fill(value, stream));
        filled.inspect_err(|_| self.len = old_len)
    }

    /// Moves it into a block of just its length.
    pub fn shrink_to_fit(&mut self, stream: &Stream) -> Result<()> {
        if self.storage.block().size() > self.len * size_of::<T>() {
            self.move_to_capacity(self.len, stream)?;
        }
        Ok(())
    }
}

impl<T: Pod, R: MemoryResource + 'static> AsView<T> for DeviceBuffer<T, R> {
    fn as_view(&self) -> View<'_, T> {
        // SAFETY: the elements are ours and initialised, and the view borrows them.
        unsafe { View::from_raw(RawView::flat::<T>(self.storage.block().address(), self.len, self.storage.memory())) }
    }
}

impl<T: Pod, R: MemoryResource + 'static> AsViewMut<T> for DeviceBuffer<T, R> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        // SAFETY: we are borrowed exclusively.
        unsafe { ViewMut::from_raw(self.as_view().raw) }
    }
}

impl<T: Pod, R: MemoryResource + 'static> fmt::Debug for DeviceBuffer<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer").field("len", &self.len).field("block", self.storage.block()).finish()
    }
}
