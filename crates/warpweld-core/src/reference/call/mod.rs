//! Stand-alone ops. Their tensors may be on any device: each is first copied here, as f64.

mod cache;
mod mhc;

use super::ops::{matmul, rms_norm, swiglu};
use crate::op::formula::{Binary, Node, Unary};
use crate::op::{Call, Lookup, Matrix, Op, Projection, Rows};
use crate::{Error, Result, Weight};

/// The elements of some tensors, each in row-major order.
type Values = Vec<Vec<f64>>;

/// What each of the tensors that `call` [writes](Call::written) should then hold, unrounded.
pub fn evaluate(call: &Call) -> Result<Values> {
    if !call.has_work() {
        return Ok(vec![Vec::new(); call.written().len()]);
    }
    match call.op() {
        Op::Rows(op) => rows(op),
        Op::Rotation(op) => cache::rotation(op),
        Op::Compaction(op) => cache::compaction(op),
        Op::Attention(op) => cache::attention(op),
        Op::Projection(op) => projection(call.name(), op),
        Op::Lookup(op) => lookup(call.name(), op),
        Op::Partials(op) => mhc::partials(op),
        Op::Coefficients(op) => mhc::coefficients(op),
        Op::Sinkhorn(op) => mhc::sinkhorn(op),
        Op::Mixing(op) => mhc::mixing(op),
        Op::Foreign(_) => Err(Error::invalid(call.name(), "a caller's kernel has no reference")),
    }
}

/// Does what `call` should do.
pub fn execute(call: &Call) -> Result<()> {
    let results = call.written().into_iter().zip(evaluate(call)?);
    results.into_iter().try_for_each(|(tensor, values)| tensor.write_f64(&values))
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn rows(op: &Rows) -> Result<Values> {
    let inputs: Values =
        op.inputs.iter().map(|(_, input)| input.to_f64()).collect::<Result<_>>()?;
    let (columns, mut outputs) =
        (op.shape().columns(), vec![Vec::new(); op.formula.outputs().len()]);
    for row in 0..op.shape().rows() {
        let mut steps: Values = Vec::new();
        for &node in op.formula.nodes() {
            let step = |index: u8| steps[usize::from(index)].iter().copied();
            steps.push(match node {
                Node::Input(index) => {
                    inputs[usize::from(index)][row * columns..][..columns].to_vec()
                }
                Node::Constant(index) => vec![op.constants[usize::from(index)]; columns],
                Node::Unary(function, a) => step(a).map(|a| unary(function, a)).collect(),
                Node::Binary(function, a, b) => {
                    step(a).zip(step(b)).map(|(a, b)| binary(function, a, b)).collect()
                }
                Node::Mean(a) => vec![step(a).sum::<f64>() / columns as f64; columns],
            });
        }
        for (output, &step) in outputs.iter_mut().zip(op.formula.outputs()) {
            output.extend(&steps[usize::from(step)]);
        }
    }
    Ok(outputs)
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Ln => x.ln(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Erfc => libm::erfc(x),
    }
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::Below => f64::from(a < b),
    }
}

fn source<'a>(op: &'static str, matrix: &'a Matrix) -> Result<&'a Weight> {
    let lost = "the reference reads only weights that were uploaded while an op was routed to it";
    matrix.source().ok_or_else(|| Error::invalid(op, lost))
}

fn projection(name: &'static str, op: &Projection) -> Result<Values> {
    let mut rows: Values = op.input.to_f64()?.chunks(op.matrix.columns()).map(Vec::from).collect();
    if let Some((weight, eps)) = &op.norm {
        let weight = weight.to_f64()?;
        rows.iter_mut().for_each(|row| *row = rms_norm(row, &weight, (*eps).into()));
    }
    let product = |matrix| source(name, matrix).map(|weight| matmul(weight, &rows).concat());
    let first = product(&op.matrix)?;
    Ok(vec![match &op.up {
        Some(up) => swiglu(&first, &product(up)?),
        None => first,
    }])
}

fn lookup(name: &'static str, op: &Lookup) -> Result<Values> {
    let table = source(name, &op.table)?;
    let row = |id: u32| match (id as usize) < table.rows() {
        true => table.decode_row(id as usize),
        false => vec![0.0; table.columns()],
    };
    Ok(vec![op.ids.to_vec()?.into_iter().flat_map(row).map(f64::from).collect()])
}
