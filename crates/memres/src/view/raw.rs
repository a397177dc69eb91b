//! A view without its element type, which is all that copies need.

use std::ops::Range;

use memres_driver::TimelineKey;
use memres_kernel::{Axis, MAX_RANK, Side, Strided};

use super::{Cut, Shape};
use crate::buffer::{Mode, OpenUse, Uses};
use crate::{Device, Error, MemoryKind, Result, Stream};

/// Who orders the work on some memory.
#[derive(Clone, Copy)]
pub(crate) enum Owner<'a> {
    /// Host code, which has lent it with no work pending and must get it back so.
    Host,
    /// One of our buffers.
    Buffer(&'a Uses),
    /// Another runtime, on this stream, which meant this timeline to whoever lent the memory.
    Foreign(&'a Stream, TimelineKey),
}

#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    /// `Host` for any plain slice, which may yet turn out to be pinned.
    pub(crate) kind: MemoryKind,
    pub(crate) device: Option<&'a Device>,
    pub(crate) owner: Owner<'a>,
}

impl Memory<'_> {
    pub(crate) const SLICE: Self = Self { kind: MemoryKind::Host, device: None, owner: Owner::Host };

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.owner, Owner::Host)
    }
}

/// Its bytes, and their distances, fit in an `isize`.
#[derive(Clone, Copy)]
pub(crate) struct RawView<'a> {
    /// Of the first element.
    pub(crate) address: usize,
    pub(crate) element: usize,
    pub(crate) shape: Shape,
    pub(crate) memory: Memory<'a>,
}

/// How many `U`s the bytes at `address` are.
pub(crate) fn cast_len<U>(address: usize, bytes: usize) -> Result<usize> {
    let (size, align) = (size_of::<U>(), align_of::<U>());
    if bytes.is_multiple_of(size) && address.is_multiple_of(align) {
        return Ok(bytes.checked_div(size).unwrap_or(0));
    }
    let name = std::any::type_name::<U>();
    Err(Error::OutOfBounds(format!("{bytes} bytes at {address:#x} are not whole, aligned `{name}`s of {size} bytes")))
}

impl<'a> RawView<'a> {
    #[inline]
    pub(crate) fn flat<T>(address: usize, len: usize, memory: Memory<'a>) -> Self {
        Self { address, element: size_of::<T>(), shape: Shape::flat(len), memory }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.shape.len() * self.element
    }

    /// From the lowest byte to the highest.
    #[inline]
    pub(crate) fn span(&self) -> Range<usize> {
        let reach = self.shape.reach().unwrap_or(0..0);
        self.at(reach.start)..self.at(reach.end)
    }

    #[inline]
    fn at(&self, offset: isize) -> usize {
        self.address.wrapping_add_signed(offset.wrapping_mul(self.element as isize))
    }

    #[inline]
    pub(crate) fn part(self, (offset, shape): (isize, Shape)) -> Self {
        Self { address: self.at(offset), shape, ..self }
    }

    pub(crate) fn cut_axis(self, axis: usize, cut: impl Into<Cut>) -> Result<Self> {
        Ok(self.part(self.shape.cut_axis(axis, cut.into())?))
    }

    pub(crate) fn require_dense(&self, user: &str) -> Result<()> {
        if self.shape.is_row_major() {
            return Ok(());
        }
        Err(Error::OutOfBounds(format!("{user} needs dense elements in row-major order, not {:?}", self.shape)))
    }

    /// Lays `shape` over the elements, which must be dense.
    pub(crate) fn reshape(self, shape: Shape) -> Result<Self> {
        self.require_dense("a new shape")?;
        let (offset, shape) = shape.place_within(self.shape.len())?;
        self.part((offset as isize, shape)).checked()
    }

    pub(crate) fn checked(self) -> Result<Self> {
        let fits =
            |elements: usize| elements.checked_mul(self.element).is_some_and(|bytes| isize::try_from(bytes).is_ok());
        let reach = self.shape.reach().filter(|reach| fits(reach.end.abs_diff(reach.start)) && fits(self.shape.len()));
        reach.map(|_| self).ok_or(Error::TooLarge)
    }

    /// Refuses a view in which two indices could mean one element.
    pub(crate) fn writable(self) -> Result<Self> {
        if Self::geometry(&self, &self, Side::To).writes_overlap() {
            return Err(Error::Overlap("a view that can be written must not overlap itself"));
        }
        Ok(self)
    }

    /// The copy between two views of the same extents.
    #[inline]
    pub(crate) fn geometry(from: &RawView<'_>, to: &RawView<'_>, lead: Side) -> Strided {
        let mut axes = [Axis { extent: 1, from: 0, to: 0 }; MAX_RANK];
        let in_bytes = |stride: isize| stride.wrapping_mul(to.element as isize);
        for (axis, ((extent, to), from)) in axes.iter_mut().zip(to.shape.axes().zip(from.shape.strides())) {
            *axis = Axis { extent, from: in_bytes(*from), to: in_bytes(to) };
        }
        Strided::new(from.address, to.address, to.element, &axes[..to.shape.extents().len()], lead)
    }

    /// Orders `stream` after the work that conflicts with this use of the memory.
    pub(crate) fn begin(&self, mode: Mode, stream: &Stream) -> Result<Use<'a>> {
        self.memory.begin(self.span(), mode, stream)
    }
}

impl<'a> Memory<'a> {
    pub(crate) fn begin(&self, span: Range<usize>, mode: Mode, stream: &Stream) -> Result<Use<'a>> {
        Ok(match self.owner {
            Owner::Host => Use::Unordered,
            Owner::Buffer(uses) => Use::Tracked(uses.begin(span, mode, stream)?),
            Owner::Foreign(owner, timeline) => {
                if owner.uncaptured_key() != timeline {
                    return Err(Error::Invalid(
                        "foreign memory on a per-thread default stream cannot be used by another thread".into(),
                    ));
                }
                // Whoever launches a graph orders it with the work outside.
                let capture = owner.capture_id();
                if capture != stream.capture_id() {
                    return Err(crate::DriverError::Capturing(
                        "using foreign memory on another stream than its owner's",
                    )
                    .into());
                }
                order(stream, owner, capture.is_some())?;
                Use::Foreign { owner, user: stream.clone(), is_captured: capture.is_some() }
            }
        })
    }
}

/// Makes `later` wait for `earlier`. A capture that has begun since the use did would hide the work that counts.
fn order(later: &Stream, earlier: &Stream, is_captured: bool) -> Result<(), crate::DriverError> {
    if is_captured { later.wait_for(earlier) } else { later.wait_for_uncaptured(earlier) }
}

/// Work that is being queued on some memory. Dropping it makes the memory's later uses wait for that work.
pub(crate) enum Use<'a> {
    Unordered,
    Tracked(#[expect(dead_code, reason = "its drop closes the entry")] OpenUse<'a>),
    Foreign { owner: &'a Stream, user: Stream, is_captured: bool },
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        if let Self::Foreign { owner, user, is_captured } = self
            && order(owner, user, *is_captured).or_else(|_| owner.wait_for(user)).is_err()
        {
            // Even if this fails, the work is over.
            let _ = user.synchronize();
        }
    }
}
