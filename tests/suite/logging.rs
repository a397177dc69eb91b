use std::collections::HashSet;
use std::io::{self, Write};
use std::{fs, thread};

use memres::{Device, Error, HostResource, Logging, Stream};

use crate::support::*;

fn rows(path: &std::path::Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.starts_with("Thread,Time,Action,Pointer,Size,Stream\n") && text.ends_with('\n'));
    text.lines().skip(1).map(|line| line.split(',').map(String::from).collect()).collect()
}

#[test]
fn rows_say_what_happened() {
    let (folder, rig) = (tempfile::tempdir().unwrap(), Rig::with_capacity(16 * MIB));
    let path = folder.path().join("run.csv");
    let (log, [stream]) = (Logging::to_file(rig.stack("pool(device)"), &path).unwrap(), rig.streams());
    let block = take(&log, 1000, &stream).unwrap();
    let (address, handle) = (format!("{:#x}", block.address()), format!("{:p}", stream.as_raw()));
    take(&log, GIB, &rig.device.per_thread_stream()).unwrap_err();
    give(&log, block, &rig.device.legacy_stream());
    log.flush().unwrap();
    let rows: Vec<_> = rows(&path).into_iter().map(|row| row[2..].join(",")).collect();
    let failure = "allocate failure,0x0,1073741824,0x2".to_string();
    assert_eq!(rows, [format!("allocate,{address},1000,{handle}"), failure, format!("free,{address},1000,0")]);
}

#[test]
fn threads_that_reuse_one_address_leave_a_log_that_replays() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::simulated());
    let (path, stream) = (folder.path().join("run.csv"), device.new_stream().unwrap());
    let log = Logging::to_file(memres::stack("pool(device)", &device).unwrap(), &path).unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..20_000).for_each(|_| give(&log, take(&log, 256, &stream).unwrap(), &stream)));
        }
    });
    drop(log);
    let (rows, mut live) = (rows(&path), HashSet::new());
    assert_eq!((rows.len(), rows.iter().map(|row| &row[0]).collect::<HashSet<_>>().len()), (320_000, 8));
    assert!(rows.iter().all(|row| if row[2] == "allocate" { live.insert(&row[3]) } else { live.remove(&row[3]) }));
    // Midnight may pass once.
    assert!(rows.array_windows().filter(|[this, next]| this[1] > next[1]).count() <= 1);
}

struct FullDisk(usize);

impl Write for FullDisk {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(text.len()).ok_or(io::ErrorKind::StorageFull)?;
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_full_disk_is_reported_and_allocation_goes_on() {
    let log = Logging::to_writer(HostResource::new(), FullDisk(1000)).unwrap();
    log.flush().unwrap();
    for _ in 0..2 {
        (0..100_000).for_each(|_| give(&log, take(&log, 8, &Stream::NONE).unwrap(), &Stream::NONE));
        assert_matches!(log.flush(), Err(Error::Log { cause, .. }) if cause.kind() == io::ErrorKind::StorageFull);
    }
}

#[test]
fn no_two_loggers_write_one_file() {
    let folder = tempfile::tempdir().unwrap();
    let description = format!("log(device, path='{}/run-{{pid}}-{{device}}.csv')", folder.path().display());
    let devices = Device::simulated_group::<2>(Default::default());
    let loggers = devices.each_ref().map(|device| memres::stack(&description, device).unwrap());
    give(&loggers[1], take(&loggers[1], 8, &Stream::NONE).unwrap(), &Stream::NONE);
    loggers[1].find::<Logging>().unwrap().flush().unwrap();

    let refusal = memres::stack(&description, &devices[1]).unwrap_err().to_string();
    assert!(refusal.contains("another logger is writing to it"), "{refusal}");
    drop(loggers);
    let lengths =
        [0, 1].map(|device| rows(&folder.path().join(format!("run-{}-{device}.csv", std::process::id()))).len());
    assert_eq!(lengths, [0, 2]);
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let error = Logging::to_file(HostResource::new(), "/no/such/folder/run.csv").unwrap_err();
    assert!(error.to_string().starts_with("cannot write the allocation log /no/such/folder/run.csv: "), "{error}");
}
