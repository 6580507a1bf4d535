//! Files that are made here, read as models.

use serde_json::{Value, json};
use tempfile::TempDir;
use warpweld_core::Weight;
use warpweld_core::WeightType::{self, F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
use warpweld_core::compare::worst_error;
use warpweld_core::synthetic::Random;
use warpweld_formats::gguf::GgufWriter;
use warpweld_ops::{Device, DeviceKind, DeviceOptions};

use super::*;
use crate::{Limits, Recipe, Scorer};

const HIDDEN: usize = 256;
const FFN: usize = 192;

/// A Llama's tensors under GGUF's names, with these types for q, k, v, output, gate, up and down.
fn tensors(layers: usize, types: [WeightType; 7]) -> Weights {
    let mut random = Random::new(1);
    let ones = Weight::vector(&[1.0; HIDDEN]);
    let mut tensors = Weights::from([
        ("token_embd.weight".into(), random.matrix(types[0], 64, HIDDEN)),
        ("output_norm.weight".into(), ones.clone()),
    ]);
    let names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let rows = [HIDDEN, 64, 64, HIDDEN, FFN, FFN, HIDDEN];
    for layer in 0..layers {
        let mut add = |name, weight| tensors.insert(format!("blk.{layer}.{name}.weight"), weight);
        for ((name, rows), ty) in names.into_iter().zip(rows).zip(types) {
            add(name, random.matrix(ty, rows, if name == "ffn_down" { FFN } else { HIDDEN }));
        }
        add("attn_norm", ones.clone());
        add("ffn_norm", ones.clone());
    }
    tensors
}

/// Reads the GGUF file of `tensors`, to which `edit` adds.
fn gguf(tensors: &Weights, edit: impl FnOnce(&mut GgufWriter) -> &mut GgufWriter) -> Result<Model> {
    gguf_files(tensors, edit)?.model()
}

fn gguf_files(
    tensors: &Weights,
    edit: impl FnOnce(&mut GgufWriter) -> &mut GgufWriter,
) -> Result<Pretrained> {
    let mut file = GgufWriter::default();
    file.set("general.architecture", "llama")
        .set("llama.block_count", tensors.len() as u32 / 9)
        .set("llama.context_length", 128u32)
        .set("llama.embedding_length", HIDDEN as u32)
        .set("llama.attention.head_count", 4u32)
        .set("llama.attention.head_count_kv", 1u32)
        .set("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    tensors.iter().for_each(|(name, weight)| _ = file.weight(name, weight));
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, edit(&mut file).to_bytes()).unwrap();
    Pretrained::open(path)
}

/// Why a folder with this `config.json` and no tensors cannot be used.
fn config_error(text: &str) -> String {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), text).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), b"\x02\0\0\0\0\0\0\0{}").unwrap();
    Pretrained::open(folder.path()).unwrap().model().unwrap_err().to_string()
}

fn config(model_type: &str, changes: Value) -> String {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 2, "hidden_size": 64,
        "num_attention_heads": 2, "max_position_embeddings": 64, "num_experts": 4,
        "num_experts_per_tok": 2, "norm_topk_prob": true, "linear_num_key_heads": 1,
        "linear_num_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "linear_conv_kernel_dim": 4,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::to_string_pretty(&config).unwrap()
}

fn logits(model: &Model, kind: DeviceKind) -> Vec<f32> {
    let options = DeviceOptions { precise: kind == DeviceKind::Cpu, ..DeviceOptions::default() };
    let device = Device::open(kind, options).unwrap();
    let mut scorer = Scorer::new(model, &device, Limits::new(8), 2, &|_| {}).unwrap();
    scorer.last_logits(0, &[3, 1, 4, 1, 5], 2).unwrap()
}

#[track_caller]
fn assert_names(error: impl ToString, cause: &str) {
    assert!(error.to_string().contains(cause), "{}", error.to_string());
}

#[test]
fn each_matrix_of_a_layer_may_have_its_own_type() {
    let mixed = tensors(1, [Q4_K, Q8_0, Q6_K, F16, Q5_K, Q4_0, Q5_0]);
    let decoded = mixed.iter().map(|(name, weight)| (name.clone(), weight.quantise(F32).unwrap()));
    let expected = logits(&gguf(&decoded.collect(), |file| file).unwrap(), DeviceKind::Cpu);
    let model = gguf(&mixed, |file| file).unwrap();
    for (kind, bound) in [(DeviceKind::Cpu, 1e-3), (DeviceKind::Sim, 1e-2)] {
        assert!(worst_error(&logits(&model, kind), &expected, 64) < bound, "{kind:?}");
    }
}

#[test]
fn a_gguf_file_that_would_run_wrongly_is_refused_by_name() {
    let tensors = tensors(1, [F16; 7]);
    let error = |edit: fn(&mut GgufWriter) -> &mut GgufWriter| gguf(&tensors, edit).unwrap_err();
    let odd_type = error(|file| file.tensor("output.weight", 200, &[64, 256], &[]));
    assert_names(&odd_type, "output.weight");
    assert_names(&odd_type, "200");
    assert_names(error(|file| file.weight("blk.0.extra", &Weight::vector(&[1.0]))), "blk.0.extra");
    assert_names(
        error(|file| file.tensor("output.weight", 0, &[0, 1 << 60], &[])),
        "output.weight",
    );
    assert_names(error(|file| file.set("llama.rope.scaling.type", "dynamic")), "dynamic");
    assert_names(error(|file| file.set("llama.rope.scaling.type", "longrope")), "factors");
    assert_names(error(|file| file.set("llama.final_logit_softcapping", 30f32)), "softcapping");
    assert_names(error(|file| file.set("llama.attention.causal", false)), "attention.causal");
    assert_names(error(|file| file.set("general.type", "adapter")), "adapter");
    assert_names(error(|file| file.set("general.quantization_version", 3u32)), "version = 3");
    assert_names(error(|file| file.set("llama.expert_count", 8u32)), "expert_count");
    assert_names(error(|file| file.set("llama.attention.key_length", u64::MAX)), "in a head");
}

#[test]
fn settings_that_would_run_wrongly_are_refused_by_name() {
    for (model_type, changes, cause) in [
        ("mamba", json!({}), "mamba"),
        ("mistral3", json!({"text_config": {"model_type": "mistral4"}}), "mistral4"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        ("llama", json!({"hidden_act": "relu"}), "relu"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        ("gemma3", json!({"text_config": {"final_logit_softcapping": 30}}), "softcapping"),
        ("gemma3", json!({"layer_types": ["chunked_attention"]}), "chunked_attention"),
        ("gemma3", json!({"layer_types": ["full_attention"]}), "kinds for 1"),
        ("gpt2", json!({"activation_function": "gelu"}), "\"gelu\""),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), "inverse_layer"),
        ("qwen3_moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
    ] {
        assert_names(config_error(&config(model_type, changes)), cause);
    }
}

#[test]
fn sizes_that_no_model_has_are_refused() {
    for key in [
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "num_experts",
        "linear_num_key_heads",
        "linear_value_head_dim",
    ] {
        let error = |size: Value| config_error(&config("qwen3_5_moe", json!({key: size})));
        assert_names(error(0.into()), "it has 0 ");
        assert_names(error(u64::MAX.into()), &u64::MAX.to_string());
        assert_names(error((-1).into()), key);
    }
}

#[test]
fn settings_may_be_saved_as_windows_saves_them() {
    let clean = config("llama", json!({}));
    assert_names(config_error(&clean), "no tensor `model.embed_tokens.weight`");
    assert_eq!(
        config_error(&format!("\u{FEFF}{}", clean.replace('\n', "\r\n"))),
        config_error(&clean)
    );
}

#[test]
fn a_context_past_what_runs_rightly_is_refused() {
    let model = gguf(&tensors(1, [F16; 7]), |file| {
        file.set("llama.attention.temperature_scale", 0.1f32)
            .set("llama.rope.scaling.original_context_length", 32u32)
    });
    let (model, device) =
        (model.unwrap(), Device::open(DeviceKind::Cpu, Default::default()).unwrap());
    let load = |tokens| Scorer::new(&model, &device, Limits::new(tokens), 1, &|_| {}).map(drop);
    load(model.context_tokens()).unwrap();
    assert_names(load(33).unwrap_err(), "32 tokens at most, not 33");
}

#[test]
fn an_8_bit_cache_is_about_half_the_size() {
    let model = gguf(&tensors(1, [F16; 7]), |file| file).unwrap();
    let small = model.clone().with_cache(CacheType::Q8).unwrap();
    assert_eq!([&model, &small].map(|model| model.plan().cache_bytes_per_token()), [256, 136]);
}

#[test]
fn an_outline_has_the_sizes_of_weights_as_stored_and_as_carried() {
    let files = gguf_files(&tensors(1, [F16; 7]), |file| {
        file.tensor("output.weight", WeightType::IQ1_S.ggml_id(), &[64, 256], &[1; 64 * 50])
    });
    let files = files.unwrap();
    let (outline, model) = (files.outline(CacheType::F16).unwrap(), files.model().unwrap());
    assert_eq!((&outline.plan, outline.stored_weight_bytes), (model.plan(), model.weight_bytes()));
    assert_eq!(outline.weight_bytes - outline.stored_weight_bytes, 64 * (142 - 50));
    assert_ne!(model.weights()["output.weight"].decode_row(0), [0.0; HIDDEN]);
}

#[test]
fn a_recipe_gives_more_bits_where_they_matter_and_fits_every_row() {
    let model = gguf(&tensors(8, [F16; 7]), |file| file).unwrap();
    let quantised = model.quantised("Q4_K_M".parse().unwrap(), &|_| {}).unwrap();
    let types = |name: &str| -> Vec<_> {
        let named = quantised.weights().iter().filter(|(whole, _)| whole.contains(name));
        named.map(|(_, weight)| weight.ty()).collect()
    };
    assert_eq!(types("attn_v"), [Q6_K, Q4_K, Q4_K, Q6_K, Q4_K, Q4_K, Q6_K, Q6_K]);
    assert_eq!(types("ffn_down"), [Q8_0, Q5_0, Q5_0, Q8_0, Q5_0, Q5_0, Q8_0, Q8_0]);
    assert_eq!((types("attn_output"), types("token_embd")), (vec![Q4_K; 8], vec![Q6_K]));
    assert_names(quantised.quantised(Recipe::ALL[0], &|_| {}).unwrap_err(), "already");
}
