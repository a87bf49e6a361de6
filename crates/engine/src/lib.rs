//! The forward pass, and the scheduler that runs requests through it. It works in token ids and knows no text.
//!
//! An [`Engine`] owns a backend on a thread of its own. Each [`Request`] gives a [`Generation`], a stream of
//! [`Event`]s; requests that run at the same time share steps, and a prompt resumes from the longest prefix
//! whose state is still kept.
//!
//! ```
//! use redlite_engine::scripted::Scripted;
//! use redlite_engine::{Event, Request, Scheduling};
//!
//! let counter = Scripted::new(100, |history| history[history.len() - 1] + 1);
//! let engine = counter.start(&Scheduling::default())?;
//! let mut answer = Vec::new();
//! for event in engine.submit(Request { max_tokens: 3, ..Request::new(vec![1, 2]) })? {
//!     if let Event::Token(drawn) = event? {
//!         answer.push(drawn.token);
//!     }
//! }
//! assert_eq!(answer, [3, 4, 5]);
//! # Ok::<(), redlite_engine::Error>(())
//! ```

mod backends;
mod contest;
mod engine;
mod error;
mod estimate;
mod forecast;
mod forward;
mod generation;
pub mod host;
mod inbox;
mod integrity;
mod loan;
mod mtp;
mod periodic;
mod picture;
mod pressure;
mod request;
mod sampler;
mod scheduler;
#[cfg(feature = "scripted")]
pub mod scripted;
mod settings;
mod speculation;
mod state;
mod stats;
mod vision;

pub use backends::{backend_names, check_real_device, estimate_speed, load_backend, load_unchecked, plan};
pub use engine::Engine;
pub use error::{Error, Result};
pub use estimate::Speed;
pub use forecast::{Placement, Workload, forecast_speeds};
pub use forward::{Feed, for_each_logits};
pub use generation::{Event, Finish, Generation, Summary};
pub use loan::Loan;
pub use picture::{Pixels, PromptPicture, Sight};
pub use redlite_backend::sampling::{Drawn, Logprobs};
pub use redlite_model::Grid;
pub use request::{Constraint, ConstraintError, Request, Sampling, Speculation};
pub use settings::{Resources, Scheduling, StateDir};
pub use stats::{ExpertMap, MemoryUse, Stats};
