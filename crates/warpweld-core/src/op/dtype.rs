//! The types of a tensor's elements.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use crate::{Error, Result};

/// The type of a tensor's elements. Half types are computed with as f32, and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
    /// IEEE double precision.
    F64,
    /// Positions, pages and token ids.
    U32,
}

/// A Rust type that a tensor can hold.
pub trait Element: Pod + Send + Sync {
    /// The type, as data.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($dtype:ident: $type:ident from $round:expr,)*) => {
        $(impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        })*

        impl DType {
            const ALL: &[Self] = &[$(Self::$dtype),*];

            /// Its name in Rust.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$dtype => stringify!($type),)* }
            }

            /// The bytes in one element.
            pub const fn bytes(self) -> usize {
                match self { $(Self::$dtype => size_of::<$type>(),)* }
            }

            /// The value of one element's bytes.
            pub(super) fn decode(self, bytes: &[u8]) -> f64 {
                match self { $(Self::$dtype => pod_read_unaligned::<$type>(bytes).into(),)* }
            }

            /// The bytes of the elements nearest to `values`.
            pub fn encode(self, values: &[f64]) -> Vec<u8> {
                let mut bytes = Vec::with_capacity(values.len() * self.bytes());
                for &value in values {
                    match self { $(Self::$dtype => bytes.extend(bytes_of(&$round(value))),)* }
                }
                bytes
            }
        }
    };
}

elements! {
    F32: f32 from |value| value as f32,
    F16: f16 from f16::from_f64,
    BF16: bf16 from bf16::from_f64,
    F64: f64 from f64::from,
    U32: u32 from |value| value as u32,
}

impl DType {
    /// The types that every op takes.
    pub const COMMON: &[Self] = &[Self::F32, Self::F16, Self::BF16];
    /// Those and f64.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::BF16, Self::F64];
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name));
        let unknown = || format!("{name:?} is not f32, f16, bf16, f64 or u32");
        found.copied().ok_or_else(|| Error::invalid("dtype", unknown()))
    }
}
