//! CSV logs as loggers write them and as people bring them.

use std::assert_matches;
use std::io::{self, Read, Write};

use memres_trace::{Damage, ReadError, ReadOptions, StreamKind, Trace};

const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
7,23:59:59.999000,allocate,0x1000,4000,0
8,23:59:59.999500,allocate,0x2000,1200000000,0x7f5e10
8,00:00:00.000500,allocate failure,0x0,9000,0x7f5e10
7,00:00:00.001000,free,0x1000,4000,0
8,00:00:00.002000,free,0x2000,1200000000,0x7f5e10
";

fn read(text: impl AsRef<[u8]>) -> Trace {
    Trace::read(text.as_ref()).unwrap()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    Trace::read(text.as_ref()).unwrap_err().to_string()
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_clean_log_is_read_across_midnight() {
    let trace = read(LOG);
    assert_eq!((trace.events(), trace.workload().peak_live_bytes()), (4, 1_200_004_000));
    assert_eq!(trace.workload().streams(), [StreamKind::Legacy, StreamKind::Created]);
    let [failure] = trace.failures() else { panic!("{:?}", trace.failures()) };
    assert_eq!((failure.requested_bytes, failure.live_bytes, failure.micros), (9000, 1_200_004_000, 1500));
    assert!(trace.irregularities().notes().is_empty());
}

/// The fixture was written by `Logging` in memres 0.1.0, and must never change.
#[test]
fn a_log_of_the_first_release_still_opens() {
    let trace = read(include_bytes!("fixtures/memres-0.1.0.csv"));
    let workload = trace.workload();
    assert_eq!((workload.allocations(), workload.peak_live_bytes(), trace.failures().len()), (4, 3_001_100, 1));
    assert_eq!(workload.streams(), [StreamKind::Legacy, StreamKind::Created, StreamKind::PerThread]);
    assert!(trace.irregularities().notes().is_empty());
}

#[test]
fn other_spellings_give_the_same_trace() {
    let each_line = |change: &dyn Fn(&str) -> String| LOG.lines().map(|line| change(line) + "\n").collect::<String>();
    let spellings = [
        format!("\u{feff}{}", LOG.replace('\n', "\r\n")),
        LOG.replace('\n', "\r"),
        LOG.replace(',', ";").replace('.', ","),
        LOG.replace(',', "\t"),
        LOG.replace(',', " , "),
        LOG.to_uppercase(),
        LOG.trim_end().into(),
        LOG.replace('\n', "\n\n,,,,,\n"),
        format!("Run 7, second try\n\n{LOG}"),
        LOG.replace('.', ":").replace("0x0,", "(nil),").replace("0x7f5e10", "8347152").replace(",0\n", ",0x1\n"),
        LOG.replace("1200000000", "\"1,200,000,000\""),
        LOG.split_once('\n').unwrap().1.into(),
        each_line(&|line| format!("\"{}\"", line.replace(',', "\",\""))),
        each_line(&|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        each_line(&|line| format!("{line},,")),
        each_line(&|line| format!("{line},{}", if line.starts_with('T') { "Label" } else { "" })),
    ];
    for text in spellings {
        assert_eq!(Trace::read(text.as_bytes()).ok(), Some(read(LOG)), "{text}");
    }
    let (first, second) = LOG.as_bytes().split_at(100);
    assert_eq!(read([gzip(first), gzip(second)].concat()), read(LOG));
}

#[test]
fn the_per_thread_stream_is_one_for_each_thread_that_the_log_names() {
    let text = LOG.replace(",0\n", ",0x2\n").replace("0x7f5e10", "2");
    assert_eq!(read(&text).workload().streams(), [StreamKind::PerThread; 2]);
    let no_threads: String = text.split_inclusive('\n').map(|line| line.split_once(',').unwrap().1).collect();
    assert_eq!(read(no_threads).workload().streams(), [StreamKind::PerThread]);
}

#[test]
fn a_log_cut_anywhere_in_its_last_line_loses_only_that_line() {
    let last_line = LOG.trim_end().rfind('\n').unwrap() + 1;
    // One character of the stream is `0`, which reads as a whole row.
    for cut in (last_line + 1..LOG.len() - 1).filter(|&cut| !LOG[..cut].ends_with("000,0")) {
        let trace = read(&LOG[..cut]);
        assert_eq!(trace.workload(), read(&LOG[..last_line]).workload(), "{}", &LOG[..cut]);
        assert_eq!(trace.irregularities().cut_off_line, Some(6));
    }
    let compressed = gzip(LOG.as_bytes());
    assert!(read(&compressed[..compressed.len() - 12]).irregularities().cut_off_line.is_some());
}

#[test]
fn frees_with_no_allocation_are_counted() {
    let trace = read(LOG.replace("Stream\n", "Stream\n9,23:59:59.999000,free,0x9000,77,0x9\n"));
    assert_eq!(trace.workload(), read(LOG).workload());
    assert_eq!((trace.irregularities().unmatched_frees, trace.irregularities().unmatched_bytes), (1, 77));
}

#[test]
fn damage_is_refused_with_its_line_and_cause() {
    let cases = [
        (LOG.replacen("1200000000", "1.2E+09", 1), "line 3: the Size \"1.2E+09\" was rounded"),
        (LOG.replace("0x7f5e10", "1.40E+14"), "line 3: the Stream \"1.40E+14\" was rounded"),
        (LOG.replace("free,0x2000,1200000000", "free,0x2000,1.2E+09").trim_end().into(), "line 6: the Size"),
        (LOG.replace("23:59:59.999500", "59:59.9"), "line 3: the Time \"59:59.9\" is not a time"),
        (LOG.replace("0x2000", "0x1000"), "line 3: 0x1000 is allocated again"),
        (LOG.replace("7,00:00:00.001000,free", "\n\n7,00:00:00.001000,\u{1b}fre"), "line 7: the Action \"\\u{1b}fre\""),
        (LOG.replace(",4000,0\n8,23", "\n8,23"), "line 2: there is no Size"),
        (LOG.replace("1200000000", "1,200,000,000"), "line 3: the row has more values"),
        (LOG.replacen("0x2000", "\"0x2000", 1), "line 3: a quote is never closed"),
        (LOG.replace("1200000000", "18446744073709551615"), "line 3: the limit of 64 TiB"),
        (LOG.replace("Size", "Weight"), "line 1: there is no Size"),
        ("a,b\n1,2\n".into(), "line 1: this is not an allocation log"),
        ("\n".into(), "the log is empty"),
    ];
    for (text, message) in cases {
        for text in [text.replace('\n', "\r\n"), text] {
            assert!(refusal(&text).starts_with(message), "{message} is not {}", refusal(&text));
        }
    }
}

#[test]
fn input_past_a_limit_is_refused_without_being_read_to_its_end() {
    let endless_line = Trace::read(LOG.as_bytes().chain(io::repeat(b'7')));
    assert_matches!(endless_line, Err(ReadError::Line { line: 7, damage: Damage::Limit(65536, _) }));
    assert_matches!(Trace::read(LOG.as_bytes().chain(io::repeat(b'\n'))), Err(ReadError::Line { .. }));

    let bomb = gzip(format!("{LOG}{}", ",,,,,\n".repeat(100_000)).as_bytes());
    let small = ReadOptions { max_csv_bytes: 100_000, ..ReadOptions::default() };
    assert_matches!(small.read(&bomb[..]), Err(ReadError::TooLarge(_)));
    let few = ReadOptions { max_events: 3, ..ReadOptions::default() };
    assert_matches!(few.read(&bomb[..]), Err(ReadError::Line { line: 5, damage: Damage::Limit(3, _) }));
}

#[test]
fn random_damage_gives_a_balanced_trace_or_a_message() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut text = LOG.as_bytes().to_vec();
        for _ in 0..3 {
            text[random.usize(..LOG.len())] = random.choice(*b",;\"\n\r 09:.eE-x\0\xff").unwrap();
        }
        match Trace::read(&text[..random.usize(30..=LOG.len())]) {
            Ok(trace) => assert_eq!(trace.workload().calls(), 2 * trace.workload().allocations()),
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
        }
    }
}
