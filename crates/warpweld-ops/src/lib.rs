//! Fused transformer operations on NVIDIA GPUs and CPUs. It needs the driver, and no CUDA toolkit.
//!
//! Each op is a method of [`Device`]. It returns a [`Pending`] call, which has three forms:
//!
//! ```
//! use warpweld_ops::{DType, Device};
//!
//! let device = Device::auto()?;
//! let x = device.tensor(&[3.0f32, 4.0, 0.0, 0.0], &[1, 4])?;
//! let weight = device.tensor(&[1.0f32; 4], &[4])?;
//!
//! // Into a tensor of the caller's, which allocates nothing.
//! let y = device.zeros(DType::F32, &[1, 4])?;
//! device.rms_norm(&x, &weight, 1e-6).write_to(&y)?;
//! // Into a new tensor.
//! let z = device.add(&x, &y).run()?;
//! // From host slices, and to a host vector.
//! let sum: Vec<f32> = device.add(&z, &[0.0f32, 0.0, 1.0, 2.0]).to_vec()?;
//! assert_eq!(sum[2..], [1.0, 2.0]);
//! # Ok::<(), warpweld_ops::Error>(())
//! ```
//!
//! - Ops are queued in order, and on a GPU return without waiting. Any sequence of them can be
//!   [recorded](Device::record) and replayed.
//! - Every op takes f32, f16 and bf16. Halves are computed with as f32, and rounded once.
//! - Any input or output may be a [view](Tensor::view). An output of an elementwise op, a norm or a
//!   rope may be the very same view as an input. Any other overlap with an output is an error.
//! - Axes of one in front of a shape may be left out: a vector is a matrix of one row.
//! - A wrong shape, type, device, overlap or host position is an error that names the op, and
//!   nothing is written. Positions on the device are checked there, and never reach outside a cache.
//!
//! [`Device::map`] fuses any elementwise expression into one kernel, and [`kernel`] is the language
//! that all the kernels are written in. A device also [compiles](Device::compile) a whole model's
//! [`Plan`].

mod device;
mod graph;
mod input;
mod interop;
mod ops;
mod pending;
mod session;
pub mod suite;
mod weights;

pub use device::{Device, DeviceKind, DeviceOptions};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use input::Input;
pub use interop::kernel;
pub use ops::{Gelu, Mhc, Norm, Rope};
pub use pending::Pending;
pub use warpweld_core::op::mhc::Convention;
pub use warpweld_core::op::{
    DType, Element, Expr, Layout, Matrix, Places, Positions, Shape, Tensor,
};
pub use warpweld_core::plan::Pairing;
pub use warpweld_core::{
    Backend, Capacity, Error, Plan, Program, Progress, Result, Weight, WeightType, Weights,
};
pub use warpweld_cuda::runtime::cudarc;
pub use warpweld_ptx::Target;
pub use weights::AsMatrix;
