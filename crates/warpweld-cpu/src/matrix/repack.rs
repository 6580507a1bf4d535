//! Turns blocks as files store them into packed ones.
//!
//! Packing only moves bits and flips some. The moves are worked out once from the format's
//! description, merged wherever bits travel together, and then made for 32 rows at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut, from_bytes_mut, must_cast as cast};

use super::layout::{Format, Layout, Word};
use super::strip::Strip;
use super::transpose::transpose;
use crate::lanes::LANES;
use crate::simd::Simd;

/// Bits that go from one word of a stored block to one cell of a packed block.
struct Move {
    from_word: usize,
    rotation: usize,
    mask: u32,
}

/// How one cell is made.
struct Recipe {
    offsets: Range<usize>,
    moves: Vec<Move>,
    /// The bits that are flipped.
    flips: u32,
}

pub struct Repacker {
    layout: Layout,
    recipes: Vec<Recipe>,
}

impl Repacker {
    pub fn new(format: &impl Format) -> Self {
        let (layout, origins) = (format.layout(), format.origins());
        let recipe = |offsets: Range<usize>| {
            let (mut masks, mut flips) = (BTreeMap::<_, u32>::new(), 0);
            for (to, &(from, flipped)) in
                origins[8 * offsets.start..8 * offsets.end].iter().enumerate()
            {
                *masks.entry((from / 32, to.wrapping_sub(from) % 32)).or_default() |= 1 << to;
                flips |= u32::from(flipped) << to;
            }
            let moves = masks.into_iter().map(|((from_word, rotation), mask)| Move {
                from_word,
                rotation,
                mask,
            });
            Recipe { offsets, moves: moves.collect(), flips }
        };
        Self { layout: *layout, recipes: layout.cells().into_iter().map(recipe).collect() }
    }

    /// Packs up to 32 rows. The rest are packed as if their bytes were zero, so their values are.
    #[inline(always)]
    pub fn pack<S: Simd>(&self, simd: S, rows: &[u8], mut strip: Strip<&mut [u8]>) {
        let Layout { slabs, words_offset, slab_words: width, .. } = self.layout;
        let block_bytes = self.layout.block_bytes();
        let (block_words, row_bytes) = (block_bytes.div_ceil(4), strip.slabs / slabs * block_bytes);
        let [mut blocks, mut spare] = [(); 2].map(|()| vec![0u32; LANES * block_words]);
        for index in 0..strip.slabs / slabs {
            blocks[rows.len() / row_bytes * block_words..].fill(0);
            for (words, row) in
                blocks.chunks_exact_mut(block_words).zip(rows.chunks_exact(row_bytes))
            {
                cast_slice_mut(words)[..block_bytes]
                    .copy_from_slice(&row[index * block_bytes..][..block_bytes]);
            }
            let stored = transpose(&mut blocks, &mut spare);
            for Recipe { offsets, moves, flips } in &self.recipes {
                let mut words = simd.splat_word(*flips as i32);
                for &Move { from_word, rotation, mask } in moves {
                    let stored = cast(stored[from_word]);
                    let moved = simd.or(
                        simd.shift_left(stored, rotation),
                        simd.shift_right(stored, (32 - rotation) % 32),
                    );
                    words = simd.xor(words, simd.and(moved, simd.splat_word(mask as i32)));
                }
                let words: Word = cast(words);
                if let Some(word) = offsets.start.checked_sub(words_offset).map(|offset| offset / 4)
                {
                    strip.slab_mut(index * slabs + word / width, width).set(word % width, &[words]);
                    continue;
                }
                let head = &mut strip.head[index * self.layout.head_bytes()..];
                let cell = &mut head[LANES * offsets.start..LANES * offsets.end];
                match offsets.len() {
                    1 => cell.copy_from_slice(&words.map(|word| word as u8)),
                    2 => cell.copy_from_slice(bytes_of(&words.map(|word| word as u16))),
                    _ => *from_bytes_mut(cell) = words,
                }
            }
        }
    }
}
