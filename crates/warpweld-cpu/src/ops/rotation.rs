//! Rope, and appending to and compacting the cache.

use warpweld_core::op::{Angles, Compaction, DType, Rotation, Tensor};
use warpweld_core::plan::Pairing;

use super::real::{Real, take};
use super::view::{View, index};
use super::{Worker, for_each};
use crate::simd::Simd;

impl<S: Simd> Worker<S> {
    pub fn rotation(&mut self, op: &Rotation, outputs: &[Tensor]) {
        if self.precise || op.parts[0].input.dtype() == DType::F64 {
            self.rotation_in::<f64>(op, outputs);
        } else {
            self.rotation_in::<f32>(op, outputs);
        }
    }

    fn rotation_in<F: Real>(&mut self, op: &Rotation, outputs: &[Tensor]) {
        let ([batches, tokens, dim], turn) = (op.sizes(), op.turn.as_ref());
        let turned = turn.map_or(0, |turn| 2 * turn.pairs());
        // For each token, its cosines and then its sines.
        let [angles] = take::<F, 1>(&mut self.table, [tokens * turned]);
        self.pool.for_chunks(angles, turned, |_, token, angles| {
            let (cos, sin) = angles.split_at_mut(turned / 2);
            match turn.map(|turn| &turn.angles) {
                Some(Angles::Tables(tables)) => tables
                    .iter()
                    .zip([cos, sin])
                    .for_each(|(table, values)| View::new(table).row(token).load(values)),
                Some(Angles::Frequencies { radians, .. }) => {
                    let (position, mut angle) =
                        (f64::from(op.places.locate(index, 0, token).1), [0.0f64]);
                    for (pair, (cos, sin)) in cos.iter_mut().zip(sin).enumerate() {
                        View::new(radians).at([pair]).load(&mut angle);
                        let (sine, cosine) = (position * angle[0]).sin_cos();
                        (*cos, *sin) = (F::of(cosine), F::of(sine));
                    }
                }
                None => {}
            }
        });

        let (angles, pairing) = (&*angles, turn.map_or(Pairing::Halves, |turn| turn.pairing));
        let by_token =
            |tensor| if op.head_major { View::new(tensor).swap(1, 2) } else { View::new(tensor) };
        for (part, output) in op.with_outputs(outputs) {
            let (input, output) = (by_token(&part.input), output.map(by_token));
            let (heads, turned) =
                (input.layout.shape.padded()[2], if part.turned { turned } else { 0 });
            // Two tokens may name one slot, so in a cache all of a head's tokens are one task's.
            let run = if part.cache.is_some() { (batches * tokens).max(1) } else { 1 };
            for_each!(self, batches * tokens / run * heads, run * dim, |scratch, number| {
                let ([values], head) = (take::<F, 1>(scratch, [turned]), number % heads);
                for row in number / heads * run..(number / heads + 1) * run {
                    let (batch, token) = (row / tokens, row % tokens);
                    let from = input.at([batch, token, head, 0]);
                    from.load(values);
                    rotate(values, pairing, &angles[token * turned..][..turned]);
                    let cached = part.cache.as_ref().and_then(|cache| {
                        let (page, slot) =
                            op.places.slot(index, cache, op.places.locate(index, batch, token))?;
                        Some(View::new(cache).at([page, head, slot, 0]))
                    });
                    for to in output
                        .map(|output| output.at([batch, token, head, 0]))
                        .into_iter()
                        .chain(cached)
                    {
                        // SAFETY: this head of this token, and of the whole cache, is this task's.
                        unsafe {
                            to.store(values);
                            to.skip(turned).copy(from.skip(turned));
                        }
                    }
                }
            });
        }
    }

    pub fn compaction(&mut self, op: &Compaction) {
        let [pages, heads, _, dim] = op.caches[0].shape().padded();
        for_each!(self, 2 * pages * heads, op.count * dim, |_, number| {
            let cache = View::new(&op.caches[number % 2]);
            let line = |slot| cache.at([number / 2 / heads, number / 2 % heads, slot, 0]);
            // SAFETY: the head is this task's.
            (0..op.count).for_each(|slot| unsafe { line(slot).copy(line(op.source + slot)) });
        });
    }
}

#[inline(always)]
fn rotate<F: Real>(values: &mut [F], pairing: Pairing, angles: &[F]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let turn = |((a, b), (&cos, &sin)): ((&mut F, &mut F), (&F, &F))| {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin)
    };
    let angles = cos.iter().zip(sin);
    match pairing {
        Pairing::Adjacent => {
            values.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b)).zip(angles).for_each(turn)
        }
        Pairing::Halves => {
            let (low, high) = values.split_at_mut(cos.len());
            low.iter_mut().zip(high).zip(angles).for_each(turn);
        }
    }
}
