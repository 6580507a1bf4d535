//! Guesses from a smaller model.

use warpweld_core::sampling::Draw;
use warpweld_core::{Batch, Program, Sequence};

use crate::{Penalties, Result, Sampling};

/// A draft model. It runs every token that the main model does, under the same page numbers, so its
/// cache needs no bookkeeping of its own, and shares prefixes just as the main one does.
pub(crate) struct Assistant {
    program: Box<dyn Program>,
    /// The ids that both models have. Each may pad its vocabulary differently.
    common_tokens: u32,
}

impl Assistant {
    pub fn new(program: Box<dyn Program>, common_tokens: usize) -> Self {
        Self { program, common_tokens: common_tokens as u32 }
    }

    /// Runs a batch only to cache it.
    pub fn follow(&mut self, batch: &Batch) -> Result<()> {
        let tokens = self.known_tokens(batch);
        let silent = batch.iter().zip(&tokens);
        let silent =
            silent.map(|(sequence, tokens)| Sequence { tokens, logit_rows: 0, ..*sequence });
        self.program.forward(&silent.collect::<Vec<_>>())?;
        Ok(())
    }

    /// Runs a batch of single tokens, and perhaps on for up to `most_steps` in all. Returns a guess
    /// for each sequence, step after step.
    ///
    /// It draws with the request's own noise, so that where the two models agree on the
    /// probabilities they agree on the token, at any temperature.
    pub fn guess(&mut self, batch: &Batch, draws: &[Draw], most_steps: usize) -> Result<Vec<u32>> {
        let tokens = self.known_tokens(batch);
        let known =
            batch.iter().zip(&tokens).map(|(sequence, tokens)| Sequence { tokens, ..*sequence });
        let plain = draws.iter().map(|draw| {
            let settings = Sampling { penalties: Penalties::NONE, ..draw.settings };
            Draw { settings, logit_bias: &[], ..*draw }
        });
        let (batch, draws): (Vec<_>, Vec<_>) = (known.collect(), plain.collect());
        let chosen = self.program.sample(&batch, &draws, most_steps)?;
        Ok(chosen.into_iter().map(|token| self.known(token.unwrap_or(0))).collect())
    }

    fn known_tokens(&self, batch: &Batch) -> Vec<Vec<u32>> {
        let known =
            |sequence: &Sequence| sequence.tokens.iter().map(|&id| self.known(id)).collect();
        batch.iter().map(known).collect()
    }

    /// Any token will do in place of padding: the worst that follows is a wrong guess.
    fn known(&self, token: u32) -> u32 {
        token.min(self.common_tokens - 1)
    }
}
