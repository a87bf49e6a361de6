//! The list of models, with the fields of both OpenAI's and Anthropic's.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::App;
use crate::failure::{Failure, Family};
use crate::settings::Model;

/// A file does not say when its model was made. Both APIs take the epoch for that.
fn describe(model: &Model) -> Value {
    let context = model.chat.engine().context();
    json!({
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "redlite",
        "max_model_len": context,
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

fn respond(body: Result<Value, Failure>, request: &Request) -> Response {
    body.map_or_else(|failure| failure.response(Family::of(request)), |body| Json(body).into_response())
}

pub async fn list(State(app): State<Arc<App>>, request: Request) -> Response {
    let list = |model: &Model| json!({"object": "list", "data": [describe(model)], "has_more": false, "first_id": model.name, "last_id": model.name});
    respond(app.model().map(list), &request)
}

pub async fn one(State(app): State<Arc<App>>, Path(name): Path<String>, request: Request) -> Response {
    let found = app.model().and_then(|model| match model.name == name {
        true => Ok(describe(model)),
        false => Err(Failure::new(StatusCode::NOT_FOUND, format!("there is no model {name:?}, only {:?}", model.name))),
    });
    respond(found, &request)
}
