//! Brings matrices to the device, a slice at a time, and packs them there. A coded type is
//! rewritten on the way, as its carrier.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use warpweld_core::{Encoding, Progress, Result, Weight, WeightType};
use warpweld_ptx::Address;

use super::Matrix;
use super::layout::{BAND_ROWS, tile_bytes, tile_columns};
use super::repack::{self, Repack, RepackArgs, TILES_AT_ONCE};
use super::survey::Survey;
use crate::runtime::{Buffer, Gpu};

/// The most bytes that are on the device as the file has them, unless one band is larger.
const SLICE_BYTES: usize = 128 << 20;

/// The bytes that `weight` takes once it is packed: its carrier's, with the last band filled up.
pub fn packed_bytes(weight: &Weight) -> usize {
    weight.rows().div_ceil(BAND_ROWS) * band_bytes(weight)
}

/// The working memory for packing. It is freed once a model is loaded.
pub struct Packer {
    gpu: Gpu,
    slice: Buffer<u8>,
    survey: Survey,
    /// For each type, its moves and the index of each word's first.
    tables: HashMap<WeightType, [Buffer<u32>; 2]>,
}

impl Packer {
    /// The device memory that a packer for `weights` takes.
    pub fn bytes<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> usize {
        let bytes = |weight: &Weight| {
            let bands = (SLICE_BYTES / band_bytes(weight)).max(1);
            packed_bytes(weight).min(bands * band_bytes(weight))
                + overhang_bytes(weight.ty().carrier())
        };
        weights.into_iter().map(bytes).max().unwrap_or(0)
    }

    /// A packer that can take any of `weights`.
    pub fn new<'a>(
        gpu: &Gpu,
        weights: impl IntoIterator<Item = &'a Weight> + Clone,
    ) -> Result<Self> {
        gpu.compile_all(weights.clone().into_iter().map(|weight| Repack(weight.ty().carrier())))?;
        Ok(Self {
            gpu: gpu.clone(),
            slice: gpu.zeros(Self::bytes(weights))?,
            survey: Survey::new(gpu)?,
            tables: HashMap::new(),
        })
    }

    /// Packs a `stack` of weights as one matrix, into their [`packed_bytes`] at `tiles`.
    ///
    /// They have one carrier and width, their rows are whole tiles, and all but the last are whole bands.
    /// The rows that fill up the last band are arbitrary. Small weights go to the device together.
    pub fn pack(
        &mut self,
        stack: &[&Weight],
        tiles: Address<u8>,
        progress: Progress,
    ) -> Result<Matrix> {
        if stack.iter().any(|weight| weight.ty() != weight.ty().carrier()) {
            let carried = Vec::from_iter(stack.iter().map(|weight| weight.carried()));
            let matrix = self.pack(&Vec::from_iter(&carried), tiles, &|_| {})?;
            progress(stack.iter().map(|weight| weight.bytes().len() as u64).sum());
            return Ok(matrix);
        }
        let (ty, band_bytes, spec) = (stack[0].ty(), band_bytes(stack[0]), Repack(stack[0].ty()));
        let [moves, first_moves] = match self.tables.entry(ty) {
            Entry::Occupied(table) => table.into_mut(),
            Entry::Vacant(place) => place.insert(upload_moves(&self.gpu, ty)?),
        };
        let (mut to, mut scale) = (tiles, 0f32);
        for pieces in
            slices(stack, (self.slice.len() - overhang_bytes(ty)) / band_bytes * band_bytes)
        {
            let bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
            self.slice.upload_pieces(0, &pieces)?;
            let args = RepackArgs {
                rows: self.slice.address(),
                band_tiles: (stack[0].columns() / tile_columns(ty)) as u32,
                moves: moves.address(),
                first_moves: first_moves.address(),
                tiles: to.cast(),
            };
            self.gpu.run([self
                .gpu
                .compile(&spec)?
                .launch(spec.grid(bytes.div_ceil(band_bytes)), &args)])?;
            if let Encoding::Blocks(format) = ty.encoding() {
                scale = scale.max(self.survey.largest_scale(&self.gpu, format, args.rows, bytes)?);
            }
            progress(bytes as u64);
            to = to + bytes;
        }
        Ok(Matrix::new(tiles, scale))
    }
}

fn band_bytes(weight: &Weight) -> usize {
    let ty = weight.ty().carrier();
    BAND_ROWS * (weight.columns() / ty.block_values()) * ty.block_bytes()
}

/// How far past the last band the repacking may read.
fn overhang_bytes(ty: WeightType) -> usize {
    TILES_AT_ONCE as usize * tile_bytes(ty) / BAND_ROWS
}

/// Cuts a stack's bytes into slices of `slice_bytes`, each made of pieces of its weights.
fn slices<'a>(stack: &[&'a Weight], slice_bytes: usize) -> Vec<Vec<&'a [u8]>> {
    let (mut slices, mut pieces, mut room) = (Vec::new(), Vec::new(), slice_bytes);
    for mut rest in stack.iter().map(|weight| &weight.bytes()[..]) {
        while let Some(piece) =
            rest.split_off(..room.min(rest.len())).filter(|piece| !piece.is_empty())
        {
            pieces.push(piece);
            room -= piece.len();
            if room == 0 {
                slices.push(std::mem::take(&mut pieces));
                room = slice_bytes;
            }
        }
    }
    slices.extend((!pieces.is_empty()).then_some(pieces));
    slices
}

fn upload_moves(gpu: &Gpu, ty: WeightType) -> Result<[Buffer<u32>; 2]> {
    let words = repack::moves(ty);
    let mut first_moves = vec![0];
    for moves in &words {
        first_moves.push(first_moves[first_moves.len() - 1] + moves.len() as u32);
    }
    Ok([gpu.upload(words.concat().as_flattened())?, gpu.upload(&first_moves)?])
}

#[cfg(test)]
mod tests {
    use warpweld_core::synthetic::Random;
    use warpweld_ptx::Target;
    use warpweld_ptx::sim::Settings;

    use super::*;

    /// The tiles and the unit of `stack`, from a packer whose slice holds `largest`.
    fn pack(stack: &[&Weight], largest: &Weight) -> (Vec<u8>, f32) {
        let gpu = Gpu::simulated(Settings::for_target(Target::Sm80));
        let tiles = gpu.zeros(stack.iter().map(|weight| packed_bytes(weight)).sum()).unwrap();
        let matrix = Packer::new(&gpu, [largest]).unwrap().pack(stack, tiles.address(), &|_| ());
        (tiles.download().unwrap(), matrix.unwrap().unit)
    }

    #[test]
    fn a_stack_is_packed_like_one_weight_wherever_its_slices_end() {
        let mut random = Random::new(1);
        let weights = [16, 48, 16, 16, 32].map(|rows| random.matrix(WeightType::Q2_K, rows, 256));
        let bytes = weights.iter().flat_map(|weight| weight.bytes().clone()).collect();
        let whole = Weight::new(WeightType::Q2_K, 128, 256, bytes).unwrap();
        assert!(pack(&weights.each_ref(), &weights[1]) == pack(&[&whole], &whole));
    }

    #[test]
    fn the_unit_follows_the_largest_finite_scale() {
        for (ty, ignored) in [(WeightType::Q8_0, f32::INFINITY), (WeightType::MXFP4, 0.0)] {
            let Encoding::Blocks(format) = ty.encoding() else { unreachable!() };
            let mut bytes = vec![0; 3000 * 2 * format.bytes];
            format.scale.set_unit(&mut bytes[5999 * format.bytes..], -4.0);
            format.scale.set_unit(&mut bytes[77 * format.bytes..], ignored);
            let weight = Weight::new(ty, 3000, 64, bytes.into()).unwrap();
            assert_eq!(pack(&[&weight], &weight).1, 2048.0, "{ty}");
        }
    }
}
