//! Reads a packed slab into registers.

use bytemuck::{Pod, cast_slice, from_bytes, must_cast as cast};
use warpweld_core::block::Unit;

use super::layout::{Layout, QUADS, Word};
use super::prefetch_after;
use super::strip::{Cells, STREAMS, Strip};
use crate::lanes::LANES;
use crate::simd::{Level, Simd};

/// One slab of a strip, as it is packed.
pub struct Stored<'a, S> {
    pub simd: S,
    layout: &'a Layout,
    /// The head of its block, and its own place in that block.
    head: &'a [u8],
    pub index: usize,
    pub words: Cells<&'a [Word]>,
}

impl<'a, S: Simd> Stored<'a, S> {
    /// Slab `index` of one of a strip's blocks.
    #[inline(always)]
    pub fn new(
        (simd, layout): (S, &'a Layout),
        strip: &Strip<&'a [u8]>,
        block: usize,
        index: usize,
    ) -> Self {
        let head = &strip.head[block * layout.head_bytes()..][..layout.head_bytes()];
        let words = strip.slab(block * layout.slabs + index, layout.slab_words);
        Self { simd, layout, head, index, words }
    }

    /// Fetches what a product will read later.
    #[inline(always)]
    pub fn prefetch(&self) {
        if self.index == 0 {
            prefetch_after(self.simd, self.head, STREAMS, Level::Second);
        }
        for words in self.words.0 {
            prefetch_after(self.simd, cast_slice(words), STREAMS, Level::Second);
        }
    }

    #[inline(always)]
    fn cell<T: Pod>(&self, offset: usize) -> [T; LANES] {
        *from_bytes(&self.head[LANES * offset..][..size_of::<[T; LANES]>()])
    }

    /// The unit of the block's scales (`which` is 0) or of its minima (1).
    #[inline(always)]
    pub fn unit(&self, which: usize, unit: Unit) -> S::Floats {
        let (simd, offset) = (self.simd, self.layout.unit_offsets[which]);
        match unit {
            Unit::Half(times) => simd.mul(simd.widen_f16(&self.cell(offset)), simd.splat(times)),
            Unit::PowerOfTwo => {
                let mut bits = [0u32; LANES];
                for (bits, byte) in bits.iter_mut().zip(self.cell::<u8>(offset)) {
                    let byte = u32::from(byte);
                    // The two least are denormal.
                    *bits = if byte < 2 { (byte + 1) << 21 } else { (byte - 1) << 23 };
                }
                cast(bits)
            }
        }
    }

    #[inline(always)]
    fn field_word(&self, word: usize) -> S::Words {
        let Layout { fields_offset, words_offset, .. } = *self.layout;
        let offset = fields_offset + 4 * word;
        if (words_offset - fields_offset).is_multiple_of(4) || offset + 4 <= words_offset {
            return cast(self.cell::<u32>(offset));
        }
        self.simd.shift_right(cast(self.simd.widen_bf16(&self.cell(offset))), 16)
    }

    /// Field `index` of the block's, which are all `width` bits wide. Other bits lie above it.
    #[inline(always)]
    pub fn field(&self, index: usize, width: usize) -> S::Words {
        let (simd, word, shift) = (self.simd, index * width / 32, index * width % 32);
        let bits = simd.shift_right(self.field_word(word), shift);
        if width.is_power_of_two() || shift + width <= 32 {
            return bits;
        }
        simd.or(bits, simd.shift_left(self.field_word(word + 1), 32 - shift))
    }
}

/// The `width` bits of each lane from `from` on, moved to start at bit `to`.
#[inline(always)]
pub fn take<S: Simd>(simd: S, words: S::Words, from: usize, width: usize, to: usize) -> S::Words {
    simd.and(moved(simd, words, from, to), simd.splat_word(((1 << width) - 1) << to))
}

/// Shifts each lane so that bit `from` comes to bit `to`.
#[inline(always)]
pub fn moved<S: Simd>(simd: S, words: S::Words, from: usize, to: usize) -> S::Words {
    match from.checked_sub(to) {
        Some(down) => simd.shift_right(words, down),
        None => simd.shift_left(words, to - from),
    }
}

/// One slab of a strip, as a product reads it. For one token it is unpacked as it is read, so that
/// nothing waits in memory.
pub trait Slab<S: Simd> {
    /// Quads must be asked for in order, unless the slab is [`Unpacked`].
    fn quad(&self, index: usize) -> S::Words;

    /// The scale and the minimum of one of the slab's groups.
    fn factors(&self, group: usize) -> [S::Floats; 2];

    /// Unpacks it once, for many tokens.
    #[inline(always)]
    fn unpack(&self, layout: &Layout) -> Unpacked<S> {
        let factors = [self.factors(0), self.factors(layout.slab_groups - 1)];
        // Spelt out, so that every shift and mask is a constant.
        macro_rules! quads {
            ($($quad:literal)*) => { [$(self.quad($quad)),*] };
        }
        Unpacked { quads: quads!(0 1 2 3 4 5 6 7), factors }
    }
}

pub struct Unpacked<S: Simd> {
    pub quads: [S::Words; QUADS],
    factors: [[S::Floats; 2]; 2],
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
