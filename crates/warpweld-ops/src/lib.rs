//! Fused transformer operations on NVIDIA GPUs and CPUs.
