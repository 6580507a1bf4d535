//! What a device must offer to run stand-alone ops.

use std::any::Any;
use std::sync::Arc;

use super::Call;
use crate::{Result, Weight};

/// Something that only its maker can look into.
pub type Opaque = Box<dyn Any + Send + Sync>;

/// Queues recorded calls again.
pub type Replay = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// A stretch of a device's memory.
pub struct Memory {
    /// The address of its first byte.
    pub address: u64,
    /// Its size.
    pub bytes: usize,
    /// What frees it when dropped, once queued work is done with it.
    pub owner: Opaque,
}

/// A device with one queue. Its methods may be called from any thread, and take effect in order.
pub trait Executor: Any + Send + Sync {
    /// Fresh memory, aligned to 16 bytes at least. Unless `zeroed`, it may hold any bytes.
    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<Memory>;

    /// Waits for queued work, then copies to the device.
    ///
    /// # Safety
    /// The bytes from `address` on lie in one live [`Memory`] of this device.
    unsafe fn write(&self, address: u64, source: &[u8]) -> Result<()>;

    /// Waits for queued work, then copies from the device.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn read(&self, address: u64, destination: &mut [u8]) -> Result<()>;

    /// Each of `weights` as this device's projections read it, all in one pool of memory.
    fn pack(&self, weights: &[Weight]) -> Result<Vec<Opaque>>;

    /// Queues a call that has work to do.
    ///
    /// # Safety
    /// The call was checked for this executor.
    unsafe fn run(&self, call: &Call) -> Result<()>;

    /// Records such calls, if this device can replay them faster than it runs them one by one.
    ///
    /// # Safety
    /// The calls were checked for this executor, and outlive the result.
    unsafe fn record(&self, calls: &[Arc<Call>]) -> Result<Option<Replay>>;

    /// Waits for queued work, and reports its faults.
    fn synchronize(&self) -> Result<()>;
}
