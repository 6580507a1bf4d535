//! Typed addresses in the device's memories.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::{Add, AddAssign};

use crate::instruction::Place;
use crate::isa::operators::Integer;
use crate::record::{Record, Source};
use crate::types::{Class, Value};
use crate::value::Val;

/// A [`Space`], as data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Global,
    Shared,
}

impl Memory {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Shared => "shared",
        }
    }
}

/// An address space: [`Global`] or [`Shared`].
pub trait Space: Copy + Debug + 'static {
    /// The integer that holds an address.
    type Bits: Integer;
    #[doc(hidden)]
    const MEMORY: Memory;
    #[doc(hidden)]
    fn source(start: Ptr<Self, u8>) -> Source;
}

/// The device's memory, with 64-bit addresses.
#[derive(Clone, Copy, Debug)]
pub enum Global {}

/// A block's memory, with 32-bit addresses.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

impl Space for Global {
    type Bits = u64;
    const MEMORY: Memory = Memory::Global;

    fn source(start: Ptr<Self, u8>) -> Source {
        Source::Global(start)
    }
}

impl Space for Shared {
    type Bits = u32;
    const MEMORY: Memory = Memory::Shared;

    fn source(start: Ptr<Self, u8>) -> Source {
        Source::Shared(start)
    }
}

/// The threads that an atomic access or a fence synchronises with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those of this block.
    Block,
    /// All on the device.
    Gpu,
}

impl Scope {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Block => "cta",
            Self::Gpu => "gpu",
        }
    }
}

/// What an atomic access orders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ordering {
    pub scope: Scope,
    pub acquire: bool,
    pub release: bool,
}

/// How accesses through a pointer are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Plain,
    ReadOnly,
    Atomic(Ordering),
}

/// The address of a `T` in each thread. `pointer + index` counts in elements.
///
/// A pointer also says how it is accessed, and hands that on to the pointers made from it:
/// `flag.acquire(Scope::Gpu).load()`, `(weights.read_only() + i).load_n::<4>()`.
#[derive(Debug)]
pub struct Ptr<S: Space, T> {
    address: Val<S::Bits>,
    pub(crate) mode: Mode,
    to: PhantomData<T>,
}

impl<S: Space, T> Clone for Ptr<S, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Space, T> Copy for Ptr<S, T> {}

impl<S: Space, T> Ptr<S, T> {
    /// The pointer with this address in bytes.
    pub fn from_address(address: Val<S::Bits>) -> Self {
        Self { address, mode: Mode::Plain, to: PhantomData }
    }

    /// Its address in bytes.
    pub fn address(self) -> Val<S::Bits> {
        self.address
    }

    /// The same address, pointing to another type.
    pub fn cast<U>(self) -> Ptr<S, U> {
        Ptr { address: self.address, mode: self.mode, to: PhantomData }
    }

    /// The pointer `bytes` further on.
    pub fn add_bytes(self, bytes: impl Offset) -> Self {
        Self { address: self.address + bytes.scaled::<S>(1), ..self }
    }

    /// Accesses are atomic among the threads of `scope`, element by element, and order nothing else.
    pub fn relaxed(self, scope: Scope) -> Self {
        self.atomic(Ordering { scope, acquire: false, release: false })
    }

    /// Reads are atomic, and see all that came before the release whose value they read.
    pub fn acquire(self, scope: Scope) -> Self {
        self.atomic(Ordering { scope, acquire: true, release: false })
    }

    /// Writes are atomic, and publish all that came before them.
    pub fn release(self, scope: Scope) -> Self {
        self.atomic(Ordering { scope, acquire: false, release: true })
    }

    /// Reads acquire and writes release.
    pub fn acquire_release(self, scope: Scope) -> Self {
        self.atomic(Ordering { scope, acquire: true, release: true })
    }

    fn atomic(self, ordering: Ordering) -> Self {
        Self { mode: Mode::Atomic(ordering), ..self }
    }

    /// The address as `[register+constant]`.
    pub(crate) fn place(self) -> Place {
        let Val { base, bits, .. } = self.address;
        let offset = match S::Bits::KIND.class() {
            Class::B64 => i32::try_from(bits as i64).ok(),
            _ => Some(bits as i32),
        };
        match base.zip(offset) {
            Some((base, offset_bytes)) => Place { base, offset_bytes },
            None => Place { base: self.address.register(), offset_bytes: 0 },
        }
    }
}

impl<T> Ptr<Global, T> {
    /// Loads go through the non-coherent cache, and the compiler may move them anywhere, even above
    /// a wait. Only for data that neither this launch nor one that overlaps it writes.
    pub fn read_only(self) -> Self {
        Self { mode: Mode::ReadOnly, ..self }
    }
}

/// What can be added to a pointer: an integer of the device or of the host.
///
/// A 32-bit index is widened before it is scaled, so it can reach past 4 GiB. Its constant part is
/// widened separately, so no step of the sum that made it may wrap around.
pub trait Offset: Copy {
    #[doc(hidden)]
    fn scaled<S: Space>(self, element_bytes: u32) -> Val<S::Bits>;
}

impl Offset for Val<u64> {
    fn scaled<S: Space>(self, element_bytes: u32) -> Val<S::Bits> {
        (self * u64::from(element_bytes)).cast()
    }
}

impl Offset for Val<u32> {
    fn scaled<S: Space>(self, element_bytes: u32) -> Val<S::Bits> {
        if S::MEMORY == Memory::Shared {
            return (self * element_bytes).retype();
        }
        // Subtracting a constant leaves a small negative addend. A large one could have either sign.
        let addend = self.bits as i32;
        if self.base.is_none() || addend.unsigned_abs() >= 1 << 30 {
            return self.mul_wide(element_bytes).retype();
        }
        let base = Self::from_parts(self.base, 0).mul_wide(element_bytes);
        (base + (i64::from(addend) * i64::from(element_bytes)) as u64).retype()
    }
}

macro_rules! host_offsets {
    ($($type:ty),*) => {$(
        impl Offset for $type {
            fn scaled<S: Space>(self, element_bytes: u32) -> Val<S::Bits> {
                Val::from(self as u64).scaled::<S>(element_bytes)
            }
        }
    )*};
}
host_offsets!(i32, u32, u64, usize);

impl<S: Space, T: Record, I: Offset> Add<I> for Ptr<S, T> {
    type Output = Self;

    fn add(self, index: I) -> Self {
        Self { address: self.address + index.scaled::<S>(T::BYTES as u32), ..self }
    }
}

impl<S: Space, T: Record, I: Offset> AddAssign<I> for Ptr<S, T> {
    fn add_assign(&mut self, index: I) {
        *self = *self + index;
    }
}
