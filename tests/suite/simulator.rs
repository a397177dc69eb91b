//! The simulated device reports what a GPU would let pass, and only that.

use memres::sim::{Access, Config, ViolationKind};
use memres::{Device, Stream};

use crate::support::*;

fn seen(rig: &Rig) -> Vec<ViolationKind> {
    rig.simulator().take_violations().iter().map(|violation| violation.kind).collect()
}

fn queue(rig: &Rig, stream: &Stream, access: Access) {
    // SAFETY: the kernel touches nothing.
    unsafe { rig.simulator().launch(stream, [access], |_| {}) }.unwrap();
}

#[test]
fn unordered_access_is_a_race_unless_both_read() {
    let rig = Rig::simulated(Config::default());
    let (source, [a, b, c]) = (rig.stack("device"), rig.streams());
    let at = take(&source, KIB, &a).unwrap().address();
    queue(&rig, &a, Access::read(at, 100));
    queue(&rig, &b, Access::read(at, 100));
    queue(&rig, &c, Access::write(at + 100, 100));
    assert_eq!(seen(&rig), []);
    c.wait(&a.fence()).unwrap();
    queue(&rig, &c, Access::write(at + 99, 1));
    assert_eq!(seen(&rig), [ViolationKind::Race], "B's read is still unordered");
    b.synchronize().unwrap();
    queue(&rig, &c, Access::write(at, 50));
    assert_eq!(seen(&rig), []);
}

#[test]
fn the_legacy_stream_is_ordered_with_per_thread_streams_only() {
    let rig = Rig::simulated(Config::default());
    let (source, [created]) = (rig.stack("device"), rig.streams());
    let write = Access::write(take(&source, KIB, &created).unwrap().address(), KIB);
    let on_a_thread =
        || std::thread::scope(|s| drop(s.spawn(|| queue(&rig, &rig.device.per_thread_stream(), write.clone()))));
    on_a_thread();
    queue(&rig, &rig.device.legacy_stream(), write.clone());
    on_a_thread();
    assert_eq!(seen(&rig), []);
    on_a_thread();
    queue(&rig, &created, write.clone());
    assert_eq!(seen(&rig), [ViolationKind::Race; 2]);
}

#[test]
fn early_frees_late_uses_and_overruns_are_reported() {
    for description in ["device", "pinned"] {
        let rig = Rig::simulated(Config::default());
        let (source, [stream]) = (rig.stack(description), rig.streams());
        let block = take(&source, KIB, &stream).unwrap();
        let at = block.address();
        queue(&rig, &stream, Access::read(at + 1, KIB));
        give(&source, block, &Stream::NONE);
        queue(&rig, &stream, Access::read(at, 1));
        let expected = [ViolationKind::InvalidAccess, ViolationKind::FreedWhileInUse, ViolationKind::InvalidAccess];
        assert_eq!(seen(&rig), expected, "{description}");
    }
}

#[test]
fn the_cpu_races_with_pending_work() {
    let rig = Rig::simulated(Config::default());
    let (source, [stream]) = (rig.stack("pinned"), rig.streams());
    let at = take(&source, KIB, &stream).unwrap().address();
    queue(&rig, &stream, Access::read(at, KIB));
    rig.simulator().host_access(Access::write(at, 1));
    stream.fence().wait().unwrap();
    rig.simulator().host_access(Access::write(at, 1));
    assert_eq!(seen(&rig), [ViolationKind::Race]);
}

#[test]
fn the_seed_decides_the_order_of_unordered_work() {
    let order = |seed| {
        let device = Device::simulated_with(Config { seed, ..Config::default() });
        let (sender, receiver) = std::sync::mpsc::channel();
        for index in 0..6 {
            let sender = sender.clone();
            let kernel = move |_: &mut _| sender.send(index).unwrap();
            // SAFETY: the kernel touches no memory of the device, and does not call it.
            unsafe { device.simulator().unwrap().launch(&device.new_stream().unwrap(), [], kernel) }.unwrap();
        }
        device.synchronize().unwrap();
        receiver.try_iter().collect::<Vec<_>>()
    };
    assert!(order(1).len() == 6 && order(1) == order(1) && order(1) != order(2));
}

on_both_back_ends! {
    fn a_stalled_stream_holds_back_those_that_wait_for_it(rig) {
        let [a, b, c] = rig.streams();
        let stalled = stall(&a);
        b.wait(&a.fence()).unwrap();
        let fence = b.fence();
        c.synchronize().unwrap();
        assert!((0..50).all(|_| !fence.query().unwrap()));
        drop(stalled);
        fence.wait().unwrap();
        assert!(fence.query().unwrap());
    }

    fn a_new_fence_on_a_stream_that_is_gone_sees_its_work_finish(rig) {
        let [stream] = rig.streams();
        let (stalled, timeline) = (stall(&stream), stream.timeline());
        drop(stream);
        drop(stalled);
        assert!(eventually(|| timeline.late_fence().query().unwrap()));
    }

    fn a_fence_outlives_its_stream_and_its_thread(rig) {
        let on_own_stream = || {
            let stream = rig.device.per_thread_stream();
            (stall(&stream), stream.timeline())
        };
        let (stalled, timeline) = on_another_thread(on_own_stream);
        let fence = timeline.fence();
        assert!((0..50).all(|_| !fence.query().unwrap()));
        drop(stalled);
        fence.wait().unwrap();
    }
}

#[test]
fn whoever_waits_a_stall_out_sees_that_it_timed_out() {
    let [stream] = Rig::simulated(Config::default()).streams();
    for _ in 0..200 {
        let stalled = memres::conformance::Stall::new(&stream, std::time::Duration::from_micros(200)).unwrap();
        stream.synchronize().unwrap();
        assert!(stalled.has_timed_out());
    }
}
