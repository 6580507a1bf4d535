//! A quantised LLM engine on fused GPU kernels written in Rust.
//!
//! ```no_run
//! use warpweld::{Chat, Device, Engine, Limits, Pretrained, Request};
//!
//! let files = Pretrained::open("HuggingFaceTB/SmolLM2-360M-Instruct")?;
//! let tokenizer = files.tokenizer()?;
//! let mut engine = Engine::new(&files.model()?, &Device::auto()?, Limits::new(4096), &|_| {})?;
//!
//! let mut chat = Chat::default();
//! chat.push("user", "Why is the sky blue?");
//! let prompt = files.chat_template()?.encode(&tokenizer, &chat)?;
//! for piece in engine.generate(&tokenizer, Request::new(prompt), &[])? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), warpweld::Error>(())
//! ```
//!
//! To answer many requests at once, [`submit`](Engine::submit) them and [`step`](Engine::step) the
//! engine, or put it behind the [`server`].

pub use warpweld_engine::*;
pub use warpweld_formats as formats;
pub use warpweld_ops as ops;
pub use warpweld_ops::{Device, DeviceKind, DeviceOptions};
pub use warpweld_server as server;
pub use warpweld_text as text;
pub use warpweld_text::{Chat, ChatTemplate, Tokenizer};
