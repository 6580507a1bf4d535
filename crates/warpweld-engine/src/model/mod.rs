//! A model as a plan and its weights.

mod architecture;
mod config;
mod experts;
mod names;
mod recipe;
mod rope;
mod stock;
mod wiring;

use std::borrow::Cow;

use warpweld_core::plan::{Attention, CacheType, Rope, Step};
use warpweld_core::{Capacity, Plan, Program, Progress, WeightType, Weights};
use warpweld_ops::{Device, DeviceKind};

pub use self::architecture::Architecture;
pub(crate) use self::architecture::{Feature, Locality};
pub(crate) use self::config::{Config, DeltaSizes, Local, Pattern, Routing};
pub use self::recipe::Recipe;
pub(crate) use self::rope::{Rotary, Scaling, Yarn};
pub(crate) use self::stock::weight_name;
use crate::host::HostMemory;
use crate::{Error, Result};

/// A model that is ready to be loaded onto any device. Its weights still lie in their files.
///
/// An engine does not keep it. Drop it once it is loaded, to free any weights that were converted.
#[derive(Clone, Debug)]
pub struct Model {
    plan: Plan,
    weights: Weights,
    context_tokens: usize,
    /// The longest context in which it runs rightly, if there is one.
    most_tokens: Option<usize>,
    /// The rope of contexts longer than so many tokens, if it is another.
    long_rope: Option<(usize, Rope)>,
}

impl Model {
    pub(crate) fn new(config: &Config, tensors: Weights) -> Result<Self> {
        let (plan, weights) = wiring::wire(config, tensors)?;
        let bound = config.context_is_bound.then_some(config.context_tokens);
        let most_tokens = plan.learned_positions(&weights).or(bound);
        let context_tokens = config.context_tokens.min(most_tokens.unwrap_or(usize::MAX));
        Ok(Self {
            plan,
            weights,
            context_tokens,
            most_tokens,
            long_rope: config.rotary.long_rope()?,
        })
    }

    /// The same model, keeping its keys and values as `cache`.
    pub fn with_cache(mut self, cache: CacheType) -> Result<Self> {
        attentions(&mut self.plan).for_each(|attention| attention.cache = cache);
        self.plan.check(&self.weights)?;
        Ok(self)
    }

    /// The same model with its matrices quantised, in memory. They must be floats now. `progress`
    /// hears of each that is done, in the bytes that it had.
    pub fn quantised(mut self, recipe: Recipe, progress: Progress) -> Result<Self> {
        let types = recipe.types(&self.plan, &self.weights);
        let mut present = types.keys().map(|&name| (name, self.weights[name].ty()));
        if let Some((name, ty)) = present.find(|(_, ty)| ty.block_values() > 1) {
            let reason = format!("the model is quantised already: its tensor {name:?} is {ty}");
            return Err(Error::Request(reason));
        }
        let size = |(&name, ty): (&&String, &WeightType)| {
            let floats = &self.weights[name];
            (floats.rows() * floats.columns() / ty.block_values() * ty.block_bytes()) as u64
        };
        HostMemory::now().check(types.iter().map(size).sum())?;
        for (name, ty) in types {
            let floats = &self.weights[name];
            let failed = |cause| Error::Model(format!("its tensor {name:?}: {cause}"));
            let blocks = floats.quantise(ty).map_err(failed)?;
            progress(floats.bytes().len() as u64);
            self.weights.insert(name.clone(), blocks);
        }
        Ok(self)
    }

    /// What the model computes. With LongRoPE, this is for contexts up to its original one.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The weights that the plan reads.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The size of the weights, which is what loading them reports progress towards.
    pub fn weight_bytes(&self) -> u64 {
        self.weights.values().map(|weight| weight.bytes().len() as u64).sum()
    }

    /// The longest context that the model was trained for.
    pub fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    /// Whether it has layers with a state, which cannot take back a token that has run.
    pub fn is_recurrent(&self) -> bool {
        self.plan.state_bytes() > 0
    }

    /// Loads it onto `device`.
    pub(crate) fn compile(
        &self,
        device: &Device,
        capacity: Capacity,
        progress: Progress,
    ) -> Result<Box<dyn Program>> {
        let context = capacity.context_tokens;
        if let Some(most) = self.most_tokens.filter(|&most| context > most) {
            let reason = format!("the model's context can be {most} tokens at most, not {context}");
            return Err(Error::Request(reason));
        }
        if device.kind() == DeviceKind::Cpu {
            // Pages and further states take memory only as they are filled.
            HostMemory::now().check(self.weight_bytes() + self.plan.state_bytes() as u64)?;
        }
        let mut plan = Cow::Borrowed(&self.plan);
        if let Some((_, rope)) = self.long_rope.as_ref().filter(|(tokens, _)| context > *tokens) {
            attentions(plan.to_mut()).for_each(|attention| attention.rope = rope.clone());
        }
        Ok(device.compile(&plan, &self.weights, capacity, progress)?)
    }
}

fn attentions(plan: &mut Plan) -> impl Iterator<Item = &mut Attention> {
    plan.steps.iter_mut().filter_map(|step| match step {
        Step::Attention(attention) => Some(attention),
        _ => None,
    })
}
