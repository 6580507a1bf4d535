//! The descriptions.

use super::{Bits, BlockFormat, Coding, Factor, Field, Unit};

const fn bits(byte: usize, shift: usize, width: usize) -> Bits {
    Bits { byte, shift, width }
}

const NONE: Bits = bits(0, 0, 0);

const fn half(unit_byte: usize, multiples: Option<Field>) -> Factor {
    Factor { unit_byte, unit: Unit::Half(1.0), multiples }
}

/// Pair of bits `i` of a run that fills the lowest two bits of 32 bytes, then the next two, and so on.
const fn crumb(start: usize, i: usize) -> Bits {
    bits(start + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2)
}

/// Nibble `i` of a run that fills the low halves of `span` bytes, then their high halves, and so on.
const fn nibble(start: usize, span: usize, i: usize) -> Bits {
    bits(start + i / (2 * span) * span + i % span, i / span % 2 * 4, 4)
}

/// The table of a sign bit over three bits that pick a magnitude.
pub(super) const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let [a, b, c, d, e, f, g, h] = magnitudes;
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

/// 8-bit codes in blocks of 32.
pub const Q8_0: BlockFormat = BlockFormat {
    values: 32,
    bytes: 34,
    group_values: 32,
    codes: Field { width: 8, coding: Coding::Signed, pieces: |i| [bits(2 + i, 0, 8), NONE] },
    scale: half(0, None),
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

/// 4-bit codes in blocks of 32, with a minimum that the file stores negated.
pub const Q4_1: BlockFormat = BlockFormat {
    bytes: 20,
    codes: Field { width: 4, coding: Coding::Offset(0), pieces: |i| [nibble(4, 16, i), NONE] },
    minimum: Some(Factor { unit_byte: 2, unit: Unit::Half(-1.0), multiples: None }),
    ..Q8_0
};

/// [`Q4_1`] with a fifth bit for each code.
pub const Q5_1: BlockFormat = BlockFormat {
    bytes: 24,
    codes: Field {
        width: 5,
        coding: Coding::Offset(0),
        pieces: |i| [nibble(8, 16, i), bits(4 + i / 8, i % 8, 1)],
    },
    ..Q4_1
};

/// 2-bit codes in blocks of 256, with a 4-bit scale and minimum for each 16.
pub const Q2_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 84,
    group_values: 16,
    codes: Field { width: 2, coding: Coding::Offset(0), pieces: |i| [crumb(16, i), NONE] },
    scale: half(
        80,
        Some(Field { width: 4, coding: Coding::Offset(0), pieces: |g| [bits(g, 0, 4), NONE] }),
    ),
    minimum: Some(half(
        82,
        Some(Field { width: 4, coding: Coding::Offset(0), pieces: |g| [bits(g, 4, 4), NONE] }),
    )),
};

/// Sixteen signed 6-bit scales, from byte `START` on.
const fn sixteen_scales<const START: usize>() -> Option<Field> {
    Some(Field {
        width: 6,
        coding: Coding::Offset(32),
        pieces: |g| [nibble(START, 8, g), bits(START + 8 + g % 4, g / 4 * 2, 2)],
    })
}

/// 3-bit codes in blocks of 256, with a signed 6-bit scale for each 16.
pub const Q3_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 110,
    group_values: 16,
    codes: Field {
        width: 3,
        coding: Coding::Offset(4),
        pieces: |i| [crumb(32, i), bits(i % 32, i / 32, 1)],
    },
    scale: half(108, sixteen_scales::<96>()),
    minimum: None,
};

/// 4-bit codes in blocks of 256, with a 6-bit scale and minimum for each 32.
pub const Q4_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 144,
    group_values: 32,
    codes: Field { width: 4, coding: Coding::Offset(0), pieces: |i| [nibble(16, 32, i), NONE] },
    scale: half(
        0,
        Some(Field {
            width: 6,
            coding: Coding::Offset(0),
            pieces: |g| match g {
                0..4 => [bits(4 + g, 0, 6), NONE],
                _ => [bits(8 + g, 0, 4), bits(g, 6, 2)],
            },
        }),
    ),
    minimum: Some(half(
        2,
        Some(Field {
            width: 6,
            coding: Coding::Offset(0),
            pieces: |g| match g {
                0..4 => [bits(8 + g, 0, 6), NONE],
                _ => [bits(8 + g, 4, 4), bits(4 + g, 6, 2)],
            },
        }),
    )),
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
        pieces: |i| [nibble(0, 64, i), crumb(128, i)],
    },
    scale: half(
        208,
        Some(Field { width: 8, coding: Coding::Signed, pieces: |g| [bits(192 + g, 0, 8), NONE] }),
    ),
    minimum: None,
};

/// [`Q4_0`] with levels that lie closer together near zero.
pub const IQ4_NL: BlockFormat = BlockFormat {
    codes: Field {
        coding: Coding::Table(&[
            -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
        ]),
        ..Q4_0.codes
    },
    ..Q4_0
};

/// The levels of [`IQ4_NL`] in blocks of 256, with a signed 6-bit scale for each 32.
pub const IQ4_XS: BlockFormat = BlockFormat {
    values: 256,
    bytes: 136,
    group_values: 32,
    codes: Field { pieces: |i| [nibble(8, 16, i), NONE], ..IQ4_NL.codes },
    scale: half(
        0,
        Some(Field {
            width: 6,
            coding: Coding::Offset(32),
            pieces: |g| [nibble(4, 1, g), bits(2 + g / 4, g % 4 * 2, 2)],
        }),
    ),
    minimum: None,
};

/// 4-bit floats in blocks of 32, with a power of two for a scale. The table has them doubled.
pub const MXFP4: BlockFormat = BlockFormat {
    bytes: 17,
    codes: Field {
        width: 4,
        coding: Coding::Table(&signed([0, 1, 2, 3, 4, 6, 8, 12])),
        pieces: |i| [nibble(1, 16, i), NONE],
    },
    scale: Factor { unit_byte: 0, unit: Unit::PowerOfTwo, multiples: None },
    ..Q8_0
};

/// The carrier of IQ3_S: [`IQ4_XS`] with that type's levels.
pub const BOOK3_S: BlockFormat = BlockFormat {
    codes: Field { coding: Coding::Table(&signed([1, 3, 5, 7, 9, 11, 13, 15])), ..IQ4_XS.codes },
    ..IQ4_XS
};

/// The carrier of IQ3_XXS.
pub const BOOK3_XXS: BlockFormat = BlockFormat {
    codes: Field {
        coding: Coding::Table(&signed([4, 12, 20, 28, 36, 44, 52, 62])),
        ..IQ4_XS.codes
    },
    scale: Factor { unit: Unit::Half(0.25), ..IQ4_XS.scale },
    ..IQ4_XS
};

/// The carrier of the IQ1 types, whose levels are 1, 7 and 9, and of the IQ2 types.
pub const BOOK2: BlockFormat = BlockFormat {
    values: 256,
    bytes: 142,
    group_values: 16,
    codes: Field {
        width: 4,
        coding: Coding::Table(&signed([0, 1, 7, 8, 9, 25, 43, 43])),
        pieces: |i| [nibble(0, 16, i), NONE],
    },
    scale: Factor { unit_byte: 140, unit: Unit::Half(0.125), multiples: sixteen_scales::<128>() },
    minimum: None,
};
