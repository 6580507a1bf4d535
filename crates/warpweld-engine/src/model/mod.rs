//! A model as a plan and its weights.

mod architecture;
mod rope;
mod wiring;

use warpweld_core::{Plan, Weights};

pub use self::architecture::Architecture;
pub(crate) use self::rope::{Rotary, Scaling};
pub(crate) use self::wiring::{Config, Names, weight_name};
use crate::Result;

/// A model that is ready to be loaded onto any device. Its weights still lie in their files.
#[derive(Clone, Debug)]
pub struct Model {
    plan: Plan,
    weights: Weights,
    context_tokens: usize,
}

impl Model {
    pub(crate) fn new(config: &Config, weights: Weights) -> Result<Self> {
        Ok(Self { plan: config.plan(&weights)?, weights, context_tokens: config.context_tokens })
    }

    /// What the model computes.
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
}
