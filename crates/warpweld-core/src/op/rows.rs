//! Elementwise ops and norms.

use arrayvec::ArrayVec;

use super::formula::{Constants, MOST_INPUTS, Node, Unary};
use super::signature::Signature;
use super::{DType, Expr, Formula, Shape, Tensor};
use crate::{Result, ensure};

/// A formula over the rows of some tensors. Its outputs are shaped like its first input, and may be
/// the very same views as inputs.
pub struct Rows {
    /// What is computed.
    pub formula: Formula,
    /// The formula's numbers.
    pub constants: Constants,
    /// The formula's inputs, with their names. Any may repeat along an axis, by a stride of zero.
    pub inputs: ArrayVec<(&'static str, Tensor), MOST_INPUTS>,
    /// The type of the outputs.
    pub dtype: DType,
}

impl Rows {
    /// Traces `body` over `inputs`.
    pub fn trace<const INPUTS: usize, const OUTPUTS: usize>(
        op: &'static str,
        inputs: [(&'static str, Tensor); INPUTS],
        dtype: DType,
        body: impl for<'a> FnOnce([Expr<'a>; INPUTS]) -> [Expr<'a>; OUTPUTS],
    ) -> Result<Self> {
        let (formula, constants) = Formula::trace(op, body)?;
        Ok(Self { formula, constants, inputs: inputs.into_iter().collect(), dtype })
    }

    /// The shape of every input and output.
    pub fn shape(&self) -> Shape {
        self.inputs[0].1.shape()
    }

    /// Whether an input or the output is f64.
    pub fn has_f64(&self) -> bool {
        self.dtype == DType::F64 || self.inputs.iter().any(|(_, x)| x.dtype() == DType::F64)
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let (op, nodes) = (signature.op, self.formula.nodes());
        let supplied = |node: &Node| match *node {
            Node::Input(index) => usize::from(index) < self.inputs.len(),
            Node::Constant(index) => usize::from(index) < self.constants.len(),
            _ => true,
        };
        ensure!(!nodes.is_empty() && nodes.iter().all(supplied), op, "the formula lacks operands");
        let is_single = |node: &Node| matches!(node, Node::Unary(Unary::Erfc | Unary::Ln, _));
        let dtypes = if nodes.iter().any(is_single) { DType::COMMON } else { DType::FLOATS };
        for (name, input) in &self.inputs {
            signature.rows((name, input), dtypes)?;
            signature.expect_shape((name, input), &self.shape())?;
        }
        ensure!(dtypes.contains(&self.dtype), op, "the output cannot be {}", self.dtype);
        let output = |_| signature.output_over(self.inputs.len(), self.dtype, &self.shape());
        self.formula.outputs().iter().try_for_each(output)
    }
}
