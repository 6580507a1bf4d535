//! How much work a model is loaded for.

use warpweld_core::{Capacity, PAGE_TOKENS};
use warpweld_ops::Device;

use crate::pages::pages_for;
use crate::{Error, Result};

/// The sizes that decide how much memory a loaded model takes beyond its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most tokens in one sequence, prompt and answer together.
    pub context_tokens: usize,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// The most tokens in one step. Without it, as many as suit the device.
    pub batch_tokens: Option<usize>,
    /// The pages of the cache. Without it, enough for every sequence to fill its context.
    pub pages: Option<usize>,
}

impl Limits {
    /// The most positions in a context, and in the whole cache. Kernels count them in 32 bits.
    pub const MOST_TOKENS: usize = 1 << 30;

    /// One sequence of up to `context_tokens`.
    pub fn new(context_tokens: usize) -> Self {
        Self { context_tokens, sequences: 1, batch_tokens: None, pages: None }
    }

    /// What to compile for. Each sequence gets one row of logits.
    pub(crate) fn capacity(self, device: &Device) -> Result<Capacity> {
        let Self { context_tokens, sequences, .. } = self;
        let pages = self.pages.unwrap_or(pages_for(context_tokens).saturating_mul(sequences));
        let batch_tokens = self.batch_tokens.unwrap_or(device.batch_tokens());
        for (what, count) in [
            ("the number of sequences", sequences),
            ("the context", context_tokens),
            ("the batch", batch_tokens),
            ("the cache's size in tokens", pages.saturating_mul(PAGE_TOKENS)),
        ] {
            if !(1..=Self::MOST_TOKENS).contains(&count) {
                let most = Self::MOST_TOKENS;
                return Err(Error::Request(format!("{what} must be 1 to {most}, not {count}")));
            }
        }
        let context_tokens = context_tokens.min(pages * PAGE_TOKENS);
        let batch_tokens = batch_tokens.min(context_tokens * sequences).max(sequences);
        Ok(Capacity { batch_tokens, sequences, logit_rows: sequences, context_tokens, pages })
    }
}
