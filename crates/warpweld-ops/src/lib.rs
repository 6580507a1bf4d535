//! Fused transformer operations on NVIDIA GPUs and CPUs.
//!
//! A [`Device`] is opened once, and compiles a [`Plan`] into a [`Program`] that runs on it.

mod device;

pub use device::{Device, DeviceKind, DeviceOptions};
pub use warpweld_core::{Backend, Capacity, Error, Plan, Program, Progress, Result, Weights};
pub use warpweld_ptx::Target;
