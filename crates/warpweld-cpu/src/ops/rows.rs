//! A formula over rows. Each step is one loop over a stretch of a row that fits in the first cache.

use warpweld_core::op::formula::{Binary, ERFC_POLYNOMIAL, MOST_NODES, Node, Unary};
use warpweld_core::op::{Rows, Tensor};

use super::real::{Real, sum, take};
use super::view::View;
use super::{TASK_VALUES, Worker, for_each};
use crate::simd::Simd;

/// The columns in a stretch.
const STRETCH: usize = 512;

impl<S: Simd> Worker<S> {
    pub fn rows(&mut self, op: &Rows, outputs: &[Tensor]) {
        if op.has_f64() || self.precise && op.formula.means().next().is_some() {
            self.rows_in::<f64>(op, outputs);
        } else {
            self.rows_in::<f32>(op, outputs);
        }
    }

    fn rows_in<F: Real>(&mut self, op: &Rows, outputs: &[Tensor]) {
        let (formula, columns) = (&op.formula, op.shape().columns());
        let piece_columns =
            if formula.means().next().is_some() { columns } else { columns.min(TASK_VALUES) };
        let (pieces, varying) = (columns.div_ceil(piece_columns), formula.varying());
        let for_outputs = formula.needed_by(formula.outputs().iter().copied());
        for_each!(self, op.shape().rows() * pieces, piece_columns, |scratch, number| {
            let (row, start) = (number / pieces, number % pieces * piece_columns);
            let end = columns.min(start + piece_columns);
            let stretches =
                (start..end).step_by(STRETCH).map(|first| (first, STRETCH.min(end - first)));
            let [steps] = take::<F, 1>(scratch, [formula.nodes().len() * STRETCH]);
            let mut machine = Machine {
                op,
                row,
                varying,
                steps: steps.as_chunks_mut().0,
                means: [F::zeroed(); _],
            };
            for (index, of) in formula.means() {
                let (needed, mut total) = (formula.needed_by([of]), 0.0);
                for (first, len) in stretches.clone() {
                    machine.run::<S>(needed, first, len);
                    let terms = machine.values(of, len);
                    total += sum(terms, terms, |term, _| term).into();
                }
                machine.means[usize::from(index)] = F::of(total / columns as f64);
            }
            for (first, len) in stretches {
                machine.run::<S>(for_outputs, first, len);
                for (output, &step) in outputs.iter().zip(formula.outputs()) {
                    // SAFETY: the piece is this task's, in the output and in any input that it is.
                    unsafe {
                        View::new(output).row(row).skip(first).store(machine.values(step, len))
                    };
                }
            }
        });
    }
}

/// A formula's steps over one stretch of a row. A step that does not vary has only its first value.
struct Machine<'a, F> {
    op: &'a Rows,
    row: usize,
    varying: u64,
    steps: &'a mut [[F; STRETCH]],
    means: [F; MOST_NODES],
}

impl<F: Real> Machine<'_, F> {
    /// Computes the set `needed` of steps.
    #[inline(always)]
    fn run<S: Simd>(&mut self, needed: u64, first: usize, len: usize) {
        let length = |step: usize| if self.varying >> step & 1 != 0 { len } else { 1 };
        for (index, &node) in self.op.formula.nodes().iter().enumerate() {
            if needed >> index & 1 == 0 {
                continue;
            }
            let (earlier, later) = self.steps.split_at_mut(index);
            let step = |step: u8| &earlier[usize::from(step)][..length(step.into())];
            let values = &mut later[0][..length(index)];
            match node {
                Node::Input(input) => View::new(&self.op.inputs[usize::from(input)].1)
                    .row(self.row)
                    .skip(first)
                    .load(values),
                Node::Constant(constant) => {
                    values[0] = F::of(self.op.constants[usize::from(constant)])
                }
                Node::Mean(_) => values[0] = self.means[index],
                Node::Unary(function, a) => unary::<S, F>(function, values, step(a)),
                Node::Binary(function, a, b) => binary(function, values, step(a), step(b)),
            }
        }
    }

    #[inline(always)]
    fn values(&mut self, step: u8, len: usize) -> &[F] {
        let values = &mut self.steps[usize::from(step)][..len];
        if self.varying >> step & 1 == 0 {
            values.fill(values[0]);
        }
        values
    }
}

#[inline(always)]
fn unary<S: Simd, F: Real>(function: Unary, values: &mut [F], a: &[F]) {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for (value, &$x) in values.iter_mut().zip(a) {
                *value = $value;
            }
        };
    }
    match function {
        Unary::Neg => each!(|x| -x),
        Unary::Abs => each!(|x| x.map(f64::abs)),
        Unary::Sqrt => each!(|x| x.map(f64::sqrt)),
        Unary::Rsqrt => each!(|x| F::of(1.0) / x.map(f64::sqrt)),
        Unary::Exp => each!(|x| x.exp::<S>()),
        Unary::Ln => each!(|x| x.map(f64::ln)),
        Unary::Sigmoid => each!(|x| x.sigmoid::<S>()),
        Unary::Erfc => each!(|x| erfc::<S, F>(x)),
    }
}

#[inline(always)]
fn erfc<S: Simd, F: Real>(x: F) -> F {
    let (two, mut exponent) = (F::of(2.0), F::zeroed());
    let t = two / (two + x.map(f64::abs));
    for coefficient in ERFC_POLYNOMIAL {
        exponent = exponent * t + F::of(coefficient.into());
    }
    let tail = t * (exponent - x * x).exp::<S>();
    if x < F::zeroed() { two - tail } else { tail }
}

#[inline(always)]
fn binary<F: Real>(function: Binary, values: &mut [F], a: &[F], b: &[F]) {
    match function {
        Binary::Add => zip(values, a, b, |a, b| a + b),
        Binary::Sub => zip(values, a, b, |a, b| a - b),
        Binary::Mul => zip(values, a, b, |a, b| a * b),
        Binary::Div => zip(values, a, b, |a, b| a / b),
        Binary::Min => zip(values, a, b, |a, b| a.map(|a| a.min(b.into()))),
        Binary::Max => zip(values, a, b, |a, b| a.map(|a| a.max(b.into()))),
        Binary::Below => zip(values, a, b, |a, b| F::of(if a < b { 1.0 } else { 0.0 })),
    }
}

/// Either operand may be one value for all.
#[inline(always)]
fn zip<F: Real>(values: &mut [F], a: &[F], b: &[F], function: impl Fn(F, F) -> F) {
    match (a, b) {
        (&[a], b) => values.iter_mut().zip(b).for_each(|(value, &b)| *value = function(a, b)),
        (a, &[b]) => values.iter_mut().zip(a).for_each(|(value, &a)| *value = function(a, b)),
        _ => values.iter_mut().zip(a).zip(b).for_each(|((value, &a), &b)| *value = function(a, b)),
    }
}
