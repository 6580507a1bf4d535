//! Matrices on the device: in the engine's tiles, or row by row if they are f32.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use warpweld_core::op::{DType, Layout, Opaque, Shape};
use warpweld_core::{Result, Weight, WeightType};

use super::{Choice, Request};
use crate::ops::lookup;
use crate::ops::view::View;
use crate::runtime::{Buffer, Gpu};
use crate::weights::layout::tile_columns;
use crate::weights::{Matrix, Packer, packed_bytes};

/// One matrix.
pub struct Packed {
    pub handle: Matrix,
    /// The matrix, if it is f32.
    pub plain: Option<View>,
    /// The [`lookup::pieces`] of its type.
    pub pieces: Buffer<u16>,
    pub(super) choices: Mutex<HashMap<Request, (Choice, usize)>>,
    _pool: Buffer<u8>,
}

pub fn pack(gpu: &Gpu, weights: &[Weight]) -> Result<Vec<Opaque>> {
    let weights: Vec<Weight> =
        weights.iter().map(|weight| pad(&weight.carried())).collect::<Result<_>>()?;
    let is_plain = |weight: &Weight| weight.ty() == WeightType::F32;
    let room = |weight: &Weight| packed_bytes(weight).next_multiple_of(256);
    let pool = gpu.allocate::<u8>(weights.iter().map(room).sum())?;
    let mut packer = Packer::new(gpu, weights.iter().filter(|weight| !is_plain(weight)))?;
    let types: BTreeSet<_> = weights.iter().map(Weight::ty).collect();
    let table = |ty| Ok((ty, gpu.upload(lookup::pieces(ty).as_flattened())?));
    let tables: HashMap<_, _> = types.into_iter().map(table).collect::<Result<_>>()?;
    let (mut offset, mut packed) = (0, Vec::<Opaque>::new());
    for weight in &weights {
        let (start, mut plain) = (pool.address() + offset, None);
        let mut handle = Matrix { tiles: start, ..Default::default() };
        if is_plain(weight) {
            let layout = Layout::dense(Shape::new(&[weight.rows(), weight.columns()])?);
            plain = Some(View { address: start.get(), dtype: DType::F32, layout });
            pool.upload(offset, weight.bytes())?;
        } else {
            handle = packer.pack(&[weight], start, &|_| ())?;
        }
        let (pieces, choices) = (tables[&weight.ty()].clone(), Mutex::default());
        packed.push(Box::new(Packed { handle, plain, pieces, choices, _pool: pool.clone() }));
        offset += room(weight);
    }
    // Products read their weights without waiting for the launch before them.
    gpu.synchronize().map(|()| packed)
}

/// Fills the rows up to whole tiles. In every type, bytes of zero are values of zero.
fn pad(weight: &Weight) -> Result<Weight> {
    let (ty, columns) = (weight.ty(), weight.columns().next_multiple_of(tile_columns(weight.ty())));
    if columns == weight.columns() || ty == WeightType::F32 {
        return Ok(weight.clone());
    }
    let row_bytes = columns / ty.block_values() * ty.block_bytes();
    let mut bytes = vec![0; weight.rows() * row_bytes];
    for (padded, row) in bytes.chunks_mut(row_bytes).zip(weight.bytes().chunks(weight.row_bytes()))
    {
        padded[..row.len()].copy_from_slice(row);
    }
    Weight::new(ty, weight.rows(), columns, bytes.into())
}
