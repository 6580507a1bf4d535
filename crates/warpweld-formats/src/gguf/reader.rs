//! A cursor over bytes that are not trusted.

/// A value, or in words why there is none.
pub(super) type Parsed<T> = Result<T, String>;

#[derive(Clone)]
pub(super) struct Reader<'a> {
    pub(super) rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub(super) fn take(&mut self, length_bytes: usize) -> Parsed<&'a [u8]> {
        self.rest.split_off(..length_bytes).ok_or_else(|| "the file is cut off here".into())
    }

    pub(super) fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub(super) fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn size(&mut self) -> Parsed<usize> {
        let size = u64::from_le_bytes(self.array()?);
        size.try_into().map_err(|_| format!("{size} is too large for this machine"))
    }

    /// The number of things that follow, each of `least_bytes` or more. A count that cannot fit in
    /// the file fails here, so no loop or allocation is ever sized by one.
    pub(super) fn count(&mut self, least_bytes: usize) -> Parsed<usize> {
        match self.size()? {
            count if count <= self.rest.len() / least_bytes => Ok(count),
            count => {
                Err(format!("a length of {count} passes the end; the file is cut off or damaged"))
            }
        }
    }

    /// A length and that many bytes.
    pub(super) fn string(&mut self) -> Parsed<&'a [u8]> {
        let length_bytes = self.count(1)?;
        self.take(length_bytes)
    }
}
