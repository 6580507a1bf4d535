//! A plan with its weights packed and its caches allocated.

use std::collections::BTreeMap;

use warpweld_core::plan::{self, Activation};
use warpweld_core::{Capacity, Plan, Progress, Weights};

use crate::attention::{Attention, Cache, Rotations};
use crate::delta_net::{DeltaNet, States};
use crate::experts::{Expert, Experts};
use crate::feed_forward::{GateUp, Linear};
use crate::input::Forms;
use crate::lanes::{LANES, Lanes, slabs};
use crate::matrix::{Matrix, Source, Turn};
use crate::norm::Norm;
use crate::pool::Pool;
use crate::simd::Simd;

/// As [`plan::Step`], with two more.
pub enum Step {
    Embed {
        table: Matrix,
        scale: f32,
        positions: Option<Matrix>,
    },
    Qkv(Norm, [Linear; 3]),
    Attention {
        step: Attention,
        cache: Cache,
        rotations: usize,
    },
    DeltaNet(DeltaNet, States),
    /// Puts a mixer's result, of so many slabs, in the form that the next product takes.
    Round(usize, Forms),
    /// It leaves its result in the form that the next product takes.
    GateUp(Norm, GateUp, Forms),
    AddProjection(Linear, Option<Norm>),
    Experts(Experts),
    /// Drops the tokens that get no logits, once no later step mixes tokens.
    KeepWanted,
    Logits(Norm, Linear),
}

pub struct Model {
    pub steps: Vec<Step>,
    /// One for each distinct rope.
    pub rotations: Vec<Rotations>,
}

/// The weights that `plan` reads as matrices, by name.
fn sources<'a>(
    plan: &'a Plan,
    weights: &'a Weights,
    precise: bool,
) -> BTreeMap<&'a String, Source<'a>> {
    let (mut sources, mut jobs) = (BTreeMap::new(), 0);
    // A job's tasks are the strips of each list of `parts` in turn. A list's matrices share tasks.
    let mut job = |precise: bool, parts: Vec<Vec<&'a String>>| {
        let strips = |part: &Vec<&String>| slabs(weights[part[0]].rows());
        let mut turn = Turn { job: jobs, first_task: 0, tasks: parts.iter().map(strips).sum() };
        for part in &parts {
            let source = |&name| (name, Source { weight: &weights[name], precise, turn });
            sources.extend(part.iter().map(source));
            turn.first_task += strips(part);
        }
        jobs += 1;
    };
    for step in &plan.steps {
        // What is looked up or chooses experts stays exact.
        match step {
            plan::Step::Embed { table, positions, .. } => {
                job(true, positions.iter().chain([table]).map(|name| vec![name]).collect());
            }
            plan::Step::Qkv { parts, .. } => {
                job(precise, parts.iter().map(|part| vec![&part.weight]).collect());
            }
            plan::Step::Attention(_) | plan::Step::DeltaNet(_) => {}
            plan::Step::GateUp { gate, up, .. } => {
                job(precise, vec![[gate].into_iter().chain(up).map(|part| &part.weight).collect()]);
            }
            plan::Step::AddProjection { linear, .. }
            | plan::Step::Logits { output: linear, .. } => job(precise, vec![vec![&linear.weight]]),
            plan::Step::Experts(step) => {
                let experts = step.routed.iter().chain(&step.shared).map(plan::Expert::matrices);
                job(true, vec![vec![&step.router]]);
                job(precise, experts.clone().map(|[gate, up, _]| vec![gate, up]).collect());
                job(precise, experts.map(|[.., down]| vec![down]).collect());
            }
        }
    }
    sources
}

/// Makes steps' parts of their weights.
struct Loader<'a> {
    weights: &'a Weights,
    matrices: BTreeMap<&'a String, Matrix>,
    progress: Progress<'a>,
}

impl Loader<'_> {
    fn values(&self, name: &str) -> Vec<f32> {
        let weight = &self.weights[name];
        let mut values = vec![0.0; weight.rows() * weight.columns()];
        weight.ty().decode(weight.bytes(), &mut values);
        (self.progress)(weight.bytes().len() as u64);
        values
    }

    fn vector(&self, name: &str) -> Vec<Lanes> {
        let mut values = self.values(name);
        values.resize(values.len().next_multiple_of(LANES), 0.0);
        values.as_chunks().0.to_vec()
    }

    fn norm(&self, plan::Norm { weight, eps, bias }: &plan::Norm) -> Norm {
        let (width, bias) =
            (self.weights[weight].columns(), bias.as_ref().map(|bias| self.vector(bias)));
        Norm { weight: self.vector(weight), bias, width, eps: *eps }
    }

    fn linear(&self, plan::Linear { weight, bias }: &plan::Linear) -> Linear {
        Linear {
            matrix: self.matrices[weight].clone(),
            bias: bias.as_ref().map(|bias| self.vector(bias)),
        }
    }

    fn delta_net(&self, plan: &plan::DeltaNet) -> DeltaNet {
        let mut taps = vec![[0.0; LANES]; slabs(plan.widths()[0]) * plan.taps];
        for (index, weight) in self.values(&plan.convolution).into_iter().enumerate() {
            let (channel, tap) = (index / plan.taps, index % plan.taps);
            taps[channel / LANES * plan.taps + tap][channel % LANES] = weight;
        }
        let [decay, decay_bias] = [&plan.decay, &plan.decay_bias].map(|name| self.values(name));
        DeltaNet { plan: plan.clone(), taps, decay, decay_bias, norm: self.norm(&plan.norm) }
    }

    fn experts(
        &self,
        plan::Experts { norm, router, routed, chosen, shared }: &plan::Experts,
    ) -> Experts {
        let expert = |expert: &plan::Expert| {
            let [gate, up, down] =
                expert.matrices().map(|name| self.linear(&plan::Linear::new(name)));
            Expert {
                gate_up: GateUp { gate, up: Some(up), activation: Activation::Silu },
                down: down.matrix,
            }
        };
        Experts {
            norm: self.norm(norm),
            router: self.matrices[router].clone(),
            experts: routed.iter().chain(shared).map(expert).collect(),
            routed: routed.len(),
            chosen: *chosen,
        }
    }

    /// The matrix of the projection that ends a sublayer.
    fn closing(&self, step: &plan::Step) -> &Matrix {
        let plan::Step::AddProjection { linear, .. } = step else {
            unreachable!("the plan is checked")
        };
        &self.matrices[&linear.weight]
    }
}

impl Model {
    /// It is `None` if there is no room.
    pub fn new<S: Simd>(
        (simd, pool): (S, &mut Pool),
        (plan, weights): (&Plan, &Weights),
        capacity: Capacity,
        precise: bool,
        progress: Progress,
    ) -> Option<Self> {
        // What may be refused comes before the packing, which takes time.
        let caches = plan.attentions().map(|step| Cache::new(step, capacity.pages));
        let states = plan.delta_nets().map(|step| States::new(step, capacity.states));
        let (caches, states) = (caches.collect::<Option<_>>()?, states.collect::<Option<_>>()?);
        let (names, sources): (Vec<_>, Vec<_>) =
            sources(plan, weights, precise).into_iter().unzip();
        let matrices =
            names.into_iter().zip(Matrix::pack_all((simd, pool), &sources, progress)?).collect();
        Some(Self::lower(plan, &Loader { weights, matrices, progress }, caches, states))
    }

    fn lower(
        plan: &Plan,
        loader: &Loader,
        mut caches: Vec<Cache>,
        mut states: Vec<States>,
    ) -> Self {
        let (mut steps, mut rotations, mut last_mixer) =
            (Vec::new(), Vec::<Rotations>::new(), None);
        for (index, step) in plan.steps.iter().enumerate() {
            let closing = || loader.closing(&plan.steps[index + 1]);
            steps.push(match step {
                plan::Step::Embed { table, scale, positions } => Step::Embed {
                    table: loader.matrices[table].clone(),
                    scale: *scale,
                    positions: positions.as_ref().map(|name| loader.matrices[name].clone()),
                },
                plan::Step::Qkv { norm, parts } => {
                    Step::Qkv(loader.norm(norm), parts.each_ref().map(|part| loader.linear(part)))
                }
                plan::Step::Attention(step) => {
                    let head_norms = step
                        .head_norms
                        .as_ref()
                        .map(|norms| norms.each_ref().map(|norm| loader.norm(norm)));
                    let known = rotations.iter().position(|known| known.rope == step.rope);
                    Step::Attention {
                        step: Attention { plan: step.clone(), head_norms },
                        cache: caches.remove(0),
                        rotations: known.unwrap_or_else(|| {
                            rotations.push(Rotations::new(step.rope.clone()));
                            rotations.len() - 1
                        }),
                    }
                }
                plan::Step::DeltaNet(step) => {
                    Step::DeltaNet(loader.delta_net(step), states.remove(0))
                }
                plan::Step::GateUp { norm, gate, up, activation } => {
                    let (gate, up) = (loader.linear(gate), up.as_ref().map(|up| loader.linear(up)));
                    Step::GateUp(
                        loader.norm(norm),
                        GateUp { gate, up, activation: *activation },
                        closing().form(),
                    )
                }
                plan::Step::AddProjection { linear, norm } => Step::AddProjection(
                    loader.linear(linear),
                    norm.as_ref().map(|norm| loader.norm(norm)),
                ),
                plan::Step::Experts(step) => Step::Experts(loader.experts(step)),
                plan::Step::Logits { norm, output } => {
                    Step::Logits(loader.norm(norm), loader.linear(output))
                }
            });
            if let plan::Step::Attention(_) | plan::Step::DeltaNet(_) = step {
                last_mixer = Some(steps.len() - 1);
                steps.push(Step::Round(closing().slabs, closing().form()));
            }
        }
        steps.insert(last_mixer.map_or(1, |index| index + 3), Step::KeepWanted);
        Self { steps, rotations }
    }

    /// The most slabs that one token takes in any step's input or output, logits aside.
    pub fn widest_slabs(&self) -> usize {
        let slabs = |step: &Step| match step {
            Step::Embed { table, .. } => table.slabs,
            Step::Qkv(_, parts) => parts.iter().map(|part| part.matrix.strips).sum(),
            Step::AddProjection(linear, _) => linear.matrix.slabs,
            Step::Experts(experts) => experts.widest_slabs(),
            _ => 0,
        };
        self.steps.iter().map(slabs).fold(0, usize::max)
    }
}
