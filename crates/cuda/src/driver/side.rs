//! A second stream, whose copies run beside a step's kernels.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use redlite_backend::Result;

use super::{Gpu, check, draining};
use crate::abi::Ptr;

const DOING: &str = "uploading weights";

#[derive(Debug)]
pub struct SideStream {
    gpu: Arc<Gpu>,
    pub(super) stream: sys::CUstream,
}

// SAFETY: a stream belongs to the context, not to a thread.
unsafe impl Send for SideStream {}

impl SideStream {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        gpu.bind()?;
        // SAFETY: it writes only the handle.
        check("making a stream", draining(|| unsafe { sys::cuStreamCreate(&mut stream, flags) }))?;
        Ok(Self { gpu: gpu.clone(), stream })
    }

    /// Starts a copy to the device.
    ///
    /// # Safety
    /// The bytes must stay as they are until the copy has ended.
    pub unsafe fn send(&self, to: Ptr<u8>, bytes: &[u8]) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: it reads exactly the slice, which the caller keeps.
        check(DOING, unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, bytes.as_ptr().cast(), bytes.len(), self.stream) })
    }

    /// Writes a word once all that is before it has ended.
    pub fn set(&self, word: Ptr<u32>, value: u32) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: it touches only device memory, which the driver checks.
        check(DOING, unsafe { sys::cuMemsetD32Async(word.0, value, 1, self.stream) })?;
        // Windows holds work back until it is asked after.
        self.gpu.is_stream_idle(self.stream).map(drop)
    }

    pub fn wait(&self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the stream lives as long as `self`.
        check(DOING, unsafe { sys::cuStreamSynchronize(self.stream) })
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: nothing else has the stream.
        let _ = draining(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}
