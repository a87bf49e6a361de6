//! Memory that comes straight from the system.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

/// Zeroed, page-aligned memory, in huge pages where there are any. It costs nothing until it is touched, and
/// goes back to the system when it is dropped, which a memory budget cannot count on from the heap.
#[derive(Debug)]
pub struct Buffer<T> {
    map: MmapMut,
    item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// `len` zeros.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Self { map: map(len * size_of::<T>())?, item: PhantomData })
    }
}

pub(crate) fn map(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    // Huge pages only save address translations, so a kernel without them is no error.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// Has the system provide some pages now, without changing them. If it cannot, it does so at their first use.
pub(crate) fn populate(map: &MmapRaw, offset: usize, len: usize) {
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::PopulateWrite, offset, len);
    let _ = (map, offset, len);
}

/// Gives the system back the pages that lie wholly within some bytes. If it declines, they merely stay ours.
///
/// # Safety
/// Nothing may use those bytes during the call, or count on their contents afterwards.
pub(crate) unsafe fn release(map: &MmapRaw, bytes: Range<usize>) {
    /// A multiple of every system's page.
    const STEP: usize = 1 << 16;
    let (start, end) = (bytes.start.next_multiple_of(STEP), bytes.end.min(map.len()) / STEP * STEP);
    if start >= end {
        return;
    }
    let address = map.as_mut_ptr().wrapping_add(start).cast();
    // SAFETY: these are whole pages of the map, which the caller gives up.
    unsafe {
        if cfg!(target_os = "linux") {
            libc::madvise(address, end - start, libc::MADV_DONTNEED);
        } else {
            // Elsewhere advice leaves the pages counted against the process; mapping new ones over them does not.
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            libc::mmap(address, end - start, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}
