//! The host's vector instructions, where it has them. The results are the same without.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm256_fmadd_ps, _mm256_set1_ps,
    _mm256_setzero_ps,
};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::LANES;
use crate::types::F16x2;

/// A warp's pairs of halves in single precision, lane by lane.
pub(crate) type Widened = [f32; 2 * LANES];

/// Evaluates `$fast` with AVX2, FMA and F16C enabled if the processor has them, and otherwise `$portable`.
macro_rules! with_avx2 {
    (fn $(<$generic:ident: $bound:path>)?($input:ident: $type:ty) -> $output:ty $fast:block else $portable:block) => {{
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            #[target_feature(enable = "avx2,fma,f16c")]
            #[inline]
            fn fast$(<$generic: $bound>)?($input: $type) -> $output $fast
            // SAFETY: the processor has the three features that the function is compiled for.
            return unsafe { fast($input) };
        }
        $portable
    }};
}

/// Runs `work`, which should be marked `#[inline(always)]`, compiled for the host's widest instructions.
#[inline(always)]
pub(crate) fn vectorised(work: impl FnOnce()) {
    with_avx2!(fn<F: FnOnce()>(work: F) -> () { work() } else { work() })
}

#[inline(always)]
pub(crate) fn widen(pairs: &[F16x2; LANES]) -> Widened {
    with_avx2!(fn(pairs: &[F16x2; LANES]) -> Widened {
        let mut wide = [[0f32; 8]; 8];
        for (wide, halves) in wide.iter_mut().zip(pairs.as_chunks::<4>().0) {
            *wide = bytemuck::cast(_mm256_cvtph_ps(bytemuck::cast(*halves)));
        }
        bytemuck::cast(wide)
    } else {
        let mut wide = [0.0; 2 * LANES];
        bytemuck::cast_slice::<_, f16>(pairs).convert_to_f32_slice(&mut wide);
        wide
    })
}

/// Rounds each number to the nearest half.
#[inline(always)]
pub(crate) fn narrow(wide: &Widened) -> [F16x2; LANES] {
    with_avx2!(fn(wide: &Widened) -> [F16x2; LANES] {
        let mut pairs = [[F16x2::default(); 4]; 8];
        for (halves, wide) in pairs.iter_mut().zip(wide.as_chunks::<8>().0) {
            *halves = bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(*wide)));
        }
        bytemuck::cast(pairs)
    } else {
        let mut pairs = [F16x2::default(); LANES];
        bytemuck::cast_slice_mut::<_, f16>(&mut pairs).convert_from_f32_slice(wide);
        pairs
    })
}

/// The product of two 8×8 matrices of widened halves. Each term is exact, so fusing it changes nothing.
#[inline(always)]
pub(crate) fn multiply(a: &Widened, b: &Widened) -> Widened {
    type Rows<'a> = [&'a [[f32; 8]]; 2];
    let rows = [a.as_chunks().0, b.as_chunks().0];
    with_avx2!(fn(rows: Rows) -> Widened {
        let mut sums = [_mm256_setzero_ps(); 8];
        for (sum, a) in sums.iter_mut().zip(rows[0]) {
            for (&a, &b) in a.iter().zip(rows[1]) {
                *sum = _mm256_fmadd_ps(_mm256_set1_ps(a), bytemuck::cast(b), *sum);
            }
        }
        bytemuck::cast(sums)
    } else {
        std::array::from_fn(|at| rows[0][at / 8].iter().zip(rows[1]).fold(0.0, |sum, (a, b)| sum + a * b[at % 8]))
    })
}
