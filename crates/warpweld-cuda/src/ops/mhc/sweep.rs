//! The sums of many tokens on the tensor cores, and the streams weighed by pre, in one pass over
//! the streams. Memory limits it.
//!
//! A token's pre needs all its columns, and all their weights are too many to fetch for every few
//! tokens. So the weights stay put. A warp keeps those of 32 columns of each stream in registers,
//! and a *crew* of blocks, which has all columns between them, takes tiles of 16 tokens through
//! rings in shared memory. Each block publishes its sums for a tile, and carries on. A little later
//! it reads the whole crew's, finds pre, and weighs its columns of that tile, which it still holds.

use warpweld_core::Result;
use warpweld_core::op::DType;
use warpweld_core::op::mhc::Coefficients;
use warpweld_ptx::prelude::*;

use super::gates::Gates;
use super::mixing::weigh;
use crate::ops::queue::{Queue, begin, blocks_for, entry, grid_thread};
use crate::ops::vector::Vector;
use crate::ops::view::{Access, Format, Strided, View};
use crate::runtime::{KernelSpec, Start};
use crate::stage::{Handoff, Team, UNWRITTEN, sum_lanes};

const WARPS: u32 = 8;
const THREADS: u32 = WARPS * WARP_LANES;
const TILE_TOKENS: u32 = 16;
/// The columns of each stream that a thread copies, and that a block has.
const WIDTH: u32 = 8;
const BLOCK_COLUMNS: u32 = WARPS * 4 * WIDTH;
/// The most streams and coefficients whose weights fit in registers, and the largest crew.
const MOST_STREAMS: usize = 4;
const MOST_COLUMNS: usize = 24;
const MOST_SPLITS: usize = 32;
/// The threads that gather one token's sums.
const GATHERERS: u32 = THREADS / TILE_TOKENS;

/// A block's sums for a token are one row: its squares, zeros up to here, and its dot products.
pub const FIRST_DOT: usize = 4;

/// The floats in such a row.
pub fn row_floats(columns: usize) -> usize {
    FIRST_DOT + columns.next_multiple_of(8)
}

/// The kernel for one call, with its arguments.
pub struct Sweep {
    kernel: SweepKernel,
    args: SweepArgs,
}

impl Sweep {
    /// `None` if the call or the device does not suit it. `weights` is `[L, K]`.
    pub fn choose(
        queue: &Queue,
        op: &Coefficients,
        streams: View,
        weights: View,
        read: Option<View>,
    ) -> Option<Self> {
        let ([_, tokens, n, columns], outputs, device) =
            (streams.sizes(), op.sizes()[2], queue.gpu.properties());
        let splits = columns.div_ceil(BLOCK_COLUMNS as usize);
        let is_halves = streams.dtype == DType::BF16
            || streams.dtype == DType::F16 && weights.dtype == DType::F16;
        let suits = is_halves
            && device.target.has(Feature::Bf16Product)
            && streams.format(WIDTH).access == Access::Runs(WIDTH)
            && columns.is_multiple_of(WIDTH as usize)
            && tokens >= TILE_TOKENS as usize
            && n <= MOST_STREAMS
            && outputs <= MOST_COLUMNS
            && splits <= MOST_SPLITS.min(device.multiprocessors);
        let mut kernel = SweepKernel {
            dtype: streams.dtype,
            weights: weights.format(WIDTH),
            output: None,
            streams: n as u32,
            row_floats: row_floats(outputs) as u32,
            gathers: (splits as u32).div_ceil(GATHERERS),
            slots: 0,
        };
        let ring_bytes =
            (device.shared_bytes_per_block as u32).checked_sub(kernel.scratch_floats() * 4)?;
        kernel.slots = (ring_bytes / (kernel.slot_words() * 4)).min(crate::tune("SWEEP_SLOTS", 6));
        kernel.output = read
            .filter(|_| kernel.slots >= 3 && crate::tune("SWEEP_READS", 1) == 1)
            .map(|view| view.format(WIDTH));
        let args = SweepArgs {
            tensors: [streams, weights, read.unwrap_or(streams)].map(|view| view.strided()),
            gates: Gates::new(op),
            rows: Address::default(),
            tokens: tokens as u32,
            columns: columns as u32,
            outputs: outputs as u32,
            splits: splits as u32,
        };
        suits.then_some(Self { kernel, args })
    }

    /// The blocks in a crew.
    pub fn splits(&self) -> usize {
        self.args.splits as usize
    }

    /// Whether it weighs the streams too.
    pub fn reads(&self) -> bool {
        self.kernel.output.is_some()
    }

    /// `rows` is dense `[splits, tokens, row_floats]`.
    pub fn queue(&self, queue: &mut Queue, rows: View) -> Result<()> {
        let (args, tokens) = (
            SweepArgs { rows: Address::new(rows.address), ..self.args },
            self.args.tokens as usize,
        );
        let crews =
            (queue.multiprocessors() / self.splits()).min(tokens.div_ceil(TILE_TOKENS as usize));
        if !self.reads() {
            return queue.launch(&self.kernel, crews * self.splits(), &args);
        }
        queue.launch(
            &Unpublish(self.kernel.row_floats),
            blocks_for(2 * self.splits() * tokens, THREADS)?,
            &args,
        )?;
        queue.start(
            &queue.gpu.compile(&self.kernel)?,
            crews * self.splits(),
            &args,
            Start::Together,
        )
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SweepKernel {
    dtype: DType,
    weights: Format,
    output: Option<Format>,
    streams: u32,
    row_floats: u32,
    /// The most splits that one gatherer reads.
    gathers: u32,
    /// The tiles in the ring.
    slots: u32,
}

record! {
    struct SweepArgs {
        /// The streams, the weights and the output.
        tensors: [Strided; 3],
        gates: Gates,
        rows: Address<f32>,
        tokens: u32,
        columns: u32,
        outputs: u32,
        splits: u32,
    }
}

/// Marks the start of each row, which the crew polls, as not yet written.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Unpublish(u32);

impl KernelSpec for Unpublish {
    type Args = SweepArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(entry("mhc_unpublish", target, THREADS, 64), |args: SweepArgs<Traced>| {
            let (row, half) = (grid_thread() / 2, thread_index() % 2);
            begin();
            let words = args.rows.cast::<u32>() + row.mul_wide(self.0) + half * 4;
            words.store_n_if(row.lt(args.splits * args.tokens), [UNWRITTEN.into(); 4]);
        })
    }
}

impl SweepKernel {
    fn slot_words(&self) -> u32 {
        2 * self.streams * THREADS * 4
    }

    /// Each warp's rows for a tile, and then the tile's pre.
    fn scratch_floats(&self) -> u32 {
        (WARPS * self.row_floats + MOST_STREAMS as u32) * TILE_TOKENS
    }

    /// The tiles between the one that a block sums and the one that it weighs.
    fn lag(&self) -> u32 {
        if self.output.is_some() { (self.slots / 2).min(crate::tune("SWEEP_LAG", 2)) } else { 0 }
    }
}

impl KernelSpec for SweepKernel {
    type Args = SweepArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("mhc_sweep", target, THREADS), |args: SweepArgs<Traced>| {
            let (team, block, mut shared) =
                (Team::first(WARPS), block_index(Axis::X), SharedMemory::new());
            let (crew, split, crews) =
                (block / args.splits, block % args.splits, grid_blocks(Axis::X) / args.splits);
            let ring = shared.allocate::<u32>(self.slots * self.slot_words()) + team.thread * 4;
            let warp_rows = shared.allocate(self.scratch_floats());
            let pre = warp_rows + WARPS * TILE_TOKENS * self.row_floats;
            let column = split * BLOCK_COLUMNS + (team.warp * 4 + team.lane % 4) * WIDTH;
            let block =
                Block { kernel: self, args: &args, team, split, column, ring, warp_rows, pre };
            // Turns before a crew's first tile wrap around, so like those after its last they have no tokens.
            let turns = (args.tokens.div_ceil(TILE_TOKENS) - crew).div_ceil(crews);
            let tile = |turn: Val<u32>| Tile {
                first_token: select(
                    turn.lt(turns),
                    (turn * crews + crew) * TILE_TOKENS,
                    args.tokens,
                ),
                slot: turn % self.slots,
            };
            let (lag, lead) = (self.lag(), self.slots - self.lag());

            begin();
            (0..lead - 1).for_each(|turn| block.fetch(tile(turn.into())));
            let weights = block.weights();
            let stream = team.thread % GATHERERS;
            let bias = args.gates.bias(stream.lt(self.streams), stream);
            for_range_rolled(0u32, turns + lag, 1u32, |turn| {
                let (new, old) = (tile(turn), tile(turn - lag));
                // Memory answers in order, so the small loads go before the tile's.
                let gathered = self.output.map(|format| (format, block.gather(old)));
                block.fetch(tile(turn + (lead - 1)));
                wait_copies(lead - 1);
                block.multiply(new, &weights);
                team.sync();
                block.publish(new);
                gathered.iter().for_each(|(_, sums)| block.find_pre(sums, bias));
                team.sync();
                gathered.iter().for_each(|&(format, _)| block.write(old, format));
            });
            wait_copies(0);
        })
    }
}

#[derive(Clone, Copy)]
struct Tile {
    first_token: Val<u32>,
    slot: Val<u32>,
}

/// For each split that a thread gathers, the four floats with its squares and the four with pre's
/// dot products.
struct Gathered {
    places: Vec<(Val<bool>, Ptr<Global, f32>)>,
    fours: Vec<[Val<f32>; 4]>,
}

/// One block of a crew. A thread has the same eight columns of each stream of two tokens in a tile,
/// and reads from the ring only what it copied there itself.
struct Block<'a> {
    kernel: &'a SweepKernel,
    args: &'a SweepArgs<Traced>,
    team: Team,
    split: Val<u32>,
    column: Val<u32>,
    ring: Ptr<Shared, u32>,
    warp_rows: Ptr<Shared, f32>,
    pre: Ptr<Shared, f32>,
}

impl Block<'_> {
    /// This thread's two rows of a tile.
    fn rows(&self) -> [Val<u32>; 2] {
        [0, 8].map(|later: u32| self.team.lane / 4 + later)
    }

    fn has(&self, token: Val<u32>) -> Val<bool> {
        token.lt(self.args.tokens) & self.column.lt(self.args.columns)
    }

    fn place(&self, tile: Tile, half: usize, stream: u32) -> Ptr<Shared, u32> {
        self.ring + tile.slot * self.kernel.slot_words() + (2 * stream + half as u32) * THREADS * 4
    }

    fn fetch(&self, tile: Tile) {
        let format = Format { dtype: self.kernel.dtype, access: Access::Runs(WIDTH) };
        for (half, token) in self.rows().map(|row| tile.first_token + row).into_iter().enumerate() {
            for stream in 0..self.kernel.streams {
                let from = self.args.tensors[0]
                    .line(format, [token, stream.into()])
                    .skip(self.column.cast());
                copy_async_or_zero(
                    self.place(tile, half, stream),
                    from.start.cast(),
                    self.has(token),
                );
            }
        }
        commit_copies();
    }

    /// Each stream's vector of one of this thread's tokens.
    fn vectors(&self, tile: Tile, half: usize) -> Vec<Vector> {
        let words = (0..self.kernel.streams)
            .map(|stream| self.place(tile, half, stream).load_n::<4>().into());
        words
            .map(|words| Vector { dtype: self.kernel.dtype, width: WIDTH as usize, words })
            .collect()
    }

    /// For each eight outputs and each stream, this thread's weights as halves that add up to them.
    fn weights(&self) -> Vec<Vec<Vec<Vector>>> {
        let Self { kernel, args, .. } = *self;
        let terms = |output: Val<u32>, stream: u32| {
            let has = output.lt(args.outputs) & self.column.lt(args.columns);
            let exact = args.tensors[1].line(kernel.weights, [output]).load(
                has,
                args.columns * stream + self.column,
                WIDTH,
            );
            if exact.dtype == kernel.dtype {
                return vec![exact];
            }
            let rough = Vector::of(kernel.dtype, &exact.values::<f32>());
            let rest: Vec<_> =
                (0..exact.width).map(|at| exact.get::<f32>(at) - rough.get::<f32>(at)).collect();
            vec![rough, Vector::of(kernel.dtype, &rest)]
        };
        let outputs = (0..kernel.row_floats / 8).map(|eighth| self.team.lane / 4 + eighth * 8);
        outputs
            .map(|output| (0..kernel.streams).map(|stream| terms(output, stream)).collect())
            .collect()
    }

    /// Leaves this warp's rows for a tile in shared memory.
    fn multiply(&self, tile: Tile, weights: &[Vec<Vec<Vector>>]) {
        let (tokens, quad) = ([0, 1].map(|half| self.vectors(tile, half)), self.team.lane % 4);
        let rows = self.rows().map(|row| {
            self.warp_rows + (self.team.warp * TILE_TOKENS + row) * self.kernel.row_floats
        });
        for (weights, first) in weights.iter().zip((FIRST_DOT as u32..).step_by(8)) {
            let sums = Var::array(0.0f32);
            for (stream, terms) in weights.iter().enumerate() {
                // Any order of columns will do, so long as both operands have the same.
                for (term, at) in terms.iter().flat_map(|term| [(term, 0), (term, 2)]) {
                    let a = [0, 1, 2, 3].map(|word| tokens[word % 2][stream].words[at + word / 2]);
                    let b = [term.words[at], term.words[at + 1]];
                    match self.kernel.dtype {
                        DType::BF16 => mma_bf16(sums, a, b),
                        _ => mma(sums, a.map(Val::bitcast), b.map(Val::bitcast)),
                    }
                }
            }
            for (row, pair) in rows.iter().zip(sums.chunks(2)) {
                (*row + quad * 2 + first).store_n([pair[0].get(), pair[1].get()]);
            }
        }
        for (row, vectors) in rows.into_iter().zip(&tokens) {
            let squares = |vector: &Vector| {
                vector.values::<f32>().into_iter().fold(Val::default(), |sum, x| x.fma(x, sum))
            };
            let own = vectors.iter().map(squares).reduce(|a, b| a + b).unwrap_or_default();
            (row + quad).store(select(quad.eq(0), sum_lanes(own, 4), 0.0f32));
        }
    }

    /// The row that one block of the crew has for a token.
    fn published(&self, split: Val<u32>, token: Val<u32>) -> Ptr<Global, f32> {
        self.args.rows + (split * self.args.tokens + token).mul_wide(self.kernel.row_floats)
    }

    /// Adds up the warps' rows, four floats to a thread.
    fn publish(&self, tile: Tile) {
        let (first, row_floats) = (self.team.thread * 4, self.kernel.row_floats);
        let row = first / row_floats;
        when(row.lt(TILE_TOKENS) & (tile.first_token + row).lt(self.args.tokens), || {
            let fours = (0..WARPS).map(|warp| {
                (self.warp_rows + first + warp * TILE_TOKENS * row_floats).load_n::<4>()
            });
            let sums =
                fours.reduce(|a, b| std::array::from_fn(|at| a[at] + b[at])).unwrap_or_default();
            Handoff::Poll.write(true, self.published(self.split, tile.first_token) + first, sums);
        });
    }

    /// Asks for this thread's share of the crew's sums of a tile, which have most likely come.
    fn gather(&self, tile: Tile) -> Gathered {
        let (row, gatherer) = (self.team.thread / GATHERERS, self.team.thread % GATHERERS);
        let token = tile.first_token + row;
        let places = (0..self.kernel.gathers).flat_map(|turn| {
            let split = gatherer + turn * GATHERERS;
            let (has, row) = (
                split.lt(self.args.splits) & token.lt(self.args.tokens),
                self.published(split, token),
            );
            [(has, row), (has, row + FIRST_DOT)]
        });
        let places: Vec<_> = places.collect();
        let peek = |&(has, at): &(Val<bool>, Ptr<Global, f32>)| {
            at.relaxed(Scope::Gpu).load_n_if(has, 0.0f32)
        };
        Gathered { fours: places.iter().map(peek).collect(), places }
    }

    /// Waits for any sums that had not come, and leaves the tile's pre in shared memory.
    fn find_pre(&self, gathered: &Gathered, bias: Val<f32>) {
        let (row, gatherer) = (self.team.thread / GATHERERS, self.team.thread % GATHERERS);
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
        let total = |four: usize, at: usize| {
            let own =
                fours[four..].iter().step_by(2).map(|sums| sums[at].get()).reduce(|a, b| a + b);
            sum_lanes(own.unwrap_or_default(), GATHERERS)
        };
        let pick = |dot, stream: u32| select(gatherer.eq(stream), total(1, stream as usize), dot);
        let dot = (1..self.kernel.streams).fold(total(1, 0), pick);
        let [pre, _] = self.args.gates.apply(gatherer, bias, [dot, total(0, 0)]);
        (self.pre + (row * MOST_STREAMS as u32 + gatherer))
            .store_if(gatherer.lt(MOST_STREAMS as u32), pre);
    }

    /// Weighs this thread's columns of a tile.
    fn write(&self, tile: Tile, format: Format) {
        for (half, row) in self.rows().into_iter().enumerate() {
            let token = tile.first_token + row;
            when(self.has(token), || {
                let pre = (self.pre + row * MOST_STREAMS as u32).load_n::<MOST_STREAMS>();
                let weighed = weigh(&self.vectors(tile, half), &pre);
                self.args.tensors[2].line(format, [token]).put(true.into(), self.column, &weighed);
            });
        }
    }
}
