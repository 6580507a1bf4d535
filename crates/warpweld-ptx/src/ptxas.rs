//! Assembling a kernel with NVIDIA's `ptxas`, for tests that have it on `PATH`.

use std::process::Command;
use std::{fs, io};

use crate::Kernel;

/// What `ptxas` made of a kernel.
#[derive(Clone, Debug)]
pub struct Assembly {
    /// The registers that each thread uses.
    pub registers: u32,
    /// The bytes of spill stores and spill loads together. Zero in a tuned kernel.
    pub spill_bytes: u32,
    /// Its warnings and its notes of lost performance, such as serialised `wgmma`s.
    pub warnings: Vec<String>,
    /// The machine code, which `nvdisasm` reads.
    pub cubin: Vec<u8>,
}

/// Why a kernel was not assembled.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `ptxas` is missing, or its files could not be written or read.
    #[error("cannot run ptxas: {0}")]
    Run(#[from] io::Error),
    /// `ptxas` refused the kernel, or did not report on it. Holds what it printed.
    #[error("ptxas failed: {0}")]
    Refused(String),
}

/// Assembles `kernel` for its own target.
pub fn assemble(kernel: &Kernel) -> Result<Assembly, Error> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernel.ptx"), kernel.ptx())?;
    let output = Command::new("ptxas")
        .args(["--verbose", "--gpu-name", kernel.entry().target.name()])
        .args(["--output-file", "kernel.cubin", "kernel.ptx"])
        .current_dir(folder.path())
        .output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let figures =
        [" registers", " bytes spill stores", " bytes spill loads"].map(|unit| figure(&log, unit));
    let (true, [Some(registers), Some(stores), Some(loads)]) = (output.status.success(), figures)
    else {
        return Err(Error::Refused(log.into_owned()));
    };
    let is_warning = |line: &&str| line.contains("warning") || line.contains("Performance Loss");
    Ok(Assembly {
        registers,
        spill_bytes: stores + loads,
        warnings: log.lines().filter(is_warning).map(String::from).collect(),
        cubin: fs::read(folder.path().join("kernel.cubin"))?,
    })
}

/// The first number in `log` that `unit` follows.
fn figure(log: &str, unit: &str) -> Option<u32> {
    log.match_indices(unit).find_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok())
}
