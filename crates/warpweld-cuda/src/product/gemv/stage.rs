//! The product for a few tokens, as a stage. Reading the weights limits it.
//!
//! A block owns a run of the output's bands, and so one run of bytes in each matrix. Those come
//! through the ring, and the team's warps take their tiles in turn. A warp keeps its sums in registers
//! until it leaves a band; the team adds the warps' sums once a *round* of bands is done.

use warpweld_ptx::prelude::*;

use crate::norm::NormStage;
use crate::product::{Finish, Part, Product, ProductArgs, swiglu};
use crate::stage::{Drainer, Filler, Handoff, Operand, OperandLayout, Pieces, Team};
use crate::weights::Matrix;
use crate::weights::layout::{BAND_ROWS, Layout};
use crate::weights::tile::{CHUNK_STEPS, Tile};

const ROWS: u32 = BAND_ROWS as u32;

/// About how many bytes a warp takes from one parcel: enough to hide the cost of taking it.
const WARP_PARCEL_BYTES: u32 = 2304;

/// Where the operand comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// Each block normalises the residual stream for itself. For one token.
    Normed,
    /// Each block first copies the operand to shared memory.
    Staged,
    /// The operand is too large for that, and is read as it is needed.
    Direct,
}

/// A product, shaped for the kernel that it runs in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GemvStage {
    /// What it computes.
    pub product: Product,
    /// The number of tokens: 1, 2, 4 or 8.
    pub tokens: u32,
    /// Where the operand comes from.
    pub input: Input,
    /// The warps in the team.
    pub warps: u32,
    /// The most blocks that may share the work.
    pub most_blocks: u32,
}

/// Some neighbouring bands of the output.
#[derive(Clone, Copy)]
struct Bands {
    first: Val<u32>,
    end: Val<u32>,
}

/// The tiles of one part that a round covers.
struct Run {
    part: Part,
    matrix: Matrix<Traced>,
    start: Ptr<Global, u8>,
    tiles: Val<u32>,
    /// The index of its first band among the round's partial sums.
    first_sum: Val<u32>,
}

impl GemvStage {
    fn block_bands(&self) -> u32 {
        self.product.bands().div_ceil(self.most_blocks)
    }

    /// The blocks that have work. All but the last have the same amount.
    pub fn blocks(&self) -> u32 {
        self.product.bands().div_ceil(self.block_bands())
    }

    /// The bands in a round: few enough that each thread finishes one pair of outputs at most.
    fn round_bands(&self) -> u32 {
        let most = (self.warps * WARP_LANES / (self.tokens * ROWS / 2)).min(16);
        self.block_bands().div_ceil(self.block_bands().div_ceil(most))
    }

    fn parcel_tiles(&self, part: Part) -> u32 {
        self.warps * (crate::tune("V_PARCEL", WARP_PARCEL_BYTES) / part.tile_bytes()).max(1)
    }

    /// The size of the largest parcel.
    pub fn parcel_bytes(&self) -> u32 {
        let bytes = |&part: &Part| self.parcel_tiles(part) * part.tile_bytes();
        self.product.parts.iter().map(bytes).max().unwrap_or(0)
    }

    /// The words of the operand.
    pub fn operand_words(&self) -> u32 {
        self.tokens * self.product.columns / 2
    }

    /// The partial sums, by term, band, warp, token and row.
    fn partial_sums(&self) -> u32 {
        self.product.terms() as u32 * self.round_bands() * self.warps * self.tokens * ROWS
    }

    /// The scratch that [`run`](Self::run) takes.
    pub fn scratch_bytes(&self) -> u32 {
        let operand_words = if self.input == Input::Direct { 0 } else { self.operand_words() };
        4 * (self.partial_sums() + operand_words + self.warps)
    }

    fn each_round(&self, block: Val<u32>, body: impl FnOnce(Bands)) {
        let (block_bands, round_bands) = (self.block_bands(), self.round_bands());
        let start = block * block_bands;
        let end = (start + block_bands).min(self.product.bands());
        let round = |first: Val<u32>| body(Bands { first, end: (first + round_bands).min(end) });
        if round_bands == block_bands {
            round(start);
        } else {
            for_range_rolled(start, end, round_bands, round);
        }
    }

    fn each_run(&self, args: &ProductArgs<Traced>, round: Bands, body: impl Fn(&Run)) {
        let Product { parts, columns, finish, .. } = &self.product;
        let run = |index: usize, matrix: Matrix<Traced>, term: Val<u32>| {
            let (part, part_first) = (parts[index], self.product.place_of(index).1);
            let first = round.first.max(part_first);
            let bands = round.end.min(part_first + part.bands()).max(first) - first;
            body(&Run {
                part,
                matrix,
                start: matrix.tiles + (first - part_first).mul_wide(self.product.band_bytes(index)),
                tiles: bands * (columns / part.tile_columns()),
                first_sum: first - round.first + term * self.round_bands(),
            });
        };
        if *finish == Finish::SwiGlu && parts[0] == parts[1] {
            // One loop serves both, since code that runs for microseconds pays for being fetched.
            let [gate, up, _] = args.weights;
            return for_range_rolled(0u32, 2u32, 1u32, |term| {
                run(0, gate.or_if(term.eq(1), up), term)
            });
        }
        for (index, &matrix) in args.weights[..parts.len()].iter().enumerate() {
            run(index, matrix, (self.product.place_of(index).0 as u32).into());
        }
    }

    /// Calls `body` with the first tile and the number of tiles of each parcel.
    fn each_parcel(&self, run: &Run, body: impl FnOnce(Val<u32>, Val<u32>)) {
        let most = self.parcel_tiles(run.part);
        for_range_rolled(0u32, run.tiles, most, |first| body(first, (run.tiles - first).min(most)));
    }

    /// The filling warp's half of the stage, for one of [`blocks`](Self::blocks).
    pub fn fill(&self, ring: Filler, args: &ProductArgs<Traced>, block: Val<u32>) {
        self.each_round(block, |round| {
            self.each_run(args, round, |run| {
                let tile_bytes = run.part.tile_bytes();
                self.each_parcel(run, |first, tiles| {
                    ring.push(&[Pieces::one(run.start + first * tile_bytes, tiles * tile_bytes)]);
                });
            });
        });
    }

    /// Like [`run`](Self::run) for one token, with the caller's own start and end. The team has
    /// filled `operand`, and `deliver` gets a row and each term's sums for it and for the next.
    pub(crate) fn run_between(
        &self,
        (team, mut scratch, handoff): (Team, SharedMemory, Handoff),
        (ring, args, block): (Drainer, &ProductArgs<Traced>, Val<u32>),
        operand: Operand<Shared>,
        deliver: Deliver,
    ) {
        let (sums, deliver) = (scratch.allocate(self.partial_sums()), Some(deliver));
        team.sync();
        Work { stage: self, team, handoff, ring, args, sums, deliver }.rounds(operand, block);
    }

    /// The team's half of the stage, for one of [`blocks`](Self::blocks).
    pub fn run(
        &self,
        (team, mut scratch, handoff): (Team, SharedMemory, Handoff),
        ring: Drainer,
        args: &ProductArgs<Traced>,
        block: Val<u32>,
    ) {
        let layout = OperandLayout::Fragments { rows: self.tokens };
        let sums = scratch.allocate(self.partial_sums());
        let work = Work { stage: self, team, handoff, ring, args, sums, deliver: None };
        if self.input == Input::Direct {
            handoff.wait();
            return work.rounds(Operand { layout, start: args.operand }, block);
        }
        let operand = Operand { layout, start: scratch.allocate(self.operand_words()) };
        if self.input == Input::Normed {
            let norm = NormStage::prepare(team, self.product.columns, args.norm);
            handoff.wait();
            norm.run(&mut scratch, handoff, args.residual, (operand, 0.into()));
        } else {
            handoff.wait();
            for items in team.deal(self.operand_words() / 4).chunks(8) {
                let places: Vec<_> =
                    items.iter().map(|&(has, i)| (has, args.operand + i * 4)).collect();
                for (&(has, i), words) in items.iter().zip(handoff.read::<_, 4>(&places)) {
                    (operand.start + i * 4).store_n_if(has, words);
                }
            }
        }
        team.sync();
        crate::weld::mark(1);
        work.rounds(operand, block);
    }
}

type Deliver<'a> = &'a dyn Fn(Val<u32>, Vec<[Val<f32>; 2]>);

/// The stage while it runs.
struct Work<'a> {
    stage: &'a GemvStage,
    team: Team,
    handoff: Handoff,
    ring: Drainer,
    args: &'a ProductArgs<Traced>,
    sums: Ptr<Shared, f32>,
    deliver: Option<Deliver<'a>>,
}

/// The two neighbouring outputs that a thread finishes in a round.
struct Outputs {
    exist: Val<bool>,
    /// Their band in the round.
    band: Val<u32>,
    token: Val<u32>,
    row: Val<u32>,
    /// For each term, what is added to the sums: the bias and the residual stream.
    addends: Vec<[Val<f32>; 2]>,
}

impl Work<'_> {
    fn rounds<S: Space>(&self, operand: Operand<S>, block: Val<u32>) {
        let stage = self.stage;
        stage.each_round(block, |round| {
            let outputs = self.claim_outputs(round);
            stage.each_run(self.args, round, |run| self.multiply(run, operand));
            self.team.sync();
            crate::weld::mark(2);
            self.finish(&outputs);
            if stage.round_bands() < stage.block_bands() {
                self.team.sync();
            }
        });
    }

    /// Loads the addends early, so that the products hide the trip to memory.
    fn claim_outputs(&self, round: Bands) -> Outputs {
        let GemvStage { product, tokens, .. } = self.stage;
        let (pair, slot) = (self.team.thread % (ROWS / 2), self.team.thread / (ROWS / 2));
        let (band, token) = (slot / *tokens, slot % *tokens);
        let row = (round.first + band) * ROWS + pair * 2;
        let exist = (round.first + band).lt(round.end) & row.lt(product.outputs());
        let bias = |term| [row, row + 1].map(|row| product.bias(self.args, term, row));
        let mut addends: Vec<_> = (0..product.terms()).map(bias).collect();
        if product.finish == Finish::Add {
            let at = self.args.residual + (token * product.outputs() + row);
            let residual = self.handoff.read::<f32, 2>(&[(exist, at)])[0];
            addends[0] = [0, 1].map(|i| match product.bias {
                true => addends[0][i] + residual[i],
                false => residual[i],
            });
        }
        Outputs { exist, band, token, row, addends }
    }

    /// Where `warp`'s sums for one band start.
    fn sums_of(&self, band: Val<u32>, warp: Val<u32>) -> Ptr<Shared, f32> {
        self.sums + (band * self.stage.warps + warp) * (self.stage.tokens * ROWS)
    }

    fn multiply<S: Space>(&self, run: &Run, operand: Operand<S>) {
        let (stage, Team { warp, lane, .. }) = (self.stage, self.team);
        let (layout, tile_bytes) = (Layout::of(run.part.ty), run.part.tile_bytes());
        let band_tiles = stage.product.columns / run.part.tile_columns();
        let fragments = operand.pair(lane / 4 % stage.tokens, lane % 4 * 2);
        // Two chains of sums, so that one `mma` need not wait for the last.
        let sums = [Var::array(0.0f32), Var::array(0.0f32)];
        stage.each_parcel(run, |first, tiles| {
            let parcel = self.ring.take(tiles * tile_bytes);
            let multiply = |index: Val<u32>| {
                let (band, place) = ((first + index) / band_tiles, (first + index) % band_tiles);
                let tile = Tile::open(&layout, run.matrix, parcel + index * tile_bytes, lane);
                let fragments = fragments + place * (run.part.tile_columns() * stage.tokens / 2);
                for number in 0..layout.chunks() {
                    let chunk = tile.chunk(number as u32);
                    for step in (0..CHUNK_STEPS).step_by(2) {
                        let words = (number * CHUNK_STEPS + step) as u32 * 8 * stage.tokens;
                        let b = (fragments + words).load_n::<4>();
                        mma(sums[0], chunk.step(step), [b[0], b[1]]);
                        mma(sums[1], chunk.step(step + 1), [b[2], b[3]]);
                    }
                }
                when((place + stage.warps).ge(band_tiles), || {
                    self.hand_in(
                        sums,
                        run.matrix.unit,
                        self.sums_of(run.first_sum + band, place % stage.warps),
                    );
                });
            };
            if stage.parcel_tiles(run.part) == stage.warps {
                when(warp.lt(tiles), || multiply(warp));
            } else {
                for_range_rolled(warp, tiles, stage.warps, multiply);
            }
            self.ring.release();
        });
    }

    /// Moves a warp's sums for one band to shared memory.
    fn hand_in(&self, sums: [[Var<f32>; 4]; 2], unit: Val<f32>, to: Ptr<Shared, f32>) {
        let (lane, tokens) = (self.team.lane, self.stage.tokens);
        for i in (0..4).filter(|i| i % 2 < tokens) {
            let (token, row) = (lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8);
            let sum = sums[0][i as usize].get() + sums[1][i as usize].get();
            (to + (token * ROWS + row)).store_if(token.lt(tokens), sum * unit);
        }
        sums.as_flattened().iter().for_each(|sum| sum.set(0.0f32));
    }

    /// Adds up the warps' sums of one term.
    fn total(&self, outputs: &Outputs, term: usize) -> [Val<f32>; 2] {
        let GemvStage { product, warps, .. } = self.stage;
        // A band with fewer tiles than there are warps has fewer sums.
        let mut band_tiles = Val::from(*warps);
        for (index, part) in product.parts.iter().enumerate() {
            let (part_term, first_band) = product.place_of(index);
            if part_term == term {
                let tiles = (product.columns / part.tile_columns()).min(*warps);
                let reached =
                    if first_band == 0 { true.into() } else { outputs.row.ge(first_band * ROWS) };
                let same = band_tiles.constant() == Some(tiles);
                band_tiles = if same { band_tiles } else { select(reached, tiles, band_tiles) };
            }
        }
        let band = outputs.band + term as u32 * self.stage.round_bands();
        let of_warp = |warp: u32| {
            let at = self.sums_of(band, warp.into()) + (outputs.token * ROWS + outputs.row % ROWS);
            at.load_n_if::<2>(band_tiles.gt(warp), 0.0f32)
        };
        let sums: Vec<_> = (0..*warps).map(of_warp).collect();
        [0, 1].map(|i| {
            let sum =
                sums.iter().map(|sums| sums[i]).reduce(|a, b| a + b).expect("a team has warps");
            sum.fma(self.args.operand_unit, outputs.addends[term][i])
        })
    }

    fn finish(&self, outputs: &Outputs) {
        let (GemvStage { product, tokens, .. }, &Outputs { token, row, .. }) =
            (self.stage, outputs);
        when(outputs.exist, || {
            if let Some(deliver) = self.deliver {
                return deliver(
                    row,
                    (0..product.terms()).map(|i| self.total(outputs, i)).collect(),
                );
            }
            let (totals, width) = (self.total(outputs, 0), product.outputs());
            if product.finish == Finish::SwiGlu {
                let up = self.total(outputs, 1);
                let pair = Val::pack(swiglu(totals[0], up[0]), swiglu(totals[1], up[1]));
                let layout = OperandLayout::Fragments { rows: *tokens };
                let next = Operand { layout, start: self.args.output.cast() };
                return self.handoff.write(true, next.pair(token, row), [pair]);
            }
            let at = self.args.output + (token * width + row);
            if width.is_multiple_of(2) {
                self.handoff.write(true, at, totals);
            } else {
                self.handoff.write(true, at, [totals[0]]);
                self.handoff.write((row + 1).lt(width), at + 1u32, [totals[1]]);
            }
        });
    }
}
