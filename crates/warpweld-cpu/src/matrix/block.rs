//! Unpacks a block's slabs into registers, for any [`Layout`].
//!
//! A kernel whose layout is a constant gets only that format's shifts and masks.

use bytemuck::{Pod, cast_slice, from_bytes, must_cast as cast};
use warpweld_core::block::{Factor, Unit};

use super::layout::{Layout, PIECES, Piece, QUADS, Word};
use super::prefetch_after;
use super::strip::{Cells, Strip};
use crate::lanes::LANES;
use crate::simd::{Level, Simd};

/// One slab of a strip, as a product reads it.
pub trait Slab<S: Simd> {
    fn quad(&self, index: usize) -> S::Words;

    /// The scale and the minimum of one of the slab's groups.
    fn factors(&self, group: usize) -> [S::Floats; 2];
}

/// A slab that is unpacked as it is read, which suits one token: nothing waits in memory.
pub struct Packed<'a, S> {
    simd: S,
    layout: &'a Layout,
    /// The head of its block, and its own place in that block.
    head: &'a [u8],
    index: usize,
    words: Cells<&'a [Word]>,
}

/// A slab that has been unpacked for many tokens.
pub struct Unpacked<S: Simd> {
    pub quads: [S::Words; QUADS],
    factors: [[S::Floats; 2]; 2],
}

#[inline(always)]
fn cell<T: Pod>(bytes: &[u8], offset: usize) -> [T; LANES] {
    *from_bytes(&bytes[LANES * offset..][..size_of::<[T; LANES]>()])
}

impl<'a, S: Simd> Packed<'a, S> {
    /// Slab `index` of one of a strip's blocks.
    #[inline(always)]
    pub fn new(
        (simd, layout): (S, &'a Layout),
        strip: &'a Strip<&[u8]>,
        block: usize,
        index: usize,
    ) -> Self {
        let head = &strip.head[block * layout.head_bytes()..][..layout.head_bytes()];
        let words = strip.slab(block * layout.slabs + index, layout.format.codes.width);
        Self { simd, layout, head, index, words }
    }

    /// Fetches what a product will read later.
    #[inline(always)]
    pub fn prefetch(&self) {
        if self.index == 0 {
            prefetch_after(self.simd, self.head, Level::Second);
        }
        for words in self.words.0 {
            prefetch_after(self.simd, cast_slice(words), Level::Second);
        }
    }

    #[inline(always)]
    fn unit(&self, which: usize, unit: Unit) -> S::Floats {
        let (simd, offset) = (self.simd, self.layout.unit_offsets[which]);
        match unit {
            Unit::Half(times) => {
                simd.mul(simd.widen_f16(&cell(self.head, offset)), simd.splat(times))
            }
            Unit::PowerOfTwo => {
                let mut bits = [0u32; LANES];
                for (bits, byte) in bits.iter_mut().zip(cell::<u8>(self.head, offset)) {
                    let byte = u32::from(byte);
                    // The two least are denormal.
                    *bits = if byte < 2 { (byte + 1) << 21 } else { (byte - 1) << 23 };
                }
                cast(bits)
            }
        }
    }

    #[inline(always)]
    fn multiples(&self, word: usize) -> S::Words {
        let Layout { multiples_offset, codes_offset, .. } = *self.layout;
        let offset = multiples_offset + 4 * word;
        if (codes_offset - multiples_offset).is_multiple_of(4) || offset + 4 <= codes_offset {
            return cast(cell::<u32>(self.head, offset));
        }
        self.simd.shift_right(cast(self.simd.widen_bf16(&cell(self.head, offset))), 16)
    }

    /// A group's scale (`which` is 0) or minimum (1).
    #[inline(always)]
    fn factor(&self, which: usize, factor: &Factor, group: usize) -> S::Floats {
        let (simd, unit) = (self.simd, self.unit(which, factor.unit));
        let Some(field) = &factor.multiples else { return unit };
        let bit = self.layout.multiple_bit(which, group);
        let (word, shift) = (bit / 32, bit % 32);
        let mut bits = simd.shift_right(self.multiples(word), shift);
        if !field.width.is_power_of_two() && shift + field.width > 32 {
            bits = simd.or(bits, simd.shift_left(self.multiples(word + 1), 32 - shift));
        }
        let stored = simd.and(bits, simd.splat_word((1 << field.width) - 1));
        simd.mul(
            unit,
            simd.to_floats(
                simd.add_words(stored, simd.splat_word(-self.layout.multiple_zeros[which])),
            ),
        )
    }

    /// One piece of a quad, in its place; zero if there is no such piece.
    #[inline(always)]
    fn piece(&self, quad: usize, index: usize) -> S::Words {
        let simd = self.simd;
        let Some(Piece { bits, low_bit, word, shift }) = self.layout.piece(quad, index) else {
            return simd.splat_word(0);
        };
        let moved = simd.shift_right(cast(self.words[word]), shift - low_bit);
        simd.and(moved, simd.splat_word(cast([u8::MAX >> (8 - bits) << low_bit; 4])))
    }

    #[inline(always)]
    pub fn unpack(&self) -> Unpacked<S> {
        let factors = [self.factors(0), self.factors(self.layout.slab_groups - 1)];
        // Spelt out, so that every shift and mask is a constant.
        macro_rules! quads {
            ($($quad:literal)*) => { [$(self.quad($quad)),*] };
        }
        Unpacked { quads: quads!(0 1 2 3 4 5 6 7), factors }
    }
}

impl<S: Simd> Slab<S> for Packed<'_, S> {
    #[inline(always)]
    fn quad(&self, index: usize) -> S::Words {
        let pieces: [_; PIECES] =
            [self.piece(index, 0), self.piece(index, 1), self.piece(index, 2)];
        let stored = self.simd.or(self.simd.or(pieces[0], pieces[1]), pieces[2]);
        match &self.layout.table {
            Some(table) => self.simd.look_up(table, stored),
            None => stored,
        }
    }

    #[inline(always)]
    fn factors(&self, group: usize) -> [S::Floats; 2] {
        let group = self.index * self.layout.slab_groups + group;
        let scale = self.factor(0, &self.layout.format.scale, group);
        match &self.layout.format.minimum {
            Some(minimum) => [scale, self.factor(1, minimum, group)],
            None => [scale, self.simd.splat(0.0)],
        }
    }
}

impl<S: Simd> Slab<S> for Unpacked<S> {
    #[inline(always)]
    fn quad(&self, index: usize) -> S::Words {
        self.quads[index]
    }

    #[inline(always)]
    fn factors(&self, group: usize) -> [S::Floats; 2] {
        self.factors[group]
    }
}
