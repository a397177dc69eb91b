//! The [`Driver`] trait on the simulated machine.

use std::any::Any;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::MmapOptions;

use super::capacity::footprint;
use super::checker::{Access, ViolationKind};
use super::clock::Clock;
use super::machine::{SimPool, State, Task};
use super::memory::{Backing, Region, new_device_addresses};
use super::streams::{SimEvent, SimGraph, StreamName};
use super::{Call, GRANULARITY, Memory, Simulator, span};
use crate::fork::quiet_in_child;
use crate::raw_stream::change_captures;
use crate::{
    Advice, DeviceInfo, Driver, Known, PoolUsage, Processor, RawEvent, RawGraph, RawKernel, RawPool, RawStream, Result,
    Rows, Space, code,
};

fn require(condition: bool, call: Call, code: i32) -> Result<()> {
    if condition { Ok(()) } else { Err(call.error(code)) }
}

impl State {
    fn recorded(&mut self, call: Call, event: &RawEvent) -> Result<Clock> {
        match self.streams.events.get(&event.0).cloned() {
            Some(SimEvent::Recorded(clock)) => Ok(clock),
            Some(SimEvent::Captured(capture)) => Err(self.break_capture(call, capture)),
            None => Ok(Clock::default()),
        }
    }
}

impl Simulator {
    fn name(&self, stream: &RawStream) -> StreamName {
        StreamName::of(stream, self.info.ordinal)
    }

    fn check_hint(&self, address: usize, bytes: usize) -> Result<()> {
        drop(self.machine.enter(Call::Hint)?);
        require(self.info.capabilities.prefetch, Call::Hint, code::NOT_SUPPORTED)?;
        let known = self.look_up(address).filter(|known| known.space == Space::Managed);
        require(
            bytes > 0 && known.is_some_and(|known| bytes <= known.range.end - address),
            Call::Hint,
            code::INVALID_VALUE,
        )
    }

    pub(super) fn submit(&self, call: Call, stream: &RawStream, task: Task) -> Result<()> {
        stream.between_changes(self, || self.machine.enter(call)?.submit(call, self.name(stream), task))
    }
}

impl Driver for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn family(&self) -> usize {
        Arc::as_ptr(&self.machine) as usize
    }

    fn runs_unattended(&self) -> bool {
        false
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(self.machine.enter(Call::Other)?.free[self.info.ordinal])
    }

    fn synchronize(&self) -> Result<()> {
        self.machine.host_wait(Call::DeviceWait, |state| match state.streams.captures.keys().next() {
            Some(&capture) => Err(state.break_capture(Call::DeviceWait, capture)),
            None => Ok(state.everything.clone()),
        })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<usize> {
        let (call, ordinal) = (Call::Allocate, self.info.ordinal);
        let mut state = self.machine.enter(call)?;
        require(bytes > 0, call, code::INVALID_VALUE)?;
        require(space != Space::Managed || self.info.capabilities.managed_memory, call, code::NOT_SUPPORTED)?;
        if space == Space::Device {
            state.charge(call, ordinal, footprint(bytes))?;
            return state.new_device_region(bytes, Backing::Device { ordinal });
        }
        let mapping = MmapOptions::new().len(bytes).map_anon().map_err(|_| call.error(code::OUT_OF_MEMORY))?;
        let address = mapping.as_ptr() as usize;
        state.memory.regions.insert(address, Region { bytes, backing: Backing::Host(mapping, space) });
        Ok(address)
    }

    unsafe fn free(&self, space: Space, address: usize) -> Result<()> {
        let mut state = match self.machine.enter(Call::Free) {
            Ok(state) => state,
            Err(error) => return quiet_in_child(Err(error)),
        };
        let region = state.take_region(Call::Free, address, |region| match region.backing {
            Backing::Device { .. } => space == Space::Device,
            Backing::Host(_, own) => space == own,
            _ => false,
        })?;
        state.release(address, region);
        Ok(())
    }

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
        let mut state = self.machine.enter(Call::Register)?;
        let memory = &mut state.memory;
        require(bytes > 0, Call::Register, code::INVALID_VALUE)?;
        let is_new = memory.region_at(address).is_none() && memory.regions.range(span(address, bytes)).next().is_none();
        require(is_new, Call::Register, code::ALREADY_REGISTERED)?;
        memory.regions.insert(address, Region { bytes, backing: Backing::Registered });
        Ok(())
    }

    unsafe fn unregister(&self, address: usize) -> Result<()> {
        let mut state = self.machine.enter(Call::Free)?;
        let region = state.take_region(Call::Free, address, |region| matches!(region.backing, Backing::Registered))?;
        state.release(address, region);
        Ok(())
    }

    fn look_up(&self, address: usize) -> Option<Known> {
        let state = self.machine.lock();
        let (range, backing) = state.memory.region_at(address)?;
        let (space, ordinal) = match *backing {
            Backing::Device { ordinal } | Backing::Page { ordinal } => (Space::Device, ordinal),
            Backing::FromPool { pool } => (Space::Device, state.pools.get(&pool)?.ordinal),
            Backing::Host(_, space) => (space, self.info.ordinal),
            Backing::Registered => (Space::Pinned, self.info.ordinal),
            Backing::Quarantined(_) => return None,
        };
        Some(Known { space, ordinal, range })
    }

    fn prefetch(&self, address: usize, bytes: usize, _to: Processor, stream: &RawStream) -> Result<()> {
        self.check_hint(address, bytes)?;
        self.machine.lock().uncaptured_stream(Call::Hint, self.name(stream)).map(drop)
    }

    fn advise(&self, address: usize, bytes: usize, _advice: Advice) -> Result<()> {
        self.check_hint(address, bytes)
    }

    fn reserve(&self, bytes: usize) -> Result<usize> {
        let call = Call::Reserve;
        let mut state = self.machine.enter(call)?;
        require(self.info.capabilities.virtual_memory, call, code::NOT_SUPPORTED)?;
        require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), call, code::INVALID_VALUE)?;
        require(bytes <= self.max_reservation, call, code::OUT_OF_MEMORY)?;
        let address = new_device_addresses(bytes, GRANULARITY).ok_or(call.error(code::OUT_OF_MEMORY))?;
        state.memory.reservations.insert(address, address + bytes);
        Ok(address)
    }

    unsafe fn unreserve(&self, address: usize, bytes: usize) -> Result<()> {
        let mut state = self.machine.enter(Call::Other)?;
        let range = span(address, bytes);
        let is_empty = state.memory.regions.range(range.clone()).next().is_none();
        require(is_empty && state.memory.reservation_at(address) == Some(range), Call::Other, code::INVALID_VALUE)?;
        state.memory.reservations.remove(&address);
        Ok(())
    }

    unsafe fn map(&self, address: usize, page: usize, count: usize) -> Result<()> {
        let (call, ordinal) = (Call::Map, self.info.ordinal);
        let mut state = self.machine.enter(call)?;
        let range = span(address, page.saturating_mul(count));
        let valid = !range.is_empty()
            && (address | page).is_multiple_of(GRANULARITY)
            && state.memory.reservation_at(address).is_some_and(|reservation| range.end <= reservation.end)
            && state.memory.region_at(address).is_none()
            && state.memory.regions.range(range.clone()).next().is_none();
        require(valid, call, code::INVALID_VALUE)?;
        state.charge(call, ordinal, Some(range.len()))?;
        for start in range.step_by(page) {
            state.memory.regions.insert(start, Region { bytes: page, backing: Backing::Page { ordinal } });
        }
        Ok(())
    }

    unsafe fn unmap(&self, address: usize, page: usize) -> Result<()> {
        let mut state = self.machine.enter(Call::Unmap)?;
        let is_page = |region: &Region| matches!(region.backing, Backing::Page { .. }) && region.bytes == page;
        let region = state.take_region(Call::Unmap, address, is_page)?;
        state.peers.forget_page(address);
        state.release(address, region);
        Ok(())
    }

    fn peers(&self) -> Result<Vec<usize>> {
        self.devices_that_reach_us()
    }

    fn open_to_peer(&self, pages: Option<Range<usize>>, peer: usize) -> Result<()> {
        self.open(pages, peer)
    }

    fn pool_create(&self, max: Option<usize>) -> Result<RawPool> {
        require(self.info.capabilities.driver_pools, Call::Other, code::NOT_SUPPORTED)?;
        Ok(RawPool(self.machine.enter(Call::Other)?.new_pool(self.info.ordinal, max)))
    }

    fn pool_current(&self) -> Result<RawPool> {
        require(self.info.capabilities.driver_pools, Call::Other, code::NOT_SUPPORTED)?;
        let (mut state, ordinal) = (self.machine.enter(Call::Other)?, self.info.ordinal);
        let handle = state.current_pools.get(&ordinal).copied().unwrap_or_else(|| state.new_pool(ordinal, None));
        state.current_pools.insert(ordinal, handle);
        Ok(RawPool(handle))
    }

    unsafe fn pool_make_current(&self, pool: RawPool) -> Result<()> {
        self.machine.enter(Call::Other)?.current_pools.insert(self.info.ordinal, pool.0);
        Ok(())
    }

    unsafe fn pool_destroy(&self, pool: RawPool) -> Result<()> {
        quiet_in_child(self.machine.enter(Call::Other).and_then(|mut state| {
            state.pool(pool.0)?.destroyed = true;
            state.current_pools.retain(|_, current| *current != pool.0);
            state.trim_pool(pool.0)
        }))
    }

    // The driver's placement is not modelled: a simulated driver pool holds its peak use and wastes nothing.
    unsafe fn pool_allocate(&self, pool: RawPool, bytes: usize, stream: &RawStream) -> Result<usize> {
        let call = Call::Allocate;
        let mut state = self.machine.enter(call)?;
        state.uncaptured_stream(call, self.name(stream))?;
        let &mut SimPool { ordinal, usage, max, .. } = state.pool(pool.0)?;
        let used = usage.used.saturating_add(bytes);
        require(used <= max, call, code::OUT_OF_MEMORY)?;
        let growth = used.checked_next_multiple_of(GRANULARITY).map(|all| all.saturating_sub(usage.reserved));
        state.charge(call, ordinal, growth)?;
        state.pool(pool.0)?.usage = PoolUsage { used, reserved: usage.reserved + growth.unwrap_or(0) };
        let address = state.new_device_region(bytes, Backing::FromPool { pool: pool.0 })?;
        // The memory's last tenant may be at work until the stream gets here.
        state.submit(call, self.name(stream), Task::new(vec![Access::write(address, bytes)], |_| {}))?;
        Ok(address)
    }

    unsafe fn pool_free(&self, address: usize, stream: &RawStream) -> Result<()> {
        let (call, name) = (Call::Free, self.name(stream));
        let mut state = self.machine.enter(call)?;
        let after = state.uncaptured_stream(call, name)?.clock.clone();
        let region = state.take_region(call, address, |region| matches!(region.backing, Backing::FromPool { .. }))?;
        let all = Access::write(address, region.bytes);
        state.checker.check(&all, &after, ViolationKind::FreedWhileInUse);
        if let Backing::FromPool { pool } = region.backing {
            state.pool(pool)?.usage.used -= region.bytes;
            if state.pool(pool)?.destroyed {
                state.trim_pool(pool)?;
            }
        }
        state.submit(call, name, Task::new(Vec::new(), move |memory| memory.forget_contents(all.range.clone())))
    }

    unsafe fn pool_trim(&self, pool: RawPool) -> Result<()> {
        self.machine.enter(Call::Other)?.trim_pool(pool.0)
    }

    unsafe fn pool_usage(&self, pool: RawPool) -> Result<PoolUsage> {
        Ok(self.machine.lock().pool(pool.0)?.usage)
    }

    fn stream_create(&self) -> Result<RawStream> {
        let State { streams, checker, .. } = &mut *self.machine.enter(Call::Other)?;
        Ok(RawStream::private(streams.create(&checker.seen_by_host)))
    }

    unsafe fn stream_destroy(&self, stream: &RawStream) {
        self.machine.lock().streams.destroy(stream.0);
    }

    fn stream_synchronize(&self, stream: &RawStream) -> Result<()> {
        let (call, name) = (Call::HostWait, self.name(stream));
        self.machine.host_wait(call, |state| Ok(state.uncaptured_stream(call, name)?.clock.clone()))
    }

    fn stream_id(&self, stream: &RawStream) -> Result<u64> {
        Ok(self.machine.enter(Call::Other)?.uncaptured_stream(Call::Other, self.name(stream))?.number as u64)
    }

    fn stream_query(&self, stream: &RawStream) -> Result<bool> {
        let mut state = self.machine.enter(Call::Query)?;
        let clock = state.uncaptured_stream(Call::Query, self.name(stream))?.clock.clone();
        state.idle();
        Ok(state.observe(&clock))
    }

    fn stream_wait(&self, stream: &RawStream, event: &RawEvent) -> Result<()> {
        let (call, name) = (Call::StreamWait, self.name(stream));
        let mut state = self.machine.enter(call)?;
        match state.streams.events.get(&event.0).cloned() {
            Some(SimEvent::Recorded(_)) if state.faults.ignores_stream_waits => {}
            Some(SimEvent::Recorded(clock)) => state.uncaptured_stream(call, name)?.clock.join(&clock),
            Some(SimEvent::Captured(capture)) => {
                require(state.streams.captures.contains_key(&capture), call, code::INVALID_VALUE)?;
                if *state.stream(call, name)?.capture.get_or_insert(capture) != capture {
                    return Err(state.break_capture(call, capture));
                }
            }
            None => {}
        }
        Ok(())
    }

    fn stream_stall(&self, stream: &RawStream) -> Result<Box<dyn FnOnce() + Send>> {
        let (open, machine) = (Arc::new(AtomicBool::new(false)), self.machine.clone());
        self.submit(Call::Other, stream, Task::gate(open.clone()))?;
        Ok(Box::new(move || {
            let _state = machine.lock();
            open.store(true, Ordering::Release);
            machine.gate_opened.notify_all();
        }))
    }

    fn event_create(&self) -> Result<RawEvent> {
        Ok(RawEvent(self.machine.enter(Call::Other)?.streams.new_handle()))
    }

    fn event_destroy(&self, event: RawEvent) {
        self.machine.lock().streams.events.remove(&event.0);
    }

    fn event_record(&self, event: &RawEvent, stream: &RawStream) -> Result<()> {
        let mut state = self.machine.enter(Call::Record)?;
        let stream = state.stream(Call::Record, self.name(stream))?;
        let recorded = stream.capture.map_or_else(|| SimEvent::Recorded(stream.clock.clone()), SimEvent::Captured);
        state.streams.events.insert(event.0, recorded);
        Ok(())
    }

    fn event_query(&self, event: &RawEvent) -> Result<bool> {
        let mut state = self.machine.enter(Call::Query)?;
        let clock = state.recorded(Call::Query, event)?;
        state.idle();
        Ok(state.observe(&clock))
    }

    fn event_synchronize(&self, event: &RawEvent) -> Result<()> {
        self.machine.host_wait(Call::HostWait, |state| state.recorded(Call::HostWait, event))
    }

    // Work runs only while someone waits for it, so a thread does.
    fn event_notify(&self, event: &RawEvent, done: Box<dyn FnOnce() + Send>) -> Result<()> {
        let (clock, machine) = (self.machine.enter(Call::Other)?.recorded(Call::Other, event)?, self.machine.clone());
        let waiter = std::thread::Builder::new().spawn(move || {
            // Whoever is told will ask the event, and so learn of a failure.
            let _ = machine.wait_for(machine.lock(), &clock);
            done();
        });
        waiter.map(drop).map_err(|_| Call::Other.error(code::OUT_OF_MEMORY))
    }

    fn is_capturing(&self, stream: &RawStream) -> bool {
        self.machine.active_captures.load(Ordering::SeqCst) > 0
            && (self.capture_id(stream).is_some()
                || self.machine.lock().streams.implicit_capture(self.name(stream)).is_some())
    }

    fn capture_id(&self, stream: &RawStream) -> Option<u64> {
        self.machine.lock().streams.capture_of(self.name(stream))
    }

    fn capture_retain(&self, stream: &RawStream, value: Arc<dyn Any + Send + Sync>) {
        let streams = &mut self.machine.lock().streams;
        let capture = streams.capture_of(self.name(stream));
        match capture.and_then(|capture| streams.captures.get_mut(&capture)) {
            Some(graph) => graph.retained.push(value),
            None => std::mem::forget(value),
        }
    }

    fn capture_begin(&self, stream: &RawStream) -> Result<()> {
        let call = Call::Other;
        let mut state = self.machine.enter(call)?;
        require(stream.0 != RawStream::LEGACY.0, call, code::CAPTURE_UNSUPPORTED)?;
        let id = state.streams.new_handle() as u64;
        let stream = state.stream(call, self.name(stream))?;
        require(*stream.capture.get_or_insert(id) == id, call, code::CAPTURE_UNSUPPORTED)?;
        state.streams.captures.insert(id, SimGraph::default());
        self.machine.active_captures.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    fn capture_end(&self, stream: &RawStream) -> Result<RawGraph> {
        change_captures(|| {
            let call = Call::Other;
            let mut state = self.machine.lock();
            let capture = state.stream(call, self.name(stream))?.capture;
            let graph = capture.and_then(|id| state.streams.end_capture(id)).ok_or(call.error(code::INVALID_VALUE))?;
            self.machine.active_captures.fetch_sub(1, Ordering::SeqCst);
            require(!graph.broken, call, code::CAPTURE_INVALIDATED)?;
            let handle = state.streams.new_handle();
            state.streams.graphs.insert(handle, graph);
            Ok(RawGraph(handle))
        })
    }

    unsafe fn graph_launch(&self, graph: &RawGraph, stream: &RawStream) -> Result<()> {
        let call = Call::Launch;
        let mut state = self.machine.enter(call)?;
        let SimGraph { tasks, retained, .. } =
            state.streams.graphs.get(&graph.0).cloned().ok_or(call.error(code::INVALID_HANDLE))?;
        tasks.into_iter().try_for_each(|task| state.submit(call, self.name(stream), task))?;
        let launched = state.stream(call, self.name(stream))?.clock.clone();
        state.launches.push((launched, retained));
        Ok(())
    }

    fn graph_destroy(&self, graph: RawGraph) {
        self.machine.lock().streams.graphs.remove(&graph.0);
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: &RawStream) -> Result<()> {
        // As on a GPU, a copy that begins in pinned memory must not leave that allocation.
        let leaves = |address| {
            self.look_up(address).is_some_and(|known| known.space == Space::Pinned && bytes > known.range.end - address)
        };
        require(!leaves(to) && !leaves(from), Call::Copy, code::INVALID_VALUE)?;
        let accesses = vec![Access::read(from, bytes), Access::write(to, bytes)];
        self.submit(Call::Copy, stream, Task::new(accesses, move |memory| memory.copy(to, from, bytes)))
    }

    unsafe fn copy_between(
        &self,
        to: (&dyn Driver, usize),
        from: (&dyn Driver, usize),
        bytes: usize,
        stream: &RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to.1, from.1, bytes, stream) }
    }

    unsafe fn copy_rows(&self, Rows { to, from, width, count }: Rows, stream: &RawStream) -> Result<()> {
        let is_valid = |pitch| (width..=Rows::MAX_PITCH).contains(&pitch);
        require(count > 0 && is_valid(to.1) && is_valid(from.1), Call::Copy, code::INVALID_VALUE)?;
        let reach = |pitch| pitch * (count - 1) + width;
        let accesses = vec![Access::read(from.0, reach(from.1)), Access::write(to.0, reach(to.1))];
        let copy = move |memory: &mut Memory| {
            (0..count).for_each(|row| memory.copy(to.0 + row * to.1, from.0 + row * from.1, width))
        };
        self.submit(Call::Copy, stream, Task::new(accesses, copy))
    }

    // Stand-ins take the place of compiled kernels.
    fn load_kernels(&self, _ptx: &CStr, _names: &[&CStr]) -> Result<Vec<RawKernel>> {
        Err(crate::DriverError::Unsupported("compiled kernels"))
    }

    unsafe fn launch(&self, _: &RawKernel, _: (u32, u32), _: &[u8], _: &RawStream) -> Result<()> {
        Err(crate::DriverError::Unsupported("compiled kernels"))
    }

    unsafe fn fill_words(&self, address: usize, word: [u8; 4], count: usize, stream: &RawStream) -> Result<()> {
        require(address.is_multiple_of(4), Call::Launch, code::INVALID_VALUE)?;
        let fill = move |memory: &mut Memory| memory.write(address, &word.repeat(count));
        self.submit(Call::Launch, stream, Task::new(vec![Access::write(address, 4 * count)], fill))
    }

    unsafe fn fill(&self, address: usize, value: u8, bytes: usize, stream: &RawStream) -> Result<()> {
        let fill = Task::new(vec![Access::write(address, bytes)], move |memory| memory.fill(address, value, bytes));
        self.submit(Call::Launch, stream, fill)
    }
}
