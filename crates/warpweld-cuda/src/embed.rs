//! The embedding lookup: one row of a packed matrix, as f32.
//!
//! A warp decodes the whole tile and keeps one row of it. That reads 16 times too much, which for one
//! row a token is nothing, and lets tied embeddings share the output's matrix.

use warpweld_core::WeightType;
use warpweld_ptx::prelude::*;

use crate::runtime::KernelSpec;
use crate::stage::{Handoff, Team};
use crate::weights::Matrix;
use crate::weights::layout::{BAND_ROWS, CHUNK_COLUMNS, Layout, tile_bytes, tile_columns};
use crate::weights::tile::{CHUNK_STEPS, Tile};

record! {
    /// The buffers of a lookup.
    pub struct EmbedArgs {
        /// The table.
        table: Matrix,
        /// The batch's token ids.
        tokens: Address<u32>,
        /// One row a token.
        output: Address<f32>,
    }
}

/// The lookup, as a stage and as a kernel with one block a token.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Embed {
    /// The table's type.
    pub ty: WeightType,
    /// The table's width.
    pub columns: u32,
}

impl Embed {
    fn tiles(&self) -> u32 {
        self.columns / tile_columns(self.ty) as u32
    }

    /// Looks up the batch's token number `index`.
    pub fn run(&self, team: Team, handoff: Handoff, args: EmbedArgs<Traced>, index: Val<u32>) {
        let (layout, tile_bytes) = (Layout::of(self.ty), tile_bytes(self.ty) as u32);
        let token = (args.tokens + index).load();
        let band =
            args.table.tiles + (token / BAND_ROWS as u32).mul_wide(self.tiles() * tile_bytes);
        let (keeps, is_lower) = ((team.lane / 4).eq(token % 8), (token % BAND_ROWS as u32).ge(8));
        let output = args.output + index.mul_wide(self.columns) + team.lane % 4 * 2;
        handoff.wait();
        for_range_rolled(team.warp, self.tiles(), team.warps(), |number| {
            let tile =
                Tile::open(&layout, args.table, band.read_only() + number * tile_bytes, team.lane);
            let output = output + number * tile_columns(self.ty) as u32;
            for index in 0..layout.chunks() {
                let chunk = tile.chunk(index as u32);
                let pairs: Vec<_> = (0..CHUNK_STEPS).flat_map(|step| chunk.step(step)).collect();
                for (eighth, rows) in pairs.chunks(2).enumerate() {
                    let values = select(is_lower, rows[1], rows[0])
                        .halves()
                        .map(|value| value.cast::<f32>() * args.table.unit);
                    handoff.write(keeps, output + (index * CHUNK_COLUMNS + eighth * 8), values);
                }
            }
        });
    }
}

impl KernelSpec for Embed {
    type Args = EmbedArgs;

    fn build(&self, target: Target) -> Kernel {
        let warps = self.tiles().min(16);
        let entry = Entry::new(format!("embed_{}", self.ty), target, warps * WARP_LANES);
        Kernel::build(entry, |args: EmbedArgs<Traced>| {
            launch_dependents();
            self.run(Team::first(warps), Handoff::Launch, args, block_index(Axis::X));
        })
    }
}
