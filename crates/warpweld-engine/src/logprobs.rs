//! How likely the model found a token, and its rivals.

/// Natural logarithms of the model's own probabilities, before any bias, filter or grammar.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most rivals that a request may ask for.
    pub const MOST_TOP: usize = 20;

    pub(crate) fn new(logits: &[f32], chosen: u32, top_count: usize) -> Self {
        let mut top: Vec<(u32, f32)> = Vec::new();
        let mut bar = f32::NEG_INFINITY;
        for (token, &logit) in (0..).zip(logits) {
            if logit > bar {
                top.insert(top.partition_point(|&(_, better)| better >= logit), (token, logit));
                top.truncate(top_count);
                bar = top.get(top_count.saturating_sub(1)).map_or(bar, |&(_, least)| least);
            }
        }
        let normaliser = log_sum_exp(logits);
        let logprob = |logit| (f64::from(logit) - normaliser) as f32;
        top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}

/// What is taken off a row of logits to give log-probabilities.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(top) + logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln()
}
