//! How vocabularies write arbitrary bytes as printable text.

/// SentencePiece's stand-in for a space.
pub(crate) const WORD_MARK: &str = "▁";

/// The bytes that the byte-level alphabet moves to U+0100 onwards, in that order. Every other byte
/// is written as its Latin-1 character.
const UNPRINTABLE: [u8; 68] = {
    let mut bytes = [0; 68];
    let (mut byte, mut count) = (0, 0);
    while count < bytes.len() {
        if matches!(byte, 0..=b' ' | 0x7F..=0xA0 | 0xAD) {
            bytes[count] = byte;
            count += 1;
        }
        byte += 1;
    }
    bytes
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// GPT-2's: one character a byte.
    ByteLevel,
    /// Text as it is, except for [`WORD_MARK`] and tokens such as `<0x0A>`, which stand for a byte.
    SentencePiece,
}

impl Spelling {
    /// The bytes that `token` stands for.
    pub(crate) fn bytes(self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => token
                .chars()
                .map(spelled_byte)
                .collect::<Option<_>>()
                .unwrap_or_else(|| token.into()),
            Self::SentencePiece => match named_byte(token) {
                Some(byte) => vec![byte],
                None => token.replace(WORD_MARK, " ").into(),
            },
        }
    }
}

fn spelled_byte(letter: char) -> Option<u8> {
    u8::try_from(letter).ok().or_else(|| UNPRINTABLE.get(letter as usize - 0x100).copied())
}

fn named_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
