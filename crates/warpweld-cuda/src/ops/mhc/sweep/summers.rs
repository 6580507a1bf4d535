//! The warps that fill the ring and multiply. A warp has four of the block's vectors, and a thread
//! has one of those, in each stream of two tokens. It reads from the ring only what it copied there.

use warpweld_core::op::DType;
use warpweld_ptx::prelude::*;

use super::{Block, FIRST_DOT, WIDTH};
use crate::ops::vector::Vector;
use crate::ops::view::{Access, Format};

pub fn emit(block: &Block, warp: Val<u32>) {
    let lane = lane_index();
    let summer = Summer { block, warp, quad: lane % 4, row: lane / 4, vector: warp * 4 + lane % 4 };
    let ahead = block.kernel.slots - block.kernel.lag() - 1;
    (0..ahead).for_each(|tile| summer.fetch(tile.into()));
    let weights = summer.weights();
    block.each_turn(|turn| {
        summer.fetch(turn + ahead);
        wait_copies(ahead);
        summer.multiply(turn, &weights);
    });
    wait_copies(0);
}

struct Summer<'a> {
    block: &'a Block<'a>,
    warp: Val<u32>,
    /// Its place among the four lanes that share its rows.
    quad: Val<u32>,
    /// The first of its rows. The second is eight further on.
    row: Val<u32>,
    vector: Val<u32>,
}

/// For each stream, this thread's weights for one output, as halves that add up to them.
type Weights = Vec<Vec<Vector>>;

impl Summer<'_> {
    fn rows(&self) -> [Val<u32>; 2] {
        [self.row, self.row + 8]
    }

    fn fetch(&self, tile: Val<u32>) {
        let (block, (has_column, column)) = (self.block, self.block.column(self.vector));
        let format = Format { dtype: block.kernel.dtype, access: Access::Runs(WIDTH) };
        for row in self.rows() {
            let (is_token, token) = block.token(tile, row);
            for (to, stream) in block.places(tile, row, self.vector).zip(0u32..) {
                let from =
                    block.args.tensors[0].line(format, [token, stream.into()]).skip(column.cast());
                copy_async_or_zero(to, from.start.cast(), is_token & has_column);
            }
        }
        commit_copies();
    }

    /// Those of one output in each eight.
    fn weights(&self) -> Vec<Weights> {
        let (&Block { kernel, args, .. }, (has_column, column)) =
            (self.block, self.block.column(self.vector));
        let terms = |output: Val<u32>, stream: u32| {
            let line = args.tensors[1].line(kernel.weights, [output]);
            let exact = line.load(
                has_column & output.lt(args.outputs),
                args.columns * stream + column,
                WIDTH,
            );
            if exact.dtype == kernel.dtype {
                return vec![exact];
            }
            let rough = Vector::of(kernel.dtype, &exact.values::<f32>());
            let rest = |at| exact.get::<f32>(at) - rough.get::<f32>(at);
            let rest = Vector::of(kernel.dtype, &(0..exact.width).map(rest).collect::<Vec<_>>());
            vec![rough, rest]
        };
        let outputs = (0..kernel.row_floats / 8).map(|eighth| self.row + eighth * 8);
        outputs
            .map(|output| (0..kernel.streams).map(|stream| terms(output, stream)).collect())
            .collect()
    }

    /// Leaves this warp's rows for a tile in shared memory.
    fn multiply(&self, tile: Val<u32>, weights: &[Weights]) {
        let tokens = self.rows().map(|row| self.block.vectors(tile, row, self.vector));
        let first = self.block.rows_of(tile, self.warp);
        let rows = self.rows().map(|row| first + row * self.block.kernel.row_floats);
        for (weights, column) in weights.iter().zip((FIRST_DOT as u32..).step_by(8)) {
            let sums = product(&tokens, weights);
            for (&row, &pair) in rows.iter().zip(sums.as_chunks::<2>().0) {
                (row + self.quad * 2 + column).store_n(pair);
            }
        }
        // The squares are the diagonal of the tokens' product with themselves.
        for (half, (row, own)) in rows.into_iter().zip(&tokens).enumerate() {
            let sums = product(&tokens, &own.iter().map(|vector| vec![vector.clone()]).collect());
            let candidate = select::<f32>((self.row % 2).eq(0), sums[2 * half], sums[2 * half + 1]);
            (row + self.quad).store(candidate.shuffle_within(self.row / 2, 4));
        }
    }
}

/// This thread's share of 16 tokens by 8 outputs, as [`mma`] deals it.
fn product(tokens: &[Vec<Vector>; 2], weights: &Weights) -> [Val<f32>; 4] {
    let sums = Var::array(0.0f32);
    for (stream, terms) in weights.iter().enumerate() {
        // Any order of columns will do, so long as both operands have the same.
        for (term, at) in terms.iter().flat_map(|term| [(term, 0), (term, 2)]) {
            let a = [0, 1, 2, 3].map(|word| tokens[word % 2][stream].words[at + word / 2]);
            let b = [term.words[at], term.words[at + 1]];
            match term.dtype {
                DType::BF16 => mma_bf16(sums, a, b),
                _ => mma(sums, a.map(Val::bitcast), b.map(Val::bitcast)),
            }
        }
    }
    sums.map(Var::get)
}
