//! Gather and scatter.

use bytemuck::Pod;
use memres_kernel::{Side, Strided};

use super::ends::Ends;
use super::execute::{on_device, ordered};
use super::plan::SLOT;
use super::{CopyOptions, kernel, with_scratch};
use crate::sim::Access;
use crate::view::RawView;
use crate::{AsView, AsViewMut, Error, Result, Shape, Stream, crew};

/// Rows of this size are worth a copy each.
const LARGE_ROW: usize = 512 << 10;
/// The indices in one list for the kernel.
const LIST: usize = 1 << 19;

/// Copies the rows of `from` at `indices` to `to`, in that order. A row is all that has one index on the first axis: at
/// rank 1, an element. It blocks as [`copy`](crate::copy) does.
///
/// ```
/// use memres::{Device, DeviceBuffer};
///
/// let stream = Device::simulated().new_stream()?;
/// let b = DeviceBuffer::from_slice(&[0, 10, 20, 30, 40], &stream)?;
/// let mut a = [0; 3];
/// memres::gather(&b, &[4, 1, 4], &mut a, &stream)?;
/// assert_eq!(a, [40, 10, 40]);
/// # Ok::<(), memres::Error>(())
/// ```
///
/// # Errors
/// Before any write, if an index is out of range or `to` does not have one such row for each.
pub fn gather<T: Pod>(
    from: &(impl AsView<T> + ?Sized),
    indices: &[usize],
    to: &mut (impl AsViewMut<T> + ?Sized),
    stream: &Stream,
) -> Result<()> {
    Indexed { from: from.as_view().raw, to: to.as_view_mut().raw, indices, side: Side::From }.checked()?.run(stream)
}

/// Copies the rows of `from` to the rows of `to` at `indices`: the reverse of [`gather`].
///
/// # Errors
/// Also if an index is repeated.
pub fn scatter<T: Pod>(
    from: &(impl AsView<T> + ?Sized),
    to: &mut (impl AsViewMut<T> + ?Sized),
    indices: &[usize],
    stream: &Stream,
) -> Result<()> {
    Indexed { from: from.as_view().raw, to: to.as_view_mut().raw, indices, side: Side::To }.checked()?.run(stream)
}

#[derive(Clone, Copy)]
struct Indexed<'a> {
    from: RawView<'a>,
    to: RawView<'a>,
    indices: &'a [usize],
    /// The side that the indices are for.
    side: Side,
}

/// All of `indices` are below `rows`.
fn first_repeated(indices: &[usize], rows: usize) -> Option<usize> {
    if rows / 64 > indices.len() {
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        return sorted.array_windows().find_map(|&[this, next]| (this == next).then_some(this));
    }
    let mut seen = vec![0u64; rows.div_ceil(64)];
    indices.iter().copied().find(|index| {
        let (word, bit) = (&mut seen[index / 64], 1 << (index % 64));
        std::mem::replace(word, *word | bit) & bit != 0
    })
}

impl<'a> Indexed<'a> {
    /// The side that the indices are for, and the one with a row for each.
    fn sides(&self) -> (RawView<'a>, RawView<'a>) {
        if self.side == Side::From { (self.from, self.to) } else { (self.to, self.from) }
    }

    fn checked(self) -> Result<Self> {
        let (indexed, listed) = self.sides();
        let no_rows = || Error::OutOfBounds("a view of rank 0 has no rows".into());
        let (&rows, row) = indexed.shape.extents().split_first().ok_or_else(no_rows)?;
        if listed.shape.extents().split_first() != Some((&self.indices.len(), row)) {
            let (chosen, listed) = ([&[self.indices.len()], row].concat(), listed.shape.extents().to_vec());
            let (from, to) = if self.side == Side::From { (chosen, listed) } else { (listed, chosen) };
            return Err(Error::Mismatch { from, to });
        }
        if let Some(index) = self.indices.iter().find(|&&index| index >= rows) {
            return Err(Error::OutOfBounds(format!("index {index} is outside {rows} rows")));
        }
        match (self.side == Side::To).then(|| first_repeated(self.indices, rows)).flatten() {
            Some(index) => {
                Err(Error::OutOfBounds(format!("index {index} is repeated, so a scatter would write its row twice")))
            }
            None => Ok(self),
        }
    }

    /// The source's and destination's row for the index at `position`.
    fn rows_at(&self, position: usize) -> (usize, usize) {
        if self.side == Side::From { (self.indices[position], position) } else { (position, self.indices[position]) }
    }

    fn strides(&self) -> (isize, isize) {
        let in_bytes = |view: &RawView<'_>| view.shape.strides()[0].wrapping_mul(view.element as isize);
        (in_bytes(&self.from), in_bytes(&self.to))
    }

    /// The copy of the first row on both sides, moved on by so many rows.
    fn shifted(&self, row: &Strided, (from, to): (usize, usize)) -> Strided {
        let (from_stride, to_stride) = self.strides();
        let from = row.address(Side::From).wrapping_add_signed(from as isize * from_stride);
        Strided::new(
            from,
            row.address(Side::To).wrapping_add_signed(to as isize * to_stride),
            row.run(),
            row.axes(),
            Side::To,
        )
    }

    fn run(&self, stream: &Stream) -> Result<()> {
        let (Self { from, to, indices, side }, listed) = (self, self.sides().1);
        if listed.bytes() == 0 {
            return Ok(());
        }
        let ends = Ends::of(from, to, &mut None)?;
        let row = RawView::geometry(&from.cut_axis(0, 0)?, &to.cut_axis(0, 0)?, ends.host_side().unwrap_or(Side::To));
        if let Some(device) = ends.common_device() {
            let (from_stride, to_stride) = self.strides();
            let queue = |stream: &Stream, (list, indices): (usize, &[usize])| {
                let first = self.shifted(&row, if *side == Side::From { (0, list * LIST) } else { (list * LIST, 0) });
                kernel::with_list(indices, device, stream, |list| {
                    let (reads, writes) = (from.span(), to.span());
                    let accesses = [(list, size_of_val(indices)), (reads.start, reads.len())]
                        .map(|(at, len)| Access::read(at, len));
                    let accesses = || [&accesses[..], &[Access::write(writes.start, writes.len())]].concat();
                    let launches = first.indexed_launches(list, indices.len(), from_stride, to_stride, *side);
                    // SAFETY: the indices are checked, and the views' other uses are ordered with the stream.
                    unsafe { kernel::launch(device, stream, launches, accesses) }
                })
            };
            let queue_all = |stream: &Stream| indices.chunks(LIST).enumerate().try_for_each(|list| queue(stream, list));
            ordered(from, to, false, stream, || on_device(device, stream, queue_all))
        } else if row.bytes() >= LARGE_ROW {
            (0..indices.len()).map(|position| self.rows_at(position)).try_for_each(|(from_row, to_row)| {
                CopyOptions::DEFAULT.copy_raw(&from.cut_axis(0, from_row)?, &to.cut_axis(0, to_row)?, stream)
            })
        } else if let Some((_, device)) = ends.devices {
            with_scratch(device, |scratch| self.run_through(scratch, 2 * SLOT / row.bytes(), stream))
        } else {
            ordered(from, to, true, stream, || {
                if !(from.memory.is_borrowed() && to.memory.is_borrowed()) {
                    stream.synchronize()?;
                }
                // SAFETY: both views are on the host, their other uses are done, and the indices are checked.
                unsafe { self.run_on_cpu(&row) };
                Ok(())
            })
        }
    }

    /// Indexes between that side and pinned scratch, which the CPU and every device can reach, and copies the rest.
    fn run_through(&self, scratch: RawView<'_>, rows_at_once: usize, stream: &Stream) -> Result<()> {
        let listed = self.sides().1;
        self.indices.chunks(rows_at_once).enumerate().try_for_each(|(round, indices)| {
            let part = listed.cut_axis(0, round * rows_at_once..round * rows_at_once + indices.len())?;
            let scratch = RawView { element: part.element, shape: Shape::row_major(part.shape.extents())?, ..scratch };
            if self.side == Side::From {
                Indexed { to: scratch, indices, ..*self }.run(stream)?;
                CopyOptions::DEFAULT.copy_raw(&scratch, &part, stream)
            } else {
                CopyOptions::DEFAULT.copy_raw(&part, &scratch, stream)?;
                Indexed { from: scratch, indices, ..*self }.run(stream)
            }
        })
    }

    /// # Safety
    /// Both sides are on the host and free of conflicting access, and the indices are checked.
    unsafe fn run_on_cpu(&self, row: &Strided) {
        let (count, (from_stride, to_stride)) = (self.indices.len(), self.strides());
        let each = ((256 << 10) / row.bytes().max(64)).max(1);
        let (from, to, bytes) = (row.address(Side::From), row.address(Side::To), row.bytes());
        crew::for_each(count.div_ceil(each), |piece| {
            for rows in (piece * each..count.min((piece + 1) * each)).map(|position| self.rows_at(position)) {
                let from = from.wrapping_add_signed(rows.0 as isize * from_stride) as *const u8;
                let to = to.wrapping_add_signed(rows.1 as isize * to_stride) as *mut u8;
                // SAFETY: the caller's promise; no two positions write the same row.
                unsafe {
                    if row.axes().is_empty() {
                        to.copy_from_nonoverlapping(from, bytes)
                    } else {
                        self.shifted(row, rows).copy_on_cpu(false)
                    }
                }
            }
        });
    }
}
