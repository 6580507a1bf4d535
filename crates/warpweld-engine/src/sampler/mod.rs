//! Choosing the next token from a row of logits.
//!
//! The filters are llama.cpp's, in its order: top-k, top-p, min-p, and last the temperature.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{Error, Result};

/// How tokens are chosen. The defaults are llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// What the surviving logits are divided by. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Of those, keeps the fewest that hold this share of their probability. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest. 0 keeps all.
    pub min_p: f32,
    /// The start of the random stream. Without one, each request draws its own.
    pub seed: Option<u64>,
}

impl Sampling {
    /// The settings of [`Default`], as a constant.
    pub const DEFAULT: Self =
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: None };

    /// Always takes the likeliest token, and of equals the lowest id.
    pub const GREEDY: Self = Self { temperature: 0.0, ..Self::DEFAULT };

    /// Checks that each setting is within its range.
    pub fn check(&self) -> Result<()> {
        for (name, value, most, range) in [
            ("the temperature", self.temperature, f32::MAX, "0 or more"),
            ("top-p", self.top_p, 1.0, "from 0 to 1"),
            ("min-p", self.min_p, 1.0, "from 0 to 1"),
        ] {
            if !(0.0..=most).contains(&value) {
                return Err(Error::Request(format!("{name} must be {range}, not {value}")));
            }
        }
        Ok(())
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// One sequence's settings and random stream.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    random: Xoshiro256PlusPlus,
    shortlist: Shortlist,
}

impl Sampler {
    /// Fails if a setting is out of its range.
    pub fn new(settings: Sampling) -> Result<Self> {
        settings.check()?;
        let random = Xoshiro256PlusPlus::seed_from_u64(settings.seed.unwrap_or_else(rand::random));
        Ok(Self { settings, random, shortlist: Shortlist::default() })
    }

    /// Chooses a token. A logit of −∞ rules its token out; NaN or +∞ is an error.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, .. } = self.settings;
        let greedy = temperature == 0.0;
        self.shortlist.gather(logits, if greedy { 1 } else { top_k.max(1) }, f32::NEG_INFINITY)?;
        self.shortlist.sort();
        let best = *self.shortlist.0.first().ok_or(Error::NotFinite)?;
        if greedy {
            return Ok(best.token);
        }
        self.filter(logits, best.logit)?;

        let mut total = 0.0;
        let weight = |candidate: &Candidate| odds((candidate.logit - best.logit) / temperature);
        let point = self.random.random::<f64>() * self.shortlist.0.iter().map(weight).sum::<f64>();
        let chosen = self.shortlist.0.iter().find(|candidate| {
            total += weight(candidate);
            total > point
        });
        Ok(chosen.unwrap_or(&best).token)
    }

    /// Narrows the shortlist of top-k by top-p and min-p. `top` is the largest logit.
    fn filter(&mut self, logits: &[f32], top: f32) -> Result<()> {
        let Sampling { top_k, top_p, min_p, .. } = self.settings;
        let nucleus = top_p < 1.0;
        let mut total: f64 = self.shortlist.0.iter().map(|kept| odds(kept.logit - top)).sum();
        if top_k == 0 {
            if nucleus {
                total = logits.iter().map(|logit| odds(logit - top)).sum();
            }
            // Tokens that each hold under (1 − p) / n hold under 1 − p together, so top-p drops them.
            let least = min_p.max((1.0 - top_p) * total as f32 / logits.len() as f32).min(1.0);
            self.shortlist.gather(logits, logits.len(), (top + least.ln()).next_down())?;
            if nucleus {
                self.shortlist.sort();
            }
        }
        let candidates = &mut self.shortlist.0;
        if nucleus {
            let mut held = 0.0;
            let last = candidates.iter().position(|candidate| {
                held += odds(candidate.logit - top);
                held >= f64::from(top_p) * total
            });
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        let floor = top + min_p.ln();
        candidates.retain(|candidate| candidate.logit >= floor);
        Ok(())
    }
}

/// A token's probability over the likeliest one's, from the difference of their logits.
fn odds(difference: f32) -> f64 {
    difference.exp().into()
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    logit: f32,
    token: u32,
}

/// The tokens that are still in the running.
#[derive(Clone, Debug, Default)]
struct Shortlist(Vec<Candidate>);

impl Shortlist {
    /// The logits that are tested together, in a few vector instructions.
    const BLOCK: usize = 64;

    /// Finds the `count` largest logits above `bar`, in no order, in one pass.
    ///
    /// The bar rises as good candidates are found, so nearly every block fails one vectorised test
    /// and is never looked at again. NaN passes that test, so it costs nothing to notice.
    fn gather(&mut self, logits: &[f32], count: usize, mut bar: f32) -> Result<()> {
        self.0.clear();
        let (blocks, rest) = logits.as_chunks::<{ Self::BLOCK }>();
        for (index, block) in blocks.iter().enumerate() {
            if !block.iter().fold(true, |beaten, &logit| beaten & (logit <= bar)) {
                self.admit(block, index * Self::BLOCK, bar)?;
                if self.0.len() / 2 >= count {
                    bar = self.keep(count);
                }
            }
        }
        self.admit(rest, logits.len() - rest.len(), bar)?;
        if self.0.len() > count {
            self.keep(count);
        }
        Ok(())
    }

    fn admit(&mut self, logits: &[f32], first_token: usize, bar: f32) -> Result<()> {
        for (offset, &logit) in logits.iter().enumerate() {
            if logit <= bar {
                continue;
            }
            if !logit.is_finite() {
                return Err(Error::NotFinite);
            }
            self.0.push(Candidate { logit, token: (first_token + offset) as u32 });
        }
        Ok(())
    }

    /// Keeps the best `count`, and returns the least of their logits.
    fn keep(&mut self, count: usize) -> f32 {
        let least = self.0.select_nth_unstable_by(count - 1, Self::rank).1.logit;
        self.0.truncate(count);
        least
    }

    fn sort(&mut self) {
        self.0.sort_unstable_by(Self::rank);
    }

    fn rank(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
        b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
    }
}

#[cfg(test)]
mod tests;
