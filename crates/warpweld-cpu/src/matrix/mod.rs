//! Matrices, packed strip by strip, and their products.

mod block;
mod book;
mod codecs;
pub mod dense;
mod fixed;
mod layout;
mod quantised;
mod repack;
mod slab;
mod strip;
mod ternary;
mod transpose;
#[cfg(target_arch = "x86_64")]
mod winograd;

use std::collections::BTreeMap;
use std::hint;
use std::sync::Arc;

use warpweld_core::{Progress, Weight, WeightType, mapping};

use self::codecs::codec;
use self::dense::Square;
pub use self::strip::Turn;
use self::strip::{Place, Sizes, Strip};
use crate::input::{Forms, Operand};
use crate::lanes::{LANES, Lanes, slabs};
use crate::memory::{Buffer, Disjoint};
use crate::pool::Pool;
use crate::simd::{Level, Simd};

const CACHE_LINE_BYTES: usize = 64;
/// How far ahead of a product its weights are fetched, in all their streams together.
const PREFETCH_BYTES: usize = 4096;

/// About how much of a file is packed before its pages are given up.
const RELEASE_BYTES: usize = 32 << 20;

/// What is particular to one type of weight, on one instruction set.
trait Codec: Send + Sync {
    /// The form of input that [`multiply`](Self::multiply) reads.
    fn form(&self) -> Forms;

    /// The sizes in a packed strip of so many slabs.
    fn sizes(&self, slabs: usize) -> Sizes;

    /// Packs up to 32 rows, as a file stores them, into a zeroed strip.
    fn pack(&self, rows: &[u8], row_bytes: usize, strip: Strip<&mut [u8]>);

    /// The values of one slab of a strip.
    fn decode(&self, strip: &Strip<&[u8]>, slab: usize, square: &mut Square<f32>);

    /// Turns each token's `sums` from zeros into the strip's product with that token of `input`.
    fn multiply(&self, strip: &Strip<&[u8]>, input: Operand, sums: &mut [Lanes]);
}

/// Whether a product of so many tokens gains from fetching a strip's slabs ahead.
#[inline(always)]
fn prefetches<S: Simd>(tokens: usize) -> bool {
    tokens > 1 || S::PREFETCHES_EAGERLY
}

/// Fetches what a product will read some time after `bytes`, in one of so many `streams`.
#[inline(always)]
fn prefetch_after<S: Simd>(simd: S, bytes: &[u8], streams: usize, level: Level) {
    let start = bytes.as_ptr().wrapping_add(PREFETCH_BYTES / streams);
    for line in 0..bytes.len().div_ceil(CACHE_LINE_BYTES) {
        simd.prefetch(start.wrapping_add(line * CACHE_LINE_BYTES), level);
    }
}

/// A packed matrix. It is padded with zeros to whole strips and slabs, and otherwise about as
/// large as in its file.
#[derive(Clone)]
pub struct Matrix {
    codec: Arc<dyn Codec>,
    memory: Arc<Buffer<u8>>,
    place: Arc<Place>,
    pub strips: usize,
    pub slabs: usize,
}

/// A weight to be packed.
pub struct Source<'a> {
    pub weight: &'a Weight,
    /// Whether its products must take floats.
    pub precise: bool,
    pub turn: Turn,
}

impl<'a> Source<'a> {
    /// A weight whose strips are all the tasks of job number `job`.
    pub fn alone(weight: &'a Weight, precise: bool, job: usize) -> Self {
        Self { weight, precise, turn: Turn { job, first_task: 0, tasks: slabs(weight.rows()) } }
    }
}

impl Matrix {
    /// Packs weights into one buffer, unless there is no room.
    pub fn pack_all<S: Simd>(
        (simd, pool): (S, &mut Pool),
        sources: &[Source],
        progress: Progress,
    ) -> Option<Vec<Self>> {
        let (mut known, mut codecs, mut shapes) = (BTreeMap::new(), Vec::new(), Vec::new());
        for &Source { weight, precise, turn } in sources {
            let new = || codec(simd, weight.ty(), precise);
            let codec = known.entry((weight.ty(), precise)).or_insert_with(new);
            shapes.push((slabs(weight.rows()), codec.sizes(slabs(weight.columns())), turn));
            codecs.push(codec.clone());
        }
        let (places, bytes) = Place::all(pool, &shapes);
        let mut memory = Buffer::new(&[bytes])?.with_huge_pages();
        for ((source, codec), place) in sources.iter().zip(&codecs).zip(&places) {
            pack(pool, source.weight, (&**codec, place), &mut memory, progress);
        }
        let memory = Arc::new(memory);
        let matrix = |((codec, place), (strips, Sizes { slabs, .. }, _))| Self {
            codec,
            memory: memory.clone(),
            place: Arc::new(place),
            strips,
            slabs,
        };
        Some(codecs.into_iter().zip(places).zip(shapes).map(matrix).collect())
    }

    /// The same matrix of type `ty`, whose products take floats. Floats must be packed so already.
    pub fn precise<S: Simd>(&self, simd: S, ty: WeightType) -> Self {
        Self { codec: codec(simd, ty, true), ..self.clone() }
    }

    /// The form of input that [`multiply`](Self::multiply) reads.
    pub fn form(&self) -> Forms {
        self.codec.form()
    }

    /// Sets each token's `sums` to one strip's product with that token of `input`.
    pub fn multiply(&self, strip: usize, input: Operand, sums: &mut [Lanes]) {
        sums.fill([0.0; LANES]);
        self.codec.multiply(&self.strip(strip), input, sums);
    }

    /// Sets `values` to one slab of each of `rows`.
    pub fn look_up(&self, slab: usize, rows: &[u32], values: &mut [Lanes]) {
        let mut square = [[0.0; LANES]; LANES];
        for (&row, values) in rows.iter().zip(values) {
            self.codec.decode(&self.strip(row as usize / LANES), slab, &mut square);
            *values = std::array::from_fn(|column| square[column][row as usize % LANES]);
        }
    }

    fn strip(&self, index: usize) -> Strip<&[u8]> {
        let memory = &**self.memory;
        self.place.strip(index, |range| &memory[range])
    }
}

/// Packs `weight` into its place in `memory`, and gives up its file's pages on the way.
fn pack(
    pool: &mut Pool,
    weight: &Weight,
    (codec, place): (&dyn Codec, &Place),
    memory: &mut [u8],
    progress: Progress,
) {
    let (memory, source_bytes) = (Disjoint::new(memory), LANES * weight.row_bytes());
    let strips = RELEASE_BYTES.div_ceil(source_bytes);
    for (piece, stored) in weight.bytes().chunks(strips * source_bytes).enumerate() {
        let sources: Vec<_> = stored.chunks(source_bytes).collect();
        pool.for_each(sources.len(), |_, index| {
            // Packing hops from row to row, which memory serves far slower than one sweep.
            hint::black_box(sources[index].iter().step_by(CACHE_LINE_BYTES).fold(0, |a, b| a ^ b));
            // SAFETY: the strip is this task's alone.
            let strip = place.strip(piece * strips + index, |range| unsafe { memory.part(range) });
            codec.pack(sources[index], weight.row_bytes(), strip);
        });
        mapping::release(stored);
        progress(stored.len() as u64);
    }
}
