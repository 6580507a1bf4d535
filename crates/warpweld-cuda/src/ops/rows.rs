//! A formula over rows: every elementwise op and every norm. Memory limits it.
//!
//! A group of threads holds one *piece* of a row in registers, so memory is read once however many
//! means there are. Groups narrower than a warp share a block. A formula with no mean cuts its rows
//! wherever that suits it. A row that has a mean and is too wide for one block takes one more launch
//! for each mean, which leaves a sum for each piece.

use arrayvec::ArrayVec;
use warpweld_core::Result;
use warpweld_core::op::formula::{MOST_CONSTANTS, MOST_INPUTS};
use warpweld_core::op::{DType, Formula, MOST_OUTPUTS, Rows, Shape, Tensor};
use warpweld_ptx::prelude::*;

use super::queue::{Queue, begin, entry};
use super::vector::{Line, Vector};
use super::view::{ACCESS_BYTES, Format, Strided, View, widest};
use crate::formula::FormulaStage;
use crate::real::{Real, parameter};
use crate::runtime::KernelSpec;
use crate::stage::{Team, sum_lanes};

const MOST_TENSORS: usize = MOST_INPUTS + MOST_OUTPUTS;
/// The threads of a block that has several rows, and of a piece.
const BLOCK_THREADS: u32 = 128;
/// The registers that a thread fills with a row when there is plenty of work, and at most.
const USUAL_WORDS: u32 = 8;
const MOST_WORDS: u32 = 32;
const MOST_VECTORS: u32 = 24;
/// The vectors for each multiprocessor up to which work is little.
const LITTLE_VECTORS: usize = 1024;
/// The sizes that groups come in, so that most new widths compile nothing.
const GROUP_THREADS: [u32; 15] = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024];

pub fn queue(queue: &mut Queue, op: &Rows, outputs: &[Tensor]) -> Result<()> {
    let tensors = op.inputs.iter().map(|(_, input)| input).chain(outputs);
    let wide = op.has_f64() || queue.precise && op.formula.means().next().is_some();
    queue_views(queue, (&op.formula, &op.constants), tensors.map(View::from).collect(), wide)
}

/// `views` are the inputs and then the outputs. If `wide`, it computes in f64.
pub fn queue_views(
    queue: &mut Queue,
    (formula, constants): (&Formula, &[f64]),
    mut views: ArrayVec<View, MOST_TENSORS>,
    wide: bool,
) -> Result<()> {
    let means = formula.means().count();
    flatten(&mut views, means == 0)?;
    let (shape, width) = (views[0].layout.shape, widest(views[0].dtype, 0) as usize);
    let (tail, is_long) =
        (shape.columns() % width, shape.columns() > queue.multiprocessors() * LITTLE_VECTORS);
    if means == 0 && shape.rows() == 1 && is_long && tail > 0 {
        // A launch for the last few elements lets all the others move as whole vectors.
        let whole = shape.columns() - tail;
        return [(0, whole), (whole, tail)].into_iter().try_for_each(|(first, count)| {
            let shape = Shape::new(&[count])?;
            let parts = views.iter().map(|view| view.starting_at([0, 0, 0, first]).resized(shape));
            queue_views(queue, (formula, constants), parts.collect(), wide)
        });
    }
    let mut kernel = RowKernel::choose(formula, &views, wide, queue.multiprocessors());
    let (rows, columns) = (shape.rows(), shape.columns());
    let pieces = columns.div_ceil(kernel.piece_columns() as usize);
    let mut args = RowArgs {
        columns: columns as u64,
        rows: rows as u32,
        pieces: pieces as u32,
        sizes: [1, 2].map(|axis| shape.padded()[axis] as u32),
        inverse_columns: parameter((columns as f64).recip(), wide),
        ..Default::default()
    };
    args.tensors.iter_mut().zip(&views).for_each(|(tensor, view)| *tensor = view.strided());
    args.constants
        .iter_mut()
        .zip(constants)
        .for_each(|(bits, &value)| *bits = parameter(value, wide));
    let blocks = rows.div_ceil(kernel.block_rows() as usize) * pieces;
    if kernel.cut && means > 0 {
        let [sums] = queue.scratch([(DType::F64, &[means, rows, pieces])])?;
        args.sums = Address::new(sums.address);
        for mean in 0..means {
            kernel.stops_at = Some(mean);
            queue.launch(&kernel, blocks, &args)?;
        }
        kernel.stops_at = None;
    }
    queue.launch(&kernel, blocks, &args)
}

/// Gives the views one axis of rows if all allow it, and then none if `may_join` and all allow that.
fn flatten(views: &mut [View], may_join: bool) -> Result<()> {
    let shape = views[0].layout.shape;
    let Some(strides) = views
        .iter()
        .map(|view| view.layout.row_stride())
        .collect::<Option<ArrayVec<_, MOST_TENSORS>>>()
    else {
        return Ok(());
    };
    let adjoin =
        |(view, &stride): (&View, &usize)| stride == view.layout.strides[3] * shape.columns();
    let joins = may_join && views.iter().zip(&strides).all(adjoin);
    let shape =
        Shape::new(&if joins { [1, shape.count()] } else { [shape.rows(), shape.columns()] })?;
    for (view, stride) in views.iter_mut().zip(strides) {
        view.layout.shape = shape;
        view.layout.strides[..3].copy_from_slice(&[0, 0, if joins { 0 } else { stride }]);
    }
    Ok(())
}

/// The `items` whose bits are in `set`, with their numbers.
fn members<T>(items: &[T], set: u8) -> impl Iterator<Item = (usize, &T)> {
    items.iter().enumerate().filter(move |(index, _)| set >> index & 1 != 0)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct RowKernel {
    formula: Formula,
    /// Those of the inputs, then those of the outputs.
    formats: ArrayVec<Format, MOST_TENSORS>,
    /// The inputs that are loaded at once and held. The others are loaded as they are used.
    held: u8,
    wide: bool,
    /// Whether the rows lie along several axes.
    nested: bool,
    /// Whether there is enough work for bandwidth to count.
    streams: bool,
    /// The elements in a vector, the vectors that a thread has, and the threads that a piece has.
    width: u32,
    vectors: u32,
    threads: u32,
    /// Whether a row may have several pieces.
    cut: bool,
    /// The number of the mean whose sums are this launch's only output.
    stops_at: Option<usize>,
}

impl RowKernel {
    fn choose(formula: &Formula, views: &[View], wide: bool, multiprocessors: usize) -> Self {
        let (shape, has_means) = (views[0].layout.shape, formula.means().next().is_some());
        let along = views.iter().filter(|view| view.layout.strides[3] != 0);
        let width = along.map(|view| widest(view.dtype, shape.columns())).min().unwrap_or(1);
        let items = shape.columns() / width as usize;

        // Sets of inputs. Weights come from a cache, so unlike the others they need no head start.
        let inputs = &views[..views.len() - formula.outputs().len()];
        let all = (1 << inputs.len()) - 1;
        let summed = formula.needed_by(formula.means().map(|(_, of)| of)) as u8 & all;
        let is_weight = |view: &View| shape.rows() > 1 && view.layout.strides[..3] == [0; 3];
        let streamed = inputs.iter().rfold(0, |set, view| set << 1 | u8::from(!is_weight(view)));
        let words = |set: u8| {
            let members = members(inputs, set);
            members
                .map(|(_, view)| (width * view.dtype.bytes() as u32).div_ceil(4))
                .sum::<u32>()
                .max(1)
        };

        // With little work latency is all that counts, and each thread takes next to nothing.
        let streams = shape.rows() * items > multiprocessors * LITTLE_VECTORS;
        let is_narrow = width as usize * views[0].dtype.bytes() < ACCESS_BYTES;
        let usual = match streams {
            true => ((USUAL_WORDS << u32::from(is_narrow)) / words(streamed)).max(1),
            false => 1 + u32::from(has_means),
        };
        let group = |vectors: u32| {
            GROUP_THREADS.into_iter().find(|&threads| (threads * vectors) as usize >= items)
        };
        let (most_threads, most_vectors) =
            (if wide { 512 } else { 1024 }, (MOST_WORDS / words(summed)).min(MOST_VECTORS));
        let whole = if has_means {
            // With several blocks to a multiprocessor, some load while others store.
            let fewest = group(most_vectors).filter(|&threads| threads <= most_threads);
            // One warp needs no barrier, which is worth twice the usual registers.
            let fits_warp = items.div_ceil(WARP_LANES as usize) * words(streamed) as usize
                <= 2 * USUAL_WORDS as usize;
            let cap = match (streams, fits_warp) {
                (true, true) => WARP_LANES,
                (true, false) => 2 * BLOCK_THREADS,
                (false, _) => most_threads,
            };
            fewest.map(|fewest| group(usual).unwrap_or(cap).min(cap).max(fewest))
        } else {
            group(usual).filter(|&threads| threads <= BLOCK_THREADS)
        };
        let (threads, vectors) = match whole {
            Some(threads) => (threads, items.div_ceil(threads as usize) as u32),
            None => (if has_means { 4 } else { 1 } * BLOCK_THREADS, usual),
        };
        let early = [if streams && has_means { streamed } else { all }, streamed];
        let early = early.into_iter().find(|&set| vectors * words(set) <= MOST_WORDS - 8);
        Self {
            formula: formula.clone(),
            formats: views.iter().map(|view| view.format(width)).collect(),
            held: early.unwrap_or(0) | summed,
            wide,
            nested: shape.rows() > shape.padded()[2],
            streams,
            width,
            vectors,
            threads,
            cut: whole.is_none(),
            stops_at: None,
        }
    }

    fn block_rows(&self) -> u32 {
        if self.threads <= WARP_LANES { BLOCK_THREADS / self.threads } else { 1 }
    }

    fn piece_columns(&self) -> u32 {
        self.threads * self.vectors * self.width
    }
}

record! {
    struct RowArgs {
        columns: u64,
        rows: u32,
        pieces: u32,
        inverse_columns: u64,
        /// These are first read after the wait, so they share a cache line with those read before.
        constants: [u64; MOST_CONSTANTS],
        tensors: [Strided; MOST_TENSORS],
        /// The sizes of the inner two axes of rows.
        sizes: [u32; 2],
        /// For rows in several pieces, `[mean][row][piece]`.
        sums: Address<u8>,
    }
}

impl KernelSpec for RowKernel {
    type Args = RowArgs;

    fn streams(&self) -> bool {
        self.streams
    }

    fn build(&self, target: Target) -> Kernel {
        let registers = if self.wide { 128 } else { 64 };
        let entry = entry("rows", target, self.threads * self.block_rows(), registers);
        Kernel::build(entry, |args: RowArgs<Traced>| {
            let piece = Piece::locate(self, &args);
            if self.wide { piece.emit::<f64>() } else { piece.emit::<f32>() }
        })
    }
}

/// A thread's share of a piece.
struct Piece<'a> {
    kernel: &'a RowKernel,
    args: &'a RowArgs<Traced>,
    row: Val<u32>,
    number: Val<u32>,
    lines: Vec<Line>,
    /// For each of its vectors: whether the row has it, and its first column in the piece.
    places: Vec<(Val<bool>, Val<u32>)>,
}

impl<'a> Piece<'a> {
    fn locate(kernel: &'a RowKernel, args: &'a RowArgs<Traced>) -> Self {
        let (block, mut thread) = (block_index(Axis::X), thread_index());
        let (mut row, number) =
            if kernel.cut { (block / args.pieces, block % args.pieces) } else { (block, 0.into()) };
        let first = number.mul_wide(kernel.piece_columns());
        let mut columns =
            (args.columns - first).min(u64::from(kernel.piece_columns())).cast::<u32>();
        if kernel.block_rows() > 1 {
            (row, thread) =
                (row * kernel.block_rows() + thread / kernel.threads, thread % kernel.threads);
            columns = select(row.lt(args.rows), columns, 0u32);
        }
        let [middle, inner] = args.sizes;
        let index =
            kernel.nested.then(|| [row / inner / middle, row / inner % middle, row % inner]);
        let line = |(tensor, &format): (&Strided<Traced>, &Format)| {
            index
                .map_or_else(|| tensor.line(format, [row]), |index| tensor.line(format, index))
                .skip(first)
        };
        let column = thread * kernel.width;
        let places = (0..kernel.vectors).map(|turn| column + turn * kernel.threads * kernel.width);
        Self {
            kernel,
            args,
            row,
            number,
            lines: args.tensors.iter().zip(&kernel.formats).map(line).collect(),
            places: places.map(|column| (column.lt(columns), column)).collect(),
        }
    }

    fn emit<F: Real>(&self) {
        let (kernel, formula) = (self.kernel, &self.kernel.formula);
        let mut stage =
            FormulaStage::new(formula, |index| F::from_parameter(self.args.constants[index]));
        let (inputs, outputs) = self.lines.split_at(self.lines.len() - formula.outputs().len());
        let last_sum = kernel.stops_at.and_then(|mean| formula.means().nth(mean)).map(|(_, of)| of);
        let held = last_sum.map_or(kernel.held, |of| formula.needed_by([of]) as u8);
        let load = |vectors: &mut [Option<Vector>], set: u8, (has, column)| {
            for (index, line) in members(inputs, set) {
                vectors[index] = Some(line.load(has, column, kernel.width));
            }
        };
        let get = |vectors: &[Option<Vector>], input: usize, element| {
            vectors[input].as_ref().expect("it is loaded").get::<F>(element)
        };

        begin();
        let mut loaded = vec![vec![None; inputs.len()]; self.places.len()];
        loaded
            .iter_mut()
            .zip(&self.places)
            .for_each(|(vectors, &place)| load(vectors, held, place));
        let mut scratch = SharedMemory::new();
        for (mean, (index, of)) in formula.means().enumerate() {
            let stops = kernel.stops_at == Some(mean);
            let own = if kernel.cut && !stops {
                self.gather(mean)
            } else {
                let sum = |(vectors, &(has, _)): (&Vec<_>, &(Val<bool>, _))| {
                    let sum = stage.sum(of, kernel.width as usize, |input, element| {
                        get(vectors, input, element)
                    });
                    select(has, sum, Val::default())
                };
                loaded.iter().zip(&self.places).map(sum).reduce(|a, b| a + b).unwrap_or_default()
            };
            let total = match kernel.threads / WARP_LANES {
                0 | 1 => sum_lanes(own, kernel.threads),
                warps => Team::first(warps).sum(&mut scratch, own),
            };
            if stops {
                return (self.sums(mean) + self.number).store_if(thread_index().eq(0), total);
            }
            stage.set_mean(index, total * F::from_parameter(self.args.inverse_columns));
            self.keep_packed(&mut loaded);
        }

        // A store may alias any later load, so loads come in batches that registers can hold.
        let batch = if kernel.vectors * kernel.width > 32 { 2 } else { 4 }
            * (8 / kernel.width as usize).min(4);
        for (loaded, places) in loaded.chunks_mut(batch).zip(self.places.chunks(batch)) {
            loaded.iter_mut().zip(places).for_each(|(vectors, &place)| load(vectors, !held, place));
            for (vectors, &(has, column)) in loaded.iter().zip(places) {
                let element = |element| stage.outputs(|input| get(vectors, input, element));
                let results: Vec<_> = (0..kernel.width as usize).map(element).collect();
                for (output, line) in outputs.iter().enumerate() {
                    line.put(
                        has,
                        column,
                        &results.iter().map(|all| all[output]).collect::<Vec<_>>(),
                    );
                }
            }
        }
    }

    /// Makes the compiler widen halves afresh for each pass. Left alone it keeps what it computed of
    /// them for a mean, which takes twice the registers.
    fn keep_packed(&self, loaded: &mut [Vec<Option<Vector>>]) {
        let hidden_zero = (self.args.columns >> 63).cast::<u32>();
        let many = self.kernel.vectors * self.kernel.width > 16;
        for vector in loaded.iter_mut().flatten().flatten().filter(|_| many) {
            if vector.dtype.bytes() == 2 {
                vector.words.iter_mut().for_each(|word| *word ^= hidden_zero);
            }
        }
    }

    /// Where this row's pieces leave their sums for a mean.
    fn sums<F: Real>(&self, mean: usize) -> Ptr<Global, F> {
        let line = self.args.rows.mul_wide(mean as u32) + self.row.cast::<u64>();
        self.args.sums.cast::<F>() + line * self.args.pieces.cast::<u64>()
    }

    /// This thread's share of those.
    fn gather<F: Real>(&self, mean: usize) -> Val<F> {
        let (sums, own) = (self.sums::<F>(mean), Var::new(Val::default()));
        for_range_rolled(thread_index(), self.args.pieces, self.kernel.threads, |piece| {
            own.update(|own| own + (sums + piece).load());
        });
        own.get()
    }
}
