//! The stand-alone ops of [`warpweld_core::op`]: one module for each family.
//!
//! Each module reads in the same order. `queue` chooses a kernel for a call, as a plain record that
//! is also its key in the cache, and launches it. Then come the kernel's arguments and its body.
//!
//! Every kernel lets the next one start at once, and waits for the one before it until it first
//! touches memory. So a launch's own latency is hidden, in graphs and outside them.

mod attention;
mod compaction;
mod dots;
mod lookup;
mod mhc;
mod places;
mod pool;
mod projection;
mod queue;
mod rotation;
mod rows;
mod vector;
mod view;

use std::sync::{Arc, Mutex, PoisonError};

use warpweld_core::op::{Call, Executor, Memory, Op, Opaque, Replay};
use warpweld_core::{Result, Weight};

use self::pool::Pool;
use self::queue::{Queue, Workspace};
use crate::runtime::{Gpu, Launch};

/// Runs ops on a GPU or in the simulator.
pub struct GpuExecutor {
    gpu: Gpu,
    precise: bool,
    pool: Arc<Pool>,
    /// Holding it also keeps the launches of one call together.
    workspace: Mutex<Workspace>,
}

impl GpuExecutor {
    /// If `precise`, norms and rope compute in f64.
    pub fn new(gpu: Gpu, precise: bool) -> Self {
        Self { gpu, precise, pool: Arc::default(), workspace: Mutex::default() }
    }

    fn queue<'a>(
        &'a self,
        workspace: &'a mut Workspace,
        recording: Option<&'a mut Vec<Launch>>,
    ) -> Queue<'a> {
        Queue { gpu: &self.gpu, precise: self.precise, workspace, recording }
    }
}

impl Executor for GpuExecutor {
    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<Memory> {
        self.pool.allocate(&self.gpu, bytes, zeroed)
    }

    unsafe fn write(&self, address: u64, source: &[u8]) -> Result<()> {
        // SAFETY: the caller promises the same.
        unsafe { self.gpu.write(address, source) }
    }

    unsafe fn read(&self, address: u64, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller promises the same.
        unsafe { self.gpu.read(address, destination) }
    }

    fn pack(&self, weights: &[Weight]) -> Result<Vec<Opaque>> {
        projection::pack(&self.gpu, weights)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let mut workspace = self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        lower(&mut self.queue(&mut workspace, None), call)
    }

    unsafe fn record(&self, calls: &[Arc<Call>]) -> Result<Option<Replay>> {
        // A replay may come between the launches of a direct call, so it has a workspace of its own.
        let (mut workspace, mut launches) = (Workspace::default(), Vec::new());
        let mut queue = self.queue(&mut workspace, Some(&mut launches));
        calls.iter().try_for_each(|call| lower(&mut queue, call))?;
        let kept = (self.gpu.record(launches)?, workspace);
        Ok(Some(Box::new(move || {
            let (graph, _workspace) = &kept;
            graph.replay()
        })))
    }

    fn synchronize(&self) -> Result<()> {
        self.gpu.synchronize()
    }
}

fn lower(queue: &mut Queue, call: &Call) -> Result<()> {
    let outputs = call.outputs();
    match call.op() {
        Op::Rows(op) => rows::queue(queue, op, outputs),
        Op::Rotation(op) => rotation::queue(queue, op, outputs),
        Op::Compaction(op) => compaction::queue(queue, op),
        Op::Attention(op) => attention::queue(queue, op, &outputs[0]),
        Op::Projection(op) => projection::queue(queue, op, &outputs[0]),
        Op::Lookup(op) => lookup::queue(queue, op, &outputs[0]),
        Op::Partials(op) => mhc::partials(queue, op, outputs),
        Op::Coefficients(op) => mhc::coefficients(queue, op, outputs),
        Op::Sinkhorn(op) => mhc::sinkhorn(queue, op, &outputs[0]),
        Op::Mixing(op) => mhc::mixing(queue, op, &outputs[0]),
        Op::Foreign(op) => queue.foreign(call.name(), op),
    }
}
