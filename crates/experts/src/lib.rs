//! A bounded, transactional cache of routed experts. It knows bytes and slots, and no arithmetic.
//!
//! [`Cache`] decides which expert lives in which slot, wherever the slots are. [`Store`] adds slots in host
//! memory and the reads that fill them. A layer here is a mixture of experts, numbered as `Model::moes` has them.

mod arenas;
mod buffer;
mod cache;
mod layout;
mod pace;
mod policy;
mod reader;
mod regions;
mod store;

pub use buffer::Buffer;
pub use cache::{Cache, Counters, Lease, Place, Reservation, Slot};
pub use layout::Layout;
pub use pace::Filler;
pub use policy::Policy;
pub use reader::{BulkReader, ReadMode};
pub use regions::Regions;
pub use store::{Fetch, Ready, Store};
