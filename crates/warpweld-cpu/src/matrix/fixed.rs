//! Products with f16 and bf16 weights in 16-bit integers, which x86 multiplies twice as fast as floats.
//!
//! A row is rounded to multiples of 2⁻¹⁴ of its largest weight, and a slab of the input to multiples
//! of 2⁻¹² of its largest value. Each costs about as much as rounding to f16 does, and between them
//! they keep a slab's sum within 32 bits. A strip's head is its rows' scales.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut, from_bytes, from_bytes_mut, must_cast as cast};

use super::dense::{Element, Square, read_slab};
use super::layout::Word;
use super::strip::{Cells, STREAMS, Sizes, Strip};
use super::transpose::transpose;
use super::{Codec, prefetch_after, prefetches};
use crate::input::{Forms, Operand, Pairs};
use crate::lanes::{LANES, Lanes, round};
use crate::simd::{Level, Simd, for_tiles, unrolled};

const LARGEST: i32 = i32::MAX / LANES as i32 / (Pairs::LARGEST as i32 + 1);

/// A slab has a word for each pair of its columns.
const WORDS: usize = LANES / 2;

/// Weights that a file stores as floats of type `E`.
pub struct Fixed<S, E>(pub S, pub PhantomData<E>);

#[inline(always)]
fn tile<S: Simd, const TOKENS: usize>(
    simd: S,
    (slab, fetches): (Cells<&[Word]>, bool),
    inputs: &[Pairs],
    sums: &mut [Lanes; TOKENS],
) {
    let (inputs, mut dots) = (&inputs[..TOKENS], [simd.splat_word(0); TOKENS]);
    unrolled!(index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => {
        let codes = &slab[index];
        if fetches && prefetches::<S>(TOKENS) {
            prefetch_after(simd, cast_slice(codes), STREAMS, Level::First);
        }
        for token in 0..TOKENS {
            dots[token] = simd.dot_pairs(dots[token], cast(*codes), inputs[token].codes[index]);
        }
    });
    for (token, sum) in sums.iter_mut().enumerate() {
        let scale = simd.splat(inputs[token].scale);
        *sum = cast(simd.mul_add(simd.to_floats(dots[token]), scale, cast(*sum)));
    }
}

/// Not generic over the file's type, so that it is compiled once.
#[inline(never)]
fn multiply<S: Simd>(simd: S, strip: &Strip<&[u8]>, pairs: &[Pairs], sums: &mut [Lanes]) {
    let scales: &Lanes = from_bytes(strip.head);
    simd.vectorize(
        #[inline(always)]
        || {
            for (index, inputs) in (0..strip.slabs).zip(pairs.chunks_exact(sums.len())) {
                let slab = strip.slab(index, WORDS);
                for_tiles!(S::FLOAT_TILE_TOKENS, (first, sums) => match first {
                    0 => tile(simd, (slab, true), inputs, sums),
                    _ => tile(simd, (slab, false), &inputs[first..], sums),
                });
            }
            for sum in sums {
                *sum = cast(simd.mul(cast(*sum), cast(*scales)));
            }
        },
    );
}

impl<S: Simd, E: Element> Codec for Fixed<S, E> {
    fn form(&self) -> Forms {
        Forms::PAIRS
    }

    fn sizes(&self, slabs: usize) -> Sizes {
        Sizes::new::<Word>(size_of::<Lanes>(), WORDS, slabs)
    }

    fn pack(&self, rows: &[u8], row_bytes: usize, mut strip: Strip<&mut [u8]>) {
        let simd = self.0;
        simd.vectorize(
            #[inline(always)]
            || {
                let (scales, mut factors): (&mut Lanes, _) =
                    (from_bytes_mut(strip.head), [0.0; LANES]);
                for (lane, row) in (0..LANES).zip(rows.chunks_exact(row_bytes)) {
                    // Magnitudes order as their bits do, with NaN on top.
                    let mut tops = [0u32; LANES];
                    for slab in 0..strip.slabs {
                        let values: Lanes = cast(E::widen(simd, &read_slab(row, slab)));
                        for (top, value) in tops.iter_mut().zip(values) {
                            *top = value.abs().to_bits().max(*top);
                        }
                    }
                    let top = f32::from_bits(tops.into_iter().fold(1e-30f32.to_bits(), u32::max));
                    (scales[lane], factors[lane]) = (top / LARGEST as f32, LARGEST as f32 / top);
                }
                let [mut rounded, mut spare] = [[0u32; LANES * LANES / 2]; 2];
                let mut scaled = [[0.0; LANES]; LANES];
                for index in 0..strip.slabs {
                    for (lane, row) in (0..LANES).zip(rows.chunks_exact(row_bytes)) {
                        scaled[lane] = cast(simd.mul(
                            E::widen(simd, &read_slab(row, index)),
                            simd.splat(factors[lane]),
                        ));
                    }
                    for (code, &value) in
                        cast_slice_mut(&mut rounded).iter_mut().zip(scaled.as_flattened())
                    {
                        *code = round(value) as i16;
                    }
                    strip.slab_mut(index, WORDS).set(0, transpose(&mut rounded, &mut spare));
                }
            },
        );
    }

    fn decode(&self, strip: &Strip<&[u8]>, slab: usize, square: &mut Square<f32>) {
        let (scales, slab): (&Lanes, Cells<&[Word]>) =
            (from_bytes(strip.head), strip.slab(slab, WORDS));
        for (index, column) in square.iter_mut().enumerate() {
            for ((value, codes), scale) in column.iter_mut().zip(&slab[index / 2]).zip(scales) {
                *value = f32::from((codes >> (index % 2 * 16)) as i16) * scale;
            }
        }
    }

    fn multiply(&self, strip: &Strip<&[u8]>, input: Operand, sums: &mut [Lanes]) {
        multiply(self.0, strip, input.pairs, sums);
    }
}
