//! Tensors' memory. The driver takes tens of microseconds to allocate, and waits for the queue to
//! free, so some freed buffers are kept for later tensors of the same size. There is one queue, so
//! their next user comes after their last.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use warpweld_core::Result;
use warpweld_core::op::Memory;

use crate::runtime::{Buffer, Gpu};

const MOST_IDLE_BYTES: usize = 256 << 20;
const MOST_IDLE_BUFFERS: usize = 64;

/// The idle buffers, oldest first.
#[derive(Default)]
pub struct Pool(Mutex<VecDeque<Buffer<u8>>>);

/// A buffer in use.
struct Loan(Buffer<u8>, Arc<Pool>);

impl Pool {
    pub fn allocate(self: &Arc<Self>, gpu: &Gpu, bytes: usize, zeroed: bool) -> Result<Memory> {
        let mut idle = self.idle();
        let found = idle.iter().rposition(|buffer| buffer.len() == bytes);
        let buffer = match found.and_then(|index| idle.remove(index)) {
            Some(buffer) => buffer,
            None => gpu.allocate(bytes).or_else(|_| {
                idle.clear();
                gpu.allocate(bytes)
            })?,
        };
        if zeroed && bytes > 0 {
            buffer.zero()?;
        }
        Ok(Memory {
            address: buffer.address().get(),
            bytes,
            owner: Box::new(Loan(buffer, self.clone())),
        })
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<Buffer<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut idle = self.1.idle();
        idle.extend(Some(self.0.clone()).filter(|buffer| buffer.len() <= MOST_IDLE_BYTES));
        while idle.len() > MOST_IDLE_BUFFERS
            || idle.iter().map(Buffer::len).sum::<usize>() > MOST_IDLE_BYTES
        {
            idle.pop_front();
        }
    }
}
