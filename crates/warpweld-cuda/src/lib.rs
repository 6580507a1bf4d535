//! Warpweld's NVIDIA GPU back end.

pub mod attention;
pub mod embed;
pub mod norm;
pub mod product;
pub mod runtime;
pub mod stage;
pub mod weights;
