//! The specification: each operation in plain f64, and a back end made of nothing else.

mod call;
mod ops;
mod program;

pub use call::{evaluate, execute};
pub use ops::{attention, matmul, rms_norm, rope, swiglu};
pub use program::Reference;
