//! RMS normalisation of the residual stream into a product's operand:
//! `x / √(mean(x²) + eps) · weight`, one team a row, with the row held in registers.

use warpweld_core::op::Formula;
use warpweld_ptx::prelude::*;

use crate::formula::FormulaStage;
use crate::runtime::KernelSpec;
use crate::stage::{Handoff, Operand, OperandLayout, Team};

record! {
    /// The constants of a norm.
    pub struct NormArgs {
        /// One gain a column.
        weight: Address<f32>,
        /// What keeps the root from zero.
        eps: f32,
    }

    /// The buffers of the [`Norm`] kernel.
    pub struct NormRows {
        /// The constants.
        norm: NormArgs,
        /// The input.
        residual: Address<f32>,
        /// If the kernel gathers, the token of each row of the operand.
        tokens: Address<u32>,
        /// The output.
        operand: Address<F16x2>,
    }
}

/// The stage, once it has loaded what needs no input.
pub struct NormStage {
    team: Team,
    columns: u32,
    eps: Val<f32>,
    /// This thread's runs of four columns: whether it has the run, and its first column.
    runs: Vec<(Val<bool>, Val<u32>)>,
    weights: Vec<[Val<f32>; 4]>,
}

impl NormStage {
    /// Loads the weight. Call it before the wait for the input.
    pub fn prepare(team: Team, columns: u32, args: NormArgs<Traced>) -> Self {
        let runs: Vec<_> =
            team.deal(columns / 4).into_iter().map(|(has, i)| (has, i * 4)).collect();
        let load = |&(has, column): &(Val<bool>, _)| (args.weight + column).load_n_if(has, 0.0f32);
        Self { team, columns, eps: args.eps, weights: runs.iter().map(load).collect(), runs }
    }

    /// Normalises `input` into `row` of `operand`.
    pub fn run<S: Space>(
        self,
        scratch: &mut SharedMemory,
        handoff: Handoff,
        input: Ptr<Global, f32>,
        (operand, row): (Operand<S>, Val<u32>),
    ) {
        let places: Vec<_> = self.runs.iter().map(|&(has, column)| (has, input + column)).collect();
        let values = handoff.read::<f32, 4>(&places);
        // The weight comes first, so that it is applied while the team adds up the squares.
        let norm = Formula::trace("rms_norm", |[x, weight]| [x * weight * x.inverse_rms(0.0)]);
        let (formula, _) = norm.expect("it is short");
        let mut stage = FormulaStage::new(&formula, |_| self.eps);
        for (mean, of) in formula.means() {
            let squares = values.iter().map(|run| stage.sum(of, run.len(), |_, at| run[at]));
            let squares = squares.reduce(|a, b| a + b).expect("a row is not empty");
            stage.set_mean(mean, self.team.sum(scratch, squares) * (self.columns as f32).recip());
        }
        for ((&(has, column), values), weights) in self.runs.iter().zip(values).zip(self.weights) {
            for pair in [0, 2] {
                let [low, high] = [pair, pair + 1]
                    .map(|at| stage.outputs(|input| [values, weights][input][at])[0]);
                handoff.write(has, operand.pair(row, column + pair as u32), [Val::pack(low, high)]);
            }
        }
    }
}

/// The norm as a kernel of its own, one block a row, for batches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// The width of the residual stream.
    pub columns: u32,
    /// The layout of the operand.
    pub layout: OperandLayout,
    /// Whether the rows are a list of tokens, rather than all of them.
    pub gathers: bool,
}

impl KernelSpec for Norm {
    type Args = NormRows;

    fn build(&self, target: Target) -> Kernel {
        // About 16 columns a thread keeps loads in flight and leaves room for several blocks.
        let warps = self.columns.div_ceil(16 * WARP_LANES).min(32);
        let entry = Entry::new(format!("rms_norm_{}", self.columns), target, warps * WARP_LANES);
        Kernel::build(entry, |args: NormRows<Traced>| {
            launch_dependents();
            let row = block_index(Axis::X);
            let token = if self.gathers { (args.tokens + row).load() } else { row };
            let stage = NormStage::prepare(Team::first(warps), self.columns, args.norm);
            Handoff::Launch.wait();
            let input = args.residual + token.mul_wide(self.columns);
            let output = (Operand { layout: self.layout, start: args.operand }, row);
            stage.run(&mut SharedMemory::new(), Handoff::Launch, input, output);
        })
    }
}
