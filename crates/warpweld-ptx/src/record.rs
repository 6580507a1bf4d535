//! Data that the host writes and a kernel reads.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Add;

use crate::isa::memory::load_parameter;
use crate::pointer::{Global, Ptr, Shared, Space};
use crate::types::Scalar;
use crate::value::Val;

/// A type with a layout in the device's memory (that of C): a scalar, an [`Address`], a
/// [`record!`](crate::record!), or an array of these.
pub trait Record: Copy + 'static {
    /// What a kernel sees of it.
    type Traced: Copy;
    /// Its size, padding included.
    const BYTES: usize;
    /// Its alignment.
    const ALIGN_BYTES: usize;

    /// The value whose bytes are all zero.
    fn zeroed() -> Self;

    /// Writes it at the start of `bytes`, leaving the padding alone.
    fn write_to(&self, bytes: &mut [u8]);

    /// Emits the loads of all its fields. The driver's compiler drops those that go unused.
    #[doc(hidden)]
    fn trace(source: Source) -> Self::Traced;

    /// Its bytes, as a kernel's parameter or a table's row.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; Self::BYTES];
        self.write_to(&mut bytes);
        bytes
    }
}

/// The traced form of a [`Record`].
pub trait Twin: Copy {
    /// The record that the host fills in.
    type Host: Record<Traced = Self>;
}

impl<T: Scalar> Twin for Val<T> {
    type Host = T;
}

impl<T: 'static> Twin for Ptr<Global, T> {
    type Host = Address<T>;
}

impl<T: Twin, const N: usize> Twin for [T; N] {
    type Host = [T::Host; N];
}

/// Which form the fields of a [`record!`](crate::record!) take.
pub trait Side: Copy {
    /// The type of a field declared as `T`.
    type Of<T: Record>: Copy;
}

/// Fields are plain numbers and [`Address`]es.
#[derive(Clone, Copy, Debug)]
pub enum Host {}

/// Fields are [`Val`]s and [`Ptr`]s.
#[derive(Clone, Copy, Debug)]
pub enum Traced {}

impl Side for Host {
    type Of<T: Record> = T;
}

impl Side for Traced {
    type Of<T: Record> = T::Traced;
}

/// Where a kernel reads a record from.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Source {
    Parameter { offset_bytes: usize },
    Global(Ptr<Global, u8>),
    Shared(Ptr<Shared, u8>),
}

impl Source {
    pub(crate) const PARAMETER: Self = Self::Parameter { offset_bytes: 0 };

    pub fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Parameter { offset_bytes } => {
                Self::Parameter { offset_bytes: offset_bytes + bytes }
            }
            Self::Global(start) => Self::Global(start + bytes),
            Self::Shared(start) => Self::Shared(start + bytes),
        }
    }

    #[track_caller]
    pub(crate) fn load<T: Scalar>(self) -> Val<T> {
        match self {
            Self::Parameter { offset_bytes } => load_parameter(offset_bytes),
            Self::Global(start) => start.cast().load_n::<1>()[0],
            Self::Shared(start) => start.cast().load_n::<1>()[0],
        }
    }
}

impl<S: Space, T: Record> Ptr<S, T> {
    /// Loads what it points to: a scalar as a [`Val`], a record as its traced twin.
    #[track_caller]
    pub fn load(self) -> T::Traced {
        T::trace(S::source(self.cast()))
    }
}

/// Places fields one after another, as C does.
#[doc(hidden)]
pub struct Layout {
    end_bytes: usize,
    pub align_bytes: usize,
}

impl Layout {
    pub const EMPTY: Self = Self { end_bytes: 0, align_bytes: 1 };

    /// Adds a field, and gives its offset.
    pub const fn push<T: Record>(&mut self) -> usize {
        let offset = self.end_bytes.next_multiple_of(T::ALIGN_BYTES);
        self.end_bytes = offset + T::BYTES;
        if T::ALIGN_BYTES > self.align_bytes {
            self.align_bytes = T::ALIGN_BYTES;
        }
        offset
    }

    pub const fn bytes(&self) -> usize {
        self.end_bytes.next_multiple_of(self.align_bytes)
    }
}

/// Declares a struct once for both sides: `Name` is what the host fills in, and `Name<Traced>` is what a
/// kernel sees, as its parameter or by [loading](Ptr::load) it. Each field is a [`Record`], and is as
/// visible as the struct.
///
/// ```
/// # use warpweld_ptx::prelude::*;
/// record! {
///     pub struct Rows { data: Address<f32>, len: u32 }
///     pub struct Sum { inputs: [Rows; 2], scale: f32 }
/// }
/// assert_eq!(Sum { scale: 0.5, ..Default::default() }.to_bytes().len(), 40);
/// ```
#[macro_export]
macro_rules! record {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        $visibility struct $name<S: $crate::Side = $crate::Host> {
            $($(#[$field_attribute])* $visibility $field: S::Of<$type>,)+
        }

        const _: () = {
            use $crate::{Layout, Record};

            const LAYOUT: Layout = {
                let mut layout = Layout::EMPTY;
                $(layout.push::<$type>();)+
                layout
            };

            impl Record for $name {
                type Traced = $name<$crate::Traced>;
                const BYTES: usize = LAYOUT.bytes();
                const ALIGN_BYTES: usize = LAYOUT.align_bytes;

                fn zeroed() -> Self {
                    Self { $($field: <$type as Record>::zeroed()),+ }
                }

                fn write_to(&self, bytes: &mut [u8]) {
                    let mut layout = Layout::EMPTY;
                    $(Record::write_to(&self.$field, &mut bytes[layout.push::<$type>()..]);)+
                }

                #[track_caller]
                fn trace(source: $crate::Source) -> Self::Traced {
                    let mut layout = Layout::EMPTY;
                    $name { $($field: <$type as Record>::trace(source.skip(layout.push::<$type>()))),+ }
                }
            }

            impl $crate::Twin for $name<$crate::Traced> {
                type Host = $name;
            }

            impl Default for $name {
                fn default() -> Self {
                    Record::zeroed()
                }
            }

            impl ::std::fmt::Debug for $name {
                fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                    f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field))+.finish()
                }
            }
        };
    )+};
}

impl<T: Record, const N: usize> Record for [T; N] {
    type Traced = [T::Traced; N];
    const BYTES: usize = N * T::BYTES;
    const ALIGN_BYTES: usize = T::ALIGN_BYTES;

    fn zeroed() -> Self {
        [T::zeroed(); N]
    }

    fn write_to(&self, bytes: &mut [u8]) {
        for (index, element) in self.iter().enumerate() {
            element.write_to(&mut bytes[index * T::BYTES..]);
        }
    }

    fn trace(source: Source) -> Self::Traced {
        std::array::from_fn(|index| T::trace(source.skip(index * T::BYTES)))
    }
}

/// The host's handle on a `T` in global memory. `address + count` counts in elements. The default is null.
pub struct Address<T>(u64, PhantomData<fn() -> T>);

impl<T> Address<T> {
    /// The `T` at this device address.
    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The device address.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The same address, pointing to another type.
    pub const fn cast<U>(self) -> Address<U> {
        Address::new(self.0)
    }
}

impl<T: Record> Add<usize> for Address<T> {
    type Output = Self;

    fn add(self, count: usize) -> Self {
        Self::new(self.0 + count as u64 * T::BYTES as u64)
    }
}

impl<T: 'static> Record for Address<T> {
    type Traced = Ptr<Global, T>;
    const BYTES: usize = u64::BYTES;
    const ALIGN_BYTES: usize = u64::ALIGN_BYTES;

    fn zeroed() -> Self {
        Self::default()
    }

    fn write_to(&self, bytes: &mut [u8]) {
        self.0.write_to(bytes);
    }

    #[track_caller]
    fn trace(source: Source) -> Self::Traced {
        Ptr::from_address(source.load())
    }
}

// Deriving these would demand the same traits of `T`.

impl<T> Clone for Address<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Address<T> {}

impl<T> Default for Address<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T> PartialEq for Address<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Address<T> {}

impl<T> fmt::Debug for Address<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
