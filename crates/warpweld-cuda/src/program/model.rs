//! A plan with its weights on the device, as the steps that both lowerings are made of.

use std::collections::BTreeMap;

use warpweld_core::plan::{self, Activation, Expert, Linear};
use warpweld_core::{Capacity, Plan, Progress, Result, Weights};
use warpweld_ptx::Address;

use super::placement::{Placement, Stack, bank_stacks, banks, linears, stacks};
use crate::attention::AttentionStep;
use crate::delta_net::DeltaNetStep;
use crate::embed::{Embed, EmbedArgs};
use crate::experts::{Bank, Choice, Router};
use crate::norm::{NormArgs, NormKind};
use crate::product::{ACTIVATION_UNIT, Finish, Part, Product, ProductArgs};
use crate::runtime::{Buffer, Gpu};
use crate::weights::Matrix;

/// What a product is in the plan, which says what it reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Qkv,
    GateUp,
    AddProjection,
    /// A projection that [`Step::AddNorm`] adds.
    Projection,
    Router,
    Logits,
}

pub struct ProductStep {
    pub role: Role,
    pub product: Product,
    /// The norm of the residual stream that is its operand. Otherwise that is the last step's output.
    pub norm: Option<NormKind>,
    /// The arguments that are the same for every batch.
    pub args: ProductArgs,
}

pub enum Step {
    /// The lookup of the tokens or, if it adds, of their positions.
    Embed(Embed, EmbedArgs),
    Product(Box<ProductStep>),
    Attention(Box<AttentionStep>),
    DeltaNet(Box<DeltaNetStep>),
    /// Adds the norm of the last step's output, of this width, to the residual stream.
    AddNorm(u32, NormArgs),
    /// Experts that the last router chooses among, with the arguments of their two products.
    Experts(Box<(Bank, [ProductArgs; 2])>),
}

impl Step {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(..) => "embed",
            Self::Product(step) => match step.role {
                Role::Qkv => "qkv",
                Role::GateUp => "gate_up",
                Role::AddProjection => "add_projection",
                Role::Projection => "projection",
                Role::Router => "router",
                Role::Logits => "logits",
            },
            Self::Attention(_) => "attention",
            Self::DeltaNet(_) => "delta_net",
            Self::AddNorm(..) => "add_norm",
            Self::Experts(_) => "experts",
        }
    }
}

pub struct Model {
    pub steps: Vec<Step>,
    _tiles: Buffer<u8>,
    _vectors: Vec<Buffer<f32>>,
}

impl Model {
    /// Uploads and packs the weights, and allocates the caches.
    pub fn load(
        gpu: &Gpu,
        (plan, weights, placement): (&Plan, &Weights, &Placement),
        capacity: Capacity,
        progress: Progress,
    ) -> Result<Self> {
        let (tiles, matrices) = placement.load(gpu, progress)?;
        let mut loader = Loader { gpu, weights, matrices, vectors: Vec::new(), steps: Vec::new() };
        plan.steps.iter().try_for_each(|step| loader.step(step, capacity))?;
        gpu.synchronize()?;
        Ok(Self { steps: loader.steps, _tiles: tiles, _vectors: loader.vectors })
    }

    /// The most bytes of weights that a batch of `tokens` reads.
    pub fn read_bytes(&self, tokens: usize) -> usize {
        let bytes = |step: &Step| match step {
            Step::Product(step) => step.product.bytes(),
            Step::Experts(step) => {
                let Bank { router, up, down } = &step.0;
                let experts = (tokens * router.chosen() as usize).min(router.experts() as usize);
                experts * (up.bytes() + down.bytes())
            }
            _ => 0,
        };
        self.steps.iter().map(bytes).sum()
    }
}

/// The product of one matrix made of each of `stacks`.
fn product(stacks: &[Stack], weights: &Weights, finish: Finish) -> Product {
    let part = |stack: &Stack| Part {
        ty: weights[stack[0]].ty().carrier(),
        rows: stack.iter().map(|&name| weights[name].rows() as u32).sum(),
    };
    let columns = weights[stacks[0][0]].columns() as u32;
    Product { columns, parts: stacks.iter().map(part).collect(), bias: false, finish }
}

/// One of the [`banks`] of a step.
pub fn bank(step: &plan::Experts, experts: &[Expert], weights: &Weights) -> Bank {
    let choice = match step.shared.as_ref() == experts.first() {
        true => Choice::Shared,
        false => Choice::Best { experts: experts.len() as u32, chosen: step.chosen as u32 },
    };
    let first = bank_stacks(&experts[..1]);
    Bank {
        router: Router { logits: weights[&step.router].rows() as u32, choice },
        up: product(&first[..2], weights, Finish::Gated(Activation::Silu)),
        down: product(&first[2..], weights, Finish::Store),
    }
}

/// Goes through the plan's steps in order, uploading their vectors.
struct Loader<'a> {
    gpu: &'a Gpu,
    weights: &'a Weights,
    matrices: BTreeMap<Stack<'a>, Matrix>,
    vectors: Vec<Buffer<f32>>,
    steps: Vec<Step>,
}

impl Loader<'_> {
    fn step(&mut self, step: &plan::Step, capacity: Capacity) -> Result<()> {
        let (weights, stacks, linears) = (self.weights, stacks(step, self.weights), linears(step));
        let mut product =
            |role, finish, norm| self.product(role, (&stacks, &linears), finish, norm);
        match step {
            plan::Step::Embed { scale, .. } => {
                for (stack, (scale, adds)) in stacks.iter().zip([(*scale, false), (1.0, true)]) {
                    let (ty, columns) =
                        (weights[stack[0]].ty().carrier(), weights[stack[0]].columns() as u32);
                    let args =
                        EmbedArgs { table: self.matrices[stack], scale, ..Default::default() };
                    self.steps.push(Step::Embed(Embed { ty, columns, adds }, args));
                }
            }
            plan::Step::Attention(attention) => {
                let step = AttentionStep::new(self.gpu, attention, weights, capacity)?;
                self.steps.push(Step::Attention(step.into()));
            }
            plan::Step::DeltaNet(net) => {
                let step = DeltaNetStep::new(self.gpu, net, weights, capacity)?;
                self.steps.push(Step::DeltaNet(step.into()));
            }
            plan::Step::Qkv { norm, .. } => product(Role::Qkv, Finish::Store, Some(norm))?,
            plan::Step::GateUp { norm, up, activation, .. } => {
                let finish = if up.is_some() { Finish::Gated } else { Finish::Activated };
                product(Role::GateUp, finish(*activation), Some(norm))?;
            }
            plan::Step::AddProjection { norm: None, .. } => {
                product(Role::AddProjection, Finish::Add, None)?;
            }
            plan::Step::AddProjection { norm: Some(norm), .. } => {
                product(Role::Projection, Finish::Store, None)?;
                let args = self.norm(norm)?;
                self.steps.push(Step::AddNorm(weights[&norm.weight].columns() as u32, args));
            }
            plan::Step::Experts(step) => {
                let router =
                    self.product_step(Role::Router, &stacks[..1], Finish::Store, Some(&step.norm))?;
                let norm = router.args.norm;
                self.steps.push(Step::Product(router.into()));
                for experts in banks(step) {
                    let stacks = bank_stacks(experts);
                    let up = ProductArgs { norm, ..self.args(&stacks[..2], 1.0) };
                    let args = [up, self.args(&stacks[2..], ACTIVATION_UNIT)];
                    self.steps.push(Step::Experts((bank(step, experts, weights), args).into()));
                }
            }
            plan::Step::Logits { norm, .. } => product(Role::Logits, Finish::Store, Some(norm))?,
        }
        Ok(())
    }

    fn args(&self, stacks: &[Stack], operand_unit: f32) -> ProductArgs {
        let matrix =
            |index| stacks.get(index).map(|stack| self.matrices[stack]).unwrap_or_default();
        ProductArgs { weights: std::array::from_fn(matrix), operand_unit, ..Default::default() }
    }

    fn product(
        &mut self,
        role: Role,
        (stacks, linears): (&[Stack], &[&Linear]),
        finish: Finish,
        norm: Option<&plan::Norm>,
    ) -> Result<()> {
        let (weights, mut step) = (self.weights, self.product_step(role, stacks, finish, norm)?);
        if linears.iter().any(|linear| linear.bias.is_some()) {
            let bias = |linear: &&Linear| match &linear.bias {
                Some(bias) => weights[bias].decode_row(0),
                None => vec![0.0; weights[&linear.weight].rows()],
            };
            step.args.bias = self.upload(&linears.iter().flat_map(bias).collect::<Vec<_>>())?;
            step.product.bias = true;
        }
        self.steps.push(Step::Product(step.into()));
        Ok(())
    }

    /// A product with no bias.
    fn product_step(
        &mut self,
        role: Role,
        stacks: &[Stack],
        finish: Finish,
        norm: Option<&plan::Norm>,
    ) -> Result<ProductStep> {
        let follows_activation =
            matches!(self.steps.last(), Some(Step::Product(last)) if last.role == Role::GateUp);
        let mut args = self.args(stacks, if follows_activation { ACTIVATION_UNIT } else { 1.0 });
        args.norm = norm.map(|norm| self.norm(norm)).transpose()?.unwrap_or_default();
        let norm =
            norm.map(|norm| if norm.bias.is_some() { NormKind::Layer } else { NormKind::Rms });
        Ok(ProductStep { role, product: product(stacks, self.weights, finish), norm, args })
    }

    fn norm(&mut self, norm: &plan::Norm) -> Result<NormArgs> {
        let mut upload = |name: &String| self.upload(&self.weights[name].decode_row(0));
        let (weight, bias) = (upload(&norm.weight)?, norm.bias.as_ref().map(upload).transpose()?);
        Ok(NormArgs { weight, bias: bias.unwrap_or_default(), eps: norm.eps })
    }

    fn upload(&mut self, values: &[f32]) -> Result<Address<f32>> {
        let vector = self.gpu.upload(values)?;
        let address = vector.address();
        self.vectors.push(vector);
        Ok(address)
    }
}
