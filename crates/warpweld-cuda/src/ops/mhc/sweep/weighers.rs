//! The warps that publish a block's sums, gather the crew's, and weigh the streams. A warp has four
//! tokens of each tile, and needs nothing of the other three.

use warpweld_ptx::prelude::*;

use super::{Block, GATHER_SPLITS, NOTICE_FLOATS, SUMMERS, TILE_TOKENS, WEIGHERS};
use crate::ops::mhc::mixing::weigh;
use crate::ops::view::Format;
use crate::stage::{Handoff, UNWRITTEN};

const WARP_TOKENS: u32 = TILE_TOKENS / WEIGHERS;
/// The lanes that read one split's notices: for each token, one for its squares and one for its dots.
const SPLIT_LANES: u32 = WARP_LANES / GATHER_SPLITS;

pub fn emit(block: &Block, warp: Val<u32>) {
    let weigher = Weigher { block, warp, lane: lane_index() };
    let Some(format) = block.kernel.output else {
        return block.each_turn(|turn| weigher.publish(turn - 1));
    };
    // Of the four lanes that read a token's dots, each keeps its pre for one stream.
    let stream = weigher.lane / SPLIT_LANES;
    let (bias, pre) =
        (block.args.gates.bias(stream.lt(block.kernel.streams), stream), Var::new(0.0f32));
    block.each_turn(|turn| {
        // Behind the ring's copies a load takes most of a turn, so this one goes first.
        let gathered = weigher.gather(turn - 2);
        weigher.publish(turn - 1);
        weigher.write(turn - 3, pre.get(), format);
        pre.set(block.args.gates.apply(stream, bias, weigher.add_up(&gathered, stream))[0]);
    });
}

struct Weigher<'a> {
    block: &'a Block<'a>,
    warp: Val<u32>,
    lane: Val<u32>,
}

/// Half a notice from each split that a thread gathers.
struct Gathered {
    places: Vec<(Val<bool>, Ptr<Global, f32>)>,
    fours: Vec<[Val<f32>; 4]>,
}

impl Weigher<'_> {
    /// The number of the row, and of the notice, that one block of the crew has for a token.
    fn number(&self, split: Val<u32>, token: Val<u32>) -> Val<u32> {
        split * self.block.args.tokens + token
    }

    /// Adds up the summers' rows, four floats to a thread.
    fn publish(&self, tile: Val<u32>) {
        let (block, first) = (self.block, (self.warp * WARP_LANES + self.lane) * 4);
        let (row, column) = (first / block.kernel.row_floats, first % block.kernel.row_floats);
        let (is_token, token) = block.token(tile, row);
        when(row.lt(TILE_TOKENS) & is_token, || {
            let fours =
                (0..SUMMERS).map(|warp| (block.rows_of(tile, warp.into()) + first).load_n::<4>());
            let sums = fours.reduce(|a, b| std::array::from_fn(|at| a[at] + b[at]));
            let (sums, number) = (sums.unwrap_or_default(), self.number(block.split, token));
            (block.args.rows + number.mul_wide(block.kernel.row_floats) + column).store_n(sums);
            let notice = block.args.notices + number.mul_wide(NOTICE_FLOATS) + column;
            Handoff::Poll.write(
                column.lt(NOTICE_FLOATS) & block.kernel.output.is_some(),
                notice,
                sums,
            );
        });
    }

    /// Asks for this thread's share of the crew's sums of a tile, which have most likely come.
    fn gather(&self, tile: Val<u32>) -> Gathered {
        let (block, own) = (self.block, self.lane % SPLIT_LANES);
        let (is_token, token) = block.token(tile, self.warp * WARP_TOKENS + own / 2);
        let place = |gather: u32| {
            let split = self.lane / SPLIT_LANES + gather * GATHER_SPLITS;
            let notice = block.args.notices + self.number(split, token).mul_wide(NOTICE_FLOATS);
            (is_token & split.lt(block.args.splits), notice + own % 2 * 4)
        };
        let places: Vec<_> = (0..block.kernel.gathers).map(place).collect();
        let peek = |&(has, at): &(Val<bool>, Ptr<Global, f32>)| {
            at.relaxed(Scope::Gpu).load_n_if(has, 0.0f32)
        };
        Gathered { fours: places.iter().map(peek).collect(), places }
    }

    /// Waits for any sums that had not come. Returns the token's dot product for `stream`, and its squares.
    fn add_up(&self, gathered: &Gathered, stream: Val<u32>) -> [Val<f32>; 2] {
        let fours: Vec<_> = gathered.fours.iter().map(|four| four.map(Var::new)).collect();
        let highest =
            gathered.fours.as_flattened().iter().map(|sum| sum.bitcast::<u32>()).reduce(Val::max);
        when(highest.unwrap_or_default().eq(UNWRITTEN), || {
            let polled = Handoff::Poll.read::<f32, 4>(&gathered.places);
            fours
                .as_flattened()
                .iter()
                .zip(polled.as_flattened())
                .for_each(|(sum, &polled)| sum.set(polled));
        });
        let total = |at: u32| {
            let own = fours.iter().map(|sums| sums[at as usize].get()).reduce(|a, b| a + b);
            let across = |sum: Val<f32>, far: u32| sum + sum.shuffle_xor(far * SPLIT_LANES);
            [1, 2].into_iter().fold(own.unwrap_or_default(), across)
        };
        let (first, pick) =
            (total(0), |dot, other: u32| select(stream.eq(other), total(other), dot));
        [(1..self.block.kernel.streams).fold(first, pick), first.shuffle_xor(1u32)]
    }

    /// Weighs the block's columns of this warp's tokens, a vector to a lane.
    fn write(&self, tile: Val<u32>, pre: Val<f32>, format: Format) {
        let (block, (has_column, column)) = (self.block, self.block.column(self.lane));
        when(tile.lt(block.tiles), || {
            for own in 0..WARP_TOKENS {
                let row = self.warp * WARP_TOKENS + own;
                let weights: Vec<_> = (0..block.kernel.streams)
                    .map(|stream| pre.shuffle(stream * SPLIT_LANES + own * 2 + 1))
                    .collect();
                let ((is_token, token), vectors) =
                    (block.token(tile, row), block.vectors(tile, row, self.lane));
                block.args.tensors[2].line(format, [token]).put(
                    is_token & has_column,
                    column,
                    &weigh(&vectors, &weights),
                );
            }
        });
    }
}
