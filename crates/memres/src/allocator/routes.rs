//! Several resources that pass for one.

use std::alloc::Layout;

use crate::layer::grow_as;
use crate::{AnyResource, Block, Device, Error, MemoryKind, MemoryResource, Result, Stream, Usage};

/// The resources that a layer chooses between. Route 0 is its upstream, and the others are its branches.
pub(super) struct Routes {
    pub(super) upstream: AnyResource,
    pub(super) branches: Vec<AnyResource>,
    pub(super) kind: MemoryKind,
    /// Whether the branches take their memory from `upstream`, whose figures then include theirs.
    pub(super) are_nested: bool,
}

/// The kind that memory of either kind can be used as.
fn common_kind(a: MemoryKind, b: MemoryKind) -> Option<MemoryKind> {
    use MemoryKind::*;
    match (a, b) {
        _ if a == b => Some(a),
        (Device(_), Device(_) | Host) | (Host, Device(_)) => None,
        (device @ Device(_), _) | (_, device @ Device(_)) => Some(device),
        (Host, _) | (_, Host) => Some(Host),
        _ => Some(Managed),
    }
}

impl Routes {
    /// Refuses resources that the layer named `name` could not pass off as one.
    pub(super) fn new(name: &str, upstream: AnyResource, branches: Vec<AnyResource>) -> Result<Self> {
        let mut routes = Self { kind: upstream.kind(), upstream, branches, are_nested: false };
        routes.kind = routes.branches.iter().try_fold(routes.kind, |kind, branch| {
            let other = branch.kind();
            let reason = "no processor can touch both, so no container could use it";
            common_kind(kind, other).ok_or_else(|| {
                Error::Invalid(format!("`{name}` cannot mix {kind} memory with {other} memory: {reason}"))
            })
        })?;
        let families: Vec<_> = routes.all().filter_map(|route| Some(route.device()?.driver().family())).collect();
        if families.array_windows().any(|[this, next]| this != next) {
            return Err(Error::Invalid(format!("`{name}` cannot mix the memory of different back ends")));
        }
        Ok(routes)
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = &AnyResource> {
        std::iter::once(&self.upstream).chain(&self.branches)
    }

    #[inline]
    fn route(&self, index: usize) -> &AnyResource {
        index.checked_sub(1).map_or(&self.upstream, |branch| &self.branches[branch])
    }

    #[inline]
    pub(super) fn allocate(&self, index: usize, layout: Layout, stream: &Stream) -> Result<Block> {
        self.route(index).allocate(layout, stream).map(|block| Block::new(block.address(), layout, self.kind))
    }

    /// # Safety
    /// As [`MemoryResource::deallocate`], for a block that came by this route.
    #[inline]
    pub(super) unsafe fn deallocate(&self, index: usize, block: Block, stream: &Stream) {
        let route = self.route(index);
        // SAFETY: the caller's promise.
        unsafe { route.deallocate(Block::new(block.address(), block.layout(), route.kind()), stream) }
    }

    /// # Safety
    /// As [`MemoryResource::grow_in_place`], for a block that came by this route.
    pub(super) unsafe fn grow_in_place(
        &self,
        index: usize,
        block: &mut Block,
        new_size: usize,
        stream: &Stream,
    ) -> bool {
        let route = self.route(index);
        // SAFETY: the caller's promise.
        unsafe { grow_as(route, Block::new(block.address(), block.layout(), route.kind()), block, new_size, stream) }
    }

    pub(super) fn device(&self) -> Option<&Device> {
        let of_our_kind = self.all().filter(|route| route.kind() == self.kind);
        of_our_kind.chain(self.all()).find_map(|route| route.device())
    }

    pub(super) fn usage(&self) -> Usage {
        self.branches.iter().map(|branch| branch.usage()).fold(self.upstream.usage(), |sum, more| Usage {
            // To upstream, all that a nested branch holds is live.
            live: (sum.live + more.live).saturating_sub(if self.are_nested { more.held() } else { 0 }),
            pending: sum.pending + more.pending,
            cached: sum.cached + more.cached,
            largest_free: sum.largest_free.max(more.largest_free),
        })
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        if self.are_nested {
            self.upstream.reserved_bytes()
        } else {
            self.all().map(|route| route.reserved_bytes()).sum()
        }
    }

    /// The most that any one route could give, since several may draw on the same memory.
    pub(super) fn available(&self) -> Option<usize> {
        self.all().try_fold(0, |most, route| Some(route.available()?.max(most)))
    }

    /// Trims every route, even if one fails.
    pub(super) fn trim(&self) -> Result<usize> {
        let before = self.reserved_bytes();
        let outcomes: Vec<_> = self.all().rev().map(|route| route.trim()).collect();
        let released = outcomes.into_iter().sum::<Result<usize>>()?;
        // Trimming one route can carry out the pending frees of another.
        let fall = before.saturating_sub(self.reserved_bytes());
        Ok(if self.are_nested { fall } else { released.max(fall) })
    }
}

/// The methods of a layer with this name and a field `routes`, but for those that choose a route.
macro_rules! layer_over_routes {
    ($name:literal) => {
        layer_over!(@any_kind $name, routes.upstream);

        #[inline]
        fn kind(&self) -> $crate::MemoryKind {
            self.routes.kind
        }

        fn branches(&self) -> &[$crate::AnyResource] {
            &self.routes.branches
        }

        fn device(&self) -> Option<&$crate::Device> {
            self.routes.device()
        }

        fn usage(&self) -> $crate::Usage {
            self.routes.usage()
        }

        fn reserved_bytes(&self) -> usize {
            self.routes.reserved_bytes()
        }

        fn available(&self) -> Option<usize> {
            self.routes.available()
        }

        fn trim(&self) -> $crate::Result<usize> {
            self.routes.trim()
        }
    };
}

pub(super) use layer_over_routes;
