//! The chat page, built into the binary, and the endpoint that renders its Markdown.

mod markdown;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};

use crate::app::App;
use crate::failure::Failure;
use crate::peer::Peer;

/// The page may load and call nothing but this server, whatever a model writes into it. Formulas and tables are aligned
/// by attributes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; \
                      img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// About 130,000 tokens. The page shows a longer answer as plain text.
const MAX_MARKDOWN_BYTES: usize = 512 << 10;
/// The parser may make a node and an event of each byte.
const COST_PER_BYTE: usize = 128;

macro_rules! script {
    ($name:literal) => {
        (concat!("/page/", $name), "text/javascript; charset=utf-8", include_str!(concat!("web/", $name)))
    };
}

/// Path, type and contents.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("web/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("web/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("web/icon.svg")),
    script!("answer.js"),
    script!("chat.js"),
    script!("client.js"),
    script!("context.js"),
    script!("conversation.js"),
    script!("dom.js"),
    script!("list.js"),
    script!("markdown.js"),
    script!("panel.js"),
    script!("pictures.js"),
    script!("scroll.js"),
    script!("settings.js"),
    script!("status.js"),
    script!("store.js"),
    script!("transfer.js"),
    script!("turns.js"),
];

pub fn has(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

pub fn routes() -> Router<Arc<App>> {
    FILES.iter().fold(Router::new().route("/page/markdown", post(render)), |router, &(path, kind, contents)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (REFERRER_POLICY, "same-origin"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, contents)))
    })
}

/// The body is the text itself. No model is needed.
async fn render(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    body: Body,
) -> Result<Json<markdown::Rendered>, Failure> {
    let (bytes, _reading) = app.bodies.read(body, &peer, app.settings.patience, None).await?;
    if bytes.len() > MAX_MARKDOWN_BYTES {
        let message = format!("the text is larger than {} KiB", MAX_MARKDOWN_BYTES >> 10);
        return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let share = app.room.prepare(COST_PER_BYTE * bytes.len()).await?;
    let rendered = tokio::task::spawn_blocking(move || {
        let _held = share;
        markdown::render(&String::from_utf8_lossy(&bytes))
    });
    rendered.await?.map(Json).map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
