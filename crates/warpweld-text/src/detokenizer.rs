//! Whole characters from tokens that may each hold only part of one.

/// Turns a stream of [token bytes](crate::Tokenizer::token_bytes) into text.
///
/// Only the unfinished character at the end is held back. Invalid bytes become U+FFFD at once, so
/// the pieces join to what [`String::from_utf8_lossy`] makes of all the bytes.
///
/// ```
/// let mut stream = warpweld_text::Detokenizer::default();
/// assert_eq!(stream.push(b" \xF0\x9F"), " ");
/// assert_eq!(stream.push(b"\x98\x80!"), "😀!");
/// ```
#[derive(Debug, Clone, Default)]
pub struct Detokenizer {
    held: Vec<u8>,
}

impl Detokenizer {
    /// Takes the next token's bytes and returns the characters that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.release(self.held.len() - if unfinished { tail.len() } else { 0 })
    }

    /// Ends the stream. A character left unfinished becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }

    fn release(&mut self, length_bytes: usize) -> String {
        String::from_utf8_lossy(self.held.drain(..length_bytes).as_slice()).into_owned()
    }
}
