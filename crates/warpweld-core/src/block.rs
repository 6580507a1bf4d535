//! The quantised block formats of GGUF, each described once, as data.
//!
//! Value `i` of a block, in group `g`, is `unit · scale[g] · code[i] − minimum_unit · minimum[g]`.
//! A description says where each of those numbers' bits lie. The reference decoder and each back
//! end's repacking are derived from it.

use half::f16;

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

const fn bits(byte: usize, shift: usize, width: usize) -> Bits {
    Bits { byte, shift, width }
}

const NONE: Bits = bits(0, 0, 0);

/// How stored bits stand for an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// The bits as an unsigned number, less this offset.
    Offset(i32),
    /// Two's complement.
    Signed,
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
        let stored = take(low) | take(high) << low.width;
        match self.coding {
            Coding::Offset(zero) => stored - zero,
            Coding::Signed => stored << (32 - self.width) >> (32 - self.width),
        }
    }

    /// What to add to the integers so that the least is zero.
    pub fn zero(&self) -> i32 {
        match self.coding {
            Coding::Offset(zero) => zero,
            Coding::Signed => 1 << (self.width - 1),
        }
    }

    /// Where bit `bit` of integer `index` lies, in bits from the start of the block.
    pub fn locate(&self, index: usize, bit: usize) -> usize {
        let [low, high] = (self.pieces)(index);
        let (run, bit) = if bit < low.width { (low, bit) } else { (high, bit - low.width) };
        run.byte * 8 + run.shift + bit
    }
}

/// One factor a group: an f16 unit for the block, times a small integer for the group.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    /// The offset of the little-endian f16 unit.
    pub unit_byte: usize,
    /// The groups' integers. Without them, each is 1.
    pub multiples: Option<Field>,
}

impl Factor {
    /// The block's unit.
    #[inline]
    pub fn unit(&self, block: &[u8]) -> f16 {
        f16::from_le_bytes([block[self.unit_byte], block[self.unit_byte + 1]])
    }

    /// The factor of `group`. An f32 holds it exactly.
    #[inline]
    pub fn read(&self, block: &[u8], group: usize) -> f32 {
        let multiple = self.multiples.map_or(1, |field| field.read(block, group));
        self.unit(block).to_f32() * multiple as f32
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

/// Nibble `i` of a run that fills the low halves of `span` bytes, then their high halves, and so on.
const fn nibble(start: usize, span: usize, i: usize) -> Bits {
    bits(start + i / (2 * span) * span + i % span, i / span % 2 * 4, 4)
}

/// 8-bit codes in blocks of 32.
pub const Q8_0: BlockFormat = BlockFormat {
    values: 32,
    bytes: 34,
    group_values: 32,
    codes: Field { width: 8, coding: Coding::Signed, pieces: |i| [bits(2 + i, 0, 8), NONE] },
    scale: Factor { unit_byte: 0, multiples: None },
    minimum: None,
};

/// 4-bit codes in blocks of 32.
pub const Q4_0: BlockFormat = BlockFormat {
    bytes: 18,
    codes: Field { width: 4, coding: Coding::Offset(8), pieces: |i| [nibble(2, 16, i), NONE] },
    ..Q8_0
};

/// 5-bit codes in blocks of 32.
pub const Q5_0: BlockFormat = BlockFormat {
    bytes: 22,
    codes: Field {
        width: 5,
        coding: Coding::Offset(16),
        pieces: |i| [nibble(6, 16, i), bits(2 + i / 8, i % 8, 1)],
    },
    ..Q8_0
};

/// 4-bit codes in blocks of 256, with a 6-bit scale and minimum for each 32.
pub const Q4_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 144,
    group_values: 32,
    codes: Field { width: 4, coding: Coding::Offset(0), pieces: |i| [nibble(16, 32, i), NONE] },
    scale: Factor {
        unit_byte: 0,
        multiples: Some(Field {
            width: 6,
            coding: Coding::Offset(0),
            pieces: |g| match g {
                0..4 => [bits(4 + g, 0, 6), NONE],
                _ => [bits(8 + g, 0, 4), bits(g, 6, 2)],
            },
        }),
    },
    minimum: Some(Factor {
        unit_byte: 2,
        multiples: Some(Field {
            width: 6,
            coding: Coding::Offset(0),
            pieces: |g| match g {
                0..4 => [bits(8 + g, 0, 6), NONE],
                _ => [bits(8 + g, 4, 4), bits(4 + g, 6, 2)],
            },
        }),
    }),
};

/// [`Q4_K`] with a fifth bit for each code.
pub const Q5_K: BlockFormat = BlockFormat {
    bytes: 176,
    codes: Field {
        width: 5,
        coding: Coding::Offset(0),
        pieces: |i| [nibble(48, 32, i), bits(16 + i % 32, i / 32, 1)],
    },
    ..Q4_K
};

/// 6-bit codes in blocks of 256, with a signed 8-bit scale for each 16.
pub const Q6_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 210,
    group_values: 16,
    codes: Field {
        width: 6,
        coding: Coding::Offset(32),
        pieces: |i| [nibble(0, 64, i), bits(128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2)],
    },
    scale: Factor {
        unit_byte: 208,
        multiples: Some(Field {
            width: 8,
            coding: Coding::Signed,
            pieces: |g| [bits(192 + g, 0, 8), NONE],
        }),
    },
    minimum: None,
};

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
                uses[factor.unit_byte * 8..][..16].iter_mut().for_each(|count| *count += 1);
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
