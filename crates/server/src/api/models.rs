//! The list of models, with the fields of both OpenAI's and Anthropic's.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::App;
use crate::failure::{Failure, Family};
use crate::models::{Entry, Models};

/// A file does not say when its model was made. Both APIs take the epoch for that.
fn describe(model: &Entry) -> Value {
    let context = model.context();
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
        "architecture": {"input_modalities": if model.sees { &["text", "image"][..] } else { &["text"] }},
        "state": model.presence().name(),
    })
}

fn respond(body: Result<Value, Failure>, request: &Request) -> Response {
    body.map_or_else(|failure| failure.response(Family::of(request)), |body| Json(body).into_response())
}

pub async fn list(State(app): State<Arc<App>>, request: Request) -> Response {
    let list = |models: &Models| {
        let data: Vec<_> = models.all().iter().map(describe).collect();
        let [first, last] = [data.first(), data.last()].map(|model| model.map(|model| &model["id"]));
        json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})
    };
    respond(app.models().map(list), &request)
}

pub async fn one(State(app): State<Arc<App>>, Path(name): Path<String>, request: Request) -> Response {
    respond(app.models().and_then(|models| models.named(&name)).map(describe), &request)
}
