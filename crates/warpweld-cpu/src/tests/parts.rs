//! Products, rotations and the pool, each alone.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use warpweld_core::compare::worst_error;
use warpweld_core::plan::{Activation, Pairing, Rope};
use warpweld_core::synthetic::Random;
use warpweld_core::{Encoding, Weight, WeightType, reference};

use super::*;
use crate::attention::Rotations;
use crate::input::{Forms, Group, Input};
use crate::lanes::{self, LANES, Lanes, slabs};
use crate::matrix::{Matrix, Source};
use crate::pass::Pass;
use crate::pool::Pool;
use crate::simd::{Simd, with_simd};

/// Products in 16-bit integers are as good as one rounding to f16.
const PAIRS_BOUND: f64 = 1.0 / 2048.0;

fn pack<S: Simd>(simd: S, weight: &Weight, precise: bool) -> Matrix {
    Matrix::pack_all(
        (simd, &mut Pool::new(1).unwrap()),
        &[Source::alone(weight, precise, 0)],
        &|_| {},
    )
    .unwrap()
    .remove(0)
}

/// Checks `weight · x` for each of `inputs`.
fn assert_product_on<S: Simd>(simd: S, weight: &Weight, precise: bool, inputs: &[Vec<f32>]) {
    let (matrix, tokens) = (pack(simd, weight, precise), inputs.len());
    let mut source = vec![[0.0; LANES]; matrix.slabs * tokens];
    for (token, input) in inputs.iter().enumerate() {
        for [to, from] in lanes::runs(0..input.len(), token, tokens) {
            source.as_flattened_mut()[to].copy_from_slice(&input[from]);
        }
    }
    let mut input = Input::new(matrix.slabs, tokens).unwrap();
    let input = input.set((simd, &mut Pool::new(1).unwrap()), &source, tokens, None, matrix.form());
    let mut sums = vec![[f32::NAN; LANES]; matrix.strips * tokens];
    for (strip, sums) in sums.chunks_mut(tokens).enumerate() {
        matrix.multiply(strip, input, sums);
    }
    let row = |slabs: &[Lanes], token: usize, width: usize| -> Vec<f64> {
        let runs = lanes::runs(0..width, token, tokens);
        runs.flat_map(|[from, _]| &slabs.as_flattened()[from]).map(|&x| x.into()).collect()
    };
    let actual = Vec::from_iter((0..tokens).flat_map(|token| row(&sums, token, weight.rows())));
    let assert_near = |source: &[Lanes], bound: f64| {
        let inputs = Vec::from_iter((0..tokens).map(|token| row(source, token, weight.columns())));
        let error =
            worst_error(&actual, &reference::matmul(weight, &inputs).concat(), weight.rows());
        assert!(
            error < bound,
            "{weight:?} by {tokens} of {:?} on {}: {error}",
            matrix.form(),
            S::NAME
        );
    };
    match matrix.form() {
        Forms::FLOATS => assert_near(&source, 2e-5),
        Forms::PAIRS => assert_near(&source, PAIRS_BOUND),
        _ => {
            assert_near(&source, 3e-2);
            // Rounding the input is all that bytes cost.
            let values = |group: &Group| {
                bytemuck::cast::<_, [i8; LANES]>(group.codes)
                    .map(|code| f32::from(code) * group.scale)
            };
            assert_near(&Vec::from_iter(input.groups[..source.len()].iter().map(values)), 2e-5);
        }
    }
}

/// Checks a product on every instruction set, with floats and with integers.
fn assert_product(weight: &Weight, inputs: &[Vec<f32>]) {
    for cpu in cpus(1, true).chain(cpus(1, false)) {
        with_simd!(cpu.instruction_set, simd => assert_product_on(simd, weight, cpu.precise, inputs));
    }
}

#[test]
fn packing_loses_nothing() {
    for ty in WeightType::ALL {
        let columns = 300usize.next_multiple_of(ty.block_values());
        let weight = Random::new(1).matrix(ty, 45, columns);
        for set in InstructionSet::allowed().unwrap() {
            let matrix = with_simd!(set, simd => pack(simd, &weight, true));
            for row in 0..weight.rows() {
                let mut values = vec![[f32::NAN; LANES]; slabs(columns)];
                for (slab, values) in values.chunks_mut(1).enumerate() {
                    matrix.look_up(slab, &[row as u32], values);
                }
                assert_eq!(
                    values.as_flattened()[..columns],
                    weight.decode_row(row),
                    "{ty} {set:?}"
                );
            }
        }
    }
}

#[test]
fn products_match_the_reference_in_every_tile_size() {
    let mut random = Random::new(2);
    for ty in WeightType::ALL {
        let weight = random.matrix(ty, 49, 470usize.next_multiple_of(ty.block_values()));
        for tokens in [1, 2, 3, 4, 15] {
            let inputs: Vec<_> =
                (0..tokens).map(|_| random.values(weight.columns(), 1.0)).collect();
            assert_product(&weight, &inputs);
        }
    }
}

#[test]
fn products_take_inputs_however_large() {
    for ty in WeightType::ALL {
        let weight = Random::new(3).matrix(ty, 64, 256);
        let spike = (0..256).map(|i| if i == 77 { 1e5 } else { 0.0 }).collect();
        let signs = Random::new(4).values(256, 1.0).iter().map(|x| x.signum() * 3e3).collect();
        let ramps = (0..256).map(|i| (127 - i % 32 * 7) as f32).collect();
        assert_product(&weight, &[spike, signs, ramps, vec![0.0; 256]]);
    }
}

#[test]
fn the_largest_codes_do_not_saturate() {
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.block_values() > 1) {
        let rows = [0x00, 0x7f, 0xff].map(|fill| {
            let mut block = vec![fill; ty.block_bytes()];
            match ty.encoding() {
                Encoding::Blocks(format) => [Some(format.scale), format.minimum]
                    .into_iter()
                    .flatten()
                    .for_each(|factor| factor.set_unit(&mut block, 0.01)),
                Encoding::Coded(coded) => coded.set_unit(&mut block, 0.01),
                Encoding::Dense(_) => unreachable!(),
            }
            block
        });
        // The codes of a slab are at one end, or at the other but for its first.
        let signs = [[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]];
        let input = |signs: [f32; 2]| {
            (0..ty.block_values()).map(|i| signs[usize::from(i % LANES > 0)]).collect()
        };
        assert_product(
            &Weight::new(ty, 3, ty.block_values(), rows.concat().into()).unwrap(),
            &signs.map(input),
        );
    }
}

#[test]
fn activations_match_the_reference_at_any_size() {
    let gates = Vec::from_iter((-2048..2046).map(|i| i as f32 / 20.0).chain([-1e5, 1e5]));
    // GELU's exponent, of up to 64, is itself rounded.
    for (activation, bound) in [(Activation::Silu, 1e-6), (Activation::GeluTanh, 2e-5)] {
        for set in InstructionSet::allowed().unwrap() {
            let mut actual = gates.as_chunks().0.to_vec();
            with_simd!(set, simd => lanes::activate(simd, activation, &mut actual, &[[2.0; LANES]; 128]));
            for (&gate, &actual) in gates.iter().zip(actual.as_flattened()) {
                let expected = 2.0 * reference::activate(activation, gate.into());
                assert!(
                    (f64::from(actual) - expected).abs() < bound * expected.abs() + 1e-30,
                    "{gate}"
                );
            }
        }
    }
}

#[test]
fn the_largest_pairs_do_not_overflow() {
    let weight = Weight::dense(&[half::f16::MAX; 64], 1, 64).unwrap();
    assert_product(&weight, &[vec![3.0; 64], vec![-3.0; 64]]);
}

#[test]
fn rope_is_right_a_million_positions_in() {
    for pairing in [Pairing::Adjacent, Pairing::Halves] {
        let (rope, position) = (Rope::new(pairing, 64, 1e4), 1_048_575);
        let mut head = Random::new(5).values(128, 1.0);
        let mut expected: Vec<f64> = head.iter().map(|&x| x.into()).collect();
        reference::rope(&mut expected, &rope, position);
        let mut rotations = Rotations::new(rope);
        rotations.set(&Pass::cut(&[Sequence { position, ..prompt(&[0], &[0]) }])[0]);
        rotations.apply(0, &mut head);
        assert!(worst_error(&head, &expected, 128) < 1e-6);
    }
}

#[test]
fn the_pool_runs_each_task_once_whether_awake_or_asleep() {
    let mut pool = Pool::new(7).unwrap();
    for round in 0..3000 {
        if round % 500 == 0 {
            std::thread::sleep(Duration::from_millis(3));
        }
        let mut counts = vec![0; round % 67];
        pool.for_chunks(&mut counts, 1, |_, index, count| count[0] += index + 1);
        assert!(counts.into_iter().eq(1..=round % 67));
    }
}

#[test]
fn a_thread_that_is_held_up_leaves_its_share_to_the_others() {
    let (mut pool, done) = (Pool::new(3).unwrap(), AtomicUsize::new(0));
    let deadline = Instant::now() + Duration::from_secs(60);
    // Each share has four tasks, which are claimed one at a time.
    pool.for_each(12, |_, index| {
        while index == 4 && done.load(Ordering::Relaxed) < 11 {
            assert!(Instant::now() < deadline, "the tasks behind this one were left");
            std::thread::yield_now();
        }
        done.fetch_add(1, Ordering::Relaxed);
    });
    assert_eq!(done.into_inner(), 12);
}

#[test]
fn a_task_that_panics_reaches_the_caller_and_spares_the_pool() {
    let mut pool = Pool::new(3).unwrap();
    let job = AssertUnwindSafe(|| pool.for_each(40, |_, index| assert_ne!(index, 33)));
    assert!(catch_unwind(job).is_err());
    let mut done = [false; 40];
    pool.for_chunks(&mut done, 1, |_, _, done| done[0] = true);
    assert_eq!(done, [true; 40]);
}

#[test]
fn an_instruction_set_is_picked_by_name() {
    for set in InstructionSet::available() {
        let word = set.name().split(' ').next().unwrap();
        for spelling in [word.to_owned(), word.to_lowercase().replace('-', "")] {
            assert_eq!(InstructionSet::named(&spelling).unwrap()[0].name(), set.name());
        }
    }
    let refusal = InstructionSet::named("mmx").unwrap_err().to_string();
    assert!(refusal.ends_with("portable, not `mmx`"), "{refusal}");
}
