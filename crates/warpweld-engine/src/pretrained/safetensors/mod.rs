//! What the files of a `transformers` folder mean.

mod config;
mod settings;

use serde::Deserialize;
use serde_json::Value;
use warpweld_core::Weights;
use warpweld_formats::Checkpoint;
use warpweld_text::{ChatTemplate, Tokenizer};

use self::settings::Settings;
use crate::model::weight_name;
use crate::{Architecture, Model, Result};

const CONFIG: &str = "config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// Where the language model's tensors may lie, each with the module that gives its logits.
const ROOTS: [(&str, &str); 5] = [
    ("model.", "lm_head"),
    ("model.language_model.", "lm_head"),
    ("language_model.model.", "language_model.lm_head"),
    ("transformer.", "lm_head"),
    ("", "lm_head"),
];

/// Modules that text does not pass through: those for images, and the one that guesses tokens
/// beyond the next.
const UNUSED_MODULES: [&str; 4] = ["visual.", "vision_tower.", "multi_modal_projector.", "mtp."];

/// Tables that old files hold, and that `transformers` also computes afresh.
const UNUSED_BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

pub(super) fn architecture(folder: &Checkpoint) -> Result<String> {
    Settings::default().with(&folder.json(CONFIG)?).get("model_type")
}

pub(super) fn model(folder: &Checkpoint) -> Result<Model> {
    let architecture = Architecture::find(&architecture(folder)?, |known| known.model_types)?;
    let file: Value = folder.json(CONFIG)?;
    let defaults = serde_json::from_str(architecture.defaults).expect("the defaults are JSON");
    let outer = Settings::default().with(&defaults).with(&file);
    let settings = outer.clone().with(&file["text_config"]);
    // A model that also takes images names its language model again.
    Architecture::find(&settings.get::<String>("model_type")?, |known| known.model_types)?;
    config::refuse_unknown(architecture, &settings)?;

    let mut weights = super::weights(folder.tensors(), |name| {
        let within = name.strip_prefix("model.").unwrap_or(name);
        UNUSED_MODULES.iter().any(|module| within.starts_with(module))
            || UNUSED_BUFFERS.iter().any(|buffer| name.ends_with(buffer))
    })?;
    let table = |root| weight_name(&format!("{root}{}", architecture.safetensors_names.embedding));
    let found = ROOTS.into_iter().find(|&(root, _)| weights.contains_key(&table(root)));
    let (root, output) = found.unwrap_or(ROOTS[0]);
    let mut config = config::read(architecture, &settings, root)?;
    let may_tie = [&outer, &settings].iter().any(|it| it.value("tie_word_embeddings") == true);
    if !(may_tie && tie(&mut weights, &table(root), &weight_name(output))) {
        config.output = Some(output);
    }
    Model::new(&config, weights)
}

/// Drops the output matrix that some tied models store anyway. One that differs from the embedding
/// table is kept and used, as in `transformers`. Returns whether the model is tied.
fn tie(weights: &mut Weights, table: &str, output: &str) -> bool {
    let contents = |name| weights.get(name).map(|weight| (weight.ty(), weight.bytes()));
    if contents(table) == contents(output) {
        weights.remove(output);
    }
    !weights.contains_key(output)
}

pub(super) fn tokenizer(folder: &Checkpoint) -> Result<Tokenizer> {
    let mut ends = Vec::new();
    for file in ["generation_config.json", CONFIG] {
        let config: Value = folder.optional_json(file)?.unwrap_or_default();
        for ids in [&config["eos_token_id"], &config["text_config"]["eos_token_id"]] {
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            ends.extend(ids.iter().filter_map(|id| u32::deserialize(id).ok()));
        }
    }
    let config = folder.optional_json(TOKENIZER_CONFIG)?.unwrap_or_default();
    Ok(Tokenizer::from_json(&folder.text("tokenizer.json")?, &config, &ends)?)
}

pub(super) fn chat_template(folder: &Checkpoint) -> Result<Option<String>> {
    if let Some(source) = folder.optional_text("chat_template.jinja")? {
        return Ok(Some(source));
    }
    for file in [TOKENIZER_CONFIG, "chat_template.json"] {
        let config = folder.optional_json(file)?.unwrap_or_default();
        if let Some(source) = ChatTemplate::source_in(&config) {
            return Ok(Some(source.into()));
        }
    }
    Ok(None)
}
