//! Integer arithmetic, which keeps constant addends out of the registers.

use super::lanewise::{binary, unary};
use super::operators::{Arithmetic, Integer, Number};
use crate::instruction::Register;
use crate::types::{Class, Kind, Value};
use crate::value::Val;

/// A value's register part and its constant part.
fn split<T: Integer>(value: Val<T>) -> (Val<T>, T) {
    (Val::from_parts(value.base, 0), T::from_word(value.bits))
}

fn opcode<T: Value>(name: &str) -> String {
    format!("{name}.{}", T::KIND.suffix())
}

/// The exponent, if `divisor` is an unsigned constant power of two.
fn power_of_two<T: Integer>(divisor: Val<T>) -> Option<u32> {
    let word = divisor.constant()?.to_word();
    (T::KIND != Kind::I32 && word.is_power_of_two()).then(|| word.ilog2())
}

/// Adds a value's constant part to its register, for an instruction that needs the whole.
pub(crate) fn add_constant(base: Register, addend: u64, kind: Kind) -> Register {
    match kind.class() {
        Class::B64 => {
            binary("add.u64", Val::in_register(base), addend.into(), u64::wrapping_add).register()
        }
        _ => binary("add.u32", Val::in_register(base), (addend as u32).into(), u32::wrapping_add)
            .register(),
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Arithmetic for $type {
            fn sum(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                let ((a, a_addend), (b, b_addend)) = (split(a), split(b));
                let base = match (a.base, b.base) {
                    (Some(_), Some(_)) => binary(opcode::<Self>("add"), a, b, Self::wrapping_add).base,
                    (a, b) => a.or(b),
                };
                Val::from_parts(base, a_addend.wrapping_add(b_addend).to_word())
            }

            fn difference(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                match b.constant() {
                    Some(b) => a + b.wrapping_neg(),
                    None => binary(opcode::<Self>("sub"), a, b, Self::wrapping_sub),
                }
            }

            fn product(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                let multiply = |a, b| binary(opcode::<Self>("mul.lo"), a, b, Self::wrapping_mul);
                let (a, b) = if a.base.is_none() { (b, a) } else { (a, b) };
                match (split(a), b.constant()) {
                    (_, None) => multiply(a, b),
                    (_, Some(0)) => b,
                    (_, Some(1)) => a,
                    ((base, addend), Some(factor)) => multiply(base, b) + addend.wrapping_mul(factor),
                }
            }

            fn negation(a: Val<Self>) -> Val<Self> {
                Val::default() - a
            }

            fn fused(a: Val<Self>, b: Val<Self>, c: Val<Self>) -> Val<Self> {
                a * b + c
            }
        }

        // PTX leaves division by zero unspecified. All ones is as good as poison.
        impl Number for $type {
            fn quotient(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                match power_of_two(b) {
                    Some(exponent) => a >> exponent,
                    None => binary(opcode::<Self>("div"), a, b, |a, b| a.checked_div(b).unwrap_or(!0)),
                }
            }

            fn least(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(opcode::<Self>("min"), a, b, Self::min)
            }

            fn greatest(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(opcode::<Self>("max"), a, b, Self::max)
            }
        }

        impl Integer for $type {
            fn remainder(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                match power_of_two(b) {
                    Some(_) => a & (b - 1),
                    None => binary(opcode::<Self>("rem"), a, b, |a, b| a.checked_rem(b).unwrap_or(!0)),
                }
            }

            fn shifted_left(a: Val<Self>, bits: Val<u32>) -> Val<Self> {
                match bits.constant() {
                    Some(bits) => a * Self::unbounded_shl(1, bits),
                    None => binary(format!("shl.b{}", Self::BITS), a, bits, Self::unbounded_shl),
                }
            }

            fn shifted_right(a: Val<Self>, bits: Val<u32>) -> Val<Self> {
                match bits.constant() {
                    Some(0) => a,
                    _ => binary(opcode::<Self>("shr"), a, bits, Self::unbounded_shr),
                }
            }
        }
    )*};
}
integers!(u32, i32, u64);

impl Val<u32> {
    /// The whole 64-bit product.
    pub fn mul_wide(self, other: impl Into<Self>) -> Val<u64> {
        binary("mul.wide.u32", self, other.into(), |a, b| u64::from(a) * u64::from(b))
    }

    /// The high 32 bits of the product.
    pub fn mul_high(self, other: impl Into<Self>) -> Self {
        binary("mul.hi.u32", self, other.into(), |a, b| {
            ((u64::from(a) * u64::from(b)) >> 32) as u32
        })
    }

    /// The quotient, rounded up.
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + divisor - 1) / divisor
    }
}

impl Val<i32> {
    /// The magnitude.
    pub fn abs(self) -> Self {
        unary("abs.s32", self, i32::wrapping_abs)
    }
}
