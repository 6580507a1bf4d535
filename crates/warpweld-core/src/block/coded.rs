//! The types that no [`BlockFormat`](super::BlockFormat) describes, because their bits index a code
//! book or are digits in base three.
//!
//! Their values, too, are a unit times a group's multiple times a small integer. So a back end that
//! cannot read one has it written out in a described format that holds those three exactly: its
//! *carrier*.

use std::array;

use rayon::prelude::*;

use super::encoder::Encoder;
use super::{BlockFormat, Unit};
use crate::{Encoding, WeightType};

/// An array of unsigned integers, each in one or two runs of bits anywhere in a block.
#[derive(Clone, Copy, Debug)]
pub struct Scattered {
    /// The bits in the low run and in the high one, which may have none.
    pub widths: [usize; 2],
    /// Where integer `i`'s runs start, in bits from the start of the block.
    pub starts: fn(usize) -> [usize; 2],
}

impl Scattered {
    /// The bits in each integer.
    pub const fn width(&self) -> usize {
        self.widths[0] + self.widths[1]
    }

    /// Integer `index` in `block`.
    #[inline]
    pub fn read(&self, block: &[u8], index: usize) -> usize {
        let run = |start: usize, width: usize| {
            let bytes = block[start / 8..(start + width).div_ceil(8)].iter();
            let bits = bytes.rfold(0, |bits, &byte| bits << 8 | usize::from(byte));
            bits >> (start % 8) & ((1 << width) - 1)
        };
        let ([low, high], [low_width, high_width]) = ((self.starts)(index), self.widths);
        run(low, low_width) | run(high, high_width) << low_width
    }

    /// Where bit `bit` of integer `index` lies.
    pub fn locate(&self, index: usize, bit: usize) -> usize {
        let [low, high] = (self.starts)(index);
        bit.checked_sub(self.widths[0]).map_or(low + bit, |bit| high + bit)
    }
}

/// How the values of a [`Book`] get their signs.
#[derive(Clone, Copy, Debug)]
pub enum Signs {
    /// Each eight values have a bit each. With only seven stored, the eighth makes their count even.
    Own(Scattered),
    /// So many values share one bit.
    Shared(usize, Scattered),
}

/// Values that come, four or eight at a time, from a book of vectors.
#[derive(Clone, Copy, Debug)]
pub struct Book {
    /// Each has a digit of three bits for each value, at [`digit_bit`](Self::digit_bit).
    pub entries: &'static [u32],
    /// The values in an entry.
    pub entry_values: usize,
    /// One index of an entry for each so many values.
    pub indices: Scattered,
    /// Each value's sign.
    pub signs: Signs,
    /// The integer for each digit, and then for each digit whose sign is set.
    pub levels: [i8; 16],
    /// The values that share a multiple.
    pub group_values: usize,
    /// Multiples are odd, and are stored halved.
    pub multiples: Scattered,
}

impl Book {
    /// Where an entry has the digit of value `index`. One mask makes bytes of any four neighbours.
    pub const fn digit_bit(index: usize) -> usize {
        index % 4 * 8 + index / 4 * 4
    }

    /// The integers of the eight values from `8 * i` on.
    #[inline]
    fn eight(&self, block: &[u8], i: usize) -> [i8; 8] {
        let entry = |index| self.entries[self.indices.read(block, index)];
        let digits = match self.entry_values {
            8 => entry(i),
            _ => entry(2 * i) | entry(2 * i + 1) << Self::digit_bit(4),
        };
        let signs = match self.signs {
            Signs::Own(field) => {
                let signs = field.read(block, i);
                signs | (signs.count_ones() as usize % 2 * (8 - field.width())) << 7
            }
            Signs::Shared(values, field) => field.read(block, 8 * i / values) * 0xff,
        };
        let digit = |j| (digits >> Self::digit_bit(j) & 7) as usize;
        array::from_fn(|j| self.levels[(signs >> j & 1) << 3 | digit(j)])
    }
}

/// Gives one more than each of a block's integers.
pub type Digits = fn(&[u8]) -> [u8; Coded::VALUES];

/// Where a [`Coded`] type's integers come from.
#[derive(Clone, Copy, Debug)]
pub enum Codes {
    /// A code book.
    Book(Book),
    /// Digits of two bits or less, with no multiples.
    Ternary(Digits),
}

/// A type whose bits must be looked up or worked out.
#[derive(Clone, Copy, Debug)]
pub struct Coded {
    /// The bytes in a block of [`VALUES`](Self::VALUES) values.
    pub bytes: usize,
    /// The described type that holds its values exactly.
    pub carrier: WeightType,
    /// The four nibbles of the block's unit, which is stored as the carrier's is.
    pub unit_nibbles: Scattered,
    /// Its integers.
    pub codes: Codes,
}

impl Coded {
    /// The values in a block.
    pub const VALUES: usize = 256;

    const fn carrier_format(&self) -> &'static BlockFormat {
        let Encoding::Blocks(format) = self.carrier.encoding() else {
            panic!("a carrier has blocks")
        };
        format
    }

    /// How the unit is stored.
    pub const fn unit(&self) -> Unit {
        self.carrier_format().scale.unit
    }

    /// The bits of a block's unit.
    pub fn unit_bits(&self, block: &[u8]) -> u16 {
        (0..4).map(|i| (self.unit_nibbles.read(block, i) as u16) << (4 * i)).sum()
    }

    /// Gives the block the unit that comes nearest to `value`.
    pub fn set_unit(&self, block: &mut [u8], value: f32) {
        let wrong = self.unit_bits(block) ^ self.unit().nearest(value);
        for bit in (0..16).filter(|bit| wrong >> bit & 1 == 1) {
            let place = self.unit_nibbles.locate(bit / 4, bit % 4);
            block[place / 8] ^= 1 << (place % 8);
        }
    }

    /// Calls `visit` with the index, the multiple and the integers of each eight values.
    #[inline]
    fn for_eights(&self, block: &[u8], mut visit: impl FnMut(usize, f32, [i8; 8])) {
        let firsts = (0..Self::VALUES).step_by(8);
        match &self.codes {
            Codes::Book(book) => firsts.for_each(|first| {
                let multiple = 2 * book.multiples.read(block, first / book.group_values) + 1;
                visit(first, multiple as f32, book.eight(block, first / 8));
            }),
            Codes::Ternary(digits) => {
                for (first, digits) in firsts.zip(digits(block).as_chunks().0) {
                    visit(first, 1.0, digits.map(|digit| digit as i8 - 1));
                }
            }
        }
    }

    /// Decodes one block.
    pub fn decode(&self, block: &[u8], values: &mut [f32]) {
        let unit = self.unit().value(self.unit_bits(block));
        self.for_eights(block, |first, multiple, integers| {
            let eight = integers.map(|integer| unit * multiple * f32::from(integer));
            values[first..][..8].copy_from_slice(&eight);
        });
    }

    /// The carrier's blocks with the values of these, worked out on all cores.
    pub(crate) fn carry(&self, blocks: &[u8]) -> Vec<u8> {
        let format = self.carrier_format();
        let field = format.scale.multiples.expect("a carrier has multiples");
        let multiples = Encoder::new(field, format.values / format.group_values);
        let codes = Encoder::new(format.codes, format.values);
        let mut carried = vec![0; blocks.len() / self.bytes * format.bytes];
        let blocks =
            blocks.par_chunks_exact(self.bytes).zip(carried.par_chunks_exact_mut(format.bytes));
        blocks.with_min_len(256).for_each(|(from, to)| {
            to[format.scale.unit_byte..][..2].copy_from_slice(&self.unit_bits(from).to_le_bytes());
            self.for_eights(from, |first, multiple, integers| {
                multiples.write(to, first / format.group_values, multiple);
                for (index, integer) in (first..).zip(integers) {
                    codes.write(to, index, integer.into());
                }
            });
        });
        carried
    }
}

#[cfg(test)]
mod tests {
    use crate::WeightType;
    use crate::synthetic::Random;

    #[test]
    fn a_carrier_holds_exactly_the_same_values() {
        for ty in WeightType::ALL {
            let weight = Random::new(1).matrix(ty, 3, 2048);
            let carried = weight.carried();
            assert!(WeightType::DESCRIBED.contains(&carried.ty()), "{ty}");
            for row in 0..3 {
                assert_eq!(carried.decode_row(row), weight.decode_row(row), "{ty}");
            }
        }
    }

    #[test]
    fn a_coded_type_cannot_be_made() {
        let floats = Random::new(2).matrix(WeightType::F32, 1, 256);
        let refusal = floats.quantise(WeightType::IQ2_XS).unwrap_err().to_string();
        assert!(refusal.contains("IQ2_XS can be read, but not made"), "{refusal}");
    }
}
