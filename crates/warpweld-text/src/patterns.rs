//! A set of strings to find in text that may be continued later.

use std::ops::Range;

use aho_corasick::AhoCorasick;

use crate::Result;

#[derive(Debug, Clone)]
pub(crate) struct Patterns {
    automaton: AhoCorasick,
    sorted: Vec<String>,
}

impl Patterns {
    /// Empty strings are left out: they would occur everywhere.
    pub(crate) fn new(patterns: impl IntoIterator<Item = String>) -> Result<Self> {
        let mut sorted: Vec<_> = patterns.into_iter().filter(|p| !p.is_empty()).collect();
        sorted.sort_unstable();
        Ok(Self { automaton: AhoCorasick::new(&sorted)?, sorted })
    }

    /// Every occurrence, overlapping ones included, in the order in which they end.
    pub(crate) fn occurrences(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.automaton.find_overlapping_iter(text).map(|found| found.range())
    }

    /// The offsets, ascending, from which the rest of `text` is the beginning of a pattern.
    pub(crate) fn beginnings(&self, text: &str) -> impl Iterator<Item = usize> {
        let earliest = text.len().saturating_sub(self.automaton.max_pattern_len());
        (earliest..text.len()).filter(move |&start| {
            text.get(start..).is_some_and(|tail| {
                let next = self.sorted.partition_point(|pattern| pattern.as_str() < tail);
                self.sorted.get(next).is_some_and(|pattern| pattern.starts_with(tail))
            })
        })
    }
}
