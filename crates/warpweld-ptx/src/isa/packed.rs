//! Arithmetic on pairs of halves.

use half::f16;

use super::lanewise::{binary, unary};
use super::operators::Arithmetic;
use crate::builder::{emit, new_register, target};
use crate::instruction::{Argument, Register, arguments};
use crate::sim::{LANES, Warp, narrow, vectorised, widen};
use crate::target::Target;
use crate::types::{Class, F16x2};
use crate::value::Val;

/// An instruction that computes each half as `function` does, and rounds that to nearest.
///
/// Single precision has more than twice the bits of half, so rounding a sum or a product twice is harmless.
fn halfwise<const N: usize>(
    opcode: &'static str,
    inputs: [Val<F16x2>; N],
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Val<F16x2> {
    if inputs.iter().all(|input| input.constant().is_some()) {
        let pairs = inputs.map(|input| input.constant().unwrap_or_default());
        let half = |index: usize| function(pairs.map(|pair| pair.0[index].to_f32()));
        return F16x2::new(half(0), half(1)).into();
    }
    let inputs = inputs.map(Val::register);
    Val::defined_by(|result| {
        let arguments = [result].into_iter().chain(inputs).map(Argument::from).collect();
        emit(opcode, arguments, move |warp| {
            vectorised(
                #[inline(always)]
                || simulate_halfwise(warp, result, inputs, &function),
            );
            Ok(())
        });
    })
}

#[inline(always)]
fn simulate_halfwise<const N: usize>(
    warp: &mut Warp,
    result: Register,
    inputs: [Register; N],
    function: impl Fn([f32; N]) -> f32,
) {
    let mut wide = [[0.0; 2 * LANES]; N];
    for (wide, input) in wide.iter_mut().zip(inputs) {
        *wide = widen(&warp.read(input));
    }
    let mut exact = [0.0; 2 * LANES];
    for (half, exact) in exact.iter_mut().enumerate() {
        let mut operands = [0.0; N];
        operands.iter_mut().zip(&wide).for_each(|(operand, wide)| *operand = wide[half]);
        *exact = function(operands);
    }
    warp.write(result, narrow(&exact));
}

/// `a * b + c` for three halves, rounded to odd, so that rounding it again to a half rounds correctly.
#[inline(always)]
fn fma_to_odd([a, b, c]: [f32; 3]) -> f32 {
    let product = a * b; // Exact: it has 22 bits.
    let sum = product + c;
    let c_part = sum - product;
    let error = (product - (sum - c_part)) + (c - c_part);
    let inexact = u32::from(error.abs() > 0.0);
    let overshot = inexact & ((error.to_bits() ^ sum.to_bits()) >> 31);
    f32::from_bits(sum.to_bits().wrapping_sub(overshot) | inexact)
}

impl Arithmetic for F16x2 {
    fn sum(a: Val<Self>, b: Val<Self>) -> Val<Self> {
        halfwise("add.rn.f16x2", [a, b], |[a, b]| a + b)
    }

    fn difference(a: Val<Self>, b: Val<Self>) -> Val<Self> {
        halfwise("sub.rn.f16x2", [a, b], |[a, b]| a - b)
    }

    fn product(a: Val<Self>, b: Val<Self>) -> Val<Self> {
        halfwise("mul.rn.f16x2", [a, b], |[a, b]| a * b)
    }

    fn negation(a: Val<Self>) -> Val<Self> {
        unary("neg.f16x2", a, |Self([low, high])| Self([-low, -high]))
    }

    fn fused(a: Val<Self>, b: Val<Self>, c: Val<Self>) -> Val<Self> {
        halfwise("fma.rn.f16x2", [a, b, c], fma_to_odd)
    }
}

impl Val<F16x2> {
    /// Two numbers, each rounded to nearest.
    pub fn pack(low: impl Into<Val<f32>>, high: impl Into<Val<f32>>) -> Self {
        let (low, high) = (low.into(), high.into());
        if target() == Target::Sm75 {
            return Self::from_halves(low.cast(), high.cast());
        }
        binary("cvt.rn.f16x2.f32", high, low, |high, low| F16x2([low, high].map(f16::from_f32)))
    }

    /// Two halves side by side.
    pub fn from_halves(low: Val<f16>, high: Val<f16>) -> Self {
        if let (Some(low), Some(high)) = (low.constant(), high.constant()) {
            return F16x2([low, high]).into();
        }
        let halves = [low.register(), high.register()];
        Self::defined_by(|pair| {
            emit("mov.b32", arguments![pair, &halves[..]], move |warp| {
                let (mut pairs, high) = (warp.read::<u32>(halves[0]), warp.read::<u32>(halves[1]));
                pairs.iter_mut().zip(high).for_each(|(low, high)| *low |= high << 16);
                warp.write(pair, pairs);
                Ok(())
            });
        })
    }

    /// The low half and the high half.
    pub fn halves(self) -> [Val<f16>; 2] {
        if let Some(F16x2(halves)) = self.constant() {
            return halves.map(Val::from);
        }
        let pair = self.register();
        let halves = [(); 2].map(|()| new_register(Class::B16));
        emit("mov.b32", arguments![&halves[..], pair], move |warp| {
            let (mut low, mut high) = ([0; LANES], [0; LANES]);
            for (lane, bits) in warp.read::<u32>(pair).into_iter().enumerate() {
                (low[lane], high[lane]) = (bits & 0xFFFF, bits >> 16);
            }
            warp.write(halves[0], low);
            warp.write(halves[1], high);
            Ok(())
        });
        halves.map(Val::in_register)
    }

    /// The half at the lower address.
    pub fn low(self) -> Val<f16> {
        self.halves()[0]
    }

    /// The half at the higher address.
    pub fn high(self) -> Val<f16> {
        self.halves()[1]
    }

    /// The low half in both places. Free as an operand of arithmetic.
    pub fn splat_low(self) -> Self {
        self.low().splat()
    }

    /// The high half in both places. Free as an operand of arithmetic.
    pub fn splat_high(self) -> Self {
        self.high().splat()
    }
}

impl Val<f16> {
    /// This half in both places of a pair.
    pub fn splat(self) -> Val<F16x2> {
        Val::from_halves(self, self)
    }
}
