//! ggml's tensor types, including those that can be listed but not run.

use warpweld_core::WeightType;

/// The types that [`WeightType`] lacks: id, name, values a block, bytes a block.
const UNSUPPORTED: &[(u32, &str, usize, usize)] = &[
    (3, "Q4_1", 32, 20),
    (7, "Q5_1", 32, 24),
    (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
];

pub(super) struct GgmlType {
    pub(super) name: String,
    pub(super) block_values: usize,
    pub(super) block_bytes: usize,
}

impl GgmlType {
    /// An unknown type is named by its number and takes up no bytes.
    pub(super) fn from_id(id: u32) -> Self {
        let supported = WeightType::from_ggml_id(id);
        let (name, block_values, block_bytes) =
            match (supported, UNSUPPORTED.iter().find(|row| row.0 == id)) {
                (Some(ty), _) => (ty.to_string(), ty.block_values(), ty.block_bytes()),
                (None, Some(&(_, name, values, bytes))) => (name.into(), values, bytes),
                (None, None) => (id.to_string(), 1, 0),
            };
        Self { name, block_values, block_bytes }
    }
}
