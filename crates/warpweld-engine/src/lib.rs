//! Warpweld's LLM engine: model plans, the paged cache and sampling.
