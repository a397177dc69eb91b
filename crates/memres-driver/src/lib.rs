//! The driver layer of [memres](https://docs.rs/memres), which re-exports what programs need from it.
//!
//! [`Device`], [`Stream`] and [`Fence`] sit on one [`Driver`] trait with two back ends: CUDA, and the
//! [simulated device](sim). Three words recur:
//!
//! - A *timeline* is a sequence of work that runs in order: a stream, one thread's default stream, one graph capture
//!   on a stream, or a thread's host code.
//! - A *fence* stands for all that a timeline had been given at some moment.
//! - To [`defer`] an action is to run it once some fences are complete, without waiting for them.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("memres needs a 64-bit target");

mod capture_mark;
mod context;
mod cuda;
mod defer;
mod device;
mod driver;
mod error;
mod fence;
mod fork;
mod gate;
mod graph;
mod graph_family;
mod pruning;
mod queue;
mod raw_stream;
pub mod sim;
mod stream;
mod synchronizations;
mod timeline;
mod uncaptured;

pub use capture_mark::{Capture, CaptureMark};
pub use cudarc;
pub use defer::defer;
pub use device::{Capabilities, Device, DeviceInfo};
pub use driver::{Advice, Driver, Known, PoolUsage, Processor, RawEvent, RawGraph, RawKernel, RawPool, Rows, Space};
pub use error::{DriverError, code};
pub use fence::Fence;
pub use fork::Origin;
pub use gate::Gate;
pub use graph::Graph;
pub use graph_family::GraphFamily;
pub use pruning::push_pruning;
pub use raw_stream::RawStream;
pub use stream::{Stream, StreamName};
pub use timeline::{Timeline, TimelineKey};
pub use uncaptured::Uncaptured;

type Result<T, E = DriverError> = std::result::Result<T, E>;
