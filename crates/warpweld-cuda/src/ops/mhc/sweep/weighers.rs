//! The warps that publish a block's sums, gather the crew's, and weigh the streams. A warp has four
//! tokens of each tile, and needs nothing of the other three.

use warpweld_ptx::prelude::*;

use super::{Block, FIRST_DOT, GATHERERS, SUMMERS, TILE_TOKENS};
use crate::ops::mhc::mixing::weigh;
use crate::ops::view::Format;
use crate::stage::{Handoff, UNWRITTEN, sum_lanes};

const WARP_TOKENS: u32 = WARP_LANES / GATHERERS;

pub fn emit(block: &Block, warp: Val<u32>) {
    let weigher = Weigher { block, warp, lane: lane_index() };
    let Some(format) = block.kernel.output else {
        return block.each_turn(|turn| weigher.publish(turn - 1));
    };
    // A token's first gatherers each keep its pre for one stream.
    let stream = weigher.lane % GATHERERS;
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

/// For each split that a thread gathers, the four floats with a token's squares and the four with
/// its pre's dot products.
struct Gathered {
    places: Vec<(Val<bool>, Ptr<Global, f32>)>,
    fours: Vec<[Val<f32>; 4]>,
}

impl Weigher<'_> {
    /// The row that one block of the crew has for a token.
    fn published(&self, split: Val<u32>, token: Val<u32>) -> Ptr<Global, f32> {
        let Block { kernel, args, .. } = self.block;
        args.rows + (split * args.tokens + token).mul_wide(kernel.row_floats)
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
            Handoff::Poll.write(
                true,
                self.published(block.split, token) + column,
                sums.unwrap_or_default(),
            );
        });
    }

    /// Asks for this thread's share of the crew's sums of a tile, which have most likely come.
    fn gather(&self, tile: Val<u32>) -> Gathered {
        let (is_token, token) =
            self.block.token(tile, self.warp * WARP_TOKENS + self.lane / GATHERERS);
        let places = (0..self.block.kernel.gathers).flat_map(|gather| {
            let split = self.lane % GATHERERS + gather * GATHERERS;
            let (has, row) =
                (is_token & split.lt(self.block.args.splits), self.published(split, token));
            [(has, row), (has, row + FIRST_DOT)]
        });
        let places: Vec<_> = places.collect();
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
        let total = |four: usize, at: u32| {
            let own = fours[four..].iter().step_by(2).map(|sums| sums[at as usize].get());
            sum_lanes(own.reduce(|a, b| a + b).unwrap_or_default(), GATHERERS)
        };
        let pick = |dot, other: u32| select(stream.eq(other), total(1, other), dot);
        [(1..self.block.kernel.streams).fold(total(1, 0), pick), total(0, 0)]
    }

    /// Weighs the block's columns of this warp's tokens, a vector to a lane.
    fn write(&self, tile: Val<u32>, pre: Val<f32>, format: Format) {
        let (block, (has_column, column)) = (self.block, self.block.column(self.lane));
        when(tile.lt(block.tiles), || {
            for own in 0..WARP_TOKENS {
                let row = self.warp * WARP_TOKENS + own;
                let weights: Vec<_> = (0..block.kernel.streams)
                    .map(|stream| pre.shuffle(own * GATHERERS + stream))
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
