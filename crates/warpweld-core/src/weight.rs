//! Weights as files store them.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::block::{self, BlockFormat, Coded, Quantiser};
use crate::op::{DType, Element};
use crate::{Error, Result, ensure};

/// A model's weights by name.
pub type Weights = BTreeMap<String, Weight>;

/// A floating-point type that weights are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
}

impl Float {
    /// The bytes in one value.
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }

    /// The little-endian value at the start of `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        }
    }

    /// Appends `value`, rounded to this type.
    pub fn write(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(value.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::BF16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }
}

/// How a [`WeightType`] stores values.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    /// One float a value.
    Dense(Float),
    /// Quantised blocks along each row.
    Blocks(&'static BlockFormat),
    /// Blocks whose bits index a code book, or are digits in base three.
    Coded(&'static Coded),
}

macro_rules! weight_types {
    (
        $($name:ident = $ggml_id:literal => $encoding:expr,)*
        [coded: $($coded:ident = $coded_id:literal),*]
        [carriers: $($carrier:ident = $id:literal),*]
    ) => {
        /// A type that weights may have, under its GGUF name if it has one.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum WeightType {
            $(#[doc = concat!("GGUF's type ", $ggml_id, ".")] $name = $ggml_id,)*
            $(#[doc = concat!("GGUF's type ", $coded_id, ", which is [`Coded`].")] $coded = $coded_id,)*
            $(#[doc = "A carrier of [`Coded`] types, which no file has."] $carrier = $id,)*
        }

        impl WeightType {
            /// Every type.
            pub const ALL: [Self; Self::IN_FILES.len() + [$($id),*].len()] =
                [$(Self::$name,)* $(Self::$coded,)* $(Self::$carrier),*];

            /// The types that files have.
            pub const IN_FILES: [Self; [$($ggml_id,)* $($coded_id),*].len()] =
                [$(Self::$name,)* $(Self::$coded),*];

            /// The types that are not [`Coded`]: those that can be made, and that a GPU runs as stored.
            pub const DESCRIBED: [Self; [$($ggml_id,)* $($id),*].len()] =
                [$(Self::$name,)* $(Self::$carrier),*];

            /// How values of this type are stored.
            pub const fn encoding(self) -> Encoding {
                match self {
                    $(Self::$name => $encoding,)*
                    $(Self::$coded => Encoding::Coded(&block::$coded),)*
                    $(Self::$carrier => Encoding::Blocks(&block::$carrier),)*
                }
            }
        }
    };
}

weight_types! {
    F32 = 0 => Encoding::Dense(Float::F32),
    F16 = 1 => Encoding::Dense(Float::F16),
    BF16 = 30 => Encoding::Dense(Float::BF16),
    Q8_0 = 8 => Encoding::Blocks(&block::Q8_0),
    Q4_0 = 2 => Encoding::Blocks(&block::Q4_0),
    Q5_0 = 6 => Encoding::Blocks(&block::Q5_0),
    Q4_K = 12 => Encoding::Blocks(&block::Q4_K),
    Q5_K = 13 => Encoding::Blocks(&block::Q5_K),
    Q6_K = 14 => Encoding::Blocks(&block::Q6_K),
    Q4_1 = 3 => Encoding::Blocks(&block::Q4_1),
    Q5_1 = 7 => Encoding::Blocks(&block::Q5_1),
    Q2_K = 10 => Encoding::Blocks(&block::Q2_K),
    Q3_K = 11 => Encoding::Blocks(&block::Q3_K),
    IQ4_NL = 20 => Encoding::Blocks(&block::IQ4_NL),
    IQ4_XS = 23 => Encoding::Blocks(&block::IQ4_XS),
    MXFP4 = 39 => Encoding::Blocks(&block::MXFP4),
    [coded:
        IQ1_S = 19, IQ1_M = 29, IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21,
        TQ1_0 = 34, TQ2_0 = 35
    ]
    [carriers: BOOK2 = 1000, BOOK3_XXS = 1001, BOOK3_S = 1002]
}

impl WeightType {
    /// The number that stands for this type in a GGUF file. A carrier's stands for nothing.
    pub const fn ggml_id(self) -> u32 {
        self as u32
    }

    /// The type that `id` stands for in a GGUF file, if it is supported.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::IN_FILES.into_iter().find(|ty| ty.ggml_id() == id)
    }

    /// The values in a block; 1 for a float type.
    pub const fn block_values(self) -> usize {
        match self.encoding() {
            Encoding::Dense(_) => 1,
            Encoding::Blocks(format) => format.values,
            Encoding::Coded(_) => Coded::VALUES,
        }
    }

    /// The bytes in a block.
    pub const fn block_bytes(self) -> usize {
        match self.encoding() {
            Encoding::Dense(float) => float.bytes(),
            Encoding::Blocks(format) => format.bytes,
            Encoding::Coded(coded) => coded.bytes,
        }
    }

    /// The type that holds the same values and is not [`Coded`], which may be this one.
    pub const fn carrier(self) -> Self {
        if let Encoding::Coded(coded) = self.encoding() { coded.carrier } else { self }
    }

    /// The bytes in a row, unless `columns` is no whole number of blocks or the size overflows.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        let whole = columns.is_multiple_of(self.block_values());
        (columns / self.block_values()).checked_mul(self.block_bytes()).filter(|_| whole)
    }

    /// Decodes whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let blocks = bytes.chunks_exact(self.block_bytes());
        let blocks = blocks.zip(values.chunks_exact_mut(self.block_values()));
        match self.encoding() {
            Encoding::Dense(float) => {
                blocks.for_each(|(block, values)| values[0] = float.read(block))
            }
            Encoding::Blocks(format) => {
                blocks.for_each(|(block, values)| format.decode(block, values))
            }
            Encoding::Coded(coded) => {
                blocks.for_each(|(block, values)| coded.decode(block, values))
            }
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A matrix with one row for each output, as a file stores it. A vector is one row.
///
/// Cloning is cheap: the bytes are shared, and usually lie in a mapped file.
#[derive(Clone)]
pub struct Weight {
    ty: WeightType,
    rows: usize,
    columns: usize,
    bytes: Bytes,
}

impl Weight {
    /// Checks that `bytes` hold exactly `rows` rows of `columns` values.
    pub fn new(ty: WeightType, rows: usize, columns: usize, bytes: Bytes) -> Result<Self> {
        let block = ty.block_values();
        ensure!(
            columns.is_multiple_of(block),
            "weight",
            "a {ty} row is a multiple of {block} values, not {columns}"
        );
        ensure!(
            ty.row_bytes(columns).and_then(|row| row.checked_mul(rows)) == Some(bytes.len()),
            "weight",
            "{} bytes are not {rows} rows of {columns} {ty} values",
            bytes.len()
        );
        Ok(Self { ty, rows, columns, bytes })
    }

    /// An f32 vector.
    pub fn vector(values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { ty: WeightType::F32, rows: 1, columns: values.len(), bytes }
    }

    /// A dense matrix of `rows` rows of f32, f16 or bf16 values.
    pub fn dense<T: Element>(values: &[T], rows: usize, columns: usize) -> Result<Self> {
        let ty = match T::DTYPE {
            DType::F32 => WeightType::F32,
            DType::F16 => WeightType::F16,
            DType::BF16 => WeightType::BF16,
            other => return Err(Error::invalid("weight", format!("it cannot be {other}"))),
        };
        Self::new(ty, rows, columns, Bytes::copy_from_slice(bytemuck::cast_slice(values)))
    }

    /// A dense matrix with its rows as columns: `[N, K]` from weights that were stored as `[K, N]`.
    pub fn transposed(&self) -> Result<Self> {
        let Self { ty, rows, columns, .. } = *self;
        ensure!(ty.block_values() == 1, "weight", "{ty} blocks cannot be transposed");
        let size = ty.block_bytes();
        let mut bytes = vec![0; self.bytes.len()];
        bytes.par_chunks_mut((rows * size).max(1)).enumerate().for_each(|(column, new_row)| {
            let old_rows = self.bytes.chunks_exact(columns * size);
            for (value, row) in new_row.chunks_exact_mut(size).zip(old_rows) {
                value.copy_from_slice(&row[column * size..][..size]);
            }
        });
        crate::mapping::release(&self.bytes);
        Self::new(ty, columns, rows, bytes.into())
    }

    /// The nearest weight of type `ty`, worked out on all cores.
    ///
    /// It fails if the type is [`Coded`], if a row is no whole number of blocks, or if blocks cannot
    /// hold a value: one that is not finite, or too large for their unit.
    pub fn quantise(&self, ty: WeightType) -> Result<Self> {
        let Self { rows, columns, .. } = *self;
        if ty == self.ty {
            return Ok(self.clone());
        }
        let row_bytes = Self::new(ty, 0, columns, Bytes::new())?.row_bytes();
        let mut bytes = vec![0; rows * row_bytes];
        let each_row = bytes.par_chunks_mut(row_bytes.max(1)).enumerate();
        let each_row = each_row.map(|(row, bytes)| (self.decode_row(row), bytes));
        match ty.encoding() {
            Encoding::Dense(float) => each_row.for_each(|(values, bytes)| {
                let mut row = Vec::with_capacity(row_bytes);
                values.into_iter().for_each(|value| float.write(value, &mut row));
                bytes.copy_from_slice(&row);
            }),
            Encoding::Blocks(format) => {
                let quantiser = Quantiser::new(format);
                let fits = each_row.all(|(values, bytes)| quantiser.quantise(&values, bytes));
                ensure!(fits, "weight", "a value is not finite, or is too large for {ty}");
            }
            Encoding::Coded(_) => {
                return Err(Error::invalid("weight", format!("{ty} can be read, but not made")));
            }
        }
        crate::mapping::release(&self.bytes);
        Self::new(ty, rows, columns, bytes.into())
    }

    /// The same values in this type's [carrier](WeightType::carrier), worked out on all cores.
    pub fn carried(&self) -> Self {
        let Encoding::Coded(coded) = self.ty.encoding() else { return self.clone() };
        let bytes = coded.carry(&self.bytes).into();
        crate::mapping::release(&self.bytes);
        Self { ty: coded.carrier, bytes, ..*self }
    }

    /// The size that it has once [`carried`](Self::carried).
    pub fn carried_bytes(&self) -> usize {
        self.bytes.len() / self.ty.block_bytes() * self.ty.carrier().block_bytes()
    }

    /// The type of the values.
    pub fn ty(&self) -> WeightType {
        self.ty
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The values in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.columns / self.ty.block_values() * self.ty.block_bytes()
    }

    /// All rows' bytes, which need not be aligned.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The values of one row.
    pub fn decode_row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.columns];
        self.ty.decode(&self.bytes[row * self.row_bytes()..][..self.row_bytes()], &mut values);
        values
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.ty, self.rows, self.columns)
    }
}
