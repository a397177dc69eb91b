//! Views, and copies between them, against a scalar reference.

use memres::sim::{Call, Config};
use memres::{
    AsView, AsViewMut, CopyOptions, Cut, DeviceBuffer, Error, HostBuffer, Mirror, Path, Pod, Shape, Stream, Target,
    View, ViewMut, s,
};
use ndarray::{Array3, ArrayViewD, ArrayViewMutD};

use crate::support::*;

/// A random box within a dense parent: stepped, reversed and permuted, and for a source perhaps broadcast.
struct Layout {
    parent_len: usize,
    extents: Vec<usize>,
    strides: Vec<isize>,
    offset: usize,
}

impl Layout {
    fn random(extents: &[usize], may_broadcast: bool, random: &mut fastrand::Rng) -> Self {
        let mut order: Vec<usize> = (0..extents.len()).rev().collect();
        if random.bool() {
            random.shuffle(&mut order);
        }
        let (mut strides, mut offset, mut parent_len) = (vec![0; extents.len()], 0, 1);
        for axis in order {
            let is_plain = random.u8(..3) > 0 || parent_len > 100_000;
            let (step, before, after) =
                if is_plain { (1, 0, 0) } else { (random.usize(1..3), random.usize(..2), random.usize(..3)) };
            let last = extents[axis].saturating_sub(1) * step;
            let (stride, first) = match random.u8(..12) {
                0 | 1 => (-((step * parent_len) as isize), before + last),
                2 if may_broadcast => (0, before),
                _ => ((step * parent_len) as isize, before),
            };
            strides[axis] = if extents[axis] == 1 { random.isize(..) } else { stride };
            offset += first * parent_len;
            parent_len *= before + last + 1 + after;
        }
        let lead = random.usize(..4);
        Self { parent_len: parent_len + lead, extents: extents.into(), strides, offset: offset + lead }
    }

    fn shape(&self) -> Shape {
        Shape::strided(&self.extents, &self.strides, self.offset).unwrap()
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        (0..self.extents.iter().product()).map(|mut rest: usize| {
            self.extents.iter().zip(&self.strides).rev().fold(self.offset, |position, (extent, stride)| {
                let index = std::mem::replace(&mut rest, 0);
                rest = index / extent;
                position.wrapping_add_signed((index % extent) as isize * stride)
            })
        })
    }
}

fn random_extents(most: usize, random: &mut fastrand::Rng) -> Vec<usize> {
    let (rank, mut room) = (random.usize(..=8), most);
    let mut extents: Vec<usize> = (0..rank)
        .map(|axis| {
            let fair = (room as f64).powf(1.0 / (rank - axis) as f64) as usize;
            let extent = if random.u8(..60) == 0 { 0 } else { random.usize(1..=(2 * fair).clamp(1, room)) };
            room /= extent.max(1);
            extent
        })
        .collect();
    random.shuffle(&mut extents);
    extents
}

fn elements<T: Pod>(len: usize, seed: u64) -> Vec<T> {
    let mut all = vec![T::zeroed(); len];
    fastrand::Rng::with_seed(seed).fill(memres::bytemuck::cast_slice_mut(&mut all));
    all
}

fn random_copies<T: Pod + PartialEq>(rig: &Rig, cases: usize, most: usize) {
    let [stream] = rig.streams();
    let mut random = fastrand::Rng::with_seed(rig.seed + 100 * size_of::<T>() as u64 + most as u64);
    for case in 0..cases {
        let extents = random_extents(most, &mut random);
        let (from, to) = (Layout::random(&extents, true, &mut random), Layout::random(&extents, false, &mut random));
        let kinds = (KINDS[case % KINDS.len()], KINDS[case / KINDS.len() % KINDS.len()]);
        let options = match random.u8(..8) {
            0 if most < 5000 => CopyOptions::default().no_kernels(),
            1 if most < 5000 => CopyOptions::default().no_scratch(),
            2 => CopyOptions::default().max_scratch(most),
            _ => CopyOptions::default(),
        };
        let (data, mut expected) = (elements::<T>(from.parent_len, 1), elements::<T>(to.parent_len, 2));
        let (source, mut target) = (rig.holding(kinds.0, &data, &stream), rig.holding(kinds.1, &expected, &stream));
        let (source, mut part) =
            (View::new(&*source, from.shape()).unwrap(), ViewMut::new(&mut *target, to.shape()).unwrap());
        let about =
            format!("{kinds:?}: {source:?} to {part:?} with {options:?}: {}", options.plan(&source, &part).unwrap());
        if random.u8(..6) == 0 {
            part.fill(data[0], &stream).unwrap();
            to.positions().for_each(|position| expected[position] = data[0]);
        } else {
            options.copy(&source, &mut part, &stream).unwrap_or_else(|error| panic!("{about}: {error}"));
            from.positions().zip(to.positions()).for_each(|(from, to)| expected[to] = data[from]);
        }
        assert!(target.as_view().to_vec(&stream).unwrap() == expected, "{about}");
    }
}

on_both_back_ends! {
    fn random_boxes_of_every_element_size_match_the_reference(rig) {
        let cases = if rig.device.simulator().is_some() { 36 } else { 216 };
        random_copies::<u8>(rig, cases, 3000);
        random_copies::<u16>(rig, cases, 2000);
        random_copies::<[u8; 3]>(rig, cases, 1000);
        random_copies::<u32>(rig, cases, 2000);
        random_copies::<u64>(rig, cases, 1000);
        random_copies::<[u32; 3]>(rig, cases, 1000);
        random_copies::<u128>(rig, cases, 1000);
    }

    fn large_random_boxes_match_the_reference(rig) {
        match rig.device.simulator() {
            Some(_) => random_copies::<[u64; 16]>(rig, 36, 6000),
            None => random_copies::<u32>(rig, 72, 2_000_000),
        }
    }

    fn a_halo_is_exchanged_within_one_array_and_a_real_overlap_is_refused(rig) {
        let [stream] = rig.streams();
        for kind in KINDS {
            let mut model = Array3::from_shape_fn((6, 6, 6), |(i, j, k)| (100 * i + 10 * j + k) as u32);
            let mut grid = rig.holding(kind, model.as_slice().unwrap(), &stream);
            let mut grid = ViewMut::new(&mut *grid, [6, 6, 6]).unwrap();
            memres::copy_within(&mut grid, s![.., .., -2], s![.., .., 0], &stream).unwrap();
            memres::copy_within(&mut grid, s![.., ..;2, 1..], s![.., 1..;2, 1..], &stream).unwrap();
            let (inner, face) = model.multi_slice_mut((ndarray::s![.., .., -2], ndarray::s![.., .., 0]));
            inner.assign_to(face);
            let (even, odd) = model.multi_slice_mut((ndarray::s![.., ..;2, 1..], ndarray::s![.., 1..;2, 1..]));
            even.assign_to(odd);
            let shifted = memres::copy_within(&mut grid, s![..5, .., ..], s![1.., .., ..], &stream);
            assert!(matches!(shifted, Err(Error::Overlap(_))) && memres::copy_within(&mut grid, s![0, 0, ..], s![0, 0, ..], &stream).is_ok());
            assert_eq!(grid.to_vec(&stream).unwrap(), model.as_slice().unwrap(), "{kind}");
        }
    }

    fn a_slice_at_the_far_end_of_more_than_four_billion_elements_is_exact(rig) {
        let [stream] = rig.streams();
        let mut parent = DeviceBuffer::<u8>::zeroed_in(5 << 30, &stream, rig.stack("device")).unwrap();
        let data = pattern(5 * 3, 1);
        // A pitch of 1 GiB times 4 is beyond both 32 bits and the driver's two-dimensional copy.
        let corner = s![..;2, -6..;2];
        let mut rows = parent.view_mut([5, 1 << 30]).unwrap();
        memres::copy(&View::new(&data, [3, 3]).unwrap(), &mut rows.as_view_mut().slice(corner).unwrap(), &stream).unwrap();
        assert_eq!(rows.as_view().slice(corner).unwrap().to_vec(&stream).unwrap(), data[..9]);
        assert_eq!(parent.slice(-6..).unwrap().to_vec(&stream).unwrap(), [data[6], 0, data[7], 0, data[8], 0]);
        let far_apart = parent.view(Shape::pitched(2, 300, 3 << 30).unwrap()).unwrap();
        let mut host = HostBuffer::from_slice(&[1u8; 600], &rig.device).unwrap();
        assert_eq!(memres::plan(&far_apart, &host.view([2, 300]).unwrap()).unwrap().driver_calls(), 1);
        CopyOptions::default().no_kernels().copy(&far_apart, &mut host.view_mut([2, 300]).unwrap(), &stream).unwrap();
        assert_eq!(*host, [0; 600]);
    }

    fn gather_and_scatter_move_elements_and_rows(rig) {
        let [stream] = rig.streams();
        let indices = [9, 2, 4, 0, 5];
        for (row, kinds) in [(1, &KINDS[..]), (7, &KINDS[..]), (140_000, &["pageable", "device"][..])] {
            let data = elements::<u32>(10 * row, 3);
            let picked: Vec<u32> = indices.iter().flat_map(|&index| &data[index * row..][..row]).copied().collect();
            let mut spread = vec![0; 10 * row];
            indices.iter().for_each(|&index| spread[index * row..][..row].copy_from_slice(&data[index * row..][..row]));
            for (big, small) in kinds.iter().flat_map(|big| kinds.iter().map(move |small| (*big, *small))) {
                let (mut all, mut some) = (rig.holding(big, &data, &stream), rig.holding(small, &vec![0; 5 * row], &stream));
                // Backwards along the rows on both sides, so that they are strided and the bytes the same.
                let cut = s![.., ..;if row == 7 { -1 } else { 1 }];
                let mut all_rows = ViewMut::new(&mut *all, [10, row]).unwrap().slice(cut).unwrap();
                let mut some_rows = ViewMut::new(&mut *some, [5, row]).unwrap().slice(cut).unwrap();
                memres::gather(&all_rows, &indices, &mut some_rows, &stream).unwrap();
                all_rows.fill(0, &stream).unwrap();
                memres::scatter(&some_rows, &mut all_rows, &indices, &stream).unwrap();
                assert_matches!(memres::scatter(&some_rows, &mut all_rows, &[1, 3, 6, 3, 7], &stream), Err(Error::OutOfBounds(_)));
                assert_matches!(memres::gather(&all_rows, &[1, 3, 6, 10, 7], &mut some_rows, &stream), Err(Error::OutOfBounds(_)));
                assert_matches!(memres::gather(&all_rows, &[1], &mut some_rows, &stream), Err(Error::Mismatch { .. }));
                assert!(some.as_view().to_vec(&stream).unwrap() == picked, "rows of {row} from {big} to {small}");
                assert!(all.as_view().to_vec(&stream).unwrap() == spread, "rows of {row} from {small} to {big}");
            }
        }
    }

    fn a_batch_makes_unrelated_copies_of_any_kind(rig) {
        let [stream] = rig.streams();
        let (count, row) = (300, 17_001);
        let data = pattern(count * row, 4);
        for (from, to) in [("pinned", "device"), ("device", "pageable"), ("pageable", "device"), ("device", "device"), ("pinned", "pageable")] {
            let (source, mut target) = (rig.holding(from, &data, &stream), rig.holding(to, &vec![0; data.len()], &stream));
            let sources = View::new(&*source, [count, row]).unwrap().rows().rev();
            let pairs = sources.zip(ViewMut::new(&mut *target, [count, row]).unwrap().rows()).enumerate().map(|(index, (from, to))| {
                if index % 100 == 0 { (from.reverse(0).unwrap(), to.reverse(0).unwrap()) } else { (from, to) }
            });
            memres::copy_batch(pairs, &stream).unwrap();
            assert!(target.as_view().to_vec(&stream).unwrap().chunks(row).eq(data.chunks(row).rev()), "{from} to {to}");
        }
        let (source, mut target) = (DeviceBuffer::filled(4, 1u8, &stream).unwrap(), DeviceBuffer::zeroed(4, &stream).unwrap());
        let (first, second) = target.split_at_mut(2).unwrap();
        let mismatched = [(source.slice(..2).unwrap(), first), (source.slice(..1).unwrap(), second)];
        assert!(memres::copy_batch(mismatched, &stream).is_err() && target.to_vec(&stream).unwrap() == [0; 4]);
    }

    fn mirrors_alias_what_is_there_and_write_back_what_is_not(rig) {
        let [stream] = rig.streams();
        let mut device = DeviceBuffer::from_slice(&[0, 1, 2, 3, 4, 5], &stream).unwrap();
        let mut column = device.view_mut([3, 2]).unwrap().slice(s![..;-1, 1]).unwrap();
        assert!(Mirror::copied(column.as_view(), Target::Device, &stream).unwrap().is_alias());
        let mut zeros = Mirror::new(column.as_view(), Target::Host, &stream).unwrap();
        assert_eq!(zeros.as_view().as_slice().unwrap(), [0; 3]);
        zeros.refresh(&stream).unwrap();
        assert_eq!((zeros.as_view().as_slice().unwrap(), zeros.as_view().kind()), (&[5, 3, 1][..], memres::MemoryKind::Pinned));
        drop(zeros);
        let mut mirror = Mirror::copied(column.as_view_mut(), Target::HostIn(rig.stack("host")), &stream).unwrap();
        mirror.as_view_mut().into_slice().unwrap()[0] = 50;
        assert!(!mirror.is_alias() && Mirror::aliasing(mirror.as_view(), Target::Host, &stream).unwrap().is_alias());
        mirror.write_back(&stream).unwrap();
        drop(mirror);
        assert_eq!(device.to_vec(&stream).unwrap(), [0, 1, 2, 3, 4, 50]);
    }
}

#[test]
fn slicing_follows_ndarray() {
    let array = Array3::from_shape_fn((4, 5, 6), |(i, j, k)| (100 * i + 10 * j + k) as u16);
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for extent in [4, 5, 6] {
            let (start, end, step) =
                (random.isize(-extent..extent), random.isize(-extent..=extent), [1, 2, 3, -1, -2][random.usize(..5)]);
            let is_index = random.u8(..4) == 0;
            ours.push(if is_index { Cut::from(start) } else { Cut::from(start..end).step_by(step) });
            theirs.push(if is_index {
                start.into()
            } else {
                ndarray::SliceInfoElem::Slice { start, end: Some(end), step }
            });
        }
        let (view, expected) = (
            View::try_from(array.view()).unwrap().slice(&ours[..]).unwrap(),
            array.view().into_dyn().slice_move(&theirs[..]),
        );
        assert_eq!(ArrayViewD::try_from(view).unwrap(), expected, "{theirs:?}");
        let round_trip = View::try_from(expected.t()).unwrap();
        assert!(round_trip.to_vec(&Stream::NONE).unwrap().iter().eq(expected.t().iter()), "{theirs:?}");
    }
    let mut array = array;
    let permuted = ViewMut::try_from(array.view_mut()).unwrap().permute(&[2, 0, 1]).unwrap().reverse(0).unwrap();
    ArrayViewMutD::try_from(permuted).unwrap()[[0, 1, 2]] = 7;
    assert_eq!(array[[1, 2, 5]], 7);
}

#[test]
fn shapes_are_checked_when_the_view_is_made() {
    let mut data = [0u32; 12];
    let refusal = |shape: memres::Result<Shape>| {
        shape.and_then(|shape| View::new(&[0u32; 12], shape).map(drop)).unwrap_err().to_string()
    };
    assert_eq!(refusal(Shape::pitched(3, 4, 5)), "shape [3, 4] with strides [5, 1] does not fit in 12 elements");
    assert!(
        refusal(Shape::strided(&[3], &[-1], 1)).contains("does not fit")
            && refusal(Shape::row_major(&[1; 9])).contains("at most 8")
    );
    for huge in [
        Shape::row_major(&[1 << 40, 1 << 40]),
        Shape::strided(&[3], &[isize::MAX], 0),
        Shape::strided(&[1 << 62], &[0], 0),
    ] {
        assert_eq!(refusal(huge), Error::TooLarge.to_string());
    }
    assert_matches!(ViewMut::new(&mut data, Shape::strided(&[3, 3], &[2, 1], 0).unwrap()), Err(Error::Overlap(_)));
    assert_matches!(ViewMut::new(&mut data, Shape::strided(&[2], &[0], 0).unwrap()), Err(Error::Overlap(_)));

    let view = View::new(&data, Shape::column_major(&[3, 4]).unwrap()).unwrap();
    assert_eq!(view.shape().strides(), [1, 3]);
    let mistakes = [
        view.slice(s![3, ..]),
        view.slice(s![.., ..5]),
        view.slice(s![..]),
        view.slice(s![..;0, ..]),
        view.slice(s![usize::MAX.., ..]),
    ];
    let more =
        [view.permute(&[0, 0]), view.reverse(2), view.broadcast(&[2, 4]), view.broadcast(&[4]), view.reshape([12])];
    assert!(mistakes.iter().chain(&more).all(Result::is_err));
    assert_eq!(view.slice(s![..1, ..]).unwrap().broadcast(&[2, 5, 4]).unwrap().shape().strides(), [0, 0, 3]);
    assert_matches!(memres::plan(&view, &view.transpose()), Err(Error::Mismatch { .. }));
}

#[test]
fn the_planner_follows_its_table() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let data = vec![0u8; 4 * MIB];
    let [pageable, pinned, device] = ["pageable", "pinned", "device"].map(|kind| rig.holding(kind, &data, &stream));
    let other = DeviceBuffer::<u8>::zeroed(4 * MIB, &stream).unwrap();
    let rows = |memory, width: usize, gap| {
        View::new(memory, Shape::pitched(2 * MIB / width, width, width + gap).unwrap()).unwrap()
    };
    let (all, no_kernels, no_scratch) =
        (CopyOptions::default(), CopyOptions::default().no_kernels(), CopyOptions::default().no_scratch());
    for (from, to, options, path, few_calls) in [
        (rows(&*device, 1024, 1), rows(&other, 1024, 0), &all, Path::Kernel, true),
        (rows(&*device, 1024, 1), rows(&*pinned, 1024, 0), &all, Path::RowDma, true),
        (rows(&*device, 1, 1), rows(&*pinned, 1, 0), &all, Path::Kernel, true),
        (rows(&*device, 1, 1), rows(&*pinned, 1, 0), &no_kernels, Path::RowDma, true),
        (rows(&*pinned, 8, 8), rows(&*device, 8, 0), &all, Path::Staged, false),
        (rows(&*pinned, 8, 8), rows(&*device, 8, 0), &no_scratch, Path::Kernel, true),
        (rows(&*pageable, 1, 1), rows(&*device, 1, 1), &all, Path::Staged, false),
        (rows(&*pageable, 1, 1), rows(&*device, 1, 1), &no_scratch, Path::RowDma, true),
    ] {
        let plan = options.plan(&from, &to).unwrap();
        assert!(
            plan.path() == path && plan.driver_calls() <= if few_calls { 1 } else { 16 },
            "{from:?} to {to:?}: {plan}"
        );
        assert_eq!(plan.scratch_bytes() > 0, path == Path::Staged);
    }
}

#[test]
fn a_million_one_byte_rows_take_the_planned_calls_and_no_kernel_when_forbidden() {
    let rig = Rig::simulated(Config::default());
    let ([stream], data) = (rig.streams(), pattern(2 * MIB, 1));
    let device = DeviceBuffer::from_slice(&data, &stream).unwrap();
    let every_other = device.slice(s![..;2]).unwrap();
    for options in [CopyOptions::default(), CopyOptions::default().no_kernels()] {
        let count = || [Call::Launch, Call::Copy].map(|call| rig.simulator().calls(call));
        let (mut host, before) = (vec![0; MIB], count());
        options.copy(&every_other, &mut host, &stream).unwrap();
        assert!(host.iter().eq(data.iter().step_by(2)));
        let [launches, copies] = [0, 1].map(|index| (count()[index] - before[index]) as usize);
        assert!(
            launches + copies == options.plan(&every_other, &host).unwrap().driver_calls() && launches + copies <= 8
        );
        assert_eq!(launches == 0, format!("{options:?}").contains("kernels: false"));
    }
    rig.verify();
}

#[test]
fn the_rows_of_an_empty_view_are_valid_slices() {
    let elements = [0u64];
    let rows_to_null = elements.as_ptr().addr().wrapping_neg() / 8;
    let last = View::new(&elements, [rows_to_null + 1, 0]).unwrap().rows().next_back().unwrap();
    assert_eq!(last.as_slice().map(<[u64]>::as_ptr), Some(elements.as_ptr()));
}

#[test]
fn any_number_of_zero_sized_elements_can_be_used() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    for len in [isize::MAX as usize + 1, usize::MAX] {
        let buffer = DeviceBuffer::<()>::zeroed(len, &stream).unwrap();
        drop(buffer.on(&stream).unwrap());
        assert_eq!(buffer.try_clone(&stream).unwrap().to_vec(&stream).unwrap().len(), len);
        buffer.as_view().reverse(0).unwrap().get(len / 2 + 1, &stream).unwrap();
    }
}
