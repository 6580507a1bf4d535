//! The warps that fill the ring and multiply. A warp copies two whole rows of each tile, since the
//! first-level cache has few lines to spare for loads in flight. It multiplies four of the block's
//! vectors: a thread has one of those, in each stream of two tokens.

use warpweld_core::op::DType;
use warpweld_ptx::prelude::*;

use super::{BLOCK_COLUMNS, Block, FIRST_DOT, SUMMERS, WIDTH};
use crate::ops::vector::Vector;
use crate::ops::view::{Access, Format};

pub fn emit(block: &Block, warp: Val<u32>) {
    let summer = Summer { block, warp, lane: lane_index() };
    let (slots, ahead) = (block.kernel.slots, block.kernel.slots - block.kernel.lag() - 1);
    // Without bulk copies, a tile is waited for before the meeting that starts its turn.
    let settle = || {
        if block.landed.is_none() {
            commit_copies();
            wait_copies(ahead - 1);
        }
    };
    for tile in 0..ahead {
        summer.fetch(tile.into());
        settle();
    }
    let weights = summer.weights();
    block.each_turn(|turn| {
        summer.fetch(turn + ahead);
        when(turn.lt(block.tiles), || {
            block.landed.inspect(|&landed| (landed + turn % slots).wait(turn / slots % 2));
            summer.multiply(turn, &weights);
        });
        settle();
    });
}

struct Summer<'a> {
    block: &'a Block<'a>,
    warp: Val<u32>,
    lane: Val<u32>,
}

/// For each stream, this thread's weights for one output, as halves that add up to them.
type Weights = Vec<Vec<Vector>>;

impl Summer<'_> {
    /// The rows of a tile that are this thread's two of an `mma`. Its neighbour's are four away.
    fn rows(&self) -> [Val<u32>; 2] {
        [0, 8].map(|later: u32| self.lane / 4 % 2 * 4 + self.lane / 8 + later)
    }

    fn vector(&self) -> Val<u32> {
        self.warp * 4 + self.lane % 4
    }

    /// Starts to copy this warp's rows of a tile. A row that is no token repeats the last token.
    fn fetch(&self, tile: Val<u32>) {
        let &Block { kernel, args, tiles, landed, .. } = self.block;
        let format = Format { dtype: kernel.dtype, access: Access::Runs(WIDTH) };
        let each_piece = |vector: Val<u32>, copy: &dyn Fn(Ptr<Shared, u32>, Ptr<Global, u32>)| {
            for row in [self.warp, self.warp + SUMMERS] {
                let token = self.block.token(tile, row).1.min(args.tokens - 1);
                for (to, stream) in self.block.places(tile, row, vector).zip(0u32..) {
                    let line = args.tensors[0].line(format, [token, stream.into()]);
                    copy(to, line.skip(self.block.column(vector).1.cast()).start.cast());
                }
            }
        };
        let Some(landed) = landed else {
            let has = tile.lt(tiles) & self.block.column(self.lane).0;
            return when(has, || each_piece(self.lane, &copy_async));
        };
        when(elect_lane() & tile.lt(tiles), || {
            let (landed, first) = (landed + tile % kernel.slots, self.block.column(0.into()).1);
            let bytes = (args.columns - first).min(BLOCK_COLUMNS) * 2;
            landed.arrive_expect_bytes(bytes * (2 * kernel.streams));
            each_piece(0.into(), &|to, from| bulk_copy(to, from, bytes, landed, Eviction::First));
        });
    }

    /// Those of one output in each eight.
    fn weights(&self) -> Vec<Weights> {
        let (&Block { kernel, args, .. }, (has_column, column)) =
            (self.block, self.block.column(self.vector()));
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
        let outputs = (0..kernel.row_floats / 8).map(|eighth| self.lane / 4 + eighth * 8);
        outputs
            .map(|output| (0..kernel.streams).map(|stream| terms(output, stream)).collect())
            .collect()
    }

    /// Leaves this warp's rows for a tile in shared memory.
    fn multiply(&self, tile: Val<u32>, weights: &[Weights]) {
        let (quad, group, has_column) =
            (self.lane % 4, self.lane / 4, self.block.column(self.vector()).0);
        let mut tokens = self.rows().map(|row| self.block.vectors(tile, row, self.vector()));
        // Past the streams' last column the ring holds anything.
        let words = tokens.iter_mut().flatten().flat_map(|vector| &mut vector.words);
        words.for_each(|word| *word = select(has_column, *word, 0u32));
        let first = self.block.rows_of(tile, self.warp);
        let rows = self.rows().map(|row| first + row * self.block.kernel.row_floats);
        for (weights, column) in weights.iter().zip((FIRST_DOT as u32..).step_by(8)) {
            let sums = product(&tokens, weights);
            for (&row, &pair) in rows.iter().zip(sums.as_chunks::<2>().0) {
                (row + quad * 2 + column).store_n(pair);
            }
        }
        // The squares are the diagonal of the tokens' product with themselves.
        for (half, (row, own)) in rows.into_iter().zip(&tokens).enumerate() {
            let sums = product(&tokens, &own.iter().map(|vector| vec![vector.clone()]).collect());
            let candidate = select::<f32>((group % 2).eq(0), sums[2 * half], sums[2 * half + 1]);
            (row + quad).store(candidate.shuffle_within(group / 2, 4));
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
