//! Manifold-constrained hyper-connections.
//!
//! A token has `n` residual streams of `C` values, and one row of `n (n + 2)` f32 coefficients:
//! `n` *pre* weights, `n` *post* weights, and the matrix `M`, row by row.

use super::signature::Signature;
use super::{DType, Tensor};
use crate::{Result, ensure};

/// The most streams.
pub const MOST_STREAMS: usize = 16;
/// The rounds of Sinkhorn's iteration.
pub const SINKHORN_ROUNDS: u32 = 20;

/// The details in which published models differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Convention {
    /// The weights are `[K, L]`, nothing is added to any divisor, and `M[i, j]` is the weight of
    /// input stream `j` in output stream `i`.
    #[default]
    Paper,
    /// The weights are `[L, K]`, and `M` is applied transposed. ε = 10⁻⁶ is added to pre, to the row
    /// softmax that Sinkhorn starts from, and to every divisor after that.
    DeepSeekV4,
}

impl Convention {
    /// Its ε.
    pub fn epsilon(self) -> f64 {
        if self == Self::DeepSeekV4 { 1e-6 } else { 0.0 }
    }

    /// The column that holds the weight of input stream `from` in output stream `to`.
    pub fn column(self, streams: usize, [to, from]: [usize; 2]) -> usize {
        let (row, column) = if self == Self::DeepSeekV4 { (from, to) } else { (to, from) };
        (2 + row) * streams + column
    }
}

/// The coefficients in a row, for `streams` streams.
pub const fn width(streams: usize) -> usize {
    streams * (streams + 2)
}

/// For each split of `K`, the dot products `[S, T, L]` and the sums of squares `[S, T]`.
pub struct Partials {
    /// `[T, K]`.
    pub input: Tensor,
    /// `[K, L]`, in f32 or the input's type.
    pub weight: Tensor,
    /// `S`. Split `s` covers `⌈K / S⌉` values from `s · ⌈K / S⌉` on, or those that are left.
    pub splits: usize,
}

impl Partials {
    /// `[T, K, L]`.
    pub fn sizes(&self) -> [usize; 3] {
        let shape = self.input.shape();
        [shape.rows(), shape.columns(), self.weight.shape().columns()]
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let [tokens, _, width] = self.check_inputs(signature)?;
        ensure!(self.splits > 0, signature.op, "there must be at least one split");
        signature.output(DType::F32, &[self.splits, tokens, width])?;
        signature.output(DType::F32, &[self.splits, tokens])
    }

    fn check_inputs<'a>(&'a self, signature: &mut Signature<'a>) -> Result<[usize; 3]> {
        let [_, depth] = signature.axes(("x", &self.input), DType::COMMON, ["T", "K"])?;
        let dtypes = [self.input.dtype(), DType::F32];
        let dtypes = &dtypes[usize::from(dtypes[0] == DType::F32)..];
        let [rows, width] = signature.axes(("the weight", &self.weight), dtypes, ["K", "L"])?;
        ensure!(depth > 0 && width > 0, signature.op, "K and L must be at least 1");
        ensure!(rows == depth, signature.op, "the weight's K must be {depth} like x's, not {rows}");
        Ok(self.sizes())
    }
}

/// Where [`Coefficients`] get their sums from.
pub enum Sums {
    /// They compute them, in as many splits as suit the device.
    Fresh(Partials),
    /// They add up the outputs of [`Partials`], in order.
    Given {
        /// `[S, T, L]`.
        dots: Tensor,
        /// `[S, T]`.
        squares: Tensor,
        /// `K`.
        depth: usize,
    },
}

/// How far [`Coefficients`] go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    /// The outputs are the coefficients, with logits for `M`, and each token's RMS.
    Logits,
    /// The outputs are the coefficients after Sinkhorn, and the streams weighed by pre.
    Read,
    /// There is only pre, and the output is the streams weighed by it.
    Head,
}

/// `z = α · (x · W) / rms(x) + bias`; pre is `σ(z)`, post `2σ(z)`, and the rest keep `z`.
pub struct Coefficients {
    /// `x · W` and `Σ x²`.
    pub sums: Sums,
    /// f32 `[L]`.
    pub bias: Tensor,
    /// The α of pre, of post and of the rest.
    pub alphas: [f32; 3],
    /// What is added to the mean square. Where the RMS is zero, `z` is the bias.
    pub eps: f32,
    /// `n`.
    pub streams: usize,
    /// The details.
    pub convention: Convention,
    /// The outputs.
    pub goal: Goal,
}

impl Coefficients {
    /// `[T, K, L]`.
    pub fn sizes(&self) -> [usize; 3] {
        match &self.sums {
            Sums::Fresh(partials) => partials.sizes(),
            Sums::Given { dots, depth, .. } => {
                let [_, _, tokens, width] = dots.shape().padded();
                [tokens, *depth, width]
            }
        }
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let (op, n, [tokens, depth, columns]) = (signature.op, self.streams, self.sizes());
        let dtype = match &self.sums {
            Sums::Fresh(partials) => {
                partials.check_inputs(signature).map(|_| partials.input.dtype())?
            }
            Sums::Given { dots, squares, .. } => {
                let [splits, ..] =
                    signature.axes(("dots", dots), &[DType::F32], ["S", "T", "L"])?;
                signature.exactly(("squares", squares), DType::F32, &[splits, tokens])?;
                ensure!(splits > 0 && depth > 0, op, "S and K must be at least 1");
                ensure!(self.goal == Goal::Logits, op, "reading the streams needs them");
                DType::F32
            }
        };
        signature.exactly(("the bias", &self.bias), DType::F32, &[columns])?;
        ensure!(self.eps >= 0.0, op, "eps must not be negative, and is {}", self.eps);
        check_streams(op, n)?;
        if self.goal == Goal::Logits {
            ensure!(
                columns >= 2 * n,
                op,
                "L must be at least {} for {n} streams, not {columns}",
                2 * n
            );
            signature.output(DType::F32, &[tokens, columns])?;
            return signature.output(DType::F32, &[tokens]);
        }
        let expected = if self.goal == Goal::Head { n } else { width(n) };
        ensure!(columns == expected, op, "L must be {expected} for {n} streams, not {columns}");
        ensure!(depth % n == 0, op, "K must be a multiple of {n} streams, not {depth}");
        if self.goal == Goal::Read {
            signature.output(DType::F32, &[tokens, columns])?;
        }
        signature.output(dtype, &[tokens, depth / n])
    }
}

/// Takes the logits in each row's `M` to a doubly stochastic matrix, and copies pre and post.
pub struct Sinkhorn {
    /// f32 `[T, n (n + 2)]`.
    pub coefficients: Tensor,
    /// The details.
    pub convention: Convention,
}

impl Sinkhorn {
    /// `n`.
    pub fn streams(&self) -> usize {
        (self.coefficients.shape().columns() + 1).isqrt() - 1
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let [_, columns] = signature.axes(("y", &self.coefficients), &[DType::F32], ["T", "L"])?;
        ensure!(
            columns == width(self.streams()),
            signature.op,
            "L must be n (n + 2), not {columns}"
        );
        check_streams(signature.op, self.streams())?;
        signature.output_over(1, DType::F32, &self.coefficients.shape())
    }
}

/// Weighted sums of each token's streams.
pub struct Mixing {
    /// `[T, n, C]`.
    pub streams: Tensor,
    /// f32 `[T, n (n + 2)]`.
    pub coefficients: Tensor,
    /// Without it, the output is `Σ pre[j] · X[j]`. With it, stream `i` of the output is
    /// `post[i] · F + Σ M[i, j] · X[j]`, where this is `F`, of shape `[T, C]`.
    pub sublayer: Option<Tensor>,
    /// The details.
    pub convention: Convention,
}

impl Mixing {
    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let [tokens, n, columns] =
            signature.axes(("x", &self.streams), DType::COMMON, ["T", "n", "C"])?;
        check_streams(signature.op, n)?;
        signature.exactly(("y", &self.coefficients), DType::F32, &[tokens, width(n)])?;
        let dtype = self.streams.dtype();
        let Some(sublayer) = &self.sublayer else {
            return signature.output(dtype, &[tokens, columns]);
        };
        signature.exactly(("f", sublayer), dtype, &[tokens, columns])?;
        signature.output(dtype, &[tokens, n, columns])
    }
}

fn check_streams(op: &'static str, streams: usize) -> Result<()> {
    let fits = (1..=MOST_STREAMS).contains(&streams);
    ensure!(fits, op, "there must be 1 to {MOST_STREAMS} streams, not {streams}");
    Ok(())
}
