//! The executor: memory, compiled kernels, launches and graphs, on a GPU or in the simulator.
//!
//! A [`Gpu`] has one queue. Work is done in the order in which it was queued, and a call returns
//! without waiting for it unless the call hands results to the host.

mod command;
mod device;
mod direct;
mod driver;
mod gpu;
mod kernels;
mod memory;
mod simulated;
#[cfg(test)]
mod tests;

pub use command::{Command, Graph, Launch, Transfer};
pub use cudarc;
pub use device::Properties;
pub use direct::Start;
pub use gpu::Gpu;
pub use kernels::{Compiled, KernelSpec};
pub use memory::{Buffer, Pinned};
