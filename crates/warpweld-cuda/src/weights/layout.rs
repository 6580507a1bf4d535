//! The one layout that weights have on the device: the file's bits, reordered for the tensor cores.
//!
//! A matrix is cut into *bands* of 16 rows, and a band into *tiles* that are one block wide (64
//! columns for narrower blocks). Bands, and the tiles in each, follow one another, so any run of
//! them is one bulk copy. A tile holds
//!
//! 1. for each *chunk* of 64 columns, the codes, dealt to 32 lanes as the A operand of `mma` and
//!    `wgmma` deals them: each lane gets 16 *pairs* of neighbouring values;
//! 2. the groups' multiples, each pair being the two rows that a lane works on. Lane `t` of each
//!    quad holds those of chunk `t`;
//! 3. the blocks' units, paired in the same way.
//!
//! A pair's two members lie 16 bits apart, so one mask makes an `f16x2` of them. Only codes that
//! index a table lie otherwise: four to a halfword, as `prmt` takes them. Nothing is rounded and
//! nothing is added: a tile is a permutation of the bits of 16 rows.

use warpweld_core::block::{BlockFormat, Coding, Factor};
use warpweld_core::{Encoding, WeightType};

/// The rows in a band: the height of one `mma`.
pub const BAND_ROWS: usize = 16;
/// The columns in a chunk: four `mma` steps, and one 128-byte line of f16 activations.
pub const CHUNK_COLUMNS: usize = 64;
/// The pairs of values that one lane holds of a chunk.
pub const CHUNK_PAIRS: usize = 16;
/// The most bytes that a lane loads at once.
pub const VECTOR_BYTES: usize = 16;

const LANES: usize = 32;
const QUAD_LANES: usize = 4;
/// Chunks of this size, as 8-bit codes make, take longer to fetch than to decode in any case.
const WIDE_CHUNK_BYTES: usize = BAND_ROWS * CHUNK_COLUMNS;

/// Some bits of every integer in a list of pairs, one such list a lane. A width that is no power of
/// two takes two planes, so that no integer straddles a word.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// Where the plane starts in the tile.
    pub offset: usize,
    /// The lowest of each integer's bits that are here.
    pub first_bit: usize,
    /// How many of each integer's bits are here.
    pub width: usize,
    pairs: usize,
    /// Whether the integers index a table.
    indexes: bool,
}

impl Plane {
    /// The planes of integers `width` bits wide, laid from `*end` on, which moves past them.
    fn stack(width: usize, pairs: usize, end: &mut usize) -> Vec<Self> {
        let (mut planes, mut first_bit) = (Vec::new(), 0);
        while first_bit < width {
            let width = 1 << (width - first_bit).min(16).ilog2();
            let plane = Self { offset: *end, first_bit, width, pairs, indexes: false };
            *end += LANES * plane.lane_bytes();
            first_bit += width;
            planes.push(plane);
        }
        planes
    }

    /// The bytes that one lane holds.
    pub fn lane_bytes(self) -> usize {
        2 * self.pairs * self.width / 8
    }

    /// The bits from a pair's first member to its second. In a plane of less than a word a lane, the
    /// second members fill the gaps between the first.
    pub fn member_bits(self) -> usize {
        match (self.lane_bytes(), self.width) {
            (..4, ..4) => self.width,
            (..4, _) => 8,
            _ if self.indexes => 8,
            _ => 16,
        }
    }

    /// The lane's word that holds `pair`, and the lowest bit of its first member there.
    ///
    /// A row's two pairs in one step lie a byte apart, so one mask also makes four bytes of them.
    /// The two rows take the two nibbles of each byte, so one shift serves both.
    pub fn place(self, pair: usize) -> (usize, usize) {
        let (step, byte, row) = (pair / 4, pair / 2 % 2, pair % 2);
        match self.width {
            _ if self.indexes => (step, 16 * row + 4 * byte),
            16 => (pair, 0),
            8 => (2 * step + row, 8 * byte),
            width => (step * width / 4, 8 * byte + 4 * row + step * width % 4),
        }
    }

    /// Where one member of a lane's pair starts in the tile, in bits.
    fn start_bit(self, lane: usize, pair: usize, member: usize) -> usize {
        let (word, bit) = self.place(pair);
        let bit = word * 32 + member * self.member_bits() + bit;
        let vector_bits = self.lane_bytes().min(VECTOR_BYTES) * 8;
        self.offset * 8 + (bit / vector_bits * LANES + lane) * vector_bits + bit % vector_bits
    }
}

/// Where a bit of a tile comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// The row in the band.
    pub row: usize,
    /// The bit in that row's share of the tile, as the file stores it.
    pub bit: usize,
}

/// The tile of one weight type.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The weights' type.
    pub ty: WeightType,
    /// The planes of the first chunk's codes. A float's bits count as its code.
    pub codes: Vec<Plane>,
    /// The distance from one chunk's codes to the next one's.
    pub chunk_bytes: usize,
    /// The planes of the multiples: a chunk's scales, then its minima.
    pub multiples: Vec<Plane>,
    /// Where the units start: for each pair of rows, for each block, a pair for each factor.
    pub units_offset: usize,
    /// The tiles that are read as one. See [`wide`](Self::wide).
    pub tiles: usize,
}

/// The factors of a format: its scale, then its minimum if it has one.
pub fn factors(format: &BlockFormat) -> Vec<Factor> {
    [Some(format.scale), format.minimum].into_iter().flatten().collect()
}

/// The table that a type's codes index, if they do.
pub fn table(ty: WeightType) -> Option<&'static [i8; 16]> {
    let Encoding::Blocks(format) = ty.encoding() else { return None };
    if let Coding::Table(table) = format.codes.coding { Some(table) } else { None }
}

/// The word that holds a pair of rows' unit number `index`, and its lowest bit in each half.
pub fn unit_place(format: &BlockFormat, index: usize) -> (usize, usize) {
    let bit = index * format.scale.unit.bits();
    (bit / 16, bit % 16)
}

/// The columns in a tile of this type.
pub fn tile_columns(ty: WeightType) -> usize {
    ty.block_values().max(CHUNK_COLUMNS)
}

/// The bytes in a tile of this type.
pub fn tile_bytes(ty: WeightType) -> usize {
    BAND_ROWS * tile_columns(ty) / ty.block_values() * ty.block_bytes()
}

impl Layout {
    /// Derives the layout from the type's description.
    pub fn of(ty: WeightType) -> Self {
        let (code_width, multiple_width, multiple_pairs) = match ty.encoding() {
            Encoding::Dense(float) => (float.bytes() * 8, 0, 0),
            Encoding::Coded(_) => unreachable!("a GPU has its carrier"),
            Encoding::Blocks(format) => (
                format.codes.width,
                format.scale.multiples.map_or(0, |field| field.width),
                factors(format).len() * CHUNK_COLUMNS / format.group_values,
            ),
        };
        let mut chunk_bytes = 0;
        let mut codes = Plane::stack(code_width, CHUNK_PAIRS, &mut chunk_bytes);
        codes[0].indexes = table(ty).is_some();
        let mut end = chunk_bytes * tile_columns(ty) / CHUNK_COLUMNS;
        let multiples = Plane::stack(multiple_width, multiple_pairs, &mut end);
        Self { ty, codes, chunk_bytes, multiples, units_offset: end, tiles: 1 }
    }

    /// The layout for reading along rows of `columns`. Where it can, it takes four narrow tiles for
    /// the chunks of one, so that each lane of a quad decodes different factors.
    pub fn wide(ty: WeightType, columns: usize) -> Self {
        let layout = Self::of(ty);
        let is_narrow = layout.chunks() == 1 && layout.chunk_bytes < WIDE_CHUNK_BYTES;
        match is_narrow && columns.is_multiple_of(QUAD_LANES * CHUNK_COLUMNS) {
            true => Self { tiles: QUAD_LANES, chunk_bytes: tile_bytes(ty), ..layout },
            false => layout,
        }
    }

    /// The chunks in a tile.
    pub fn chunks(&self) -> usize {
        self.tiles * tile_columns(self.ty) / CHUNK_COLUMNS
    }

    /// The groups in a chunk, each with factors of its own.
    pub fn groups(&self) -> usize {
        match self.ty.encoding() {
            Encoding::Blocks(format) => CHUNK_COLUMNS / format.group_values,
            _ => 1,
        }
    }

    /// The words of units that one pair of rows has.
    pub fn unit_words(&self) -> usize {
        (tile_bytes(self.ty) - self.units_offset) / (BAND_ROWS / 2) / 4
    }

    /// The source of each bit of a tile.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources = vec![Source::default(); tile_bytes(self.ty) * 8];
        for (lane, member) in (0..LANES).flat_map(|lane| [(lane, 0), (lane, 1)]) {
            self.deal_codes(lane, member, &mut sources);
            if let Encoding::Blocks(format) = self.ty.encoding() {
                self.deal_factors(format, lane, member, &mut sources);
            }
        }
        sources
    }

    fn deal_codes(&self, lane: usize, member: usize, sources: &mut [Source]) {
        let (block_values, block_bits) = (self.ty.block_values(), self.ty.block_bytes() * 8);
        for index in 0..self.chunks() * CHUNK_PAIRS {
            let (chunk, pair) = (index / CHUNK_PAIRS, index % CHUNK_PAIRS);
            let row = lane / 4 + pair % 2 * 8;
            let column = index / 2 * 8 + lane % 4 * 2 + member;
            for plane in &self.codes {
                let start = chunk * self.chunk_bytes * 8 + plane.start_bit(lane, pair, member);
                for (source, bit) in sources[start..][..plane.width].iter_mut().zip(0..) {
                    let bit = match self.ty.encoding() {
                        Encoding::Blocks(format) => {
                            format.codes.locate(column % block_values, plane.first_bit + bit)
                        }
                        _ => plane.first_bit + bit,
                    };
                    *source = Source { row, bit: column / block_values * block_bits + bit };
                }
            }
        }
    }

    fn deal_factors(&self, format: &BlockFormat, lane: usize, member: usize, to: &mut [Source]) {
        let (factors, groups) = (factors(format), self.groups());
        let row = lane / 4 + member * 8;
        for plane in &self.multiples {
            for pair in 0..plane.pairs {
                let field = factors[pair / groups].multiples.expect("all factors have multiples");
                let group = lane % 4 * groups + pair % groups;
                let start = plane.start_bit(lane, pair, member);
                for (source, bit) in to[start..][..plane.width].iter_mut().zip(plane.first_bit..) {
                    *source = Source { row, bit: field.locate(group, bit) };
                }
            }
        }
        for index in 0..tile_columns(self.ty) / format.values * factors.len() {
            let (block, factor) = (index / factors.len(), factors[index % factors.len()]);
            let (word, bit) = unit_place(format, index);
            let start = self.units_offset * 8 + (lane / 4 * self.unit_words() + word) * 32;
            let unit = &mut to[start + member * 16 + bit..][..factor.unit.bits()];
            for (source, bit) in
                unit.iter_mut().zip((block * format.bytes + factor.unit_byte) * 8..)
            {
                *source = Source { row, bit };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_is_a_permutation_of_its_rows_bits() {
        for ty in WeightType::DESCRIBED {
            let row_bits = tile_bytes(ty) / BAND_ROWS * 8;
            let all = (0..BAND_ROWS).flat_map(|row| (0..row_bits).map(move |bit| (row, bit)));
            let mut sources = Layout::of(ty).sources();
            sources.sort();
            assert!(sources.iter().map(|source| (source.row, source.bit)).eq(all), "{ty}");
            assert!(tile_bytes(ty).is_multiple_of(VECTOR_BYTES), "{ty}");
        }
    }
}
