//! Arithmetic on 32 floats at a time, in plain loops that the compiler vectorises.

use std::iter;
use std::ops::Range;

use crate::simd::Simd;

/// The rows in a strip, the columns in a slab and the lanes in a vector.
pub const LANES: usize = 32;

/// One token's values in one slab.
pub type Lanes = [f32; LANES];

/// Adding this to a float below 2²² rounds it to an integer, left in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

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

/// `a · b + c`, fused if that is no slower.
#[inline(always)]
pub fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::FUSES { a.mul_add(b, c) } else { a * b + c }
}

/// Combines the lanes in a tree.
#[inline(always)]
pub fn reduce(mut lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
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
    let rounded = mul_add::<S>(x, std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<S>(n, -LN_2_LOW, mul_add::<S>(n, -LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = mul_add::<S>(series, r, 1.0 / factorial);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -64.0 { 0.0 } else { series * power }
}

/// `gates = silu(gates) ⊙ ups`.
pub fn swiglu<S: Simd>(simd: S, gates: &mut [Lanes], ups: &[Lanes]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (gate, up) in gates.as_flattened_mut().iter_mut().zip(ups.as_flattened()) {
                *gate = *gate / (1.0 + exp::<S>(-*gate)) * up;
            }
        },
    );
}

/// `sums += addends`.
pub fn add<S: Simd>(simd: S, sums: &mut [Lanes], addends: &[Lanes]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (sum, addend) in sums.as_flattened_mut().iter_mut().zip(addends.as_flattened()) {
                *sum += addend;
            }
        },
    );
}

/// The weights and epsilon of an RMS norm.
pub struct Norm {
    /// Padded with zeros to whole slabs.
    pub weight: Vec<Lanes>,
    pub width: usize,
    pub eps: f32,
}

impl Norm {
    /// What a row is multiplied by, besides the weights, given its slabs.
    #[inline(always)]
    pub fn factor<'a>(&self, row: impl Iterator<Item = &'a Lanes>) -> f32 {
        let mut squares = [0.0; LANES];
        for values in row {
            for (sum, value) in squares.iter_mut().zip(values) {
                *sum += value * value;
            }
        }
        (reduce(squares, |a, b| a + b) / self.width as f32 + self.eps).sqrt().recip()
    }

    /// Normalises one slab of a row whose factor is `factor`.
    #[inline(always)]
    pub fn apply(&self, factor: f32, slab: usize, values: &mut Lanes) {
        for (value, weight) in values.iter_mut().zip(self.weight[slab]) {
            *value *= factor * weight;
        }
    }
}
