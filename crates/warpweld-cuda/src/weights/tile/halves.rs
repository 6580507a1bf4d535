//! A tile's weights as f16.
//!
//! No integer is ever converted. Masked out of its word, a code already is a subnormal f16, the code
//! times 2⁻²⁴. With the scale made 2²⁴ times larger, one multiply-add turns two codes into two weights.
//! That leaves scales little room above, which [`Matrix::unit`](crate::weights::Matrix) makes up for.
//! Codes that index a table are first turned into bytes, and then go the way of 8-bit codes.

use std::array;

use warpweld_core::block::{BlockFormat, Unit};
use warpweld_core::{Encoding, Float};
use warpweld_ptx::prelude::*;

use super::words::{EACH_HALF, Table, Words, gather, place};
use super::{Tile, doubled_powers};
use crate::weights::layout::{Layout, table};

/// The root of 2²⁴, which is itself too large for an f16.
const ROOT: f32 = 4096.0;

/// The largest scale that can be decoded.
pub const SCALE_LIMIT: f32 = 65_000.0 / (ROOT * ROOT);

/// One lane's share of 16 rows by 64 columns, loaded and not yet decoded.
pub struct Chunk<'a> {
    layout: &'a Layout,
    codes: Vec<Words>,
    table: Option<Table>,
    /// Each group's scale, then each group's addend, for the lane's two rows.
    factors: Vec<Val<F16x2>>,
}

impl<'a, S: Space> Tile<'a, S> {
    /// Loads chunk `index` of the tile.
    pub fn chunk(&self, index: u32) -> Chunk<'a> {
        let layout = self.layout;
        let own = self
            .factors
            .get_or_init(|| self.format().map_or(Vec::new(), |format| self.decode_factors(format)));
        let shared = |factor: &Val<F16x2>| match layout.chunks() {
            1 => *factor,
            _ => factor.shuffle_within(index, 4),
        };
        let mut factors: Vec<_> = own.iter().map(shared).collect();
        if let Some(BlockFormat { minimum: None, codes, .. }) = self.format() {
            let centre = self.by_row(|code| code * -codes.zero() as f32);
            factors.extend(factors.clone().into_iter().map(|scale| scale * centre));
        }
        let table = table(layout.ty).map(|integers| Table::new(integers, self.lane));
        Chunk { layout, codes: self.codes(index), table, factors }
    }

    fn decode_factors(&self, format: &'static BlockFormat) -> Vec<Val<F16x2>> {
        let (terms, matrix) = (self.terms(format), self.matrix);
        let (mut scales, mut addends) = (Vec::new(), Vec::new());
        for group in 0..terms.groups {
            let unit = self.scale_units(format.scale.unit, terms.unit(0, group));
            let multiple = terms.multiple(0, group, 1.0);
            let scale = multiple.map_or(unit, |multiple| multiple * unit);
            scales.push(scale);
            let Some(Unit::Half(times)) = format.minimum.map(|factor| factor.unit) else {
                continue;
            };
            let mut minimum = terms.unit(1, group).bitcast::<F16x2>();
            if let Some((multiple, minimum_multiple)) = multiple.zip(terms.multiple(1, group, 1.0))
            {
                // What rounding the scale took from the middle code, the minimum gives back.
                let middle =
                    self.by_row(|code| -code * (1 << (format.codes.width - 1)) as f32 / times);
                let lost =
                    multiple.fma(unit, -scale) * (Val::pack(matrix.unit, matrix.unit) * middle);
                minimum = minimum_multiple.fma(minimum, lost);
            }
            addends.push(minimum * (matrix.per_unit * F16x2::splat(-times)));
        }
        [scales, addends].concat()
    }

    /// The two rows' scale units, as they multiply subnormal codes.
    fn scale_units(&self, unit: Unit, stored: Val<u32>) -> Val<F16x2> {
        let per_unit = self.matrix.per_unit;
        match unit {
            Unit::Half(times) => {
                stored.bitcast::<F16x2>()
                    * (per_unit * F16x2::splat(ROOT))
                    * self.by_row(|code| times / (code * ROOT))
            }
            Unit::PowerOfTwo => {
                let doubled = doubled_powers(stored);
                let [upper, lower] = [0, 1].map(|row| {
                    doubled[row] * (per_unit.low().cast::<f32>() * (0.5 / self.subnormal_one(row)))
                });
                Val::pack(upper, lower)
            }
        }
    }

    /// What a code of 1 is as a subnormal, in one of a lane's two rows.
    fn subnormal_one(&self, row: usize) -> f32 {
        (1 << code_place(self.layout, row)) as f32 / (ROOT * ROOT)
    }

    /// A function of that, for both rows.
    fn by_row(&self, value: impl Fn(f32) -> f32) -> F16x2 {
        F16x2::new(value(self.subnormal_one(0)), value(self.subnormal_one(1)))
    }
}

/// The bit of the mantissa that a row's codes start at.
fn code_place(layout: &Layout, row: usize) -> usize {
    if table(layout.ty).is_some() { 0 } else { place(layout.codes[0], row) }
}

impl Chunk<'_> {
    /// The weights of columns `16 * step` onward, as [`mma`] takes them.
    pub fn step(&self, step: usize) -> [Val<F16x2>; 4] {
        let format = match self.layout.ty.encoding() {
            Encoding::Blocks(format) => format,
            Encoding::Coded(_) => unreachable!("a GPU has its carrier"),
            Encoding::Dense(float) => return array::from_fn(|i| self.floats(float, 4 * step + i)),
        };
        let codes: [Val<F16x2>; 4] = match &self.table {
            Some(table) => {
                let rows = table.look_up(self.codes[0].words[step]);
                let widen = |row: Val<u32>, bytes: u32| row.permute_bytes(0u32, bytes).bitcast();
                array::from_fn(|i| widen(rows[i % 2], [0x4240, 0x4341][i / 2]))
            }
            None => array::from_fn(|i| {
                let place = code_place(self.layout, i % 2);
                gather(&self.codes, format.codes, 4 * step + i, place, (0, EACH_HALF)).bitcast()
            }),
        };
        let (group, groups) = (16 * step / format.group_values, self.layout.groups());
        array::from_fn(|i| {
            let of_row = [Val::splat_low, Val::splat_high][i % 2];
            codes[i].fma(of_row(self.factors[group]), of_row(self.factors[groups + group]))
        })
    }

    fn floats(&self, float: Float, pair: usize) -> Val<F16x2> {
        let word = |plane: usize| self.codes[plane].words[pair];
        let (low, high) = match float {
            // A copy, since a `wgmma` may still read it when the next chunk is loaded.
            Float::F16 => return Var::new(word(0)).get().bitcast(),
            Float::BF16 => (Val::from(0u32), word(0)),
            Float::F32 => (word(0), word(1)),
        };
        let value = |bytes: u32| low.permute_bytes(high, bytes).bitcast::<f32>();
        Val::pack(value(0x5410), value(0x7632))
    }
}
