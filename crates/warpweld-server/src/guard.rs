//! Who may ask: the API key, and the origins of web pages.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::body;
use crate::error::ApiError;

/// Passes only requests that bear the key.
pub async fn require_key(State(key): State<Arc<str>>, request: Request, next: Next) -> Response {
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|h| h.to_str().ok());
    let is_right =
        credentials.and_then(|text| text.split_once(' ')).is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer")
                && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
        });
    if is_right {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    refuse(request, ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Refuses requests from web pages, except those of the `allowed` origins.
///
/// Withholding CORS headers would only keep a page from reading the answer, not from asking.
pub async fn check_origin(
    State(allowed): State<Arc<[String]>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else {
        return next.run(request).await;
    };
    let is_origin = |name: &str| name.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    if !allowed.iter().any(|name| name == "*" || is_origin(name.trim_end_matches('/'))) {
        let message = "requests from this web origin are refused; --cors-origin allows one";
        return refuse(request, ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let mut response = if request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        let headers = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
        (StatusCode::NO_CONTENT, headers, ()).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (header::VARY, HeaderValue::from_static("Origin")),
    ]);
    response
}

fn refuse(request: Request, error: ApiError) -> Response {
    body::discard(request.into_body().into_data_stream());
    error.into_response()
}
