//! Weights on the device: their layout, how they get into it, and how kernels decode it.

pub mod layout;
mod packer;
mod repack;
pub mod tile;

pub use packer::{Packer, packed_bytes};
