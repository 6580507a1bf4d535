//! Guesses from a sequence's own past.

use std::collections::HashMap;

/// The tokens by which earlier places are found.
const GRAM: usize = 3;

/// A match is measured no further back than this.
const LONGEST_MATCH: usize = 32;

/// One sequence's index of itself.
///
/// A wrong guess costs time, so the longer the match the more is guessed, and each failure asks for
/// a longer match the next time.
#[derive(Debug, Default)]
pub(crate) struct Lookup {
    /// The position that followed each gram when it last appeared.
    latest: HashMap<[u32; GRAM], usize>,
    indexed_grams: usize,
    /// How far back the last guess came from. The latest place is not always the best.
    distance: Option<usize>,
    /// How much more than a gram a match must span.
    doubt: usize,
}

impl Lookup {
    /// Up to `most` tokens that may follow `tokens`, which must extend those of the last call.
    pub fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        let Some(suffix) = tokens.last_chunk() else { return Vec::new() };
        let earlier = tokens[..tokens.len() - 1].array_windows().zip(GRAM..);
        self.latest.extend(earlier.skip(self.indexed_grams).map(|(gram, next)| (*gram, next)));
        self.indexed_grams = tokens.len() - GRAM;

        let latest = self.latest.get(suffix).map(|next| tokens.len() - next);
        let matched = |distance| {
            let pairs = tokens.iter().rev().zip(tokens.iter().rev().skip(distance));
            pairs.take(LONGEST_MATCH).take_while(|(now, then)| now == then).count()
        };
        self.distance = latest.into_iter().chain(self.distance).max_by_key(|&at| matched(at));
        let Some(distance) = self.distance else { return Vec::new() };
        let count = (2 * matched(distance).saturating_sub(GRAM + self.doubt)).min(most);
        tokens[tokens.len() - distance..].iter().copied().cycle().take(count).collect()
    }

    /// Hears how many tokens of the last guess were right.
    pub fn learn(&mut self, accepted: usize) {
        self.doubt = match accepted {
            0 => (self.doubt + 2).min(LONGEST_MATCH / 2),
            _ => self.doubt.saturating_sub(accepted / 2),
        };
    }
}
