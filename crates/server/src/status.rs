//! Whether the server is ready, its figures, and what the page shows of it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use redlite_backend::MemoryPlan;
use serde_json::{Value, json};

use crate::app::App;
use crate::failure::Failure;
use crate::metrics::Held;
use crate::settings::Model;

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, Failure> {
    app.model()?.chat.engine().health().map_err(redlite_chat::Error::from)?;
    Ok(Json(json!({"status": "ok"})))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, Failure> {
    let held = Held { requests: app.room.used(), stored: app.responses.bytes() };
    let text = app.metrics.expose(app.model()?.chat.engine(), held);
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

pub async fn status(State(app): State<Arc<App>>) -> Result<Json<Value>, Failure> {
    // The map waits for the step in progress.
    tokio::task::spawn_blocking(move || Ok(Json(describe(app.model()?)))).await?
}

fn describe(model: &Model) -> Value {
    let engine = model.chat.engine();
    let (map, plan, stats) = (engine.expert_map(), engine.plan(), engine.stats());
    let memory = |plan: &MemoryPlan| json!({"budget": plan.budget, "dense": plan.dense, "scratch": plan.scratch, "experts": plan.experts});
    // One hexadecimal digit for four experts, the first in the lowest bit.
    let digit = |four: &[bool]| char::from_digit(four.iter().rfold(0, |bits, &bit| bits << 1 | u32::from(bit)), 16);
    json!({
        "model": model.name,
        "backend": plan.backend,
        "device": plan.device,
        "context": plan.capacity.context,
        "memory": memory(&plan.host),
        "vram": plan.vram.as_ref().map(memory),
        "state_bytes": stats.state_bytes,
        "running": stats.running,
        "waiting": stats.waiting,
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "generated_tokens": stats.generated_tokens,
        "experts": {
            "layers": map.layers,
            "per_layer": map.cached.len().checked_div(map.layers).unwrap_or(0),
            "cached": map.cached.chunks(4).filter_map(digit).collect::<String>(),
            "last_used": map.last_used,
            "hits": stats.experts.hits,
            "misses": stats.experts.misses,
            "bytes_read": stats.experts.bytes_read,
        },
    })
}
