//! How well a model predicts a text, by llama-perplexity's method.

use crate::logprobs::log_sum_exp;
use crate::{Error, Result, Scorer};

/// A running measurement over chunks of a text.
///
/// Each chunk runs in an empty context, and only its second half is scored, so that every
/// prediction has something to go on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    nats: f64,
    tokens: usize,
}

impl Perplexity {
    /// The shortest chunk in which a token is scored.
    pub const LEAST_CHUNK_TOKENS: usize = 3;

    /// Scores a chunk. `bos`, if the model wants one, takes the place of its first token.
    pub fn add(&mut self, scorer: &mut Scorer, chunk: &[u32], bos: Option<u32>) -> Result<()> {
        let mut input = chunk.to_vec();
        if let (Some(first), Some(bos)) = (input.first_mut(), bos) {
            *first = bos;
        }
        scorer.prompt(0, &input, chunk.len() / 2, |position, logits| {
            if let Some(&next) = chunk.get(position + 1) {
                let surprise = |&logit| log_sum_exp(logits) - f64::from(logit);
                self.nats += logits.get(next as usize).map_or(0.0, surprise);
                self.tokens += 1;
            }
        })?;
        if self.nats.is_finite() { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// The perplexity so far.
    pub fn value(&self) -> f64 {
        (self.nats / self.tokens as f64).exp()
    }

    /// The tokens that have been scored.
    pub fn tokens(&self) -> usize {
        self.tokens
    }
}
