//! Turns a file's rows into tiles, on the device.
//!
//! A tile is a permutation of bits, so one kernel serves every type: it builds each word of a tile
//! from a table of *moves*, which is worked out from the [`Layout`].

use warpweld_core::WeightType;
use warpweld_ptx::prelude::*;

use super::layout::{BAND_ROWS, Layout, Source, tile_bytes};
use crate::runtime::KernelSpec;

const THREADS: u32 = 128;
/// The tiles that a thread applies each move to, once it has loaded it.
pub const TILES_AT_ONCE: u32 = 4;

/// Some bits of a halfword in the file, on their way to a word of the tile: the halfword's row, its
/// offset in bytes, a right shift with a left shift in the next byte, and the mask that follows them.
pub type Move = [u32; 4];

/// The moves of each word of a tile.
pub fn moves(ty: WeightType) -> Vec<Vec<Move>> {
    let word = |sources: &[Source]| {
        let mut moves: Vec<Move> = Vec::new();
        for (&Source { row, bit }, to) in sources.iter().zip(0u32..) {
            let from = bit as u32 % 16;
            let shifts = from.saturating_sub(to) | to.saturating_sub(from) << 8;
            let route = [row as u32, bit as u32 / 16 * 2, shifts];
            match moves.iter_mut().find(|other| other[..3] == route) {
                Some(other) => other[3] |= 1 << to,
                None => moves.push([route[0], route[1], route[2], 1 << to]),
            }
        }
        moves
    };
    Layout::of(ty).sources().chunks(32).map(word).collect()
}

record! {
    pub struct RepackArgs {
        /// Whole bands as the file has them, with room for [`TILES_AT_ONCE`] tiles more.
        rows: Address<u8>,
        /// The tiles in a band.
        band_tiles: u32,
        /// All words' moves, and where each word's start. One more entry marks the end.
        moves: Address<u32>,
        first_moves: Address<u32>,
        tiles: Address<u32>,
    }
}

/// The kernel. A thread makes one word of every tile in a band.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Repack(pub WeightType);

impl Repack {
    fn tile_words(&self) -> u32 {
        tile_bytes(self.0) as u32 / 4
    }

    /// The blocks to launch.
    pub fn grid(&self, bands: usize) -> [u32; 3] {
        [bands as u32, self.tile_words().div_ceil(THREADS), 1]
    }
}

impl KernelSpec for Repack {
    type Args = RepackArgs;

    fn build(&self, target: Target) -> Kernel {
        let (tile_words, width_bytes) =
            (self.tile_words(), (tile_bytes(self.0) / BAND_ROWS) as u32);
        let entry = Entry::new(format!("repack_{}", self.0), target, THREADS);
        Kernel::build(entry, |args: RepackArgs<Traced>| {
            let word = block_index(Axis::Y) * THREADS + thread_index();
            let band_words = block_index(Axis::X).mul_wide(args.band_tiles * tile_words);
            let (rows, tiles) = (args.rows + band_words * 4u64, args.tiles + band_words + word);
            when(word.lt(tile_words), || {
                let [first, end] = [word, word + 1].map(|word| (args.first_moves + word).load());
                for_range_rolled(0u32, args.band_tiles, TILES_AT_ONCE, |tile| {
                    let words: [Var<u32>; TILES_AT_ONCE as usize] = Var::array(0u32);
                    for_range_rolled(first, end, 1u32, |index| {
                        let [row, offset, shifts, mask] = (args.moves + index * 4).load_n();
                        let source = rows + ((row * args.band_tiles + tile) * width_bytes + offset);
                        let (right, left) = (shifts % 256, shifts / 256);
                        for (word, i) in words.iter().zip(0u32..) {
                            let bits =
                                (source + i * width_bytes).cast::<u16>().load().cast::<u32>();
                            word.update(|word| (bits >> right << left).and_or(mask, word));
                        }
                    });
                    for (word, i) in words.iter().zip(0u32..) {
                        (tiles + (tile + i) * tile_words)
                            .store_if((tile + i).lt(args.band_tiles), word.get());
                    }
                });
            });
        })
    }
}
