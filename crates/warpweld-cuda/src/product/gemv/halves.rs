//! Multiplies tiles as f16, with a token in each column of the `mma`.

use warpweld_ptx::prelude::*;

use super::work::{Multiplier, ROWS};
use crate::stage::{Handoff, Operand, Team};
use crate::weights::layout::Layout;
use crate::weights::tile::{CHUNK_STEPS, Tile};

/// Where the operand lies.
pub enum Source {
    Shared(Operand<Shared>),
    /// Where the last step wrote it, and how many tokens it wrote.
    Global(Operand, Handoff, Val<u32>),
}

pub struct Halves {
    pub team: Team,
    /// The rows that the operand has room for.
    pub rows: u32,
    pub source: Source,
}

impl Halves {
    /// This lane's B operands for `count` runs of 32 columns, from run `first` on.
    fn fragments(&self, first: Val<u32>, count: u32) -> Vec<[Val<F16x2>; 4]> {
        let (row, column) = (self.team.lane / 4 % self.rows, self.team.lane % 4 * 2);
        let words = (0..count).map(|run| (first + run) * (16 * self.rows));
        match self.source {
            Source::Shared(operand) => {
                let start = operand.pair(row, column);
                words.map(|words| (start + words).load_n()).collect()
            }
            Source::Global(operand, handoff, tokens) => {
                let (start, exists) = (operand.pair(row, column), row.lt(tokens));
                handoff.read(&words.map(|words| (exists, start + words)).collect::<Vec<_>>())
            }
        }
    }
}

impl Multiplier for Halves {
    /// Two chains of sums, so that one `mma` need not wait for the last.
    const SUMS: usize = 8;

    fn multiply(&self, sums: &[Var<f32>], tile: &Tile<Shared>, place: Val<u32>) {
        let runs = (tile.layout().chunks() * CHUNK_STEPS / 2) as u32;
        let (fragments, chains) = (self.fragments(place * runs, runs), sums.as_chunks().0);
        for (fragments, index) in fragments.chunks(CHUNK_STEPS / 2).zip(0..) {
            let chunk = tile.chunk(index);
            for (step, &b) in fragments.as_flattened().as_chunks().0.iter().enumerate() {
                mma(chains[step % 2], chunk.step(step), b);
            }
        }
    }

    fn hand_in(&self, sums: &[Var<f32>], _: &Layout, unit: Val<f32>, to: Ptr<Shared, f32>) {
        let lane = self.team.lane;
        for i in (0..4).filter(|i| i % 2 < self.rows) {
            let (token, row) = (lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8);
            let sum = sums[i as usize].get() + sums[4 + i as usize].get();
            (to + (token * ROWS + row)).store_if(token.lt(self.rows), sum * unit);
        }
    }
}
