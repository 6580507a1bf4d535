//! The pages of the key and value cache that no sequence holds.

use warpweld_core::PAGE_TOKENS;

/// The pages that hold `tokens` positions.
pub(crate) fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

/// One sequence's pages, in the order of its positions. Only a [`PagePool`] makes them, and they
/// cannot be copied, so no page has two holders.
#[derive(Debug, Default)]
pub(crate) struct PageTable(Vec<u32>);

impl PageTable {
    /// The pages of the first `tokens` positions.
    pub fn covering(&self, tokens: usize) -> &[u32] {
        &self.0[..pages_for(tokens)]
    }
}

/// Hands out page numbers. The memory that they stand for belongs to the program.
#[derive(Debug)]
pub(crate) struct PagePool {
    /// A stack, so that the pages used last, which are still in memory, are used again first.
    free: Vec<u32>,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        Self { free: (0..pages as u32).rev().collect() }
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// Lengthens `table` to hold `tokens` positions. If too few pages are free it takes none, and
    /// returns false.
    #[must_use]
    pub fn grow(&mut self, table: &mut PageTable, tokens: usize) -> bool {
        let wanted = pages_for(tokens).saturating_sub(table.0.len());
        let Some(left) = self.free.len().checked_sub(wanted) else { return false };
        table.0.extend(self.free.drain(left..).rev());
        true
    }

    pub fn give_back(&mut self, table: PageTable) {
        self.free.extend(table.0.into_iter().rev());
    }
}
