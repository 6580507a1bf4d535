//! `warpweld run`.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use warpweld::{
    Chat, Error, Finish, Limits, Model, Penalties, Pretrained, Request, Sampling, Tokenizer,
};

use super::at_least;
use crate::console::{self, note};
use crate::device::DeviceArgs;
use crate::input::Input;
use crate::model::{ModelArg, load_engine, warn_past_training};

/// The room that an answer gets when neither `-n` nor `-c` says.
const ANSWER_TOKENS: usize = 4096;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    input: Input,
    /// Continue the text as it is, with no chat template. Control tokens in it are recognised
    #[arg(long)]
    raw: bool,
    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to generate; -1 for as many as the context holds
    #[arg(short, long = "n-predict", value_name = "N", default_value_t = -1)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    n: i64,
    /// End the answer before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Tokens of context; 0 for the model's own [default: the prompt and -n, or 4096 more]
    #[arg(short, long, value_name = "N", value_parser = at_least(0))]
    ctx_size: Option<usize>,
    /// Print one JSON object at the end instead of streaming text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingArgs {
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "T")]
    #[arg(default_value_t = Sampling::DEFAULT.temperature)]
    temp: f32,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = Sampling::DEFAULT.top_k)]
    top_k: usize,
    /// Keep the fewest tokens that hold this share of the probability; 1 keeps all
    #[arg(long, value_name = "P", default_value_t = Sampling::DEFAULT.top_p)]
    top_p: f32,
    /// Drop tokens less likely than this share of the likeliest; 0 keeps all
    #[arg(long, value_name = "P", default_value_t = Sampling::DEFAULT.min_p)]
    min_p: f32,
    /// How many of the latest tokens the penalties count; -1 for all
    #[arg(long, value_name = "N", default_value_t = Penalties::NONE.window_tokens as i64)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    repeat_last_n: i64,
    /// Divide the logits of those tokens by this; 1 changes nothing
    #[arg(long, value_name = "X", default_value_t = Penalties::NONE.repeat)]
    repeat_penalty: f32,
    /// Take this off the logits of those tokens
    #[arg(long, value_name = "X", default_value_t = Penalties::NONE.presence)]
    presence_penalty: f32,
    /// Take this off the logits of those tokens, for each time that they appear
    #[arg(long, value_name = "X", default_value_t = Penalties::NONE.frequency)]
    frequency_penalty: f32,
    /// Add to a token's logit, as in 15043+1.5 or 15043-inf. May be repeated
    #[arg(short, long, value_name = "ID±BIAS", value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Makes the answer repeatable [default: random]
    #[arg(short, long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    fn settings(&self) -> Sampling {
        let Self { temp: temperature, top_k, top_p, min_p, seed, .. } = *self;
        let penalties = Penalties {
            window_tokens: self.repeat_last_n.try_into().unwrap_or(usize::MAX),
            repeat: self.repeat_penalty,
            presence: self.presence_penalty,
            frequency: self.frequency_penalty,
        };
        Sampling { temperature, top_k, top_p, min_p, penalties, seed }
    }
}

fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("expected a token id and a signed number, as in 15043+1.5")
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let sampling = self.sampling.settings();
        sampling.check()?;
        let text = self.input.prompt()?;
        let files = self.model.open()?;
        let (model, tokenizer) = (files.model()?, files.tokenizer()?);
        let request = Request {
            max_tokens: self.max_tokens().unwrap_or(usize::MAX),
            sampling,
            logit_bias: self.sampling.logit_bias.clone(),
            ..Request::new(self.prompt(&files, &tokenizer, &text)?)
        };
        let (prompt_tokens, max_tokens) = (request.prompt.len(), request.max_tokens);
        // The cache is only as large as this request can fill.
        let context_tokens = request.most_tokens(self.context_tokens(&model, prompt_tokens))?;
        warn_past_training(&model, context_tokens);

        let mut engine = load_engine(&model, &self.device.open()?, Limits::new(context_tokens))?;
        let stops: Vec<&str> = self.stop.iter().map(String::as_str).collect();
        let mut generation = engine.generate(&tokenizer, request, &stops)?;
        let (start, mut prompt_time, mut text) = (Instant::now(), None, String::new());
        while let Some(piece) = generation.next().transpose()? {
            if prompt_time.is_none() && !generation.answer().tokens().is_empty() {
                prompt_time = Some(start.elapsed());
            }
            if !self.json {
                console::write(&piece)?;
            }
            text += &piece;
        }
        let (time, answer) = (start.elapsed(), generation.answer());

        if self.json {
            console::write_json(&json!({
                "text": text,
                "tokens": answer.tokens(),
                "prompt_tokens": prompt_tokens,
                "finish_reason": answer.finish(),
            }))?;
        } else {
            console::write("\n")?;
        }
        let answer_tokens = answer.tokens().len();
        if answer.finish() == Some(Finish::Length) && answer_tokens < max_tokens {
            note!("the answer filled the context of {context_tokens} tokens; -c sets a larger one");
        }
        let prompt_time = prompt_time.unwrap_or(time);
        note!(
            "prompt: {prompt_tokens} tokens{}; answer: {answer_tokens} tokens{}",
            rate(prompt_tokens, prompt_time),
            // The first token comes with the prompt.
            rate(answer_tokens.saturating_sub(1), time - prompt_time),
        );
        Ok(())
    }

    fn max_tokens(&self) -> Option<usize> {
        self.n.try_into().ok()
    }

    fn context_tokens(&self, model: &Model, prompt_tokens: usize) -> usize {
        let answer_tokens = self.max_tokens().unwrap_or(ANSWER_TOKENS);
        match self.ctx_size {
            None => model.context_tokens().min(prompt_tokens.saturating_add(answer_tokens)),
            Some(0) => model.context_tokens(),
            Some(tokens) => tokens,
        }
    }

    fn prompt(&self, files: &Pretrained, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        if !self.raw {
            match files.chat_template() {
                Err(Error::NoChatTemplate) if self.system.is_none() => {
                    note!("the model has no chat template, so it continues the text as with --raw");
                }
                template => {
                    let mut chat = Chat::default();
                    self.system.iter().for_each(|system| chat.push("system", system));
                    chat.push("user", text);
                    return Ok(template?.encode(tokenizer, &chat)?);
                }
            }
        }
        Ok(tokenizer.encode_prompt(text)?)
    }
}

fn rate(tokens: usize, time: Duration) -> String {
    match tokens {
        0 => String::new(),
        _ => format!(" at {:.1} a second", tokens as f64 / time.as_secs_f64()),
    }
}
