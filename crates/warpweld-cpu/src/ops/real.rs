//! The floats that ops compute in, and loops over them.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;

use crate::lanes::{self, LANES, Lanes};
use crate::pool::Scratch;
use crate::simd::Simd;

/// `f32` or `f64`.
pub trait Real:
    Pod
    + Send
    + Sync
    + PartialOrd
    + Into<f64>
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn of(value: f64) -> Self;
    fn exp<S: Simd>(self) -> Self;

    /// By way of f64, which the compiler takes out again wherever the result is the same.
    #[inline(always)]
    fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self::of(function(self.into()))
    }

    #[inline(always)]
    fn sigmoid<S: Simd>(self) -> Self {
        Self::of(1.0) / (Self::of(1.0) + (-self).exp::<S>())
    }
}

impl Real for f32 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }

    /// Squared, so that it has all the range of an f32.
    #[inline(always)]
    fn exp<S: Simd>(self) -> Self {
        let root = lanes::exp::<S>(0.5 * self);
        root * root
    }
}

impl Real for f64 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn exp<S: Simd>(self) -> Self {
        self.exp()
    }
}

/// Slices of `scratch` with these lengths.
#[inline(always)]
pub fn take<F: Real, const N: usize>(scratch: &mut Scratch, lengths: [usize; N]) -> [&mut [F]; N] {
    let vectors = lengths.map(|length| (length * size_of::<F>()).div_ceil(size_of::<Lanes>()));
    let mut lengths = lengths.into_iter();
    scratch
        .take(vectors)
        .map(|lanes| &mut bytemuck::cast_slice_mut(lanes)[..lengths.next().unwrap_or(0)])
}

/// `Σ term(a[i], b[i])`, in a fixed order.
#[inline(always)]
pub fn sum<F: Real>(a: &[F], b: &[F], term: impl Fn(F, F) -> F) -> F {
    let mut sums = [F::zeroed(); LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] = sums[lane] + term(a[lane], b[lane]);
        }
    }
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            sums[lane] = sums[lane] + sums[lane + width];
        }
    }
    a_rest.iter().zip(b_rest).fold(sums[0], |sum, (&a, &b)| sum + term(a, b))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum(a, b, |a, b| a * b)
}

/// `sums += factor · values`.
#[inline(always)]
pub fn add_scaled<S: Simd>(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum = lanes::mul_add::<S>(factor, value, *sum);
    }
}
