//! Grammars that an answer is held to, through llguidance.

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use warpweld_text::Tokenizer;

use crate::{Error, Result};

/// A vocabulary, indexed so that grammars can be compiled for it.
pub struct Grammars(ParserFactory);

impl Grammars {
    /// Indexes the tokenizer of a model with `vocabulary` logits.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let ends = tokenizer.end_tokens().iter().copied().filter(|&id| (id as usize) < vocabulary);
        let ends: Vec<_> = ends.collect();
        let &end = ends.first().ok_or_else(|| failure("the model has no end token"))?;
        // The marker keeps a token that adds no text from matching any.
        let spelling = |id| match tokenizer.token_bytes(id) {
            bytes if !bytes.is_empty() && !tokenizer.is_end(id) => bytes,
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
        };
        let spellings: Vec<_> = (0..vocabulary as u32).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &spellings);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(failure)?;
        // Either would quote the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// Compiles a grammar in llguidance's variant of Lark, such as
    /// [`ReplyForm::grammar`](warpweld_text::ReplyForm::grammar) writes.
    pub fn compile(&self, lark: &str) -> Result<Grammar> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark.into()));
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask_or_eos().map_err(failure)?;
        Ok(Grammar(Box::new(matcher)))
    }
}

/// A compiled grammar, and how far an answer has come in it. Once the answer is complete, it allows
/// only the tokenizer's end tokens.
#[derive(Clone)]
pub struct Grammar(Box<Matcher>);

impl Grammar {
    /// `logits`, with those of the tokens that cannot come next at −∞.
    pub(crate) fn mask(&mut self, logits: &[f32]) -> Result<Vec<f32>> {
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        self.0.compute_mask_or_eos().map_err(failure)?.iter_set_entries(|token| {
            if let Some(&logit) = logits.get(token) {
                masked[token] = logit;
            }
        });
        Ok(masked)
    }

    pub(crate) fn accept(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map_err(failure)
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// llguidance goes on to list the grammar, after a first line that names the cause.
fn failure(error: impl fmt::Display) -> Error {
    Error::Grammar(error.to_string().lines().next().unwrap_or_default().into())
}
