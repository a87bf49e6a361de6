//! The CUDA driver behind safe functions: a GPU with one stream, its memory, and launches.

mod launch;
mod memory;
mod side;

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use redlite_backend::{Error, Result};
use redlite_os::gpu::{CUDA_LIBRARY, cuda_release};

pub use launch::{After, Graph, Kernel, LaunchConfig, Launcher, Pace};
pub use memory::{DeviceMemory, GRANULE, Pinned, PinnedBuffer, Registered};
pub use side::SideStream;

use crate::{NAME, Restrictions, unavailable};

/// The most shared memory that a block may have on every supported GPU.
pub const SHARED_LIMIT: usize = 99 << 10;
/// CUDA 12.0, which came with driver 525.
const OLDEST_DRIVER: i32 = 12_000;
/// From CUDA 12.3 on, a graph keeps dependent launches.
const OLDEST_DRIVER_TO_OVERLAP: i32 = 12_030;

#[repr(C, align(16))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
struct Aligned<T: ?Sized>(T);

/// One fatbin for each file of kernels.
static IMAGES: &[&Aligned<[u8]>] = include!(concat!(env!("OUT_DIR"), "/images.rs"));
/// Those for compute capability 9.0 alone, if the build is for that.
static HOPPER_IMAGES: &[&Aligned<[u8]>] = include!(concat!(env!("OUT_DIR"), "/hopper_images.rs"));

/// What planning needs to know of a GPU.
#[derive(Clone, Debug, Default)]
pub struct Info {
    pub name: String,
    pub capability: (usize, usize),
    /// Its version, in a few words.
    pub driver: String,
    /// Whether its memory is the host's, as on Jetson and DGX Spark.
    pub is_integrated: bool,
    /// Whether it has warpgroups' products, and the build has kernels for them.
    pub has_warpgroups: bool,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub block_shared: usize,
    /// Bytes of its L2 cache.
    pub cache_bytes: usize,
    /// Bytes that were free once this process had its context. An integrated GPU counts the page cache as used.
    pub free: u64,
}

/// A GPU's context, and the stream on which all work is ordered.
#[derive(Debug)]
pub struct Gpu {
    pub info: Info,
    device: sys::CUdevice,
    context: sys::CUcontext,
    stream: sys::CUstream,
    may_overlap: bool,
    held: AtomicU64,
    peak: AtomicU64,
    /// Bytes of the program's memory that may still be pinned.
    pinnable: AtomicU64,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, as every call does.
unsafe impl Send for Gpu {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Gpu {}

/// Some calls wait until the whole GPU is idle, and hold up every other thread's calls meanwhile. Beside a kernel that
/// waits for one of those threads, as another model's may, that would be a deadlock.
static TURNS: RwLock<()> = RwLock::new(());

/// Makes a call that may wait until the GPU is idle.
fn draining<T>(call: impl FnOnce() -> T) -> T {
    let _turn = TURNS.write().unwrap_or_else(PoisonError::into_inner);
    call()
}

/// Keeps such calls from being made while it lives, so that kernels may wait for this thread. It must itself allocate
/// and free nothing meanwhile, and launch only kernels that have run before.
pub fn go_on_call() -> impl Sized {
    TURNS.read().unwrap_or_else(PoisonError::into_inner)
}

fn describe(code: CUresult) -> String {
    let error = DriverError(code);
    error.error_string().map_or_else(|_| format!("error {}", code as u32), |text| text.to_string_lossy().into_owned())
}

fn check(doing: &str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            // The driver does not say how much it wanted.
            Err(Error::OutOfMemory { bytes: GRANULE, reason: format!("{doing}: the GPU is full") })
        }
        _ => Err(Error::Device { backend: NAME, reason: format!("{doing}: {}", describe(code)) }),
    }
}

impl Gpu {
    /// Opens the first GPU, or says what is missing.
    pub fn open(restrictions: Restrictions) -> Result<Arc<Self>> {
        if IMAGES.is_empty() {
            return Err(unavailable("this build has no CUDA kernels; build it with `--features cuda`"));
        }
        let start = |code| match code {
            CUresult::CUDA_SUCCESS => Ok(()),
            CUresult::CUDA_ERROR_NO_DEVICE => Err(unavailable("the NVIDIA driver finds no GPU")),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(unavailable("the GPU's memory is full; close what is using it")),
            _ => Err(unavailable(format!("the NVIDIA driver does not start: {}", describe(code)))),
        };
        // SAFETY: the library is there before any call into it, and each call writes only the variables it is given.
        unsafe {
            if !sys::is_culib_present() {
                return Err(unavailable(format!("no NVIDIA driver is installed ({CUDA_LIBRARY} was not found)")));
            }
            let (mut version, mut device, mut name) = (0, 0, [0; 256]);
            start(sys::cuDriverGetVersion(&mut version))?;
            let found = format!("{}.{}", version / 1000, version % 1000 / 10);
            if version < OLDEST_DRIVER {
                return Err(unavailable(format!(
                    "the NVIDIA driver is for CUDA {found}; install version 525 or newer"
                )));
            }
            start(sys::cuInit(0))?;
            start(sys::cuDeviceGet(&mut device, 0))?;
            start(sys::cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let attribute = |which| {
                let mut value = 0;
                start(sys::cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as usize)
            };
            let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            if major < 8 {
                return Err(unavailable(format!(
                    "{name} has compute capability {major}.{minor}, and the kernels need 8.0"
                )));
            }
            let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;

            let block_shared = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
            let block_shared = if restrictions.older { SHARED_LIMIT } else { block_shared };
            let multiprocessors = restrictions.multiprocessors.unwrap_or(multiprocessors);
            let is_integrated = restrictions.integrated || attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
            let cache_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;
            let driver = format!("driver {} for CUDA {found}", cuda_release().unwrap_or_else(|| "unknown".into()));

            let mut context = null_mut();
            start(sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
            let mut gpu = Self {
                info: Info {
                    name,
                    capability: (major, minor),
                    driver,
                    is_integrated,
                    has_warpgroups: (major, minor) == (9, 0) && !HOPPER_IMAGES.is_empty() && !restrictions.older,
                    multiprocessors,
                    block_shared,
                    cache_bytes,
                    free: 0,
                },
                device,
                context,
                stream: null_mut(),
                may_overlap: !restrictions.older && version >= OLDEST_DRIVER_TO_OVERLAP,
                held: AtomicU64::new(0),
                peak: AtomicU64::new(0),
                pinnable: AtomicU64::new(restrictions.most_pinned.unwrap_or(u64::MAX)),
            };
            gpu.bind()?;
            start(draining(|| {
                sys::cuStreamCreate(&mut gpu.stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
            }))?;
            let (mut free, mut total) = (0, 0);
            start(sys::cuMemGetInfo_v2(&mut free, &mut total))?;
            gpu.info.free = free as u64;
            Ok(Arc::new(gpu))
        }
    }

    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        check("choosing the GPU", unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    /// Waits for all work on the stream, and reports any kernel or copy that failed.
    pub fn wait(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream lives as long as `self`.
        check("running a step", unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// Whether all work on the stream has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.is_stream_idle(self.stream)
    }

    fn is_stream_idle(&self, stream: sys::CUstream) -> Result<bool> {
        self.bind()?;
        // SAFETY: its owner keeps the stream during the call.
        match unsafe { sys::cuStreamQuery(stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check("running a step", code).map(|()| true),
        }
    }

    /// The most bytes that allocations have held at once.
    pub fn peak_bytes(&self) -> u64 {
        self.peak.load(Ordering::Relaxed)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: all that uses the stream or the context holds an `Arc` of this. Failures change nothing now.
        unsafe {
            if !self.stream.is_null() && self.bind().is_ok() {
                let _ = draining(|| sys::cuStreamDestroy_v2(self.stream));
            }
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
