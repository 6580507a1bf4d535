//! Rope, and the ops on the key and value cache.

use std::ops::Range;

use super::Values;
use crate::Result;
use crate::op::{Angles, Attention, Compaction, Layout, Places, Positions, Rotation, Tensor};
use crate::reference::ops;

/// Copies the tensors of `places`, and returns what reads an element of any of them.
fn indices(places: &Places) -> Result<impl Fn(&Tensor, usize) -> u32> {
    let positions = match &places.positions {
        Positions::Host(_) => vec![],
        Positions::Device(positions) => vec![positions],
        Positions::Packed { starts, lengths } => vec![starts, lengths],
    };
    let copy = |tensor| Ok((tensor, Tensor::to_vec::<u32>(tensor)?));
    let copies: Vec<_> =
        positions.into_iter().chain(&places.pages).map(copy).collect::<Result<_>>()?;
    Ok(move |wanted: &Tensor, index: usize| {
        let copy = copies.iter().find(|(tensor, _)| std::ptr::eq(*tensor, wanted));
        copy.expect("places read only their own tensors").1[index]
    })
}

/// The values of one head in one slot, among all those of `cache`.
fn entry(cache: &Tensor, (page, slot): (usize, usize), head: usize) -> Range<usize> {
    let start = Layout::dense(cache.shape()).offset([page, head, slot, 0]);
    start..start + cache.shape().columns()
}

pub fn rotation(op: &Rotation) -> Result<Values> {
    let ([batches, tokens, dim], read) = (op.sizes(), indices(&op.places)?);
    let angles = op.turn.as_ref().map(|turn| &turn.angles);
    let (first, second) = match angles {
        Some(Angles::Tables([cos, sin])) => (cos.to_f64()?, sin.to_f64()?),
        Some(Angles::Frequencies { radians, .. }) => (radians.to_f64()?, Vec::new()),
        None => Default::default(),
    };
    let turn = |head: &mut [f64], token: usize, position: u32| {
        let Some(turn) = &op.turn else { return };
        for pair in 0..turn.pairs() {
            let at = token * turn.pairs() + pair;
            let sin_cos = match turn.angles {
                Angles::Tables(_) => (second[at], first[at]),
                Angles::Frequencies { .. } => (f64::from(position) * first[pair]).sin_cos(),
            };
            ops::turn(head, turn.pairing.places(pair, turn.pairs()), sin_cos);
        }
    };
    let (mut outputs, mut caches) = (Vec::new(), Vec::new());
    for part in &op.parts {
        let mut values = part.input.to_f64()?;
        let mut cached = part.cache.as_ref().map(Tensor::to_f64).transpose()?;
        let heads = op.by_token(&part.input).shape.padded()[2];
        for (row, values) in values.chunks_mut(dim.max(1)).enumerate() {
            let (head, token) = match op.head_major {
                true => (row / tokens % heads, row % tokens),
                false => (row % heads, row / heads % tokens),
            };
            let place = op.places.locate(&read, row / (tokens * heads) % batches, token);
            if part.turned {
                turn(values, token, place.1);
            }
            if let Some((cache, cached)) = part.cache.as_ref().zip(cached.as_mut())
                && let Some(slot) = op.places.slot(&read, cache, place)
            {
                cached[entry(cache, slot, head)].copy_from_slice(values);
            }
        }
        outputs.extend(part.turned.then_some(values));
        caches.extend(cached);
    }
    Ok([outputs, caches].concat())
}

pub fn compaction(op: &Compaction) -> Result<Values> {
    let compact = |cache: &Tensor| {
        let ([_, _, slots, dim], mut values) = (cache.shape().padded(), cache.to_f64()?);
        for head in values.chunks_mut(slots * dim) {
            head.copy_within(op.source * dim..(op.source + op.count) * dim, 0);
        }
        Ok(values)
    };
    op.caches.iter().map(compact).collect()
}

pub fn attention(op: &Attention) -> Result<Values> {
    let ([_, _, heads, dim], cache) = (op.queries.shape().padded(), &op.caches[0]);
    let (keys, values, read) = (cache.to_f64()?, op.caches[1].to_f64()?, indices(&op.places)?);
    let group = heads / cache.shape().padded()[1];
    let attend = |(row, query): (usize, &[f64])| {
        let (sequence, position) = op.places.locate(&read, 0, row / heads);
        let end = position.wrapping_add(1);
        let visible = end.saturating_sub(op.window)..end.min(op.places.capacity(cache) as u32);
        let slots = visible.filter_map(|seen| op.places.slot(&read, cache, (sequence, seen)));
        let places = slots.map(|slot| entry(cache, slot, row % heads / group));
        let entries: Vec<_> = places.map(|at| (&keys[at.clone()], &values[at])).collect();
        ops::attention(query, &entries, op.scale.into())
    };
    Ok(vec![op.queries.to_f64()?.chunks(dim).enumerate().flat_map(attend).collect()])
}
