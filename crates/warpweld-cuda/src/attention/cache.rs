//! The paged cache of one step: `[page][key head][keys, values]`, each a [`Tile`] of 64 rows.
//!
//! Keys are stored rotated, with their values in the order that `rope` gives them. Slots that no
//! sequence has written may hold anything, NaN included, and are never read.

use warpweld_ptx::prelude::*;

use super::tile::Tile;
use super::{Layer, Shape};

/// The positions in a page.
pub const PAGE_TOKENS: u32 = warpweld_core::PAGE_TOKENS as u32;

/// The halves that a page takes.
pub fn page_values(shape: Shape) -> u32 {
    shape.kv_heads * 2 * PAGE_TOKENS * shape.dim
}

/// One key head's part of the cache.
#[derive(Clone, Copy)]
pub struct Cache {
    shape: Shape,
    start: Ptr<Global, f16>,
}

impl Cache {
    pub fn new(shape: Shape, layer: &Layer<Traced>, kv_head: Val<u32>) -> Self {
        Self { shape, start: layer.cache + kv_head * (2 * PAGE_TOKENS * shape.dim) }
    }

    /// A page's keys and its values.
    pub fn page(self, page: Val<u32>) -> [Tile<Global>; 2] {
        let start = self.start + page.mul_wide(page_values(self.shape));
        let keys = Tile { start, dim: self.shape.dim };
        [keys, keys.skip(PAGE_TOKENS)]
    }

    /// The keys and values from `position` on, a multiple of 8 that lies in `page`.
    pub fn from(self, page: Val<u32>, position: Val<u32>) -> [Tile<Global>; 2] {
        self.page(page).map(|tile| tile.skip(position % PAGE_TOKENS))
    }
}
