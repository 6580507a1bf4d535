//! The flags of every command that computes.

use std::num::NonZeroUsize;

use anyhow::Result;
use warpweld::ops::Target;
use warpweld::{Device, DeviceKind, DeviceOptions};

use crate::console::note;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// Where to compute: auto, cpu, cuda[:N], or sim for the GPU's kernels in a simulator
    #[arg(long, default_value = "auto")]
    pub device: DeviceKind,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Keep activations in floating point: slower, and closer to the reference
    #[arg(long)]
    pub precise: bool,
    /// Write kernels for an older GPU, such as sm_80
    #[arg(long, value_name = "TARGET")]
    pub gpu_target: Option<Target>,
    /// Decode with one GPU kernel a step, not the welded one
    #[arg(long)]
    pub stepped: bool,
}

impl DeviceArgs {
    /// Opens the device. If the choice was left to `auto`, says what it took.
    pub fn open(self) -> Result<Device> {
        self.start_opening()()
    }

    /// Starts to [`open`](Self::open) the device, which takes a GPU's driver a good part of a second.
    /// The closure waits for it.
    pub fn start_opening(self) -> impl FnOnce() -> Result<Device> {
        let Self { device: kind, threads, precise, gpu_target, stepped } = self;
        let options = DeviceOptions { threads, precise, gpu_target, stepped };
        let opening = std::thread::spawn(move || Device::open(kind, options));
        move || {
            let device = opening.join().expect("opening a device does not panic")?;
            match device.passed_over() {
                Some(reason) => note!("device: {device} (no GPU: {reason})"),
                None if kind == DeviceKind::Auto => note!("device: {device}"),
                None => {}
            }
            Ok(device)
        }
    }
}
