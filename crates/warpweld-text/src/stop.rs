//! Stop strings in streamed text.

use crate::Result;
use crate::patterns::Patterns;

/// Passes text through until a stop string appears, holding back whatever could still become one.
///
/// The first stop string to be complete wins, so the output does not depend on how the text was
/// cut into pieces.
///
/// ```
/// let mut stops = warpweld_text::StopStrings::new(["END"])?;
/// assert_eq!(stops.push("aE"), "a");
/// assert_eq!(stops.push("NDb"), "");
/// assert!(stops.stopped());
/// # Ok::<(), warpweld_text::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct StopStrings {
    patterns: Patterns,
    held: String,
    stopped: bool,
}

impl StopStrings {
    /// Watches for `stops`. Empty strings are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let patterns = Patterns::new(stops.into_iter().map(Into::into))?;
        Ok(Self { patterns, held: String::new(), stopped: false })
    }

    /// Takes the next piece and returns the text that is now certain to precede any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.stopped {
            return String::new();
        }
        let mut text = std::mem::take(&mut self.held) + piece;
        let stop = self.patterns.occurrences(&text).min_by_key(|found| (found.end, found.start));
        if let Some(stop) = stop {
            self.stopped = true;
            text.truncate(stop.start);
        } else {
            let undecided = self.patterns.beginnings(&text).next();
            self.held = text.split_off(undecided.unwrap_or(text.len()));
        }
        text
    }

    /// Whether a stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Ends the stream and returns the text that was held back in vain.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
