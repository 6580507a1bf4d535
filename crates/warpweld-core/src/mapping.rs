//! Mapped files, whose pages a back end can give up once it has its own copy of them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;

/// Reading a byte may bring in as much as a huge page around it, which may have been released before.
#[cfg(unix)]
const REACH_BYTES: usize = 2 << 20;

/// Weights are slices of slices by the time that they are packed, so only their addresses can tell
/// which file they lie in.
static MAPPINGS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

fn mappings() -> MutexGuard<'static, Vec<Weak<Mmap>>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The bytes of a mapped file, which [`release`] will know as such.
///
/// # Safety
/// `mapping` must show a file as it is: it may be neither anonymous nor a changed private copy.
pub unsafe fn share(mapping: Mmap) -> Bytes {
    let (mapping, mut mappings) = (Arc::new(mapping), mappings());
    mappings.retain(|known| known.strong_count() > 0);
    mappings.push(Arc::downgrade(&mapping));
    Bytes::from_owner(Shared(mapping))
}

/// Stops counting `bytes` and their surroundings as this process's resident memory, if they lie in a
/// [shared](share) file. They can still be read, from the system's cache or the disk.
pub fn release(bytes: &[u8]) {
    let holds = |mapping: &Arc<Mmap>| mapping.as_ptr_range().contains(&bytes.as_ptr());
    let found = mappings().iter().filter_map(Weak::upgrade).find(holds);
    #[cfg(unix)]
    if let Some(mapping) = found {
        let offset = bytes.as_ptr().addr() - mapping.as_ptr().addr();
        let start = offset.saturating_sub(REACH_BYTES);
        let end = (offset + bytes.len() + REACH_BYTES).min(mapping.len());
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the pages come back from the file as they were. A refusal only leaves them resident.
        let _ = unsafe { mapping.unchecked_advise_range(advice, start, end - start) };
    }
    #[cfg(not(unix))]
    drop(found);
}
