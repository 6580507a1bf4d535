//! A quantised LLM engine on fused GPU kernels written in Rust.
