//! Hyper-connections.

use super::{Values, sigmoid};
use crate::Result;
use crate::op::mhc::{
    Coefficients, Convention, Goal, Mixing, Partials, SINKHORN_ROUNDS, Sinkhorn, Sums, width,
};

pub fn partials(op: &Partials) -> Result<Values> {
    let [_, depth, columns] = op.sizes();
    let (input, weight, length) =
        (op.input.to_f64()?, op.weight.to_f64()?, depth.div_ceil(op.splits));
    let (mut dots, mut squares) = (Vec::new(), Vec::new());
    for split in 0..op.splits {
        let covered = || split * length..depth.min((split + 1) * length);
        for x in input.chunks(depth) {
            dots.extend(
                (0..columns)
                    .map(|l| covered().map(|k| x[k] * weight[k * columns + l]).sum::<f64>()),
            );
            squares.push(covered().map(|k| x[k] * x[k]).sum());
        }
    }
    Ok(vec![dots, squares])
}

pub fn coefficients(op: &Coefficients) -> Result<Values> {
    let ([tokens, depth, columns], n) = (op.sizes(), op.streams);
    let (sums, streams) = match &op.sums {
        Sums::Fresh(op) => (partials(op)?, op.input.to_f64()?),
        Sums::Given { dots, squares, .. } => (vec![dots.to_f64()?, squares.to_f64()?], Vec::new()),
    };
    let total =
        |sums: &[f64], first: usize, count: usize| sums[first..].iter().step_by(count).sum::<f64>();
    let (bias, mut y, mut roots) = (op.bias.to_f64()?, Vec::new(), Vec::new());
    for token in 0..tokens {
        let rms = (total(&sums[1], token, tokens) / depth as f64 + f64::from(op.eps)).sqrt();
        for (column, bias) in bias.iter().enumerate() {
            let section = (column / n).min(2);
            let dot = total(&sums[0], token * columns + column, tokens * columns);
            let z =
                if rms == 0.0 { *bias } else { f64::from(op.alphas[section]) * dot / rms + bias };
            y.push([sigmoid(z) + op.convention.epsilon(), 2.0 * sigmoid(z), z][section]);
        }
        roots.push(rms);
    }
    if op.goal == Goal::Logits {
        return Ok(vec![y, roots]);
    }
    let read =
        streams.chunks(depth).zip(y.chunks(columns)).flat_map(|(x, y)| weigh(x, &y[..n])).collect();
    if op.goal == Goal::Head {
        return Ok(vec![read]);
    }
    y.chunks_mut(columns).for_each(|row| balance(&mut row[2 * n..], n, op.convention));
    Ok(vec![y, read])
}

pub fn sinkhorn(op: &Sinkhorn) -> Result<Values> {
    let (n, mut y) = (op.streams(), op.coefficients.to_f64()?);
    y.chunks_mut(width(n)).for_each(|row| balance(&mut row[2 * n..], n, op.convention));
    Ok(vec![y])
}

/// Sinkhorn's iteration on the logits `m`. It keeps logarithms throughout, so nothing overflows.
fn balance(m: &mut [f64], n: usize, convention: Convention) {
    let log_epsilon = convention.epsilon().ln();
    let log_sum = |logs: &[f64]| {
        let top = logs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        top + logs.iter().map(|log| (log - top).exp()).sum::<f64>().ln()
    };
    // Divides each line, whose starts and entries are these strides apart, by its sum and an addend.
    let divide = |m: &mut [f64], [starts, entries]: [usize; 2], log_addend: f64| {
        for line in 0..n {
            let places = || (0..n).map(|entry| line * starts + entry * entries);
            let divisor =
                log_sum(&places().map(|at| m[at]).chain([log_addend]).collect::<Vec<_>>());
            places().for_each(|at| m[at] -= divisor);
        }
    };
    let (rows, columns) = ([n, 1], [1, n]);
    divide(m, rows, f64::NEG_INFINITY);
    m.iter_mut().for_each(|log| *log = log_sum(&[*log, log_epsilon]));
    divide(m, columns, log_epsilon);
    for _ in 1..SINKHORN_ROUNDS {
        divide(m, rows, log_epsilon);
        divide(m, columns, log_epsilon);
    }
    m.iter_mut().for_each(|log| *log = log.exp());
}

/// `Σ weights[j] · streams[j]`.
fn weigh(streams: &[f64], weights: &[f64]) -> Vec<f64> {
    let columns = streams.len() / weights.len();
    let sum =
        |column| weights.iter().enumerate().map(|(j, w)| w * streams[j * columns + column]).sum();
    (0..columns).map(sum).collect()
}

pub fn mixing(op: &Mixing) -> Result<Values> {
    let [_, _, n, columns] = op.streams.shape().padded();
    let (streams, y) = (op.streams.to_f64()?, op.coefficients.to_f64()?);
    let tokens = streams.chunks(n * columns).zip(y.chunks(width(n)));
    let Some(sublayer) = &op.sublayer else {
        return Ok(vec![tokens.flat_map(|(x, y)| weigh(x, &y[..n])).collect()]);
    };
    let mut output = Vec::new();
    for ((x, y), f) in tokens.zip(sublayer.to_f64()?.chunks(columns)) {
        for to in 0..n {
            let weights: Vec<_> =
                (0..n).map(|from| y[op.convention.column(n, [to, from])]).collect();
            output.extend(weigh(x, &weights).iter().zip(f).map(|(mixed, f)| y[n + to] * f + mixed));
        }
    }
    Ok(vec![output])
}
