//! Failures, in OpenAI's form.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use warpweld_engine::Error;

use crate::body::json_response;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// The most of a message that is sent. Some quote the request, which may be megabytes long.
const MOST_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MOST_MESSAGE_BYTES));
        Self { status, message, param: None, code: None }
    }

    /// The field `param` of the request is at fault.
    pub fn invalid(param: &str, reason: impl std::fmt::Display) -> Self {
        let param = &param[..param.floor_char_boundary(MOST_MESSAGE_BYTES / 2)];
        let error = Self::new(StatusCode::BAD_REQUEST, format!("{param}: {reason}"));
        Self { param: Some(param.into()), ..error }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let with = |status| Self::new(status, error.to_string());
        match error {
            Error::PromptTooLong { .. } => {
                with(StatusCode::BAD_REQUEST).with_code("context_length_exceeded")
            }
            Error::Request(_) | Error::Grammar(_) | Error::Text(_) | Error::NoChatTemplate => {
                with(StatusCode::BAD_REQUEST)
            }
            _ => with(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl From<warpweld_text::Error> for ApiError {
    fn from(error: warpweld_text::Error) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.to_json())).into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, to)| (name, HeaderValue::from_static(to))));
        response
    }
}

/// Returns [`ApiError::invalid`] with a formatted reason unless the condition holds.
macro_rules! require {
    ($holds:expr, $param:expr, $($reason:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::ApiError::invalid($param, format_args!($($reason)+)));
        }
    }};
}

pub(crate) use require;
