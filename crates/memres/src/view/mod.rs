//! Typed, strided views of any kind of memory.

mod cut;
mod foreign;
mod in_use;
mod interop;
mod methods;
mod mirror;
#[cfg(feature = "ndarray")]
mod ndarray;
mod raw;
mod shape;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

pub use self::cut::{Cut, Cuts};
pub use self::foreign::{Foreign, ForeignMut};
pub use self::in_use::{InUse, InUseMut};
pub(crate) use self::methods::dense_like;
pub use self::mirror::{Mirror, Target};
pub(crate) use self::raw::{Memory, Owner, RawView, Use, cast_len};
pub use self::shape::{IntoShape, Shape};
use crate::{Error, MemoryKind, Result};

/// A shared view of elements in any kind of memory, with a rank of 0 to 8 and any strides.
pub struct View<'a, T> {
    pub(crate) raw: RawView<'a>,
    element: PhantomData<&'a T>,
}

/// An exclusive view of elements in any kind of memory. No two of its indices mean the same element.
///
/// Its methods take it by value; [`as_view_mut`](AsViewMut::as_view_mut) lends it for a while.
pub struct ViewMut<'a, T> {
    pub(crate) raw: RawView<'a>,
    element: PhantomData<&'a mut T>,
}

/// Anything whose elements can be read: a container, a view, a slice, an array or a `Vec`.
pub trait AsView<T> {
    /// All of its elements.
    fn as_view(&self) -> View<'_, T>;
}

/// Anything whose elements can be written.
pub trait AsViewMut<T>: AsView<T> {
    /// All of its elements.
    fn as_view_mut(&mut self) -> ViewMut<'_, T>;
}

macro_rules! both_views {
    ($($view:ident),*) => {$(
        impl<'a, T: Pod> $view<'a, T> {
            /// # Safety
            /// `raw` has initialised `T`s that may be used in this view's way for `'a`, as its owner orders them.
            #[inline]
            pub(crate) unsafe fn from_raw(raw: RawView<'a>) -> Self {
                Self { raw, element: PhantomData }
            }

            /// Some of its elements, and for an exclusive view each only once.
            #[inline]
            fn narrowed(raw: RawView<'a>) -> Self {
                Self { raw, element: PhantomData }
            }

            /// Its extents and strides.
            pub fn shape(&self) -> &Shape {
                &self.raw.shape
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.raw.shape.len()
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.raw.shape.is_empty()
            }

            /// The kind of its memory. A plain slice counts as pageable here, though copies notice if it is pinned.
            pub fn kind(&self) -> MemoryKind {
                self.raw.memory.kind
            }

            /// Part of it: `slice(s![.., ..2])`, or `slice(2..5)` at rank 1.
            #[inline]
            pub fn slice(self, cuts: impl Cuts) -> Result<Self> {
                Ok(Self::narrowed(self.raw.part(self.raw.shape.cut(cuts.into_cuts().as_ref())?)))
            }

            /// Part of it along one axis.
            pub fn slice_axis(self, axis: usize, cut: impl Into<Cut>) -> Result<Self> {
                self.raw.cut_axis(axis, cut).map(Self::narrowed)
            }

            /// The same elements, backwards along one axis.
            pub fn reverse(self, axis: usize) -> Result<Self> {
                self.slice_axis(axis, Cut::from(..).step_by(-1))
            }

            /// The same elements, with the axes in the opposite order.
            #[must_use]
            pub fn transpose(self) -> Self {
                Self::narrowed(self.raw.part((0, self.raw.shape.reversed_axes())))
            }

            /// The same elements, where new axis `i` is old axis `order[i]`.
            pub fn permute(self, order: &[usize]) -> Result<Self> {
                Ok(Self::narrowed(self.raw.part((0, permuted(&self.raw.shape, order)?))))
            }

            /// The parts before and from `index` along an axis. Work on one does not wait for work on the other, unless
            /// their addresses interleave.
            pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
                let parts = (self.raw.cut_axis(axis, ..index)?, self.raw.cut_axis(axis, index..)?);
                if let Owner::Buffer(uses) = self.raw.memory.owner {
                    uses.expect_sharing();
                }
                Ok((Self::narrowed(parts.0), Self::narrowed(parts.1)))
            }

            /// The views at each index of the first axis; none at rank 0.
            pub fn rows(self) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
                let (count, stride) = self.raw.shape.axes().next().unwrap_or((0, 0));
                // Empty rows may be far more than there are addresses to step over.
                let stride = if self.is_empty() { 0 } else { stride };
                let first = self.raw.cut_axis(0, 0).unwrap_or(self.raw);
                (0..count).map(move |row| Self::narrowed(first.part((stride.wrapping_mul(row as isize), first.shape))))
            }

            /// Its bytes, which must be dense, as one row of elements of another type.
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>> {
                self.raw.require_dense("a cast")?;
                let len = cast_len::<U>(self.raw.address, self.raw.bytes())?;
                Ok($view::narrowed(RawView::flat::<U>(self.raw.address, len, self.raw.memory)))
            }
        }

        impl<T: Pod> AsView<T> for $view<'_, T> {
            #[inline]
            fn as_view(&self) -> View<'_, T> {
                View::narrowed(self.raw)
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:?} in {} memory)", stringify!($view), self.raw.shape, self.raw.memory.kind)
            }
        }
    )*};
}

both_views!(View, ViewMut);

fn permuted(shape: &Shape, order: &[usize]) -> Result<Shape> {
    let rank = shape.extents().len();
    if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
        return Err(Error::OutOfBounds(format!("{order:?} does not name each of {rank} axes once")));
    }
    let mut permuted = Shape::SCALAR;
    order.iter().try_for_each(|&axis| permuted.push(shape.extents()[axis], shape.strides()[axis])).map(|()| permuted)
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<'a, T: Pod> View<'a, T> {
    /// Lays a shape over the dense elements of a slice, a container or a view. It must lie within them.
    pub fn new(elements: &'a (impl AsView<T> + ?Sized), shape: impl IntoShape) -> Result<Self> {
        elements.as_view().reshape(shape)
    }

    /// Borrows elements in host memory, from the address of the first one and with strides that count elements.
    ///
    /// # Safety
    /// The elements are initialised, and while a call uses the view nothing else writes them. They stay allocated for
    /// `'a`.
    pub unsafe fn from_raw_parts(first: *const T, extents: &[usize], strides: &[isize]) -> Result<Self> {
        let mut shape = Shape::SCALAR;
        Shape::strided(extents, strides, 0)?.axes().try_for_each(|(extent, stride)| shape.push(extent, stride))?;
        let raw = RawView { address: first as usize, element: size_of::<T>(), shape, memory: Memory::SLICE };
        raw.checked().map(Self::narrowed)
    }

    /// Lays a shape over its elements, which must be dense.
    pub fn reshape(self, shape: impl IntoShape) -> Result<Self> {
        crate::transfer::expect_strides(&self.raw.memory);
        self.raw.reshape(shape.into_shape()?).map(Self::narrowed)
    }

    /// Repeats it to the given extents, as NumPy does: axes are matched from the last, and those of extent one stretch.
    pub fn broadcast(self, extents: &[usize]) -> Result<Self> {
        let mismatch = || Error::Mismatch { from: self.raw.shape.extents().into(), to: extents.into() };
        let added = Shape::row_major(extents)?
            .extents()
            .len()
            .checked_sub(self.raw.shape.extents().len())
            .ok_or_else(mismatch)?;
        let mut shape = Shape::SCALAR;
        for (&extent, (own, stride)) in
            extents.iter().zip(std::iter::repeat_n((1, 0), added).chain(self.raw.shape.axes()))
        {
            shape.push(extent, if own == 1 { 0 } else { (own == extent).then_some(stride).ok_or_else(mismatch)? })?;
        }
        self.raw.part((0, shape)).checked().map(Self::narrowed)
    }

    /// Its elements, if they are dense, in row-major order, and lent by host code.
    pub fn as_slice(&self) -> Option<&'a [T]> {
        let is_slice = self.raw.memory.is_borrowed() && self.raw.shape.is_row_major();
        // SAFETY: the elements are initialised and on the host, no work writes them, and they are borrowed for `'a`.
        is_slice.then(|| unsafe { std::slice::from_raw_parts(self.raw.address as *const T, self.len()) })
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// Lays a shape over the dense elements of a slice, a container or a view. It must lie within them, and not overlap
    /// itself.
    pub fn new(elements: &'a mut (impl AsViewMut<T> + ?Sized), shape: impl IntoShape) -> Result<Self> {
        elements.as_view_mut().reshape(shape)
    }

    /// Borrows elements in host memory, which must not overlap each other.
    ///
    /// # Safety
    /// As [`View::from_raw_parts`], and nothing else reads them meanwhile either.
    pub unsafe fn from_raw_parts(first: *mut T, extents: &[usize], strides: &[isize]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { View::from_raw_parts(first, extents, strides) }?.raw.writable().map(Self::narrowed)
    }

    /// Lays a shape over its elements, which must be dense.
    pub fn reshape(self, shape: impl IntoShape) -> Result<Self> {
        View::<T>::narrowed(self.raw).reshape(shape)?.raw.writable().map(Self::narrowed)
    }

    /// Its elements, if they are dense, in row-major order, and lent by host code.
    pub fn into_slice(self) -> Option<&'a mut [T]> {
        let len = self.as_view().as_slice()?.len();
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        Some(unsafe { std::slice::from_raw_parts_mut(self.raw.address as *mut T, len) })
    }
}

impl<'a, T: Pod> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self::narrowed(view.raw)
    }
}

impl<T: Pod> AsViewMut<T> for ViewMut<'_, T> {
    #[inline]
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::narrowed(self.raw)
    }
}

macro_rules! host_slices {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Pod, $($generics)*> AsView<T> for $type {
            #[inline]
            fn as_view(&self) -> View<'_, T> {
                View::narrowed(RawView::flat::<T>(self.as_ptr() as usize, self.len(), Memory::SLICE))
            }
        }

        impl<T: Pod, $($generics)*> AsViewMut<T> for $type {
            #[inline]
            fn as_view_mut(&mut self) -> ViewMut<'_, T> {
                ViewMut::narrowed(RawView::flat::<T>(self.as_mut_ptr() as usize, self.len(), Memory::SLICE))
            }
        }
    )*};
}

host_slices!([] [T], [] Vec<T>, [const N: usize] [T; N]);
