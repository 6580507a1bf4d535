//! Random shapes, strides, types and options, from a fixed seed.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use warpweld_ops::suite::{Case, Entry, Spacing};
use warpweld_ops::{Device, DeviceKind, DeviceOptions, Target};

/// Sizes that an op takes on one of its axes.
fn size(op: &str, axis: &str) -> BoxedStrategy<usize> {
    match (op, axis) {
        ("attention", "dim") => select(&[64, 96, 128, 256][..]).boxed(),
        ("attention", "query heads") => select(&[2, 4, 6, 10][..]).boxed(),
        ("attention", "key heads") => (1..=2usize).boxed(),
        ("q4k_gemv", "M") => Just(1).boxed(),
        ("kv_compact", "source") => (1..=5usize).boxed(),
        (_, "K") | ("embed", "columns") => select(&[256, 512, 768][..]).boxed(),
        (_, "dim") => (3..40usize).prop_map(|pairs| 2 * pairs).boxed(),
        (_, "heads" | "query heads" | "key heads" | "streams") => (1..=6usize).boxed(),
        // In a very short row one result near zero is the whole scale, and no bound can hold.
        (_, "columns" | "N" | "slots" | "earlier positions") => {
            prop_oneof![8..300usize, (1..40usize).prop_map(|eighths| 8 * eighths)].boxed()
        }
        _ => (1..40usize).boxed(),
    }
}

fn check_random_cases(device: &Device, cases: u32) {
    let spacing = prop_oneof![
        Just(Spacing::Dense),
        Just(Spacing::Shifted),
        Just(Spacing::Spread),
        (1..=16usize).prop_map(Spacing::Padded)
    ];
    let config =
        Config { cases, failure_persistence: None, max_shrink_iters: 20, ..Config::default() };
    let mut seeds =
        TestRunner::new_with_rng(config.clone(), TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    for entry in Entry::all() {
        let sizes: Vec<_> = entry.axes.iter().map(|axis| size(entry.name, axis)).collect();
        let parts = (select(entry.dtypes), sizes, 0..1000usize, spacing.clone());
        let cases = parts.prop_map(|(dtype, sizes, variant, spacing)| Case {
            dtype,
            sizes,
            variant,
            spacing,
        });
        let outcome = TestRunner::new_with_rng(config.clone(), seeds.new_rng())
            .run(&cases, |case| Ok(entry.check_case(device, &case, &mut 0.0)?));
        outcome.unwrap_or_else(|failure| panic!("{} on {device}: {failure}", entry.name));
    }
}

fn open(kind: DeviceKind, precise: bool, gpu_target: Option<Target>) -> Device {
    Device::open(kind, DeviceOptions { precise, gpu_target, ..Default::default() }).unwrap()
}

#[test]
fn random_cases_match_the_reference_on_the_cpu() {
    check_random_cases(&open(DeviceKind::Cpu, false, None), 24);
    check_random_cases(&open(DeviceKind::Cpu, true, None), 4);
}

#[test]
fn random_cases_match_the_reference_in_the_simulator() {
    check_random_cases(&open(DeviceKind::Sim, false, None), 8);
    check_random_cases(&open(DeviceKind::Sim, true, Some(Target::Sm80)), 2);
    check_random_cases(&open(DeviceKind::Sim, false, Some(Target::Sm75)), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn random_cases_match_the_reference_on_a_gpu() {
    check_random_cases(&open(DeviceKind::Cuda(0), false, None), 4);
}
