//! One Llama layer with Q4_K weights, recorded once as a graph and replayed for each token.

use warpweld_core::synthetic::Random;
use warpweld_ops::{DType, Device, Pairing, Result, Rope, Tensor, WeightType};

const HIDDEN: usize = 512;
const INNER: usize = 1024;
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 64;
const CONTEXT: usize = 128;
const EPS: f64 = 1e-5;

/// Adds both sublayers to `x`, which is one token at `position`.
fn layer(
    device: &Device,
    x: &Tensor,
    position: &Tensor,
    gains: &Tensor,
    caches: [&Tensor; 2],
) -> Result<()> {
    let normed = device.rms_norm(x, gains, EPS).run()?;
    let qkv = device.q4k_gemv(&normed, "qkv").run()?.reshape(&[HEADS + 2 * KV_HEADS, DIM])?;
    let heads = |first, count| qkv.narrow(0, first..first + count);
    let [q, k, v] = [heads(0, HEADS)?, heads(HEADS, KV_HEADS)?, heads(HEADS + KV_HEADS, KV_HEADS)?];
    let rope = Rope::new(Pairing::Halves, 5e5);
    device.rope_qkv_append([&q, &k, &v], rope, caches, position).write_to([&q, &k])?;
    let attended =
        device.attention(&q, caches, position, (DIM as f32).sqrt().recip(), None).run()?;
    let update = device.q4k_gemv((&attended, [HEADS * DIM]), "output").run()?;
    device.add(x, &update).write_to(x)?;

    let inner = device.norm_gate_up_swiglu_q4k(x, gains, EPS, ["gate", "up"]).run()?;
    let update = device.q4k_gemv(&inner, "down").run()?;
    device.add(x, &update).write_to(x)
}

fn main() -> Result<()> {
    let (device, mut random) = (Device::auto()?, Random::new(1));
    for (name, rows, columns) in [
        ("qkv", (HEADS + 2 * KV_HEADS) * DIM, HIDDEN),
        ("output", HIDDEN, HEADS * DIM),
        ("gate", INNER, HIDDEN),
        ("up", INNER, HIDDEN),
        ("down", HIDDEN, INNER),
    ] {
        device.upload_matrix(name, &random.matrix(WeightType::Q4_K, rows, columns))?;
    }
    let gains = device.tensor(&[1.0f32; HIDDEN], &[HIDDEN])?;
    let cache = || device.zeros(DType::F32, &[KV_HEADS, CONTEXT, DIM]);
    let (keys, values) = (cache()?, cache()?);
    let (x, position) = (device.zeros(DType::F32, &[HIDDEN])?, device.zeros(DType::U32, &[1])?);

    let (graph, ()) =
        device.record(|device| layer(device, &x, &position, &gains, [&keys, &values]))?;
    for token in 0..4u32 {
        x.write(&random.values(HIDDEN, 1.0))?;
        position.write(&[token])?;
        graph.replay()?;
        println!("token {token} on {device}: {:.3?} …", &x.to_vec::<f32>()?[..4]);
    }
    Ok(())
}
