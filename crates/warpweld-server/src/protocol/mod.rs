//! OpenAI's protocol: what a request asks for, and how the answer is written.

pub mod chat;
mod message;
mod schema;
mod settings;
pub mod text;
pub mod tokens;
mod writer;

use std::time::{SystemTime, UNIX_EPOCH};

use warpweld_engine::Request;

pub use self::writer::Writer;
use crate::choice::Choice;

/// A request that has been checked and is ready to run.
pub struct Order {
    /// One for each answer, and at least one.
    pub requests: Vec<Request>,
    /// How each answer is read.
    pub choice: Choice,
    pub writer: Writer,
    pub delivery: Delivery,
}

#[derive(Clone, Copy, Debug)]
pub enum Delivery {
    Whole,
    Streamed { with_usage: bool },
}

pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
