use std::sync::{Arc, OnceLock};

use memres_driver::RawKernel;
use parking_lot::{Mutex, RwLock};

use crate::late_frees::LateFrees;
use crate::transfer::Workers;
use crate::{AnyResource, AsyncResource, Device, Result, Stream};

/// What memres keeps for each device. Each part is made when it is first needed.
pub(crate) struct DeviceState {
    /// The handle that anything kept here must be made with, so that the device can be dropped.
    pub(crate) device: Device,
    /// By [`Current`](crate::Current)'s role.
    pub(crate) current: [RwLock<Option<AnyResource>>; 3],
    pub(crate) installed_pool: Mutex<Option<AsyncResource>>,
    pub(crate) kernels: OnceLock<Vec<RawKernel>>,
    pub(crate) workers: Workers,
    idle_streams: Mutex<Vec<Stream>>,
    /// Of pinned, managed and device memory.
    pub(crate) late_frees: [Arc<LateFrees>; 3],
}

impl DeviceState {
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        device.attachment(|device| Self {
            device,
            current: Default::default(),
            installed_pool: Mutex::default(),
            kernels: OnceLock::new(),
            workers: Workers::new(),
            idle_streams: Mutex::default(),
            late_frees: Default::default(),
        })
    }

    /// A stream with nothing on it.
    pub(crate) fn take_idle_stream(&self) -> Result<Stream> {
        let idle = self.idle_streams.lock().pop();
        Ok(idle.map_or_else(|| self.device.new_stream(), Ok)?)
    }

    /// Takes back such a stream, once all its work is done.
    pub(crate) fn return_idle_stream(&self, stream: Stream) {
        self.idle_streams.lock().push(stream);
    }
}
