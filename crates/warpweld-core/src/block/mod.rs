//! The quantised block formats of GGUF, each described once, as data.
//!
//! Value `i` of a block, in group `g`, is `unit · scale[g] · code[i] − minimum_unit · minimum[g]`.
//! A description says where each of those numbers' bits lie, and what they stand for. The reference
//! decoder, the quantiser and each back end's repacking and products are derived from it.
//!
//! The types that do not have this form are [`Coded`], and have descriptions of their own.

mod books;
mod coded;
mod coded_formats;
mod encoder;
mod formats;
mod quantiser;

use half::f16;

pub use self::coded::{Book, Coded, Codes, Digits, Scattered, Signs};
pub use self::coded_formats::*;
pub use self::formats::*;
pub(crate) use self::quantiser::Quantiser;

/// A run of bits inside one byte of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// The byte's offset in the block.
    pub byte: usize,
    /// The run's lowest bit in that byte.
    pub shift: usize,
    /// The run's length, which may be zero.
    pub width: usize,
}

/// How stored bits stand for an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// The bits as an unsigned number, less this offset.
    Offset(i32),
    /// Two's complement.
    Signed,
    /// An index of four bits. The first eight integers have one sign, and the last eight the other.
    Table(&'static [i8; 16]),
}

/// An array of small integers scattered through a block.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The bits in each integer.
    pub width: usize,
    /// What the bits mean.
    pub coding: Coding,
    /// Where the low and the high bits of integer `i` lie.
    pub pieces: fn(usize) -> [Bits; 2],
}

impl Field {
    /// Integer `index` of this field in `block`.
    #[inline]
    pub fn read(&self, block: &[u8], index: usize) -> i32 {
        let take = |run: Bits| i32::from(block[run.byte] >> run.shift) & ((1 << run.width) - 1);
        let [low, high] = (self.pieces)(index);
        self.integer(take(low) | take(high) << low.width)
    }

    /// The integer that some bits stand for.
    #[inline]
    pub fn integer(&self, stored: i32) -> i32 {
        match self.coding {
            Coding::Offset(zero) => stored - zero,
            Coding::Signed => stored << (32 - self.width) >> (32 - self.width),
            Coding::Table(table) => table[stored as usize].into(),
        }
    }

    /// All integers that the field can hold, in the order of their bits.
    pub fn integers(self) -> impl Iterator<Item = i32> + Clone {
        (0..1 << self.width).map(move |stored| self.integer(stored))
    }

    /// What to add to the integers to make unsigned bytes of them.
    pub const fn zero(&self) -> i32 {
        match self.coding {
            Coding::Offset(zero) => zero,
            Coding::Signed => 1 << (self.width - 1),
            Coding::Table(_) => 128,
        }
    }

    /// Where bit `bit` of integer `index` lies, in bits from the start of the block.
    pub fn locate(&self, index: usize, bit: usize) -> usize {
        let [low, high] = (self.pieces)(index);
        let (run, bit) = if bit < low.width { (low, bit) } else { (high, bit - low.width) };
        run.byte * 8 + run.shift + bit
    }
}

/// How a block's unit is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// As a little-endian f16, to be multiplied by this power of two, which may be negative.
    Half(f32),
    /// As one byte: 128 more than its logarithm.
    PowerOfTwo,
}

impl Unit {
    /// The bits that it takes.
    pub const fn bits(self) -> usize {
        if matches!(self, Self::PowerOfTwo) { 8 } else { 16 }
    }

    /// The unit that some bits stand for.
    #[inline]
    pub fn value(self, stored: u16) -> f32 {
        match self {
            Self::Half(times) => f16::from_bits(stored).to_f32() * times,
            Self::PowerOfTwo => f64::from_bits(u64::from(stored + (1023 - 128)) << 52) as f32,
        }
    }

    /// The bits that come nearest to `value`. A power of two has its magnitude.
    pub fn nearest(self, value: f32) -> u16 {
        match self {
            Self::Half(times) => f16::from_f32(value / times).to_bits(),
            Self::PowerOfTwo => (value.abs().log2().round() + 128.0).min(254.0) as u16,
        }
    }
}

/// One factor a group: a unit for the block, times a small integer for the group.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    /// The offset of the unit.
    pub unit_byte: usize,
    /// How the unit is stored.
    pub unit: Unit,
    /// The groups' integers. Without them, each is 1.
    pub multiples: Option<Field>,
}

impl Factor {
    /// The block's unit.
    #[inline]
    pub fn unit(&self, block: &[u8]) -> f32 {
        let high = if self.unit.bits() > 8 { block[self.unit_byte + 1] } else { 0 };
        self.unit.value(u16::from_le_bytes([block[self.unit_byte], high]))
    }

    /// Gives the block the unit that comes nearest to `value`.
    pub fn set_unit(&self, block: &mut [u8], value: f32) {
        let (stored, bytes) = (self.unit.nearest(value).to_le_bytes(), self.unit.bits() / 8);
        block[self.unit_byte..][..bytes].copy_from_slice(&stored[..bytes]);
    }

    /// The factor of `group`. An f32 holds it exactly.
    #[inline]
    pub fn read(&self, block: &[u8], group: usize) -> f32 {
        let multiple = self.multiples.map_or(1, |field| field.read(block, group));
        self.unit(block) * multiple as f32
    }
}

/// A block format.
#[derive(Clone, Copy, Debug)]
pub struct BlockFormat {
    /// The values in a block.
    pub values: usize,
    /// The bytes in a block.
    pub bytes: usize,
    /// The values that share a scale and a minimum.
    pub group_values: usize,
    /// One code a value.
    pub codes: Field,
    /// What a group's codes are multiplied by.
    pub scale: Factor,
    /// What is then subtracted, if anything.
    pub minimum: Option<Factor>,
}

impl BlockFormat {
    /// Decodes one block into [`values`](Self::values) floats.
    pub fn decode(&self, block: &[u8], values: &mut [f32]) {
        for (group, values) in values.chunks_exact_mut(self.group_values).enumerate() {
            let scale = self.scale.read(block, group);
            let minimum = self.minimum.map_or(0.0, |factor| factor.read(block, group));
            for (i, value) in (group * self.group_values..).zip(values) {
                *value = scale * self.codes.read(block, i) as f32 - minimum;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Encoding, WeightType};

    #[test]
    fn each_description_accounts_for_every_bit_once() {
        for ty in WeightType::ALL {
            let Encoding::Blocks(format) = ty.encoding() else { continue };
            let mut uses = vec![0; format.bytes * 8];
            let mut fields = vec![(format.codes, format.values)];
            for factor in [Some(format.scale), format.minimum].into_iter().flatten() {
                uses[factor.unit_byte * 8..][..factor.unit.bits()]
                    .iter_mut()
                    .for_each(|count| *count += 1);
                fields.extend(factor.multiples.map(|m| (m, format.values / format.group_values)));
            }
            for (field, count) in fields {
                for index in 0..count {
                    (0..field.width).for_each(|bit| uses[field.locate(index, bit)] += 1);
                }
            }
            assert!(uses.iter().all(|&count| count == 1), "{ty}");
        }
    }

    #[test]
    fn a_power_of_two_reaches_both_ends_of_an_f32() {
        let ends = [0, 128, 255].map(|stored| Unit::PowerOfTwo.value(stored));
        assert_eq!(ends, [f32::MIN_POSITIVE / 4.0, 1.0, 2f32.powi(127)]);
    }

    #[test]
    fn a_q4_k_value_in_a_split_group_decodes() {
        let mut block = [0; 144];
        block[..2].copy_from_slice(&f16::from_f32(0.5).to_le_bytes());
        block[2..4].copy_from_slice(&f16::from_f32(0.25).to_le_bytes());
        // Group 5 has scale 0b10_0011 and minimum 0b01_0110; its fourth code is 9.
        (block[5], block[9], block[13], block[16 + 64 + 3]) = (0x80, 0x40, 0x63, 0x90);
        let mut values = [0.0; 256];
        Q4_K.decode(&block, &mut values);
        assert_eq!(values[5 * 32 + 3], 0.5 * 35.0 * 9.0 - 0.25 * 22.0);
    }
}
