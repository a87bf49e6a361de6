//! Uncached reads into slots whose memory belongs to a device.

use std::sync::Arc;

use redlite_gguf::{Error, Extent, Gguf};
use redlite_model::ExpertTensor;

use crate::ReadMode;
use crate::reader::{self, Read, Reader};

/// Reads matrices, many at once, each into an aligned region that covers its blocks of the disk.
#[derive(Debug)]
pub struct Regions(Reader);

impl Regions {
    /// A region starts at an address that is a multiple of this.
    pub const ALIGN: usize = reader::ALIGN;

    /// A reader of this file that bypasses the page cache.
    pub fn new(file: Arc<Gguf>) -> Self {
        Self(Reader::new(file, ReadMode::Uncached))
    }

    /// The size of a region for one expert's matrix.
    pub fn bytes(tensor: &ExpertTensor) -> usize {
        crate::layout::region_bytes(tensor)
    }

    /// How far into its region an extent lands.
    pub fn lead(extent: Extent) -> usize {
        reader::lead(extent)
    }

    /// Fills each region, and waits until all are filled.
    ///
    /// # Safety
    /// Each pointer must be the start of a region for its extent, which nothing else uses during the call.
    pub unsafe fn read(&self, regions: impl IntoIterator<Item = (Extent, *mut u8)>) -> Result<(), Error> {
        let reads: Vec<_> = regions.into_iter().map(|(extent, region)| Read { extent, region }).collect();
        // SAFETY: the caller lends the regions for this call, and the ticket ends within it.
        let tickets = unsafe { self.0.start(&[reads]) };
        tickets[0].wait()
    }
}
