//! Tokenizers, chat templates and stop strings for Warpweld.
