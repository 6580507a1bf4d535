//! The map of a block's shared memory.

use crate::builder;
use crate::isa::special::shared_base;
use crate::kernel::SHARED_ALIGN_BYTES;
use crate::pointer::{Ptr, Shared};
use crate::record::Record;

/// Hands out shared memory, front to back. The kernel is launched with the most that any copy used.
///
/// A copy hands out the same bytes again: that is how stages that never run together overlay their scratch.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedMemory {
    used_bytes: u32,
}

impl SharedMemory {
    /// All of the block's shared memory, from its first byte.
    pub fn new() -> Self {
        Self::default()
    }

    /// Room for `len` elements, aligned for 16-byte accesses.
    #[track_caller]
    pub fn allocate<T: Record>(&mut self, len: u32) -> Ptr<Shared, T> {
        self.allocate_aligned(len, 16)
    }

    /// Room for `len` elements at a multiple of `align_bytes`, a power of two up to 1,024.
    #[track_caller]
    pub fn allocate_aligned<T: Record>(&mut self, len: u32, align_bytes: u32) -> Ptr<Shared, T> {
        assert!(
            align_bytes.is_power_of_two() && align_bytes <= SHARED_ALIGN_BYTES,
            "shared memory cannot be aligned to {align_bytes} bytes"
        );
        let start = self.used_bytes.next_multiple_of(align_bytes.max(T::ALIGN_BYTES as u32));
        let end = u64::from(start) + u64::from(len) * T::BYTES as u64;
        self.used_bytes = end.try_into().expect("shared memory has 32-bit addresses");
        builder::with(|builder| {
            builder.program.shared_bytes = builder.program.shared_bytes.max(self.used_bytes);
        });
        Ptr::from_address(shared_base() + start)
    }

    /// Where the next allocation would start, before it is aligned.
    pub fn used_bytes(self) -> u32 {
        self.used_bytes
    }
}
