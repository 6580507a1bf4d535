//! Wrong arguments are errors that name the op and what it expected, and write nothing.

use warpweld_ops::{DType, DeviceKind, Mhc, Pairing, Result, Rope, Weight};

use crate::{on_devices, open, random};

#[track_caller]
fn refused<T>(outcome: Result<T>, message: &str) {
    assert_eq!(outcome.err().map(|error| error.to_string()).as_deref(), Some(message));
}

on_devices! {
    fn shapes_types_and_devices(device) {
        let (x, weight) = (random(device, DType::F32, &[3, 8]), random(device, DType::F32, &[8]));
        let (output, half) = (random(device, DType::F32, &[3, 8]), random(device, DType::F16, &[8]));
        let (before, foreign) = (output.to_f64()?, random(&open(DeviceKind::Cpu), DType::F32, &[3, 8]));
        let norm = |x, weight| device.rms_norm(x, weight, 1e-6);
        refused(norm(&x, &x).write_to(&output), "rms_norm: the weight must be [8], not [3, 8]");
        refused(norm(&x, &half).write_to(&output), "rms_norm: the weight must be f32 like x, not f16");
        refused(norm(&foreign, &weight).write_to(&output), "rms_norm: x must be on this device, not another");
        refused(norm(&x, &weight).write_to(&foreign), "rms_norm: the output must be on this device, not another");
        refused(norm(&x, &weight).write_to(&output.narrow(0, 0..2)?), "rms_norm: the output must be [3, 8], not [2, 8]");
        refused(norm(&weight, &weight).write_to(&half), "rms_norm: the output must be f32, not f16");
        refused(device.rms_norm(&x, &weight, f64::NAN).write_to(&output), "rms_norm: eps must be finite and not negative, not NaN");
        refused(device.add(&x, &weight).write_to(&output), "add: b must be [3, 8], not [8]");
        refused(device.silu(&[1u32]).run(), "silu: x must be f32 or f16 or bf16 or f64, not u32");
        refused(device.swiglu_packed(&[1.0f32; 3]).run(), "swiglu: the input must be [R, 2C], not [3]");
        let long = device.map([&x], |[x]| (0..99).fold(x, |sum, _| sum + x));
        refused(long.write_to(&output), "map: an expression has at most 64 steps and 16 numbers");
        let mhc = Mhc::new(2, random(device, DType::F32, &[9, 8]), weight);
        refused(device.mhc_prepare(&x, &mhc).run(), "mhc_prepare: the weight's K must be 8 like x's, not 9");
        assert_eq!(output.to_f64()?, before);
    }

    fn overlaps(device) {
        let all = random(device, DType::F32, &[4, 8]);
        let (before, low, high) = (all.to_f64()?, all.narrow(0, 0..3)?, all.narrow(0, 1..4)?);
        let (weight, apart) = (all.narrow(0, 0..1)?, random(device, DType::F32, &[8]));
        refused(device.silu(&low).write_to(&high), "silu: the output must not overlap x, unless it is the very same view");
        refused(device.rms_norm(&all, &weight, 1e-6).write_to(&all), "rms_norm: the output must not overlap the weight, unless it is the very same view");
        refused(device.add_rms_norm(&all, &all, &apart, 1e-6).write_to([&all; 2]), "add_rms_norm: output 2 must not overlap output 1");
        refused(device.silu(&all).write_to(&apart.broadcast(&[4, 8])?), "silu: the output must not overlap itself: f32 [4, 8] by [0, 1]");
        refused(device.kv_compact([&all; 2], 1, 1).run(), "kv_compact: the value cache must not overlap the key cache");
        let square = device.upload_matrix("w", &Weight::dense(&[1.0f32; 64], 8, 8)?)?;
        refused(device.matmul(&all, &square).write_to(&all), "matmul: the output must not overlap x");
        assert_eq!(all.to_f64()?, before);
        // Neighbouring columns share no element.
        device.silu(&all.narrow(1, 0..4)?).write_to(&all.narrow(1, 4..8)?)?;
    }

    fn positions(device) {
        let caches = [(); 2].map(|()| random(device, DType::F32, &[2, 8, 64]));
        let (before, caches, new) = (caches[0].to_f64()?, caches.each_ref(), random(device, DType::F32, &[3, 2, 64]));
        refused(device.kv_append([&new; 2], caches, 6).run(), "kv_append: 3 tokens at position 6 must fit in 8 slots");
        refused(device.attention(&new, caches, u32::MAX, 1.0, None).run(), "attention: 3 tokens at position 4294967295 must fit in 8 slots");
        refused(device.kv_compact(caches, usize::MAX, 2).run(), &format!("kv_compact: 2 slots from {} on must fit in 8", usize::MAX));
        let two = device.tensor(&[0u32, 1], &[2])?;
        refused(device.kv_append([&new; 2], caches, &two).run(), "kv_append: positions must be [1] or [3], not [2]");
        refused(device.rope(&[0.0f32; 5], Rope::new(Pairing::Halves, 1e4), 0).run(), "rope: D must be even to turn all of it, not 5");
        refused(device.rope(&new, Rope::new(Pairing::Halves, 0.0), 0).run(), "rope: θ must be positive and finite, not 0");
        assert_eq!(caches[0].to_f64()?, before);
    }

    fn weights_outlive_failed_calls(device) {
        device.upload_matrix("w", &Weight::vector(&[1.0, 2.0]))?;
        refused(device.matmul(&[1.0f32; 2], "v").run(), "matmul: no weights are named \"v\"");
        refused(device.matmul(&[1.0f32; 3], "w").run(), "matmul: x must be [1, 2], not [3]");
        refused(device.embed("w", &[1u32], DType::F32).run(), "embed: ids must be below 1, and one is 1");
        let foreign = open(DeviceKind::Cpu).upload_matrix("w", &Weight::vector(&[1.0, 2.0]))?;
        refused(device.matmul(&[1.0f32; 2], &foreign).run(), "matmul: the weights must be on this device, not another");
        assert_eq!(device.matmul(&[1.0f32; 2], "w").to_vec::<f32>()?, [3.0]);
    }
}

#[test]
fn no_view_reaches_outside_its_tensor() -> Result<()> {
    let device = open(DeviceKind::Cpu);
    let x = device.zeros(DType::F32, &[4, 8])?;
    refused(
        x.view(1, &[4, 8], &[8, 1]),
        "view: [4, 8] with strides [8, 1] at 1 does not fit in 32 elements",
    );
    assert!(
        x.view(usize::MAX, &[2], &[1]).is_err() && x.view(0, &[3, 3], &[usize::MAX; 2]).is_err()
    );
    refused(x.narrow(1, 4..9), "narrow: axis 1 of [4, 8] has no range 4..9");
    refused(
        x.transpose(0, 1)?.reshape(&[32]),
        "reshape: f32 [8, 4] by [1, 8] has gaps, so it must be copied to become [32]",
    );
    refused(
        x.write(&[0.0f32; 31]),
        "write: the tensor is f32 [4, 8], and the slice has 31 f32 values",
    );
    assert!(device.zeros(DType::F32, &[usize::MAX, 2]).is_err());
    Ok(())
}
