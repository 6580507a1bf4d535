//! Finding a token's position, and its slot in the cache, as [`Places`] does on the host.
//!
//! Positions and page tables are read on the device, where nothing has checked them. So each is
//! checked here, and a token whose place is not in the cache has no slot.

use warpweld_core::op::{Places, Positions, Tensor};
use warpweld_ptx::prelude::*;

/// Where positions come from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Host,
    Scalar,
    Each,
    Packed,
}

/// What a kernel's code depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Locator {
    source: Source,
    paged: bool,
}

record! {
    /// The rest.
    pub struct PlaceArgs {
        /// The positions, or the sequences' lengths.
        positions: Address<u32>,
        starts: Address<u32>,
        table: Address<u32>,
        first: u32,
        sequences: u32,
        table_columns: u32,
        pages: u32,
        page_slots: u32,
        /// The positions that a sequence has room for.
        capacity: u32,
    }
}

/// A place in a cache.
#[derive(Clone, Copy)]
pub struct Slot {
    pub exists: Val<bool>,
    pub page: Val<u32>,
    pub index: Val<u32>,
}

/// The tokens of one sequence in a call.
pub struct Run {
    pub sequence: Val<u32>,
    pub first_token: Val<u32>,
    pub end_token: Val<u32>,
}

impl Locator {
    pub fn new(places: &Places, cache: Option<&Tensor>) -> (Self, PlaceArgs) {
        let address = |tensor: &Tensor| Address::new(tensor.address());
        let mut args = PlaceArgs { sequences: 1, ..Default::default() };
        let source = match &places.positions {
            &Positions::Host(first) => {
                args.first = first;
                Source::Host
            }
            Positions::Device(positions) => {
                args.positions = address(positions);
                if positions.shape().count() == 1 { Source::Scalar } else { Source::Each }
            }
            Positions::Packed { starts, lengths } => {
                (args.starts, args.positions) = (address(starts), address(lengths));
                args.sequences = lengths.shape().count() as u32;
                Source::Packed
            }
        };
        if let Some(table) = &places.pages {
            (args.table, args.table_columns) = (address(table), table.shape().columns() as u32);
        }
        if let Some(cache) = cache {
            let [pages, _, slots, _] = cache.shape().padded();
            (args.pages, args.page_slots) = (pages as u32, slots.max(1) as u32);
            args.capacity = places.capacity(cache) as u32;
        }
        (Self { source, paged: places.pages.is_some() }, args)
    }

    /// The last sequence that `has_begun`, which is told its number and its first token.
    pub fn run(
        self,
        args: &PlaceArgs<Traced>,
        tokens: Val<u32>,
        has_begun: impl Fn(Val<u32>, Val<u32>) -> Val<bool>,
    ) -> Run {
        if self.source != Source::Packed {
            return Run { sequence: 0.into(), first_token: 0.into(), end_token: tokens };
        }
        let start = |sequence: Val<u32>| (args.starts + sequence).load();
        let (low, high) = (Var::new(0u32), Var::<u32>::new(args.sequences));
        repeat_while(
            || (low.get() + 1).lt(high.get()),
            || {
                let middle = (low.get() + high.get()) / 2;
                let begun = has_begun(middle, start(middle));
                low.update(|low| select(begun, middle, low));
                high.update(|high| select(begun, high, middle));
            },
        );
        let sequence = low.get();
        Run { sequence, first_token: start(sequence), end_token: start(sequence + 1) }
    }

    /// The position of one of the call's tokens, which is in `run`.
    pub fn position(self, args: &PlaceArgs<Traced>, run: &Run, token: Val<u32>) -> Val<u32> {
        match self.source {
            Source::Host => args.first + token,
            Source::Scalar => args.positions.load().min(Places::NOWHERE - token) + token,
            Source::Each => (args.positions + token).load(),
            Source::Packed => {
                let (length, to_come) =
                    ((args.positions + run.sequence).load(), run.end_token - token);
                select(
                    token.lt(run.end_token) & to_come.le(length),
                    length - to_come,
                    Places::NOWHERE,
                )
            }
        }
    }

    pub fn slot(self, args: &PlaceArgs<Traced>, sequence: Val<u32>, position: Val<u32>) -> Slot {
        let exists = position.lt(args.capacity);
        if !self.paged {
            return Slot { exists, page: sequence, index: position };
        }
        let entry = args.table + sequence.mul_wide(args.table_columns) + position / args.page_slots;
        let page = entry.load_if(exists, u32::MAX);
        Slot { exists: page.lt(args.pages), page, index: position % args.page_slots }
    }
}
