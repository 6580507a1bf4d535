//! What the threads of a row's block do together.

use warpweld_ptx::prelude::*;

/// A warp of warps, so that a reduction is the same two rounds of shuffles.
pub const THREADS: u32 = WARP_LANES * WARP_LANES;

/// The whole block. All its threads must make each call, and all get the same bits.
#[derive(Clone, Copy)]
pub struct Block {
    pub thread: Val<u32>,
    partials: Ptr<Shared, u64>,
}

impl Block {
    pub fn new(shared: &mut SharedMemory) -> Self {
        Self { thread: thread_index(), partials: shared.allocate(WARP_LANES) }
    }

    pub fn max<T: Number>(self, value: Val<T>) -> Val<T> {
        self.reduce(value, |a, b| a.max(b))
    }

    pub fn sum<T: Number>(self, value: Val<T>) -> Val<T> {
        self.reduce(value, |a, b| a + b)
    }

    /// It is also a barrier.
    fn reduce<T: Scalar>(self, value: Val<T>, join: fn(Val<T>, Val<T>) -> Val<T>) -> Val<T> {
        let in_warp = |value: Val<T>| {
            let distances = [16u32, 8, 4, 2, 1].into_iter();
            distances.fold(value, |value, far| join(value, value.shuffle_xor(far)))
        };
        let (partials, lane) = (self.partials.cast::<T>(), lane_index());
        (partials + self.thread / WARP_LANES).store_if(lane.eq(0), in_warp(value));
        sync_block();
        let partial = (partials + lane).load();
        sync_block();
        in_warp(partial)
    }
}

/// A list in shared memory, in no order. It keeps [`THREADS`] items, and counts the rest.
#[derive(Clone, Copy)]
pub struct List<T> {
    pub items: Ptr<Shared, T>,
    pub count: Ptr<Shared, u32>,
}

impl<T: Scalar> List<T> {
    /// An empty list, from the next barrier on.
    pub fn new(shared: &mut SharedMemory) -> Self {
        let list = Self { items: shared.allocate(THREADS), count: shared.allocate(1) };
        list.count.store_if(thread_index().eq(0), 0u32);
        list
    }

    pub fn push_if(self, wanted: Val<bool>, item: Val<T>) {
        when(wanted, || {
            let place = self.count.atomic_add(1u32);
            (self.items + place).store_if(place.lt(THREADS), item);
        });
    }
}
