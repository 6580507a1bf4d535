//! Hyper-connections. A task takes a token through all the steps of a call while it is in the cache.

use warpweld_core::op::Tensor;
use warpweld_core::op::mhc::{
    Coefficients, Convention, Goal, MOST_STREAMS, Mixing, Partials, SINKHORN_ROUNDS, Sinkhorn,
    Sums, width,
};

use super::real::{Real, add_scaled, dot, take};
use super::view::{Line, View};
use super::{Worker, for_each};
use crate::pool::{Pool, Scratch};
use crate::simd::Simd;

impl<S: Simd> Worker<S> {
    pub fn partials(&mut self, op: &Partials, outputs: &[Tensor]) {
        let [tokens, depth, columns] = op.sizes();
        let (weights, length) =
            (transpose(op, &mut self.pool, &mut self.table), depth.div_ceil(op.splits));
        for_each!(self, op.splits * tokens, length * columns, |scratch, number| {
            let (split, token) = (number / tokens, number % tokens);
            let (start, end) = (depth.min(split * length), depth.min((split + 1) * length));
            let [x, sums] = take::<f32, 2>(scratch, [end - start, columns + 1]);
            View::new(&op.input).at([token, start]).load(x);
            multiply(x, weights.chunks(depth).map(|weights| &weights[start..end]), sums);
            // SAFETY: this split of this token is this task's.
            unsafe {
                View::new(&outputs[0]).at([split, token, 0]).store(&sums[..columns]);
                View::new(&outputs[1]).at([split, token]).store(&sums[columns..]);
            }
        });
    }

    pub fn coefficients(&mut self, op: &Coefficients, outputs: &[Tensor]) {
        let ([tokens, depth, columns], n) = (op.sizes(), op.streams);
        let (weights, held) = match &op.sums {
            Sums::Fresh(source) => (transpose(source, &mut self.pool, &mut self.table), depth),
            Sums::Given { .. } => (&[][..], 0),
        };
        let [first, last] = [&outputs[0], &outputs[outputs.len() - 1]].map(View::new);
        for_each!(self, tokens, (held + 1) * columns, |scratch, token| {
            let [x, read, sums, y] =
                take::<f32, 4>(scratch, [held, held / n, columns + 1, columns + 1]);
            match &op.sums {
                Sums::Fresh(source) => {
                    View::new(&source.input).row(token).load(x);
                    multiply(x, weights.chunks(depth), sums);
                }
                Sums::Given { dots, squares, .. } => {
                    sums.fill(0.0);
                    for split in 0..squares.shape().rows() {
                        View::new(dots).at([split, token, 0]).load(&mut y[..columns]);
                        View::new(squares).at([split, token]).load(&mut y[columns..]);
                        add_scaled::<S>(sums, 1.0, y);
                    }
                }
            }
            let (y, rms) = (&mut y[..columns], (sums[columns] / depth as f32 + op.eps).sqrt());
            View::new(&op.bias).row(0).load(y);
            for (column, (y, dot)) in y.iter_mut().zip(sums).enumerate() {
                let section = (column / n).min(2);
                let z = if rms == 0.0 { *y } else { op.alphas[section] * *dot / rms + *y };
                *y = [z.sigmoid::<S>() + op.convention.epsilon() as f32, 2.0 * z.sigmoid::<S>(), z]
                    [section];
            }
            if op.goal == Goal::Read {
                balance(&mut y[2 * n..], n, op.convention);
            }
            // SAFETY: the token's rows of the outputs are this task's.
            unsafe {
                if op.goal != Goal::Head {
                    first.row(token).store(y);
                }
                match op.goal {
                    Goal::Logits => last.at([token]).store(&[rms]),
                    Goal::Read | Goal::Head => {
                        weigh::<S>(x, y[..n].iter().copied(), read, last.row(token))
                    }
                }
            }
        });
    }

    pub fn sinkhorn(&mut self, op: &Sinkhorn, output: &Tensor) {
        let n = op.streams();
        for_each!(self, output.shape().rows(), 100 * n * n, |scratch, token| {
            let [y] = take::<f32, 1>(scratch, [width(n)]);
            View::new(&op.coefficients).row(token).load(y);
            balance(&mut y[2 * n..], n, op.convention);
            // SAFETY: the token's row is this task's, also if it is the input's.
            unsafe { View::new(output).row(token).store(y) };
        });
    }

    pub fn mixing(&mut self, op: &Mixing, output: &Tensor) {
        let [_, tokens, n, columns] = op.streams.shape().padded();
        for_each!(self, tokens, n * columns, |scratch, token| {
            let [x, mixed, y] = take::<f32, 3>(scratch, [(n + 1) * columns, columns, width(n)]);
            View::new(&op.coefficients).row(token).load(y);
            let streams = (0..n).map(|stream| View::new(&op.streams).at([token, stream, 0]));
            for (line, values) in streams
                .chain(op.sublayer.iter().map(|f| View::new(f).row(token)))
                .zip(x.chunks_mut(columns))
            {
                line.load(values);
            }
            // SAFETY: the token's rows of the output are this task's.
            unsafe {
                if op.sublayer.is_none() {
                    weigh::<S>(x, y[..n].iter().copied(), mixed, View::new(output).row(token));
                }
                for to in (0..n).filter(|_| op.sublayer.is_some()) {
                    let columns =
                        (0..n).map(|from| op.convention.column(n, [to, from])).chain([n + to]);
                    weigh::<S>(
                        x,
                        columns.map(|column| y[column]),
                        mixed,
                        View::new(output).at([token, to, 0]),
                    );
                }
            }
        });
    }
}

/// The weights as f32 `[L, K]`.
fn transpose<'a>(op: &Partials, pool: &mut Pool, table: &'a mut Scratch) -> &'a [f32] {
    let [_, depth, columns] = op.sizes();
    let [weights] = take(table, [columns * depth]);
    pool.for_chunks(weights, depth, |_, column, weights| {
        View::new(&op.weight).swap(2, 3).row(column).load(weights)
    });
    weights
}

/// Sets `sums` to the product of `x` with each of `weights`, and then with itself.
#[inline(always)]
fn multiply<'a>(x: &'a [f32], weights: impl Iterator<Item = &'a [f32]>, sums: &mut [f32]) {
    for (sum, weights) in sums.iter_mut().zip(weights.chain([x])) {
        *sum = dot(x, weights);
    }
}

/// Stores `Σ weights[j] · streams[j]`, by way of `sums`.
///
/// # Safety
/// As for [`Line::store`].
#[inline(always)]
unsafe fn weigh<S: Simd>(
    streams: &[f32],
    weights: impl Iterator<Item = f32>,
    sums: &mut [f32],
    to: Line,
) {
    sums.fill(0.0);
    for (stream, weight) in streams.chunks(sums.len()).zip(weights) {
        add_scaled::<S>(sums, weight, stream);
    }
    // SAFETY: the caller promises the same.
    unsafe { to.store(sums) };
}

/// Sinkhorn's iteration on the logits `m`.
fn balance(logits: &mut [f32], n: usize, convention: Convention) {
    let (epsilon, mut m) = (convention.epsilon(), [[0.0; MOST_STREAMS]; MOST_STREAMS]);
    let m = &mut m[..n];
    for (row, logits) in m.iter_mut().zip(logits.chunks(n)) {
        let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        let log_sum = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum::<f64>().ln();
        row.iter_mut()
            .zip(logits)
            .for_each(|(log, &logit)| *log = f64::from(logit) - top - log_sum);
    }
    for column in 0..n {
        // Without ε a column may be scaled as it suits, which keeps it from underflowing.
        let top = if epsilon == 0.0 {
            m.iter().map(|row| row[column]).fold(f64::MIN, f64::max)
        } else {
            0.0
        };
        m.iter_mut().for_each(|row| row[column] = (row[column] - top).exp() + epsilon);
    }
    for round in 0..SINKHORN_ROUNDS {
        for row in m.iter_mut().filter(|_| round > 0) {
            let factor = (row[..n].iter().sum::<f64>() + epsilon).recip();
            row[..n].iter_mut().for_each(|entry| *entry *= factor);
        }
        for column in 0..n {
            let factor = (m.iter().map(|row| row[column]).sum::<f64>() + epsilon).recip();
            m.iter_mut().for_each(|row| row[column] *= factor);
        }
    }
    logits.iter_mut().enumerate().for_each(|(at, entry)| *entry = m[at / n][at % n] as f32);
}
