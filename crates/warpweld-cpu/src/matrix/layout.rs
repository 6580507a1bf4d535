//! Where the bits of a block format lie once packed. It is derived from the format's description.
//!
//! The blocks of a strip's 32 rows are interleaved, a row to each lane. A packed block is a series
//! of *cells*, each a vector with one, two or four bytes a lane:
//!
//! 1. the scale's unit, and then any minimum's;
//! 2. the groups' multiples, end to end, in 32-bit *words* and perhaps half of one more;
//! 3. each slab's codes, in as many words as a code has bits.
//!
//! The first two go in the strip's head.
//!
//! A *quad* is four neighbouring codes, one a byte, as a dot product takes them. Each byte of a word
//! holds as many whole codes as fit, so most quads take one mask, and at most one shift. The bits that
//! are left over in two or three words make up the rest.
//! Every integer is stored unsigned, to be read less its field's zero.

use std::ops::Range;

use warpweld_core::block::{BlockFormat, Coding, Factor};

use crate::lanes::LANES;

/// The quads in a slab.
pub const QUADS: usize = LANES / 4;

/// A cell of 32 bits a lane.
pub type Word = [u32; LANES];

/// The most pieces of a quad.
pub const PIECES: usize = 3;

/// Some of the bits of each code of a quad.
#[derive(Clone, Copy)]
pub struct Piece {
    pub bits: usize,
    /// The lowest of them in the code.
    pub low_bit: usize,
    /// Their word, among the slab's.
    pub word: usize,
    /// The lowest of them in each byte of that word.
    pub shift: usize,
}

/// Offsets are in bytes of one lane, so a cell starts 32 times as far into its block.
#[derive(Clone, Copy)]
pub struct Layout {
    pub format: BlockFormat,
    /// The slabs in a block.
    pub slabs: usize,
    /// The groups in a slab.
    pub slab_groups: usize,
    /// The offsets of the scale's unit and the minimum's.
    pub unit_offsets: [usize; 2],
    pub multiples_offset: usize,
    pub codes_offset: usize,
    /// The bits of a group's two multiples.
    multiple_bits: [usize; 2],
    /// What is stored for a multiple of zero.
    pub multiple_zeros: [i32; 2],
    /// The unpacked code for each stored one, if they differ.
    pub table: Option<[u8; 16]>,
    /// The bits in an unpacked code.
    pub code_bits: usize,
    /// The unpacked code that stands for zero: none, or a power of two.
    pub zero: i32,
}

/// The bytes of a factor's unit, and the bits and the zero of its multiples.
const fn sizes(factor: Option<Factor>) -> (usize, usize, i32) {
    match factor {
        Some(Factor { unit, multiples: Some(field), .. }) => {
            (unit.bits() / 8, field.width, field.zero())
        }
        Some(Factor { unit, .. }) => (unit.bits() / 8, 0, 0),
        None => (0, 0, 0),
    }
}

/// A table made unsigned by the least power of two that will do, and that power.
const fn unsigned(table: &[i8; 16]) -> ([u8; 16], i32) {
    let (mut codes, mut zero, mut index) = ([0; 16], 1, 0);
    while index < table.len() {
        let code = table[index] as i32 + zero;
        codes[index] = code as u8;
        (zero, index) =
            if 0 <= code && code < 2 * zero { (zero, index + 1) } else { (2 * zero, 0) };
    }
    (codes, zero)
}

impl Layout {
    pub const fn new(format: &BlockFormat) -> Self {
        let [scale, minimum] = [sizes(Some(format.scale)), sizes(format.minimum)];
        let (groups, multiples_offset) = (format.values / format.group_values, scale.0 + minimum.0);
        let multiples_bits = groups * (scale.1 + minimum.1);
        let (table, zero, code_bits) = match format.codes.coding {
            Coding::Table(table) => {
                let (table, zero) = unsigned(table);
                (Some(table), zero, zero.ilog2() as usize + 1)
            }
            _ => (None, format.codes.zero(), format.codes.width),
        };
        let layout = Self {
            format: *format,
            slabs: format.values / LANES,
            slab_groups: LANES / format.group_values,
            unit_offsets: [0, scale.0],
            multiples_offset,
            codes_offset: multiples_offset + multiples_bits / 8,
            multiple_bits: [scale.1, minimum.1],
            multiple_zeros: [scale.2, minimum.2],
            table,
            code_bits,
            zero,
        };
        // What the kernels rely on, checked as each format is compiled.
        assert!(layout.slab_offset(layout.slabs) == format.bytes && multiples_bits % 16 == 0);
        assert!(matches!(layout.slab_groups, 1 | 2) && zero.count_ones() <= 1);
        layout
    }

    /// The bytes that a block has in its strip's head.
    #[inline(always)]
    pub const fn head_bytes(&self) -> usize {
        LANES * self.codes_offset
    }

    /// The offsets that each cell covers.
    pub fn cells(&self) -> Vec<Range<usize>> {
        let multiples = (self.multiples_offset..self.codes_offset).step_by(4);
        let codes = (self.codes_offset..=self.format.bytes).step_by(4);
        let mut starts: Vec<_> =
            self.unit_offsets.into_iter().chain(multiples).chain(codes).collect();
        starts.dedup();
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// The offset of a slab's codes.
    #[inline(always)]
    pub const fn slab_offset(&self, slab: usize) -> usize {
        self.codes_offset + 4 * slab * self.format.codes.width
    }

    /// The first bit, among the multiples, of a group's for the scale (factor 0) or the minimum (1).
    #[inline(always)]
    pub const fn multiple_bit(&self, factor: usize, group: usize) -> usize {
        let [scale, minimum] = self.multiple_bits;
        group * (scale + minimum) + factor * scale
    }

    /// One of a quad's pieces, if it has so many.
    #[inline(always)]
    pub const fn piece(&self, quad: usize, index: usize) -> Option<Piece> {
        let width = self.format.codes.width;
        let (whole, spare) = (8 / width, 8 % width);
        if quad < whole * width {
            let piece =
                Piece { bits: width, low_bit: 0, word: quad / whole, shift: quad % whole * width };
            return if index == 0 { Some(piece) } else { None };
        }
        // Counting along the spare bits of all the words:
        let start = (quad - whole * width) * width;
        let word = start / spare + index;
        let first = if index == 0 { start } else { word * spare };
        let low_bit = first - start;
        if low_bit >= width {
            return None;
        }
        let (room, wanted) = (spare - first % spare, width - low_bit);
        let bits = if room < wanted { room } else { wanted };
        Some(Piece { bits, low_bit, word, shift: 8 - room })
    }
}
