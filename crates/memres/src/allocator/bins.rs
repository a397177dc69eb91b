use std::alloc::Layout;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::routes::{Routes, layer_over_routes};
use crate::{AnyResource, Block, Error, Fixed, MemoryResource, Result, Size, Stream};

/// Sends each request to a resource that is chosen by its size. Kinds of memory mix as in a [`Fallback`](crate::Fallback).
pub struct Bins {
    routes: Routes,
    /// The largest request of each branch, in rising order.
    bounds: Box<[usize]>,
}

impl Bins {
    /// Each bin is the largest request that it takes, and its resource. A request goes to the smallest bin that takes
    /// it, or else to `rest`.
    ///
    /// # Errors
    /// If two bins have the same size, or the kinds of memory do not mix.
    pub fn new(
        bins: impl IntoIterator<Item = (usize, AnyResource)>,
        rest: impl MemoryResource + 'static,
    ) -> Result<Self> {
        let mut bins: Vec<_> = bins.into_iter().collect();
        bins.sort_by_key(|bin| bin.0);
        if let Some([(size, _), _]) = bins.array_windows().find(|[this, next]| this.0 == next.0) {
            return Err(Error::Invalid(format!("`bins` is given two bins of {}", Size(*size))));
        }
        let (bounds, branches): (Vec<_>, _) = bins.into_iter().unzip();
        Ok(Self { routes: Routes::new("bins", Arc::new(rest), branches)?, bounds: bounds.into() })
    }

    /// A [`Fixed`] bin over `upstream` for each power of two in `sizes`. Larger requests go to `upstream` itself.
    ///
    /// # Errors
    /// If there is no power of two in `sizes`.
    pub fn powers_of_two(upstream: impl MemoryResource + 'static, sizes: RangeInclusive<usize>) -> Result<Self> {
        let upstream: AnyResource = Arc::new(upstream);
        let bin = |size| Ok((size, Arc::new(Fixed::new(upstream.clone(), size)?) as AnyResource));
        let powers = (0..usize::BITS - 1).map(|power| 1 << power).filter(|size| sizes.contains(size));
        let bins = powers.map(bin).collect::<Result<Vec<_>>>()?;
        if bins.is_empty() {
            let (min, max) = (Size(*sizes.start()), Size(*sizes.end()));
            return Err(Error::Invalid(format!("`bins` finds no power of two from {min} to {max}")));
        }
        let mut nested = Self::new(bins, upstream)?;
        nested.routes.are_nested = true;
        Ok(nested)
    }

    #[inline]
    fn route(&self, size: usize) -> usize {
        let bin = self.bounds.partition_point(|&bound| bound < size);
        if bin < self.bounds.len() { bin + 1 } else { 0 }
    }
}

// SAFETY: a block's size leads back to the resource that gave it, and any of their blocks can be used as our kind.
unsafe impl MemoryResource for Bins {
    layer_over_routes!("bins");

    #[inline]
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block> {
        self.routes.allocate(self.route(layout.size()), layout, stream)
    }

    #[inline]
    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.routes.deallocate(self.route(block.size()), block, stream) }
    }

    unsafe fn grow_in_place(&self, block: &mut Block, new_size: usize, stream: &Stream) -> bool {
        let route = self.route(block.size());
        // SAFETY: the caller's promise.
        route == self.route(new_size) && unsafe { self.routes.grow_in_place(route, block, new_size, stream) }
    }
}

findable!(Bins);
