//! Whether the server is ready, its figures, and what the page shows of it.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use redlite_backend::MemoryPlan;
use serde_json::{Value, json};

use crate::app::App;
use crate::failure::Failure;
use crate::metrics::Held;
use crate::model::Model;
use crate::output::merged;

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, Failure> {
    app.models()?.loaded().try_for_each(|model| model.chat.engine().health()).map_err(redlite_chat::Error::from)?;
    Ok(Json(json!({"status": "ok"})))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, Failure> {
    let models = app.models()?;
    let held = Held { requests: app.room.used(), stored: app.responses.bytes(), waiting: models.waiting() };
    let text = app.metrics.expose(models.totals(), held);
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Of the named model, or else the first. Asking neither loads it nor keeps it loaded.
pub async fn status(State(app): State<Arc<App>>, name: Option<Path<String>>) -> Result<Json<Value>, Failure> {
    let show = move || {
        let models = app.models()?;
        let entry = name.map_or(Ok(models.meant(None)), |Path(name)| models.named(&name))?;
        let all = models.all().iter().map(|entry| json!({"id": entry.name, "state": entry.presence().name()}));
        let presence = entry.presence();
        let always = json!({"model": entry.name, "state": presence.name(), "pictures": entry.sees, "models": Vec::from_iter(all)});
        Ok(Json(merged(always, presence.loaded().map_or(Value::Null, |model| describe(&model)))))
    };
    // The map waits for the step in progress.
    tokio::task::spawn_blocking(show).await?
}

fn describe(model: &Model) -> Value {
    let engine = model.chat.engine();
    let (map, plan, stats) = (engine.expert_map(), engine.plan(), engine.stats());
    let memory = |plan: &MemoryPlan| json!({"budget": plan.budget, "dense": plan.dense, "scratch": plan.scratch, "experts": plan.experts, "expert_slots": plan.expert_slots});
    let held = stats.memory;
    // One hexadecimal digit for four experts, the first in the lowest bit.
    let digit = |four: &[bool]| char::from_digit(four.iter().rfold(0, |bits, &bit| bits << 1 | u32::from(bit)), 16);
    json!({
        "backend": plan.backend,
        "device": plan.device,
        "context": plan.capacity.context,
        "memory": memory(&plan.host),
        "vram": plan.vram.as_ref().map(memory),
        "held": {"total": held.held, "ceiling": held.ceiling, "experts": held.experts, "scratch": held.scratch},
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
