//! Turns blocks as files store them into packed ones.
//!
//! Packing only moves bits and flips signs. The moves are worked out once from the format's
//! description, merged wherever bits travel together, and then made for 32 rows at a time.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use bytemuck::cast_slice_mut;
use warpweld_core::block::{Coding, Field};

use super::layout::{Format, QUADS};
use crate::lanes::LANES;

/// Bits that go from one word of a stored block to one word of a packed block.
struct Move {
    from_word: usize,
    rotation: u32,
    mask: u32,
}

/// How one packed word is made.
#[derive(Default)]
struct Recipe {
    moves: Vec<Move>,
    /// The sign bits, whose flipping makes two's complement unsigned.
    signs: u32,
}

pub struct Repacker<F> {
    unit_bytes: Vec<usize>,
    recipes: Vec<Recipe>,
    format: PhantomData<F>,
}

impl<F: Format> Repacker<F> {
    pub fn new() -> Self {
        let (layout, format) = (F::LAYOUT, F::LAYOUT.format);
        let mut recipes: Vec<_> = (0..layout.words()).map(|_| Recipe::default()).collect();
        let mut masks = BTreeMap::<_, u32>::new();
        let mut route = |field: &Field, index, bit, to: usize| {
            let from = field.locate(index, bit);
            let rotation = to.wrapping_sub(from) as u32 % 32;
            *masks.entry((to / 32, from / 32, rotation)).or_default() |= 1 << (to % 32);
            if field.coding == Coding::Signed && bit == field.width - 1 {
                recipes[to / 32].signs |= 1 << (to % 32);
            }
        };
        let factors: Vec<_> = [Some(format.scale), format.minimum].into_iter().flatten().collect();
        for (which, factor) in factors.iter().enumerate() {
            let Some(field) = &factor.multiples else { continue };
            for group in 0..format.values / format.group_values {
                let first = layout.multiple_bit(which, group);
                (0..field.width).for_each(|bit| route(field, group, bit, first + bit));
            }
        }
        for index in 0..format.values {
            for bits in [8, 4, 2, 1] {
                let Some(plane) = layout.plane(index / 4 % QUADS, bits) else { continue };
                let word = layout.code_word(index / LANES) + plane.word;
                let first = 32 * word + 8 * (index % 4) + plane.shift;
                (0..bits).for_each(|i| route(&format.codes, index, plane.low_bit + i, first + i));
            }
        }
        for ((to_word, from_word, rotation), mask) in masks {
            recipes[to_word].moves.push(Move { from_word, rotation, mask });
        }
        let unit_bytes = factors.iter().map(|factor| factor.unit_byte).collect();
        Self { unit_bytes, recipes, format: PhantomData }
    }

    /// Packs up to 32 rows. The rest get zero units, so their values are zero.
    #[inline(always)]
    pub fn pack(&self, rows: &[u8], row_bytes: usize, strip: &mut [u8]) {
        let block_bytes = F::LAYOUT.format.bytes;
        let mut stored = vec![[0u32; LANES]; block_bytes.div_ceil(4)];
        for (index, packed) in strip.chunks_exact_mut(LANES * block_bytes).enumerate() {
            for (lane, row) in (0..LANES).zip(rows.chunks_exact(row_bytes)) {
                let (words, rest) = row[index * block_bytes..][..block_bytes].as_chunks();
                for (stored, word) in stored.iter_mut().zip(words) {
                    stored[lane] = u32::from_le_bytes(*word);
                }
                if let &[low, high] = rest {
                    stored[words.len()][lane] = u16::from_le_bytes([low, high]).into();
                }
            }
            let (units, words) = packed.split_at_mut(self.unit_bytes.len() * 2 * LANES);
            for (units, byte) in
                cast_slice_mut::<_, [u16; LANES]>(units).iter_mut().zip(&self.unit_bytes)
            {
                for (unit, word) in units.iter_mut().zip(stored[byte / 4]) {
                    *unit = (word >> (byte % 4 * 8)) as u16;
                }
            }
            for (packed, recipe) in cast_slice_mut(words).iter_mut().zip(&self.recipes) {
                let mut words = [recipe.signs; LANES];
                for &Move { from_word, rotation, mask } in &recipe.moves {
                    for (word, stored) in words.iter_mut().zip(stored[from_word]) {
                        *word ^= stored.rotate_left(rotation) & mask;
                    }
                }
                *packed = words;
            }
        }
    }
}
