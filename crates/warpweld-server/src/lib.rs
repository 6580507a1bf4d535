//! An OpenAI-compatible HTTP server for Warpweld's engine.
//!
//! The engine has a thread to itself, which only schedules and computes. A request is checked,
//! templated and tokenized on a blocking thread, and its tokens become text and JSON on the
//! runtime's threads.

mod body;
mod choice;
mod error;
mod guard;
mod metrics;
mod model;
mod protocol;
mod response;
mod routes;
mod server;
mod worker;

pub use model::Served;
pub use server::{Notice, Options, serve};

/// Each thread's room to compile and follow the deepest schema. Only what is used takes memory.
const STACK_BYTES: usize = 128 << 20;
