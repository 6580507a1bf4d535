//! Stand-alone operations on tensors, described once for every device.
//!
//! The library's many ops are a few *families*, each a plain record of tensors and numbers. A
//! [`Call`] is one such record whose shapes, types, devices and overlaps have been checked, so an
//! [`Executor`] may rely on all of them.
//!
//! | Family | Ops |
//! |---|---|
//! | [`Rows`] | elementwise ops, norms and copies, each as a traced [`Formula`] |
//! | [`Rotation`] | rope, appending to the cache, and both at once |
//! | [`Compaction`], [`Attention`] | the other users of the cache |
//! | [`Projection`], [`Lookup`] | products with, and rows of, packed weights |
//! | [`mhc`] | hyper-connections |

mod cache;
mod call;
mod dtype;
mod executor;
pub mod formula;
mod layout;
pub mod mhc;
mod projection;
mod rotation;
mod rows;
mod signature;
mod tensor;

pub use cache::{Attention, Compaction, Places, Positions};
pub use call::{Call, Foreign, MOST_OUTPUTS, Op};
pub use dtype::{DType, Element};
pub use executor::{Executor, Memory, Opaque, Replay};
pub use formula::{Expr, Formula};
pub use layout::{Layout, Shape};
pub use projection::{Lookup, Matrix, Projection};
pub use rotation::{Angles, Heads, Rotation, Turn, fixed_turns};
pub use rows::Rows;
pub use tensor::Tensor;
