//! One device with its stacks and threads, and the checks when they have finished.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use memres::sim::{Call, Config, Fault};
use memres::{
    AnyResource, Capabilities, Current, DriverError, Error, Gate, Guard, MemoryResource, Pool, Statistics, Stream, code,
};

use super::modelled::Modelled;
use super::operations::OPERATIONS;
use super::worker::Worker;
use crate::layer_conformance::random_stack;
use crate::support::*;

const CAPACITY: usize = 16 * GIB;
const OPERATIONS_PER_ROUND: usize = 12_000;
const STALL: Duration = Duration::from_micros(500);
/// A failed free is left out: nothing can get that memory back.
const FALLIBLE: [Call; 10] = [
    Call::Allocate,
    Call::Register,
    Call::Reserve,
    Call::Map,
    Call::Unmap,
    Call::Record,
    Call::Query,
    Call::StreamWait,
    Call::HostWait,
    Call::Other,
];

/// How often each operation was done, and how often refused.
#[derive(Default)]
pub struct Tally(pub [(u64, u64); OPERATIONS.len()]);

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum = (sum.0 + more.0, sum.1 + more.1));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Faults {
    None,
    /// In the calls that resources make.
    Resources,
    /// Also in copies and launches, which the probe cannot bear.
    Everywhere,
}

pub struct Round {
    pub rig: Rig,
    pub stacks: Vec<AnyResource>,
    pub faults: Faults,
    /// The device memory that is left beside the ballast, if that is little.
    room: Option<usize>,
    threads: usize,
    pub shared_streams: [Stream; 3],
    /// Buffers on their way from one thread to another.
    pub passed_on: Mutex<Vec<Modelled>>,
    /// A buffer that all threads read. Whichever is the last to do so drops it.
    pub published: Mutex<Option<Arc<Modelled>>>,
}

impl Round {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let capabilities = Capabilities { virtual_memory: random.u8(..5) > 0, ..Capabilities::ALL };
        let rig = Rig::simulated(Config { seed, capacity: CAPACITY, capabilities, ..Config::default() });
        let pool = ["pool(device)", "pool(device, max_pending=0)", "pool(device, initial=16MiB)"][random.usize(..3)];
        let source = ["device", "device", "device", "async", "async", "pinned", "managed"][random.usize(..7)];
        let layers = random.usize(..=4);
        let descriptions = [pool.into(), random_stack(&mut random, source, layers)];
        Self {
            stacks: descriptions.iter().map(|description| rig.stack(&format!("stats({description})"))).collect(),
            faults: [Faults::None, Faults::None, Faults::Resources, Faults::Everywhere][random.usize(..4)],
            room: random.bool().then(|| random.usize(16..128) * MIB),
            threads: [1, 2, 3, 4, 6, 12][random.usize(..6)],
            shared_streams: rig.streams(),
            passed_on: Mutex::default(),
            published: Mutex::default(),
            rig,
        }
    }

    pub fn describe(&self) -> String {
        let Self { rig, stacks, faults, room, threads, .. } = self;
        format!("seed {}, {stacks:?}, faults: {faults:?}, room: {room:?}, {threads} threads", rig.seed)
    }

    /// Whether this round gives a reason for the error.
    pub fn explains(&self, error: &Error) -> bool {
        match error {
            Error::OutOfMemory(_) => self.room.is_some() || self.faults != Faults::None,
            // A stream that ends when no event can be recorded leaves only this wait, which a capture forbids.
            Error::Driver(DriverError::Capturing("synchronising the device")) => self.faults != Faults::None,
            Error::Driver(error) => self.faults != Faults::None && error.code() == Some(code::UNKNOWN),
            _ => false,
        }
    }

    pub fn run(self) -> Tally {
        let device = self.rig.stack("device");
        let excess = self.room.map_or(0, |room| self.rig.device.free_memory().unwrap() - room);
        let ballast = take(&device, excess, &Stream::NONE).unwrap();
        self.inject_faults();
        let (gates, to_open) = mpsc::channel();
        let mut tally = Tally::default();
        thread::scope(|scope| {
            scope.spawn(|| open_gates(to_open));
            let (round, operations) = (&self, OPERATIONS_PER_ROUND / self.threads);
            let start = |(index, gates)| scope.spawn(move || Worker::new(round, index, gates).run(operations));
            let workers: Vec<_> = std::iter::repeat_n(gates, self.threads).enumerate().map(start).collect();
            workers.into_iter().for_each(|worker| tally.add(&worker.join().unwrap()));
        });
        self.rig.simulator().heal();
        give(&device, ballast, &Stream::NONE);
        self.check_the_end();
        tally
    }

    fn inject_faults(&self) {
        let inject = |call, code| self.rig.simulator().inject(Fault::new(call, code).with_probability(0.01));
        if self.faults != Faults::None {
            FALLIBLE.into_iter().for_each(|call| inject(call, code::UNKNOWN));
            [Call::Allocate, Call::Map].into_iter().for_each(|call| inject(call, code::OUT_OF_MEMORY));
        }
        if self.faults == Faults::Everywhere {
            [Call::Copy, Call::Launch].into_iter().for_each(|call| inject(call, code::UNKNOWN));
        }
    }

    fn check_the_end(self) {
        let (about, Self { rig, stacks, passed_on, published, .. }) = (self.describe(), self);
        let published = published.into_inner().unwrap().and_then(Arc::into_inner);
        for buffer in passed_on.into_inner().unwrap().into_iter().chain(published) {
            assert!(buffer.is_intact(&Stream::NONE).unwrap(), "{about}: a wrong byte");
        }
        assert_eq!(rig.simulator().take_violations().first(), None, "{about}");
        rig.probe.verify().unwrap_or_else(|error| panic!("{about}: {error}"));

        // Threads of dropped transfers may still be at work.
        let is_settled = |holds: &dyn Fn() -> bool| eventually(|| rig.device.synchronize().is_ok() && holds());
        let scratch = [Current::pinned, Current::staging].map(|role| role(&rig.device).get().unwrap());
        for stack in stacks.iter().chain(&scratch) {
            let blocks = || stack.find::<Statistics>().map_or(0, |stats| stats.snapshot().current_count);
            let is_empty = || stack.trim().is_ok() && blocks() == 0 && stack.usage().live == 0;
            assert!(is_settled(&is_empty), "{about}: {stack:?} has {} blocks, {}", blocks(), stack.usage());
            assert_eq!(stack.find::<Guard>().map_or(Vec::new(), |guard| guard.check().unwrap()), [], "{about}");
            stack.find::<Pool>().map(Pool::validate).transpose().unwrap_or_else(|error| panic!("{about}: {error}"));
        }
        drop(stacks);
        assert!(is_settled(&|| rig.device.free_memory() == Ok(CAPACITY)), "{about}: device memory has leaked");
        assert_eq!(rig.simulator().take_violations(), [], "{about}");
    }
}

/// Ends each stall soon, since any operation may rightly block on it.
fn open_gates(gates: Receiver<Gate>) {
    while let Ok(first) = gates.recv() {
        thread::sleep(STALL);
        gates.try_iter().chain([first]).for_each(Gate::open);
    }
}
