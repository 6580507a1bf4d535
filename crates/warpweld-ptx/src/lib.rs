//! A typed language for GPU kernels, with a PTX printer and a simulator.
