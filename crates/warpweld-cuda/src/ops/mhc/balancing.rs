//! Sinkhorn's iteration. A thread holds one row of a token's matrix, so rows are summed in
//! registers and columns by shuffles. The chain of 40 divisions limits it.

use warpweld_core::Result;
use warpweld_core::op::mhc::{Convention, SINKHORN_ROUNDS};
use warpweld_ptx::prelude::*;

use crate::ops::queue::{Queue, begin, blocks_for, entry, grid_thread};
use crate::ops::view::{Format, Strided, View};
use crate::real::Real;
use crate::runtime::KernelSpec;
use crate::stage::sum_lanes;

const THREADS: u32 = 128;

/// `views` are the input and the output.
pub fn queue(
    queue: &mut Queue,
    streams: usize,
    convention: Convention,
    views: [View; 2],
) -> Result<()> {
    let tokens = views[0].sizes()[2];
    let kernel = Balancing {
        formats: views.map(|view| view.format(1)),
        streams: streams as u32,
        convention,
    };
    let args = BalancingArgs { tensors: views.map(|view| view.strided()), tokens: tokens as u32 };
    queue.launch(&kernel, blocks_for(tokens * streams.next_power_of_two(), THREADS)?, &args)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Balancing {
    formats: [Format; 2],
    streams: u32,
    convention: Convention,
}

record! {
    struct BalancingArgs { tensors: [Strided; 2], tokens: u32 }
}

impl KernelSpec for Balancing {
    type Args = BalancingArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(entry("mhc_sinkhorn", target, THREADS, 128), |args: BalancingArgs<Traced>| {
            let (n, thread) = (self.streams, grid_thread());
            let (token, row) = (thread / self.lanes(), thread % self.lanes());
            let (is_row, [from, to]) = (
                row.lt(n),
                [0, 1].map(|side| args.tensors[side].line(self.formats[side], [token])),
            );
            let has = is_row & token.lt(args.tokens);
            let columns: Vec<_> = [row, row + n]
                .into_iter()
                .chain((0..n).map(|column| (row + 2) * n + column))
                .collect();
            begin();
            let mut values: Vec<Val<f32>> =
                columns.iter().map(|&column| from.get(has, column)).collect();
            let logits = values.split_off(2);
            values.extend(self.balance(is_row, &logits));
            columns
                .into_iter()
                .zip(values)
                .for_each(|(column, value)| to.put(has, column, &[value]));
        })
    }
}

impl Balancing {
    /// The lanes that a token has. Those past its rows hold zeros.
    fn lanes(&self) -> u32 {
        self.streams.next_power_of_two()
    }

    fn balance(&self, is_row: Val<bool>, logits: &[Val<f32>]) -> Vec<Val<f32>> {
        let epsilon = self.convention.epsilon() as f32;
        let inverse =
            |sum: Val<f32>| if epsilon == 0.0 { sum } else { sum + epsilon }.recip_approx();
        let matrix: Vec<_> = self.softmax(is_row, logits).into_iter().map(Var::new).collect();
        let divide_columns = || {
            let sums: Vec<_> =
                matrix.iter().map(|entry| sum_lanes(entry.get(), self.lanes())).collect();
            matrix
                .iter()
                .zip(sums)
                .for_each(|(entry, sum)| entry.update(|entry| entry * inverse(sum)));
        };
        divide_columns();
        for_range_rolled(1u32, SINKHORN_ROUNDS, 1u32, |_| {
            let factor =
                inverse(total(&matrix.iter().map(|entry| entry.get()).collect::<Vec<_>>()));
            let factor =
                if self.streams == self.lanes() { factor } else { select(is_row, factor, 0.0f32) };
            matrix.iter().for_each(|entry| entry.update(|entry| entry * factor));
            divide_columns();
        });
        matrix.into_iter().map(Var::get).collect()
    }

    /// The row's softmax, plus ε. Where there is no ε, each column is multiplied by whatever keeps
    /// it from underflowing, which the division that follows takes out again.
    fn softmax(&self, is_row: Val<bool>, logits: &[Val<f32>]) -> Vec<Val<f32>> {
        let top = logits.iter().copied().reduce(Val::max).unwrap_or_default();
        let lower =
            |&logit: &Val<f32>| select(!is_row | (logit - top).lt(f32::MIN), f32::MIN, logit - top);
        let lowered: Vec<Val<f32>> = logits.iter().map(lower).collect();
        let inverse = total(&lowered.iter().copied().map(<f32 as Real>::exp).collect::<Vec<_>>())
            .recip_approx();
        let entry = |log: Val<f32>| match self.convention {
            Convention::DeepSeekV4 => {
                <f32 as Real>::exp(log).fma(inverse, self.convention.epsilon() as f32)
            }
            Convention::Paper => {
                let top = (0..self.lanes().ilog2())
                    .fold(log, |top, bit| top.max(top.shuffle_xor(1u32 << bit)));
                <f32 as Real>::exp(log - top) * inverse
            }
        };
        lowered.into_iter().map(|log| select(is_row, entry(log), 0.0f32)).collect()
    }
}

/// The sum, as a tree.
fn total(terms: &[Val<f32>]) -> Val<f32> {
    let (low, high) = terms.split_at(terms.len() / 2);
    if low.is_empty() { high[0] } else { total(low) + total(high) }
}
