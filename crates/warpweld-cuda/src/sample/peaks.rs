//! The one pass over all logits. A row is dealt out to [`CELLS`] cells, token by token, and a thread
//! finds each cell's largest logit: its peak. Memory bandwidth limits it.
//!
//! Likely tokens have neighbouring ids, and dealing puts them in different cells. So the k-th
//! largest peak is only just below the k-th largest logit, and about k cells need a second look.

use warpweld_ptx::prelude::*;

use super::SampleArgs;
use crate::runtime::KernelSpec;

pub const CELLS: u32 = 8192;
const THREADS: u32 = 256;

/// The kernel. A cell with a NaN has a peak of +∞.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peaks {
    pub vocabulary: u32,
}

impl Peaks {
    pub fn grid(rows: u32) -> [u32; 3] {
        [rows * (CELLS / THREADS), 1, 1]
    }
}

impl KernelSpec for Peaks {
    type Args = SampleArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("sample_peaks", target, THREADS), |args: SampleArgs<Traced>| {
            launch_dependents();
            let index = block_index(Axis::X) * THREADS + thread_index();
            let (row, cell) = (index / CELLS, index % CELLS);
            let logits = args.logits + row.mul_wide(self.vocabulary) + cell;
            wait_for_previous_launch();
            let load = |first: u32| {
                let left = self.vocabulary - first;
                let exists = if left >= CELLS { true.into() } else { cell.lt(left) };
                (logits + first).load_if(exists, f32::NEG_INFINITY)
            };
            let values: Vec<_> = (0..self.vocabulary).step_by(CELLS as usize).map(load).collect();
            let values =
                values.into_iter().map(|logit| select(logit.eq(logit), logit, f32::INFINITY));
            (args.peaks + index).store(values.fold(Val::from(f32::NEG_INFINITY), Val::max));
        })
    }
}
