//! Attention over a caller's own cache. A task takes the query heads that one token has for one key
//! head through its positions a tile at a time, with a running softmax.

use warpweld_core::op::{Attention, Tensor};

use super::real::{add_scaled, dot, take};
use super::view::{View, index};
use super::{Worker, for_each};
use crate::lanes::{LANES, exp};
use crate::simd::Simd;

impl<S: Simd> Worker<S> {
    pub fn attention(&mut self, op: &Attention, output: &Tensor) {
        let ([_, tokens, heads, dim], cache) = (op.queries.shape().padded(), &op.caches[0]);
        let (kv_heads, capacity) = (cache.shape().padded()[1], op.places.capacity(cache));
        let group = heads / kv_heads;
        for_each!(self, tokens * kv_heads, capacity * group * dim, |scratch, number| {
            let (token, kv_head) = (number / kv_heads, number % kv_heads);
            let lengths = [group * dim, group * dim, LANES * dim, LANES * dim, group, group];
            let [queries, sums, keys, values, tops, totals] = take::<f32, _>(scratch, lengths);
            for (member, query) in queries.chunks_mut(dim).enumerate() {
                View::new(&op.queries).at([token, kv_head * group + member, 0]).load(query);
            }
            sums.fill(0.0);
            tops.fill(f32::MIN);
            totals.fill(0.0);

            let (sequence, position) = op.places.locate(index, 0, token);
            let end = position.wrapping_add(1);
            let visible = end.saturating_sub(op.window)..end.min(capacity as u32);
            let mut slots = visible
                .filter_map(|seen| op.places.slot(index, cache, (sequence, seen)))
                .peekable();
            while slots.peek().is_some() {
                let mut count = 0;
                for (page, slot) in slots.by_ref().take(LANES) {
                    for (cache, tile) in op.caches.iter().zip([&mut *keys, &mut *values]) {
                        View::new(cache)
                            .at([page, kv_head, slot, 0])
                            .load(&mut tile[count * dim..][..dim]);
                    }
                    count += 1;
                }
                for (member, (query, sums)) in
                    queries.chunks(dim).zip(sums.chunks_mut(dim)).enumerate()
                {
                    let mut scores = [f32::NEG_INFINITY; LANES];
                    for (score, key) in scores[..count].iter_mut().zip(keys.chunks(dim)) {
                        *score = op.scale * dot(query, key);
                    }
                    let top = scores.into_iter().fold(tops[member], f32::max);
                    let decay = exp::<S>(tops[member] - top);
                    scores.iter_mut().for_each(|score| *score = exp::<S>(*score - top));
                    sums.iter_mut().for_each(|sum| *sum *= decay);
                    (tops[member], totals[member]) =
                        (top, totals[member] * decay + scores.iter().sum::<f32>());
                    for (&weight, value) in scores[..count].iter().zip(values.chunks(dim)) {
                        add_scaled::<S>(sums, weight, value);
                    }
                }
            }
            for (member, sums) in sums.chunks_mut(dim).enumerate() {
                sums.iter_mut().for_each(|sum| *sum /= totals[member].max(1.0));
                // SAFETY: these heads of this token are this task's.
                unsafe { View::new(output).at([token, kv_head * group + member, 0]).store(sums) };
            }
        });
    }
}
