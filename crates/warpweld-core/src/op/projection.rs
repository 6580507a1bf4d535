//! Products with packed weights, and rows of them.

use std::fmt;
use std::sync::Arc;

use super::signature::Signature;
use super::{DType, Executor, Opaque, Tensor};
use crate::{Result, Weight, WeightType, ensure};

/// The most rows or columns of a matrix.
const MOST_SIDE: usize = 1 << 24;

/// Weights `[N, K]`, one row for each output, packed for one device and resident there. Clones
/// share them.
#[derive(Clone)]
pub struct Matrix(Arc<Resident>);

struct Resident {
    packed: Opaque,
    executor: Arc<dyn Executor>,
    ty: WeightType,
    shape: [usize; 2],
    source: Option<Weight>,
}

impl Matrix {
    /// Packs `weights` into one pool. If `keeps_source`, the reference can read the results too.
    #[doc(hidden)]
    pub fn pack(
        executor: &Arc<dyn Executor>,
        weights: &[Weight],
        keeps_source: bool,
    ) -> Result<Vec<Self>> {
        for weight in weights {
            let fits =
                [weight.rows(), weight.columns()].iter().all(|side| (1..=MOST_SIDE).contains(side));
            ensure!(fits, "upload", "a matrix has 1 to {MOST_SIDE} rows and columns: {weight:?}");
        }
        let resident = |(packed, weight): (Opaque, &Weight)| Resident {
            packed,
            executor: executor.clone(),
            ty: weight.ty(),
            shape: [weight.rows(), weight.columns()],
            source: keeps_source.then(|| weight.clone()),
        };
        let packed = executor.pack(weights)?.into_iter().zip(weights);
        Ok(packed.map(resident).map(Arc::new).map(Self).collect())
    }

    /// The type that it was uploaded in.
    pub fn ty(&self) -> WeightType {
        self.0.ty
    }

    /// `N`, the number of outputs.
    pub fn rows(&self) -> usize {
        self.0.shape[0]
    }

    /// `K`, the number of inputs.
    pub fn columns(&self) -> usize {
        self.0.shape[1]
    }

    /// What its device's [`Executor::pack`] made of it, which is a `T`.
    #[doc(hidden)]
    pub fn packed<T: 'static>(&self) -> &T {
        self.0.packed.downcast_ref().expect("a checked call's matrices are its executor's own")
    }

    pub(crate) fn source(&self) -> Option<&Weight> {
        self.0.source.as_ref()
    }

    fn check(&self, signature: &Signature) -> Result<()> {
        let is_here = Arc::ptr_eq(&self.0.executor, signature.executor);
        ensure!(is_here, signature.op, "the weights must be on this device, not another");
        Ok(())
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.0.ty, self.0.shape)
    }
}

/// `W · z` for each row `z` of the input, or `silu(W · z) · (U · z)` if there is a `U`.
pub struct Projection {
    /// `[M, K]`. The output is `[M, N]`, of the same type.
    pub input: Tensor,
    /// The weight `[K]` and the eps of an RMS norm that makes each row `z`.
    pub norm: Option<(Tensor, f32)>,
    /// `W`.
    pub matrix: Matrix,
    /// `U`.
    pub up: Option<Matrix>,
}

impl Projection {
    /// `W`, then `U` if there is one.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> + Clone {
        [&self.matrix].into_iter().chain(&self.up)
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let (op, Self { input, matrix, .. }) = (signature.op, self);
        let [rows, columns] = signature.axes(("x", input), DType::COMMON, ["M", "K"])?;
        signature.expect_shape(("x", input), &[rows, matrix.columns()])?;
        if let Some((weight, _)) = &self.norm {
            signature.exactly(("the norm's weight", weight), input.dtype(), &[columns])?;
        }
        for other in self.matrices() {
            other.check(signature)?;
            ensure!(
                other.0.shape == matrix.0.shape,
                op,
                "up must be {:?} like gate, not {other:?}",
                matrix.0.shape
            );
        }
        signature.output(input.dtype(), &input.shape().with_columns(matrix.rows())?)
    }
}

/// Rows of a matrix, by number. A number past its last row gives zeros.
pub struct Lookup {
    /// The matrix.
    pub table: Matrix,
    /// u32 `[T]`.
    pub ids: Tensor,
    /// The type of the output, which is `[T, K]`.
    pub dtype: DType,
}

impl Lookup {
    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        self.table.check(signature)?;
        let ([tokens], dtype) = (signature.indices(("ids", &self.ids), ["T"])?, self.dtype);
        ensure!(DType::COMMON.contains(&dtype), signature.op, "the output cannot be {dtype}");
        signature.output(dtype, &[tokens, self.table.columns()])
    }
}
