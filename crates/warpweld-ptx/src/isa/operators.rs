//! Rust's operators on values, and the traits that say which types have them.

use std::ops;

use crate::types::{F16x2, Scalar, Value};
use crate::value::Val;

/// A type with `+`, `-`, `*` and [`fma`](Val::fma): the [`Number`]s and [`F16x2`].
///
/// Integers wrap. Floats round to nearest at each operator: a product and a sum fuse only in `fma`, so
/// a stage gives the same bits in whichever kernel it is compiled.
pub trait Arithmetic: Scalar {
    #[doc(hidden)]
    fn sum(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn difference(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn product(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn negation(a: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn fused(a: Val<Self>, b: Val<Self>, c: Val<Self>) -> Val<Self>;
}

/// A type that also has exact `/` and an order: the [`Integer`]s, `f32` and `f64`.
pub trait Number: Arithmetic + PartialOrd {
    #[doc(hidden)]
    fn quotient(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn least(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn greatest(a: Val<Self>, b: Val<Self>) -> Val<Self>;
}

/// A type with `&`, `|`, `^` and `!`: the [`Integer`]s and `bool`.
pub trait Bitwise: Value {}

/// A type that also has `%` and shifts: `u32`, `i32` and `u64`. Shifting by the width or more shifts
/// every bit out.
pub trait Integer: Number + Bitwise {
    #[doc(hidden)]
    fn remainder(a: Val<Self>, b: Val<Self>) -> Val<Self>;
    #[doc(hidden)]
    fn shifted_left(a: Val<Self>, bits: Val<u32>) -> Val<Self>;
    #[doc(hidden)]
    fn shifted_right(a: Val<Self>, bits: Val<u32>) -> Val<Self>;
}

impl<T: Arithmetic> Val<T> {
    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: impl Into<Self>, addend: impl Into<Self>) -> Self {
        T::fused(self, factor.into(), addend.into())
    }
}

impl<T: Number> Val<T> {
    /// The smaller of the two. If one is NaN, the other.
    pub fn min(self, other: impl Into<Self>) -> Self {
        T::least(self, other.into())
    }

    /// The larger of the two. If one is NaN, the other.
    pub fn max(self, other: impl Into<Self>) -> Self {
        T::greatest(self, other.into())
    }
}

impl<T: Arithmetic> ops::Neg for Val<T> {
    type Output = Self;

    fn neg(self) -> Self {
        T::negation(self)
    }
}

/// An operator, its assigning form, and its form with a plain number on the left.
macro_rules! operator {
    ($trait:ident::$method:ident, $assign_trait:ident::$assign:ident, $bound:ident, $function:path, $($left:ty),+) => {
        operator!(@ $trait::$method, $assign_trait::$assign, $bound, $function, T);
        $(operator!(@ $trait::$method, $left, $left);)+
    };
    (shift $trait:ident::$method:ident, $assign_trait:ident::$assign:ident, $function:path) => {
        operator!(@ $trait::$method, $assign_trait::$assign, Integer, $function, u32);
        operator!(@ $trait::$method, u32, u32);
    };
    (@ $trait:ident::$method:ident, $assign_trait:ident::$assign:ident, $bound:ident, $function:path, $right:ty) => {
        impl<T: $bound, R: Into<Val<$right>>> ops::$trait<R> for Val<T> {
            type Output = Self;

            fn $method(self, right: R) -> Self {
                $function(self, right.into())
            }
        }

        impl<T: $bound, R: Into<Val<$right>>> ops::$assign_trait<R> for Val<T> {
            fn $assign(&mut self, right: R) {
                *self = $function(*self, right.into());
            }
        }
    };
    (@ $trait:ident::$method:ident, $left:ty, $right:ty) => {
        impl ops::$trait<Val<$right>> for $left {
            type Output = Val<$left>;

            fn $method(self, right: Val<$right>) -> Val<$left> {
                ops::$trait::$method(Val::from(self), right)
            }
        }
    };
}

operator!(Add::add, AddAssign::add_assign, Arithmetic, T::sum, u32, i32, u64, f32, f64, F16x2);
operator!(
    Sub::sub,
    SubAssign::sub_assign,
    Arithmetic,
    T::difference,
    u32,
    i32,
    u64,
    f32,
    f64,
    F16x2
);
operator!(Mul::mul, MulAssign::mul_assign, Arithmetic, T::product, u32, i32, u64, f32, f64, F16x2);
operator!(Div::div, DivAssign::div_assign, Number, T::quotient, u32, i32, u64, f32, f64);
operator!(Rem::rem, RemAssign::rem_assign, Integer, T::remainder, u32, i32, u64);
operator!(
    BitAnd::bitand,
    BitAndAssign::bitand_assign,
    Bitwise,
    super::logic::and,
    u32,
    i32,
    u64,
    bool
);
operator!(BitOr::bitor, BitOrAssign::bitor_assign, Bitwise, super::logic::or, u32, i32, u64, bool);
operator!(
    BitXor::bitxor,
    BitXorAssign::bitxor_assign,
    Bitwise,
    super::logic::xor,
    u32,
    i32,
    u64,
    bool
);
operator!(shift Shl::shl, ShlAssign::shl_assign, T::shifted_left);
operator!(shift Shr::shr, ShrAssign::shr_assign, T::shifted_right);
