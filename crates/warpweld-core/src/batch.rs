//! The work of one forward pass, and the most that a program is built to take.

use crate::{Result, ensure};

/// The positions in one page of the key and value cache.
///
/// 64 is one tile of attention, so a kernel looks up one page for each tile.
pub const PAGE_TOKENS: usize = 64;

/// One sequence's share of a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    /// The tokens to run, at least one.
    pub tokens: &'a [u32],
    /// The position of the first of them. Earlier positions must already be in the cache.
    pub position: usize,
    /// The cache page of each [`PAGE_TOKENS`] positions, from position 0 through the last token.
    /// No other sequence of the batch may use a page that this one writes to.
    pub pages: &'a [u32],
    /// How many of the last tokens get logits.
    pub logit_rows: usize,
}

impl Sequence<'_> {
    /// The sequence's length once its tokens have run.
    pub fn end(&self) -> usize {
        self.position + self.tokens.len()
    }

    /// The page that holds `position`, and its slot there.
    pub fn slot(&self, position: usize) -> (usize, usize) {
        (self.pages[position / PAGE_TOKENS] as usize, position % PAGE_TOKENS)
    }
}

/// Sequences that run together, so that the weights are read once for all of them.
pub type Batch<'a> = [Sequence<'a>];

/// The sizes that a program allocates for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The most tokens in one batch.
    pub batch_tokens: usize,
    /// The most sequences in one batch.
    pub sequences: usize,
    /// The most rows of logits from one batch.
    pub logit_rows: usize,
    /// The most positions in one sequence.
    pub context_tokens: usize,
    /// The pages in the cache, which all sequences share.
    pub pages: usize,
}

impl Capacity {
    /// Checks that `batch` is within these sizes, and that its token ids and pages exist.
    pub fn check(&self, batch: &Batch, vocabulary: usize) -> Result<()> {
        let total = |count: fn(&Sequence) -> usize| batch.iter().map(count).sum();
        for sequence in batch {
            let (tokens, position) = (sequence.tokens.len(), sequence.position);
            ensure!(tokens > 0, "forward", "a sequence has no tokens");
            ensure!(
                sequence.logit_rows <= tokens,
                "forward",
                "{tokens} tokens cannot give {} rows of logits",
                sequence.logit_rows
            );
            ensure!(
                position.saturating_add(tokens) <= self.context_tokens,
                "forward",
                "{tokens} tokens at position {position} pass the context of {}",
                self.context_tokens
            );
            let (needed, given) = (sequence.end().div_ceil(PAGE_TOKENS), sequence.pages.len());
            ensure!(given >= needed, "forward", "a sequence needs {needed} pages and has {given}");
            for (what, ids, count) in
                [("token", sequence.tokens, vocabulary), ("page", sequence.pages, self.pages)]
            {
                let top = ids.iter().copied().max().unwrap_or(0);
                ensure!((top as usize) < count, "forward", "there is no {what} {top} of {count}");
            }
        }
        for (what, count, most) in [
            ("sequences", batch.len(), self.sequences),
            ("tokens", total(|sequence| sequence.tokens.len()), self.batch_tokens),
            ("rows of logits", total(|sequence| sequence.logit_rows), self.logit_rows),
        ] {
            ensure!(count <= most, "forward", "the batch has {count} {what}; the limit is {most}");
        }
        Ok(())
    }
}
