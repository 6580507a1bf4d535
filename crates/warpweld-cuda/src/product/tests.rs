use warpweld_core::compare::worst_error;
use warpweld_core::synthetic::Random;
use warpweld_core::{Weight, reference};
use warpweld_ptx::sim::{RaceChecks, Settings};

use super::*;
use crate::norm::{Norm, NormKind, NormRows};
use crate::runtime::{Buffer, Gpu};
use crate::stage::OperandLayout;
use crate::weights::{Packer, packed_bytes};

/// The bound on products of 16-bit operands.
const BOUND: f64 = 1e-2;
const EPS: f32 = 1e-5;

fn simulator(target: Target) -> Gpu {
    let settings = Settings::for_target(target);
    Gpu::simulated(Settings { multiprocessors: 3, race_checks: RaceChecks::All, ..settings })
}

fn pack(gpu: &Gpu, weight: &Weight) -> (Matrix, Buffer<u8>) {
    let tiles = gpu.allocate(packed_bytes(weight)).unwrap();
    (Packer::new(gpu, [weight]).unwrap().pack(&[weight], tiles.address(), &|_| ()).unwrap(), tiles)
}

/// Checks `parts · norm(x) + bias`, by the kernels that a batch of `tokens` takes.
fn check(gpu: &Gpu, columns: usize, parts: &[(WeightType, usize)], tokens: usize) {
    let mut random = Random::new(tokens as u64);
    let weights: Vec<_> =
        parts.iter().map(|&(ty, rows)| random.matrix(ty, rows, columns)).collect();
    let parts = parts.iter().map(|&(ty, rows)| Part { ty, rows: rows as u32 }).collect();
    let product = Product { columns: columns as u32, parts, bias: true, finish: Finish::Store };
    let (outputs, name) = (product.outputs() as usize, product.name("product"));
    let [x, norm, bias] = [tokens * columns, columns, outputs].map(|len| random.values(len, 1.0));

    let wide = |values: &[f32]| values.iter().map(|&value| f64::from(value)).collect::<Vec<_>>();
    let normed = |x| reference::rms_norm(&wide(x), &wide(&norm), EPS.into());
    let normed: Vec<_> = x.chunks(columns).map(normed).collect();
    let sums: Vec<_> = weights.iter().map(|weight| reference::matmul(weight, &normed)).collect();
    let sums = (0..tokens).flat_map(|token| sums.iter().flat_map(move |part| &part[token]));
    let expected: Vec<_> = sums.zip(wide(&bias).iter().cycle()).map(|(a, b)| a + b).collect();

    let tiles: Vec<_> = weights.iter().map(|weight| pack(gpu, weight)).collect();
    let [x, norm, bias] = [x, norm, bias].map(|values| gpu.upload(&values).unwrap());
    let rows = tokens.next_multiple_of(if tokens > 8 { 128 } else { 1 });
    let operand = gpu.allocate::<u32>(rows * columns / 2).unwrap();
    let output = gpu.allocate::<f32>(tokens * outputs).unwrap();
    let (tokens, rows, device) = (tokens as u32, rows as u32, gpu.properties());
    let split_sums = SplitSums::new(gpu).unwrap();
    let args = ProductArgs {
        weights: std::array::from_fn(|i| tiles.get(i).map(|packed| packed.0).unwrap_or_default()),
        bias: bias.address(),
        operand: operand.address().cast(),
        operand_unit: 1.0,
        tokens,
        norm: NormArgs { weight: norm.address(), eps: EPS, ..Default::default() },
        residual: x.address(),
        output: output.address(),
        meeting: split_sums.meeting(),
        ..Default::default()
    };
    let (layout, multiply) = if tokens > 8 {
        let gemm = Gemm::choose(product, tokens, rows, device).unwrap();
        let grid = [gemm.blocks(tokens, device), 1, 1];
        (OperandLayout::Panels { rows }, gpu.compile(&gemm).unwrap().launch(grid, &args))
    } else {
        let gemv = Gemv::choose(product, tokens, tokens == 1, device).unwrap();
        let grid = [gemv.stage.blocks(), 1, 1];
        (OperandLayout::Fragments { rows }, gpu.compile(&gemv).unwrap().launch(grid, &args))
    };
    let (kind, columns, layout) = (NormKind::Rms, columns as u32, Some(layout));
    let norm = gpu.compile(&Norm { kind, columns, layout, gathers: false }).unwrap();
    let ProductArgs { norm: constants, residual, operand, .. } = args;
    let rows =
        NormRows { norm: constants, input: residual, output: operand.cast(), ..Default::default() };
    gpu.run([norm.launch([tokens, 1, 1], &rows), multiply.dependent()]).unwrap();
    let error = worst_error(&output.download().unwrap(), &expected, outputs);
    assert!(error <= BOUND, "{name}, {tokens} tokens, {}: {error}", device.target);
}

fn check_all(gpu: &Gpu) {
    use WeightType::*;
    for ty in WeightType::DESCRIBED {
        for tokens in [1, 4, 9] {
            check(gpu, 512, &[(ty, 41)], tokens);
        }
    }
    // Rows whose narrow tiles cannot be read four at a time.
    for (ty, tokens) in [(Q4_1, 1), (IQ4_NL, 1), (MXFP4, 1), (MXFP4, 4)] {
        check(gpu, 320, &[(ty, 41)], tokens);
    }
    for tokens in [1, 2, 8, 17, 130] {
        check(gpu, 768, &[(Q4_K, 112), (Q8_0, 32), (Q6_K, 150)], tokens);
        check(gpu, 192, &[(Q5_0, 1000)], tokens);
    }
    // For 8 tokens the operand is too large for shared memory, and for 40 the columns are split.
    for tokens in [8, 40] {
        check(gpu, 12_288, &[(Q4_K, 17)], tokens);
    }
    check(gpu, 12_544, &[(Q6_K, 32), (Q4_0, 200)], 8);
}

#[test]
fn products_match_the_reference_on_every_target() {
    Target::ALL.into_iter().for_each(|target| check_all(&simulator(target)));
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_the_reference_on_a_gpu() {
    check_all(&Gpu::cuda(0, None).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_the_reference_on_a_gpu_as_sm_80() {
    check_all(&Gpu::cuda(0, Some(Target::Sm80)).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_the_reference_on_a_gpu_as_sm_75() {
    check_all(&Gpu::cuda(0, Some(Target::Sm75)).unwrap());
}
