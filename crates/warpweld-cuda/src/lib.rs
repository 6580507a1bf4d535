//! Warpweld's NVIDIA GPU back end.
