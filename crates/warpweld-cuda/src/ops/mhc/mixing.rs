//! Weighted sums of a token's streams. A thread has the same vector of each. Memory limits it.

use warpweld_core::Result;
use warpweld_core::op::mhc::Convention;
use warpweld_ptx::prelude::*;

use crate::ops::queue::{Queue, begin, blocks_for, entry, grid_thread};
use crate::ops::vector::Vector;
use crate::ops::view::{Format, Strided, View, widest};
use crate::runtime::KernelSpec;

const THREADS: u32 = 128;
/// The most values of the streams that a thread holds.
const HELD_VALUES: usize = 32;

/// With `sublayer` it gives the next streams, and without it the sublayer's input.
pub fn queue(
    queue: &mut Queue,
    convention: Convention,
    [streams, y, output]: [View; 3],
    sublayer: Option<View>,
) -> Result<()> {
    let [_, tokens, n, columns] = streams.sizes();
    let width = widest(streams.dtype, columns | (HELD_VALUES / n.next_power_of_two()));
    let kernel = MixingKernel {
        formats: [streams.format(width), y.format(1), output.format(width)],
        sublayer: sublayer.map(|view| view.format(width)),
        streams: n,
        width,
        convention,
    };
    let token_threads = columns / width as usize;
    let args = MixingArgs {
        tensors: [streams, y, output, sublayer.unwrap_or(output)].map(|view| view.strided()),
        tokens: tokens as u32,
        token_threads: token_threads as u32,
    };
    queue.launch(&kernel, blocks_for(tokens * token_threads, THREADS)?, &args)
}

/// `Σ weights[j] · vectors[j]`.
pub fn weigh(vectors: &[Vector], weights: &[Val<f32>]) -> Vec<Val<f32>> {
    let sum = |at| {
        let terms = vectors.iter().zip(weights).skip(1);
        terms.fold(vectors[0].get::<f32>(at) * weights[0], |sum, (vector, &weight)| {
            weight.fma(vector.get::<f32>(at), sum)
        })
    };
    (0..vectors[0].width).map(sum).collect()
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct MixingKernel {
    formats: [Format; 3],
    sublayer: Option<Format>,
    streams: usize,
    width: u32,
    convention: Convention,
}

record! {
    struct MixingArgs { tokens: u32, token_threads: u32, tensors: [Strided; 4] }
}

impl KernelSpec for MixingKernel {
    type Args = MixingArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(entry("mhc_mixing", target, THREADS, 96), |args: MixingArgs<Traced>| {
            let (thread, n, [streams, y, output, sublayer]) =
                (grid_thread(), self.streams, args.tensors);
            let (token, column) =
                (thread / args.token_threads, thread % args.token_threads * self.width);
            let all = Val::from(true);
            begin();
            when(token.lt(args.tokens), || {
                let stream = |j: usize| streams.line(self.formats[0], [token, (j as u32).into()]);
                let lines = (0..n)
                    .map(stream)
                    .chain(self.sublayer.map(|format| sublayer.line(format, [token])));
                let vectors: Vec<_> =
                    lines.map(|line| line.load(all, column, self.width)).collect();
                let y = y.line(self.formats[1], [token]);
                let coefficient = |index: usize| y.get::<f32>(all, index as u32);
                if self.sublayer.is_none() {
                    let pre: Vec<_> = (0..n).map(coefficient).collect();
                    return output.line(self.formats[2], [token]).put(
                        all,
                        column,
                        &weigh(&vectors, &pre),
                    );
                }
                let weights = |to: usize| -> (u32, Vec<_>) {
                    let mixed = (0..n).map(|from| self.convention.column(n, [to, from]));
                    (to as u32, mixed.chain([n + to]).map(coefficient).collect())
                };
                // A store may alias any later load, so several outputs' weights are loaded at once.
                for batch in (0..n).collect::<Vec<_>>().chunks(16usize.div_ceil(n)) {
                    for (to, weights) in batch.iter().copied().map(weights).collect::<Vec<_>>() {
                        output.line(self.formats[2], [token, to.into()]).put(
                            all,
                            column,
                            &weigh(&vectors, &weights),
                        );
                    }
                }
            });
        })
    }
}
