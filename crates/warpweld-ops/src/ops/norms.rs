//! Norms over rows, with what comes before or after them fused in.

use warpweld_core::ensure;

use super::Operand::{self, Each, Shared};
use crate::{Device, Expr, Input, Pending};

/// The numbers of a norm. An `f64` converts to one, as its eps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// What keeps the root from zero: typically 10⁻⁵ or 10⁻⁶.
    pub eps: f64,
    /// What is added to the weight: 1 in Gemma, and 0 in most models.
    pub offset: f64,
}

impl From<f64> for Norm {
    fn from(eps: f64) -> Self {
        Self { eps, offset: 0.0 }
    }
}

impl Norm {
    /// `N(x) · w′`.
    fn apply<'a>(self, x: Expr<'a>, weight: Expr<'a>) -> Expr<'a> {
        x.rms_normed(self.eps) * (weight + self.offset)
    }
}

/// # Norms
///
/// `x` is `[R, C]`, or has more axes of rows. `N(x) = x / √(mean(x²) + eps)` for each row, and
/// `w′ = weight + offset`, for a weight of `[C]`. Rows may have any width. All take f64 too.
impl Device {
    /// `(x − μ) / √(v + eps) · w′ + bias`, for each row's mean μ and variance v.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.layer_norm(&[1.0f64, 3.0], &[1.0f64; 2], &[10.0f64; 2], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [9.0, 11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn layer_norm(
        &self,
        x: impl Input,
        weight: impl Input,
        bias: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        let operands =
            [Each("x", x.on(self)), self.weight(weight), Shared("the bias", bias.on(self))];
        self.norm("layer_norm", operands, norm.into(), |norm, [x, weight, bias]| {
            [norm.apply(x.centred(), weight) + bias]
        })
    }

    /// `N(x) · w′`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let gemma = Norm { eps: 0.0, offset: 1.0 };
    /// let y = device.rms_norm(&[2.0f64, -2.0], &[0.5f64, 1.0], gemma);
    /// assert_eq!(y.to_vec::<f64>()?, [1.5, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rms_norm(
        &self,
        x: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        self.plain_norm("rms_norm", x, weight, norm.into())
    }

    /// [`rms_norm`](Self::rms_norm) of each head of `[H, D]` or `[T, H, D]`, with one weight of `[D]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.head_rms_norm((&[2.0f64, 2.0, 4.0, -4.0], [2, 2]), &[1.0f64; 2], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn head_rms_norm(
        &self,
        x: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        self.plain_norm("head_rms_norm", x, weight, norm.into())
    }

    /// `N(q) · wq′` and `N(k) · wk′` in one launch, for `q` and `k` of one shape.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let both = device.dual_rms_norm([&[2.0f64], &[-4.0]], [&[3.0f64], &[5.0]], 0.0);
    /// assert_eq!(both.to_vec::<f64, f64>()?, (vec![3.0], vec![-5.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn dual_rms_norm(
        &self,
        [q, k]: [impl Input; 2],
        [wq, wk]: [impl Input; 2],
        norm: impl Into<Norm>,
    ) -> Pending<'_, 2> {
        let operands = [
            Each("q", q.on(self)),
            Each("k", k.on(self)),
            Shared("wq", wq.on(self)),
            Shared("wk", wk.on(self)),
        ];
        self.norm("dual_rms_norm", operands, norm.into(), |norm, [q, k, wq, wk]| {
            [norm.apply(q, wq), norm.apply(k, wk)]
        })
    }

    /// `N(s) · w′` and `s`, where `s = x + residual`. The norm sees `s` before it is rounded.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let x = device.tensor(&[1.0f64, 3.0], &[2])?;
    /// let residual = device.tensor(&[3.0f64, 1.0], &[2])?;
    /// device.add_rms_norm(&x, &residual, &[1.0f64; 2], 0.0).write_to([&x, &residual])?;
    /// assert_eq!([x.to_vec::<f64>()?, residual.to_vec()?], [[1.0; 2], [4.0; 2]]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add_rms_norm(
        &self,
        x: impl Input,
        residual: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 2> {
        let operands = self.with_second(x, ("the residual", residual), weight);
        self.norm("add_rms_norm", operands, norm.into(), |norm, [x, residual, weight]| {
            let sum = x + residual;
            [norm.apply(sum, weight), sum]
        })
    }

    /// [`add_rms_norm`](Self::add_rms_norm) without its second output.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.add_rms_norm_only(&[1.0f64], &[3.0f64], &[5.0f64], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add_rms_norm_only(
        &self,
        x: impl Input,
        residual: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        let operands = self.with_second(x, ("the residual", residual), weight);
        self.norm("add_rms_norm", operands, norm.into(), |norm, [x, residual, weight]| {
            [norm.apply(x + residual, weight)]
        })
    }

    /// `residual + N(x) · w′`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.rms_norm_then_add(&[4.0f64], &[10.0f64], &[5.0f64], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [15.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rms_norm_then_add(
        &self,
        x: impl Input,
        residual: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        let operands = self.with_second(x, ("the residual", residual), weight);
        self.norm("rms_norm_then_add", operands, norm.into(), |norm, [x, residual, weight]| {
            [residual + norm.apply(x, weight)]
        })
    }

    /// `silu(N(x) · w′) · up`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.rms_norm_swiglu(&[4.0f64], &[0.5f64], &[64.0f64], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [32.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rms_norm_swiglu(
        &self,
        x: impl Input,
        up: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        let operands = self.with_second(x, ("up", up), weight);
        self.norm("rms_norm_swiglu", operands, norm.into(), |norm, [x, up, weight]| {
            [norm.apply(x, weight).silu() * up]
        })
    }

    /// `N(x) · w′ · silu(gate)`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.gated_rms_norm(&[4.0f64], &[64.0f64], &[0.5f64], 0.0);
    /// assert_eq!(y.to_vec::<f64>()?, [32.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gated_rms_norm(
        &self,
        x: impl Input,
        gate: impl Input,
        weight: impl Input,
        norm: impl Into<Norm>,
    ) -> Pending<'_, 1> {
        let operands = self.with_second(x, ("gate", gate), weight);
        self.norm("gated_rms_norm", operands, norm.into(), |norm, [x, gate, weight]| {
            [norm.apply(x, weight) * gate.silu()]
        })
    }

    fn plain_norm(
        &self,
        op: &'static str,
        x: impl Input,
        weight: impl Input,
        norm: Norm,
    ) -> Pending<'_, 1> {
        self.norm(op, [Each("x", x.on(self)), self.weight(weight)], norm, |norm, [x, weight]| {
            [norm.apply(x, weight)]
        })
    }

    fn norm<const INPUTS: usize, const OUTPUTS: usize>(
        &self,
        op: &'static str,
        operands: [Operand; INPUTS],
        norm: Norm,
        body: impl for<'a> FnOnce(Norm, [Expr<'a>; INPUTS]) -> [Expr<'a>; OUTPUTS],
    ) -> Pending<'_, OUTPUTS> {
        match check_eps(op, norm.eps) {
            Ok(()) => self.formula(op, operands, |inputs| body(norm, inputs)),
            Err(error) => self.pending(op, || Err(error)),
        }
    }

    fn weight(&self, weight: impl Input) -> Operand {
        Shared("the weight", weight.on(self))
    }

    fn with_second(
        &self,
        x: impl Input,
        (name, second): (&'static str, impl Input),
        weight: impl Input,
    ) -> [Operand; 3] {
        [Each("x", x.on(self)), Each(name, second.on(self)), self.weight(weight)]
    }
}

pub(super) fn check_eps(op: &'static str, eps: f64) -> crate::Result<()> {
    ensure!(eps >= 0.0 && eps.is_finite(), op, "eps must be finite and not negative, not {eps}");
    Ok(())
}
