//! The ops. Each method says what it computes, as a member of one of the core's families.

mod cache;
mod elementwise;
mod mhc;
mod norms;
mod projections;
mod rope;

use warpweld_core::ensure;
use warpweld_core::op::{Op, Rows};

pub use self::elementwise::Gelu;
pub use self::mhc::Mhc;
pub use self::norms::Norm;
pub use self::rope::{Frequencies, Rope};
use crate::{Device, Expr, Pending, Result, Tensor};

/// An input of a formula, under the name that the op's documentation gives it.
enum Operand {
    /// It has the first input's shape.
    Each(&'static str, Result<Tensor>),
    /// It is one row, for all the rows of the first input.
    Shared(&'static str, Result<Tensor>),
}

impl Device {
    /// A formula whose inputs and outputs all have one type.
    fn formula<const INPUTS: usize, const OUTPUTS: usize>(
        &self,
        op: &'static str,
        operands: [Operand; INPUTS],
        body: impl for<'a> FnOnce([Expr<'a>; INPUTS]) -> [Expr<'a>; OUTPUTS],
    ) -> Pending<'_, OUTPUTS> {
        self.pending(op, || {
            let mut inputs = arrayvec::ArrayVec::<_, INPUTS>::new();
            for operand in operands {
                inputs.push(operand.beside(op, inputs.first())?);
            }
            let inputs = inputs.into_inner().expect("each operand gave an input");
            let dtype = inputs[0].1.dtype();
            Rows::trace(op, inputs, dtype, body).map(Op::Rows)
        })
    }
}

impl Operand {
    /// The input, in the shape of the `first` one.
    fn beside(
        self,
        op: &'static str,
        first: Option<&(&str, Tensor)>,
    ) -> Result<(&'static str, Tensor)> {
        let is_shared = matches!(self, Self::Shared(..));
        let (Self::Each(name, tensor) | Self::Shared(name, tensor)) = self;
        let tensor = tensor?;
        let Some((first_name, first)) = first else { return Ok((name, tensor)) };
        let (dtype, shape) = (first.dtype(), first.shape());
        ensure!(
            tensor.dtype() == dtype,
            op,
            "{name} must be {dtype} like {first_name}, not {}",
            tensor.dtype()
        );
        if !is_shared {
            return Ok((name, tensor));
        }
        let fits = tensor.shape().padded() == [1, 1, 1, shape.columns()];
        ensure!(fits, op, "{name} must be [{}], not {:?}", shape.columns(), tensor.shape());
        Ok((name, tensor.broadcast(&shape)?))
    }
}
