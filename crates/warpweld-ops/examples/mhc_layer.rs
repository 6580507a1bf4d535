//! DeepSeek-V4's hyper-connections around one sublayer: expand to four streams, read them, write
//! the sublayer's output back, and read them one last time.

use warpweld_core::synthetic::Random;
use warpweld_ops::{Convention, DType, Device, Mhc, Result, WeightType};

const TOKENS: usize = 32;
const STREAMS: usize = 4;
const HIDDEN: usize = 256;

fn main() -> Result<()> {
    let (device, mut random) = (Device::auto()?, Random::new(1));
    let mut connection = |coefficients: usize| -> Result<Mhc> {
        let shape = [coefficients, STREAMS * HIDDEN];
        let weight = device.tensor(&random.values(shape[0] * shape[1], 0.03), &shape)?;
        let bias = device.tensor(&random.values(coefficients, 1.0), &[coefficients])?;
        let (alphas, convention) = ([0.1; 3], Convention::DeepSeekV4);
        Ok(Mhc { streams: STREAMS, weight, bias, alphas, eps: 1e-6, convention })
    };
    let (mhc, head) = (connection(STREAMS * (STREAMS + 2))?, connection(STREAMS)?);
    let sublayer =
        device.upload_matrix("sublayer", &random.matrix(WeightType::BF16, HIDDEN, HIDDEN))?;
    let embedded =
        device.copy((&random.values(TOKENS * HIDDEN, 1.0), [TOKENS, HIDDEN]), DType::BF16).run()?;

    let streams = device.mhc_expand(&embedded, STREAMS).run()?;
    let [coefficients, input] = device.mhc_prepare(&streams, &mhc).run()?;
    let output = device.matmul(&input, &sublayer).run()?;
    let streams = device.mhc_apply(&streams, &output, &coefficients, mhc.convention).run()?;
    let hidden = device.mhc_head(&streams, &head).run()?;

    println!("the first token's M, on {device}:");
    for row in coefficients.to_vec::<f32>()?[2 * STREAMS..].chunks(STREAMS).take(STREAMS) {
        println!("  {row:.3?}");
    }
    println!("the result is {hidden:?}");
    Ok(())
}
