//! The sizes and options of a random model.

use crate::WeightType;
use crate::plan::{Activation, CacheType, Heads, Pairing, Sharing};

/// The sizes and options of a random model.
#[derive(Clone, Debug)]
pub struct Shape {
    /// The number of layers, each with a mixer of tokens and a feed-forward network.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The inner width of the feed-forward network, or of each routed expert.
    pub ffn: usize,
    /// The shape of attention.
    pub heads: Heads,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The types that the matrices take in turn.
    pub types: Vec<WeightType>,
    /// How rope pairs values.
    pub pairing: Pairing,
    /// How many pairs rope turns, if not the whole head.
    pub rope_pairs: Option<usize>,
    /// What rope multiplies the pairs by.
    pub rope_magnitude: f32,
    /// Whether the layers' products have biases.
    pub biases: bool,
    /// Whether the heads of q and k are normalised.
    pub head_norms: bool,
    /// Whether the logits come from the embedding table.
    pub tied: bool,
    /// What the embedding is multiplied by.
    pub embedding_scale: f32,
    /// How many positions are learned, if any are.
    pub positions: Option<usize>,
    /// Whether the residual's norms are LayerNorm.
    pub layer_norms: bool,
    /// Whether what a sublayer adds to the residual is normalised first.
    pub post_norms: bool,
    /// The feed-forward network's activation.
    pub activation: Activation,
    /// Whether the feed-forward network has an `up` matrix.
    pub up: bool,
    /// The window of attention in layers 0, 2, 4 and so on.
    pub window: Option<usize>,
    /// Whether attention's output is gated.
    pub gated: bool,
    /// What attention's caches hold.
    pub cache: CacheType,
    /// What takes the place of attention in layers 0, 2, 4 and so on.
    pub delta_net: Option<DeltaShape>,
    /// What takes the place of every feed-forward network.
    pub experts: Option<ExpertsShape>,
}

/// The sizes of a [`DeltaNet`](crate::plan::DeltaNet).
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    /// The heads of q and of k.
    pub key_heads: usize,
    /// The heads of v.
    pub value_heads: usize,
    /// The values in a head of q or k.
    pub key_dim: usize,
    /// The values in a head of v.
    pub value_dim: usize,
    /// Which key head a value head reads.
    pub sharing: Sharing,
    /// The tokens that the convolution spans.
    pub taps: usize,
}

/// The sizes of [`Experts`](crate::plan::Experts).
#[derive(Clone, Copy, Debug)]
pub struct ExpertsShape {
    /// The experts that tokens are routed to.
    pub routed: usize,
    /// How many of them a token uses.
    pub chosen: usize,
    /// The inner width of the shared expert, if there is one.
    pub shared_ffn: Option<usize>,
}

impl Default for DeltaShape {
    fn default() -> Self {
        let sharing = Sharing::Tiled;
        Self { key_heads: 2, value_heads: 4, key_dim: 64, value_dim: 64, sharing, taps: 4 }
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            layers: 2,
            hidden: 256,
            ffn: 512,
            heads: Heads { query: 4, kv: 2, dim: 64 },
            vocabulary: 300,
            types: WeightType::DESCRIBED.to_vec(),
            pairing: Pairing::Adjacent,
            rope_pairs: None,
            rope_magnitude: 1.0,
            biases: false,
            head_norms: false,
            tied: false,
            embedding_scale: 1.0,
            positions: None,
            layer_norms: false,
            post_norms: false,
            activation: Activation::Silu,
            up: true,
            window: None,
            gated: false,
            cache: CacheType::F16,
            delta_net: None,
            experts: None,
        }
    }
}

impl Shape {
    /// Like GPT-2, with 1,024 learned positions.
    pub fn gpt2() -> Self {
        Self {
            rope_pairs: Some(0),
            biases: true,
            tied: true,
            positions: Some(1024),
            layer_norms: true,
            activation: Activation::GeluTanh,
            up: false,
            ..Self::default()
        }
    }

    /// Like Gemma 3, with a window of 8.
    pub fn gemma3() -> Self {
        Self {
            tied: true,
            embedding_scale: 16.0,
            post_norms: true,
            activation: Activation::GeluTanh,
            window: Some(8),
            ..Self::qwen3()
        }
    }

    /// Like Qwen3.
    pub fn qwen3() -> Self {
        Self { pairing: Pairing::Halves, head_norms: true, ..Self::default() }
    }

    /// Like Qwen3 with experts: 2 of 8.
    pub fn qwen3_moe() -> Self {
        let experts = Some(ExpertsShape { routed: 8, chosen: 2, shared_ffn: None });
        Self { ffn: 256, experts, ..Self::qwen3() }
    }

    /// Like Qwen3.5: a DeltaNet, then gated attention with a quarter of each head rotated.
    pub fn qwen35() -> Self {
        let delta_net = Some(DeltaShape::default());
        Self { rope_pairs: Some(8), gated: true, delta_net, ..Self::qwen3() }
    }

    /// Like Qwen3.5 with experts: 3 of 8, and a shared one.
    pub fn qwen35_moe() -> Self {
        let experts = Some(ExpertsShape { routed: 8, chosen: 3, shared_ffn: Some(256) });
        Self { ffn: 256, experts, ..Self::qwen35() }
    }
}
