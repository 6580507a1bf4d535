//! Manifold-constrained hyper-connections.

use warpweld_core::ensure;
use warpweld_core::op::mhc::{Coefficients, Goal, Mixing, Partials, Sinkhorn, Sums};
use warpweld_core::op::{Op, Rows};

use crate::{Convention, Device, Input, Pending, Result, Tensor};

/// The parameters of one hyper-connection.
#[derive(Clone, Debug)]
pub struct Mhc {
    /// `n`, the number of residual streams: 1 to 16.
    pub streams: usize,
    /// `[K, L]`, or `[L, K]` in DeepSeek-V4's convention. It is f32, or has the streams' type.
    pub weight: Tensor,
    /// f32 `[L]`.
    pub bias: Tensor,
    /// The α of pre, of post and of `M`.
    pub alphas: [f32; 3],
    /// What is added to the mean square. Where the RMS is zero, `z` is the bias.
    pub eps: f32,
    /// The details.
    pub convention: Convention,
}

impl Mhc {
    /// A connection in the paper's convention, with αs of 1 and an eps of 0.
    pub fn new(streams: usize, weight: Tensor, bias: Tensor) -> Self {
        Self { streams, weight, bias, alphas: [1.0; 3], eps: 0.0, convention: Convention::Paper }
    }

    fn partials(&self, op: &'static str, x: Tensor, splits: usize) -> Result<Partials> {
        let input = match *x.shape() {
            [tokens, streams, columns] => {
                ensure!(
                    streams == self.streams,
                    op,
                    "x must have {} streams, not {streams}",
                    self.streams
                );
                let gaps = || {
                    crate::Error::invalid(
                        op,
                        format!("a token's streams must adjoin, unlike {x:?}"),
                    )
                };
                x.reshape(&[tokens, streams * columns]).map_err(|_| gaps())?
            }
            _ => x,
        };
        let rank = self.weight.shape().len();
        ensure!(rank == 2, op, "the weight must have two axes, not {rank}");
        let weight = match self.convention {
            Convention::Paper => self.weight.clone(),
            Convention::DeepSeekV4 => self.weight.transpose(0, 1)?,
        };
        Ok(Partials { input, weight, splits })
    }

    fn coefficients(&self, sums: Sums, goal: Goal) -> Op {
        let Self { streams, alphas, eps, convention, .. } = *self;
        Op::Coefficients(Coefficients {
            sums,
            bias: self.bias.clone(),
            alphas,
            eps,
            streams,
            convention,
            goal,
        })
    }
}

/// # Hyper-connections (mHC)
///
/// A token has `n` residual streams: `x` is `[T, n, C]`, also seen as `[T, K]`. Its coefficients are
/// one row of `y`, which is f32 `[T, L]` with `L = n (n + 2)`: `n` *pre* weights, `n` *post*
/// weights, and the matrix `M`, row by row.
///
/// A sublayer is [`mhc_prepare`](Self::mhc_prepare), the sublayer itself, then
/// [`mhc_apply`](Self::mhc_apply).
impl Device {
    /// `y` and each token's RMS `r`, which is `[T]`. With `z = α · (x · W) / r + bias`, pre is
    /// `σ(z)`, post is `2σ(z)`, and the other columns keep `z`. Any `K` and any `L ≥ 2n` will do.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let mhc = Mhc::new(1, device.zeros(DType::F32, &[2, 3])?, device.zeros(DType::F32, &[3])?);
    /// let (y, r) = device.mhc_coefficients(&[3.0f32, -3.0], &mhc).to_vec::<f32, f32>()?;
    /// assert_eq!((y, r), (vec![0.5, 1.0, 0.0], vec![3.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_coefficients(&self, x: impl Input, mhc: &Mhc) -> Pending<'_, 2> {
        self.mhc("mhc_coefficients", x, mhc, Goal::Logits)
    }

    /// The first half of [`mhc_coefficients`](Self::mhc_coefficients), in `S` splits of `⌈K / S⌉`
    /// columns: the dot products `[S, T, L]` and the sums of squares `[S, T]`. An empty split gives zeros.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let mhc = Mhc::new(1, device.zeros(DType::F32, &[2, 3])?, device.zeros(DType::F32, &[3])?);
    /// let (_, squares) = device.mhc_partials(&[3.0f32, 4.0], &mhc, 3).to_vec::<f32, f32>()?;
    /// assert_eq!(squares, [9.0, 16.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_partials(&self, x: impl Input, mhc: &Mhc, splits: usize) -> Pending<'_, 2> {
        self.pending("mhc_partials", || {
            mhc.partials("mhc_partials", x.on(self)?, splits).map(Op::Partials)
        })
    }

    /// The second half: it adds up the splits in ascending order, and gives `y` and `r`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let mhc = Mhc::new(1, device.zeros(DType::F32, &[2, 3])?, device.zeros(DType::F32, &[3])?);
    /// let [dots, squares] = device.mhc_partials(&[3.0f32, -3.0], &mhc, 2).run()?;
    /// let [y, r] = device.mhc_finalize(&dots, &squares, &mhc).run()?;
    /// assert_eq!(r.to_vec::<f32>()?, [3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_finalize(&self, dots: impl Input, squares: impl Input, mhc: &Mhc) -> Pending<'_, 2> {
        self.pending("mhc_finalize", || {
            let weight = mhc.weight.shape();
            let depth =
                if mhc.convention == Convention::Paper { weight.rows() } else { weight.columns() };
            Ok(mhc.coefficients(
                Sums::Given { dots: dots.on(self)?, squares: squares.on(self)?, depth },
                Goal::Logits,
            ))
        })
    }

    /// `y` with each `M` replaced by `exp(M)` after 20 rounds of dividing its rows and then its
    /// columns by their sums. Finite logits give finite results. The output may be `y` itself.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = device.tensor(&[0.0f32, 0.0, 0.0, 0.0, 200.0, -200.0, -200.0, 200.0], &[8])?;
    /// device.mhc_sinkhorn(&y, Convention::Paper).write_to(&y)?;
    /// assert_eq!(y.to_vec::<f32>()?[4..], [1.0, 0.0, 0.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_sinkhorn(&self, y: impl Input, convention: Convention) -> Pending<'_, 1> {
        self.pending("mhc_sinkhorn", || {
            Ok(Op::Sinkhorn(Sinkhorn { coefficients: y.on(self)?, convention }))
        })
    }

    /// A sublayer's input `Σ pre[j] · x[t, j]`, which is `[T, C]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let y = [1.0f32, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    /// assert_eq!(device.mhc_read((&[2.0f32, 6.0], [1, 2, 1]), &y).to_vec::<f32>()?, [5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_read(&self, x: impl Input, y: impl Input) -> Pending<'_, 1> {
        self.pending("mhc_read", || self.mixing(x, y, None, Convention::default()))
    }

    /// [Coefficients](Self::mhc_coefficients), [Sinkhorn](Self::mhc_sinkhorn) and the
    /// [read](Self::mhc_read) in one call, which gives `y` and the sublayer's input. For many tokens
    /// of up to four half-precision streams, it reads `x` only once.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let mhc = Mhc::new(2, device.zeros(DType::F32, &[2, 8])?, device.zeros(DType::F32, &[8])?);
    /// let [y, input] = device.mhc_prepare(&[2.0f32, 6.0], &mhc).run()?;
    /// assert_eq!(input.to_vec::<f32>()?, [4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_prepare(&self, x: impl Input, mhc: &Mhc) -> Pending<'_, 2> {
        self.mhc("mhc_prepare", x, mhc, Goal::Read)
    }

    /// The next streams: `post[i] · f[t] + Σ M[i, j] · x[t, j]`, for a sublayer's output `f` of
    /// `[T, C]`. The output is `[T, n, C]`, and cannot be `x`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let (x, y) = ((&[2.0f32, 6.0], [1, 2, 1]), [0.0f32, 0.0, 1.0, 2.0, 0.0, 1.0, 1.0, 0.0]);
    /// let next = device.mhc_apply(x, &[10.0f32], &y, Convention::Paper);
    /// assert_eq!(next.to_vec::<f32>()?, [16.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_apply(
        &self,
        x: impl Input,
        f: impl Input,
        y: impl Input,
        convention: Convention,
    ) -> Pending<'_, 1> {
        self.pending("mhc_apply", || self.mixing(x, y, Some(f.on(self)?), convention))
    }

    /// A model's first streams: `streams` copies of each row of `x`, from `[T, C]` to `[T, n, C]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// assert_eq!(device.mhc_expand(&[1.0f32, 2.0], 2).to_vec::<f32>()?, [1.0, 2.0, 1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_expand(&self, x: impl Input, streams: usize) -> Pending<'_, 1> {
        self.pending("mhc_expand", || {
            let x = x.on(self)?;
            let (shape, [.., down, along]) = (x.shape(), x.layout().strides);
            ensure!(shape.len() <= 2, "mhc_expand", "x must be [T, C], not {shape:?}");
            let copies = x.view(0, &[shape.rows(), streams, shape.columns()], &[down, 0, along])?;
            Rows::trace("mhc_expand", [("x", copies)], x.dtype(), |x| x).map(Op::Rows)
        })
    }

    /// A model's last read, to `[T, C]`. Its `mhc` has only pre, so `L = n`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let head = Mhc::new(2, device.zeros(DType::F32, &[2, 2])?, device.zeros(DType::F32, &[2])?);
    /// assert_eq!(device.mhc_head(&[2.0f32, 6.0], &head).to_vec::<f32>()?, [4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mhc_head(&self, x: impl Input, mhc: &Mhc) -> Pending<'_, 1> {
        self.mhc("mhc_head", x, mhc, Goal::Head)
    }

    fn mhc<const OUTPUTS: usize>(
        &self,
        op: &'static str,
        x: impl Input,
        mhc: &Mhc,
        goal: Goal,
    ) -> Pending<'_, OUTPUTS> {
        self.pending(op, || {
            Ok(mhc.coefficients(Sums::Fresh(mhc.partials(op, x.on(self)?, 1)?), goal))
        })
    }

    fn mixing(
        &self,
        x: impl Input,
        y: impl Input,
        sublayer: Option<Tensor>,
        convention: Convention,
    ) -> Result<Op> {
        Ok(Op::Mixing(Mixing {
            streams: x.on(self)?,
            coefficients: y.on(self)?,
            sublayer,
            convention,
        }))
    }
}
