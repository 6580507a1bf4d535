//! What the JSON files and tensor names of a `transformers` folder mean.

use serde::Deserialize;
use serde_json::Value;
use warpweld_core::Weights;
use warpweld_core::plan::{Heads, Pairing};
use warpweld_formats::Checkpoint;
use warpweld_text::{ChatTemplate, Tokenizer};

use crate::model::{Config, Names, Rotary, Scaling, weight_name};
use crate::{Architecture, Error, Model, Result};

const NAMES: Names = Names {
    embedding: "model.embed_tokens",
    layer: "model.layers",
    attention_norm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    ffn_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    output_norm: "model.norm",
    output: "lm_head",
};

const CONFIG: &str = "config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// The part of `config.json` that every architecture has.
#[derive(Deserialize)]
struct Identity {
    model_type: String,
}

/// The part of `config.json` that decides what a supported architecture computes.
#[derive(Deserialize)]
struct Settings {
    num_hidden_layers: usize,
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: usize,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f64>,
    /// What `transformers` 4 writes, beside `rope_theta`.
    rope_scaling: Option<RopeSettings>,
    /// What `transformers` 5 writes in place of both.
    rope_parameters: Option<RopeSettings>,
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    /// The first layer that has the window, unless `layer_types` says.
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RopeSettings {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Many files have both.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Settings {
    /// The sliding window, if a layer uses one that is shorter than the context.
    fn window_tokens(&self) -> Option<usize> {
        let slides = match &self.layer_types {
            Some(types) => types.iter().any(|kind| kind != "full_attention"),
            None => {
                self.use_sliding_window == Some(true)
                    && self.max_window_layers.unwrap_or(0) < self.num_hidden_layers
            }
        };
        self.sliding_window.filter(|&tokens| slides && tokens < self.max_position_embeddings)
    }

    fn rotary(&self, values: usize) -> Result<Rotary> {
        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        let theta = [&self.rope_scaling, &self.rope_parameters].into_iter().flatten();
        let theta = theta.filter_map(|rope| rope.rope_theta).chain(self.rope_theta).next();
        let scalings = rope.map(RopeSettings::scaling).transpose()?.flatten().into_iter().collect();
        Ok(Rotary { pairing: Pairing::Halves, values, theta: theta.unwrap_or(1e4), scalings })
    }
}

impl RopeSettings {
    fn scaling(&self) -> Result<Option<Scaling>> {
        let kind = self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default");
        let need = |value: Option<f64>, key| {
            value.ok_or_else(|| Error::Model(format!("its {kind} rope scaling has no {key}")))
        };
        Ok(match kind {
            "default" => None,
            "linear" => Some(Scaling::Linear { factor: need(self.factor, "factor")? }),
            "llama3" => Some(Scaling::Llama3 {
                factor: need(self.factor, "factor")?,
                low_turns: need(self.low_freq_factor, "low_freq_factor")?,
                high_turns: need(self.high_freq_factor, "high_freq_factor")?,
                original_context_tokens: need(
                    self.original_max_position_embeddings,
                    "original_max_position_embeddings",
                )?,
            }),
            other => return Err(Scaling::unknown(other)),
        })
    }
}

pub(super) fn architecture(folder: &Checkpoint) -> Result<String> {
    Ok(folder.json::<Identity>(CONFIG)?.model_type)
}

pub(super) fn model(folder: &Checkpoint) -> Result<Model> {
    let architecture = Architecture::named(&architecture(folder)?)?;
    let settings: Settings = folder.json(CONFIG)?;
    if let Some(window_tokens) = settings.window_tokens() {
        return Err(super::sliding_window(window_tokens));
    }
    if let Some(other) = settings.hidden_act.as_ref().filter(|&name| name != "silu") {
        return Err(Error::unsupported(format!("the activation {other:?}"), "silu"));
    }

    let (hidden, query) = (settings.hidden_size, settings.num_attention_heads);
    let heads = Heads {
        query,
        kv: settings.num_key_value_heads.unwrap_or(query),
        dim: settings.head_dim.unwrap_or(hidden / query.max(1)),
    };
    let mut weights = super::weights(folder.tensors())?;
    // Old files hold a copy of rope's frequencies, which `transformers` also computes afresh.
    weights.retain(|name, _| !name.ends_with(".rotary_emb.inv_freq"));
    let config = Config {
        architecture,
        names: &NAMES,
        layers: settings.num_hidden_layers,
        hidden,
        heads,
        eps: settings.rms_norm_eps.unwrap_or(1e-6),
        rotary: settings.rotary(heads.dim)?,
        tied: settings.tie_word_embeddings == Some(true) && tie(&mut weights),
        context_tokens: settings.max_position_embeddings,
    };
    Model::new(&config, weights)
}

/// Drops the output matrix that some tied models store anyway. One that differs from the embedding
/// table is kept and used, as in `transformers`. Returns whether the model is tied.
fn tie(weights: &mut Weights) -> bool {
    let [table, output] = [NAMES.embedding, NAMES.output].map(weight_name);
    let contents = |name| weights.get(name).map(|weight| (weight.ty(), weight.bytes()));
    if contents(&table) == contents(&output) {
        weights.remove(&output);
    }
    !weights.contains_key(&output)
}

pub(super) fn tokenizer(folder: &Checkpoint) -> Result<Tokenizer> {
    let mut ends = Vec::new();
    for file in ["generation_config.json", CONFIG] {
        let config: Value = folder.optional_json(file)?.unwrap_or_default();
        let ids = &config["eos_token_id"];
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ends.extend(ids.iter().filter_map(|id| u32::deserialize(id).ok()));
    }
    let config = folder.optional_json(TOKENIZER_CONFIG)?.unwrap_or_default();
    Ok(Tokenizer::from_json(&folder.text("tokenizer.json")?, &config, &ends)?)
}

pub(super) fn chat_template(folder: &Checkpoint) -> Result<Option<String>> {
    if let Some(source) = folder.optional_text("chat_template.jinja")? {
        return Ok(Some(source));
    }
    let config = folder.optional_json(TOKENIZER_CONFIG)?.unwrap_or_default();
    Ok(ChatTemplate::source_in(&config).map(String::from))
}
