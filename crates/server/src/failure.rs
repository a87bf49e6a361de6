//! A refused or failed request, in each API's own shape.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use redlite_backend::Error as BackendError;
use redlite_engine::Error as EngineError;
use serde_json::{Value, json};

/// Seconds after which a client should try a busy or loading server again.
const RETRY_AFTER: HeaderValue = HeaderValue::from_static("2");

/// Characters of a message, which may quote a request of any length.
const MAX_MESSAGE: usize = 1000;

/// Whose error shape a client expects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    OpenAi,
    Anthropic,
}

impl Family {
    pub fn of(request: &Request) -> Self {
        let anthropic =
            request.uri().path().contains("/messages") || request.headers().contains_key("anthropic-version");
        if anthropic { Self::Anthropic } else { Self::OpenAi }
    }
}

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// The prompt's length and the context's, when the one exceeds the other.
    overflow: Option<(usize, usize)>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: format!("{:.MAX_MESSAGE$}", message.into()), param: None, overflow: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    /// Agents match on the wording of an overflow to know that they must compact their history.
    pub fn body(&self, family: Family) -> Value {
        let message = match (self.overflow, family) {
            (None, _) => self.message.clone(),
            (Some((prompt, context)), Family::Anthropic) => {
                format!("prompt is too long: {prompt} tokens > {context} maximum")
            }
            (Some((prompt, context)), Family::OpenAi) => format!(
                "This model's maximum context length is {context} tokens. However, your messages resulted in \
                 {prompt} tokens. Please reduce the length of the messages."
            ),
        };
        let invalid = "invalid_request_error";
        let (anthropic_type, openai_type, code) = match self.status.as_u16() {
            401 => ("authentication_error", invalid, Some("invalid_api_key")),
            403 => ("permission_error", invalid, None),
            404 => ("not_found_error", invalid, None),
            413 => ("request_too_large", invalid, None),
            429 => ("rate_limit_error", "rate_limit_error", Some("rate_limit_exceeded")),
            503 => ("overloaded_error", "server_error", None),
            500.. => ("api_error", "server_error", None),
            _ => (invalid, invalid, self.overflow.map(|_| "context_length_exceeded")),
        };
        match family {
            Family::Anthropic => json!({"type": "error", "error": {"type": anthropic_type, "message": message}}),
            Family::OpenAi => {
                json!({"error": {"message": message, "type": openai_type, "param": self.param, "code": code}})
            }
        }
    }

    pub fn response(&self, family: Family) -> Response {
        let mut response = (self.status, Json(self.body(family))).into_response();
        match self.status.as_u16() {
            401 => response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            429 | 503 => response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER),
            _ => None,
        };
        response
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.response(Family::OpenAi)
    }
}

impl From<redlite_chat::Error> for Failure {
    fn from(error: redlite_chat::Error) -> Self {
        let invalid = Self::invalid(error.to_string());
        let redlite_chat::Error::Engine(error) = error else { return invalid };
        let status = match error {
            EngineError::ContextOverflow { prompt, context } => {
                return Self { overflow: Some((prompt, context)), ..invalid };
            }
            // Clients should not learn where files lie.
            EngineError::ModelChanged { path } => {
                let error = EngineError::ModelChanged { path: path.file_name().unwrap_or_default().into() };
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string());
            }
            EngineError::TowerChanged { path } => {
                let error = EngineError::TowerChanged { path: path.file_name().unwrap_or_default().into() };
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string());
            }
            EngineError::Backend(error) if matches!(*error, BackendError::OutOfMemory { .. }) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ if error.is_bad_request() => StatusCode::BAD_REQUEST,
            EngineError::Busy { .. } | EngineError::AllLent => StatusCode::TOO_MANY_REQUESTS,
            EngineError::Stopped => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, ..invalid }
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed on this request; its log has the cause")
    }
}
