//! What all packed formats of blocks have in common.
//!
//! The blocks of a strip's 32 rows are interleaved, a row to each lane. A packed block is a series
//! of *cells*, each a vector with one, two or four bytes a lane:
//!
//! 1. its units;
//! 2. its small fields, such as the groups' multiples, end to end in 32-bit *words* and perhaps half
//!    of one more;
//! 3. each slab's words.
//!
//! The first two go in the strip's head. A block has its file's bits, and no more.
//!
//! A *quad* is four neighbouring codes, one a byte, as a dot product takes them. Codes are unsigned,
//! and are read less their zero.

use std::ops::Range;

use super::slab::{Slab, Stored};
use crate::lanes::LANES;
use crate::simd::Simd;

/// The quads in a slab.
pub const QUADS: usize = LANES / 4;

/// A cell of 32 bits a lane.
pub type Word = [u32; LANES];

/// Working memory for reading a slab.
pub type Spare<S> = [<S as Simd>::Words; QUADS];

/// A bit of a block as its file has it, and whether packing flips it.
pub type Origin = (usize, bool);

/// A way to pack blocks. Kernels are compiled with one as a constant, and so get only its shifts
/// and masks.
pub trait Format: Copy + Send + Sync + 'static {
    fn layout(&self) -> &Layout;

    /// Where each bit of a lane of a packed block comes from.
    fn origins(&self) -> Vec<Origin>;

    fn slab<'a, S: Simd>(&'a self, stored: Stored<'a, S>, spare: &'a mut Spare<S>) -> impl Slab<S>;
}

/// Offsets are in bytes of one lane, so a cell starts 32 times as far into its block.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The slabs in a block.
    pub slabs: usize,
    /// The groups in a slab: one or two.
    pub slab_groups: usize,
    pub slab_words: usize,
    /// The offsets of the scale's unit and of any minimum's.
    pub unit_offsets: [usize; 2],
    pub fields_offset: usize,
    pub words_offset: usize,
    pub codes: Codes,
}

/// What a format's codes are once they are unpacked.
#[derive(Clone, Copy)]
pub struct Codes {
    /// The unpacked code for each stored one, if they differ.
    pub table: Option<[u8; 16]>,
    pub bits: usize,
    /// The code that stands for zero: none, or a power of two.
    pub zero: i32,
}

impl Codes {
    /// Those of a table, made unsigned by the least power of two that will do.
    pub const fn of(table: &[i8; 16]) -> Self {
        let (mut codes, mut zero, mut index) = ([0; 16], 1, 0);
        while index < table.len() {
            let code = table[index] as i32 + zero;
            codes[index] = code as u8;
            (zero, index) =
                if 0 <= code && code < 2 * zero { (zero, index + 1) } else { (2 * zero, 0) };
        }
        Self { table: Some(codes), bits: zero.ilog2() as usize + 1, zero }
    }

    /// Unpacks a quad of stored codes.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, simd: S, quad: S::Words) -> S::Words {
        match &self.table {
            Some(table) => simd.look_up(table, quad),
            None => quad,
        }
    }
}

impl Layout {
    /// Checks what the kernels rely on, as each format is compiled.
    pub const fn checked(self, block_bytes: usize) -> Self {
        assert!(self.block_bytes() == block_bytes && matches!(self.slab_groups, 1 | 2));
        assert!((self.words_offset - self.fields_offset).is_multiple_of(2));
        assert!(self.codes.zero.count_ones() <= 1);
        self
    }

    #[inline(always)]
    pub const fn has_minimum(&self) -> bool {
        self.unit_offsets[1] < self.fields_offset
    }

    /// The offset of one of a slab's words.
    pub const fn word_offset(&self, slab: usize, word: usize) -> usize {
        self.words_offset + 4 * (slab * self.slab_words + word)
    }

    /// The bytes in a lane of a block.
    pub const fn block_bytes(&self) -> usize {
        self.word_offset(self.slabs, 0)
    }

    /// The bytes that a block has in its strip's head.
    #[inline(always)]
    pub const fn head_bytes(&self) -> usize {
        LANES * self.words_offset
    }

    /// The offsets that each cell covers.
    pub fn cells(&self) -> Vec<Range<usize>> {
        let fields = (self.fields_offset..self.words_offset).step_by(4);
        let words = (self.words_offset..=self.block_bytes()).step_by(4);
        let mut starts: Vec<_> = self.unit_offsets.into_iter().chain(fields).chain(words).collect();
        starts.dedup();
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}
