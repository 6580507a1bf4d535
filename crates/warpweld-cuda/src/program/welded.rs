//! The welded lowering: a table of steps for the one kernel that decodes a single stream.

use warpweld_core::Result;
use warpweld_ptx::prelude::*;

use super::model::{Model, Role, Step};
use crate::attention::{BatchShape, BatchTable};
use crate::embed::EmbedArgs;
use crate::product::ProductArgs;
use crate::runtime::{Buffer, Gpu, Launch};
use crate::weld::{Body, Unwrite, UnwriteArgs, Weld, WeldArgs, WeldStep};

/// The steps' outputs start on cache lines of their own.
const LINE_WORDS: usize = 32;

pub struct Welded {
    gpu: Gpu,
    weld: Weld,
    count: u32,
    table: Buffer<u8>,
    /// An output for each step, so that none is written twice in one token.
    outputs: Buffer<u32>,
}

impl Welded {
    /// The batches that it runs.
    pub const BATCH: BatchShape = BatchShape { sequences: 1, tokens: 1, logit_rows: 1, runs: 1 };

    /// Welds the model, unless this device cannot run the result.
    pub fn new(
        gpu: &Gpu,
        model: &Model,
        batch: &BatchTable,
        logits: Address<f32>,
    ) -> Result<Option<Self>> {
        let device = gpu.properties();
        let (mut bodies, mut numbers) = (Vec::new(), Vec::new());
        for step in &model.steps {
            let body = match step {
                Step::Embed(embed, _) => Body::Embed(embed.clone()),
                Step::Product(_, product, _) => Body::product(product.clone(), device),
                Step::Attention(step) => Body::attention(step.shape(), device),
            };
            let known = bodies.iter().position(|other| *other == body);
            numbers.push(known.unwrap_or(bodies.len()) as u32);
            bodies.extend(known.is_none().then_some(body));
        }
        let Some(weld) = Weld::new(bodies, device) else { return Ok(None) };

        let words: Vec<_> = model
            .steps
            .iter()
            .map(|step| output_words(step).next_multiple_of(LINE_WORDS))
            .collect();
        let outputs = gpu.allocate::<u32>(words.iter().sum())?;
        let mut output = outputs.address().cast::<f32>();
        let (mut previous, mut residual, mut table) = (output, output, Vec::new());
        for ((step, body), words) in model.steps.iter().zip(numbers).zip(words) {
            let mut row = WeldStep { body, ..Default::default() };
            match *step {
                Step::Embed(_, table) => {
                    row.embed =
                        EmbedArgs { table, tokens: batch.addresses(Self::BATCH).tokens, output };
                }
                Step::Attention(ref step) => {
                    row.layer = step.layer(batch, Self::BATCH, previous);
                    row.splits = step.splits(Self::BATCH);
                    row.product.output = output;
                }
                Step::Product(role, _, args) => {
                    let output = if role == Role::Logits { logits } else { output };
                    row.product =
                        ProductArgs { operand: previous.cast(), residual, output, ..args };
                    if role == Role::AddProjection {
                        residual = output;
                    }
                }
            }
            table.extend(row.to_bytes());
            (previous, output) = (output, output + words);
        }
        let (count, table) = (model.steps.len() as u32, gpu.upload(&table)?);
        Ok(Some(Self { gpu: gpu.clone(), weld, count, table, outputs }))
    }

    /// What must be unwritten before each token.
    pub fn outputs(&self) -> UnwriteArgs {
        UnwriteArgs { words: self.outputs.address(), count: self.outputs.len() as u32 }
    }

    /// The launches of one token. Given `clocks`, each block notes when it starts and ends each step.
    pub fn launches(&self, clocks: Option<Address<u64>>) -> Result<[Launch; 2]> {
        let grid = [self.gpu.properties().multiprocessors as u32, 1, 1];
        let mut weld = self.weld.clone();
        weld.timed = clocks.is_some();
        let (steps, clocks) = (self.table.address().cast(), clocks.unwrap_or_default());
        Ok([
            self.gpu.compile(&Unwrite)?.launch(grid, &self.outputs()),
            self.gpu
                .compile(&weld)?
                .launch(grid, &WeldArgs { steps, count: self.count, clocks })
                .cooperative(),
        ])
    }
}

/// The size of what a step hands to later ones.
fn output_words(step: &Step) -> usize {
    match step {
        Step::Embed(embed, _) => embed.columns as usize,
        Step::Attention(step) => step.outputs() as usize / 2,
        Step::Product(Role::Logits, ..) => 0,
        Step::Product(Role::GateUp, product, _) => product.outputs() as usize / 2,
        Step::Product(_, product, _) => product.outputs() as usize,
    }
}
