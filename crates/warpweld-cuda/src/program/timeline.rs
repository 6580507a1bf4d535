//! Times the steps of a pass by the device's own clock.

use warpweld_core::{Result, Span};
use warpweld_ptx::prelude::*;

use super::model::{Model, Step};
use super::welded::Welded;
use crate::runtime::{Command, Gpu, KernelSpec, Launch};

/// The kernel that notes when the launch before it ends, without holding up the one after it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Stamp;

impl KernelSpec for Stamp {
    type Args = Address<u64>;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("stamp", target, WARP_LANES), |clock: Ptr<Global, u64>| {
            launch_dependents();
            wait_for_previous_launch();
            clock.store_if(thread_index().eq(0), global_timer_ns());
        })
    }
}

/// Runs stepped launches. A step lasts from the end of the one before it to its own.
pub fn stepped(
    gpu: &Gpu,
    model: &Model,
    upload: Command,
    steps: Vec<Vec<Launch>>,
) -> Result<Vec<Span>> {
    let (clocks, kernel) = (gpu.allocate::<u64>(steps.len() + 1)?, gpu.compile(&Stamp)?);
    let stamp = |index: usize| kernel.launch([1; 3], &(clocks.address() + index)).dependent();
    let stamped =
        steps.into_iter().zip(1..).flat_map(|(step, end)| step.into_iter().chain([stamp(end)]));
    gpu.record([upload, stamp(0).into()].into_iter().chain(stamped.map(Command::from)))?
        .replay()?;
    Ok(spans(model.steps.iter().map(Step::name), 0, clocks.download()?.windows(2)).collect())
}

/// Runs the welded kernel. Each block is a track.
pub fn welded(gpu: &Gpu, upload: Command, welded: &Welded) -> Result<Vec<Span>> {
    let block_clocks = 2 * welded.names.len();
    let clocks = gpu.allocate::<u64>(gpu.properties().multiprocessors * block_clocks)?;
    let launches = welded.launches(Some(clocks.address()))?.map(Command::from);
    gpu.run([upload].into_iter().chain(launches))?;
    let clocks = clocks.download()?;
    let blocks = clocks.chunks(block_clocks).enumerate();
    Ok(blocks
        .flat_map(|(block, clocks)| spans(welded.names.iter().copied(), block, clocks.chunks(2)))
        .collect())
}

fn spans<'a>(
    names: impl Iterator<Item = &'static str>,
    track: usize,
    clocks: impl Iterator<Item = &'a [u64]>,
) -> impl Iterator<Item = Span> {
    names.zip(clocks).map(move |(name, ns)| Span { name, track, start_ns: ns[0], end_ns: ns[1] })
}
