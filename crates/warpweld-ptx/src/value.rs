//! Values that the device computes.

use std::marker::PhantomData;

use crate::builder::new_register;
use crate::instruction::{Operand, Register};
use crate::isa::{integer, variable};
use crate::types::{Kind, Scalar, Value};

/// An immutable value in each thread. Operators work on it, with a plain number on either side.
///
/// Constants fold, and an integer stays "a register plus a constant" for as long as it can, so the
/// addresses of an unrolled loop share one register.
#[derive(Clone, Copy, Debug)]
pub struct Val<T> {
    pub(crate) base: Option<Register>,
    /// The value's bits if it has no base; otherwise an addend, which only integers have.
    pub(crate) bits: u64,
    of: PhantomData<T>,
}

impl<T: Value> Val<T> {
    pub(crate) fn from_parts(base: Option<Register>, bits: u64) -> Self {
        Self { base, bits, of: PhantomData }
    }

    pub(crate) fn in_register(register: Register) -> Self {
        Self::from_parts(Some(register), 0)
    }

    /// A value in a new register, which `define` must emit the instruction for.
    pub(crate) fn defined_by(define: impl FnOnce(Register)) -> Self {
        let register = new_register(T::KIND.class());
        define(register);
        Self::in_register(register)
    }

    /// The value, if it is known while the kernel is built.
    pub fn constant(self) -> Option<T> {
        self.base.is_none().then(|| T::from_word(self.bits))
    }

    /// The value as a register or an immediate of any type, which only `mov` accepts.
    pub(crate) fn source(self) -> Operand {
        match self.base {
            None => Operand::Constant(self.bits, T::KIND),
            Some(base) if self.bits == 0 => base.into(),
            Some(base) => integer::add_constant(base, self.bits, T::KIND).into(),
        }
    }

    /// The value as arithmetic accepts it: PTX has no immediates for predicates or halves.
    pub(crate) fn operand(self) -> Operand {
        match T::KIND {
            Kind::Bool | Kind::F16 | Kind::Bf16 | Kind::F16x2 => self.register().into(),
            _ => self.source(),
        }
    }

    pub(crate) fn register(self) -> Register {
        match self.source() {
            Operand::Register(register) => register,
            constant => variable::copy_of(constant, T::KIND),
        }
    }

    /// The same register or constant, under another type.
    pub(crate) fn retype<U: Value>(self) -> Val<U> {
        match self.base {
            Some(_) if T::KIND != U::KIND => Val::in_register(self.register()),
            base => Val::from_parts(base, self.bits),
        }
    }
}

impl<T: Scalar> Val<T> {
    /// The same bits as another type of the same size. Costs nothing.
    pub fn bitcast<U: Scalar>(self) -> Val<U> {
        assert_eq!(
            T::BYTES,
            U::BYTES,
            "a bitcast from {:?} to {:?} changes size",
            T::KIND,
            U::KIND
        );
        self.retype()
    }
}

impl<T: Value> From<T> for Val<T> {
    fn from(constant: T) -> Self {
        Self::from_parts(None, constant.to_word())
    }
}

impl<T: Value> Default for Val<T> {
    /// Zero.
    fn default() -> Self {
        T::default().into()
    }
}
