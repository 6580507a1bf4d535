//! Products with resident weights, and rows of them.

use warpweld_core::ensure;
use warpweld_core::op::{Lookup, Op, Projection};

use super::norms::check_eps;
use crate::{AsMatrix, DType, Device, Input, Pending, Result};

/// # Projections
///
/// Weights are `[N, K]`, [uploaded](Self::upload_matrix) once. Each op takes every
/// [`WeightType`](crate::WeightType), whatever its name says. `x` is `[M, K]`, and the output is
/// `[M, N]` in the same type.
///
/// Sums are f32, and f32 weights are multiplied in f32. With other weights a GPU rounds both
/// operands to f16, after scaling each row of `x` so that it cannot overflow. With quantised weights
/// a CPU rounds `x` to int8 in groups of 32, except in precise mode and before SwiGLU.
impl Device {
    /// `x · Wᵀ`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let w = device.upload_matrix("w", &Weight::dense(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?)?;
    /// assert_eq!(device.matmul(&[1.0f32, 10.0], &w).to_vec::<f32>()?, [21.0, 43.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn matmul(&self, x: impl Input, weights: impl AsMatrix) -> Pending<'_, 1> {
        self.pending("matmul", || self.projection("matmul", x, weights).map(Op::Projection))
    }

    /// `W · x` for one row, in one launch that decodes `W` on the way.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// // Three rows of one 144-byte block, as a GGUF file stores them.
    /// device.upload_matrix("w", &Weight::new(WeightType::Q4_K, 3, 256, vec![0; 3 * 144].into())?)?;
    /// assert_eq!(device.q4k_gemv(&[1.0f32; 256], "w").to_vec::<f32>()?, [0.0; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn q4k_gemv(&self, x: impl Input, weights: impl AsMatrix) -> Pending<'_, 1> {
        self.pending("q4k_gemv", || {
            let projection = self.projection("q4k_gemv", x, weights)?;
            let shape = projection.input.shape();
            ensure!(shape.rows() <= 1, "q4k_gemv", "x must be one row, not {shape:?}");
            Ok(Op::Projection(projection))
        })
    }

    /// `x · Wᵀ` for any number of rows, decoding `W` on the way.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// device.upload_matrix("w", &Weight::new(WeightType::Q4_K, 3, 256, vec![0; 3 * 144].into())?)?;
    /// let y = device.q4k_gemm(&device.zeros(DType::BF16, &[5, 256])?, "w").run()?;
    /// assert_eq!(*y.shape(), [5, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn q4k_gemm(&self, x: impl Input, weights: impl AsMatrix) -> Pending<'_, 1> {
        self.pending("q4k_gemm", || self.projection("q4k_gemm", x, weights).map(Op::Projection))
    }

    /// `silu(x · gateᵀ) · (x · upᵀ)`. For f32 weights, or for one row, it is one launch.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// device.upload_matrix("gate", &Weight::vector(&[64.0, 0.0]))?;
    /// device.upload_matrix("up", &Weight::vector(&[0.0, 2.0]))?;
    /// assert_eq!(device.gate_up_swiglu(&[1.0f32; 2], ["gate", "up"]).to_vec::<f32>()?, [128.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gate_up_swiglu(&self, x: impl Input, matrices: [impl AsMatrix; 2]) -> Pending<'_, 1> {
        self.pending("gate_up_swiglu", || {
            self.gate_up("gate_up_swiglu", x, matrices).map(Op::Projection)
        })
    }

    /// [`gate_up_swiglu`](Self::gate_up_swiglu) of `x / √(mean(x²) + eps) · weight`. For one row it
    /// is one launch, and only the result reaches memory.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let blocks = Weight::new(WeightType::Q4_K, 3, 256, vec![0; 3 * 144].into())?;
    /// device.upload_matrices([("gate", &blocks), ("up", &blocks)])?;
    /// let y = device.norm_gate_up_swiglu_q4k(&[1.0f32; 256], &[1.0f32; 256], 1e-5, ["gate", "up"]);
    /// assert_eq!(y.to_vec::<f32>()?, [0.0; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn norm_gate_up_swiglu_q4k(
        &self,
        x: impl Input,
        weight: impl Input,
        eps: f64,
        matrices: [impl AsMatrix; 2],
    ) -> Pending<'_, 1> {
        const OP: &str = "norm_gate_up_swiglu_q4k";
        self.pending(OP, || {
            check_eps(OP, eps)?;
            let norm = Some((weight.on(self)?, eps as f32));
            Ok(Op::Projection(Projection { norm, ..self.gate_up(OP, x, matrices)? }))
        })
    }

    /// The rows of `table` that the u32 `ids` of `[T]` name, decoded exactly and rounded to `dtype`.
    /// An id past the last row is an error on the host, and gives zeros if it is on the device.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// device.upload_matrix("table", &Weight::dense(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?)?;
    /// assert_eq!(device.embed("table", &[1u32], DType::F32).to_vec::<f32>()?, [3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn embed<I: Input>(&self, table: impl AsMatrix, ids: I, dtype: DType) -> Pending<'_, 1> {
        self.pending("embed", || {
            let (table, ids) = (table.find("embed", self)?, ids.on(self)?);
            if I::ON_HOST && ids.dtype() == DType::U32 {
                let (top, rows) =
                    (ids.to_vec::<u32>()?.into_iter().max().unwrap_or(0), table.rows());
                ensure!(
                    (top as usize) < rows,
                    "embed",
                    "ids must be below {rows}, and one is {top}"
                );
            }
            Ok(Op::Lookup(Lookup { table, ids, dtype }))
        })
    }

    fn projection(
        &self,
        op: &'static str,
        x: impl Input,
        weights: impl AsMatrix,
    ) -> Result<Projection> {
        Ok(Projection { input: x.on(self)?, norm: None, matrix: weights.find(op, self)?, up: None })
    }

    fn gate_up(
        &self,
        op: &'static str,
        x: impl Input,
        [gate, up]: [impl AsMatrix; 2],
    ) -> Result<Projection> {
        Ok(Projection { up: Some(up.find(op, self)?), ..self.projection(op, x, gate)? })
    }
}
