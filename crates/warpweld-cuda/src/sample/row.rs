//! A draw as the device sees it, and the arithmetic of its settings.

use std::f32::consts::{LN_2, LOG2_E};

use warpweld_core::sampling::{Draw, Penalties, noise};
use warpweld_ptx::prelude::*;

use super::key;

record! {
    /// The settings of one row of logits.
    pub struct Row {
        /// The steps that have run. It comes first, and is the only field that a kernel writes.
        step: u32,
        /// The steps to run.
        steps: u32,
        /// The seed, mixed.
        stream: u64,
        /// The position of the first step's token.
        position: u32,
        /// From 1 to the size of the vocabulary.
        top_k: u32,
        /// As in the settings.
        top_p: f32,
        /// The logarithm of min-p.
        log_min_p: f32,
        /// The reciprocal of the temperature.
        coldness: f32,
        /// The repeat, presence and frequency penalties.
        penalties: [f32; 3],
        /// The row's edits, and after them room for one more in each later step.
        edits: Address<u32>,
        /// How many edits the first step has.
        edit_count: u32,
    }
}

impl Row {
    /// A row with no edits yet.
    pub fn new(draw: &Draw, vocabulary: usize, steps: usize) -> Self {
        let settings = draw.settings;
        let Penalties { repeat, presence, frequency, .. } =
            if settings.penalties.is_active() { settings.penalties } else { Penalties::NONE };
        Self {
            steps: steps as u32,
            stream: noise::mix(draw.seed),
            position: draw.history.len() as u32,
            top_k: settings.most_candidates(vocabulary) as u32,
            top_p: settings.top_p,
            log_min_p: settings.min_p.ln(),
            coldness: settings.coldness(),
            penalties: [repeat, presence, frequency],
            ..Self::default()
        }
    }
}

impl Row<Traced> {
    pub fn has_top_p(&self) -> Val<bool> {
        self.top_p.lt(1.0)
    }

    /// Whether top-p keeps a token, given the [`odds`] of all that rank above it and of all that
    /// pass top-k.
    pub fn is_in_nucleus(&self, above: Val<f32>, total: Val<f32>) -> Val<bool> {
        !self.has_top_p() | above.eq(0.0) | above.lt(self.top_p * total)
    }

    /// The least logit that min-p keeps.
    pub fn floor(&self, top: Val<f32>) -> Val<f32> {
        top + self.log_min_p
    }

    /// A token's key in the draw, which the largest wins.
    pub fn ticket(&self, logit: Val<f32>, top: Val<f32>, token: Val<u32>) -> Val<u64> {
        key::of((logit - top) * self.coldness + self.gumbel(token), token)
    }

    fn gumbel(&self, token: Val<u32>) -> Val<f32> {
        let count = (self.position + self.step).cast::<u64>() << 32u32 | token.cast::<u64>();
        let round = |word: Val<u64>, (shift, factor): (u32, u64)| (word ^ word >> shift) * factor;
        let bits = noise::ROUNDS.into_iter().fold(self.stream + count * noise::STRIDE, round);
        let uniform = ((bits >> 32u32).cast::<u32>().cast::<f32>() + 0.5) * 2f32.powi(-32);
        let uniform = uniform.min(1f32.next_down());
        // Small values win, and for them the hardware's logarithm of 1 − u is too coarse.
        let series = uniform * uniform.fma(uniform.fma(uniform.fma(0.25, 1.0 / 3.0), 0.5), 1.0);
        let logarithm = (1.0 - uniform).log2_approx() * -LN_2;
        select(uniform.lt(1.0 / 32.0), series, logarithm).log2_approx() * -LN_2
    }
}

/// A token's probability over the likeliest one's.
pub fn odds(logit: Val<f32>, top: Val<f32>) -> Val<f32> {
    ((logit - top) * LOG2_E).exp2_approx()
}
