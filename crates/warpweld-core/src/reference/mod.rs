//! The specification: each operation in plain f64, and a back end made of nothing else.

mod ops;
mod program;

pub use ops::{attention, matmul, rms_norm, rope, swiglu};
pub use program::Reference;
