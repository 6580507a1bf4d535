//! Hyper-connections, as four steps: sums over `K`, the `gates` that turn those into coefficients,
//! Sinkhorn's iteration, and the `mixing` of streams.
//!
//! The sums of many half-precision tokens come from one `sweep` on the tensor cores, which also
//! weighs the streams by pre while it has them. The sums of all others are plain [`Dots`].

mod balancing;
mod gates;
mod mixing;
mod sweep;

use warpweld_core::Result;
use warpweld_core::op::mhc::{Coefficients, Goal, Mixing, Partials, Sinkhorn, Sums};
use warpweld_core::op::{DType, Shape, Tensor};

use self::sweep::Sweep;
use super::dots::Dots;
use super::queue::Queue;
use super::view::View;

/// The most splits that are worth adding up, and the fewest columns that are worth one.
const MOST_SPLITS: usize = 32;
const SPLIT_COLUMNS: usize = 512;

pub fn partials(queue: &mut Queue, op: &Partials, outputs: &[Tensor]) -> Result<()> {
    dots(queue, op, [&outputs[0], &outputs[1]].map(View::from))
}

fn dots(queue: &mut Queue, op: &Partials, [output, squares]: [View; 2]) -> Result<()> {
    let weights = [View::from(&op.weight).swap(2, 3)].into_iter().collect();
    Dots { input: (&op.input).into(), norm: None, weights, output, squares: Some(squares) }
        .queue(queue)
}

pub fn coefficients(queue: &mut Queue, op: &Coefficients, outputs: &[Tensor]) -> Result<()> {
    let [first, last] = [&outputs[0], &outputs[outputs.len() - 1]].map(View::from);
    let source = match &op.sums {
        Sums::Given { dots, squares, .. } => {
            return gates::queue(queue, op, [dots, squares].map(View::from), first, Some(last));
        }
        Sums::Fresh(source) => source,
    };
    let [tokens, depth, columns] = op.sizes();
    let streams = streams_of(&source.input, op.streams)?;
    let read = (op.goal != Goal::Logits).then_some(last);
    let sweep = streams.and_then(|streams| {
        Sweep::choose(queue, op, streams, View::from(&source.weight).swap(2, 3), read)
    });
    let idle = (queue.multiprocessors() * 8).div_ceil(tokens);
    let splits = sweep
        .as_ref()
        .map_or(depth.div_ceil(SPLIT_COLUMNS).min(idle).min(MOST_SPLITS), Sweep::splits);
    let [rows, notices, pre] = queue.scratch([
        (DType::F32, &[splits, tokens, sweep::row_floats(columns)]),
        (DType::F32, &[sweep.as_ref().map_or(0, Sweep::notice_floats)]),
        (DType::F32, &[if op.goal == Goal::Head { tokens } else { 0 }, columns]),
    ])?;
    let mut squares = rows.resized(Shape::new(&[splits, tokens])?);
    squares.layout.strides = [0, 0, rows.layout.strides[1], rows.layout.strides[2]];
    let sums = [
        rows.starting_at([0, 0, 0, sweep::FIRST_DOT])
            .resized(Shape::new(&[splits, tokens, columns])?),
        squares,
    ];
    match &sweep {
        Some(sweep) => sweep.queue(queue, [rows, notices])?,
        None => dots(queue, source, sums)?,
    }
    let y = if op.goal == Goal::Head { pre } else { first };
    gates::queue(queue, op, sums, y, (op.goal == Goal::Logits).then_some(last))?;
    if op.goal == Goal::Read {
        balancing::queue(queue, op.streams, op.convention, [y, y])?;
    }
    match streams.zip(read).filter(|_| !sweep.is_some_and(|sweep| sweep.reads())) {
        Some((streams, output)) => mixing::queue(queue, op.convention, [streams, y, output], None),
        None => Ok(()),
    }
}

/// `[T, K]` as `[T, n, C]`, if `K` is a multiple of `n`.
fn streams_of(input: &Tensor, n: usize) -> Result<Option<View>> {
    let mut view = View::from(input);
    let ([_, _, tokens, depth], [_, _, down, along]) = (view.sizes(), view.layout.strides);
    view.layout.shape = Shape::new(&[tokens, n, depth / n])?;
    view.layout.strides = [0, down, depth / n * along, along];
    Ok((depth % n == 0).then_some(view))
}

pub fn sinkhorn(queue: &mut Queue, op: &Sinkhorn, output: &Tensor) -> Result<()> {
    balancing::queue(queue, op.streams(), op.convention, [&op.coefficients, output].map(View::from))
}

pub fn mixing(queue: &mut Queue, op: &Mixing, output: &Tensor) -> Result<()> {
    let views = [&op.streams, &op.coefficients, output].map(View::from);
    mixing::queue(queue, op.convention, views, op.sublayer.as_ref().map(View::from))
}
