//! Ops on each element alone.

use warpweld_core::ensure;
use warpweld_core::op::{Op, Rows};

use super::Operand::{Each, Shared};
use crate::{DType, Device, Expr, Input, Pending, Result, Tensor};

/// The two forms of GELU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gelu {
    /// `½x (1 + erf(x / √2))`.
    #[default]
    Erf,
    /// `½x (1 + tanh(√(2 / π) (x + 0.044715 x³)))`.
    Tanh,
}

impl Gelu {
    fn of(self, x: Expr) -> Expr {
        if self == Self::Erf { x.gelu() } else { x.gelu_tanh() }
    }
}

/// # Elementwise ops
///
/// The inputs and the output have one shape, unless that says otherwise. All but GELU take f64 too.
impl Device {
    /// `a + b`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let a = device.tensor(&[1.0f32, 2.0], &[2])?;
    /// device.add(&a, &[10.0f32, 20.0]).write_to(&a)?;
    /// assert_eq!(a.to_vec::<f32>()?, [11.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add(&self, a: impl Input, b: impl Input) -> Pending<'_, 1> {
        self.formula("add", [Each("a", a.on(self)), Each("b", b.on(self))], |[a, b]| [a + b])
    }

    /// `a · b`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.mul(&[2.0f32, 3.0], &[4.0f32, 5.0]).to_vec::<f32>()?, [8.0, 15.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mul(&self, a: impl Input, b: impl Input) -> Pending<'_, 1> {
        self.formula("mul", [Each("a", a.on(self)), Each("b", b.on(self))], |[a, b]| [a * b])
    }

    /// `x[r, c] + bias[c]`, for `x` of `[R, C]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let x = device.zeros(DType::F32, &[2, 2])?;
    /// device.bias_add(&x, &[1.0f32, 2.0]).write_to(&x)?;
    /// assert_eq!(x.to_vec::<f32>()?, [1.0, 2.0, 1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn bias_add(&self, x: impl Input, bias: impl Input) -> Pending<'_, 1> {
        let operands = [Each("x", x.on(self)), Shared("the bias", bias.on(self))];
        self.formula("bias_add", operands, |[x, bias]| [x + bias])
    }

    /// `silu(x) = x / (1 + e⁻ˣ)`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.silu(&[0.0f32, 64.0]).to_vec::<f32>()?, [0.0, 64.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn silu(&self, x: impl Input) -> Pending<'_, 1> {
        self.formula("silu", [Each("x", x.on(self))], |[x]| [x.silu()])
    }

    /// `silu(gate) · up`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.swiglu(&[64.0f32], &[0.5f32]).to_vec::<f32>()?, [32.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn swiglu(&self, gate: impl Input, up: impl Input) -> Pending<'_, 1> {
        self.gated("swiglu", self.pair(gate, up), |gate| gate.silu())
    }

    /// [`swiglu`](Self::swiglu) of `[R, 2C]`, whose rows are `C` gates and then `C` ups, to `[R, C]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.swiglu_packed(&[64.0f32, 0.5]).to_vec::<f32>()?, [32.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn swiglu_packed(&self, packed: impl Input) -> Pending<'_, 1> {
        self.gated("swiglu", self.halves("swiglu", packed), |gate| gate.silu())
    }

    /// `gelu(x)`, in either form.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.gelu(&[0.0f32, 32.0], Gelu::Erf).to_vec::<f32>()?, [0.0, 32.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gelu(&self, x: impl Input, form: Gelu) -> Pending<'_, 1> {
        self.formula("gelu", [Each("x", x.on(self))], |[x]| [form.of(x)])
    }

    /// `gelu(gate) · up`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.geglu(&[32.0f32], &[0.5f32], Gelu::Tanh).to_vec::<f32>()?, [16.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn geglu(&self, gate: impl Input, up: impl Input, form: Gelu) -> Pending<'_, 1> {
        self.gated("geglu", self.pair(gate, up), |gate| form.of(gate))
    }

    /// [`geglu`](Self::geglu) of `[R, 2C]`, whose rows are `C` gates and then `C` ups, to `[R, C]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.geglu_packed(&[32.0f32, 0.5], Gelu::Erf).to_vec::<f32>()?, [16.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn geglu_packed(&self, packed: impl Input, form: Gelu) -> Pending<'_, 1> {
        self.gated("geglu", self.halves("geglu", packed), |gate| form.of(gate))
    }

    /// Any expression of up to four inputs, as one kernel. It may use a row's [`mean`](Expr::mean).
    ///
    /// `body` runs on the host, at each call. Numbers in it are the kernel's arguments, so changing
    /// them compiles nothing. It may have 64 steps and 16 numbers.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let (a, b, cap) = ([1.0f32, -3.0], [2.0f32, 2.0], 5.0);
    /// let y = device.map([&a, &b], |[a, b]| (a * b).max(-cap).min(cap));
    /// assert_eq!(y.to_vec::<f32>()?, [2.0, -5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn map<const INPUTS: usize>(
        &self,
        inputs: [impl Input; INPUTS],
        body: impl for<'a> FnOnce([Expr<'a>; INPUTS]) -> Expr<'a>,
    ) -> Pending<'_, 1> {
        let mut names = ["input 1", "input 2", "input 3", "input 4"].into_iter();
        let operands = inputs.map(|input| Each(names.next().unwrap_or_default(), input.on(self)));
        self.formula("map", operands, |inputs| [body(inputs)])
    }

    /// `x`, rounded to `dtype`. It also makes a view dense.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.copy(&[1.5f32], DType::BF16).to_vec::<bf16>()?, [bf16::from_f32(1.5)]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy(&self, x: impl Input, dtype: DType) -> Pending<'_, 1> {
        self.pending("copy", || {
            Rows::trace("copy", [("x", x.on(self)?)], dtype, |x| x).map(Op::Rows)
        })
    }

    fn gated(
        &self,
        op: &'static str,
        inputs: Result<[Tensor; 2]>,
        activation: impl for<'a> FnOnce(Expr<'a>) -> Expr<'a>,
    ) -> Pending<'_, 1> {
        match inputs {
            Ok([gate, up]) => {
                self.formula(op, [Each("gate", Ok(gate)), Each("up", Ok(up))], |[gate, up]| {
                    [activation(gate) * up]
                })
            }
            Err(error) => self.pending(op, || Err(error)),
        }
    }

    fn pair(&self, gate: impl Input, up: impl Input) -> Result<[Tensor; 2]> {
        Ok([gate.on(self)?, up.on(self)?])
    }

    /// The two halves of each row.
    fn halves(&self, op: &'static str, packed: impl Input) -> Result<[Tensor; 2]> {
        let packed = packed.on(self)?;
        let (shape, half) = (packed.shape(), packed.shape().columns() / 2);
        ensure!(shape.columns() == 2 * half, op, "the input must be [R, 2C], not {shape:?}");
        Ok([
            packed.narrow(shape.len() - 1, 0..half)?,
            packed.narrow(shape.len() - 1, half..2 * half)?,
        ])
    }
}
