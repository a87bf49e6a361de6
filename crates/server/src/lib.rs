//! The HTTP server. Each API is a thin translation to a [`redlite_chat::Request`] and from its events.
//!
//! [`Server::start`] listens at once, and answers 503 until [`Server::offer`] gives it a model.

mod api;
mod app;
mod body;
mod cost;
mod exchange;
mod failure;
mod field;
mod guard;
mod metrics;
mod page;
mod status;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use redlite_chat::Chat;
use redlite_engine::{Sampling, Speculation};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use app::App;

/// Host memory that the server needs beside the engine's: its requests at each stage, and stored responses.
pub const RESERVED_BYTES: u64 =
    (body::MAX_BYTES + body::PREPARING_BYTES + body::KEPT_BYTES + api::responses::STORE_BYTES) as u64;

/// Threads that parse and tokenize requests. The cores belong to the engine, so there are few.
const PREPARING_THREADS: usize = 2;

/// Where the server listens, and whom it answers.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Port 0 takes any free one.
    pub address: SocketAddr,
    /// What clients must send as a bearer token or in `x-api-key`.
    pub api_key: Option<String>,
    /// Allows an address other than loopback without a key.
    pub allow_unauthenticated: bool,
    /// Names besides loopback ones that a `Host` header may have, such as a reverse proxy's.
    pub hosts: Vec<String>,
    /// Web origins besides loopback ones whose pages may call the server.
    pub origins: Vec<String>,
    /// The longest that a response stays silent.
    pub keep_alive: Duration,
    /// How long requests may go on once the server has been told to stop.
    pub drain: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8080).into(),
            api_key: None,
            allow_unauthenticated: false,
            hosts: Vec::new(),
            origins: Vec::new(),
            keep_alive: Duration::from_secs(2),
            drain: Duration::from_secs(120),
        }
    }
}

/// The model that a server answers with, whichever one a request names.
pub struct Model {
    /// What responses and `/v1/models` call it.
    pub name: String,
    /// The loaded model.
    pub chat: Chat,
    /// For whatever a request leaves out.
    pub sampling: Sampling,
    /// Likewise.
    pub speculation: Speculation,
}

/// Why a server could not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("other machines can reach {0}; give --api-key, or --allow-unauthenticated to serve anyone who can")]
    Exposed(SocketAddr),
    #[error("the API key must be printable ASCII with no spaces, and not empty")]
    UnusableKey,
    #[error("cannot listen on {address}: {reason}; choose another --host or --port")]
    Listen { address: SocketAddr, reason: io::Error },
    #[error("the server cannot run: {0}")]
    Runtime(#[from] io::Error),
    #[error("the engine has stopped; start the server again")]
    EngineStopped,
}

/// A listening server. Dropping it closes every connection at once.
pub struct Server {
    // The runtime goes first, so that the engine is dropped on the caller's thread.
    runtime: Runtime,
    app: Arc<App>,
    address: SocketAddr,
    stop: Option<oneshot::Sender<()>>,
    serving: JoinHandle<io::Result<()>>,
}

impl Server {
    /// Listens, on threads of its own.
    pub fn start(settings: Settings) -> Result<Self, Error> {
        guard::check_settings(&settings)?;
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).max_blocking_threads(PREPARING_THREADS).enable_all().build()?;
        let address = settings.address;
        let listener =
            runtime.block_on(TcpListener::bind(address)).map_err(|reason| Error::Listen { address, reason })?;
        let address = listener.local_addr()?;
        // Without this a token's few bytes would wait for the previous token's acknowledgement.
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let (app, (stop, stopped)) = (Arc::new(App::new(settings)), oneshot::channel());
        let serve =
            axum::serve(listener, app::router(app.clone())).with_graceful_shutdown(async { drop(stopped.await) });
        Ok(Self { serving: runtime.spawn(serve.into_future()), runtime, app, address, stop: Some(stop) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts answering with a model. Only the first call has an effect.
    pub fn offer(&self, model: Model) {
        self.app.offer(model);
    }

    /// Offers a model and serves it until SIGTERM or SIGINT. Then it takes no new connection, and lets requests
    /// finish until [`Settings::drain`] has passed or a second signal comes.
    pub fn run(mut self, model: Model) -> Result<(), Error> {
        self.runtime.block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            self.app.offer(model);
            tracing::info!("serving at http://{}", self.address);
            let outcome = tokio::select! {
                () = signalled() => Ok(()),
                () = self.app.engine_stopped() => Err(Error::EngineStopped),
            };
            tracing::info!("finishing the requests in progress; signal again to stop at once");
            self.stop = None;
            tokio::select! {
                _ = tokio::time::timeout(self.app.settings.drain, &mut self.serving) => {}
                () = signalled() => {}
            }
            outcome
        })
    }
}
