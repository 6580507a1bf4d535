//! The filters, on the host.

use super::Sampling;

/// A token's probability over the likeliest one's, from the difference of their logits.
fn odds(difference: f32) -> f64 {
    difference.exp().into()
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub logit: f32,
    pub token: u32,
}

/// The tokens that are still in the running.
#[derive(Clone, Debug, Default)]
pub struct Shortlist(pub Vec<Candidate>);

impl Shortlist {
    /// The logits that are tested together, in a few vector instructions.
    const BLOCK: usize = 64;

    /// The tokens that pass the filters, and the largest logit. There are none if a logit is NaN or
    /// +∞, or if all are −∞.
    pub fn of(logits: &[f32], settings: &Sampling) -> Option<(Self, f32)> {
        let (mut list, count) = (Self::default(), settings.most_candidates(logits.len()));
        let keeps_all = count == logits.len();
        list.gather(logits, if keeps_all { 1 } else { count }, f32::NEG_INFINITY)?;
        list.sort();
        let top = list.0.first()?.logit;

        let Sampling { top_p, min_p, .. } = *settings;
        let nucleus = top_p < 1.0;
        let mut total: f64 = list.0.iter().map(|kept| odds(kept.logit - top)).sum();
        if keeps_all {
            if nucleus {
                total = logits.iter().map(|logit| odds(logit - top)).sum();
            }
            // Tokens that each hold under (1 − p) / n hold under 1 − p together, so top-p drops them.
            let least = min_p.max((1.0 - top_p) * total as f32 / logits.len() as f32).min(1.0);
            list.gather(logits, logits.len(), (top + least.ln()).next_down())?;
            if nucleus {
                list.sort();
            }
        }
        let candidates = &mut list.0;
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
        Some((list, top))
    }

    /// Finds the `count` largest logits above `bar`, in no order, in one pass.
    ///
    /// The bar rises as good candidates are found, so nearly every block fails one vectorised test
    /// and is never looked at again. NaN passes that test, so it costs nothing to notice.
    fn gather(&mut self, logits: &[f32], count: usize, mut bar: f32) -> Option<()> {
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
        Some(())
    }

    fn admit(&mut self, logits: &[f32], first_token: usize, bar: f32) -> Option<()> {
        for (offset, &logit) in logits.iter().enumerate() {
            if logit <= bar {
                continue;
            }
            if !logit.is_finite() {
                return None;
            }
            // Adding zero makes −0 tie with 0.
            self.0.push(Candidate { logit: logit + 0.0, token: (first_token + offset) as u32 });
        }
        Some(())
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
