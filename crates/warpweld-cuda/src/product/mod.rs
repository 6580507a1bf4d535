//! Products of packed weights and f16 activations, with the bias and what follows it fused in.
//!
//! | Kernel | Tokens | Limit |
//! |---|---|---|
//! | [`Gemv`] | 1 to 8 | reading the weights |
//! | [`Gemm`] | any number | the tensor cores |
//!
//! Both put the weights on the 16-row side of the tensor cores and the tokens on the 8-column side.

mod gemm;
mod gemv;
#[cfg(test)]
mod tests;

pub use gemm::{Gemm, Meeting, SplitSums};
pub use gemv::{Gemv, GemvStage, Input};
use warpweld_core::WeightType;
use warpweld_ptx::prelude::*;

use crate::norm::NormArgs;
use crate::weights::Matrix;
use crate::weights::layout::{BAND_ROWS, tile_bytes, tile_columns};

/// The most matrices in one product.
pub const MOST_PARTS: usize = 3;

/// What SwiGLU's output is divided by on its way to f16, and the next product multiplied by.
///
/// It is the one activation that no norm bounds. This lets it reach 2 million, and resolves 2·10⁻⁶.
pub const SWIGLU_UNIT: f32 = 32.0;

/// What a product computes, for any number of tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The width of the input, a multiple of every part's tile.
    pub columns: u32,
    /// The matrices, whose outputs follow one another. All but the last are whole bands.
    pub parts: Vec<Part>,
    /// Whether a bias is added.
    pub bias: bool,
    /// What becomes of the sums.
    pub finish: Finish,
}

/// One packed matrix of a [`Product`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// The weights' type.
    pub ty: WeightType,
    /// The number of outputs.
    pub rows: u32,
}

/// What becomes of a product's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Finish {
    /// They are the output, in f32.
    Store,
    /// They are added to the residual stream.
    Add,
    /// The two parts are gate and up. The output is the next product's operand, laid out like this
    /// one's, in [`SWIGLU_UNIT`]s.
    SwiGlu,
}

record! {
    /// The buffers of a product.
    pub struct ProductArgs {
        /// The matrix of each part.
        weights: [Matrix; MOST_PARTS],
        /// One value for each row of each part.
        bias: Address<f32>,
        /// The operand, unless the product normalises the residual stream itself.
        operand: Address<F16x2>,
        /// What the operand's values are in units of.
        operand_unit: f32,
        /// The number of tokens.
        tokens: u32,
        /// The norm, if the product applies it.
        norm: NormArgs,
        /// The residual stream, to normalise or to add to.
        residual: Address<f32>,
        /// Where the result goes. [`Gemm`] adds in place, so there it is the residual stream.
        output: Address<f32>,
        /// For [`Gemm`], the meeting of a [`SplitSums`].
        meeting: Meeting,
    }
}

impl Part {
    fn bands(self) -> u32 {
        self.rows.div_ceil(BAND_ROWS as u32)
    }

    fn tile_bytes(self) -> u32 {
        tile_bytes(self.ty) as u32
    }

    fn tile_columns(self) -> u32 {
        tile_columns(self.ty) as u32
    }
}

impl Product {
    /// The width of the output.
    pub fn outputs(&self) -> u32 {
        match self.finish {
            Finish::SwiGlu => self.parts[0].rows,
            _ => self.parts.iter().map(|part| part.rows).sum(),
        }
    }

    /// The bands of the output.
    fn bands(&self) -> u32 {
        self.outputs().div_ceil(BAND_ROWS as u32)
    }

    /// The sums that go into one output: two for SwiGLU, and otherwise one.
    fn terms(&self) -> usize {
        if self.finish == Finish::SwiGlu { 2 } else { 1 }
    }

    /// The term that part `index` gives, and the first band of the output that it gives it for.
    fn place_of(&self, index: usize) -> (usize, u32) {
        match self.finish {
            Finish::SwiGlu => (index, 0),
            _ => (0, self.parts[..index].iter().map(|part| part.bands()).sum()),
        }
    }

    fn band_bytes(&self, index: usize) -> u32 {
        self.columns / self.parts[index].tile_columns() * self.parts[index].tile_bytes()
    }

    /// The bias of one term of output `row`.
    fn bias(&self, args: &ProductArgs<Traced>, term: usize, row: Val<u32>) -> Val<f32> {
        let at = args.bias.read_only() + row + term as u32 * self.outputs();
        at.load_if(row.lt(self.outputs()) & self.bias, 0.0f32)
    }

    /// A name for profilers.
    fn name(&self, kernel: &str) -> String {
        let types: String = self.parts.iter().map(|part| format!("_{}", part.ty)).collect();
        format!("{kernel}_{:?}_{}x{}{types}", self.finish, self.outputs(), self.columns)
    }
}

/// `silu(gate) · up`, in [`SWIGLU_UNIT`]s.
fn swiglu(gate: Val<f32>, up: Val<f32>) -> Val<f32> {
    let decay = (gate * -std::f32::consts::LOG2_E).exp2_approx();
    gate * up * decay.fma(SWIGLU_UNIT, SWIGLU_UNIT).recip_approx()
}
