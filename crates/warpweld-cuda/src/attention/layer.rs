//! What the stages know of an attention step: its shape when they are built, its memory when they run.

use warpweld_core::plan::{Attention, Pairing};
use warpweld_core::{Error, Result};
use warpweld_ptx::prelude::*;

use super::rope::Rotation;
use super::table::Table;
use super::tile::CHUNK_VALUES;

const HEAD_DIMS: [usize; 4] = [64, 96, 128, 256];

/// The facts that attention's code is specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub(super) kv_heads: u32,
    /// The query heads that share a key head.
    pub(super) group: u32,
    pub(super) dim: u32,
    pub(super) pairing: Pairing,
    pub(super) pairs: u32,
    pub(super) head_norms: bool,
}

impl Shape {
    /// The shape of a step that has passed [`Plan::check`](warpweld_core::Plan::check), or
    /// [`Error::Unsupported`].
    pub fn of(attention: &Attention) -> Result<Self> {
        let Attention { heads, rope, head_norms, .. } = attention;
        let pairs = rope.frequencies.len() as u32;
        if !HEAD_DIMS.contains(&heads.dim) {
            return Err(Error::Unsupported(format!(
                "attention on a GPU takes heads of {HEAD_DIMS:?} values, and this model's have {}",
                heads.dim
            )));
        }
        if rope.pairing == Pairing::Halves && !(2 * pairs).is_multiple_of(CHUNK_VALUES) {
            return Err(Error::Unsupported(format!(
                "rope in halves on a GPU turns a multiple of {CHUNK_VALUES} values, not {}",
                2 * pairs
            )));
        }
        Ok(Self {
            kv_heads: heads.kv as u32,
            group: heads.group() as u32,
            dim: heads.dim as u32,
            pairing: rope.pairing,
            pairs,
            head_norms: head_norms.is_some(),
        })
    }

    /// The chunks in a head.
    pub(super) fn chunks(self) -> u32 {
        self.dim / CHUNK_VALUES
    }

    /// The places of a key head and of its value head among a token's heads of q, k and v.
    pub(super) fn key_and_value(self, kv_head: Val<u32>) -> [Val<u32>; 2] {
        [self.group, self.group + 1].map(|before| kv_head + before * self.kv_heads)
    }

    /// The first value of one of a token's heads of q, k and v.
    pub(super) fn projection(
        self,
        projections: Ptr<Global, f32>,
        token: Val<u32>,
        head: Val<u32>,
    ) -> Ptr<Global, f32> {
        projections + token.mul_wide((self.group + 2) * self.kv_heads * self.dim) + head * self.dim
    }
}

record! {
    /// The memory that one step's stages read.
    pub struct Layer {
        /// The batch.
        table: Table,
        /// One row of q, k and v for each token.
        projections: Address<f32>,
        /// How heads are normalised and rotated.
        rotation: Rotation,
        /// The step's keys and values.
        cache: Address<f16>,
    }
}
