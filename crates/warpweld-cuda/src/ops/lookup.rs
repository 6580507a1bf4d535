//! Rows of a packed matrix, decoded exactly.
//!
//! Products decode in f16, which a lookup into f32 would show. So here a thread finds the integers
//! and the units of its one value in the tile, by a table of where their bits lie, and combines them
//! as the format's description does.

use warpweld_core::block::{Coding, Field, Unit};
use warpweld_core::op::{DType, Lookup, Tensor};
use warpweld_core::{Encoding, Float, Result, WeightType};
use warpweld_ptx::prelude::*;

use super::projection::Packed;
use super::queue::{Queue, begin, entry};
use super::vector::Vector;
use super::view::{Format, Strided, View};
use crate::runtime::KernelSpec;
use crate::weights::layout::{BAND_ROWS, Layout, Plane, factors, tile_bytes, tile_columns};

const THREADS: u32 = 256;
/// The most pieces that a value is put together from.
const PIECES: usize = 8;

/// For each row and column of a tile, the first bit there of each of the value's pieces: its code's
/// planes, then for each factor its unit and its multiple's planes.
pub fn pieces(ty: WeightType) -> Vec<[u16; PIECES]> {
    let (layout, row_bits) = (Layout::of(ty), tile_bytes(ty) / BAND_ROWS * 8);
    let mut places = vec![0; BAND_ROWS * row_bits];
    for (place, source) in layout.sources().into_iter().enumerate() {
        places[source.row * row_bits + source.bit] = place as u16;
    }
    let value = |(row, column): (usize, usize)| {
        let (block, index) = (column / ty.block_values(), column % ty.block_values());
        let locate = |field: Field, planes: &[Plane], index| {
            planes.iter().map(|plane| field.locate(index, plane.first_bit)).collect::<Vec<_>>()
        };
        let mut bits = vec![0];
        if let Encoding::Blocks(format) = ty.encoding() {
            bits = locate(format.codes, &layout.codes, index);
            for factor in factors(format) {
                bits.push(factor.unit_byte * 8);
                bits.extend(factor.multiples.iter().flat_map(|&field| {
                    locate(field, &layout.multiples, index / format.group_values)
                }));
            }
        }
        let start = row * row_bits + block * ty.block_bytes() * 8;
        std::array::from_fn(|piece| bits.get(piece).map_or(0, |bit| places[start + bit]))
    };
    (0..BAND_ROWS)
        .flat_map(|row| (0..tile_columns(ty)).map(move |column| (row, column)))
        .map(value)
        .collect()
}

pub fn queue(queue: &mut Queue, op: &Lookup, output: &Tensor) -> Result<()> {
    let (packed, output, ty) =
        (op.table.packed::<Packed>(), View::from(output), op.table.ty().carrier());
    let [_, _, tokens, columns] = output.sizes();
    let args = LookupArgs {
        output: output.strided(),
        table: packed.handle.tiles,
        pieces: packed.pieces.address().cast(),
        ids: Address::new(op.ids.address()),
        rows: op.table.rows() as u32,
        columns: columns as u32,
    };
    let blocks = tokens * columns.div_ceil(THREADS as usize);
    queue.launch(&LookupKernel { ty, output: output.format(1) }, blocks, &args)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupKernel {
    ty: WeightType,
    output: Format,
}

record! {
    struct LookupArgs { output: Strided, table: Address<u8>, pieces: Address<u32>, ids: Address<u32>, rows: u32, columns: u32 }
}

impl KernelSpec for LookupKernel {
    type Args = LookupArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(entry("lookup", target, THREADS, 64), |args: LookupArgs<Traced>| {
            let (block, row_blocks) = (block_index(Axis::X), args.columns.div_ceil(THREADS));
            let (token, column) =
                (block / row_blocks, block % row_blocks * THREADS + thread_index());
            begin();
            let (row, value, has) =
                ((args.ids + token).load(), Var::new(0.0f32), column.lt(args.columns));
            when(has & row.lt(args.rows), || value.set(self.decode(&args, row, column)));
            args.output.line(self.output, [token]).put(has, column, &[value.get()]);
        })
    }
}

impl LookupKernel {
    fn decode(&self, args: &LookupArgs<Traced>, row: Val<u32>, column: Val<u32>) -> Val<f32> {
        if self.ty == WeightType::F32 {
            return (args.table.cast::<f32>() + row.mul_wide(args.columns) + column).load();
        }
        let (layout, across, down) =
            (Layout::of(self.ty), tile_columns(self.ty) as u32, BAND_ROWS as u32);
        let tile =
            (row / down).mul_wide(args.columns.div_ceil(across)) + (column / across).cast::<u64>();
        let tile = (args.table + tile * tile_bytes(self.ty) as u64).cast::<u16>();
        let entry = (args.pieces + (row % down * across + column % across) * 4).load_n::<4>();
        let mut places = entry.into_iter().flat_map(|word| [word & 0xFFFFu32, word >> 16]);
        let mut piece = |width: usize| {
            let place = places.next().expect("a value has eight pieces at most");
            (tile + place / 16).load().cast::<u32>() >> (place % 16) & ((1u32 << width) - 1)
        };
        let half = |dtype, bits| Vector { dtype, width: 1, words: vec![bits] }.get::<f32>(0);
        let format = match self.ty.encoding() {
            Encoding::Dense(Float::BF16) => return half(DType::BF16, piece(16)),
            Encoding::Dense(_) => return half(DType::F16, piece(16)),
            Encoding::Blocks(format) => format,
            Encoding::Coded(_) => unreachable!("a GPU has its carrier"),
        };
        let code = integer(format.codes, &layout.codes, &mut piece);
        let factors = factors(format).into_iter().map(|factor| {
            let stored = piece(factor.unit.bits());
            let unit = match factor.unit {
                Unit::Half(times) => half(DType::F16, stored) * times,
                // The two least are subnormal.
                Unit::PowerOfTwo => {
                    select(stored.lt(2), (stored + 1) << 21, (stored - 1) << 23).bitcast()
                }
            };
            factor
                .multiples
                .map_or(unit, |field| unit * integer(field, &layout.multiples, &mut piece))
        });
        let factors: Vec<_> = factors.collect();
        factors.get(1).map_or_else(|| factors[0] * code, |&minimum| factors[0] * code - minimum)
    }
}

/// One of a field's integers, from its next pieces.
fn integer(field: Field, planes: &[Plane], piece: &mut impl FnMut(usize) -> Val<u32>) -> Val<f32> {
    let bits = planes
        .iter()
        .fold(Val::from(0u32), |bits, plane| bits | piece(plane.width) << plane.first_bit as u32);
    let signed = |bits: Val<u32>, spare: u32| bits.bitcast::<i32>() << spare >> spare;
    match field.coding {
        Coding::Offset(zero) => bits.bitcast::<i32>() - zero,
        Coding::Signed => signed(bits, 32 - field.width as u32),
        Coding::Table(table) => {
            let [a, b, c, d] = bytemuck::cast::<_, [u32; 4]>(*table).map(Val::from);
            signed(select(bits.lt(8), a.permute_bytes(b, bits), c.permute_bytes(d, bits % 8)), 24)
        }
    }
    .cast()
}
