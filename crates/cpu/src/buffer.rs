//! Large allocations, which may fail.

use bytemuck::Pod;
use redlite_backend::{Error, Result};
use redlite_experts::Buffer;

pub(crate) fn zeroed<T: Pod>(len: usize) -> Result<Buffer<T>> {
    let bytes = (len * size_of::<T>()) as u64;
    Buffer::zeroed(len).map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })
}
