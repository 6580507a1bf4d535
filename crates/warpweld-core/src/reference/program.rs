//! Runs a plan with the reference operations.

use std::collections::HashMap;

use super::ops;
use crate::plan::{Attention, Linear, Norm, Step};
use crate::{Backend, Batch, Capacity, Plan, Program, Progress, Result, Sequence, Weights};

/// The back end that the others are compared with. It is slow, and its cache is not rounded.
#[derive(Clone, Copy, Debug)]
pub struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "the f64 reference".into()
    }

    fn compile(
        &self,
        plan: &Plan,
        weights: &Weights,
        capacity: Capacity,
        _: Progress,
    ) -> Result<Box<dyn Program>> {
        let model = Model { plan: plan.clone(), weights: weights.clone() };
        Ok(Box::new(Interpreter { model, capacity, cache: Cache::new(), logits: Vec::new() }))
    }
}

/// One vector for each token of a sequence.
type Rows = Vec<Vec<f64>>;

/// A token's keys and values, by step, then page and slot.
type Cache = HashMap<(usize, (usize, usize)), [Vec<f64>; 2]>;

struct Interpreter {
    model: Model,
    capacity: Capacity,
    cache: Cache,
    logits: Vec<f32>,
}

impl Program for Interpreter {
    fn forward(&mut self, batch: &Batch) -> Result<&[f32]> {
        self.capacity.check(batch, self.model.plan.vocabulary)?;
        let rows = batch.iter().flat_map(|sequence| self.model.run(sequence, &mut self.cache));
        self.logits = rows.flatten().map(|logit| logit as f32).collect();
        Ok(&self.logits)
    }
}

struct Model {
    plan: Plan,
    weights: Weights,
}

impl Model {
    fn run(&self, sequence: &Sequence, cache: &mut Cache) -> Rows {
        let (mut residual, mut inner, mut logits) = (Rows::new(), Rows::new(), Rows::new());
        let mut projections: [Rows; 3] = Default::default();
        for (index, step) in self.plan.steps.iter().enumerate() {
            match step {
                Step::Embed { table } => {
                    let row = |&token: &u32| self.row(table, token as usize);
                    residual = sequence.tokens.iter().map(row).collect();
                }
                Step::Qkv { norm, parts } => {
                    let normed = self.norm(norm, &residual);
                    projections = parts.each_ref().map(|part| self.linear(part, &normed));
                }
                Step::Attention(attention) => {
                    inner = self.attend(attention, index, &projections, sequence, cache);
                }
                Step::GateUp { norm, gate, up } => {
                    let normed = self.norm(norm, &residual);
                    let (gate, up) = (self.linear(gate, &normed), self.linear(up, &normed));
                    inner = gate.iter().zip(&up).map(|(gate, up)| ops::swiglu(gate, up)).collect();
                }
                Step::AddProjection(linear) => {
                    let updates = self.linear(linear, &inner);
                    residual.iter_mut().zip(&updates).for_each(|(row, update)| add(row, update));
                }
                Step::Logits { norm, output } => {
                    let wanted = &residual[residual.len() - sequence.logit_rows..];
                    logits = self.linear(output, &self.norm(norm, wanted));
                }
            }
        }
        logits
    }

    fn attend(
        &self,
        attention: &Attention,
        step: usize,
        projections: &[Rows; 3],
        sequence: &Sequence,
        cache: &mut Cache,
    ) -> Rows {
        let dim = attention.heads.dim;
        let mut outputs = Rows::new();
        for (token, position) in (sequence.position..sequence.end()).enumerate() {
            let [queries, keys] = [0, 1].map(|part| {
                let mut heads: Rows = projections[part][token].chunks(dim).map(Vec::from).collect();
                if let Some(norms) = &attention.head_norms {
                    heads = self.norm(&norms[part], &heads);
                }
                heads.iter_mut().for_each(|head| ops::rope(head, &attention.rope, position));
                heads
            });
            let entry = [keys.concat(), projections[2][token].clone()];
            cache.insert((step, sequence.slot(position)), entry);
            let heads = queries.iter().enumerate().flat_map(|(head, query)| {
                let start = head / attention.heads.group() * dim;
                let entries: Vec<_> = (0..=position)
                    .map(|earlier| &cache[&(step, sequence.slot(earlier))])
                    .map(|[keys, values]| (&keys[start..][..dim], &values[start..][..dim]))
                    .collect();
                ops::attention(query, &entries, attention.scale.into())
            });
            outputs.push(heads.collect());
        }
        outputs
    }

    fn row(&self, name: &str, row: usize) -> Vec<f64> {
        self.weights[name].decode_row(row).into_iter().map(f64::from).collect()
    }

    fn norm(&self, norm: &Norm, rows: &[Vec<f64>]) -> Rows {
        let weight = self.row(&norm.weight, 0);
        rows.iter().map(|x| ops::rms_norm(x, &weight, norm.eps.into())).collect()
    }

    fn linear(&self, linear: &Linear, rows: &[Vec<f64>]) -> Rows {
        let mut outputs = ops::matmul(&self.weights[&linear.weight], rows);
        if let Some(bias) = &linear.bias {
            let bias = self.row(bias, 0);
            outputs.iter_mut().for_each(|output| add(output, &bias));
        }
        outputs
    }
}

fn add(sum: &mut [f64], addend: &[f64]) {
    sum.iter_mut().zip(addend).for_each(|(sum, addend)| *sum += addend);
}
