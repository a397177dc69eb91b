//! The faults that `guard` must find. Each stray write stays within memory that the guard holds.

use memres::{Block, Guard, MemoryResource, Misuse, Stream};

use crate::support::*;

const UPSTREAMS: [&str; 4] = ["pool(device)", "async", "pool(pinned)", "pool(managed)"];

fn scribble(stream: &Stream, address: usize) {
    // SAFETY: callers give an address in memory that the guard holds: a block, a red zone or its quarantine.
    unsafe { stream.fill_raw(address, 0, 1) }.unwrap();
}

fn misuses(guard: &Guard) -> Vec<Misuse> {
    guard.check().unwrap().into_iter().map(|finding| finding.misuse).collect()
}

fn copy_of(block: &Block, size: usize) -> Block {
    Block::new(block.address(), memres::layout(size).unwrap(), block.kind())
}

on_both_back_ends! {
    fn an_overrun_behind_a_stall_is_named_with_its_label_and_offset(rig) {
        for upstream in UPSTREAMS {
            let (guard, [stream]) = (Guard::new(rig.stack(upstream)).unwrap(), rig.streams());
            let block = {
                let _scope = memres::label("logits");
                take(&guard, 1001, &stream).unwrap()
            };
            let (address, stalled) = (block.address(), stall(&stream));
            scribble(&stream, address + 1003);
            give(&guard, block, &stream);
            assert!(!stalled.has_timed_out(), "the free waited for its stream");
            drop(stalled);
            let findings: Vec<_> = guard.check().unwrap().iter().map(ToString::to_string).collect();
            let block = format!("the block of 1001 bytes at {address:#x}, labelled \"logits\",");
            assert_eq!(findings, [block + " was written past its end, at offset 1003"], "{upstream}");
        }
    }

    fn a_live_block_is_checked_too_and_reported_once(rig) {
        let (guard, [stream]) = (Guard::new(rig.stack("pool(device)")).unwrap(), rig.streams());
        let block = take(&guard, 3 * MIB, &Stream::NONE).unwrap();
        scribble(&stream, block.address() - 1);
        assert_eq!(misuses(&guard), [Misuse::OutOfBounds { offset: -1 }]);
        give(&guard, block, &stream);
        assert_eq!(misuses(&guard), []);
    }

    fn a_write_after_free_is_found_in_quarantine_and_on_leaving_it(rig) {
        for (upstream, leaves) in UPSTREAMS.into_iter().flat_map(|upstream| [(upstream, false), (upstream, true)]) {
            let (guard, [stream]) = (Guard::new(rig.stack(upstream)).unwrap(), rig.streams());
            let address = rig.cycle(&guard, 5000, &stream);
            scribble(&stream, address + 4999);
            stream.synchronize().unwrap();
            if leaves {
                guard.trim().unwrap();
            }
            assert_eq!(misuses(&guard), [Misuse::WriteAfterFree { offset: 4999 }], "{upstream}");
        }
    }

    fn wrong_frees_are_reported_and_harm_nothing(rig) {
        let (guard, [stream]) = (Guard::new(rig.stack("pool(device)")).unwrap(), rig.streams());
        let (block, foreign) = (take(&guard, 1000, &stream).unwrap(), take(guard.upstream().unwrap(), 1000, &stream).unwrap());
        give(&guard, copy_of(&block, 999), &stream);
        give(&guard, block, &stream);
        give(&guard, foreign, &stream);
        assert_eq!(misuses(&guard), [Misuse::WrongSize { given: 999 }, Misuse::DoubleFree, Misuse::ForeignFree]);
        guard.trim().unwrap();
        assert_eq!(guard.usage().live, KIB);
    }

    fn a_right_program_gets_no_finding_and_a_bounded_quarantine(rig) {
        let resource = rig.stack("guard(pool(device), quarantine=1MiB)");
        let churn = |seed| {
            let (mut random, [a, b]) = (fastrand::Rng::with_seed(seed), rig.streams());
            for _ in 0..100 {
                let block = rig.allocate(&resource, random.usize(1..200_000), &a);
                b.wait(&a.fence()).unwrap();
                rig.free(&resource, block, &b);
            }
            let (graph, unwritten) = a.capture(|| take(&resource, 1000, &a)).unwrap();
            give(&resource, unwritten, &a);
            drop(graph);
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || churn(seed)))));
        assert_eq!(misuses(resource.find::<Guard>().unwrap()), []);
        assert!(resource.upstream().unwrap().usage().live <= MIB + 8 * KIB);
    }
}

#[test]
fn pageable_memory_is_guarded_and_poisoned() {
    let guard = Guard::new(memres::HostResource::new()).unwrap();
    let block = take(&guard, 10, &Stream::NONE).unwrap();
    let bytes = block.as_ptr();
    // SAFETY: the guard has filled the block's 10 bytes.
    assert_eq!(unsafe { bytes.cast::<[u8; 10]>().read() }, [0xfd; 10]);
    // SAFETY: the eleventh byte is in the guard's red zone.
    unsafe { bytes.write_bytes(0, 11) };
    give(&guard, block, &Stream::NONE);
    // SAFETY: the guard still holds the freed block in its quarantine.
    unsafe { bytes.add(3).write(0) };
    assert_eq!(misuses(&guard), [Misuse::OutOfBounds { offset: 10 }, Misuse::WriteAfterFree { offset: 3 }]);
}

#[test]
fn a_block_whose_zones_cannot_be_written_is_not_lost() {
    use memres::sim::{Call, Fault};
    let rig = Rig::with_capacity(GIB);
    let (guard, [stream]) = (Guard::new(rig.stack("pool(device)")).unwrap(), rig.streams());
    rig.simulator().inject(Fault::new(Call::Launch, memres::code::UNKNOWN).after(1).times(1));
    assert!(take(&guard, MIB, &stream).is_err());
    guard.trim().unwrap();
    assert_eq!((guard.reserved_bytes(), misuses(&guard)), (0, vec![]));
    rig.verify();
}

#[test]
fn a_block_is_not_given_back_under_a_check_that_could_not_be_fenced() {
    use memres::sim::{Call, Fault};
    for records_that_succeed in 0..8 {
        let rig = Rig::with_capacity(GIB);
        let guard = rig.stack("guard(device, quarantine=0)");
        let block = take(&guard, KIB, &Stream::NONE).unwrap();
        rig.simulator().inject(Fault::new(Call::Record, memres::code::UNKNOWN).after(records_that_succeed));
        give(&guard, block, &Stream::NONE);
        rig.verify();
        assert_eq!(guard.reserved_bytes(), 0);
    }
}
