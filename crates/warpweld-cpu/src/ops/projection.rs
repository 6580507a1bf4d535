//! Projections and lookups, on the engine's packed matrices.

use warpweld_core::op::{Lookup, Opaque, Projection, Tensor};
use warpweld_core::plan::Activation;
use warpweld_core::{Result, Weight};

use super::view::{View, index};
use super::{Worker, for_each};
use crate::input::Input;
use crate::lanes::{self, LANES, Lanes, slabs};
use crate::matrix::{Matrix, Source};
use crate::memory::exhausted;
use crate::norm::Norm;
use crate::pass::PASS_TOKENS;
use crate::simd::Simd;

/// One matrix, for both forms of input.
struct Packed {
    usual: Matrix,
    precise: Matrix,
}

/// What products read, kept from call to call.
#[derive(Default)]
pub struct Operand {
    /// Room for a pass of so many slabs.
    input: Option<(usize, Input)>,
    gains: Vec<Lanes>,
}

impl<S: Simd> Worker<S> {
    pub fn pack(&mut self, weights: &[Weight]) -> Result<Vec<Opaque>> {
        // An op's floats are its caller's numbers, and are not rounded again.
        let is_precise = |weight: &Weight| self.precise || weight.ty().block_values() == 1;
        let source = |(job, weight)| Source::alone(weight, is_precise(weight), job);
        let sources = Vec::from_iter(weights.iter().enumerate().map(source));
        let packed = Matrix::pack_all((self.simd, &mut self.pool), &sources, &|_| ());
        let bytes = || weights.iter().map(|weight| weight.bytes().len() as u64).sum();
        let both = |(usual, weight): (Matrix, &Weight)| {
            Box::new(Packed { precise: usual.precise(self.simd, weight.ty()), usual }) as Opaque
        };
        Ok(packed.ok_or_else(|| exhausted(bytes()))?.into_iter().zip(weights).map(both).collect())
    }

    pub fn projection(&mut self, op: &Projection, output: &Tensor) -> Result<()> {
        let (simd, rows, [outputs, columns]) =
            (self.simd, op.input.shape().rows(), [op.matrix.rows(), op.matrix.columns()]);
        // SwiGLU multiplies two rounding errors' worth, which in int8 is too much.
        let (first, up) =
            (op.matrix.packed::<Packed>(), op.up.as_ref().map(|up| &up.packed::<Packed>().precise));
        let matrix = if up.is_some() { &first.precise } else { &first.usual };
        let Operand { input, gains } = &mut self.operand;
        let input = match input.take_if(|(room, _)| *room >= matrix.slabs) {
            Some(roomy) => input.insert(roomy),
            None => {
                let fresh = Input::new(matrix.slabs, PASS_TOKENS);
                input.insert((
                    matrix.slabs,
                    fresh.ok_or_else(|| exhausted((columns * PASS_TOKENS * 6) as u64))?,
                ))
            }
        };
        let (_, input) = input;
        let norm = op.norm.as_ref().map(|(weight, eps)| {
            gains.clear();
            gains.resize(matrix.slabs, [0.0; LANES]);
            View::new(weight).row(0).load(&mut gains.as_flattened_mut()[..columns]);
            Norm { weight: std::mem::take(gains), bias: None, width: columns, eps: *eps }
        });
        for first in (0..rows).step_by(PASS_TOKENS) {
            let tokens = PASS_TOKENS.min(rows - first);
            let [source] = self.table.take([matrix.slabs * tokens]);
            for (at, values) in source.iter_mut().enumerate() {
                let (column, token) = (at / tokens * LANES, first + at % tokens);
                values.fill(0.0);
                View::new(&op.input)
                    .at([token, column])
                    .load(&mut values[..LANES.min(columns - column)]);
            }
            let forms = [matrix, up.unwrap_or(matrix)].map(Matrix::form).into_iter().collect();
            let input = input.set((simd, &mut self.pool), source, tokens, norm.as_ref(), forms);
            self.pool.for_each(matrix.strips, |scratch, strip| {
                let [sums, ups] = scratch.take([tokens; 2]);
                matrix.multiply(strip, input, sums);
                if let Some(up) = up {
                    up.multiply(strip, input, ups);
                    lanes::activate(simd, Activation::Silu, sums, ups);
                }
                for (token, sums) in (first..).zip(sums) {
                    let sums = &sums[..LANES.min(outputs - strip * LANES)];
                    // SAFETY: the strip's columns of the output are this task's.
                    unsafe { View::new(output).at([token, strip * LANES]).store(sums) };
                }
            });
        }
        if let Some(norm) = norm {
            *gains = norm.weight;
        }
        Ok(())
    }

    pub fn lookup(&mut self, op: &Lookup, output: &Tensor) {
        let (matrix, columns) = (&op.table.packed::<Packed>().usual, op.table.columns());
        for_each!(self, output.shape().rows(), columns * LANES, |_, token| {
            let id = index(&op.ids, token);
            for slab in 0..slabs(columns) {
                let mut values = [[0.0; LANES]];
                if (id as usize) < op.table.rows() {
                    matrix.look_up(slab, &[id], &mut values);
                }
                let values = &values[0][..LANES.min(columns - slab * LANES)];
                // SAFETY: the token's row is this task's.
                unsafe { View::new(output).at([token, slab * LANES]).store(values) };
            }
        });
    }
}
