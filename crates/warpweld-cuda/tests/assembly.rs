//! The kernels of real models' shapes assemble for every target, with no spills.

use warpweld_core::WeightType::{self, *};
use warpweld_core::plan::{Activation, Attention, Heads, Pairing, Rope};
use warpweld_cuda::attention::Shape;
use warpweld_cuda::embed::Embed;
use warpweld_cuda::experts::{Bank, Choice, DownStage, Router, UpStage};
use warpweld_cuda::norm::{Norm, NormKind};
use warpweld_cuda::product::{Finish, Gemm, Gemv, Part, Product};
use warpweld_cuda::runtime::{KernelSpec, Properties};
use warpweld_cuda::stage::OperandLayout;
use warpweld_cuda::weld::{Body, Frame, Unwrite, Weld};
use warpweld_ptx::sim::Settings;
use warpweld_ptx::{Target, ptxas};

fn device(target: Target) -> Properties {
    let shared_bytes = Settings::for_target(target).shared_bytes as usize;
    Properties {
        name: target.to_string(),
        target,
        multiprocessors: 132,
        shared_bytes_per_block: shared_bytes,
        shared_bytes_per_multiprocessor: shared_bytes + 1024,
    }
}

fn assemble(spec: &impl KernelSpec, device: &Properties) {
    let kernel = spec.build(device.target);
    let name = format!("{} for {}", kernel.entry().name, device.target);
    let assembly = ptxas::assemble(&kernel).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert_eq!((assembly.spill_bytes, assembly.warnings), (0, Vec::new()), "{name}");
    assert!(kernel.shared_bytes() as usize <= device.shared_bytes_per_block, "{name}");
}

fn product(columns: u32, parts: &[(WeightType, u32)], finish: Finish) -> Product {
    let parts = parts.iter().map(|&(ty, rows)| Part { ty, rows }).collect();
    Product { columns, parts, bias: false, finish }
}

/// The products of Llama-3.1-8B in Q4_K_M.
fn products() -> [Product; 5] {
    [
        product(4096, &[(Q4_K, 5120), (Q6_K, 1024)], Finish::Store),
        product(4096, &[(Q4_K, 4096)], Finish::Add),
        product(4096, &[(Q4_K, 14_336); 2], Finish::Gated(Activation::Silu)),
        product(14_336, &[(Q6_K, 4096)], Finish::Add),
        product(4096, &[(Q6_K, 128_256)], Finish::Store),
    ]
}

/// The experts of Qwen3-30B-A3B.
fn bank() -> Bank {
    Bank {
        router: Router { logits: 128, choice: Choice::Best { experts: 128, chosen: 8 } },
        up: product(2048, &[(Q4_K, 768); 2], Finish::Gated(Activation::Silu)),
        down: product(768, &[(Q6_K, 2048)], Finish::Store),
    }
}

#[test]
#[ignore = "needs ptxas"]
fn ptxas_takes_the_stepped_kernels() {
    let each_type = WeightType::DESCRIBED.map(|ty| product(2048, &[(ty, 2048)], Finish::Add));
    for device in Target::ALL.map(device) {
        for product in products().into_iter().chain(each_type.clone()) {
            for tokens in [1, 8] {
                let normed = tokens == 1 && product.finish != Finish::Add;
                assemble(&Gemv::choose(product.clone(), tokens, normed, &device).unwrap(), &device);
            }
            assemble(&Gemm::choose(product, 2048, 2048, &device).unwrap(), &device);
        }
        for ty in WeightType::DESCRIBED {
            assemble(&Embed { ty, columns: 4096, adds: ty == F32 }, &device);
        }
        let (kind, layout) = (NormKind::Layer, Some(OperandLayout::Panels { rows: 2048 }));
        assemble(&Norm { kind, columns: 4096, layout, gathers: true }, &device);
        let Bank { up, down, .. } = &bank();
        for expert_rows in [1, 256] {
            let gemms = Gemm::of_runs([up, down], expert_rows, 20_000, &device).unwrap();
            gemms.iter().for_each(|gemm| assemble(gemm, &device));
        }
    }
}

#[test]
#[ignore = "needs ptxas"]
fn ptxas_takes_the_welded_kernel() {
    let shape = Shape::of(&Attention::new(
        Heads { query: 32, kv: 8, dim: 128 },
        Rope::new(Pairing::Adjacent, 64, 5e5),
    ));
    let shape = shape.unwrap();
    for (target, rows, warps) in [
        (Target::Sm80, 1, 8),
        (Target::Sm120, 1, 8),
        (Target::Sm90a, 8, 8),
        (Target::Sm90a, 1, 8),
        (Target::Sm90a, 1, 12),
    ] {
        let (device, frame) = (device(target), Frame { rows, warps });
        let mut bodies = vec![Body::Embed(Embed { ty: Q4_K, columns: 4096, adds: false })];
        bodies.extend(products().map(|product| {
            let normed = rows == 1 && product.finish != Finish::Add;
            Body::product(product, frame, normed, &device)
        }));
        bodies.push(Body::ExpertsUp(UpStage::new(&bank(), warps, &device)));
        bodies.push(Body::ExpertsDown(DownStage::new(&bank(), warps, &device)));
        bodies.extend([
            Body::Norm(NormKind::Rms, 4096),
            Body::AddNorm(4096),
            Body::attention(shape, frame, &device),
        ]);
        assemble(&Weld::new(&bodies, frame, &device).unwrap(), &device);
        assemble(&Unwrite, &device);
    }
}
