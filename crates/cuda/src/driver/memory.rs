//! Memory on the device, pinned memory on the host, and copies, all in the stream's order.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use redlite_backend::{Error, Result};
use redlite_experts::Buffer;

use super::{Gpu, check, describe};
use crate::abi::Ptr;

/// The driver hands out device memory in pieces of this size.
pub const GRANULE: u64 = 2 << 20;

/// An allocation on the device.
#[derive(Debug)]
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    address: u64,
    bytes: u64,
}

impl DeviceMemory {
    /// At least `bytes`, with any contents.
    pub fn new(gpu: &Arc<Gpu>, bytes: u64) -> Result<Self> {
        let (mut address, bytes) = (0, bytes.max(1));
        gpu.bind()?;
        // SAFETY: it writes only `address`.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes as usize) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes, reason: "the GPU is full".into() }),
            code => check("allocating memory", code),
        }?;
        let bytes = bytes.next_multiple_of(GRANULE);
        gpu.peak.fetch_max(gpu.held.fetch_add(bytes, Ordering::Relaxed) + bytes, Ordering::Relaxed);
        Ok(Self { gpu: gpu.clone(), address, bytes })
    }

    pub fn start(&self) -> Ptr<u8> {
        Ptr::new(self.address)
    }

    /// What it takes of the device.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _ = self.gpu.wait();
        // SAFETY: no work is under way. If the device has failed, its memory goes with the context.
        let _ = unsafe { sys::cuMemFree_v2(self.address) };
        self.gpu.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Host memory that the GPU reads and writes directly. Its owner waits for such work before touching it.
#[derive(Debug)]
pub struct Pinned {
    gpu: Arc<Gpu>,
    buffer: Buffer<u8>,
    address: u64,
}

impl Pinned {
    /// Zeros.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::pin(gpu, Self::unpinned(bytes)?)
    }

    /// Memory for [`Pinned::pin`]. Many threads fill it sooner than the driver alone would touch it.
    pub fn unpinned(bytes: usize) -> Result<Buffer<u8>> {
        Buffer::zeroed(bytes.max(1))
            .map_err(|error| Error::OutOfMemory { bytes: bytes as u64, reason: error.to_string() })
    }

    pub fn pin(gpu: &Arc<Gpu>, mut buffer: Buffer<u8>) -> Result<Self> {
        let (start, bytes) = (buffer.as_mut_ptr().cast(), buffer.len());
        gpu.bind()?;
        // SAFETY: the mapping stays where it is until `drop` has unregistered it.
        let code = unsafe { sys::cuMemHostRegister_v2(start, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP) };
        if code != CUresult::CUDA_SUCCESS {
            let reason = format!("the driver cannot pin host memory ({})", describe(code));
            return Err(Error::OutOfMemory { bytes: bytes as u64, reason });
        }
        let mut pinned = Self { gpu: gpu.clone(), buffer, address: 0 };
        // SAFETY: it writes only the address.
        check("mapping host memory", unsafe { sys::cuMemHostGetDevicePointer_v2(&mut pinned.address, start, 0) })?;
        Ok(pinned)
    }

    /// Where kernels find it.
    pub fn start<T>(&self) -> Ptr<T> {
        Ptr::new(self.address)
    }

    pub fn items<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    /// Starts to copy its first `bytes` to the device.
    pub fn send(&self, to: Ptr<u8>, bytes: usize) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the source is in bounds, and `drop` waits for the copy. The driver checks the device's side.
        let code =
            unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, self.buffer[..bytes].as_ptr().cast(), bytes, self.gpu.stream) };
        check("copying to the GPU", code)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.gpu.wait();
        // SAFETY: it was registered, and no work is under way.
        let _ = unsafe { sys::cuMemHostUnregister(self.buffer.as_mut_ptr().cast()) };
    }
}

impl Gpu {
    /// Copies from memory that is not pinned, which the driver has read by the time that this returns.
    pub fn write<T: Pod>(&self, to: Ptr<T>, items: &[T]) -> Result<()> {
        self.bind()?;
        // SAFETY: it reads exactly the slice.
        let code = unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, items.as_ptr().cast(), size_of_val(items), self.stream) };
        check("copying to the GPU", code)
    }

    /// Waits for the stream's work, and copies from the device.
    pub fn read_into<T: Pod>(&self, from: Ptr<T>, items: &mut [T]) -> Result<()> {
        self.bind()?;
        // SAFETY: it writes exactly the slice, and ends before this returns.
        let code =
            unsafe { sys::cuMemcpyDtoHAsync_v2(items.as_mut_ptr().cast(), from.0, size_of_val(items), self.stream) };
        check("copying from the GPU", code).and(self.wait())
    }

    pub fn read<T: Pod>(&self, from: Ptr<T>, count: usize) -> Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(count);
        self.read_into(from, &mut items).map(|()| items)
    }

    pub fn copy<T>(&self, from: Ptr<T>, to: Ptr<T>, count: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: it touches only device memory, which the driver checks.
        check("copying on the GPU", unsafe {
            sys::cuMemcpyDtoDAsync_v2(to.0, from.0, count * size_of::<T>(), self.stream)
        })
    }

    pub fn clear<T>(&self, at: Ptr<T>, count: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: as for `copy`.
        check("clearing memory", unsafe { sys::cuMemsetD8Async(at.0, 0, count * size_of::<T>(), self.stream) })
    }
}
