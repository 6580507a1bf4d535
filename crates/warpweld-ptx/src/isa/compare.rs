//! Comparing and choosing.

use super::lanewise::{binary, ternary};
use super::operators::Number;
use crate::types::{Kind, Value};
use crate::value::Val;

/// Comparisons. As in Rust, only `ne` holds of a NaN.
impl<T: Number> Val<T> {
    /// `self == other`
    pub fn eq(self, other: impl Into<Self>) -> Val<bool> {
        self.compare("eq", other.into(), |a, b| a == b)
    }

    /// `self != other`
    pub fn ne(self, other: impl Into<Self>) -> Val<bool> {
        let name = if matches!(T::KIND, Kind::F32 | Kind::F64) { "neu" } else { "ne" };
        self.compare(name, other.into(), |a, b| a != b)
    }

    /// `self < other`
    pub fn lt(self, other: impl Into<Self>) -> Val<bool> {
        self.compare("lt", other.into(), |a, b| a < b)
    }

    /// `self <= other`
    pub fn le(self, other: impl Into<Self>) -> Val<bool> {
        self.compare("le", other.into(), |a, b| a <= b)
    }

    /// `self > other`
    pub fn gt(self, other: impl Into<Self>) -> Val<bool> {
        other.into().lt(self)
    }

    /// `self >= other`
    pub fn ge(self, other: impl Into<Self>) -> Val<bool> {
        other.into().le(self)
    }

    fn compare(
        self,
        name: &str,
        other: Self,
        holds: impl Fn(T, T) -> bool + Send + Sync + 'static,
    ) -> Val<bool> {
        binary(format!("setp.{name}.{}", T::KIND.suffix()), self, other, holds)
    }
}

/// `yes` where `condition` holds and `no` elsewhere, without a branch.
pub fn select<T: Value>(
    condition: impl Into<Val<bool>>,
    yes: impl Into<Val<T>>,
    no: impl Into<Val<T>>,
) -> Val<T> {
    let (condition, yes, no) = (condition.into(), yes.into(), no.into());
    match condition.constant() {
        Some(true) => yes,
        Some(false) => no,
        None if T::KIND == Kind::Bool => {
            ((condition & yes.retype()) | (!condition & no.retype())).retype()
        }
        None => {
            let opcode = format!("selp.{}", T::KIND.move_suffix());
            ternary(opcode, yes, no, condition, |yes, no, holds| if holds { yes } else { no })
        }
    }
}
