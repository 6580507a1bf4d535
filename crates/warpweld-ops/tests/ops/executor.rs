//! Call forms, graphs, lifetimes, threads and diagnosis.

use std::sync::Arc;

use warpweld_core::compare::worst_error;
use warpweld_core::synthetic::Random;
use warpweld_ops::cudarc::driver::CudaContext;
use warpweld_ops::{DType, Device, DeviceKind, DeviceOptions, Mhc, Pairing, Rope, WeightType};

use crate::{on_devices, random};

on_devices! {
    fn the_three_call_forms_agree(device) {
        let (x, weight) = (random(device, DType::F32, &[3, 40]), random(device, DType::F32, &[40]));
        let (given, host) = (device.zeros(DType::F32, &[3, 40])?, [x.to_vec::<f32>()?, weight.to_vec()?]);
        device.rms_norm(&x, &weight, 1e-5).write_to(&given)?;
        assert_eq!(device.rms_norm(&x, &weight, 1e-5).run()?.to_f64()?, given.to_f64()?);
        assert_eq!(device.rms_norm((&host[0], [3, 40]), &host[1], 1e-5).to_vec::<f32>()?, given.to_vec::<f32>()?);
    }

    fn no_rows_are_no_work(device) {
        let (none, weight) = (device.zeros(DType::F16, &[0, 2, 64])?, random(device, DType::F16, &[64]));
        let caches = [(); 2].map(|()| random(device, DType::F16, &[2, 4, 64]));
        let (before, caches) = (caches[0].to_f64()?, caches.each_ref());
        let matrix = device.upload_matrix("w", &Random::new(0).matrix(WeightType::Q8_0, 5, 128))?;
        let mhc = Mhc::new(2, random(device, DType::F32, &[128, 8]), random(device, DType::F32, &[8]));
        assert_eq!(*device.rms_norm(&none, &weight, 1e-5).run()?.shape(), [0, 2, 64]);
        assert_eq!(*device.matmul((&none, [0, 128]), &matrix).run()?.shape(), [0, 5]);
        device.rope_qkv_append([&none; 3], Rope::new(Pairing::Halves, 1e4), caches, 4).run()?;
        device.attention(&none, caches, 0, 1.0, None).run()?;
        device.mhc_prepare(&none, &mhc).run()?;
        device.kv_compact(caches, 4, 0).run()?;
        assert_eq!(caches[0].to_f64()?, before);
    }

    fn a_graph_keeps_what_it_uses(device) {
        device.upload_matrix("w", &Random::new(0).matrix(WeightType::Q4_K, 256, 256))?;
        let x = random(device, DType::F32, &[3, 256]);
        let steps = |device: &Device| device.matmul(&device.silu(&x).run()?, "w").run();
        let (expected, (graph, y)) = (steps(device)?.to_f64()?, device.record(steps)?);
        drop((x, device.remove_matrix("w")));
        let intruders: Vec<_> = (0..8).map(|_| device.zeros(DType::F32, &[3, 256])).collect::<Result<_>>()?;
        graph.replay()?;
        drop(graph);
        assert_eq!(y.to_f64()?, expected);
        assert!(intruders.iter().all(|zeros| zeros.to_f64().unwrap() == [0.0; 768]));
    }

    fn a_recording_runs_nothing_and_then_ends(device) {
        let x = device.tensor(&[1.0f32], &[1])?;
        let (graph, lent) = device.record(|lent| {
            assert!(lent.silu(&x).to_vec::<f32>().is_err() && lent.record(|_| Ok(())).is_err());
            lent.add(&x, &x).write_to(&x).map(|()| lent.clone())
        })?;
        assert!(lent.silu(&x).run().unwrap_err().to_string().contains("recording has ended"));
        graph.replay()?;
        graph.replay()?;
        assert_eq!(x.to_vec::<f32>()?, [4.0]);
        device.record(|_| Ok(()))?.0.replay()?;
    }

    fn threads_may_share_a_device(device) {
        let (x, weight) = (random(device, DType::F32, &[2, 40_000]), random(device, DType::F32, &[40_000]));
        let norm = |eps: f64| device.layer_norm(&x, &weight, &weight, eps).to_vec::<f32>().unwrap();
        let alone = [0.0, 1.0, 9.0].map(norm);
        let together = std::thread::scope(|scope| [0.0, 1.0, 9.0].map(|eps| scope.spawn(move || norm(eps))).map(|thread| thread.join().unwrap()));
        assert!(together == alone);
    }

    fn an_op_can_be_routed_through_the_reference(device) {
        let (doubting, weight) = (device.with_reference(&["q4k_gemv"])?, Random::new(0).matrix(WeightType::Q4_K, 9, 256));
        let (matrix, x) = (doubting.upload_matrix("w", &weight)?, random(device, DType::F32, &[256]));
        let exact = &warpweld_core::reference::matmul(&weight, &[x.to_f64()?])[0];
        let (graph, y) = doubting.record(|device| device.q4k_gemv(&x, &matrix).run())?;
        graph.replay()?;
        assert!(worst_error(&y.to_f64()?, exact, 9) < 1e-7);
        assert!(worst_error(&device.q4k_gemv(&x, &matrix).to_vec::<f32>()?, exact, 9) > 1e-6);
        assert!(device.with_reference(&["rmsnorm"]).unwrap_err().to_string().contains("rms_norm"));
    }

    fn precise_mode_rounds_only_once(device) {
        let device = &Device::open(device.kind(), DeviceOptions { precise: true, ..Default::default() })?;
        let (x, weight) = (random(device, DType::F32, &[4, 2, 512]), random(device, DType::F32, &[512]));
        let results = |device: &Device| -> Result<[Vec<f32>; 2]> {
            Ok([device.rms_norm(&x, &weight, 1e-5).to_vec()?, device.rope(&x, Rope::new(Pairing::Halves, 1e4), 99_999).to_vec()?])
        };
        assert!(results(device)? == results(&device.with_reference(&["rms_norm", "rope"])?)?);
    }
}

#[test]
fn auto_opens_the_cpu_for_precise_mode() {
    let device =
        Device::open(DeviceKind::Auto, DeviceOptions { precise: true, ..Default::default() });
    assert_eq!(device.unwrap().kind(), DeviceKind::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_callers_stream_and_slices_are_used_in_place() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let (stream, other) = (context.new_stream()?, context.new_stream()?);
    let device = Device::on_stream(stream.clone(), DeviceOptions::default())?;
    let slice = Arc::new(stream.clone_htod(&[1.0f32, 2.0])?);
    let x = device.borrow(&slice, &[2])?;
    assert!(device.borrow(&slice, &[3]).is_err());
    assert!(device.borrow(&Arc::new(other.clone_htod(&[1.0f32])?), &[1]).is_err());
    device.add(&x, &x).write_to(&x)?;
    assert_eq!(stream.clone_dtoh(&*slice)?, [2.0, 4.0]);
    drop(slice);
    assert_eq!(device.mul(&x, &x).to_vec::<f32>()?, [4.0, 16.0]);
    Ok(())
}
