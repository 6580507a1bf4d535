//! Whole models, against the reference.

use std::sync::atomic::{AtomicU64, Ordering};

use warpweld_core::compare::worst_error;
use warpweld_core::plan::{CacheType, Heads, Pairing, Rope, Step};
use warpweld_core::reference::Reference;
use warpweld_core::synthetic::{Random, Shape};
use warpweld_core::{Error, Weight, WeightType};

use super::*;

/// What the f16 cache may cost.
const FLOAT_BOUND: f64 = 3e-3;
/// What the 8-bit cache may cost: as much as one product of int8 activations.
const BYTE_CACHE_BOUND: f64 = 3e-2;
/// What one rounding of activations to int8 may cost by the time that it reaches the logits.
const INTEGER_BOUND: f64 = 3e-2 * 2.236;

pub(super) fn odd_shape() -> Shape {
    Shape {
        hidden: 45,
        ffn: 71,
        heads: Heads { query: 6, kv: 2, dim: 38 },
        vocabulary: 53,
        types: vec![WeightType::F32, WeightType::BF16, WeightType::F16],
        pairing: Pairing::Halves,
        biases: true,
        head_norms: true,
        tied: true,
        ..Shape::default()
    }
}

/// Three sequences on scattered pages, which join and leave, in chunks that cross tiles and pages.
pub(super) fn converse(program: &mut dyn Program, vocabulary: usize) -> Vec<f32> {
    let pages = [[9, 2, 17], [5, 23, 0], [1, 11, 3]];
    let (mut random, mut positions, mut logits) = (Random::new(1), [0; 3], Vec::new());
    for chunks in [
        [(63, 2), (0, 0), (5, 0)],
        [(2, 2), (131, 17), (1, 1)],
        [(1, 1); 3],
        [(0, 0), (7, 7), (0, 0)],
    ] {
        let tokens = chunks.map(|(count, _)| random.tokens(count, vocabulary));
        let sequence = |i: usize| Sequence {
            tokens: &tokens[i],
            position: positions[i],
            pages: &pages[i],
            logit_rows: chunks[i].1,
            state: StateSlots::at(i as u32),
        };
        let batch: Vec<_> = (0..3).map(sequence).filter(|it| !it.tokens.is_empty()).collect();
        logits.extend(program.forward(&batch).unwrap());
        (0..3).for_each(|i| positions[i] += chunks[i].0);
    }
    logits
}

pub(super) fn assert_matches_reference(
    model: &(Plan, Weights),
    run: impl Fn(&mut dyn Program) -> Vec<f32>,
) {
    let expected = run(&mut *compile(&Reference, model));
    let quantised = model.1.values().any(|weight| weight.ty().block_values() > 1);
    let byte_cache = model.0.attentions().any(|step| step.cache == CacheType::Q8);
    for cpu in cpus(3, true).chain(cpus(2, false)) {
        let error = worst_error(&run(&mut *compile(&cpu, model)), &expected, model.0.vocabulary);
        let floats = if byte_cache { BYTE_CACHE_BOUND } else { FLOAT_BOUND };
        let bound = if quantised && !cpu.precise { INTEGER_BOUND } else { floats };
        assert!(error < bound, "{cpu:?} is off by {error}");
    }
}

pub(super) fn assert_converses(model: &(Plan, Weights)) {
    assert_matches_reference(model, |program| converse(program, model.0.vocabulary));
}

#[test]
fn layers_of_every_type_match_the_reference_in_floats() {
    let model = Shape::default().model(2);
    let expected = converse(&mut *compile(&Reference, &model), 300);
    for cpu in cpus(3, true) {
        let error = worst_error(&converse(&mut *compile(&cpu, &model), 300), &expected, 300);
        assert!(error < FLOAT_BOUND, "{cpu:?} is off by {error}");
    }
}

#[test]
fn layers_of_coded_types_match_the_reference() {
    let types = Vec::from_iter(WeightType::ALL.into_iter().filter(|ty| ty.carrier() != *ty));
    assert_converses(&Shape { layers: 1, types, ..Shape::default() }.model(2));
}

#[test]
fn each_input_of_a_layer_may_be_rounded() {
    use WeightType::*;
    // The table; q, k and v; attention's output; gate and up; down; the logits.
    for types in [
        [F32, Q4_K, Q5_0, Q6_K, F16, BF16, F32, F16, BF16],
        [F16, BF16, F32, F16, IQ4_XS, F32, F16, BF16, F32],
        [BF16, F16, F16, F16, F32, Q8_0, Q4_0, F32, F16],
        [F32, F32, F32, F32, F32, F16, F16, Q5_K, F32],
        [MXFP4, F32, F32, F32, F32, F32, F32, F32, Q3_K],
    ] {
        assert_converses(&Shape { layers: 1, types: types.to_vec(), ..Shape::default() }.model(2));
    }
}

#[test]
fn odd_sizes_match_the_reference() {
    assert_converses(&odd_shape().model(3));
    assert_converses(&Shape { layers: 0, ..odd_shape() }.model(4));
    assert_converses(
        &Shape { heads: Heads { query: 37, kv: 1, dim: 3 }, ffn: 1, ..odd_shape() }.model(5),
    );
}

#[test]
fn layers_may_rotate_differently_and_in_part() {
    let mut model = odd_shape().model(6);
    let Step::Attention(attention) = &mut model.0.steps[2] else { unreachable!() };
    attention.rope = Rope::new(Pairing::Adjacent, 5, 1e6);
    assert_converses(&model);
}

#[test]
fn scores_that_rise_far_above_earlier_ones_match_the_reference() {
    let mut model = Shape { layers: 1, ..odd_shape() }.model(16);
    let Step::Attention(attention) = &mut model.0.steps[2] else { unreachable!() };
    // Unrotated keys and queries of ±1 are exact in the cache, and give scores as high as 900.
    (attention.scale, attention.rope) = (900.0 / 38.0, Rope::new(Pairing::Halves, 0, 1e4));
    for norm in attention.head_norms.iter_mut().flatten() {
        norm.eps = 0.0;
        model.1.insert(norm.weight.clone(), Weight::vector(&[1.0; 38]));
    }
    let Step::Qkv { parts, .. } = &model.0.steps[1] else { unreachable!() };
    for (part, rows) in parts.iter().zip([6 * 38, 2 * 38]) {
        let bytes = Weight::vector(&Random::new(17).values(45, 1.0)).bytes().repeat(rows);
        let matrix = Weight::new(WeightType::F32, rows, 45, bytes.into()).unwrap();
        model.1.insert(part.weight.clone(), matrix);
        model.1.insert(part.bias.clone().unwrap(), Weight::vector(&vec![0.0; rows]));
    }
    let pages = Vec::from_iter(0..10);
    for late in 1..5 {
        let tokens = [vec![0; 550], vec![late; 20]].concat();
        let batch = [Sequence { logit_rows: 22, ..prompt(&tokens, &pages) }];
        assert_matches_reference(&model, |program| program.forward(&batch).unwrap().to_vec());
    }
}

#[test]
fn long_contexts_match_the_reference() {
    for window in [None, Some(70), Some(600)] {
        assert_long_context(&Shape { layers: 1, window, ..odd_shape() }.model(7));
    }
}

fn assert_long_context(model: &(Plan, Weights)) {
    let (tokens, pages) = (Random::new(8).tokens(1100, 53), Vec::from_iter((0..18).rev()));
    assert_matches_reference(model, |program| {
        let chunk = |range: std::ops::Range<usize>| {
            let (position, logit_rows) = (range.start, range.len().min(9));
            let sequence = Sequence {
                tokens: &tokens[range],
                position,
                pages: &pages,
                logit_rows,
                state: StateSlots::default(),
            };
            program.forward(&[sequence]).unwrap().to_vec()
        };
        [0..510, 510..515, 515..1099, 1099..1100].into_iter().flat_map(chunk).collect()
    });
}

pub(super) fn assert_independent(shape: &Shape) {
    let model = shape.model(9);
    let (tokens, pages) = (Random::new(10).tokens(530, shape.vocabulary), Vec::from_iter(0..9));
    let rest = |position: usize, end: usize| Sequence {
        position,
        logit_rows: 1,
        ..prompt(&tokens[position..end], &pages)
    };
    for (alone, shared) in cpus(1, false).zip(cpus(5, false)) {
        let expected = compile(&alone, &model).forward(&[rest(0, 530)]).unwrap().to_vec();
        let mut program = compile(&shared, &model);
        program.forward(&[prompt(&[1, 2, 3], &[22]), rest(0, 77)]).unwrap();
        program.forward(&[rest(77, 529), prompt(&[4], &[21])]).unwrap();
        assert_eq!(program.forward(&[rest(529, 530)]).unwrap(), expected, "{shared:?}");
    }
}

#[test]
fn logits_do_not_depend_on_threads_chunks_or_neighbours() {
    assert_independent(&Shape::default());
}

/// Puts `row` in place of token 0's embedding, in a model whose table is f32.
fn set_first_embedding(model: &mut (Plan, Weights), row: &[f32]) {
    let Step::Embed { table, .. } = &model.0.steps[0] else { unreachable!() };
    let old = &model.1[table];
    let bytes = [Weight::vector(row).bytes(), &old.bytes()[old.row_bytes()..]].concat();
    let new = Weight::new(old.ty(), old.rows(), old.columns(), bytes.into()).unwrap();
    model.1.insert(table.clone(), new);
}

#[test]
fn nan_left_by_another_sequence_is_never_read() {
    for shape in [Shape::default(), Shape { tied: false, ..odd_shape() }] {
        let mut model = shape.model(11);
        set_first_embedding(&mut model, &vec![f32::NAN; shape.hidden]);
        let clean = [prompt(&[5; 37], &[1])];
        for cpu in cpus(2, false) {
            let mut program = compile(&cpu, &model);
            let expected = program.forward(&clean).unwrap().to_vec();
            let poisoned = program.forward(&[prompt(&[0; 128], &[0, 1])]).unwrap();
            assert!(poisoned.iter().all(|logit| logit.is_nan()), "{cpu:?}");
            assert_eq!(program.forward(&clean).unwrap(), expected, "{cpu:?}");
        }
    }
}

#[test]
fn values_too_large_for_the_cache_stay_finite() {
    let mut model = Shape { biases: true, ..Shape::default() }.model(12);
    set_first_embedding(&mut model, &[1e5; 256]);
    let Step::Qkv { parts, .. } = &model.0.steps[1] else { unreachable!() };
    for bias in parts.iter().flat_map(|part| &part.bias) {
        model.1.insert(bias.clone(), Weight::vector(&vec![1e5; model.1[bias].columns()]));
    }
    for cpu in cpus(1, false) {
        let mut program = compile(&cpu, &model);
        let logits = program.forward(&[prompt(&[0, 1, 0, 2], &[0])]).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()), "{cpu:?}");
    }
}

#[test]
fn a_bad_batch_is_refused_and_an_empty_one_has_no_logits() {
    let mut program =
        compile(&Cpu::new(crate::Options::default()).unwrap(), &odd_shape().model(13));
    assert!(matches!(program.forward(&[prompt(&[53], &[0])]), Err(Error::Invalid { .. })));
    assert!(program.forward(&[]).unwrap().is_empty());
}

#[test]
fn progress_counts_every_byte() {
    let ((plan, weights), heard) = (odd_shape().model(14), AtomicU64::new(0));
    let progress = |bytes| _ = heard.fetch_add(bytes, Ordering::Relaxed);
    Cpu::new(crate::Options::default())
        .unwrap()
        .compile(&plan, &weights, CAPACITY, &progress)
        .unwrap();
    assert_eq!(heard.into_inner(), weights.values().map(|it| it.bytes().len() as u64).sum());
}

#[test]
fn sizes_that_cannot_be_allocated_are_errors() {
    let ((plan, weights), cpu) =
        (odd_shape().model(15), Cpu::new(crate::Options::default()).unwrap());
    for (pages, logit_rows) in [(1 << 45, 1), (usize::MAX, 1), (1, 1 << 52)] {
        let result =
            cpu.compile(&plan, &weights, Capacity { pages, logit_rows, ..CAPACITY }, &|_| {});
        assert!(
            matches!(result, Err(Error::OutOfMemory { needed_bytes, .. }) if needed_bytes > 1 << 50)
        );
    }
    let result = Cpu { threads: 1025, ..cpu }.compile(&plan, &weights, CAPACITY, &|_| {});
    assert!(matches!(result, Err(Error::Invalid { .. })));
}

#[test]
#[cfg(target_os = "linux")]
fn pages_that_were_never_written_are_not_resident() {
    let ((plan, weights), cpu) =
        (Shape::default().model(18), Cpu::new(crate::Options::default()).unwrap());
    let pages = (1 << 30) / (PAGE_TOKENS * plan.cache_bytes_per_token());
    let capacity = Capacity { pages, ..CAPACITY };
    let mut program = cpu.compile(&plan, &weights, capacity, &|_| {}).unwrap();
    program.forward(&[prompt(&[1; 70], &[pages as u32 - 1, 0])]).unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let resident_kib: usize = resident.trim_end_matches("kB").trim().parse().unwrap();
    assert!(resident_kib < 1 << 19, "{resident_kib} KiB are resident with a cache of 1 GiB");
}

#[test]
#[cfg(target_os = "linux")]
fn a_mapped_file_is_not_resident_once_it_is_packed() {
    const BYTES: usize = 64 << 20;
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, &vec![1; BYTES]).unwrap();
    // SAFETY: it is a file, which nothing else can reach.
    let bytes = unsafe { warpweld_core::mapping::share(memmap2::Mmap::map(&file).unwrap()) };
    // One large matrix, and many as small as experts, out of order and sharing their pages.
    let part = |start: usize, rows: usize| {
        Weight::new(WeightType::F16, rows, 500, bytes.slice(start..start + rows * 1000)).unwrap()
    };
    let small = (0..300).map(|index| part(index * 7 % 300 * 100_000, 100));
    let weights = Vec::from_iter([part(30_000_000, 37_000)].into_iter().chain(small));
    Cpu::new(crate::Options::default()).unwrap().executor().pack(&weights).unwrap();
    let (maps, start) =
        (std::fs::read_to_string("/proc/self/smaps").unwrap(), bytes.as_ptr().addr());
    let mut entry = maps.lines().skip_while(|line| !line.starts_with(&format!("{start:x}-")));
    let resident = entry.find_map(|line| line.strip_prefix("Rss:")).unwrap();
    let resident_kib: usize = resident.trim_end_matches("kB").trim().parse().unwrap();
    assert!(resident_kib < BYTES >> 14, "{resident_kib} KiB are resident");
}
