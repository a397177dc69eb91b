use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::device_state::DeviceState;
use crate::transfer::DEFAULT_SCRATCH;
use crate::{
    AnyResource, Device, DriverError, Error, MemoryKind, MemoryResource, PinnedResource, Pool, PoolOptions, Result,
    Stack,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Device,
    Pinned,
    Staging,
}

/// One of the resources that a device's calls use when they are given none.
///
/// A container keeps the resource that it was made with, so replacing one never affects the memory that it has given.
///
/// ```
/// use memres::{Current, Device, DeviceBuffer, Statistics};
///
/// let device = Device::simulated();
/// let counted = memres::stack("stats(pool(device))", &device)?;
/// let _scope = Current::device(&device).scoped(counted.clone())?;
/// let _buffer = DeviceBuffer::<f32>::zeroed(100, &device.new_stream()?)?;
/// assert_eq!(counted.find::<Statistics>().unwrap().snapshot().current_bytes, 400);
/// # Ok::<(), memres::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Current<'a> {
    device: &'a Device,
    role: Role,
}

struct Override {
    token: Arc<()>,
    device: Device,
    role: Role,
    resource: AnyResource,
}

/// What a thread last found to be the process's resource. It is weak, so that a replaced one can go at once.
struct Found {
    device: u64,
    replacements: u64,
    resource: Weak<dyn MemoryResource>,
}

struct OnThisThread {
    overrides: Vec<Override>,
    /// By role. It spares each new container the locks that all threads share.
    found: [Option<Found>; 3],
}

thread_local!(static HERE: RefCell<OnThisThread> = const {
    RefCell::new(OnThisThread { overrides: Vec::new(), found: [const { None }; 3] })
});

/// How often any resource has been set. It changes under that resource's lock.
static REPLACEMENTS: AtomicU64 = AtomicU64::new(0);

impl<'a> Current<'a> {
    /// The resource for device buffers. At first it is what `MEMRES_STACK` says, or `pool(device)`.
    pub fn device(device: &'a Device) -> Self {
        Self { device, role: Role::Device }
    }

    /// The resource for host buffers, pinned vectors and index lists. At first it is `pool(pinned)`.
    pub fn pinned(device: &'a Device) -> Self {
        Self { device, role: Role::Pinned }
    }

    /// The resource for the scratch memory of copies. At first it is `pool(pinned, max=64MiB)`.
    pub fn staging(device: &'a Device) -> Self {
        Self { device, role: Role::Staging }
    }

    /// The resource of this thread's innermost scope, or else of the process.
    ///
    /// # Errors
    /// If the default has to be built and cannot be.
    pub fn get(self) -> Result<AnyResource> {
        let (device, replacements) = (self.device.unique_id(), REPLACEMENTS.load(Ordering::Acquire));
        let known = HERE.try_with(|here| {
            let OnThisThread { overrides, found } = &*here.borrow();
            if let Some(scope) = overrides.iter().rfind(|one| one.role == self.role && one.device == *self.device) {
                return Some(scope.resource.clone());
            }
            let found = found[self.role as usize].as_ref()?;
            (found.device == device && found.replacements == replacements).then(|| found.resource.upgrade())?
        });
        if let Ok(Some(resource)) = known {
            return Ok(resource);
        }
        let resource = self.of_the_process()?;
        let found = Found { device, replacements, resource: Arc::downgrade(&resource) };
        let _ = HERE.try_with(|here| here.borrow_mut().found[self.role as usize] = Some(found));
        Ok(resource)
    }

    #[cold]
    fn of_the_process(self) -> Result<AnyResource> {
        let state = DeviceState::of(self.device);
        let slot = &state.current[self.role as usize];
        if let Some(resource) = &*slot.read() {
            return Ok(resource.clone());
        }
        // Built under the lock, since two of a stack with a log or an arena in it could not coexist.
        match &mut *slot.write() {
            Some(resource) => Ok(resource.clone()),
            empty => Ok(empty.insert(self.check(self.default(&state.device)?)?).clone()),
        }
    }

    /// Replaces the resource for the whole process. Returns the old one, unless that had not been made yet.
    ///
    /// `resource`, and the device that it was made with, stay alive until it is replaced in turn.
    pub fn set(self, resource: AnyResource) -> Result<Option<AnyResource>> {
        let (resource, state) = (self.check(resource)?, DeviceState::of(self.device));
        let mut slot = state.current[self.role as usize].write();
        REPLACEMENTS.fetch_add(1, Ordering::AcqRel);
        Ok(slot.replace(resource))
    }

    /// Replaces the resource for this thread, until the result is dropped.
    pub fn scoped(self, resource: AnyResource) -> Result<CurrentScope> {
        let (token, resource) = (Arc::new(()), self.check(resource)?);
        let added = Override { token: token.clone(), device: self.device.clone(), role: self.role, resource };
        HERE.try_with(|here| here.borrow_mut().overrides.push(added)).map_err(|error| Error::Other(error.into()))?;
        Ok(CurrentScope { token, on_this_thread: PhantomData })
    }

    fn default(self, device: &Device) -> Result<AnyResource> {
        let options = match self.role {
            Role::Device => return Stack::from_env()?.build(device),
            Role::Pinned => PoolOptions::default(),
            Role::Staging => PoolOptions::default().max(DEFAULT_SCRATCH),
        };
        Ok(Arc::new(Pool::with_options(PinnedResource::new(device), options)?))
    }

    fn check(self, resource: AnyResource) -> Result<AnyResource> {
        require_kin(&resource, self.device)?;
        let (user, needs) = match (self.role, resource.kind()) {
            (_, MemoryKind::Pinned) | (Role::Device, MemoryKind::Managed) => return Ok(resource),
            (Role::Device, MemoryKind::Device(ordinal)) if ordinal as usize == self.device.ordinal() => {
                return Ok(resource);
            }
            (Role::Device, _) => ("a device's current resource", "its own, pinned or managed memory"),
            (Role::Pinned | Role::Staging, _) => ("a current pinned or staging resource", "pinned memory"),
        };
        Err(Error::WrongKind { user, needs, found: resource.kind() })
    }
}

/// Refuses a resource of another back end, whose memory `device` cannot reach.
pub(crate) fn require_kin(resource: &AnyResource, device: &Device) -> Result<()> {
    let is_kin = resource.device().is_none_or(|own| own.driver().family() == device.driver().family());
    if is_kin { Ok(()) } else { Err(DriverError::ForeignStream.into()) }
}

/// Keeps a resource [current](Current::scoped) on this thread.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct CurrentScope {
    token: Arc<()>,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for CurrentScope {
    fn drop(&mut self) {
        // Dropped outside the borrow, since a resource's drop may run a user's code.
        let _ended = HERE.try_with(|here| {
            here.borrow_mut().overrides.extract_if(.., |one| Arc::ptr_eq(&one.token, &self.token)).next()
        });
    }
}
