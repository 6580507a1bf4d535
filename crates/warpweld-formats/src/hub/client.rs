//! HTTP requests about one repository.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, StatusCode, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::{Hub, HubName};
use crate::Result;

const MAX_REDIRECTS: usize = 10;
/// How long a connection may stay silent.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Client<'a> {
    pub(super) name: &'a HubName,
    agent: Agent,
    endpoint: Url,
    token: Option<&'a str>,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, name: &'a HubName) -> Result<Self> {
        let endpoint = Url::parse(&hub.endpoint).ok();
        let endpoint = endpoint
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| name.error(format!("HF_ENDPOINT {:?} is not a URL", hub.endpoint)))?;
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls_graviola::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("warpweld/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        Ok(Self { name, agent: config.build().into(), endpoint, token: hub.token.as_deref() })
    }

    /// The address of `path` at the endpoint, escaped as needed.
    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    /// A successful response for `url`, asked for from `start_bytes` on.
    ///
    /// Redirects are followed here so that the token goes only to the endpoint's own scheme, host
    /// and port: the Hub sends large files on to other hosts.
    pub(super) fn get(&self, mut url: Url, start_bytes: u64) -> Result<Response<Body>> {
        for _ in 0..=MAX_REDIRECTS {
            if url.scheme() == "https" && !cpu_can_encrypt() {
                let problem =
                    "this CPU is too old for the built-in TLS; fetch it with `hf download`";
                return Err(self.name.error(problem));
            }
            let mut request = self.agent.get(url.as_str());
            if let Some(token) = self.token.filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            if start_bytes > 0 {
                request = request.header(header::RANGE, format!("bytes={start_bytes}-"));
            }
            let host = url.origin().ascii_serialization();
            let response = request.call();
            let response =
                response.map_err(|e| self.name.error(format!("cannot reach {host}: {e}")))?;

            let status = response.status();
            let next = header_text(&response, "location").and_then(|next| url.join(next).ok());
            match next {
                Some(next) if status.is_redirection() => url = next,
                _ if status.is_success() => return Ok(response),
                _ => {
                    return Err(self
                        .name
                        .error(format!("{host} answered {status}: {}", advice(status))));
                }
            }
        }
        Err(self.name.error("too many redirects"))
    }
}

pub(super) fn header_text<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn advice(status: StatusCode) -> &'static str {
    match status.as_u16() {
        // The Hub does not tell strangers whether a repository is private or does not exist.
        401 => "check the name; a private or gated model needs a valid HF_TOKEN",
        403 => "access is refused; if the model is gated, accept its terms on its page",
        404 => "there is no such model or file; check the name",
        429 => "wait a while, or set HF_TOKEN for a higher limit",
        _ => "try again later",
    }
}

/// The TLS provider has no portable fallback, and panics where these instructions are missing.
fn cpu_can_encrypt() -> bool {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::is_x86_feature_detected as has;
            has!("aes") && has!("pclmulqdq") && has!("avx2") && has!("bmi2") && has!("adx")
        }
        target_arch = "aarch64" => {
            use std::arch::is_aarch64_feature_detected as has;
            has!("aes") && has!("pmull") && has!("sha2")
        }
        _ => false,
    }
}
