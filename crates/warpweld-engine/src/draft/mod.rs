//! Guessing the next few tokens, so that one pass of the model can check them all.
//!
//! The model chooses a token after each guess just as it would have without it, and a guess counts
//! only if it is that token. So guessing changes neither an answer's distribution nor, but for
//! rounding, what a seed gives.

mod assistant;
mod lookup;

pub(crate) use self::assistant::Assistant;
pub(crate) use self::lookup::Lookup;
use crate::Model;

/// The most tokens, guesses included, in a pass that checks guesses. Up to here a pass costs little
/// more than one of a single token; a fuller batch has no time to spare.
pub(crate) const CHECKED_TOKENS: usize = 8;

/// Where guesses come from.
#[derive(Clone, Copy, Debug)]
pub enum Draft<'a> {
    /// Where a sequence repeats itself, it is guessed to go on as it did before.
    Ngram,
    /// A smaller model with the same tokenizer.
    Model(&'a Model),
}

/// A [`Draft`] that is ready to run.
pub(crate) enum Drafter {
    Ngram,
    Model(Assistant),
}
