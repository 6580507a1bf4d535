use std::sync::atomic::{AtomicU64, Ordering};

use warpweld_core::compare::worst_error;
use warpweld_core::plan::{Heads, Pairing, Step};
use warpweld_core::reference::Reference;
use warpweld_core::synthetic::{ExpertsShape, Random, Shape};
use warpweld_core::{Sequence, StateSlots, Weight, WeightType};
use warpweld_ptx::sim::RaceChecks;

use super::*;

/// The bound on attention and on products of 16-bit operands. Whole models keep it too.
const BOUND: f64 = 1e-2;

const CAPACITY: Capacity = Capacity {
    batch_tokens: 160,
    sequences: 9,
    logit_rows: 12,
    context_tokens: 192,
    pages: 27,
    states: 9,
};

fn simulator(target: Target) -> Cuda {
    let settings = Settings::for_target(target);
    Cuda::on(Gpu::simulated(Settings {
        multiprocessors: 9,
        race_checks: RaceChecks::All,
        ..settings
    }))
}

/// Runs batches, each given as every sequence's tokens and rows of logits. Returns all the logits.
fn run(
    backend: &dyn Backend,
    (plan, weights): &(Plan, Weights),
    batches: &[&[(usize, usize)]],
) -> Vec<f32> {
    plan.check(weights).unwrap();
    let mut program = backend.compile(plan, weights, CAPACITY, &|_| ()).unwrap();
    let pages: Vec<[u32; 3]> =
        (0..9).map(|sequence| [26, 8, 17].map(|page| page - sequence)).collect();
    let (mut random, mut positions, mut logits) = (Random::new(7), [0; 9], Vec::new());
    for &batch in batches {
        let tokens: Vec<_> =
            batch.iter().map(|&(count, _)| random.tokens(count, plan.vocabulary)).collect();
        let sequence = |(i, &(count, logit_rows)): (usize, &(usize, usize))| {
            let (tokens, position) = (&tokens[i], positions[i]);
            positions[i] += count;
            Sequence {
                tokens,
                position,
                pages: &pages[i],
                logit_rows,
                state: StateSlots::at(i as u32),
            }
        };
        let batch: Vec<_> = batch.iter().enumerate().map(sequence).collect();
        logits.extend(program.forward(&batch).unwrap());
    }
    logits
}

/// Batches on both sides of each switch between kernels. A shape's second run is a graph's replay.
const BATCHES: &[&[(usize, usize)]] = &[
    &[(62, 1)],
    &[(1, 1)],
    &[(1, 1)],
    &[(1, 0)],
    &[(1, 1)],
    &[(8, 8)],
    &[(9, 9)],
    &[(3, 2), (131, 3), (1, 0)],
    &[(1, 1); 2],
    &[(1, 1); 3],
    &[(1, 1); 8],
    &[(1, 1); 9],
];

fn check(backends: &[Cuda], model: &(Plan, Weights)) {
    let expected = run(&Reference, model, BATCHES);
    for backend in backends {
        let error = worst_error(&run(backend, model, BATCHES), &expected, model.0.vocabulary);
        assert!(error <= BOUND, "{backend:?}: {error}");
    }
}

fn qwen_like() -> Shape {
    use WeightType::*;
    Shape {
        hidden: 192,
        ffn: 320,
        heads: Heads { query: 3, kv: 1, dim: 128 },
        vocabulary: 301,
        types: vec![Q8_0, Q5_0, Q5_0, Q4_0, BF16],
        pairing: Pairing::Halves,
        biases: true,
        head_norms: true,
        tied: true,
        ..Shape::default()
    }
}

/// A model whose SwiGLU gives one activation of about 1e5, and 32 of about 3,000.
fn model_with_outliers() -> (Plan, Weights) {
    let shape =
        Shape { layers: 1, biases: true, types: vec![WeightType::Q4_K], ..Shape::default() };
    let (plan, mut weights) = shape.model(3);
    let Step::GateUp { gate, up: Some(up), .. } = &plan.steps[4] else {
        panic!("step 4 is not the gate")
    };
    let mut bias = vec![0.0; shape.ffn];
    bias[64..96].fill(55.0);
    bias[7] = 317.0;
    for linear in [gate, up] {
        weights.insert(linear.bias.clone().unwrap(), Weight::vector(&bias));
    }
    (plan, weights)
}

#[test]
fn every_type_matches_the_reference_on_every_target() {
    check(&Target::ALL.map(simulator), &Shape::default().model(1));
}

#[test]
fn coded_types_load_as_their_carriers_and_count_as_stored() {
    let types = Vec::from_iter(WeightType::ALL.into_iter().filter(|ty| ty.carrier() != *ty));
    let coded = Shape { layers: 1, types, ..Shape::default() }.model(5);
    let carried = coded.1.iter().map(|(name, weight)| (name.clone(), weight.carried())).collect();
    let (backend, batches) = (simulator(Target::Sm90a), &BATCHES[..2]);
    assert_eq!(run(&backend, &coded, batches), run(&backend, &(coded.0.clone(), carried), batches));
    let loaded = AtomicU64::new(0);
    let progress = |bytes| _ = loaded.fetch_add(bytes, Ordering::Relaxed);
    backend.compile(&coded.0, &coded.1, CAPACITY, &progress).unwrap();
    let matrices = coded.1.values().filter(|weight| weight.rows() > 1);
    let stored: usize = matrices.map(|weight| weight.bytes().len()).sum();
    assert_eq!(loaded.into_inner(), stored as u64);
}

#[test]
fn narrow_blocks_biases_head_norms_and_tied_embeddings_match_the_reference() {
    let backend = simulator(Target::Sm90a);
    check(&[backend.clone().stepped(), backend], &qwen_like().model(2));
}

/// Models with the steps that a Llama lacks.
fn other_families() -> Vec<(Plan, Weights)> {
    use WeightType::*;
    let many = Some(ExpertsShape { routed: 40, chosen: 3, shared_ffn: Some(128) });
    let shapes = [
        Shape { layers: 1, hidden: 192, types: vec![Q8_0, F32, Q4_0], ..Shape::gpt2() },
        Shape { layers: 1, gated: true, ..Shape::gemma3() },
        Shape { layers: 1, types: vec![Q4_K, Q8_0, Q6_K], ..Shape::qwen35() },
        Shape { layers: 1, ffn: 768, types: vec![Q4_K, Q6_K], ..Shape::qwen3_moe() },
        Shape {
            layers: 1,
            ffn: 192,
            experts: many,
            types: vec![Q8_0, Q4_0, F16],
            ..Shape::qwen3_moe()
        },
    ];
    shapes.iter().zip(10..).map(|(shape, seed)| shape.model(seed)).collect()
}

#[test]
fn other_families_match_the_reference() {
    let backend = simulator(Target::Sm90a);
    let backends = [backend.clone().stepped(), backend, simulator(Target::Sm75)];
    other_families().iter().for_each(|model| check(&backends, model));
}

#[test]
fn activations_past_the_range_of_f16_stay_right() {
    check(&[simulator(Target::Sm90a)], &model_with_outliers());
}

#[test]
fn welded_feed_forward_steps_give_the_stepped_bits() {
    let (mut plan, weights) = Shape { layers: 1, ..Shape::default() }.model(4);
    plan.steps.drain(1..4);
    let (model, backend) = ((plan, weights), simulator(Target::Sm90a));
    let token = [Sequence {
        tokens: &[0],
        position: 0,
        pages: &[0],
        logit_rows: 1,
        state: StateSlots::default(),
    }];
    let tracks = |backend: &Cuda| {
        let spans = backend.compile(&model.0, &model.1, CAPACITY, &|_| ()).unwrap().trace(&token);
        spans.unwrap().len() / model.0.steps.len()
    };
    assert_eq!([tracks(&backend), tracks(&backend.clone().stepped())], [9, 1], "one is not welded");
    let batches = [&[(1, 1)][..]; 3];
    let welded = run(&backend, &model, &batches);
    assert_eq!(worst_error(&welded, &run(&backend.stepped(), &model, &batches), 300), 0.0);
}

#[test]
fn long_steps_and_wide_operands_match_the_reference() {
    use WeightType::*;
    let settings =
        Settings { multiprocessors: 2, race_checks: RaceChecks::All, ..Settings::default() };
    let (backend, batches) = (Cuda::on(Gpu::simulated(settings)), [&[(1, 1)][..], &[(1, 1); 2]]);
    // Down ends in part of a stride. The wider types are paced, and the narrow mix has twelve warps.
    let narrow = vec![Q6_K, Q4_K, Q8_0, Q5_0, Q3_K, Q2_K, Q2_K, Q3_K, Q2_K];
    for (types, ffn) in [(vec![Q8_0], 2368), (vec![Q4_K], 4352), (narrow, 4864)] {
        let model = Shape { layers: 1, ffn, types, ..Shape::default() }.model(11);
        let expected = run(&Reference, &model, &batches);
        let error = worst_error(&run(&backend, &model, &batches), &expected, 300);
        assert!(error <= BOUND, "{ffn}: {error}");
    }
}

#[test]
fn the_stepped_path_takes_over_where_the_welded_kernel_cannot_run() {
    // The welded kernel needs a multiprocessor for each of the two key heads.
    let backend = Cuda::on(Gpu::simulated(Settings { multiprocessors: 1, ..Settings::default() }));
    let (model, batches) = (Shape::default().model(8), [&[(1, 1)][..]; 2]);
    let error =
        worst_error(&run(&backend, &model, &batches), &run(&Reference, &model, &batches), 300);
    assert!(error <= BOUND, "{error}");
}

#[test]
fn several_streams_are_welded_unless_large_steps_would_poll_their_operands() {
    let settings = Settings { multiprocessors: 8, shared_bytes: 96 << 10, ..Settings::default() };
    let backend = Cuda::on(Gpu::simulated(settings));
    let tracks = |ffn| {
        let heads = Heads { query: 4, kv: 1, dim: 64 };
        let shape =
            Shape { layers: 1, ffn, heads, types: vec![WeightType::Q8_0], ..Shape::default() };
        let ((plan, weights), pages) = (shape.model(9), [0, 1, 2, 3, 4]);
        let batch: Vec<_> = pages
            .chunks(1)
            .map(|pages| Sequence {
                tokens: &[0],
                position: 0,
                pages,
                logit_rows: 1,
                state: StateSlots::at(pages[0]),
            })
            .collect();
        let spans =
            backend.compile(&plan, &weights, CAPACITY, &|_| ()).unwrap().trace(&batch).unwrap();
        spans.iter().map(|span| span.track + 1).max()
    };
    assert_eq!([tracks(4096), tracks(16_384)], [Some(8), Some(1)]);
}

fn check_nan(backend: &Cuda) {
    let (plan, mut weights) = Shape { layers: 1, ..Shape::default() }.model(5);
    let Step::Qkv { norm, .. } = &plan.steps[1] else { panic!("step 1 is not qkv") };
    let unwritten = f32::from_bits(crate::stage::UNWRITTEN);
    weights.insert(norm.weight.clone(), Weight::vector(&vec![unwritten; plan.hidden]));
    let logits = run(backend, &(plan, weights), &[&[(1, 1)]]);
    assert!(logits.len() == 300 && logits.iter().all(|logit| logit.is_nan()));
}

#[test]
fn a_nan_in_the_weights_reaches_the_logits_and_hangs_nothing() {
    check_nan(&simulator(Target::Sm90a));
}

#[test]
fn a_model_that_does_not_fit_is_refused_before_any_upload() {
    let gpu = Gpu::simulated(Settings { memory_bytes: 2 << 20, ..Settings::default() });
    let (plan, weights) = Shape::default().model(6);
    let outcome = Cuda::on(gpu).compile(&plan, &weights, CAPACITY, &|_| panic!("it uploaded"));
    assert!(matches!(outcome, Err(Error::OutOfMemory { free_bytes: 0x20_0000, .. })));
}

/// Compiling takes a minute for each of these, so they are tests of their own.
macro_rules! on_a_gpu {
    ($($name:ident: $backend:expr,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs a GPU"]
            fn llamas_match_the_reference_on_a_gpu() {
                let backend = [$backend.unwrap()];
                check_nan(&backend[0]);
                for model in [model_with_outliers(), qwen_like().model(2), Shape::default().model(1)] {
                    check(&backend, &model);
                }
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn other_families_match_the_reference_on_a_gpu() {
                let backend = [$backend.unwrap()];
                other_families().iter().for_each(|model| check(&backend, model));
            }
        }
    )*};
}

on_a_gpu! {
    by_default: Cuda::open(0, None),
    step_by_step: Cuda::open(0, None).map(Cuda::stepped),
    as_sm_80: Cuda::open(0, Some(Target::Sm80)),
    as_sm_75: Cuda::open(0, Some(Target::Sm75)),
}
