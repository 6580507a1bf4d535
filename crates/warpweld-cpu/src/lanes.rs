//! Arithmetic on 32 floats at a time.
//!
//! What [`Simd`] lacks is written as one flat loop, which the compiler vectorises. Given a loop over
//! lanes inside one over tokens, it may choose the outer one, and gather.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};
use std::ops::Range;
use std::{array, iter};

use bytemuck::must_cast as cast;
use warpweld_core::plan::Activation;

use crate::memory::Disjoint;
use crate::simd::Simd;

/// The rows in a strip, the columns in a slab and the lanes in a vector.
pub const LANES: usize = 32;

/// One token's values in one slab.
pub type Lanes = [f32; LANES];

/// Adding this to a float below 2²² rounds it to an integer, left in the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

/// The slabs that hold `width` values.
pub fn slabs(width: usize) -> usize {
    width.div_ceil(LANES)
}

/// Cuts `columns` of one token where they cross slabs. Gives each run's floats in activations of
/// `tokens` tokens, and its place among `columns`.
#[inline(always)]
pub fn runs(
    columns: Range<usize>,
    token: usize,
    tokens: usize,
) -> impl Iterator<Item = [Range<usize>; 2]> {
    let mut column = columns.start;
    iter::from_fn(move || {
        let length = (LANES - column % LANES).min(columns.end - column);
        let starts =
            [(column / LANES * tokens + token) * LANES + column % LANES, column - columns.start];
        column += length;
        (length > 0).then(|| starts.map(|start| start..start + length))
    })
}

/// Copies `columns` of one token out of activations of `tokens` tokens, and pads them with zeros.
#[inline(always)]
pub fn read(
    source: &[Lanes],
    columns: Range<usize>,
    [token, tokens]: [usize; 2],
    row: &mut [Lanes],
) {
    if (columns.start | columns.end).is_multiple_of(LANES) {
        for (slab, values) in (columns.start / LANES..).zip(row) {
            *values = source[slab * tokens + token];
        }
    } else {
        row[row.len() - 1] = [0.0; LANES];
        for [from, to] in runs(columns, token, tokens) {
            row.as_flattened_mut()[to].copy_from_slice(&source.as_flattened()[from]);
        }
    }
}

/// Activations that tasks fill at once, a head of a token at a time.
pub struct Heads<'a> {
    values: Disjoint<'a, f32>,
    tokens: usize,
}

impl<'a> Heads<'a> {
    pub fn new(slabs: &'a mut [Lanes], tokens: usize) -> Self {
        // The lanes past the last head are read too, by weights of zero.
        let last_slab = slabs.len() - tokens;
        slabs[last_slab..].fill([0.0; LANES]);
        Self { values: Disjoint::new(slabs.as_flattened_mut()), tokens }
    }

    /// # Safety
    /// No other task may write these columns of this token.
    #[inline(always)]
    pub unsafe fn write(&self, columns: Range<usize>, token: usize, row: &[Lanes]) {
        for [to, from] in runs(columns, token, self.tokens) {
            // SAFETY: the caller has these values to itself.
            unsafe { self.values.part(to) }.copy_from_slice(&row.as_flattened()[from]);
        }
    }
}

/// `a · b + c`, fused if that is no slower.
#[inline(always)]
pub fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::FUSES { a.mul_add(b, c) } else { a * b + c }
}

/// Combines the lanes in a tree.
#[inline(always)]
pub fn reduce(lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    macro_rules! halve {
        ($lanes:ident to $($width:literal)*) => {$(
            let $lanes: [f32; $width] = array::from_fn(|lane| combine($lanes[lane], $lanes[lane + $width]));
        )*};
    }
    halve!(lanes to 16 8 4 2 1);
    lanes[0]
}

/// `eˣ` to about one part in 10⁷. It is zero below −64, which keeps denormals out of later products,
/// and stops growing at 88, short of infinity.
#[inline(always)]
pub fn exp<S: Simd>(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = if x > 88.0 { 88.0 } else { x };
    // x = n · ln 2 + r, where |r| ≤ ½ ln 2.
    let rounded = mul_add::<S>(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<S>(n, -LN_2_LOW, mul_add::<S>(n, -LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = mul_add::<S>(series, r, 1.0 / factorial);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -64.0 { 0.0 } else { series * power }
}

/// `value · sigmoid(gate)`.
#[inline(always)]
pub fn gated<S: Simd>(value: f32, gate: f32) -> f32 {
    value / (1.0 + exp::<S>(-gate))
}

/// `gates = activation(gates) ⊙ ups`, or just the activation if `ups` is empty.
pub fn activate<S: Simd>(simd: S, activation: Activation, gates: &mut [Lanes], ups: &[Lanes]) {
    // Each is `x · sigmoid(x · (linear + cubic · x²))`.
    let (linear, cubic) = match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::GeluTanh => (SQRT_2 * FRAC_2_SQRT_PI, SQRT_2 * FRAC_2_SQRT_PI * 0.044715),
    };
    simd.vectorize(
        #[inline(always)]
        move || {
            for x in gates.as_flattened_mut() {
                *x = gated::<S>(*x, *x * mul_add::<S>(cubic * *x, *x, linear));
            }
            for (gates, &ups) in gates.iter_mut().zip(ups) {
                *gates = cast(simd.mul(cast(*gates), cast(ups)));
            }
        },
    );
}

/// `sums += factor · addends`.
#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, sums: &mut Lanes, factor: f32, addends: &Lanes) {
    *sums = cast(simd.mul_add(simd.splat(factor), cast(*addends), cast(*sums)));
}

/// `factor · values`.
#[inline(always)]
pub fn scaled<S: Simd>(simd: S, factor: f32, values: &Lanes) -> Lanes {
    cast(simd.mul(simd.splat(factor), cast(*values)))
}

/// `sums += addends`.
pub fn add<'a, S: Simd>(simd: S, sums: &mut [Lanes], addends: impl IntoIterator<Item = &'a Lanes>) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (sums, addends) in sums.iter_mut().zip(addends) {
                add_scaled(simd, sums, 1.0, addends);
            }
        },
    );
}

/// The bits of the largest magnitude among the lanes of `bits` whose sign is clear. It is NaN if one
/// of them is, and never so small that its inverse overflows.
#[inline(always)]
fn top<S: Simd>(simd: S, bits: S::Words) -> i32 {
    // Magnitudes order as their bits do, and that order puts NaN on top.
    simd.largest(bits).max(1e-30f32.to_bits() as i32)
}

/// The least step whose multiples from `−most` to `most` cover `values`. It is not finite if a value
/// is not.
#[inline(always)]
pub fn step<S: Simd>(simd: S, values: &Lanes, most: f32) -> f32 {
    let magnitudes = simd.and(cast(*values), simd.splat_word(i32::MAX));
    cast::<_, f32>(top(simd, magnitudes)) * most.recip()
}

/// The same from `−lowest` to `highest`. Its sign puts the largest value on the negative side.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn lopsided_step<S: Simd>(simd: S, values: &Lanes, [lowest, highest]: [f32; 2]) -> f32 {
    let negated = simd.xor(cast(*values), simd.splat_word(i32::MIN));
    let [positive, negative] = [top(simd, cast(*values)), top(simd, negated)];
    let [far, near]: [f32; 2] = cast([positive.max(negative), positive.min(negative)]);
    let (far, near) = (far * lowest.recip(), near * highest.recip());
    let size = if near > far { near } else { far };
    f32::from_bits(size.to_bits() | u32::from(positive > negative) << 31)
}

/// The multiples of `step` that are nearest to `values`.
#[inline(always)]
pub fn multiples<S: Simd>(simd: S, values: &Lanes, step: f32) -> S::Words {
    let rounded = simd.mul_add(cast(*values), simd.splat(step.recip()), simd.splat(ROUNDER));
    simd.add_words(cast(rounded), simd.splat_word(-(ROUNDER.to_bits() as i32)))
}

/// `Σ a · b` for whole numbers, whose products must each be below 2²².
#[inline(always)]
pub fn whole_dot<S: Simd>(simd: S, a: S::Floats, b: S::Floats) -> i32 {
    let total = simd.total(cast(simd.mul_add(a, b, simd.splat(ROUNDER))));
    total.wrapping_sub(ROUNDER.to_bits().wrapping_mul(LANES as u32) as i32)
}

/// Sets every value. `fill` on the slabs themselves can become a scatter.
#[inline(always)]
pub fn fill(slabs: &mut [Lanes], value: f32) {
    slabs.as_flattened_mut().fill(value);
}

/// The nearest integer to a value below 2²².
#[inline(always)]
pub fn round(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}
