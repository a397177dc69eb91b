//! Running the copy kernels: compiled on a GPU, and as the same Rust code on the simulated device.

use memres_driver::RawKernel;
use memres_kernel::{KERNELS, Launch, PTX, Side, Strided};

use crate::buffer::with_block;
use crate::device_state::DeviceState;
use crate::sim::{self, Access};
use crate::view::Memory;
use crate::{Current, Device, Result, Stream};

fn load(state: &DeviceState) -> Result<&[RawKernel]> {
    if let Some(kernels) = state.kernels.get() {
        return Ok(kernels);
    }
    let kernels = state.device.driver().load_kernels(PTX, KERNELS)?;
    Ok(state.kernels.get_or_init(|| kernels))
}

/// Loads the kernels when the first shape is laid over a device's memory: loading may wait for the whole device, which
/// is cheapest before work is queued.
pub(crate) fn expect_strides(memory: &Memory<'_>) {
    if let Some(device) = memory.device.filter(|device| !memory.is_borrowed() && device.simulator().is_none()) {
        // The copy that needs them reports a failure.
        let _ = load(&DeviceState::of(device));
    }
}

struct Emulated<'a>(&'a mut sim::Memory);

impl memres_kernel::Memory for Emulated<'_> {
    fn read(&mut self, address: usize, into: &mut [u8]) {
        self.0.read(address, into);
    }

    fn write(&mut self, address: usize, data: &[u8]) {
        self.0.write(address, data);
    }
}

pub(super) fn access(copy: &Strided, side: Side) -> Access {
    let span = copy.span(side);
    (if side == Side::From { Access::read } else { Access::write })(span.start, span.len())
}

/// # Safety
/// `stream` is `device`'s. The launches touch only what `accesses` gives, which the device can reach and which is valid
/// and free of conflicting access whenever they run.
pub(super) unsafe fn launch(
    device: &Device,
    stream: &Stream,
    mut launches: impl Iterator<Item = Launch>,
    accesses: impl Fn() -> Vec<Access>,
) -> Result<()> {
    if let Some(simulator) = device.simulator() {
        let emulate = |launch: Launch| move |memory: &mut sim::Memory| launch.emulate(&mut Emulated(memory));
        // SAFETY: the caller's promise.
        return Ok(launches.try_for_each(|launch| unsafe { simulator.launch(stream, accesses(), emulate(launch)) })?);
    }
    let state = DeviceState::of(device);
    let (kernels, raw) = (load(&state)?, stream.raw_for(device, "launching a kernel")?);
    Ok(launches.try_for_each(|launch| {
        let grid = (launch.blocks(), launch.threads());
        // SAFETY: the caller's promise, and a launch has its own kernel's argument.
        unsafe { device.driver().launch(&kernels[launch.kernel()], grid, launch.argument(), raw) }
    })?)
}

/// Puts `items` where kernels can read them, for the work that `queue` gives `stream`. It gets their address.
pub(super) fn with_list<T: Copy>(
    items: &[T],
    device: &Device,
    stream: &Stream,
    queue: impl FnOnce(usize) -> Result<()>,
) -> Result<()> {
    let (layout, pinned) = (crate::layout(size_of_val(items))?, Current::pinned(device).get()?);
    with_block(layout, pinned, stream, |address| {
        // SAFETY: the block is new, pinned, aligned and large enough.
        unsafe { (address as *mut T).copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        queue(address)
    })
}
