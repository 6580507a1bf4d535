//! Projections, on the engine's products.
//!
//! Those multiply f16 operands into f32 sums. Here each row is first scaled to an RMS of one, so that
//! no activation overflows, and its sums are scaled back.
//!
//! | Case | Launches |
//! |---|---|
//! | f32 weights | one: [`Dots`], in f32 throughout |
//! | One token | one: the product, with the scaling before it and the rest after it |
//! | Up to 8 | the scaling, the product, and a formula over its sums |
//! | More | the scaling, and the product with the rest after it |

mod kernels;
mod packing;
mod scaling;

use std::collections::hash_map::Entry as Slot;
use std::sync::PoisonError;

use arrayvec::ArrayVec;
use warpweld_core::op::{DType, Formula, Matrix, Projection, Shape, Tensor};
use warpweld_core::plan::Activation;
use warpweld_core::{Error, Result, WeightType};
use warpweld_ptx::prelude::*;

use self::kernels::{Fused, FusedArgs, Scaled};
pub use self::packing::{Packed, pack};
use self::scaling::{Scaling, ScalingArgs, ScalingKernel};
use super::dots::Dots;
use super::queue::Queue;
use super::rows;
use super::view::{Format, View};
use crate::product::{Finish, Gemm, Gemv, Part, Product, ProductArgs};
use crate::runtime::{Compiled, Gpu, Start};
use crate::stage::OperandLayout;
use crate::weights::layout::BAND_ROWS;

/// The most tokens that go through the workspace at once, and the most values of theirs.
const MOST_TOKENS: usize = 4096;
const MOST_VALUES: usize = 1 << 27;

pub fn queue(queue: &mut Queue, op: &Projection, output: &Tensor) -> Result<()> {
    let (input, output) = (View::from(&op.input), View::from(output));
    let norm = op.norm.as_ref().map(|(weight, eps)| (View::from(weight), *eps));
    let plain: Option<ArrayVec<View, 2>> =
        op.matrices().map(|matrix| matrix.packed::<Packed>().plain).collect();
    if let Some(weights) = plain {
        return Dots { input, norm, weights, output, squares: None }.queue(queue);
    }
    if op.matrices().any(|matrix| matrix.ty() == WeightType::F32) {
        return Err(Error::Unsupported("on a GPU, gate and up are both f32 or neither is".into()));
    }
    let [_, _, tokens, outputs] = output.sizes();
    let side = outputs.max(op.matrix.columns()).next_power_of_two();
    let most = (MOST_VALUES / side).clamp(Gemm::MOST_PATCH_TOKENS as usize, MOST_TOKENS);
    (0..tokens).step_by(most).try_for_each(|first| {
        let [input, output] = [input, output].map(|view| view.starting_at([0, 0, first, 0]));
        queue_tokens(queue, op, Scaling::new(input, norm), most.min(tokens - first), output)
    })
}

fn queue_tokens(
    queue: &mut Queue,
    op: &Projection,
    (scaling, source): (Scaling, ScalingArgs),
    tokens: usize,
    output: View,
) -> Result<()> {
    let handle = |matrix: &Matrix| matrix.packed::<Packed>().handle;
    let weights = [Some(&op.matrix), op.up.as_ref(), None]
        .map(|matrix| matrix.map(handle).unwrap_or_default());
    let mut product =
        ProductArgs { weights, operand_unit: 1.0, tokens: tokens as u32, ..Default::default() };
    let request = Request {
        up: op.up.as_ref().map(Matrix::ty),
        tokens: tokens.next_power_of_two() as u32,
        scaling,
        output: output.format(1),
    };
    let (choice, blocks) = choice(queue.gpu, &op.matrix, request)?;
    let layout = match choice {
        Choice::One(ref kernel) => {
            let args = FusedArgs { source, output: output.strided(), product };
            return queue.start(kernel, blocks, &args, Start::Early);
        }
        Choice::Few(_) => OperandLayout::Fragments { rows: request.tokens },
        Choice::Many(_) => OperandLayout::Panels { rows: panel_rows(request.tokens) },
    };
    let (OperandLayout::Fragments { rows } | OperandLayout::Panels { rows }) = layout;
    let (outputs, terms) = (op.matrix.rows(), op.matrices().count());
    let band_outputs = outputs.next_multiple_of(BAND_ROWS);
    let sum_rows = if matches!(choice, Choice::Few(_)) { rows as usize } else { 1 };
    let [operand, units, sums] = queue.scratch([
        (DType::F16, &[rows as usize, scaling.padded_columns() as usize]),
        (DType::F32, &[tokens, 1]),
        (DType::F32, &[sum_rows, terms * band_outputs]),
    ])?;
    (product.operand, product.output) = (Address::new(operand.address), Address::new(sums.address));
    product.meeting = queue.meeting()?;
    let source =
        ScalingArgs { operand: product.operand, units: Address::new(units.address), ..source };
    queue.launch(&ScalingKernel { scaling, layout }, tokens, &source)?;
    match choice {
        Choice::Few(kernel) => queue.start(&kernel, blocks, &product, Start::Early)?,
        Choice::One(kernel) | Choice::Many(kernel) => {
            let args = FusedArgs { source, output: output.strided(), product };
            return queue.start(&kernel, blocks, &args, Start::Early);
        }
    }

    let (formula, _) = match terms {
        1 => Formula::trace("matmul", |[unit, sum]| [sum * unit]),
        _ => Formula::trace("swiglu", |[unit, gate, up]| [(gate * unit).silu() * (up * unit)]),
    }?;
    let terms = (0..terms).map(|term| sums.starting_at([0, 0, 0, term * band_outputs]));
    let shape = Shape::new(&[tokens, outputs])?;
    let views = [units].into_iter().chain(terms).chain([output]).map(|view| view.resized(shape));
    rows::queue_views(queue, (&formula, &[]), views.collect(), false)
}

/// All that the choice of a kernel depends on, besides the first matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Request {
    up: Option<WeightType>,
    /// A power of two.
    tokens: u32,
    scaling: Scaling,
    output: Format,
}

/// The product's kernel, by the number of tokens.
#[derive(Clone)]
enum Choice {
    One(Compiled<FusedArgs>),
    Few(Compiled<ProductArgs>),
    Many(Compiled<FusedArgs>),
}

fn panel_rows(tokens: u32) -> u32 {
    tokens.max(Gemm::MOST_PATCH_TOKENS)
}

/// A kernel and its blocks. Choosing allocates, so each matrix remembers its choices.
fn choice(gpu: &Gpu, matrix: &Matrix, request: Request) -> Result<(Choice, usize)> {
    let mut choices =
        matrix.packed::<Packed>().choices.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match choices.entry(request) {
        Slot::Occupied(known) => known.get().clone(),
        Slot::Vacant(place) => place.insert(choose(gpu, matrix, request)?).clone(),
    })
}

fn choose(
    gpu: &Gpu,
    matrix: &Matrix,
    Request { up, tokens, scaling, output }: Request,
) -> Result<(Choice, usize)> {
    let (device, outputs) = (gpu.properties(), matrix.rows() as u32);
    let product = |finish, rows| Product {
        columns: scaling.padded_columns(),
        parts: [matrix.ty()]
            .into_iter()
            .chain(up)
            .map(|ty| Part { ty: ty.carrier(), rows })
            .collect(),
        bias: false,
        finish,
    };
    let fused = product(
        if up.is_some() { Finish::Gated(Activation::Silu) } else { Finish::Store },
        outputs,
    );
    if tokens > 8 {
        let gemm = Gemm::choose(fused, tokens, panel_rows(tokens), device)?;
        let blocks = gemm.blocks(tokens, device) as usize;
        return Ok((Choice::Many(gpu.compile(&Scaled { gemm, outputs, output })?), blocks));
    }
    if tokens == 1
        && let Ok(gemv) = Gemv::choose(fused, 1, true, device)
    {
        let blocks = gemv.stage.blocks() as usize;
        return Ok((Choice::One(gpu.compile(&Fused { gemv, scaling, output })?), blocks));
    }
    let product = product(Finish::Store, outputs.next_multiple_of(BAND_ROWS as u32));
    let gemv = Gemv::choose(product, tokens, false, device)?;
    Ok((Choice::Few(gpu.compile(&gemv)?), gemv.stage.blocks() as usize))
}
