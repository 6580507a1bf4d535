//! Cases that other implementations of these ops have got wrong.

use warpweld_core::compare::worst_error;
use warpweld_ops::suite::{Case, Entry, Spacing};
use warpweld_ops::{
    Convention, DType, Device, DeviceKind, Mhc, Pairing, Places, Rope, Weight, WeightType, bf16,
};

use crate::{on_devices, open, random};

/// Holds one case to the reference, between guards and with poisoned outputs, and replays it.
fn check(
    device: &Device,
    op: &str,
    dtype: DType,
    sizes: &[usize],
    variant: usize,
    spacing: Spacing,
) {
    let case = Case { dtype, sizes: sizes.to_vec(), variant, spacing };
    let outcome = Entry::named(op).unwrap().check_case(device, &case, &mut 0.0);
    outcome.unwrap_or_else(|error| panic!("{error}: {case:?}"));
}

on_devices! {
    fn a_new_eps_or_theta_is_not_served_by_the_old_one(device) {
        for eps in [1e-5, 1e-6] {
            let y: Vec<f32> = device.rms_norm(&[1e-3f32; 64], &[1.0f32; 64], eps).to_vec()?;
            assert!(worst_error(&y, &[1e-3 / f64::sqrt(1e-6 + eps); 64], 64) < 1e-6);
        }
        for theta in [1e4, 1e6] {
            let rope = Rope::new(Pairing::Adjacent, theta);
            let y: Vec<f32> = device.rope(&[0.0f32, 0.0, 1.0, 0.0], rope, 50).to_vec()?;
            let (sin, cos) = (50.0 / theta.sqrt()).sin_cos();
            assert!(worst_error(&y, &[0.0, 0.0, cos, sin], 4) < 2e-5);
        }
    }

    fn every_op_replays_as_it_runs_while_its_position_changes(device) {
        for entry in Entry::all() {
            // The third case of an op has its positions on the device, if it has any.
            let case = entry.cases(entry.dtypes[0]).nth(2).unwrap();
            entry.check_case(device, &case, &mut 0.0)?;
        }
    }

    fn rope_turns_every_head_at_far_positions(device) {
        for (shape, position) in [([1, 32, 128], 131_071), ([1, 2, 1024], 1_048_575)] {
            let (x, half) = (random(device, DType::F32, &shape), shape[2] / 2);
            let mut expected = x.to_f64()?;
            for head in expected.chunks_mut(shape[2]) {
                for i in 0..half {
                    let (sin, cos) = (f64::from(position) * 1e4f64.powf(-(i as f64) / half as f64)).sin_cos();
                    let (a, b) = (head[i], head[i + half]);
                    (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
            let y: Vec<f32> = device.rope(&x, Rope::new(Pairing::Halves, 1e4), position).to_vec()?;
            assert!(worst_error(&y, &expected, shape[2]) < 2e-5);
        }
    }

    fn products_take_ragged_and_long_shapes_but_only_whole_blocks(device) {
        check(device, "q4k_gemm", DType::F32, &[3, 17, 256], 1, Spacing::Dense);
        check(device, "norm_gate_up_swiglu_q4k", DType::BF16, &[1, 20, 16_384], 0, Spacing::Dense);
        let refusal = Weight::new(WeightType::Q4_K, 1, 300, vec![0; 144].into()).unwrap_err();
        assert!(refusal.to_string().contains("multiple of 256"));
    }

    fn the_cache_survives_an_overlapping_move_and_wild_positions(device) {
        check(device, "kv_compact", DType::F16, &[2, 4096, 16, 1], 0, Spacing::Dense);
        // Both caches lie between other pages of one allocation.
        let all = random(device, DType::BF16, &[5, 2, 8, 64]);
        let (before, new) = (all.to_f64()?, random(device, DType::BF16, &[2, 2, 64]));
        let caches = [&all.narrow(0, 1..2)?, &all.narrow(0, 3..4)?];
        let wild_page = device.tensor(&[1u32, u32::MAX], &[1, 2])?;
        for position in [8, u32::MAX - 1, u32::MAX] {
            let position = device.tensor(&[position], &[1])?;
            for places in [Places::from(&position), Places::paged(&position, &wild_page), Places::paged(3, &wild_page)] {
                device.kv_append([&new; 2], caches, places.clone()).run()?;
                device.rope_qkv_append([&new; 3], Rope::new(Pairing::Halves, 1e4), caches, places.clone()).run()?;
                device.attention(&new, caches, places, 1.0, None).run()?;
            }
        }
        assert_eq!(all.to_f64()?, before);
    }

    fn the_cache_gets_the_very_bits_of_k_and_v(device) {
        let [q, k] = [3, 2].map(|heads| random(device, DType::BF16, &[4, heads, 32]));
        let bits: Vec<_> = (0..256u16).map(|bits| bf16::from_bits(bits * 257)).collect();
        let v = device.tensor(&bits, &[4, 2, 32])?;
        let caches = [device.zeros(DType::BF16, &[2, 4, 32])?, device.zeros(DType::BF16, &[2, 4, 32])?];
        let rope = Rope::new(Pairing::Halves, 1e4);
        let [_, k] = device.rope_qkv_append([&q, &k, &v], rope, caches.each_ref(), 0).run()?;
        for (cache, source) in caches.iter().zip([k, v]) {
            let [cached, source] = [cache.transpose(0, 1)?.to_vec::<bf16>()?, source.to_vec()?];
            assert!(cached.iter().zip(source).all(|(a, b)| a.to_bits() == b.to_bits()));
        }
    }

    fn mhc_takes_zeros_huge_logits_many_streams_and_empty_splits(device) {
        let bias = [0.0f32, 0.0, 7.0];
        let mhc = Mhc::new(1, random(device, DType::F32, &[5, 3]), device.tensor(&bias, &[3])?);
        assert_eq!(device.mhc_coefficients(&[0.0f32; 5], &mhc).to_vec()?, (vec![0.5f32, 1.0, 7.0], vec![0.0f32]));
        for logit in [200.0, f32::MAX] {
            let y = [0.0, 0.0, 0.0, 0.0, logit, -logit, logit, -logit];
            let y: Vec<f32> = device.mhc_sinkhorn(&y, Convention::Paper).to_vec()?;
            assert!(worst_error(&y[4..], &[0.5; 4], 4) < 2e-5, "{y:?}");
        }
        check(device, "mhc_sinkhorn", DType::F32, &[6, 16], 0, Spacing::Dense);
        check(device, "mhc_layer", DType::BF16, &[2, 16, 24], 0, Spacing::Dense);

        let x = random(device, DType::F32, &[2, 5]);
        let (whole, _) = device.mhc_coefficients(&x, &mhc).to_vec::<f32, f32>()?;
        for splits in [2, 4, 1000] {
            let [dots, squares] = device.mhc_partials(&x, &mhc, splits).run()?;
            let (y, _) = device.mhc_finalize(&dots, &squares, &mhc).to_vec::<f32, f32>()?;
            assert!(worst_error(&y, &whole, 3) < 2e-5);
        }
    }

    fn norms_take_any_width_and_a_large_mean(device) {
        for columns in [1, 1025, 8192, 1 << 20] {
            check(device, "add_rms_norm", DType::BF16, &[1, columns], 2, Spacing::Dense);
            // This variant has a mean of 10⁴.
            check(device, "layer_norm", DType::F32, &[1, columns], 1, Spacing::Dense);
        }
    }

    fn there_may_be_more_rows_than_a_grid_is_high(device) {
        check(device, "rms_norm", DType::F16, &[70_000, 2], 0, Spacing::Dense);
        check(device, "mhc_apply", DType::F16, &[70_000, 1, 2], 0, Spacing::Dense);
        check(device, "rope", DType::F16, &[70_000, 1, 2], 0, Spacing::Dense);
    }

    fn views_may_start_at_odd_offsets(device) {
        for op in ["swiglu", "add_rms_norm", "mhc_prepare", "rope_qkv_append", "attention", "q4k_gemm"] {
            let case = Entry::named(op)?.cases(DType::BF16).next().unwrap();
            check(device, op, case.dtype, &case.sizes, 0, Spacing::Shifted);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn there_may_be_more_elements_than_an_i32_counts() -> warpweld_ops::Result<()> {
    let (device, rows, columns) = (open(DeviceKind::Cuda(0)), (1 << 19) + 1, 4096);
    let (x, weight) =
        (device.zeros(DType::BF16, &[rows, columns])?, random(&device, DType::BF16, &[columns]));
    let (last, row) = (x.narrow(0, rows - 1..rows)?, random(&device, DType::BF16, &[1, columns]));
    let steps = |x: &warpweld_ops::Tensor| {
        let flat = x.reshape(&[x.shape().count()])?;
        device.silu(&flat).write_to(&flat)?;
        device.rms_norm(x, &weight, 1e-6).write_to(x)?;
        let heads = x.reshape(&[x.shape().rows(), 32, 128])?;
        device
            .rope(&heads, Rope::new(Pairing::Halves, 1e4), (rows - x.shape().rows()) as u32)
            .write_to(&heads)
    };
    last.write_f64(&row.to_f64()?)?;
    steps(&x)?;
    steps(&row)?;
    assert!(worst_error(&last.to_f64()?, &row.to_f64()?, columns) < 8e-3);
    Ok(())
}
