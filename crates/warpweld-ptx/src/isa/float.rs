//! Floating-point arithmetic.

use super::lanewise::{binary, ternary, unary};
use super::operators::{Arithmetic, Number};
use crate::value::Val;

macro_rules! floats {
    ($($type:ident),*) => {$(
        impl Arithmetic for $type {
            fn sum(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(concat!("add.rn.", stringify!($type)), a, b, |a, b| a + b)
            }

            fn difference(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(concat!("sub.rn.", stringify!($type)), a, b, |a, b| a - b)
            }

            fn product(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                match (a.constant(), b.constant()) {
                    (Some(1.0), _) => b,
                    (_, Some(1.0)) => a,
                    _ => binary(concat!("mul.rn.", stringify!($type)), a, b, |a, b| a * b),
                }
            }

            fn negation(a: Val<Self>) -> Val<Self> {
                unary(concat!("neg.", stringify!($type)), a, |a| -a)
            }

            fn fused(a: Val<Self>, b: Val<Self>, c: Val<Self>) -> Val<Self> {
                ternary(concat!("fma.rn.", stringify!($type)), a, b, c, Self::mul_add)
            }
        }

        impl Number for $type {
            fn quotient(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(concat!("div.rn.", stringify!($type)), a, b, |a, b| a / b)
            }

            fn least(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(concat!("min.", stringify!($type)), a, b, Self::min)
            }

            fn greatest(a: Val<Self>, b: Val<Self>) -> Val<Self> {
                binary(concat!("max.", stringify!($type)), a, b, Self::max)
            }
        }

        impl Val<$type> {
            /// The magnitude.
            pub fn abs(self) -> Self {
                unary(concat!("abs.", stringify!($type)), self, $type::abs)
            }

            /// The square root, correctly rounded.
            pub fn sqrt(self) -> Self {
                unary(concat!("sqrt.rn.", stringify!($type)), self, $type::sqrt)
            }

            /// The nearest integer; of two, the even one.
            pub fn round(self) -> Self {
                let opcode = concat!("cvt.rni.", stringify!($type), ".", stringify!($type));
                unary(opcode, self, $type::round_ties_even)
            }
        }
    )*};
}
floats!(f32, f64);

/// The special-function unit's approximations. They read and write subnormal numbers as zero. The
/// simulator gives the host's more exact results, so the last bit or two differ from a GPU's.
impl Val<f32> {
    /// 2 to this power.
    pub fn exp2_approx(self) -> Self {
        self.approximate("ex2", f32::exp2)
    }

    /// The logarithm to base 2.
    pub fn log2_approx(self) -> Self {
        self.approximate("lg2", f32::log2)
    }

    /// The reciprocal.
    pub fn recip_approx(self) -> Self {
        self.approximate("rcp", f32::recip)
    }

    /// The reciprocal of the square root.
    pub fn rsqrt_approx(self) -> Self {
        self.approximate("rsqrt", |x| x.sqrt().recip())
    }

    /// The sine. Reduce the angle to ±π first: the error grows with it.
    pub fn sin_approx(self) -> Self {
        self.approximate("sin", |x| coarse_angle(x).sin() as f32)
    }

    /// The cosine. Reduce the angle to ±π first: the error grows with it.
    pub fn cos_approx(self) -> Self {
        self.approximate("cos", |x| coarse_angle(x).cos() as f32)
    }

    fn approximate(
        self,
        name: &str,
        function: impl Fn(f32) -> f32 + Send + Sync + 'static,
    ) -> Self {
        let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
        unary(format!("{name}.approx.ftz.f32"), self, move |x| flush(function(flush(x))))
    }
}

/// The hardware turns radians into revolutions in single precision, which is what spoils large angles.
fn coarse_angle(radians: f32) -> f64 {
    f64::from(radians * std::f32::consts::TAU.recip()) * std::f64::consts::TAU
}
