//! The keys or values of one head at 32 positions, laid out as the weights of attention's products.
//!
//! A tile has one square for each slab of the head. In the keys' squares a lane is a position; in the
//! values' a column is. Either way a score's lane is a position, so an 8-bit square's scales are
//! applied to the scores, not to the square.

use std::slice;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, must_cast as cast};
use half::f16;
use half::slice::HalfFloatSliceExt;
use warpweld_core::plan::CacheType;

use super::cache::Side;
use crate::lanes::{self, LANES, Lanes};
use crate::matrix::dense::{self, Square};
use crate::simd::Simd;

const _: () = assert!(CacheType::GROUP_VALUES == LANES);
const LARGEST: f32 = f16::MAX.to_f32_const();

/// A square of bytes, with a scale for each position.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scaled {
    scales: [f16; LANES],
    codes: Square<i8>,
}

pub enum Tile<'a> {
    F16(&'a [Square<f16>]),
    Q8(&'a [Scaled]),
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn new(ty: CacheType, bytes: &'a [u8]) -> Self {
        match ty {
            CacheType::F16 => Self::F16(cast_slice(bytes)),
            CacheType::Q8 => Self::Q8(cast_slice(bytes)),
        }
    }

    /// Sets each row's `scores` to its products with these keys. `queries` are `[slab][row]`.
    #[inline(always)]
    pub fn score<S: Simd>(
        self,
        simd: S,
        queries: &[Lanes],
        scores: &mut [Lanes],
        spare: &mut [Lanes],
    ) {
        match self {
            Self::F16(squares) => dense::product(simd, squares, queries, scores),
            Self::Q8(squares) => {
                lanes::fill(scores, 0.0);
                for (keys, queries) in squares.iter().zip(queries.chunks_exact(spare.len())) {
                    dense::product(simd, slice::from_ref(&keys.codes), queries, spare);
                    let scales = simd.widen_f16(&keys.scales);
                    for (scores, &products) in scores.iter_mut().zip(&*spare) {
                        *scores = cast(simd.mul_add(scales, cast(products), cast(*scores)));
                    }
                }
            }
        }
    }

    /// Adds the first `count` of these values, times each row's `weights`, to `sums`, which are
    /// `[slab][row]`.
    #[inline(always)]
    pub fn blend<S: Simd>(
        self,
        simd: S,
        count: usize,
        weights: &[Lanes],
        sums: &mut [Lanes],
        spare: &mut [Lanes],
    ) {
        let sums = sums.chunks_exact_mut(weights.len());
        match self {
            Self::F16(squares) => {
                for (values, sums) in squares.iter().zip(sums) {
                    dense::multiply(simd, ([&values[..count]], true), weights, sums);
                }
            }
            Self::Q8(squares) => {
                for (values, sums) in squares.iter().zip(sums) {
                    let scales = simd.widen_f16(&values.scales);
                    for (scaled, &weights) in spare.iter_mut().zip(weights) {
                        *scaled = cast(simd.mul(scales, cast(weights)));
                    }
                    dense::multiply(simd, ([&values.codes[..count]], true), spare, sums);
                }
            }
        }
    }
}

/// Stores a key or value in one slot of a tile. What is too large for an f16 becomes the largest one.
#[inline(always)]
pub fn store<S: Simd>(
    simd: S,
    ty: CacheType,
    side: Side,
    tile: &mut [u8],
    slot: usize,
    entry: &[Lanes],
) {
    for (slab, &(mut values)) in entry.iter().enumerate() {
        for value in &mut values {
            *value = value.clamp(-LARGEST, LARGEST);
        }
        match ty {
            CacheType::F16 => {
                let mut halves = [f16::ZERO; LANES];
                halves.convert_from_f32_slice(&values);
                place(side, &mut cast_slice_mut(tile)[slab], slot, halves);
            }
            CacheType::Q8 => {
                let square: &mut Scaled = &mut cast_slice_mut(tile)[slab];
                let scale = lanes::step(simd, &values, 127.0);
                let codes = lanes::multiples(simd, &values, scale);
                square.scales[slot] = f16::from_f32(scale);
                place(side, &mut square.codes, slot, simd.narrow(codes));
            }
        }
    }
}

#[inline(always)]
fn place<E: Copy>(side: Side, square: &mut Square<E>, slot: usize, values: [E; LANES]) {
    match side {
        Side::Values => square[slot] = values,
        Side::Keys => {
            square.iter_mut().zip(values).for_each(|(column, value)| column[slot] = value)
        }
    }
}
