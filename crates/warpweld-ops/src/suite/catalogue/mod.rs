//! The cases of each op.

mod cache;
mod mhc;
mod projections;
mod rows;

use super::Entry;

pub const FAMILIES: [&[Entry]; 4] =
    [rows::ENTRIES, cache::ENTRIES, projections::ENTRIES, mhc::ENTRIES];
