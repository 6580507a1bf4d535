//! What `/metrics` exports.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use warpweld_engine::Stats;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    engine: Mutex<Stats>,
    responses: Family<[(&'static str, u16); 1], Counter<u64, AtomicU64>>,
    pub first_token_seconds: Histogram,
}

impl Metrics {
    pub fn new(engine: Stats) -> Self {
        let first_token_seconds = Histogram::new(exponential_buckets(0.005, 2.0, 15));
        Self { engine: Mutex::new(engine), responses: Family::default(), first_token_seconds }
    }

    pub fn set_engine(&self, stats: Stats) {
        *self.engine.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    /// Everything, in Prometheus's text format. Where vLLM has the same measure, it has vLLM's name,
    /// which routers and dashboards look for.
    pub fn text(&self) -> String {
        let stats = *self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        let usage = stats.held_pages as f64 / stats.pages as f64;
        let mut registry = Registry::default();
        for (name, help, value) in [
            ("vllm:num_requests_running", "Requests in the batch", stats.running as f64),
            ("vllm:num_requests_waiting", "Requests in the queue", stats.waiting as f64),
            ("vllm:kv_cache_usage_perc", "The share of pages that requests hold, 0 to 1", usage),
            ("warpweld:cache_pages", "Pages in the cache", stats.pages as f64),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        for (name, help, count) in [
            ("vllm:prompt_tokens", "Tokens of the prompts that were started", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Those found in the cache", stats.cached_tokens),
            ("vllm:generation_tokens", "Tokens generated", stats.generated_tokens),
            ("vllm:num_preemptions", "Times that a request gave up its pages", stats.preemptions),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", stats.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Those accepted", stats.accepted_tokens),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        let help = "From a request's arrival to its first token";
        registry.register(
            "vllm:time_to_first_token_seconds",
            help,
            self.first_token_seconds.clone(),
        );
        registry.register("warpweld:responses", "HTTP responses", self.responses.clone());
        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}
