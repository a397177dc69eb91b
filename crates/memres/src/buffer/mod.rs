//! The containers.

mod allocator;
mod device;
mod entry;
mod host;
mod job;
mod pinned_vec;
mod registered;
mod scalar;
mod storage;
mod uses;

pub use self::allocator::HostAllocator;
pub use self::device::DeviceBuffer;
pub(crate) use self::entry::Mode;
pub use self::host::HostBuffer;
pub(crate) use self::job::Job;
pub use self::pinned_vec::PinnedVec;
pub use self::registered::{Registered, with_registered};
pub use self::scalar::DeviceScalar;
pub(crate) use self::storage::{free_after_streams, with_block};
pub(crate) use self::uses::{Conflicts, OpenUse, Uses};
use crate::{Device, DriverError, Error, MemoryKind, MemoryResource, Result, Stream};

/// The device whose current resource a call on `stream` uses.
pub(crate) fn device_of(stream: &Stream) -> Result<&Device> {
    Ok(stream.device().ok_or(DriverError::NoStream("finding the current resource"))?)
}

/// Checks that the CPU may touch the resource's memory at any time.
fn require_host_access(user: &'static str, resource: &impl MemoryResource) -> Result<()> {
    match resource.kind() {
        found @ MemoryKind::Device(_) => Err(Error::WrongKind { user, needs: "host, pinned or managed memory", found }),
        // There the CPU would fault whenever any kernel is running.
        MemoryKind::Managed if resource.device().is_some_and(|device| !device.info().capabilities.prefetch) => {
            Err(DriverError::Unsupported("prefetching managed memory, or touching it while kernels run").into())
        }
        _ => Ok(()),
    }
}
