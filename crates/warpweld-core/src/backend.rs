//! What a device must offer to run a plan.

use crate::{Batch, Capacity, Plan, Result, Weights};

/// Hears how many more bytes of weights have been loaded.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// A device that lowers plans.
pub trait Backend: Send + Sync {
    /// The device, in words for its user.
    fn description(&self) -> String;

    /// Packs the weights for this device and allocates the cache and working memory.
    ///
    /// The plan must have passed [`Plan::check`] with these weights.
    fn compile(
        &self,
        plan: &Plan,
        weights: &Weights,
        capacity: Capacity,
        progress: Progress,
    ) -> Result<Box<dyn Program>>;
}

/// A plan made ready to run on one device, with its paged f16 cache.
pub trait Program: Send {
    /// Runs a batch to completion and appends it to the cache. Returns the rows of logits that its
    /// sequences ask for, in order.
    ///
    /// A batch that fails [`Capacity::check`] is an error, and changes nothing.
    fn forward(&mut self, batch: &Batch) -> Result<&[f32]>;
}
