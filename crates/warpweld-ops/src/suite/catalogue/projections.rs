//! Projections and lookups.

use crate::WeightType::{self, *};
use crate::suite::Entry;
use crate::suite::trial::Trial;
use crate::{DType, DeviceKind, Matrix, Result, Tensor};

const GEMV_TYPES: &[WeightType] = &[Q4_K, Q4_K, Q6_K, Q8_0, Q2_K, IQ4_XS, MXFP4, Q4_1, IQ3_XXS];
const GEMM_TYPES: &[WeightType] =
    &[Q4_K, Q4_K, Q6_K, Q8_0, Q5_K, Q4_0, Q5_0, Q3_K, IQ4_NL, Q5_1, IQ1_M, TQ2_0];
const TABLE_TYPES: &[WeightType] =
    &[Q4_K, BF16, F32, Q8_0, Q4_0, Q5_0, Q5_K, Q6_K, F16, Q2_K, IQ4_XS, MXFP4, Q5_1, IQ2_S];

const fn product(
    name: &'static str,
    checked: &'static [&'static [usize]],
    timed: &'static [&'static [usize]],
    build: fn(&mut Trial) -> Result<()>,
) -> Entry {
    Entry { name, dtypes: DType::COMMON, axes: &["M", "N", "K"], checked, timed, build }
}

const ONE_ROW: &[&[usize]] = &[&[1, 14336, 4096]];

pub const ENTRIES: &[Entry] = &[
    product(
        "matmul",
        &[&[1, 70, 200], &[3, 17, 65], &[21, 33, 130], &[19, 40, 64], &[1, 9, 1031], &[4, 16, 256]],
        &[&[1, 14336, 4096], &[512, 14336, 4096]],
        |t| {
            let ty = t.pick(&[BF16, F16, F32, BF16, F32, F32]);
            let (x, [matrix]) = operands(t, [("weights", ty)])?;
            t.call(t.device.matmul(&x, &matrix))
        },
    ),
    Entry {
        axes: &["ids", "rows", "columns"],
        ..product(
            "embed",
            &[
                &[5, 40, 256],
                &[3, 17, 70],
                &[4, 9, 33],
                &[6, 33, 96],
                &[2, 20, 64],
                &[2, 20, 32],
                &[3, 40, 512],
                &[3, 19, 256],
                &[3, 19, 512],
                &[3, 19, 256],
                &[3, 19, 256],
                &[3, 19, 96],
                &[3, 19, 64],
                &[3, 19, 256],
            ],
            &[&[4096, 32000, 4096]],
            |t| {
                let ([tokens, rows, columns], ty) = (t.sizes(), t.pick(TABLE_TYPES));
                let [table] = t.matrices([("weights", ty)], [rows, columns])?;
                t.bytes = t.bytes / rows * tokens;
                // One id in each case but the first is past the last row.
                let ids = (0..tokens).map(|token| {
                    if token == 1 && t.case.variant > 0 {
                        rows
                    } else {
                        (rows - 1 + token * 7919) % rows
                    }
                });
                let ids = t.indices("ids", &[tokens], ids.collect::<Vec<_>>())?;
                t.call(t.device.embed(&table, &ids, t.case.dtype))
            },
        )
    },
    product(
        "q4k_gemv",
        &[
            &[1, 300, 1024],
            &[1, 17, 256],
            &[1, 40, 512],
            &[1, 33, 96],
            &[1, 20, 512],
            &[1, 20, 256],
            &[1, 20, 256],
            &[1, 20, 96],
            &[1, 20, 512],
        ],
        ONE_ROW,
        |t| {
            let (x, [matrix]) = operands(t, [("weights", t.pick(GEMV_TYPES))])?;
            t.call(t.device.q4k_gemv(&x, &matrix))
        },
    ),
    product(
        "q4k_gemm",
        &[
            &[3, 17, 256],
            &[9, 40, 512],
            &[8, 150, 256],
            &[130, 33, 160],
            &[2, 20, 256],
            &[17, 20, 64],
            &[5, 20, 32],
            &[9, 20, 256],
            &[17, 20, 96],
            &[4, 20, 256],
            &[5, 20, 256],
            &[3, 20, 512],
        ],
        &[&[16, 14336, 4096], &[64, 14336, 4096], &[512, 14336, 4096], &[4096, 14336, 4096]],
        |t| {
            let (x, [matrix]) = operands(t, [("weights", t.pick(GEMM_TYPES))])?;
            t.call(t.device.q4k_gemm(&x, &matrix))
        },
    ),
    product(
        "gate_up_swiglu",
        &[&[1, 70, 512], &[1, 17, 131], &[11, 21, 64], &[3, 40, 128]],
        ONE_ROW,
        |t| {
            let ty = t.pick(&[F32, F32, F32, F16]);
            let (x, [gate, up]) = operands(t, [("gate", ty), ("up", ty)])?;
            t.call(t.device.gate_up_swiglu(&x, [&gate, &up]))
        },
    ),
    product(
        "norm_gate_up_swiglu_q4k",
        &[&[1, 100, 512], &[1, 33, 16384], &[1, 50, 256], &[12, 40, 256], &[2, 30, 100]],
        ONE_ROW,
        |t| {
            let [gate, up] =
                t.pick(&[[Q4_K, Q4_K], [Q4_K, Q4_K], [Q4_K, Q6_K], [Q4_K, Q4_K], [F32, F32]]);
            let (x, [gate, up]) = operands(t, [("gate", gate), ("up", up)])?;
            let (weight, eps) =
                (t.input("weight", &t.case.sizes[2..])?, t.option("eps", &[1e-5, 1e-6]));
            t.call(t.device.norm_gate_up_swiglu_q4k(&x, &weight, eps, [&gate, &up]))
        },
    ),
];

/// `x` and the weights, and the bound that their types allow.
fn operands<const N: usize>(
    t: &mut Trial,
    parts: [(&'static str, WeightType); N],
) -> Result<(Tensor, [Matrix; N])> {
    let ([tokens, rows, columns], ty) = (t.sizes(), parts[0].1);
    let uses_int8 = N == 1
        && t.device.kind() == DeviceKind::Cpu
        && !t.device.is_precise()
        && ty.block_values() > 1;
    t.bound = (ty != F32).then_some(if uses_int8 { 3e-2 } else { 1e-2 });
    // An activation that is too large for f16.
    let has_outlier = N == 1 && t.case.dtype != DType::F16 && t.pick(&[false, true]);
    let x = t.shaped("x", t.case.dtype, &[tokens, columns], |at, value| {
        if has_outlier && at == 5 { 1e5 } else { value }
    })?;
    Ok((x, t.matrices(parts, [rows, columns])?))
}
