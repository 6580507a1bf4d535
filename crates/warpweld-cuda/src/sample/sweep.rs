//! Choosing by passes over a whole row, when too many tokens are in the running to list them.
//!
//! Top-p needs no sorting. The draw is held without it, and one pass tells whether the winner is in
//! the nucleus. If not, the nucleus lies wholly above the winner, and the draw is held again among
//! those, with the same noise. That ends with the token that a draw within the nucleus would give.

use warpweld_ptx::prelude::*;

use super::block::THREADS;
use super::choose::Choice;
use super::key;
use super::row::odds;

/// The loads that a thread has in flight.
const LOADS: u32 = 8;

impl Choice {
    /// Chooses among the logits that reach `bar`.
    pub fn sweep(&self, bar: Val<f32>) -> Val<u32> {
        let Self { block, row, top, .. } = *self;
        let lowest = Var::<u64>::new(key::lowest(bar));
        when(row.top_k.lt(self.vocabulary), || {
            let reaching = |cut| block.sum(self.fold(cut, |count: Val<u32>, _, _| count + 1));
            lowest.set(key::cut([bar, top], row.top_k, reaching));
        });
        let total = self.odds_from(lowest.get());
        lowest.update(|lowest| lowest.max(key::lowest(row.floor(top))));
        let winner = Var::<u32>::new(0u32);
        do_while(|| {
            let better = |best: Val<u64>, logit, token| best.max(row.ticket(logit, top, token));
            let token = key::token(block.max(self.fold(lowest.get(), better)));
            winner.set(token);
            lowest.set(key::of(self.logit(token), token) + 1);
            !row.is_in_nucleus(self.odds_from(lowest.get()), total)
        });
        winner.get()
    }

    /// The odds of all tokens from the key `lowest` up, if top-p needs them.
    fn odds_from(&self, lowest: Val<u64>) -> Val<f32> {
        let sum = Var::<f32>::new(0f32);
        when(self.row.has_top_p(), || {
            let add = |sum: Val<f32>, logit, _| sum + odds(logit, self.top);
            sum.set(self.block.sum(self.fold(lowest, add)));
        });
        sum.get()
    }

    /// Folds this thread's share of the logits and tokens from the key `lowest` up, starting at zero.
    fn fold<T: Scalar>(
        &self,
        lowest: Val<u64>,
        join: impl Fn(Val<T>, Val<f32>, Val<u32>) -> Val<T>,
    ) -> Val<T> {
        let result = Var::<T>::new(T::default());
        for_range_rolled(self.block.thread, self.vocabulary, LOADS * THREADS, |first| {
            let tokens = (0..LOADS).map(|turn| first + turn * THREADS);
            for (logit, token) in tokens.map(|token| (self.logit(token), token)).collect::<Vec<_>>()
            {
                when(key::of(logit, token).ge(lowest), || {
                    result.update(|result| join(result, logit, token));
                });
            }
        });
        result.get()
    }
}
