//! The crate's behaviour, on vocabularies small enough to check by eye.

mod chat;
mod fixture;
mod reply;
mod streaming;
mod tokenizer;
