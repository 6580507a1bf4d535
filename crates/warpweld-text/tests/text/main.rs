//! The crate's behaviour, on vocabularies small enough to check by eye.

mod chat;
mod fixture;
mod streaming;
mod tokenizer;
