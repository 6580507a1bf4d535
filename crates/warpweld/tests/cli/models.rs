//! Both formats describe the same models.

use std::f32::consts::TAU;
use std::path::Path;

use serde_json::json;
use warpweld_core::Weight;
use warpweld_core::compare::worst_error;

use crate::tiny::{BOS, END, HEAD_DIM, THETA, Tiny, VOCABULARY};
use crate::{Expect, warpweld};

/// What rounding the cache to f16 at another place can do to a logit.
const ROUNDING: f64 = 2e-3;

fn logits(model: &Path) -> Vec<f32> {
    let text = "The quick brown fox jumps over the lazy dog, and then it does so all over again.";
    let logits = warpweld(model, "logits --device cpu --precise -p").arg(text).floats();
    assert_eq!(logits.len(), (1 + text.len()) * VOCABULARY);
    logits
}

fn difference(a: &Path, b: &Path) -> f64 {
    worst_error(&logits(a), &logits(b), VOCABULARY)
}

#[test]
fn each_architecture_gives_the_same_logits_and_answer_in_both_formats() {
    for architecture in ["llama", "qwen2", "qwen3"] {
        let tiny = Tiny::new(architecture);
        let models = [tiny.gguf(), tiny.safetensors(json!({}))];
        assert!(difference(&models[0], &models[1]) < ROUNDING, "{architecture}");
        let answer = |model| warpweld(model, "run -p hi -n 8 --temp 0 --precise --json").json();
        assert_eq!(answer(&models[0]), answer(&models[1]), "{architecture}");
    }
}

#[test]
fn rope_scalings_are_the_same_in_both_formats_and_change_the_logits() {
    let tiny = Tiny::new("llama");
    let check = |gguf: &Path, config| {
        assert!(difference(gguf, &tiny.safetensors(config)) < ROUNDING);
        assert!(difference(gguf, &tiny.safetensors(json!({}))) > 0.1);
    };
    check(
        &tiny.gguf_with(|file| file.set("llama.rope.scaling.factor", 4f32)),
        json!({ "rope_scaling": { "type": "linear", "factor": 4 } }),
    );

    let factor = |pair| match TAU * THETA.powf(2.0 * pair as f32 / HEAD_DIM as f32) {
        ..16.0 => 1.0,
        64.0.. => 8.0,
        wavelength => {
            let smooth = (64.0 / wavelength - 1.0) / 3.0;
            1.0 / ((1.0 - smooth) / 8.0 + smooth)
        }
    };
    let factors = Weight::vector(&(0..HEAD_DIM / 2).map(factor).collect::<Vec<_>>());
    check(
        &tiny.gguf_with(|file| file.weight("rope_freqs.weight", &factors)),
        json!({ "rope_theta": null, "rope_parameters": {
            "rope_type": "llama3", "rope_theta": THETA, "factor": 8, "low_freq_factor": 1,
            "high_freq_factor": 4, "original_max_position_embeddings": 64,
        }}),
    );
}

#[test]
fn a_tied_model_may_store_its_table_twice_and_name_a_window_that_it_does_not_use() {
    let mut tiny = Tiny::new("qwen3");
    let gguf = tiny.gguf();
    tiny.tensors.push((String::new(), "lm_head.weight".into(), tiny.tensors[0].2.clone()));
    let folder = tiny.safetensors(json!({ "sliding_window": 8, "use_sliding_window": false }));
    assert!(difference(&gguf, &folder) < ROUNDING);
    let bytes = |model| warpweld(model, "info --json").json()["weight_bytes"].as_u64().unwrap();
    assert_eq!(bytes(&gguf), bytes(&folder));
}

#[test]
fn tokenize_recognises_controls_and_needs_no_weights() {
    let mut tiny = Tiny::new("llama");
    let folder = tiny.safetensors(json!({}));
    tiny.tensors.clear();
    for model in [tiny.gguf(), folder] {
        assert_eq!(warpweld(&model, "tokenize -p a<|im_end|>").json(), json!([BOS, 97, END]));
        assert_eq!(warpweld(&model, "tokenize -p -a --no-bos").json(), json!([45, 97]));
    }
}

#[test]
fn info_describes_models_whether_or_not_they_can_run() {
    let info = warpweld(&Tiny::new("qwen2").gguf(), "info --json -c 100").json();
    assert_eq!(info["architecture"], "qwen2");
    assert_eq!(info["supported"], true);
    assert_eq!(info["tensor_types"]["F16"]["tensors"], 16);
    assert_eq!(info["memory_bytes"], info["weight_bytes"].as_u64().unwrap() + 100 * 1024);

    let text = String::from_utf8(warpweld(&Tiny::new("mamba").gguf(), "info").printed()).unwrap();
    assert!(text.contains("no: the architecture \"mamba\""), "{text}");
}
