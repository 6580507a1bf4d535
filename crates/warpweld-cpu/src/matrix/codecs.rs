//! Chooses how each type of weight is packed and multiplied.

use std::marker::PhantomData;
use std::sync::Arc;

use half::{bf16, f16};
use warpweld_core::{Encoding, Float, WeightType, block};

use super::Codec;
use super::dense::{Dense, Element};
use super::fixed::Fixed;
use super::layout::Layout;
use super::quantised::{self, Kernel, Quantised};
use super::strip::Strip;
#[cfg(target_arch = "x86_64")]
use super::winograd;
use crate::input::{Forms, Group};
use crate::simd::Simd;

/// A block format as a type, so that a kernel is compiled with its layout as constants.
trait Format {
    const LAYOUT: &'static Layout;
}

/// A [`Kernel`] that runs `$body` with the instruction set enabled.
macro_rules! kernel {
    ($body:path, $simd:expr, $layout:expr) => {
        Box::new(move |strip: &Strip<&[u8]>, groups: &[Group], sums: &mut [_]| {
            $simd.vectorize(
                #[inline(always)]
                || $body(($simd, $layout), strip, groups, sums),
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

fn specialised<S: Simd, F: Format>(simd: S) -> (Forms, Kernel) {
    let one = kernel!(quantised::multiply_one, simd, F::LAYOUT);
    let plain = either(one, 2, kernel!(quantised::multiply, simd, F::LAYOUT));
    #[cfg(target_arch = "x86_64")]
    if let Some(paired) = simd.with_spare_adders().and_then(paired::<F>) {
        let headroom = u8::MAX >> (8 - F::LAYOUT.code_bits);
        return (Forms::groups(headroom), either(plain, winograd::FEWEST_TOKENS, paired));
    }
    #[cfg(target_arch = "x86_64")]
    if simd.with_narrow_sums().is_some() && F::LAYOUT.code_bits == 8 {
        return (Forms::SUMMABLE_GROUPS, plain);
    }
    (Forms::groups(0), plain)
}

#[cfg(target_arch = "x86_64")]
fn paired<F: Format>(simd: crate::simd::Avx512) -> Option<Kernel> {
    if const { winograd::suits(F::LAYOUT) } {
        Some(kernel!(winograd::multiply, simd, F::LAYOUT))
    } else {
        None
    }
}

fn kernel<S: Simd>(simd: S, ty: WeightType, layout: Layout) -> (Forms, Kernel) {
    macro_rules! by_type {
        ($($name:ident)*) => {
            match ty {
                $(WeightType::$name => {
                    struct Blocks;
                    impl Format for Blocks {
                        const LAYOUT: &'static Layout = &Layout::new(&block::$name);
                    }
                    specialised::<S, Blocks>(simd)
                })*
                WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!("{ty} has no blocks"),
            }
        };
    }
    if const { S::SPECIALISES } {
        by_type!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 BOOK2 BOOK3_XXS BOOK3_S)
    } else {
        (Forms::groups(0), kernel!(quantised::multiply, simd, &layout))
    }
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
        Encoding::Blocks(format) => {
            let layout = Layout::new(format);
            Arc::new(Quantised::new(simd, layout, (!precise).then(|| kernel(simd, ty, layout))))
        }
    }
}
