//! Ternary types, which are packed as a described format of two bits a value.

use warpweld_core::block::{Bits, BlockFormat, Coded, Coding, Digits, Factor, Field, Q8_0};

/// The bytes of codes in a block. Each holds four that lie this far apart.
const CODE_BYTES: usize = Coded::VALUES / 4;

pub const FORMAT: BlockFormat = BlockFormat {
    values: Coded::VALUES,
    bytes: CODE_BYTES + 2,
    codes: Field {
        width: 2,
        coding: Coding::Offset(1),
        pieces: |i| {
            let low = Bits { byte: i % CODE_BYTES, shift: i / CODE_BYTES * 2, width: 2 };
            [low, Bits { width: 0, ..low }]
        },
    },
    scale: Factor { unit_byte: CODE_BYTES, ..Q8_0.scale },
    ..Q8_0
};

/// The blocks of [`FORMAT`] that have the values of `blocks`.
pub fn rewrite(coded: &Coded, digits: Digits, blocks: &[u8]) -> Vec<u8> {
    let mut rewritten = Vec::with_capacity(blocks.len() / coded.bytes * FORMAT.bytes);
    for block in blocks.chunks_exact(coded.bytes) {
        let [a, b, c, d]: [[u8; CODE_BYTES]; 4] = bytemuck::must_cast(digits(block));
        rewritten.extend((0..CODE_BYTES).map(|i| a[i] | b[i] << 2 | c[i] << 4 | d[i] << 6));
        rewritten.extend(coded.unit_bits(block).to_le_bytes());
    }
    rewritten
}
