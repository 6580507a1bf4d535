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

/// The divisor, if it is a constant that is unsigned and not zero.
fn unsigned_constant<T: Integer>(divisor: Val<T>) -> Option<u64> {
    divisor.constant().map(T::to_word).filter(|&word| word != 0 && T::KIND != Kind::I32)
}

/// Multiplies by the reciprocal of `divisor`, which is no power of two. The driver's compiler would
/// instead work the reciprocal out on the device, in some twenty instructions.
fn divide_by_constant(dividend: Val<u32>, divisor: u32) -> Val<u32> {
    let shift = divisor.ilog2();
    let scaled_one = 1u128 << (32 + shift);
    let reciprocal = scaled_one.div_ceil(divisor.into());
    if reciprocal * u128::from(divisor) - scaled_one <= 1 << shift {
        return dividend.mul_high(reciprocal as u32) >> shift;
    }
    // One more bit makes it exact. That 33rd bit adds the dividend, in halves so as not to overflow.
    let high = dividend.mul_high((2 * scaled_one).div_ceil(divisor.into()) as u32);
    (((dividend - high) >> 1) + high) >> shift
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
                match unsigned_constant(b) {
                    Some(divisor) if divisor.is_power_of_two() => a >> divisor.ilog2(),
                    Some(divisor) if Self::BITS == 32 => divide_by_constant(a.retype(), divisor as u32).retype(),
                    _ => binary(opcode::<Self>("div"), a, b, |a, b| a.checked_div(b).unwrap_or(!0)),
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
                match unsigned_constant(b) {
                    Some(divisor) if divisor.is_power_of_two() => a & (b - 1),
                    Some(_) => a - a / b * b,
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
