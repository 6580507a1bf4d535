//! `warpweld info`.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use warpweld::Outline;
use warpweld::formats::ModelFiles;
use warpweld_core::plan::Step;

use super::at_least;
use crate::console::{self, say};
use crate::model::{CacheArg, ModelArg};

#[derive(clap::Args)]
pub struct Info {
    #[command(flatten)]
    model: ModelArg,
    /// The context to give the memory for, if the model's own is not shorter
    #[arg(short, long, value_name = "N", default_value_t = 4096, value_parser = at_least(1))]
    ctx_size: usize,
    #[command(flatten)]
    cache: CacheArg,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Description<'a> {
    architecture: String,
    format: &'static str,
    parameters: u64,
    tensor_types: BTreeMap<&'a str, Total>,
    #[serde(flatten)]
    sizes: Option<Sizes>,
    supported: bool,
    /// Why it is not supported.
    reason: Option<String>,
}

#[derive(Default, Serialize)]
struct Total {
    tensors: usize,
    bytes: u64,
}

/// What is known of a model only once it has been wired.
#[derive(Serialize)]
struct Sizes {
    layers: usize,
    /// Those that keep a state in place of a cache.
    recurrent_layers: usize,
    /// Those that attend only to the latest tokens.
    windowed_layers: usize,
    experts: Option<Experts>,
    hidden_size: usize,
    vocabulary: usize,
    trained_context_tokens: usize,
    /// On a GPU. The CPU keeps them at about their stored size.
    weight_bytes: u64,
    stored_weight_bytes: u64,
    cache_bytes_per_token: u64,
    /// What the recurrent layers keep for one sequence.
    state_bytes: u64,
    context_tokens: usize,
    /// The weights, one state and a cache of `context_tokens`.
    memory_bytes: u64,
}

/// The routed experts of a layer.
#[derive(Serialize)]
struct Experts {
    total: usize,
    per_token: usize,
}

impl Sizes {
    fn new(model: &Outline, context_tokens: usize) -> Self {
        let (plan, weight_bytes) = (&model.plan, model.weight_bytes);
        let cache_bytes_per_token = plan.cache_bytes_per_token() as u64;
        let context_tokens = context_tokens.min(model.context_tokens);
        let (recurrent_layers, state_bytes) =
            (plan.delta_nets().count(), plan.state_bytes() as u64);
        let experts = plan.steps.iter().find_map(|step| match step {
            Step::Experts(layer) => {
                Some(Experts { total: layer.routed.len(), per_token: layer.chosen })
            }
            _ => None,
        });
        Self {
            layers: plan.attentions().count() + recurrent_layers,
            recurrent_layers,
            windowed_layers: plan.attentions().filter(|layer| layer.window.is_some()).count(),
            experts,
            state_bytes,
            hidden_size: plan.hidden,
            vocabulary: plan.vocabulary,
            trained_context_tokens: model.context_tokens,
            weight_bytes,
            stored_weight_bytes: model.stored_weight_bytes,
            cache_bytes_per_token,
            context_tokens,
            memory_bytes: weight_bytes
                + state_bytes
                + cache_bytes_per_token * context_tokens as u64,
        }
    }
}

impl Info {
    pub fn execute(self) -> Result<()> {
        let files = self.model.open()?;
        let (mut parameters, mut tensor_types) = (0, BTreeMap::<_, Total>::new());
        for tensor in files.files().tensors().iter() {
            let total = tensor_types.entry(tensor.type_name()).or_default();
            total.tensors += 1;
            total.bytes += tensor.size_bytes() as u64;
            parameters = (tensor.values() as u64).saturating_add(parameters);
        }
        let outline = files.outline(self.cache.cache_type());
        let sizes = outline.map(|model| Sizes::new(&model, self.ctx_size));
        let reason = match &sizes {
            Ok(_) => files.tokenizer().err().map(|error| error.to_string()),
            Err(error) => Some(error.to_string()),
        };
        let description = Description {
            architecture: files.architecture()?,
            format: match files.files() {
                ModelFiles::Gguf(_) => "gguf",
                ModelFiles::Safetensors(_) => "safetensors",
            },
            parameters,
            tensor_types,
            sizes: sizes.ok(),
            supported: reason.is_none(),
            reason,
        };
        if self.json { console::write_json(&description) } else { description.print() }
    }
}

impl Description<'_> {
    fn print(&self) -> Result<()> {
        say!("architecture  {} ({})", self.architecture.escape_debug(), self.format)?;
        say!("parameters    {}", HumanCount(self.parameters))?;
        for (name, Total { tensors, bytes }) in &self.tensor_types {
            say!("  {name:<11} {tensors} tensors, {}", HumanBytes(*bytes))?;
        }
        if let Some(sizes) = &self.sizes {
            say!("layers        {}, {} wide", sizes.layers, sizes.hidden_size)?;
            if sizes.recurrent_layers > 0 {
                let state = HumanBytes(sizes.state_bytes);
                say!("  recurrent   {}, with {state} of state a sequence", sizes.recurrent_layers)?;
            }
            if sizes.windowed_layers > 0 {
                say!("  windowed    {}", sizes.windowed_layers)?;
            }
            if let Some(Experts { total, per_token }) = sizes.experts {
                say!("experts       {total} a layer, {per_token} for each token")?;
            }
            say!("vocabulary    {}", sizes.vocabulary)?;
            say!("context       {} tokens", sizes.trained_context_tokens)?;
            say!(
                "memory        {} for {} tokens: {} of weights, and {} of cache a token",
                HumanBytes(sizes.memory_bytes),
                sizes.context_tokens,
                HumanBytes(sizes.weight_bytes),
                HumanBytes(sizes.cache_bytes_per_token)
            )?;
            if sizes.stored_weight_bytes != sizes.weight_bytes {
                say!("  on the CPU  {} of weights", HumanBytes(sizes.stored_weight_bytes))?;
            }
        }
        match &self.reason {
            None => say!("supported     yes"),
            Some(reason) => say!("supported     no: {reason}"),
        }
    }
}
