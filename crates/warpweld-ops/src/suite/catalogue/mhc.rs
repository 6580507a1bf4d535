//! Hyper-connections.

use warpweld_core::op::mhc::width;

use crate::suite::Entry;
use crate::suite::trial::Trial;
use crate::{Convention, DType, Mhc, Result, Tensor};

const fn mhc(
    name: &'static str,
    dtypes: &'static [DType],
    build: fn(&mut Trial) -> Result<()>,
) -> Entry {
    let checked: &[&[usize]] = &[
        &[3, 4, 256],
        &[150, 4, 520],
        &[19, 2, 64],
        &[2, 16, 9],
        &[40, 3, 8],
        &[5, 1, 7],
        &[2, 2, 12],
        &[17, 4, 2312],
    ];
    Entry {
        name,
        dtypes,
        axes: &["tokens", "streams", "columns"],
        checked,
        timed: &[&[1, 4, 4096], &[8192, 4, 4096]],
        build,
    }
}

const F32: &[DType] = &[DType::F32];

pub const ENTRIES: &[Entry] = &[
    mhc("mhc_coefficients", DType::COMMON, |t| {
        let [tokens, n, columns] = t.sizes();
        // Alone it takes any K, and any L from 2n on.
        let (depth, outputs) = t.pick(&[
            (n * columns, width(n)),
            (n * columns, width(n)),
            (n * columns + 1, 2 * n + 1),
        ]);
        let (x, mhc) = (flat_streams(t, [tokens, depth])?, connection(t, [depth, outputs])?);
        t.call(t.device.mhc_coefficients(&x, &mhc))
    }),
    mhc("mhc_partials", DType::COMMON, |t| {
        let ((x, mhc), splits) = (layer(t, width)?, t.option("splits", &[8u32, 3, 1, 7, 100, 5]));
        t.call(t.device.mhc_partials(&x, &mhc, splits as usize))
    }),
    mhc("mhc_finalize", F32, |t| {
        let ([tokens, n, columns], splits) = (t.sizes(), t.pick(&[8, 1, 37]));
        let dots = t.input("dots", &[splits, tokens, width(n)])?;
        let squares = t.shaped("squares", DType::F32, &[splits, tokens], |_, value| {
            (value.abs() + 0.1) * columns as f64
        })?;
        let mhc = connection(t, [n * columns, width(n)])?;
        t.call(t.device.mhc_finalize(&dots, &squares, &mhc))
    }),
    Entry {
        axes: &["tokens", "streams"],
        checked: &[
            &[70, 4],
            &[9, 4],
            &[5, 16],
            &[9, 1],
            &[9, 2],
            &[9, 3],
            &[9, 5],
            &[9, 6],
            &[9, 7],
            &[9, 8],
        ],
        timed: &[&[1, 4], &[8192, 4]],
        ..mhc("mhc_sinkhorn", F32, |t| {
            let ([tokens, n], convention) = (t.sizes(), convention(t));
            // Every third token's logits are ±200.
            let logit = |at: usize, value: f64| {
                if at / width(n) % 3 == 2 { 200f64.copysign(value) } else { 3.0 * value }
            };
            let y = t.shaped("y", DType::F32, &[tokens, width(n)], logit)?;
            t.in_place = vec![y.clone()];
            t.call(t.device.mhc_sinkhorn(&y, convention))
        })
    },
    mhc("mhc_apply", DType::COMMON, |t| {
        let ([tokens, _, columns], convention, [x, y]) = (t.sizes(), convention(t), mixed(t)?);
        let f = t.input("f", &[tokens, columns])?;
        t.call(t.device.mhc_apply(&x, &f, &y, convention))
    }),
    mhc("mhc_expand", DType::COMMON, |t| {
        let [tokens, n, columns] = t.sizes();
        let (x, n) = (t.input("x", &[tokens, columns])?, t.option("streams", &[n as u32]));
        t.bound = Some(0.0);
        t.call(t.device.mhc_expand(&x, n as usize))
    }),
    mhc("mhc_read", DType::COMMON, |t| {
        let [x, y] = mixed(t)?;
        t.call(t.device.mhc_read(&x, &y))
    }),
    mhc("mhc_head", DType::COMMON, |t| {
        let (x, mhc) = layer(t, |n| n)?;
        t.call(t.device.mhc_head(&x, &mhc))
    }),
    mhc("mhc_prepare", DType::COMMON, |t| {
        let (x, mhc) = layer(t, width)?;
        t.call(t.device.mhc_prepare(&x, &mhc))
    }),
    // Both calls of a sublayer.
    mhc("mhc_layer", &[DType::BF16], |t| {
        let ([tokens, n, columns], (x, mhc)) = (t.sizes(), layer(t, width)?);
        t.call(t.device.mhc_prepare(&x, &mhc))?;
        let ([.., down, along], y) = (x.layout().strides, t.calls[0].outputs()[0].clone());
        let (x, f) = (
            x.view(0, &[tokens, n, columns], &[down, columns * along, along])?,
            t.input("f", &[tokens, columns])?,
        );
        t.bytes += x.shape().count() * x.dtype().bytes();
        t.call(t.device.mhc_apply(&x, &f, &y, mhc.convention))
    }),
];

fn convention(t: &mut Trial) -> Convention {
    if t.option("deepseek", &[false, true, false, true, false]) {
        Convention::DeepSeekV4
    } else {
        Convention::Paper
    }
}

/// Streams as `[T, K]`. When they are checked, the second token's are zeros.
fn flat_streams(t: &mut Trial, [tokens, depth]: [usize; 2]) -> Result<Tensor> {
    let timed = t.timed;
    t.shaped("x", t.case.dtype, &[tokens, depth], |at, value| {
        if at / depth == 1 && !timed { 0.0 } else { value }
    })
}

fn connection(t: &mut Trial, [depth, outputs]: [usize; 2]) -> Result<Mhc> {
    let (convention, streams) =
        (convention(t), t.option("streams", &[t.case.sizes[1] as u32]) as usize);
    let (dtype, shape, eps) = match convention {
        Convention::Paper => (t.case.dtype, [depth, outputs], 0.0),
        Convention::DeepSeekV4 => (DType::F32, [outputs, depth], 1e-6),
    };
    let weight = t.shaped("weight", dtype, &shape, |_, value| value / (depth as f64).sqrt())?;
    let bias = t.shaped("bias", DType::F32, &[outputs], |_, value| value)?;
    let alphas = [("alpha_pre", 0.5), ("alpha_post", 0.75), ("alpha_res", 1.5)]
        .map(|(name, alpha)| t.option(name, &[alpha]));
    Ok(Mhc { streams, weight, bias, alphas, eps: t.option("eps", &[eps]), convention })
}

/// Streams, and a connection with `outputs(n)` coefficients.
fn layer(t: &mut Trial, outputs: fn(usize) -> usize) -> Result<(Tensor, Mhc)> {
    let [tokens, n, columns] = t.sizes();
    Ok((flat_streams(t, [tokens, n * columns])?, connection(t, [n * columns, outputs(n)])?))
}

/// Streams as `[T, n, C]`, and coefficients.
fn mixed(t: &mut Trial) -> Result<[Tensor; 2]> {
    let [tokens, n] = t.sizes();
    Ok([
        t.input("x", &t.case.sizes)?,
        t.shaped("y", DType::F32, &[tokens, width(n)], |_, value| value)?,
    ])
}
