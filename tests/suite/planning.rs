//! The path that a copy takes on each side of each threshold, and that a plan says what the copy then does.

use memres::sim::{Call, Config};
use memres::{CopyOptions, Device, DeviceBuffer, DriverError, Error, HostBuffer, Path, Shape, View, ViewMut};

use crate::support::*;

fn dense(bytes: usize) -> Shape {
    rows(1, bytes, bytes)
}

fn rows(count: usize, run: usize, pitch: usize) -> Shape {
    Shape::pitched(count, run, pitch).unwrap()
}

/// Two planes of wide rows, which take a call of two-dimensional DMA each.
fn planes(rows: usize) -> Shape {
    Shape::strided(&[2, rows, 4096], &[4352 * (rows as isize + 1), 4352, 1], 0).unwrap()
}

fn copies_and_launches(rig: &Rig) -> usize {
    (rig.simulator().calls(Call::Copy) + rig.simulator().calls(Call::Launch)) as usize
}

/// Makes a copy from the first rig to the second, and checks its path and its number of driver calls.
#[track_caller]
fn assert_path_between(rigs: [&Rig; 2], options: &CopyOptions, ends: [(&str, Shape); 2], expected: Path) {
    let [stream] = rigs[0].streams();
    let [source, mut target] = [0, 1].map(|side| {
        let (kind, shape) = ends[side];
        let last: usize = shape.extents().iter().zip(shape.strides()).map(|(n, &step)| (n - 1) * step as usize).sum();
        rigs[side].holding(kind, &vec![0u8; last + 1], &rigs[side].streams::<1>()[0])
    });
    let (from, mut to) = (View::new(&*source, ends[0].1).unwrap(), ViewMut::new(&mut *target, ends[1].1).unwrap());
    let (plan, before) = (options.plan(&from, &to).unwrap(), copies_and_launches(rigs[0]));
    options.copy(&from, &mut to, &stream).unwrap();
    assert_eq!((plan.path(), plan.driver_calls()), (expected, copies_and_launches(rigs[0]) - before), "{plan}");
    assert_eq!(plan.scratch_bytes() > 0, expected == Path::Staged, "{plan}");
    rigs[0].verify();
}

/// The same from the first kind of memory to the second, and back.
#[track_caller]
fn assert_path(options: &CopyOptions, [first, second]: [(&str, Shape); 2], expected: Path) {
    let rig = Rig::simulated(Config::default());
    assert_path_between([&rig; 2], options, [first, second], expected);
    assert_path_between([&rig; 2], options, [second, first], expected);
}

#[test]
fn pageable_memory_is_staged_when_it_is_large_or_strided() {
    let (any, no_scratch) = (CopyOptions::default(), CopyOptions::default().no_scratch());
    for (options, shape, expected) in [
        (&any, dense(MIB - 1), Path::DriverPageable),
        (&any, dense(MIB), Path::Staged),
        (&no_scratch, dense(MIB), Path::DriverPageable),
        (&any, rows(4, 8, 16), Path::Staged),
        (&no_scratch, rows(4, 8, 16), Path::RowDma),
        (&any.clone().no_kernels(), planes(4), Path::Staged),
    ] {
        assert_path(options, [("pageable", shape), ("device", shape)], expected);
    }
}

#[test]
fn rows_of_pinned_memory_take_dma_the_kernel_or_threads_by_their_width() {
    for (kind, shape, expected) in [
        ("pinned", rows(4, 256, 512), Path::RowDma),
        ("pinned", rows(4, 255, 512), Path::Kernel),
        ("pinned", rows(1024, 128, 256), Path::Kernel),
        ("pinned", rows(2048, 64, 128), Path::Staged),
        ("pinned", rows(2047, 64, 128), Path::Kernel),
        ("pinned buffer", rows(2048, 64, 128), Path::Kernel),
        ("pinned", planes(4), Path::Kernel),
        ("pinned", planes(1024), Path::RowDma),
    ] {
        assert_path(&CopyOptions::default(), [(kind, shape), ("device", shape)], expected);
    }
    let (narrow, whole) = (rows(2048, 64, 128), rows(2048, 64, 64));
    assert_path(&CopyOptions::default(), [("pinned", whole), ("device", narrow)], Path::Kernel);
    assert_path(&CopyOptions::default().no_scratch(), [("pinned", narrow), ("device", whole)], Path::Kernel);
}

#[test]
fn rows_within_a_device_take_the_kernel_unless_it_is_forbidden() {
    let ends = [("device", rows(4, 256, 512)), ("managed", rows(4, 256, 512))];
    assert_path(&CopyOptions::default(), ends, Path::Kernel);
    assert_path(&CopyOptions::default().no_kernels(), ends, Path::RowDma);
}

#[test]
fn the_cpu_copies_within_the_host_unless_both_ends_are_in_stream_order() {
    for (kind, expected) in [("pageable", Path::Cpu), ("pinned", Path::Cpu), ("pinned buffer", Path::Dma)] {
        assert_path(&CopyOptions::default(), [(kind, dense(64)), ("pinned buffer", dense(64))], expected);
    }
}

#[test]
fn a_strided_copy_between_devices_needs_scratch() {
    let rigs = Device::simulated_group::<2>(Config::default()).map(Rig::on);
    for (shape, expected) in [(dense(64), Path::PeerDma), (rows(4, 8, 16), Path::Staged)] {
        assert_path_between(rigs.each_ref(), &CopyOptions::default(), [("device", shape); 2], expected);
    }
    let buffers = rigs.each_ref().map(|rig| DeviceBuffer::<u8>::zeroed(64, &rig.streams::<1>()[0]).unwrap());
    let [from, to] = buffers.each_ref().map(|buffer| buffer.view(rows(4, 8, 16)).unwrap());
    assert_matches!(CopyOptions::default().no_scratch().plan(&from, &to), Err(Error::Forbidden(_)));
}

#[test]
fn buffers_of_unrelated_machines_are_refused() {
    let rigs = [(); 2].map(|()| Rig::simulated(Config::default()));
    let holding = |rig: &Rig, kind| rig.holding(kind, &[0u8; 8], &rig.streams::<1>()[0]);
    for kind in ["device", "pinned buffer", "managed buffer"] {
        let refusal = memres::plan(&*holding(&rigs[0], kind), &*holding(&rigs[1], "device"));
        assert_matches!(refusal, Err(Error::Driver(DriverError::ForeignStream)), "{kind}");
    }
}

#[test]
fn a_staged_copy_has_enough_pieces_to_overlap_and_few_enough_to_be_cheap() {
    let rig = Rig::simulated(Config::default());
    let device = DeviceBuffer::<u8>::zeroed(24 * MIB, &rig.streams::<1>()[0]).unwrap();
    let host = vec![0u8; 24 * MIB];
    assert_eq!(memres::plan(&host, &device).unwrap().driver_calls(), 32);
    assert_eq!(memres::plan(&device, &host).unwrap().driver_calls(), 16);
    assert_eq!(memres::plan(&host[..3 * MIB], &device.slice(..3 * MIB).unwrap()).unwrap().driver_calls(), 8);

    assert_eq!(CopyOptions::default().max_scratch(6 * MIB).plan(&host, &device).unwrap().scratch_bytes(), 4 * MIB);
    let within_one_mib = CopyOptions::default().max_scratch(MIB).plan(&host, &device).unwrap();
    assert_eq!(within_one_mib.to_string(), "24.00 MiB through a pinned ring; driver calls: 48; scratch: 1.00 MiB");
}

#[test]
fn a_plain_slice_of_pinned_memory_is_not_staged() {
    let rig = Rig::simulated(Config::default());
    let ([stream], pinned) = (rig.streams(), HostBuffer::<u8>::zeroed(2 * MIB, &rig.device).unwrap());
    let (slice, mut device): (&[u8], _) = (&pinned, DeviceBuffer::<u8>::zeroed(2 * MIB, &stream).unwrap());
    let scratch = rig.stack("pool(pinned)");
    let options = CopyOptions::default().scratch(scratch.clone());
    let (whole, strided) = (rows(4, 8, 8), rows(4, 8, 16));
    for (from, to) in [(dense(MIB), dense(MIB)), (whole, strided), (strided, whole)] {
        options.copy(&View::new(slice, from).unwrap(), &mut device.view_mut(to).unwrap(), &stream).unwrap();
        assert_eq!(scratch.reserved_bytes(), 0, "{from:?} to {to:?}");
    }
}

/// The driver's copy of pageable memory may block its caller until the stream gets to it.
#[test]
fn a_pageable_transfer_reaches_the_driver_only_when_its_stream_is_ready() {
    let rig = Rig::simulated(Config::default());
    let [stream] = rig.streams();
    let mut device = DeviceBuffer::<u8>::zeroed(64, &stream).unwrap();
    let (gate, before) = (stream.stall().unwrap(), copies_and_launches(&rig));
    let (up, down) = (device.upload(vec![7; 64], &stream).unwrap(), device.download(vec![0; 64], &stream).unwrap());
    assert_eq!(copies_and_launches(&rig), before);
    gate.open();
    assert_eq!(up.wait().unwrap(), down.wait().unwrap());
}
