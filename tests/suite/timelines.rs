//! Streams, their timelines, fences and deferred actions, beneath any resource.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memres::sim::{Call, Config, Fault};
use memres::{Device, DriverError, Error, Fence, Stream, code};
use memres_driver::defer;

use crate::support::*;

fn rig() -> Rig {
    Rig::simulated(Config::default())
}

/// The simulated device lets time pass at each query, so one answer would prove little.
fn stays_pending(fence: &Fence) -> bool {
    (0..50).all(|_| !fence.query().unwrap())
}

fn counting(runs: &Arc<AtomicUsize>) -> impl FnOnce() + Send + use<> {
    let runs = runs.clone();
    move || _ = runs.fetch_add(1, Ordering::SeqCst)
}

#[test]
fn a_null_handle_or_one_is_the_legacy_stream_and_two_is_each_threads_own() {
    let rig = rig();
    // SAFETY: these handles name the default streams, which are never destroyed.
    let [null, one, two] = [0, 1, 2].map(|handle: usize| unsafe { Stream::from_raw(&rig.device, handle as _) });
    assert!([&null, &one].iter().all(|stream| stream.timeline() == rig.device.legacy_stream().timeline()));
    assert_eq!([&null, &one, &two].map(|stream| stream.as_raw() as usize), [0, 0, 2]);
    assert_eq!(two.timeline(), rig.device.per_thread_stream().timeline());
    assert_ne!(two.timeline(), on_another_thread(|| two.timeline()));
}

#[test]
fn a_default_streams_fence_covers_that_thread_wherever_it_is_recorded_and_at_home_no_other() {
    let rig = rig();
    let stream = rig.device.per_thread_stream();
    let (_gate, late) = (stream.stall().unwrap(), stream.timeline().late_fence());
    let elsewhere = || (stays_pending(&stream.fence()), stays_pending(&late));
    assert_eq!(on_another_thread(elsewhere), (false, true));
}

#[test]
fn fences_reuse_their_events() {
    let rig = rig();
    let [stream] = rig.streams();
    drop(stream.fence());
    let made = rig.simulator().calls(Call::Other);
    (0..100).for_each(|_| drop(stream.fence()));
    assert_eq!(rig.simulator().calls(Call::Other), made);
}

#[test]
fn a_thread_keeps_a_default_stream_for_each_device() {
    let streams = Device::simulated_group::<3>(Config::default()).map(|device| device.per_thread_stream());
    let keys = streams.each_ref().map(Stream::timeline_key);
    assert!(keys[0] != keys[1] && keys[1] != keys[2] && keys == streams.each_ref().map(Stream::timeline_key));
}

#[test]
fn only_a_created_stream_serves_another_device_of_its_machine() {
    let [own, sibling] = Device::simulated_group(Config::default());
    let (created, stranger) = (own.new_stream().unwrap(), Device::simulated());
    let serves = |stream: &Stream| [&own, &sibling, &stranger].map(|device| stream.raw_for(device, "").is_ok());
    assert_eq!(serves(&created), [true, true, false]);
    assert_eq!([own.legacy_stream(), own.per_thread_stream()].each_ref().map(serves), [[true, false, false]; 2]);
}

#[test]
fn default_streams_of_two_devices_wait_for_each_other_and_a_stream_not_for_itself() {
    let rigs = Device::simulated_group::<2>(Config::default()).map(Rig::on);
    let [first, second] = rigs.each_ref().map(|rig| rig.device.legacy_stream());
    let _gate = first.stall().unwrap();
    first.wait_for(&rigs[0].device.legacy_stream()).unwrap();
    assert_eq!(rigs[0].simulator().calls(Call::Record), 0);
    second.wait_for(&first).unwrap();
    assert!(stays_pending(&second.fence()));
}

#[test]
fn the_host_waits_for_a_fence_that_a_stream_of_another_machine_cannot() {
    let ([ours], [theirs]) = (rig().streams(), rig().streams());
    let (_stalled, fence) = (brief_stall(&theirs), theirs.fence());
    ours.wait(&fence).unwrap();
    assert!(fence.is_known_complete());
}

#[test]
fn a_dropped_stream_is_destroyed_only_if_it_is_ours() {
    let rig = rig();
    let [stream] = rig.streams();
    // SAFETY: `stream` outlives the wrapper.
    drop(unsafe { Stream::from_raw(&rig.device, stream.as_raw()) });
    assert!(stream.is_idle().unwrap());
    let (handle, timeline) = (stream.as_raw(), stream.timeline());
    assert!(!timeline.has_ended());
    drop(stream);
    assert!(timeline.has_ended() && rig.streams::<1>()[0].as_raw() == handle);
}

#[test]
fn a_stream_that_nothing_watches_ends_without_an_event_and_its_slot_is_reused() {
    let rig = rig();
    let highest_slot = (0..20_000).map(|_| rig.streams::<1>()[0].timeline_key().slot).max();
    assert!(highest_slot < Some(10_000), "other tests have streams too, but not so many");
    assert_eq!(rig.simulator().calls(Call::Record), 0);
}

#[test]
fn a_fence_that_was_seen_complete_costs_no_more_calls() {
    let rig = rig();
    let [stream, other] = rig.streams();
    let observers: [&dyn Fn(&Fence); 4] = [
        &|fence| fence.wait().unwrap(),
        &|fence| assert!((0..1000).any(|_| fence.query().unwrap())),
        &|_| stream.synchronize().unwrap(),
        &|_| rig.device.synchronize().unwrap(),
    ];
    let calls =
        || [Call::Record, Call::Query, Call::HostWait, Call::StreamWait].map(|call| rig.simulator().calls(call));
    for observe in observers {
        let (gate, fence) = (stream.stall().unwrap(), stream.fence());
        assert!(fence.is_recorded() && !fence.is_known_complete() && !stream.is_idle().unwrap());
        gate.open();
        observe(&fence);
        let before = calls();
        assert!(fence.is_known_complete() && fence.query().unwrap());
        fence.wait().and_then(|()| other.wait(&fence)).unwrap();
        assert_eq!(calls(), before);
    }
}

#[test]
fn a_late_fence_is_recorded_by_its_first_query_which_asks_the_driver_once() {
    let rig = rig();
    let [stream] = rig.streams();
    let (_gate, fence) = (stream.stall().unwrap(), stream.timeline().late_fence());
    assert!(!fence.is_recorded() && !fence.query().unwrap() && fence.is_recorded());
    assert_eq!([Call::Record, Call::Query].map(|call| rig.simulator().calls(call)), [1, 1]);
    assert!(fence == fence.clone() && fence != stream.fence());
}

#[test]
fn work_of_a_stream_that_ended_with_no_event_is_done_after_the_whole_device_is() {
    let rig = rig();
    let [stream] = rig.streams();
    let (gate, timeline) = (stream.stall().unwrap(), stream.timeline());
    rig.simulator().inject(Fault::new(Call::Record, code::UNKNOWN).times(1));
    drop(stream);
    assert!(stays_pending(&timeline.fence()));
    gate.open();
    timeline.fence().wait().unwrap();
    assert!(timeline.fence().is_known_complete() && rig.simulator().calls(Call::DeviceWait) == 1);
}

#[test]
fn synchronising_a_timeline_waits_in_the_driver_even_when_its_work_is_done() {
    let rig = rig();
    for stream in [rig.device.new_stream().unwrap(), rig.device.per_thread_stream()] {
        let before = rig.simulator().calls(Call::HostWait);
        stream.timeline().synchronize().unwrap();
        assert_eq!(rig.simulator().calls(Call::HostWait), before + 1);
    }
}

#[test]
fn each_capture_is_a_timeline_that_lasts_as_long_as_its_graph() {
    let rig = rig();
    let [stream] = rig.streams();
    let capture = || {
        let inside = || Ok::<_, Error>((stream.timeline(), stream.capture_id().unwrap(), stream.is_idle()?));
        stream.capture(inside).unwrap()
    };
    let [(graph, (first, first_id, is_idle)), (_kept, (second, second_id, _))] = [capture(), capture()];
    assert!(first != second && first_id != second_id && !is_idle && stream.capture_id().is_none());
    assert!(first.is_graph() && !first.is_stream() && !first.is_host() && stream.timeline().is_stream());

    let fence = first.fence();
    rig.device.synchronize().unwrap();
    assert!(stays_pending(&fence) && matches!(fence.wait(), Err(DriverError::Capturing(_))) && !first.has_ended());
    drop(graph);
    assert!(first.has_ended() && !second.has_ended() && fence.wait().is_ok());
}

#[test]
fn deferred_actions_run_once_and_finishing_waits_only_for_their_owners() {
    let rig = rig();
    let ([ours, theirs], [our_runs, their_runs]) = (rig.streams(), <[Arc<AtomicUsize>; 2]>::default());
    let runs = || [&our_runs, &their_runs].map(|runs| runs.load(Ordering::SeqCst));
    let (_brief, long) = (brief_stall(&ours), stall(&theirs));
    defer(1, vec![ours.fence()], counting(&our_runs));
    defer(2, vec![ours.fence(), theirs.fence()], counting(&their_runs));
    rig.device.finish_deferred(Some(1));
    assert!(runs() == [1, 0] && !long.has_timed_out());
    drop(long);
    rig.device.finish_deferred(None);
    assert_eq!(runs(), [1, 1]);
}

#[test]
fn a_watch_finishes_deferred_actions_and_tells_of_those_that_ran_without_it() {
    let rig = rig();
    let ([stream], runs) = (rig.streams(), Arc::<AtomicUsize>::default());
    let (before, _brief) = (rig.device.watch_deferred(), brief_stall(&stream));
    defer(1, vec![stream.fence()], counting(&runs));
    let overtaken = rig.device.watch_deferred();
    assert!(before() && runs.load(Ordering::SeqCst) == 1);
    assert!(overtaken() && !rig.device.watch_deferred()());
}

#[test]
fn asking_to_be_notified_does_not_wait_for_the_work() {
    let ([stream], runs) = (rig().streams(), Arc::<AtomicUsize>::default());
    let stalled = stall(&stream);
    stream.fence().notify(counting(&runs)).unwrap();
    assert!(!stalled.has_timed_out() && runs.load(Ordering::SeqCst) == 0);
    drop(stalled);
    assert!(eventually(|| runs.load(Ordering::SeqCst) == 1));
}

#[test]
fn a_family_has_one_timeline_for_each_stream_and_each_threads_default_stream() {
    let (rig, family) = (rig(), memres::GraphFamily::new());
    let ([one, other], default) = (rig.streams(), rig.device.per_thread_stream());
    let in_family = |stream: &Stream| {
        // SAFETY: its graphs never run.
        let admit = || unsafe { family.admit(stream) };
        stream.capture(|| Ok::<_, Error>((admit(), stream.timeline()).1)).unwrap().1
    };
    let [here, there] = [(); 2].map(|()| on_another_thread(|| [&one, &other, &default].map(in_family)));
    assert!(here[..2] == there[..2] && here[0] != here[1] && here[2] != there[2]);
}
