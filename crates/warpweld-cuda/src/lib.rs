//! Warpweld's NVIDIA GPU back end.

pub mod runtime;
