//! Lowers a plan to kernels, and runs batches through them.

mod model;
mod stepped;
#[cfg(test)]
mod tests;
mod timeline;
mod welded;

use std::collections::HashMap;

use warpweld_core::{
    Backend, Batch, Capacity, Error, PAGE_TOKENS, Plan, Program, Progress, Result, Span, Weights,
};
use warpweld_ptx::Target;
use warpweld_ptx::sim::Settings;

use self::model::{Model, Placement};
use self::stepped::{Sizes, Stepped};
use self::welded::Welded;
use crate::attention::{BatchShape, BatchTable};
use crate::runtime::{Buffer, Command, Gpu, Graph, Pinned};

/// The most shapes of batch whose launches are kept.
const MOST_PASSES: usize = 256;

/// The GPU back end.
#[derive(Clone, Debug)]
pub struct Cuda {
    gpu: Gpu,
    welds: bool,
}

impl Cuda {
    /// Opens GPU `ordinal`, to generate code for `target` or else for the best that it runs.
    pub fn open(ordinal: usize, target: Option<Target>) -> Result<Self> {
        Gpu::cuda(ordinal, target).map(Self::on)
    }

    /// Runs the same kernels in the simulator.
    pub fn simulated(target: Option<Target>) -> Self {
        Self::on(Gpu::simulated(target.map_or_else(Settings::default, Settings::for_target)))
    }

    /// The back end on an open device.
    pub fn on(gpu: Gpu) -> Self {
        Self { gpu, welds: crate::tune("WELD", 1) == 1 }
    }

    /// Decodes with one kernel a step, even where the welded kernel could run.
    pub fn stepped(self) -> Self {
        Self { welds: false, ..self }
    }

    /// The device.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}

impl Backend for Cuda {
    fn description(&self) -> String {
        let device = self.gpu.properties();
        format!("{} ({})", device.name, device.target)
    }

    fn compile(
        &self,
        plan: &Plan,
        weights: &Weights,
        capacity: Capacity,
        progress: Progress,
    ) -> Result<Box<dyn Program>> {
        let gpu = &self.gpu;
        let (placement, sizes) =
            (Placement::new(plan, weights)?, Sizes::new(plan, weights, capacity));
        let logits = Stepped::rows_written(capacity.logit_rows) * plan.vocabulary;
        let cache_bytes = capacity.pages.saturating_mul(PAGE_TOKENS * plan.cache_bytes_per_token());
        let other_bytes = placement.peak_bytes() + sizes.bytes() + logits * size_of::<f32>();
        let (needed_bytes, free_bytes) =
            (cache_bytes.saturating_add(other_bytes) as u64, gpu.free_bytes()?);
        if needed_bytes > free_bytes {
            return Err(Error::OutOfMemory { needed_bytes, free_bytes });
        }
        let (stepped, table) =
            (Stepped::new(gpu, sizes)?, BatchTable::new(gpu, capacity, plan.vocabulary)?);
        let (logits, host_logits) = (gpu.allocate(logits)?, gpu.pinned(logits)?);
        let model = placement.load(gpu, capacity, progress)?;
        let welded =
            if self.welds { Welded::new(gpu, &model, &table, logits.address())? } else { None };
        let (gpu, vocabulary, passes) = (gpu.clone(), plan.vocabulary, HashMap::new());
        Ok(Box::new(Lowered {
            gpu,
            vocabulary,
            passes,
            model,
            stepped,
            welded,
            table,
            logits,
            host_logits,
        }))
    }
}

/// The work for one shape of batch.
enum Pass {
    /// It has run once. Most shapes of prompt never come again, and are not worth a graph.
    Listed(Vec<Command>),
    Recorded(Graph),
}

struct Lowered {
    gpu: Gpu,
    vocabulary: usize,
    passes: HashMap<BatchShape, Pass>,
    model: Model,
    stepped: Stepped,
    welded: Option<Welded>,
    table: BatchTable,
    logits: Buffer<f32>,
    host_logits: Pinned<f32>,
}

impl Lowered {
    fn welded(&self, shape: BatchShape) -> Option<&Welded> {
        self.welded.as_ref().filter(|_| shape == Welded::BATCH)
    }

    fn commands(&self, shape: BatchShape) -> Result<Vec<Command>> {
        let launches = match self.welded(shape) {
            Some(welded) => welded.launches(None)?.into(),
            None => self
                .stepped
                .lower(&self.model, (&self.table, shape), self.logits.address())?
                .concat(),
        };
        let mut commands = vec![self.table.upload(shape)?];
        commands.extend(launches.into_iter().map(Command::from));
        commands
            .push(self.host_logits.copy_from(&self.logits, shape.logit_rows * self.vocabulary)?);
        Ok(commands)
    }
}

impl Program for Lowered {
    fn forward(&mut self, batch: &Batch) -> Result<&[f32]> {
        let shape = self.table.fill(batch)?;
        let pass = match self.passes.remove(&shape) {
            None => Pass::Listed(self.commands(shape)?),
            Some(Pass::Listed(commands)) => Pass::Recorded(self.gpu.record(commands)?),
            Some(recorded) => recorded,
        };
        if self.passes.len() == MOST_PASSES {
            self.passes.clear();
        }
        match self.passes.entry(shape).or_insert(pass) {
            Pass::Listed(commands) => self.gpu.run(commands.iter().cloned())?,
            Pass::Recorded(graph) => graph.replay()?,
        }
        // SAFETY: only this method queues copies to the array, and the slice borrows `self`.
        Ok(&unsafe { self.host_logits.wait() }?[..shape.logit_rows * self.vocabulary])
    }

    fn trace(&mut self, batch: &Batch) -> Result<Vec<Span>> {
        let shape = self.table.fill(batch)?;
        let Self { gpu, model, table, .. } = &*self;
        match self.welded(shape) {
            Some(welded) => timeline::welded(gpu, model, table.upload(shape)?, welded),
            None => {
                let steps = self.stepped.lower(model, (table, shape), self.logits.address())?;
                timeline::stepped(gpu, model, table.upload(shape)?, steps)
            }
        }
    }
}
