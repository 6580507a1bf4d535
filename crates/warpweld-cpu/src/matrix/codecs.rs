//! Chooses how each type of weight is packed and multiplied.

use std::marker::PhantomData;
use std::sync::Arc;

use half::{bf16, f16};
use warpweld_core::block::{self, Codes};
use warpweld_core::{Encoding, Float, WeightType};

use super::block::Blocks;
use super::book::Booked;
use super::dense::{Dense, Element};
use super::fixed::Fixed;
use super::layout::Format;
use super::quantised::{self, Kernel, Quantised};
use super::strip::Strip;
use super::{Codec, ternary};
#[cfg(target_arch = "x86_64")]
use super::{layout::Layout, winograd};
use crate::input::{Forms, Group};
use crate::simd::Simd;

/// A format as a type, so that a kernel is compiled with it as a constant.
trait Constant {
    type Format: Format;
    const FORMAT: &'static Self::Format;
    /// It chooses among x86's kernels.
    #[cfg(target_arch = "x86_64")]
    const LAYOUT: &'static Layout;
}

/// A [`Kernel`] that runs `$body` with the instruction set enabled.
macro_rules! kernel {
    ($body:path, $simd:expr, $format:expr) => {
        Box::new(move |strip: &Strip<&[u8]>, groups: &[Group], sums: &mut [_]| {
            $simd.vectorize(
                #[inline(always)]
                || $body(($simd, $format), strip, groups, sums),
            )
        })
    };
}

/// Runs `few` for fewer than `tokens` tokens, and otherwise `many`.
fn either(few: Kernel, tokens: usize, many: Kernel) -> Kernel {
    Box::new(move |strip, groups, sums| {
        (if sums.len() < tokens { &few } else { &many })(strip, groups, sums);
    })
}

fn specialised<S: Simd, F: Constant>(simd: S) -> (Forms, Kernel) {
    let one = kernel!(quantised::multiply_one, simd, F::FORMAT);
    let plain = either(one, 2, kernel!(quantised::multiply, simd, F::FORMAT));
    #[cfg(target_arch = "x86_64")]
    if let Some(paired) = simd.with_spare_adders().and_then(paired::<F>) {
        let headroom = u8::MAX >> (8 - F::LAYOUT.codes.bits);
        return (Forms::groups(headroom), either(plain, winograd::FEWEST_TOKENS, paired));
    }
    #[cfg(target_arch = "x86_64")]
    if simd.with_narrow_sums().is_some() && F::LAYOUT.codes.bits == 8 {
        return (Forms::SUMMABLE_GROUPS, plain);
    }
    (Forms::groups(0), plain)
}

#[cfg(target_arch = "x86_64")]
fn paired<F: Constant>(simd: crate::simd::Avx512) -> Option<Kernel> {
    if const { winograd::suits(F::LAYOUT) } {
        Some(kernel!(winograd::multiply, simd, F::FORMAT))
    } else {
        None
    }
}

/// The kernel for type `ty`, which is packed as `format`.
fn kernel<S: Simd>(simd: S, ty: WeightType, format: impl Format) -> (Forms, Kernel) {
    if const { S::SPECIALISES } {
        specialised_for(simd, ty)
    } else {
        (Forms::groups(0), kernel!(quantised::multiply, simd, &format))
    }
}

fn specialised_for<S: Simd>(simd: S, ty: WeightType) -> (Forms, Kernel) {
    macro_rules! specialised {
        ($format:ident, $description:expr) => {{
            struct This;
            impl Constant for This {
                type Format = $format;
                const FORMAT: &'static $format = &$format::new(&$description);
                #[cfg(target_arch = "x86_64")]
                const LAYOUT: &'static Layout = &Self::FORMAT.layout;
            }
            specialised::<S, This>(simd)
        }};
    }
    macro_rules! by_type {
        ($($format:ident: $($name:ident)*;)*) => {
            match ty {
                $($(WeightType::$name => specialised!($format, block::$name),)*)*
                WeightType::TQ1_0 | WeightType::TQ2_0 => specialised!(Blocks, ternary::FORMAT),
                WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!("{ty} has no blocks"),
            }
        };
    }
    by_type! {
        Blocks: Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 BOOK2 BOOK3_XXS BOOK3_S;
        Booked: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
    }
}

fn quantised<S: Simd, F: Format>(
    simd: S,
    ty: WeightType,
    format: F,
    precise: bool,
) -> Quantised<S, F> {
    Quantised::new(simd, format, (!precise).then(|| kernel(simd, ty, format)))
}

fn halves<S: Simd, E: Element>(simd: S, precise: bool) -> Arc<dyn Codec> {
    if S::DOUBLES_WITH_PAIRS && !precise {
        Arc::new(Fixed::<S, E>(simd, PhantomData))
    } else {
        Arc::new(Dense::<S, E>(simd, PhantomData))
    }
}

/// A `precise` codec's products take floats.
pub fn codec<S: Simd>(simd: S, ty: WeightType, precise: bool) -> Arc<dyn Codec> {
    match ty.encoding() {
        Encoding::Dense(Float::F32) => Arc::new(Dense::<S, f32>(simd, PhantomData)),
        Encoding::Dense(Float::F16) => halves::<S, f16>(simd, precise),
        Encoding::Dense(Float::BF16) => halves::<S, bf16>(simd, precise),
        Encoding::Blocks(format) => Arc::new(quantised(simd, ty, Blocks::new(format), precise)),
        Encoding::Coded(coded) => match coded.codes {
            Codes::Book(_) => Arc::new(quantised(simd, ty, Booked::new(coded), precise)),
            Codes::Ternary(digits) => {
                let mut codec = quantised(simd, ty, Blocks::new(&ternary::FORMAT), precise);
                codec.ternary = Some((coded, digits));
                Arc::new(codec)
            }
        },
    }
}
