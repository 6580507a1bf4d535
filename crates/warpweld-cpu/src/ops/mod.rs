//! The stand-alone ops of [`warpweld_core::op`]: one module for each family.
//!
//! A call runs to its end before it returns, under one lock, so only its own tasks touch tensors
//! meanwhile. A task converts a stretch of a tensor to floats in its scratch, works on it there in
//! loops that the compiler vectorises, and rounds the result back.

mod attention;
mod mhc;
mod projection;
mod real;
mod rotation;
mod rows;
mod view;

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use warpweld_core::op::{Call, Executor, Memory, Op, Opaque, Replay};
use warpweld_core::{Error, Result, Weight};

use crate::Cpu;
use crate::memory::exhausted;
use crate::pool::{Pool, Scratch};
use crate::simd::Simd;

/// About how many elements are worth a task.
const TASK_VALUES: usize = 1 << 14;

pub struct CpuExecutor<S> {
    simd: S,
    cpu: Cpu,
    worker: Mutex<Option<Worker<S>>>,
}

/// The threads, and the memory that a call's tasks share.
struct Worker<S> {
    simd: S,
    precise: bool,
    pool: Pool,
    /// A table that one job makes and the next reads.
    table: Scratch,
    operand: projection::Operand,
}

impl<S: Simd> CpuExecutor<S> {
    pub fn new(simd: S, cpu: Cpu) -> Self {
        Self { simd, cpu, worker: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Worker<S>>> {
        self.worker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work<R>(&self, job: impl FnOnce(&mut Worker<S>) -> Result<R>) -> Result<R> {
        let (&Self { simd, cpu: Cpu { threads, precise, .. }, .. }, mut worker) =
            (self, self.lock());
        match &mut *worker {
            Some(worker) => job(worker),
            None => {
                let (pool, (table, operand)) = (Pool::new(threads)?, Default::default());
                job(worker.insert(Worker { simd, precise, pool, table, operand }))
            }
        }
    }
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn allocate(&self, bytes: usize, _: bool) -> Result<Memory> {
        let words = bytemuck::try_zeroed_slice_box(bytes.div_ceil(size_of::<u128>()));
        let block = Block(Box::leak(words.map_err(|()| exhausted(bytes as u64))?).into());
        Ok(Memory {
            address: block.0.expose_provenance().get() as u64,
            bytes,
            owner: Box::new(block),
        })
    }

    unsafe fn write(&self, address: u64, source: &[u8]) -> Result<()> {
        let (_idle, to) = (self.lock(), ptr::with_exposed_provenance_mut(address as usize));
        // SAFETY: the bytes lie in a block, and no call is running that could borrow them.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), to, source.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: u64, destination: &mut [u8]) -> Result<()> {
        let (_idle, from) = (self.lock(), ptr::with_exposed_provenance(address as usize));
        // SAFETY: as in `write`.
        unsafe { ptr::copy_nonoverlapping(from, destination.as_mut_ptr(), destination.len()) };
        Ok(())
    }

    fn pack(&self, weights: &[Weight]) -> Result<Vec<Opaque>> {
        self.work(|worker| worker.pack(weights))
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let outputs = call.outputs();
        self.work(|worker| {
            match call.op() {
                Op::Rows(op) => worker.rows(op, outputs),
                Op::Rotation(op) => worker.rotation(op, outputs),
                Op::Compaction(op) => worker.compaction(op),
                Op::Attention(op) => worker.attention(op, &outputs[0]),
                Op::Projection(op) => worker.projection(op, &outputs[0])?,
                Op::Lookup(op) => worker.lookup(op, &outputs[0]),
                Op::Partials(op) => worker.partials(op, outputs),
                Op::Coefficients(op) => worker.coefficients(op, outputs),
                Op::Sinkhorn(op) => worker.sinkhorn(op, &outputs[0]),
                Op::Mixing(op) => worker.mixing(op, &outputs[0]),
                Op::Foreign(_) => return Err(Error::invalid(call.name(), "it needs a GPU")),
            }
            Ok(())
        })
    }

    unsafe fn record(&self, _: &[Arc<Call>]) -> Result<Option<Replay>> {
        Ok(None)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// A tensor's memory. Views reach it by address, so it is no `Box` while they do.
struct Block(NonNull<[u128]>);

// SAFETY: this type only owns the memory; the executor's lock orders the accesses to it.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is a leaked box, and its last tensor has gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Runs `body` with the instruction set enabled, for each number below `count`. A number stands for
/// about `values` elements, which decides how many make a task.
macro_rules! for_each {
    ($worker:expr, $count:expr, $values:expr, |$scratch:pat_param, $number:ident| $body:expr) => {{
        let (simd, count): (_, usize) = ($worker.simd, $count);
        let share = crate::ops::TASK_VALUES.div_ceil(usize::max($values, 1));
        $worker.pool.for_each(count.div_ceil(share), |scratch, task| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for $number in task * share..count.min((task + 1) * share) {
                        let $scratch = &mut *scratch;
                        $body;
                    }
                },
            );
        });
    }};
}
use for_each;
