//! Writes small GGUF files, for tests.

use warpweld_core::Weight;

use super::value::{ARRAY, STRING};
use super::{DEFAULT_ALIGNMENT_BYTES, MAGIC};

/// Builds a GGUF file in memory. It checks nothing, so it makes broken files as readily as good ones.
#[derive(Debug, Clone, Default)]
pub struct GgufWriter {
    key_count: u64,
    metadata: Vec<u8>,
    tensor_count: u64,
    table: Vec<u8>,
    data: Vec<u8>,
}

impl GgufWriter {
    /// Adds a key and its value.
    pub fn set<T: ToValue>(&mut self, key: &str, value: T) -> &mut Self {
        self.key_count += 1;
        key.write(&mut self.metadata);
        T::TYPE_ID.write(&mut self.metadata);
        value.write(&mut self.metadata);
        self
    }

    /// Adds a matrix, or a vector if `weight` has one row.
    pub fn weight(&mut self, name: &str, weight: &Weight) -> &mut Self {
        let shape = [weight.rows() as u64, weight.columns() as u64];
        let shape = &shape[usize::from(weight.rows() == 1)..];
        self.tensor(name, weight.ty().ggml_id(), shape, weight.bytes())
    }

    /// Adds a tensor of any ggml type. `shape` is outermost first.
    pub fn tensor(&mut self, name: &str, type_id: u32, shape: &[u64], bytes: &[u8]) -> &mut Self {
        self.tensor_count += 1;
        align(&mut self.data);
        name.write(&mut self.table);
        (shape.len() as u32).write(&mut self.table);
        shape.iter().rev().for_each(|dimension| dimension.write(&mut self.table));
        type_id.write(&mut self.table);
        (self.data.len() as u64).write(&mut self.table);
        self.data.extend(bytes);
        self
    }

    /// The whole file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut file = MAGIC.to_vec();
        3u32.write(&mut file);
        self.tensor_count.write(&mut file);
        self.key_count.write(&mut file);
        file.extend(self.metadata.iter().chain(&self.table));
        align(&mut file);
        file.extend(&self.data);
        file
    }
}

fn align(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(DEFAULT_ALIGNMENT_BYTES), 0);
}

/// A type that can be written as metadata: a number, `bool`, a string, or a `Vec` of those.
pub trait ToValue {
    /// GGUF's number for the type.
    const TYPE_ID: u32;

    /// Appends the value's encoding.
    fn write(&self, bytes: &mut Vec<u8>);
}

macro_rules! scalars {
    ($($ty:ty = $id:expr => |$value:ident| $encoding:expr,)*) => {$(
        impl ToValue for $ty {
            const TYPE_ID: u32 = $id;

            fn write(&self, bytes: &mut Vec<u8>) {
                let $value = self;
                bytes.extend($encoding);
            }
        }
    )*};
}

scalars! {
    u16 = 2 => |number| number.to_le_bytes(),
    u32 = 4 => |number| number.to_le_bytes(),
    i32 = 5 => |number| number.to_le_bytes(),
    f32 = 6 => |number| number.to_le_bytes(),
    u64 = 10 => |number| number.to_le_bytes(),
    bool = 7 => |flag| [u8::from(*flag)],
    &str = STRING => |text| string(text),
    String = STRING => |text| string(text),
}

fn string(text: &str) -> impl Iterator<Item = u8> {
    (text.len() as u64).to_le_bytes().into_iter().chain(text.bytes())
}

impl<T: ToValue> ToValue for Vec<T> {
    const TYPE_ID: u32 = ARRAY;

    fn write(&self, bytes: &mut Vec<u8>) {
        T::TYPE_ID.write(bytes);
        (self.len() as u64).write(bytes);
        self.iter().for_each(|item| item.write(bytes));
    }
}
