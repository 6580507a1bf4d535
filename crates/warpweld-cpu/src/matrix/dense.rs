//! Products of floats, for dense weights and for attention.
//!
//! A strip is stored column by column. Each column is widened to f32 in registers and meets a tile
//! of tokens, so one token is limited by memory and many by the rate of multiply-adds.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, must_cast as cast, pod_read_unaligned};
use half::{bf16, f16};

use super::strip::{STREAMS, Sizes, Strip};
use super::transpose::transpose;
use super::{Codec, prefetch_after, prefetches};
use crate::input::{Forms, Operand};
use crate::lanes::{LANES, Lanes};
use crate::simd::{Level, Simd, for_tiles};

/// One slab of one strip, as `[column][row]`.
pub type Square<E> = [[E; LANES]; LANES];

/// A cell of a slab of weights: a quarter of its columns.
type Quarter<E> = [[E; LANES]; LANES / STREAMS];

/// The first columns of a square, in equal runs, and whether to fetch what lies after those.
pub type Columns<'a, E, const RUNS: usize> = ([&'a [[E; LANES]]; RUNS], bool);

/// What weights, keys or values are stored as.
pub trait Element: Pod + Send + Sync {
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn widen<S: Simd>(_: S, values: &Lanes) -> S::Floats {
        cast(*values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.widen_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.widen_bf16(values)
    }
}

impl Element for i8 {
    #[inline(always)]
    fn widen<S: Simd>(_: S, values: &[Self; LANES]) -> S::Floats {
        let mut floats = [0.0; LANES];
        for (float, &value) in floats.iter_mut().zip(values) {
            *float = f32::from(value);
        }
        cast(floats)
    }
}

/// One slab of a row as a file stores it, padded with zeros.
#[inline(always)]
pub fn read_slab<E: Element>(row: &[u8], slab: usize) -> [E; LANES] {
    let rest = &row[slab * size_of::<[E; LANES]>()..];
    match rest.get(..size_of::<[E; LANES]>()) {
        Some(whole) => pod_read_unaligned(whole),
        None => {
            let mut values = [E::zeroed(); LANES];
            cast_slice_mut(&mut values)[..rest.len()].copy_from_slice(rest);
            values
        }
    }
}

/// `sums[token] += Σ columns[c] · inputs[token][c]`, over at most 32 columns.
pub fn multiply<S: Simd, E: Element, const RUNS: usize>(
    simd: S,
    columns: Columns<E, RUNS>,
    inputs: &[Lanes],
    sums: &mut [Lanes],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            for_tiles!(S::FLOAT_TILE_TOKENS, (first, sums) => {
                store::<S, _>(tile(simd, columns, &inputs[first..], load(simd, sums)), sums);
            });
        },
    );
}

/// Sets `sums` to the product of a short strip with `inputs`, which are `[slab][token]`. They stay
/// in registers from slab to slab.
pub fn product<S: Simd, E: Element>(
    simd: S,
    strip: &[Square<E>],
    inputs: &[Lanes],
    sums: &mut [Lanes],
) {
    let tokens = sums.len();
    simd.vectorize(
        #[inline(always)]
        || {
            for_tiles!(S::FLOAT_TILE_TOKENS, (first, sums) => {
                let mut registers = [simd.splat(0.0); _];
                for (slab, square) in strip.iter().enumerate() {
                    registers = tile(simd, ([square], true), &inputs[slab * tokens + first..], registers);
                }
                store::<S, _>(registers, sums);
            });
        },
    );
}

#[inline(always)]
fn load<S: Simd, const TOKENS: usize>(simd: S, sums: &[Lanes; TOKENS]) -> [S::Floats; TOKENS] {
    let mut registers = [simd.splat(0.0); TOKENS];
    for token in 0..TOKENS {
        registers[token] = cast(sums[token]);
    }
    registers
}

#[inline(always)]
fn store<S: Simd, const TOKENS: usize>(registers: [S::Floats; TOKENS], sums: &mut [Lanes; TOKENS]) {
    for token in 0..TOKENS {
        sums[token] = cast(registers[token]);
    }
}

#[inline(always)]
fn tile<S: Simd, E: Element, const RUNS: usize, const TOKENS: usize>(
    simd: S,
    (runs, fetches): Columns<E, RUNS>,
    inputs: &[Lanes],
    mut sums: [S::Floats; TOKENS],
) -> [S::Floats; TOKENS] {
    let inputs = &inputs[..TOKENS];
    for (run, columns) in runs.into_iter().enumerate() {
        for (index, column) in (run * LANES / RUNS..LANES).zip(columns) {
            if fetches {
                prefetch_after(simd, cast_slice(column), RUNS, Level::First);
            }
            let column = E::widen(simd, column);
            for token in 0..TOKENS {
                sums[token] = simd.mul_add(column, simd.splat(inputs[token][index]), sums[token]);
            }
        }
    }
    sums
}

/// The columns of a slab of weights.
#[inline(always)]
fn columns<'a, E: Element>(strip: &Strip<&'a [u8]>, slab: usize) -> [&'a [[E; LANES]]; STREAMS] {
    strip.slab::<Quarter<E>>(slab, STREAMS).0.map(<[_]>::as_flattened)
}

/// Weights that are floats of type `E`.
pub struct Dense<S, E>(pub S, pub PhantomData<E>);

impl<S: Simd, E: Element> Codec for Dense<S, E> {
    fn form(&self) -> Forms {
        Forms::FLOATS
    }

    fn sizes(&self, slabs: usize) -> Sizes {
        Sizes::new::<Quarter<E>>(0, STREAMS, slabs)
    }

    fn pack(&self, rows: &[u8], row_bytes: usize, mut strip: Strip<&mut [u8]>) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let [mut stored, mut spare] = [Square::<E>::zeroed(); 2];
                for slab in 0..strip.slabs {
                    bytemuck::fill_zeroes(&mut stored[rows.len() / row_bytes..]);
                    for (stored, row) in stored.iter_mut().zip(rows.chunks_exact(row_bytes)) {
                        *stored = read_slab(row, slab);
                    }
                    let square = transpose(stored.as_flattened_mut(), spare.as_flattened_mut());
                    strip.slab_mut::<Quarter<E>>(slab, STREAMS).set(0, square.as_chunks().0);
                }
            },
        );
    }

    fn decode(&self, strip: &Strip<&[u8]>, slab: usize, square: &mut Square<f32>) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let stored = columns::<E>(strip, slab).into_iter().flatten();
                for (column, stored) in square.iter_mut().zip(stored) {
                    *column = cast(E::widen(self.0, stored));
                }
            },
        );
    }

    fn multiply(&self, strip: &Strip<&[u8]>, input: Operand, sums: &mut [Lanes]) {
        for (slab, inputs) in (0..strip.slabs).zip(input.floats.chunks_exact(sums.len())) {
            multiply(
                self.0,
                (columns::<E>(strip, slab), prefetches::<S>(sums.len())),
                inputs,
                sums,
            );
        }
    }
}
