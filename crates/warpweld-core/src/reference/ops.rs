//! Operations on one token's vectors.

use crate::Weight;
use crate::plan::Rope;

fn dot(a: &[f64], b: &[impl Copy + Into<f64>]) -> f64 {
    a.iter().zip(b).map(|(a, &b)| a * b.into()).sum()
}

/// `x / √(mean(x²) + eps) · weight`.
pub fn rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    let rms = (dot(x, x) / x.len() as f64 + eps).sqrt();
    x.iter().zip(weight).map(|(x, weight)| x / rms * weight).collect()
}

/// `weight · x` for each of `inputs`.
pub fn matmul(weight: &Weight, inputs: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut outputs = vec![Vec::with_capacity(weight.rows()); inputs.len()];
    for row in 0..weight.rows() {
        let row = weight.decode_row(row);
        outputs.iter_mut().zip(inputs).for_each(|(output, x)| output.push(dot(x, &row)));
    }
    outputs
}

/// `silu(gate) ⊙ up`.
pub fn swiglu(gate: &[f64], up: &[f64]) -> Vec<f64> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

/// Turns each pair of one head by its angle at `position`.
pub fn rope(head: &mut [f64], rope: &Rope, position: usize) {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let places = rope.pairing.places(pair, rope.frequencies.len());
        turn(head, places, (position as f64 * frequency).sin_cos());
    }
}

/// Turns the pair at two places of a head.
pub(super) fn turn(head: &mut [f64], [i, j]: [usize; 2], (sin, cos): (f64, f64)) {
    (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
}

/// `softmax(scale · query · keysᵀ) · values` for one head, over `(key, value)` pairs.
pub fn attention(query: &[f64], entries: &[(&[f64], &[f64])], scale: f64) -> Vec<f64> {
    let scores: Vec<f64> = entries.iter().map(|(key, _)| scale * dot(query, key)).collect();
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    let mut output = vec![0.0; query.len()];
    for (score, (_, value)) in scores.iter().zip(entries) {
        let share = (score - top).exp() / total;
        output.iter_mut().zip(*value).for_each(|(sum, value)| *sum += share * value);
    }
    output
}
