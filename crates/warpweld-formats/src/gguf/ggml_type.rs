//! ggml's tensor types, including those that can be listed but not run.

use warpweld_core::WeightType;

/// The types that cannot be loaded: id, name, values a block, bytes a block.
const UNSUPPORTED: &[(u32, &str, usize, usize)] = &[
    (9, "Q8_1", 32, 36),
    (15, "Q8_K", 256, 292),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
    (42, "Q2_0", 64, 18),
    (43, "F8_E4M3", 1, 1),
];

pub(super) struct GgmlType {
    pub(super) name: String,
    pub(super) block_values: usize,
    pub(super) block_bytes: usize,
    pub(super) weight_type: Option<WeightType>,
}

impl GgmlType {
    /// An unknown type is named by its number and takes up no bytes.
    pub(super) fn from_id(id: u32) -> Self {
        let supported = WeightType::from_ggml_id(id)
            .map(|ty| (ty.to_string(), ty.block_values(), ty.block_bytes(), Some(ty)));
        let unsupported = UNSUPPORTED.iter().find(|row| row.0 == id);
        let unsupported =
            unsupported.map(|&(_, name, values, bytes)| (name.into(), values, bytes, None));
        let (name, block_values, block_bytes, weight_type) =
            supported.or(unsupported).unwrap_or_else(|| (id.to_string(), 1, 0, None));
        Self { name, block_values, block_bytes, weight_type }
    }
}
