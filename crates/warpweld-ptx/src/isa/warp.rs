//! What the lanes of a warp do together. All 32 must take part.

use super::special::lane_index;
use crate::builder::{emit, new_register, target};
use crate::instruction::{Argument, arguments, symbol};
use crate::target::Feature;
use crate::types::{Class, Scalar, Value};
use crate::value::Val;

/// The threads in a warp.
pub const WARP_LANES: u32 = 32;

const EVERY_LANE: &str = "0xffffffff";

/// Shuffles move values, but order no memory accesses: that takes [`sync_warp`].
impl<T: Scalar> Val<T> {
    /// This value in the lane whose index differs from this lane's by the bits of `mask`.
    #[track_caller]
    pub fn shuffle_xor(self, mask: impl Into<Val<u32>>) -> Self {
        self.exchange("bfly", mask.into(), WARP_LANES, |lane, mask| lane ^ mask)
    }

    /// This value in lane `source`.
    #[track_caller]
    pub fn shuffle(self, source: impl Into<Val<u32>>) -> Self {
        self.shuffle_within(source, WARP_LANES)
    }

    /// This value in lane `source` of this lane's group of `width` neighbours, a power of two.
    #[track_caller]
    pub fn shuffle_within(self, source: impl Into<Val<u32>>, width: u32) -> Self {
        assert!(width.is_power_of_two() && width <= WARP_LANES, "no shuffle is {width} lanes wide");
        self.exchange("idx", source.into(), width, |_, source| source)
    }

    #[track_caller]
    fn exchange(
        self,
        mode: &str,
        selector: Val<u32>,
        width: u32,
        pick: fn(u32, u32) -> u32,
    ) -> Self {
        match T::KIND.class() {
            Class::B64 => {
                let bits = self.retype::<u64>();
                let low = bits.cast::<u32>().exchange(mode, selector, width, pick);
                let high = (bits >> 32).cast::<u32>().exchange(mode, selector, width, pick);
                (high.cast::<u64>() << 32 | low.cast::<u64>()).retype()
            }
            Class::B16 => {
                let wide = self.retype::<u16>().cast::<u32>();
                wide.exchange(mode, selector, width, pick).cast::<u16>().retype()
            }
            _ => shuffle_word(self.retype(), mode, selector, width, pick).retype(),
        }
    }
}

#[track_caller]
fn shuffle_word(
    value: Val<u32>,
    mode: &str,
    selector: Val<u32>,
    width: u32,
    pick: fn(u32, u32) -> u32,
) -> Val<u32> {
    let (value, selector, result) =
        (value.register(), selector.operand(), new_register(Class::B32));
    let group_bits = WARP_LANES - width;
    let bounds = symbol(group_bits << 8 | (WARP_LANES - 1));
    let arguments = arguments![result, value, selector, bounds, symbol(EVERY_LANE)];
    emit(format!("shfl.sync.{mode}.b32"), arguments, move |warp| {
        warp.require_every_lane()?;
        let (values, selectors) = (warp.read::<u32>(value), warp.read::<u32>(selector));
        let source =
            |lane: u32| lane & group_bits | pick(lane, selectors[lane as usize]) & (width - 1);
        warp.write(result, std::array::from_fn(|lane| values[source(lane as u32) as usize]));
        Ok(())
    });
    Val::in_register(result)
}

#[track_caller]
fn vote<T: Value>(opcode: &str, condition: Val<bool>, tally: fn(u32) -> T) -> Val<T> {
    let (condition, result) = (condition.register(), new_register(T::KIND.class()));
    emit(opcode, arguments![result, condition, symbol(EVERY_LANE)], move |warp| {
        warp.require_every_lane()?;
        warp.write(result, [tally(warp.mask(condition)); _]);
        Ok(())
    });
    Val::in_register(result)
}

/// Whether `condition` holds in every lane.
#[track_caller]
pub fn vote_all(condition: Val<bool>) -> Val<bool> {
    vote("vote.sync.all.pred", condition, |lanes| lanes == u32::MAX)
}

/// Whether `condition` holds in some lane.
#[track_caller]
pub fn vote_any(condition: Val<bool>) -> Val<bool> {
    vote("vote.sync.any.pred", condition, |lanes| lanes != 0)
}

/// A bit for each lane in which `condition` holds.
#[track_caller]
pub fn ballot(condition: Val<bool>) -> Val<u32> {
    vote("vote.sync.ballot.b32", condition, |lanes| lanes)
}

/// True in one lane, the same one each time. Unlike a test of the lane's index, it tells the compiler
/// that only one lane takes a branch, which spares a loop around each bulk copy there.
#[track_caller]
pub fn elect_lane() -> Val<bool> {
    if !target().has(Feature::BulkCopy) {
        return lane_index().eq(0);
    }
    let (lane, elected) = (new_register(Class::B32), new_register(Class::Predicate));
    emit(
        "elect.sync",
        arguments![Argument::Pair([lane, elected]), symbol(EVERY_LANE)],
        move |warp| {
            warp.write(elected, std::array::from_fn(|lane| lane == 0));
            warp.require_every_lane()
        },
    );
    Val::in_register(elected)
}

/// Orders every lane's earlier memory accesses before every lane's later ones.
#[track_caller]
pub fn sync_warp() {
    emit("bar.warp.sync", arguments![symbol(EVERY_LANE)], |warp| {
        warp.require_every_lane()?;
        warp.state.view.sync_lanes();
        Ok(())
    });
}
