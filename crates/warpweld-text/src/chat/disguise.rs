//! Keeps a message's text from turning into control tokens.
//!
//! A template joins its own markup and the messages into one string, after which the two cannot be
//! told apart. So before rendering, the first character of each control token that a message spells
//! is replaced by a code. The control tokens left in the rendered string are then the template's,
//! and the stretches between them are restored and tokenized as mere text.

use std::hash::{BuildHasher, RandomState};

use crate::{Result, Tokenizer};

/// The decimal digits of the largest code point.
const CHARACTER_DIGITS: usize = 7;

pub(super) struct Disguise<'a> {
    tokenizer: &'a Tokenizer,
    /// Starts each code. It is random, so that no message holds it, and all digits, which pass
    /// unchanged through `tojson`, `trim`, `upper` and the like.
    mark: String,
}

impl<'a> Disguise<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        // Octal has no 9, so digits just before a mark cannot start an earlier match.
        Self { tokenizer, mark: format!("9{:022o}", RandomState::new().hash_one(())) }
    }

    /// Disguises the control tokens in `text`, and any that the text after it could complete.
    pub(super) fn apply(&self, text: &str) -> String {
        let controls = &self.tokenizer.controls;
        let whole = controls.occurrences(text).map(|found| found.start);
        let mut starts: Vec<_> = whole.chain(controls.beginnings(text.trim_end())).collect();
        starts.sort_unstable();

        let mut disguised = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if starts.binary_search(&at).is_ok() {
                disguised += &format!("{}{:0CHARACTER_DIGITS$}", self.mark, u32::from(character));
            } else {
                disguised.push(character);
            }
        }
        disguised
    }

    /// The ids of a prompt rendered from disguised strings.
    pub(super) fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let mut controls: Vec<_> = self.tokenizer.controls.occurrences(prompt).collect();
        controls.sort_unstable_by_key(|control| control.start);
        controls.push(prompt.len()..prompt.len());

        let mut ids = Vec::new();
        let (mut encoded_to, mut text_start) = (0, 0);
        for control in controls {
            let text = prompt.get(text_start..control.start).unwrap_or_default();
            if text.contains(&self.mark) {
                ids.extend(self.tokenizer.encode_raw(&prompt[encoded_to..text_start])?);
                ids.extend(self.tokenizer.encode_text(&self.restore(text))?);
                encoded_to = control.start;
            }
            text_start = text_start.max(control.end);
        }
        ids.extend(self.tokenizer.encode_raw(&prompt[encoded_to..])?);
        Ok(ids)
    }

    fn restore(&self, text: &str) -> String {
        let mut pieces = text.split(&self.mark);
        let mut restored = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (code, rest) = piece.split_at_checked(CHARACTER_DIGITS).unwrap_or(("", piece));
            restored.extend(code.parse().ok().and_then(char::from_u32));
            restored += rest;
        }
        restored
    }
}
