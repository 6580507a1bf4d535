//! The packed form of any [`BlockFormat`], derived from its description.
//!
//! Its fields are the groups' multiples. A slab has as many words as a code has bits. Each byte of a
//! word holds as many whole codes as fit, so most quads take one mask, and at most one shift. The bits
//! that are left over in two or three words make up the rest.

use bytemuck::must_cast as cast;
use warpweld_core::block::{BlockFormat, Coding, Factor, Field};

use super::layout::{Codes, Format, Layout, Origin, QUADS, Spare};
use super::slab::{Slab, Stored, moved, take};
use crate::lanes::LANES;
use crate::simd::Simd;

/// The most pieces of a quad.
const PIECES: usize = 3;

/// Some of the bits of each code of a quad.
#[derive(Clone, Copy)]
struct Piece {
    bits: usize,
    /// The lowest of them in the code.
    low_bit: usize,
    /// Their word, among the slab's.
    word: usize,
    /// The lowest of them in each byte of that word.
    shift: usize,
}

#[derive(Clone, Copy)]
pub struct Blocks {
    pub layout: Layout,
    format: BlockFormat,
    /// The factors that a group has: a scale, and perhaps a minimum.
    factors: usize,
    /// What is stored for a multiple of zero, which both factors have or lack alike.
    multiple_zero: i32,
}

impl Blocks {
    pub const fn new(format: &BlockFormat) -> Self {
        let (unit_bytes, factors) =
            (format.scale.unit.bits() / 8, 1 + format.minimum.is_some() as usize);
        let (multiple_bits, multiple_zero) = match format.scale.multiples {
            Some(field) => (field.width, field.zero()),
            None => (0, 0),
        };
        let multiples = factors * format.values / format.group_values;
        let layout = Layout {
            slabs: format.values / LANES,
            slab_groups: LANES / format.group_values,
            slab_words: format.codes.width,
            unit_offsets: [0, unit_bytes],
            fields_offset: factors * unit_bytes,
            words_offset: factors * unit_bytes + multiples * multiple_bits / 8,
            codes: match format.codes.coding {
                Coding::Table(table) => Codes::of(table),
                _ => Codes { table: None, bits: format.codes.width, zero: format.codes.zero() },
            },
        };
        Self { layout: layout.checked(format.bytes), format: *format, factors, multiple_zero }
    }

    /// One of a quad's pieces, if it has so many.
    #[inline(always)]
    fn piece(&self, quad: usize, index: usize) -> Option<Piece> {
        let width = self.format.codes.width;
        let (whole, spare) = (8 / width, 8 % width);
        if quad < whole * width {
            let (word, shift) = (quad / whole, quad % whole * width);
            return (index == 0).then_some(Piece { bits: width, low_bit: 0, word, shift });
        }
        // These count along the spare bits of all the words.
        let start = (quad - whole * width) * width;
        let word = start / spare + index;
        let first = start.max(word * spare);
        let (low_bit, room) = (first - start, spare - first % spare);
        let bits = room.min(width.saturating_sub(low_bit));
        (bits > 0).then_some(Piece { bits, low_bit, word, shift: 8 - room })
    }
}

impl Format for Blocks {
    #[inline(always)]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn origins(&self) -> Vec<Origin> {
        let Self { layout, format, .. } = self;
        let mut origins = vec![(0, false); 8 * format.bytes];
        // Flipping the sign bit makes two's complement unsigned.
        let origin = |field: &Field, index, bit| {
            (field.locate(index, bit), field.coding == Coding::Signed && bit == field.width - 1)
        };
        let factors = [Some(format.scale), format.minimum].into_iter().flatten();
        for (which, factor) in factors.enumerate() {
            for bit in 0..factor.unit.bits() {
                origins[8 * layout.unit_offsets[which] + bit] = (8 * factor.unit_byte + bit, false);
            }
            let Some(field) = &factor.multiples else { continue };
            for group in 0..format.values / format.group_values {
                let first = 8 * layout.fields_offset + (group * self.factors + which) * field.width;
                (0..field.width).for_each(|bit| origins[first + bit] = origin(field, group, bit));
            }
        }
        for index in 0..format.values {
            for piece in (0..PIECES).filter_map(|piece| self.piece(index / 4 % QUADS, piece)) {
                let byte = layout.word_offset(index / LANES, piece.word) + index % 4;
                for bit in 0..piece.bits {
                    origins[8 * byte + piece.shift + bit] =
                        origin(&format.codes, index, piece.low_bit + bit);
                }
            }
        }
        origins
    }

    #[inline(always)]
    fn slab<'a, S: Simd>(&'a self, stored: Stored<'a, S>, _: &'a mut Spare<S>) -> impl Slab<S> {
        Reader { blocks: self, stored }
    }
}

struct Reader<'a, S> {
    blocks: &'a Blocks,
    stored: Stored<'a, S>,
}

impl<S: Simd> Reader<'_, S> {
    /// A group's scale (`which` is 0) or minimum (1).
    #[inline(always)]
    fn factor(&self, which: usize, factor: &Factor, group: usize) -> S::Floats {
        let Self { blocks, stored } = self;
        let (simd, unit) = (stored.simd, stored.unit(which, factor.unit));
        let Some(Field { width, .. }) = factor.multiples else { return unit };
        let group = stored.index * blocks.layout.slab_groups + group;
        let bits = take(simd, stored.field(group * blocks.factors + which, width), 0, width, 0);
        simd.mul(unit, simd.to_floats(simd.add_words(bits, simd.splat_word(-blocks.multiple_zero))))
    }

    /// One piece of a quad, in its place; zero if there is no such piece.
    #[inline(always)]
    fn piece(&self, quad: usize, index: usize) -> S::Words {
        let simd = self.stored.simd;
        let Some(Piece { bits, low_bit, word, shift }) = self.blocks.piece(quad, index) else {
            return simd.splat_word(0);
        };
        let mask = simd.splat_word(cast([u8::MAX >> (8 - bits) << low_bit; 4]));
        simd.and(moved(simd, cast(self.stored.words[word]), shift, low_bit), mask)
    }
}

impl<S: Simd> Slab<S> for Reader<'_, S> {
    #[inline(always)]
    fn quad(&self, index: usize) -> S::Words {
        let simd = self.stored.simd;
        let [a, b, c]: [_; PIECES] =
            [self.piece(index, 0), self.piece(index, 1), self.piece(index, 2)];
        self.blocks.layout.codes.decode(simd, simd.or(simd.or(a, b), c))
    }

    #[inline(always)]
    fn factors(&self, group: usize) -> [S::Floats; 2] {
        let scale = self.factor(0, &self.blocks.format.scale, group);
        match &self.blocks.format.minimum {
            Some(minimum) => [scale, self.factor(1, minimum, group)],
            None => [scale, self.stored.simd.splat(0.0)],
        }
    }
}
