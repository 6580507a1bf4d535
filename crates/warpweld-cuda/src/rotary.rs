//! The arithmetic of rotary embedding, for attention's own heads and for the stand-alone ops.

use std::f64::consts::TAU;

use warpweld_ptx::prelude::*;

use crate::real::{Real, inverse_factorial, polynomial};

/// The sine and the cosine of `position` times an angle, given as the low and the high word of its
/// [`fixed_turns`](warpweld_core::op::fixed_turns).
pub fn sine_and_cosine(position: Val<u32>, [low, high]: [Val<u32>; 2]) -> [Val<f32>; 2] {
    let turned = position * high + position.mul_high(low);
    let radians = turned.bitcast::<i32>().cast::<f32>() * (TAU / 2f64.powi(32)) as f32;
    [radians.sin_approx(), radians.cos_approx()]
}

/// The same for an angle in radians, to the last bits of an f64.
pub fn exact_sine_and_cosine(position: Val<u32>, radians: Val<f64>) -> [Val<f64>; 2] {
    /// What the f64 nearest to 2π lacks.
    const TAU_REST: f64 = 2.449_293_598_294_706_4e-16;
    let angle = position.cast::<f64>() * radians;
    let turns = (angle * TAU.recip()).round();
    let rest = turns.fma(-TAU_REST, turns.fma(-TAU, angle));
    let series = |odd: u32| {
        polynomial(-rest * rest, (0..15).rev().map(|term| inverse_factorial(2 * term + odd)))
    };
    [rest * series(1), series(0)]
}

/// Turns the pair at two places of `values`.
pub fn turn<F: Real>(values: &mut [Val<F>], [i, j]: [usize; 2], [sin, cos]: [Val<F>; 2]) {
    let (a, b) = (values[i], values[j]);
    (values[i], values[j]) = (a.fma(cos, -b * sin), b.fma(cos, a * sin));
}
