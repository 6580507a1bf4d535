//! Brings matrices to the device, a slice at a time, and packs them there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use warpweld_core::{Progress, Result, Weight, WeightType};
use warpweld_ptx::Address;

use super::Matrix;
use super::layout::{BAND_ROWS, tile_bytes, tile_columns};
use super::repack::{self, Repack, RepackArgs, TILES_AT_ONCE};
use crate::runtime::{Buffer, Gpu};

/// The most bytes that are on the device as the file has them, unless one band is larger.
const SLICE_BYTES: usize = 128 << 20;

/// The bytes that `weight` takes once it is packed: its own, with the last band filled up.
pub fn packed_bytes(weight: &Weight) -> usize {
    weight.rows().next_multiple_of(BAND_ROWS) * weight.row_bytes()
}

/// The working memory for packing. It is freed once a model is loaded.
pub struct Packer {
    gpu: Gpu,
    slice: Buffer<u8>,
    /// For each type, its moves and the index of each word's first.
    tables: HashMap<WeightType, [Buffer<u32>; 2]>,
}

impl Packer {
    /// The device memory that a packer for `weights` takes.
    pub fn bytes<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> usize {
        let bytes = |weight: &Weight| {
            let overhang = TILES_AT_ONCE as usize * tile_bytes(weight.ty()) / BAND_ROWS;
            packed_bytes(weight).min(slice_rows(weight) * weight.row_bytes()) + overhang
        };
        weights.into_iter().map(bytes).max().unwrap_or(0)
    }

    /// A packer that can take any of `weights`.
    pub fn new<'a>(
        gpu: &Gpu,
        weights: impl IntoIterator<Item = &'a Weight> + Clone,
    ) -> Result<Self> {
        gpu.compile_all(weights.clone().into_iter().map(|weight| Repack(weight.ty())))?;
        Ok(Self {
            gpu: gpu.clone(),
            slice: gpu.zeros(Self::bytes(weights))?,
            tables: HashMap::new(),
        })
    }

    /// Queues packing a `stack` of weights as one matrix, into their [`packed_bytes`] at `tiles`.
    ///
    /// They have one type and width, their rows are whole tiles, and all but the last are whole bands.
    /// The rows that fill up the last band are arbitrary.
    pub fn pack(
        &mut self,
        stack: &[&Weight],
        tiles: Address<u8>,
        progress: Progress,
    ) -> Result<Matrix> {
        let mut to = tiles;
        for weight in stack {
            self.pack_rows(weight, to, progress)?;
            to = to + packed_bytes(weight);
        }
        Ok(Matrix::new(stack, tiles))
    }

    fn pack_rows(&mut self, weight: &Weight, to: Address<u8>, progress: Progress) -> Result<()> {
        let spec = Repack(weight.ty());
        let [moves, first_moves] = match self.tables.entry(weight.ty()) {
            Entry::Occupied(table) => table.into_mut(),
            Entry::Vacant(place) => place.insert(upload_moves(&self.gpu, weight.ty())?),
        };
        let slice_bytes = slice_rows(weight) * weight.row_bytes();
        for (index, bytes) in weight.bytes().chunks(slice_bytes).enumerate() {
            self.slice.upload(0, bytes)?;
            let args = RepackArgs {
                rows: self.slice.address(),
                band_tiles: (weight.columns() / tile_columns(weight.ty())) as u32,
                moves: moves.address(),
                first_moves: first_moves.address(),
                tiles: (to + index * slice_bytes).cast(),
            };
            let grid = spec.grid(bytes.len().div_ceil(BAND_ROWS * weight.row_bytes()));
            self.gpu.run([self.gpu.compile(&spec)?.launch(grid, &args)])?;
            progress(bytes.len() as u64);
        }
        Ok(())
    }
}

fn slice_rows(weight: &Weight) -> usize {
    (SLICE_BYTES / (BAND_ROWS * weight.row_bytes())).max(1) * BAND_ROWS
}

fn upload_moves(gpu: &Gpu, ty: WeightType) -> Result<[Buffer<u32>; 2]> {
    let words = repack::moves(ty);
    let mut first_moves = vec![0];
    for moves in &words {
        first_moves.push(first_moves[first_moves.len() - 1] + moves.len() as u32);
    }
    Ok([gpu.upload(words.concat().as_flattened())?, gpu.upload(&first_moves)?])
}
