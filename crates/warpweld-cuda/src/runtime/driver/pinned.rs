//! Page-locked host memory.

use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, result};

use crate::runtime::device::HostMemory;

/// Unlike cudarc's pinned slices it is not write-combined, since the host reads results from it.
pub struct PinnedMemory {
    start: NonNull<u8>,
    context: Arc<CudaContext>,
}

// SAFETY: this type only owns the memory; whoever goes through `start` orders the accesses.
unsafe impl Send for PinnedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: a context is current, and on success the driver returns `bytes` of memory.
        let start = unsafe {
            let start = result::malloc_host(bytes, 0)?.cast::<u8>();
            start.write_bytes(0, bytes);
            NonNull::new_unchecked(start)
        };
        Ok(Self { start, context: context.clone() })
    }
}

impl HostMemory for PinnedMemory {
    fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the driver allocated it, and its owners wait for their copies before they drop it.
        super::release(&self.context, || unsafe { result::free_host(self.start.as_ptr().cast()) });
    }
}
