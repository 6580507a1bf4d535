//! One layer's paged f16 cache, laid out as the weights of attention's two products.
//!
//! A *tile* is 32 positions of one head, as one square for each slab of the head. In the keys'
//! squares a lane is a position; in the values' a column is.

use half::f16;
use half::slice::HalfFloatSliceExt;
use warpweld_core::plan::Heads;
use warpweld_core::{PAGE_TOKENS, Sequence};

use crate::lanes::{LANES, Lanes, slabs};
use crate::matrix::dense::Square;
use crate::memory::Buffer;
use crate::pool::{Pool, Scratch};

const PAGE_TILES: usize = PAGE_TOKENS / LANES;

/// Keys or values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Keys,
    Values,
}

pub struct Cache {
    /// `[head][side][page][tile][slab]`.
    squares: Buffer<Square<f16>>,
    pages: usize,
    slabs: usize,
}

/// The first square of the tile that holds `position`, within one side of one head.
#[inline(always)]
fn tile_start(sequence: &Sequence, position: usize, slabs: usize) -> usize {
    let (page, slot) = sequence.slot(position);
    (page * PAGE_TILES + slot / LANES) * slabs
}

impl Cache {
    pub fn new(heads: Heads, pages: usize) -> Option<Self> {
        let slabs = slabs(heads.dim);
        Some(Self { squares: Buffer::new(&[heads.kv, 2, pages, PAGE_TILES, slabs])?, pages, slabs })
    }

    fn side_squares(&self) -> usize {
        self.pages * PAGE_TILES * self.slabs
    }

    /// The tile that holds `position`. Slots that the sequence has not written may hold anything.
    #[inline(always)]
    pub fn tile(
        &self,
        head: usize,
        side: Side,
        sequence: &Sequence,
        position: usize,
    ) -> &[Square<f16>] {
        let start = (2 * head + side as usize) * self.side_squares();
        &self.squares[start + tile_start(sequence, position, self.slabs)..][..self.slabs]
    }

    /// Calls `task` for each side of each head. As no two tasks share memory, even sequences that
    /// wrongly share a page cause no data race.
    pub fn write(&mut self, pool: &mut Pool, task: impl Fn(&mut Scratch, Writer) + Sync) {
        let length = self.side_squares();
        pool.for_chunks(&mut self.squares, length, |scratch, index, squares| {
            let side = [Side::Keys, Side::Values][index % 2];
            task(scratch, Writer { head: index / 2, side, squares });
        });
    }
}

/// Writes to one side of one head.
pub struct Writer<'a> {
    pub head: usize,
    pub side: Side,
    squares: &'a mut [Square<f16>],
}

impl Writer<'_> {
    /// Stores a key or value. What is too large for an f16 becomes the largest one.
    #[inline(always)]
    pub fn store(&mut self, sequence: &Sequence, position: usize, entry: &[Lanes]) {
        let tile = &mut self.squares[tile_start(sequence, position, entry.len())..];
        for (square, &(mut values)) in tile.iter_mut().zip(entry) {
            for value in &mut values {
                *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
            }
            let mut halves = [f16::ZERO; LANES];
            halves.convert_from_f32_slice(&values);
            match self.side {
                Side::Values => square[position % LANES] = halves,
                Side::Keys => {
                    for (column, half) in square.iter_mut().zip(halves) {
                        column[position % LANES] = half;
                    }
                }
            }
        }
    }
}
