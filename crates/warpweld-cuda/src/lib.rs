//! Warpweld's NVIDIA GPU back end.
//!
//! | Module | Its job |
//! |---|---|
//! | [`runtime`] | Memory, the kernel cache, launches and graphs, on the driver or in the simulator |
//! | [`weights`] | The packed layout, packing into it, and decoding it in registers |
//! | [`stage`] | What a stage is handed: its team, its ring of weights, its link to other steps |
//! | [`embed`], [`norm`], [`product`], [`attention`] | The stages, and each as a kernel of its own |
//! | [`weld`] | Stages composed into one persistent kernel |
//! | `sample` | Choosing tokens from logits, and feeding them back |
//! | `program` | Lowering a plan to those kernels, behind [`Cuda`] |

pub mod attention;
pub mod embed;
pub mod norm;
pub mod product;
mod program;
pub mod runtime;
mod sample;
pub mod stage;
pub mod weights;
pub mod weld;

pub use program::Cuda;

#[doc(hidden)]
pub fn tune(name: &str, default: u32) -> u32 {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}
