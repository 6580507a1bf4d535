//! The descriptions of the [`Coded`] types.

use super::formats::signed;
use super::{Book, Coded, Codes, Scattered, Signs, books};
use crate::WeightType::{BOOK2, BOOK3_S, BOOK3_XXS, Q3_K};

/// Integers of `WIDTH` bits, `STEP` bits apart from bit `START` on.
const fn spaced<const START: usize, const STEP: usize, const WIDTH: usize>() -> Scattered {
    Scattered { widths: [WIDTH, 0], starts: |i| [START + STEP * i, 0] }
}

/// Integers of `WIDTH` bits, end to end from byte `START` on.
const fn packed<const START: usize, const WIDTH: usize>() -> Scattered {
    Scattered { widths: [WIDTH, 0], starts: |i| [8 * START + WIDTH * i, 0] }
}

/// Indices whose low bytes lie from byte 2 on, and whose other bits lie from byte `START` on.
const fn split<const START: usize, const HIGH: usize>() -> Scattered {
    Scattered { widths: [8, HIGH], starts: |i| [8 * (2 + i), 8 * START + HIGH * i] }
}

/// Four sevens of signs in each of the words that lie `STEP` bytes apart from byte `START` on.
const fn sevens<const START: usize, const STEP: usize>() -> Signs {
    Signs::Own(Scattered {
        widths: [7, 0],
        starts: |i| [8 * (START + i / 4 * STEP) + i % 4 * 7, 0],
    })
}

const fn with_book(bytes: usize, carrier: crate::WeightType, book: Book) -> Coded {
    Coded { bytes, carrier, unit_nibbles: packed::<0, 4>(), codes: Codes::Book(book) }
}

/// Its levels are −8, 0 and 8, moved up by one, or down by a sign.
const IQ1: Book = Book {
    entries: &books::IQ1,
    entry_values: 8,
    indices: Scattered {
        widths: [8, 3],
        starts: |i| [8 * (2 + i), 8 * 34 + i / 4 * 16 + i % 4 * 3],
    },
    signs: Signs::Shared(32, spaced::<{ 8 * 34 + 15 }, 16, 1>()),
    levels: [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
    group_values: 32,
    multiples: spaced::<{ 8 * 34 + 12 }, 16, 3>(),
};

/// 11 bits for each eight values.
pub const IQ1_S: Coded = with_book(50, BOOK2, IQ1);

/// [`IQ1_S`] with more signs and multiples. Its unit fills the gaps between those.
pub const IQ1_M: Coded = Coded {
    bytes: 56,
    carrier: BOOK2,
    unit_nibbles: spaced::<{ 8 * 48 + 12 }, 16, 4>(),
    codes: Codes::Book(Book {
        indices: Scattered { widths: [8, 3], starts: |i| [8 * i, 8 * 32 + 4 * i] },
        signs: Signs::Shared(8, spaced::<{ 8 * 32 + 3 }, 4, 1>()),
        group_values: 16,
        multiples: Scattered { widths: [3, 0], starts: |g| [8 * 48 + g / 4 * 16 + g % 4 * 3, 0] },
        ..IQ1
    }),
};

const IQ2: Book = Book {
    entries: &books::IQ2_XXS,
    entry_values: 8,
    indices: Scattered { widths: [8, 0], starts: |i| [8 * (2 + i / 4 * 8 + i % 4), 0] },
    signs: sevens::<6, 8>(),
    levels: signed([8, 25, 43, 0, 0, 0, 0, 0]),
    group_values: 32,
    multiples: spaced::<{ 8 * 6 + 28 }, 64, 4>(),
};

/// 8 bits and 7 signs for each eight values.
pub const IQ2_XXS: Coded = with_book(66, BOOK2, IQ2);

/// 9 bits and 7 signs for each eight values.
pub const IQ2_XS: Coded = with_book(
    74,
    BOOK2,
    Book {
        entries: &books::IQ2_XS,
        indices: spaced::<16, 16, 9>(),
        signs: Signs::Own(spaced::<{ 16 + 9 }, 16, 7>()),
        group_values: 16,
        multiples: packed::<66, 4>(),
        ..IQ2
    },
);

/// 10 bits and 8 signs for each eight values.
pub const IQ2_S: Coded = with_book(
    82,
    BOOK2,
    Book {
        entries: &books::IQ2_S,
        indices: split::<66, 2>(),
        signs: Signs::Own(packed::<34, 8>()),
        group_values: 16,
        multiples: packed::<74, 4>(),
        ..IQ2
    },
);

/// 8 bits for each four values, and 7 signs for each eight.
pub const IQ3_XXS: Coded = with_book(
    98,
    BOOK3_XXS,
    Book {
        entries: &books::IQ3_XXS,
        entry_values: 4,
        indices: packed::<2, 8>(),
        signs: sevens::<66, 4>(),
        levels: signed([4, 12, 20, 28, 36, 44, 52, 62]),
        group_values: 32,
        multiples: spaced::<{ 8 * 66 + 28 }, 32, 4>(),
    },
);

/// 9 bits and 4 signs for each four values.
pub const IQ3_S: Coded = with_book(
    110,
    BOOK3_S,
    Book {
        entries: &books::IQ3_S,
        entry_values: 4,
        indices: split::<66, 1>(),
        signs: Signs::Own(packed::<74, 8>()),
        levels: signed([1, 3, 5, 7, 9, 11, 13, 15]),
        group_values: 32,
        multiples: packed::<106, 4>(),
    },
);

/// Each byte is a fraction of five digits. The values take the first digits of a run of bytes, then
/// the second, and so on.
pub const TQ1_0: Coded = Coded {
    bytes: 54,
    carrier: Q3_K,
    unit_nibbles: packed::<52, 4>(),
    codes: Codes::Ternary(|block| {
        let mut digits = [0; Coded::VALUES];
        let mut rest = &mut digits[..];
        for (run, places) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
            for place in 0..places {
                let digits;
                (digits, rest) = rest.split_at_mut(run.len());
                for (digit, byte) in digits.iter_mut().zip(run) {
                    *digit = ((u16::from(byte.wrapping_mul(3u8.pow(place))) * 3) >> 8) as u8;
                }
            }
        }
        digits
    }),
};

/// Two bits a value, in the order of [`Q2_K`](super::Q2_K)'s.
pub const TQ2_0: Coded = Coded {
    bytes: 66,
    carrier: Q3_K,
    unit_nibbles: packed::<64, 4>(),
    codes: Codes::Ternary(|block| {
        let mut digits = [0; Coded::VALUES];
        for (run, digits) in digits.chunks_exact_mut(32).enumerate() {
            for (digit, byte) in digits.iter_mut().zip(&block[run / 4 * 32..][..32]) {
                *digit = byte >> (run % 4 * 2) & 3;
            }
        }
        digits
    }),
};
