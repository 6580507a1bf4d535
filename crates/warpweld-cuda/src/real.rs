//! The floats that kernels compute in. An f32 uses the special-function unit; an f64, which has
//! none, uses series that are good to its last bits.

use std::f64::consts::{LN_2, LOG2_E};

use warpweld_ptx::prelude::*;

/// `f32` or `f64`.
pub trait Real: Number {
    /// The nearest constant.
    fn of(value: f64) -> Val<Self>;
    /// The value that [`parameter`] made.
    fn from_parameter(bits: Val<u64>) -> Val<Self>;
    fn abs(x: Val<Self>) -> Val<Self>;
    fn sqrt(x: Val<Self>) -> Val<Self>;
    fn rsqrt(x: Val<Self>) -> Val<Self>;
    fn recip(x: Val<Self>) -> Val<Self>;
    fn exp(x: Val<Self>) -> Val<Self>;

    /// `1 / (1 + e⁻ˣ)`.
    fn sigmoid(x: Val<Self>) -> Val<Self> {
        Self::recip(Self::exp(-x) + Self::of(1.0))
    }
}

/// A number as a kernel's parameter, for a kernel that computes in f64 if `wide` and else in f32.
pub fn parameter(value: f64, wide: bool) -> u64 {
    if wide { value.to_bits() } else { (value as f32).to_bits().into() }
}

/// The polynomial with these coefficients, the highest first.
pub fn polynomial<F: Real>(x: Val<F>, coefficients: impl Iterator<Item = f64>) -> Val<F> {
    coefficients.map(F::of).reduce(|sum, next| sum.fma(x, next)).unwrap_or_default()
}

/// `1 / n!`.
pub fn inverse_factorial(n: u32) -> f64 {
    (1..=n).map(f64::from).product::<f64>().recip()
}

impl Real for f32 {
    fn of(value: f64) -> Val<Self> {
        (value as f32).into()
    }

    fn from_parameter(bits: Val<u64>) -> Val<Self> {
        bits.cast::<u32>().bitcast()
    }

    fn abs(x: Val<Self>) -> Val<Self> {
        x.abs()
    }

    fn sqrt(x: Val<Self>) -> Val<Self> {
        x.sqrt()
    }

    fn rsqrt(x: Val<Self>) -> Val<Self> {
        x.rsqrt_approx()
    }

    fn recip(x: Val<Self>) -> Val<Self> {
        x.recip_approx()
    }

    fn exp(x: Val<Self>) -> Val<Self> {
        (x * LOG2_E as f32).exp2_approx()
    }
}

impl Real for f64 {
    fn of(value: f64) -> Val<Self> {
        value.into()
    }

    fn from_parameter(bits: Val<u64>) -> Val<Self> {
        bits.bitcast()
    }

    fn abs(x: Val<Self>) -> Val<Self> {
        x.abs()
    }

    fn sqrt(x: Val<Self>) -> Val<Self> {
        x.sqrt()
    }

    fn rsqrt(x: Val<Self>) -> Val<Self> {
        1.0 / x.sqrt()
    }

    fn recip(x: Val<Self>) -> Val<Self> {
        1.0 / x
    }

    fn exp(x: Val<Self>) -> Val<Self> {
        /// What the f64 nearest to ln 2 lacks.
        const LN_2_REST: f64 = 2.319_046_813_846_299_6e-17;
        /// Past this the result is zero or infinite.
        const FAR: f64 = 750.0;
        let x: Val<f64> = select(x.abs().gt(FAR), x.min(FAR).max(-FAR), x);
        // x = n · ln 2 + rest. 2ⁿ is applied in two halves, since it may itself be out of range.
        let n = (x * LOG2_E).round();
        let rest = n.fma(-LN_2_REST, n.fma(-LN_2, x));
        let (n, power) =
            (n.cast::<i32>(), |n: Val<i32>| ((n + 1023).cast::<u64>() << 52).bitcast::<f64>());
        polynomial(rest, (0..=13).rev().map(inverse_factorial))
            * power(n >> 1)
            * power(n - (n >> 1))
    }
}
