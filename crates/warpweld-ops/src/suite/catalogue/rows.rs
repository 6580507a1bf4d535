//! Elementwise ops and norms.

use crate::suite::Entry;
use crate::suite::trial::Trial;
use crate::{DType, Gelu, Norm, Result, Tensor};

type Build = fn(&mut Trial) -> Result<()>;

const fn elementwise(name: &'static str, build: Build) -> Entry {
    let checked: &[&[usize]] = &[&[3, 1024], &[7, 33], &[130, 64], &[2, 1030]];
    Entry {
        name,
        dtypes: DType::COMMON,
        axes: &["rows", "columns"],
        checked,
        timed: &[&[1, 14336], &[16384, 14336]],
        build,
    }
}

const fn norm(name: &'static str, dtypes: &'static [DType], build: Build) -> Entry {
    let checked: &[&[usize]] = &[&[3, 8192], &[3, 1025], &[37, 128], &[5, 1], &[2, 70_000]];
    Entry { dtypes, checked, timed: &[&[1, 4096], &[16384, 4096]], ..elementwise(name, build) }
}

/// Rows that one block can just hold and that it cannot, more rows than a grid's second axis has,
/// and enough work that threads take several vectors.
const EXTREMES: &[&[usize]] = &[
    &[3, 8192],
    &[3, 1025],
    &[37, 128],
    &[5, 1],
    &[1, 1 << 20],
    &[2, 96],
    &[66_000, 3],
    &[2, 65_536],
    &[300, 4096],
];

pub const ENTRIES: &[Entry] = &[
    Entry {
        // The first is long, and no whole number of vectors.
        checked: &[&[3, 100_003], &[7, 33], &[130, 64], &[2, 1030]],
        ..elementwise("add", |t| {
            let [a, b] = inputs(t, ["a", "b"])?;
            t.call(t.device.add(&a, &b))
        })
    },
    elementwise("mul", |t| {
        let [a, b] = inputs(t, ["a", "b"])?;
        t.call(t.device.mul(&a, &b))
    }),
    elementwise("bias_add", |t| {
        let ([x], bias) = (inputs(t, ["x"])?, t.input("bias", &t.case.sizes[1..])?);
        t.call(t.device.bias_add(&x, &bias))
    }),
    elementwise("silu", |t| {
        let x = spread(t)?;
        t.call(t.device.silu(&x))
    }),
    elementwise("swiglu", |t| match packed(t)? {
        Some(packed) => t.call(t.device.swiglu_packed(&packed)),
        None => {
            inputs(t, ["gate", "up"]).and_then(|[gate, up]| t.call(t.device.swiglu(&gate, &up)))
        }
    }),
    elementwise("gelu", |t| {
        let (x, form) = (spread(t)?, gelu_form(t));
        t.call(t.device.gelu(&x, form))
    }),
    elementwise("geglu", |t| match (gelu_form(t), packed(t)?) {
        (form, Some(packed)) => t.call(t.device.geglu_packed(&packed, form)),
        (form, None) => inputs(t, ["gate", "up"])
            .and_then(|[gate, up]| t.call(t.device.geglu(&gate, &up, form))),
    }),
    elementwise("map", |t| {
        let inputs = inputs(t, ["a", "b", "c", "d"])?;
        t.call(t.device.map(inputs.each_ref(), |[a, b, c, d]| {
            let smooth = (a.exp() + 1.0).ln() * b.tanh() / (c.abs() + 0.5).sqrt();
            smooth + c.min(d).max(-0.5) * a.below(b) - 2.0
        }))
    }),
    Entry {
        dtypes: DType::FLOATS,
        ..elementwise("copy", |t| {
            let (x, dtype) = (spread(t)?, t.case.dtype);
            let dtype = t.pick(&[dtype, DType::BF16, DType::F16, DType::F32]);
            t.bound = (dtype == x.dtype()).then_some(0.0);
            t.call(t.device.copy(&x, dtype))
        })
    },
    Entry {
        checked: EXTREMES,
        ..norm("layer_norm", DType::COMMON, |t| {
            // Only f32 can hold a spread of 1 around 10⁴.
            let mean = t.pick(&[0.0, if t.case.dtype == DType::F32 { 1e4 } else { 10.0 }, 3.0]);
            let x = t.shaped("x", t.case.dtype, &t.case.sizes, |_, value| mean + value)?;
            let ((weight, norm), bias) =
                (weight(t, "weight")?, t.input("bias", &t.case.sizes[1..])?);
            t.sometimes_over(&[&x]);
            t.call(t.device.layer_norm(&x, &weight, &bias, norm))
        })
    },
    Entry {
        checked: EXTREMES,
        timed: &[&[1, 4096], &[16384, 4096], &[524_288, 128], &[1024, 65_536]],
        ..norm("rms_norm", DType::COMMON, |t| {
            // Small enough that eps matters.
            let size = t.pick(&[1.0, 3e-3]);
            let x = t.shaped("x", t.case.dtype, &t.case.sizes, |_, value| size * value)?;
            let (weight, norm) = weight(t, "weight")?;
            t.sometimes_over(&[&x]);
            t.call(t.device.rms_norm(&x, &weight, norm))
        })
    },
    Entry {
        axes: &["tokens", "heads", "dim"],
        checked: &[&[1, 32, 128], &[5, 3, 96], &[9, 8, 64], &[2, 2, 256]],
        timed: &[&[1, 32, 128], &[16384, 32, 128]],
        ..norm("head_rms_norm", DType::COMMON, |t| {
            let ([x], (weight, norm)) = (inputs(t, ["x"])?, weight(t, "weight")?);
            t.call(t.device.head_rms_norm(&x, &weight, norm))
        })
    },
    norm("dual_rms_norm", DType::COMMON, |t| {
        let ([q, k], (wq, norm), (wk, _)) =
            (inputs(t, ["q", "k"])?, weight(t, "wq")?, weight(t, "wk")?);
        t.sometimes_over(&[&q, &k]);
        t.call(t.device.dual_rms_norm([&q, &k], [&wq, &wk], norm))
    }),
    Entry {
        checked: EXTREMES,
        ..norm("add_rms_norm", DType::FLOATS, |t| {
            let ([x, residual], (weight, norm)) =
                (inputs(t, ["x", "residual"])?, weight(t, "weight")?);
            if t.option("only", &[false, true, false, false, false, false]) {
                return t.call(t.device.add_rms_norm_only(&x, &residual, &weight, norm));
            }
            t.sometimes_over(&[&x, &residual]);
            t.call(t.device.add_rms_norm(&x, &residual, &weight, norm))
        })
    },
    norm("rms_norm_then_add", DType::COMMON, |t| {
        let ([x, residual], (weight, norm)) = (inputs(t, ["x", "residual"])?, weight(t, "weight")?);
        t.call(t.device.rms_norm_then_add(&x, &residual, &weight, norm))
    }),
    norm("rms_norm_swiglu", DType::FLOATS, |t| {
        let ([x, up], (weight, norm)) = (inputs(t, ["x", "up"])?, weight(t, "weight")?);
        t.call(t.device.rms_norm_swiglu(&x, &up, &weight, norm))
    }),
    norm("gated_rms_norm", DType::COMMON, |t| {
        let ([x, gate], (weight, norm)) = (inputs(t, ["x", "gate"])?, weight(t, "weight")?);
        t.call(t.device.gated_rms_norm(&x, &gate, &weight, norm))
    }),
];

/// Inputs of the case's shape. The output sometimes takes the first one's place.
fn inputs<const N: usize>(t: &mut Trial, names: [&'static str; N]) -> Result<[Tensor; N]> {
    let tensors: Vec<_> =
        names.into_iter().map(|name| t.input(name, &t.case.sizes)).collect::<Result<_>>()?;
    t.sometimes_over(&[&tensors[0]]);
    Ok(std::array::from_fn(|index| tensors[index].clone()))
}

/// An input that reaches far into an activation's tails.
fn spread(t: &mut Trial) -> Result<Tensor> {
    t.shaped("x", t.case.dtype, &t.case.sizes, |at, value| {
        value * if at % 509 == 7 { 60.0 } else { 3.0 }
    })
}

fn packed(t: &mut Trial) -> Result<Option<Tensor>> {
    let [rows, columns] = t.sizes();
    t.pick(&[false, true, false, true]).then(|| t.input("packed", &[rows, 2 * columns])).transpose()
}

fn gelu_form(t: &mut Trial) -> Gelu {
    if t.option("tanh", &[false, false, true, true]) { Gelu::Tanh } else { Gelu::Erf }
}

fn weight(t: &mut Trial, name: &'static str) -> Result<(Tensor, Norm)> {
    let norm = Norm {
        eps: t.option("eps", &[1e-6, 1e-5, 1e-5, 1e-6]),
        offset: t.option("offset", &[0.0, 1.0, 0.0]),
    };
    Ok((t.input(name, &t.case.sizes[t.case.sizes.len() - 1..])?, norm))
}
