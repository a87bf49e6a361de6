//! Proof that copies have run. Metal signals the fence of a command buffer that has failed, and wgpu reports nothing.

use redlite_backend::Result;
use wgpu::BufferUses;

use super::{Buffer, mapped, show_to_host};

/// Batches of copies between two waits.
const MOST_DUE: usize = 64;

/// Each batch of copies ends with one that returns its serial number to the host.
pub struct Receipts {
    sent: Buffer,
    returned: Buffer,
    serial: u64,
    due: usize,
}

impl Receipts {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        let [sent, returned] = [(); 2].map(|()| mapped(device, 8 * MOST_DUE as u64, BufferUses::MAP_READ));
        Ok(Self { sent: sent?, returned: returned?, serial: 0, due: 0 })
    }

    pub fn is_full(&self) -> bool {
        self.due == MOST_DUE
    }

    pub fn ask(&mut self, encoder: &mut wgpu::CommandEncoder) {
        let at = 8 * self.due as u64;
        (self.serial, self.due) = (self.serial + 1, self.due + 1);
        // SAFETY: no unfinished copy uses the places past those that are due.
        unsafe {
            self.sent.bytes(at, 8).copy_from_slice(&self.serial.to_ne_bytes());
            self.returned.bytes(at, 8).fill(0);
        }
        encoder.copy_buffer_to_buffer(&self.sent.raw, at, &self.returned.raw, at, 8);
        show_to_host(encoder, &self.returned.raw);
    }

    /// Whether every one that is due has come.
    ///
    /// # Safety
    /// The GPU must be idle.
    pub unsafe fn collect(&mut self) -> bool {
        let len = 8 * std::mem::take(&mut self.due);
        // SAFETY: the caller promises that no copy is under way.
        unsafe { self.sent.bytes(0, len) == self.returned.bytes(0, len) }
    }
}
