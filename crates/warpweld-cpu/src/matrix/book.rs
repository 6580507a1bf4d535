//! The packed form of any type with a code [`Book`], derived from its description.
//!
//! A slab's words are its indices' low bytes, and then, if each value has a sign, a word of those.
//! Its one field has the rest: its multiples, its indices' high bits, and any shared signs. Where the
//! eighth signs are implied, the field's first four bits take their place.
//!
//! Eight values' digits come from the book as one word of nibbles. Their signs lie four bits apart, so
//! a shift and a mask put one on top of each digit, and a table turns those nibbles into codes.

use std::cell::Cell;
use std::hint;

use bytemuck::must_cast as cast;
use warpweld_core::block::{Book, Coded, Codes as Source, Scattered, Signs, Unit};

use super::layout::{Codes, Format, Layout, Origin, Spare};
use super::slab::{Slab, Stored, moved, take};
use crate::lanes::LANES;
use crate::simd::{Simd, unrolled};

/// The eights in a slab.
const EIGHTS: usize = LANES / 8;
/// The first of the bits that the eighth signs have in their word.
const LAST_SIGNS: usize = Book::digit_bit(7);

#[derive(Clone, Copy)]
pub struct Booked {
    pub layout: Layout,
    book: Book,
    unit: Unit,
    unit_nibbles: Scattered,
    /// The indices in a slab.
    indices: usize,
    /// Where the indices' high bits and the shared signs start in a slab's field.
    high_start: usize,
    signs_start: usize,
    /// The bits of that field that lie among the signs, and those that lie in the head.
    field_bits: [usize; 2],
}

impl Booked {
    pub const fn new(coded: &Coded) -> Self {
        let Source::Book(book) = coded.codes else { panic!("it has no book") };
        assert!(book.entries.len() == 1 << book.indices.width());
        let (indices, slab_groups) = (LANES / book.entry_values, LANES / book.group_values);
        let high_start = slab_groups * book.multiples.width();
        let signs_start = high_start + indices * (book.indices.width() - 8);
        let (sign_words, lent, shared) = match book.signs {
            Signs::Own(field) => (1, EIGHTS * (8 - field.width()), 0),
            Signs::Shared(values, _) => (0, 0, LANES / values),
        };
        let (slabs, field_bits) = (Coded::VALUES / LANES, [lent, signs_start + shared - lent]);
        let layout = Layout {
            slabs,
            slab_groups,
            slab_words: indices / 4 + sign_words,
            unit_offsets: [0, 2],
            fields_offset: 2,
            words_offset: 2 + slabs * field_bits[1] / 8,
            codes: Codes::of(&book.levels),
        };
        let (layout, unit, unit_nibbles) =
            (layout.checked(coded.bytes), coded.unit(), coded.unit_nibbles);
        Self { layout, book, unit, unit_nibbles, indices, high_start, signs_start, field_bits }
    }

    /// The origins of a slab's field.
    fn field_origins(&self, slab: usize) -> Vec<Origin> {
        let mut origins = Vec::new();
        let mut add = |field: Scattered, count: usize, first_bit: usize, flips: bool| {
            for index in slab * count..(slab + 1) * count {
                let bits = first_bit..field.width();
                origins.extend(bits.map(|bit| (field.locate(index, bit), flips)));
            }
        };
        add(self.book.multiples, self.layout.slab_groups, 0, false);
        add(self.book.indices, self.indices, 8, false);
        if let Signs::Shared(values, field) = self.book.signs {
            // Less one, a flipped sign is a mask.
            add(field, LANES / values, 0, true);
        }
        origins
    }
}

impl Format for Booked {
    #[inline(always)]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn origins(&self) -> Vec<Origin> {
        let unit = (0..16).map(|bit| (self.unit_nibbles.locate(bit / 4, bit % 4), false));
        let (mut head, mut words) = (Vec::from_iter(unit), Vec::new());
        for slab in 0..self.layout.slabs {
            let field = self.field_origins(slab);
            let (lent, rest) = field.split_at(self.field_bits[0]);
            head.extend(rest);
            for index in slab * self.indices..(slab + 1) * self.indices {
                words.extend((0..8).map(|bit| (self.book.indices.locate(index, bit), false)));
            }
            let Signs::Own(signs) = self.book.signs else { continue };
            let mut word = [(0, false); 32];
            word[LAST_SIGNS..][..lent.len()].copy_from_slice(lent);
            for value in 0..signs.width() {
                for eight in 0..EIGHTS {
                    word[Book::digit_bit(value) + eight].0 =
                        signs.locate(slab * EIGHTS + eight, value);
                }
            }
            words.extend(word);
        }
        [head, words].concat()
    }

    #[inline(always)]
    fn slab<'a, S: Simd>(
        &'a self,
        stored: Stored<'a, S>,
        indices: &'a mut Spare<S>,
    ) -> impl Slab<S> {
        let (simd, [lent, rest]) = (stored.simd, self.field_bits);
        let mut signs: S::Words = cast(stored.words[self.layout.slab_words - 1]);
        let mut field = simd.splat_word(0);
        if rest > 0 {
            field = simd.shift_left(stored.field(stored.index, rest), lent);
        }
        if lent > 0 {
            field = simd.or(field, simd.shift_right(signs, LAST_SIGNS));
            // The parity of all eight nibbles turns the last into that of the other seven.
            let mut parity = signs;
            unrolled!(bits in [16 8 4] => {
                parity = simd.xor(parity, simd.shift_left(parity, bits));
            });
            signs = simd.xor(signs, take(simd, parity, LAST_SIGNS, lent, LAST_SIGNS));
        }
        unrolled!(index in [0 1 2 3 4 5 6 7] => {
            if index < self.indices {
                let bits = self.book.indices.width() - 8;
                let low = take(simd, cast(stored.words[index / 4]), index % 4 * 8, 8, 0);
                let high = take(simd, field, self.high_start + index * bits, bits, 8);
                indices[index] = simd.or(low, high);
            }
        });
        // Lanes are read from memory far faster than from registers, once they have arrived there.
        hint::black_box(&mut *indices);
        Reader { format: self, stored, field, signs, indices, eight: Cell::new(signs) }
    }
}

struct Reader<'a, S: Simd> {
    format: &'a Booked,
    stored: Stored<'a, S>,
    field: S::Words,
    /// The word of signs, if each value has its own.
    signs: S::Words,
    indices: &'a Spare<S>,
    /// The nibbles of the last entry of eight, which serve two quads.
    eight: Cell<S::Words>,
}

impl<S: Simd> Reader<'_, S> {
    /// The entry whose first value is `first`, with a sign on top of each digit.
    #[inline(always)]
    fn entry(&self, first: usize) -> S::Words {
        let (simd, Booked { book, signs_start, .. }) = (self.stored.simd, self.format);
        // SAFETY: an index has no more bits than its field, and the book has an entry for each such.
        let digits = unsafe { simd.gather(book.entries, &self.indices[first / book.entry_values]) };
        let signs = match book.signs {
            Signs::Own(_) => moved(simd, self.signs, Book::digit_bit(first % 8) + first / 8, 3),
            Signs::Shared(values, _) => {
                let flipped = take(simd, self.field, signs_start + first / values, 1, 0);
                simd.add_words(flipped, simd.splat_word(-1))
            }
        };
        let tops: u8 = if book.entry_values == 8 { 0x88 } else { 0x08 };
        simd.or(digits, simd.and(signs, simd.splat_word(cast([tops; 4]))))
    }
}

impl<S: Simd> Slab<S> for Reader<'_, S> {
    #[inline(always)]
    fn quad(&self, index: usize) -> S::Words {
        let (simd, Booked { book, layout, .. }) = (self.stored.simd, self.format);
        if book.entry_values == 4 {
            return layout.codes.decode(simd, self.entry(4 * index));
        }
        if index.is_multiple_of(2) {
            self.eight.set(self.entry(4 * index));
        }
        let nibbles = simd.shift_right(self.eight.get(), Book::digit_bit(index % 2 * 4));
        layout.codes.decode(simd, simd.and(nibbles, simd.splat_word(cast([15u8; 4]))))
    }

    #[inline(always)]
    fn factors(&self, group: usize) -> [S::Floats; 2] {
        let (simd, bits) = (self.stored.simd, self.format.book.multiples.width());
        let multiple = simd.or(take(simd, self.field, group * bits, bits, 1), simd.splat_word(1));
        [simd.mul(self.stored.unit(0, self.format.unit), simd.to_floats(multiple)), simd.splat(0.0)]
    }
}
