//! Joins the sums of blocks that share a patch, each having taken some of its columns.
//!
//! A few dozen tokens make too few patches to fill the GPU. The warps that have the same band in each
//! block leave their sums in global memory, and the last to come adds them all, in a fixed order. No
//! warp waits, and the result does not depend on timing.

use warpweld_core::Result;
use warpweld_ptx::prelude::*;

use super::WARPS;
use crate::runtime::{Buffer, Gpu};
use crate::stage::Team;

/// The most sums that a thread of a split patch may have.
pub const MOST_SUMS: u32 = 64;

record! {
    /// Where the blocks of a split patch meet.
    pub struct Meeting {
        /// Room for each block's sums.
        sums: Address<f32>,
        /// For each warp of each patch, how many blocks have come. It is zero between launches.
        arrivals: Address<u32>,
    }
}

/// The memory of a [`Meeting`]. Products that run one after another may share it.
pub struct SplitSums {
    sums: Buffer<f32>,
    arrivals: Buffer<u32>,
}

impl SplitSums {
    /// Room for any product on this device.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let warps = gpu.properties().multiprocessors * WARPS as usize;
        let sums = gpu.allocate(warps * (WARP_LANES * MOST_SUMS) as usize)?;
        Ok(Self { sums, arrivals: gpu.zeros(warps)? })
    }

    /// Its addresses.
    pub fn meeting(&self) -> Meeting {
        Meeting { sums: self.sums.address(), arrivals: self.arrivals.address() }
    }
}

impl Meeting<Traced> {
    /// Runs `finish`, with the whole totals in `sums`, in one of each `splits` neighbouring blocks.
    pub(super) fn join(
        self,
        team: Team,
        splits: u32,
        sums: &[[Var<f32>; 4]],
        finish: impl FnOnce(),
    ) {
        if splits == 1 {
            return finish();
        }
        let (block, first) = (block_index(Axis::X), block_index(Axis::X) / splits * splits);
        let place = |block: Val<u32>, index: usize| {
            let first = (block * WARPS + team.warp) * (WARP_LANES * MOST_SUMS) + team.lane * 4;
            self.sums + first + index * 4 * WARP_LANES as usize
        };
        sums.iter().enumerate().for_each(|(i, sums)| place(block, i).store_n(sums.map(Var::get)));
        let (arrivals, earlier) = (self.arrivals + (first * WARPS + team.warp), Var::new(0u32));
        sync_warp();
        when(team.lane.eq(0), || {
            earlier.set(arrivals.acquire_release(Scope::Gpu).atomic_add(1u32))
        });
        sync_warp();
        when(earlier.get().shuffle(0u32).eq(splits - 1), || {
            arrivals.store_if(team.lane.eq(0), 0u32);
            for (index, sums) in sums.iter().enumerate() {
                let parts = (0..splits).map(|split| place(first + split, index).load_n::<4>());
                let total = parts.reduce(|a, b| std::array::from_fn(|i| a[i] + b[i]));
                sums.iter()
                    .zip(total.into_iter().flatten())
                    .for_each(|(sum, total)| sum.set(total));
            }
            finish();
        });
    }
}
