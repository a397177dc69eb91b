//! Choosing part of a view, by `ndarray`'s conventions.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::Shape;
use crate::{Error, Result};

/// What to take of one axis. Make them with [`s!`](crate::s).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut(Kind);

/// The numbers are wide enough for every integer type that converts to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Index(i128),
    Range { start: i128, end: Option<i128>, step: i128 },
    SteppedIndex,
}

impl Cut {
    /// Takes every `step`-th element of a range: from its start, or backwards from its end if `step` is negative.
    #[must_use]
    pub fn step_by(self, step: isize) -> Self {
        match self.0 {
            Kind::Range { start, end, .. } => Self(Kind::Range { start, end, step: step as i128 }),
            _ => Self(Kind::SteppedIndex),
        }
    }

    fn range(start: i128, end: Option<i128>) -> Self {
        Self(Kind::Range { start, end, step: 1 })
    }

    fn through(start: i128, last: i128) -> Self {
        Self::range(start, (last != -1).then_some(last + 1))
    }

    /// The first index taken, and unless the axis goes away, how many are and at what step.
    #[inline]
    fn resolve(self, extent: usize) -> Option<(usize, Option<(usize, isize)>)> {
        let place = |index: i128| usize::try_from(if index < 0 { index + extent as i128 } else { index }).ok();
        match self.0 {
            Kind::Index(index) => Some((place(index).filter(|&index| index < extent)?, None)),
            Kind::Range { start, end, step } if step != 0 => {
                let start = place(start).filter(|&start| start <= extent)?;
                let end = end.map_or(Some(extent), place).filter(|&end| end <= extent)?.max(start);
                let count = (end - start).div_ceil(step.unsigned_abs() as usize);
                Some((if step < 0 && count > 0 { end - 1 } else { start }, Some((count, step as isize))))
            }
            _ => None,
        }
    }
}

/// A [`Cut`] for each axis, from [`s!`](crate::s); or one range, for a view of rank 1.
pub trait Cuts {
    /// The cuts.
    fn into_cuts(self) -> impl AsRef<[Cut]>;
}

impl<const N: usize> Cuts for [Cut; N] {
    fn into_cuts(self) -> impl AsRef<[Cut]> {
        self
    }
}

impl Cuts for &[Cut] {
    fn into_cuts(self) -> impl AsRef<[Cut]> {
        self
    }
}

macro_rules! cuts_from {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Cut {
            fn from(index: $integer) -> Self {
                Self(Kind::Index(index as i128))
            }
        }

        cuts_from! { @ranges
            Range<$integer>: |range| Cut::range(range.start as i128, Some(range.end as i128));
            RangeFrom<$integer>: |range| Cut::range(range.start as i128, None);
            RangeTo<$integer>: |range| Cut::range(0, Some(range.end as i128));
            RangeInclusive<$integer>: |range| Cut::through(*range.start() as i128, *range.end() as i128);
            RangeToInclusive<$integer>: |range| Cut::through(0, range.end as i128);
        }
    )*};
    (@ranges $($type:ty: |$range:pat_param| $cut:expr;)*) => {$(
        impl From<$type> for Cut {
            fn from($range: $type) -> Self {
                $cut
            }
        }

        impl Cuts for $type {
            fn into_cuts(self) -> impl AsRef<[Cut]> {
                [Cut::from(self)]
            }
        }
    )*};
}

cuts_from!(usize, isize, i32);
cuts_from!(@ranges RangeFull: |_| Cut::range(0, None););

/// Says what to take of each axis of a view: an index, which removes the axis, or a range with an optional `;step`.
///
/// As in `ndarray`, negative numbers count from the end, and a negative step takes the range backwards.
///
/// ```
/// use memres::{View, s};
///
/// let numbers: Vec<i32> = (0..12).collect();
/// let part = View::new(&numbers, [3, 4])?.slice(s![-1, ..;-2])?;
/// assert_eq!(part.to_vec(&memres::Stream::NONE)?, [11, 9]);
/// # Ok::<(), memres::Error>(())
/// ```
#[macro_export]
macro_rules! s {
    ($($cut:expr $(; $step:expr)?),* $(,)?) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let cuts: [$crate::Cut; _] = [$($crate::Cut::from($cut)$(.step_by($step))?),*];
        cuts
    }};
}

impl Shape {
    /// The offset of the part's first element, and its shape from there.
    pub(crate) fn cut(&self, cuts: &[Cut]) -> Result<(isize, Self)> {
        let rank = self.extents().len();
        if cuts.len() != rank {
            return Err(Error::OutOfBounds(format!("{} cuts were given for a view of rank {rank}", cuts.len())));
        }
        let (mut offset, mut part) = (0isize, Self::SCALAR);
        for (axis, ((extent, stride), cut)) in self.axes().zip(cuts).enumerate() {
            let (first, range) = cut.resolve(extent).ok_or_else(|| misfit(*cut, axis, extent))?;
            offset = offset.wrapping_add(stride.wrapping_mul(first as isize));
            if let Some((count, step)) = range {
                part.push(count, stride.wrapping_mul(step))?;
            }
        }
        Ok((if part.is_empty() { 0 } else { offset }, part))
    }

    /// The same for a cut of one axis.
    pub(crate) fn cut_axis(&self, axis: usize, cut: Cut) -> Result<(isize, Self)> {
        let mut cuts = [Cut::from(..); memres_kernel::MAX_RANK];
        let cuts = &mut cuts[..self.extents().len()];
        *cuts.get_mut(axis).ok_or_else(|| Error::OutOfBounds(format!("there is no axis {axis} in {self:?}")))? = cut;
        self.cut(cuts)
    }
}

#[cold]
fn misfit(cut: Cut, axis: usize, extent: usize) -> Error {
    Error::OutOfBounds(match cut.0 {
        Kind::SteppedIndex => format!("the index for axis {axis} has a step, which only a range can"),
        Kind::Range { step: 0, .. } => format!("the step for axis {axis} is zero"),
        Kind::Index(index) => format!("index {index} is outside axis {axis}, which has {extent} elements"),
        Kind::Range { start, end, .. } => {
            let end = end.map(|end| end.to_string()).unwrap_or_default();
            format!("range {start}..{end} is outside axis {axis}, which has {extent} elements")
        }
    })
}
