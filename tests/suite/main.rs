//! Tests through the public interface. Those named `gpu` are ignored unless asked for; run them one at a time.

#[macro_use]
mod support;

mod across_streams;
mod adaptors;
mod allocators;
mod capture;
mod conformance;
mod containers;
mod debugging;
mod dropped_graphs;
mod edges;
mod guard;
mod labels;
mod late_frees;
mod layer_conformance;
mod layered_buffers;
mod lending;
mod lifetime;
mod logging;
mod many_streams;
mod oom_handler;
mod ordering;
mod placement;
mod planning;
mod platform;
mod pool_policy;
mod random_calls;
mod running_out;
mod simulator;
mod soak;
mod soundness;
mod stacks;
mod std_allocator;
mod stress;
mod strided;
mod timelines;
mod transfers;
mod uses;
mod with_cudarc;
