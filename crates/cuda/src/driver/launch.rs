//! Loading the kernels, launching them, and recording launches as graphs.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUresult};
use redlite_backend::Result;

use super::side::SideStream;
use super::{Gpu, HOPPER_IMAGES, IMAGES, check, describe, draining};
use crate::abi::Chain;
use crate::unavailable;

/// A kernel whose first argument is an `A`.
#[derive(Clone, Copy, Debug)]
pub struct Kernel<A> {
    pub name: &'static str,
    /// Whether exact runs use the kernel whose name ends in `_exact`.
    paired: bool,
    arguments: PhantomData<A>,
}

impl<A> Kernel<A> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, paired: false, arguments: PhantomData }
    }

    pub const fn paired(name: &'static str) -> Self {
        Self { name, paired: true, arguments: PhantomData }
    }
}

/// What a kernel comes after.
#[derive(Clone, Copy, Debug)]
pub enum After<'a> {
    /// The end of all work on the GPU's stream.
    All,
    /// The same, but it may start before the kernel that was enqueued last has ended.
    Overlapping,
    /// The work on another stream.
    Side(&'a SideStream),
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    pub grid: [usize; 3],
    pub threads: usize,
    /// Bytes of dynamic shared memory.
    pub shared: usize,
}

impl LaunchConfig {
    pub fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid, threads, shared: 0 }
    }

    pub fn sharing(self, shared: usize) -> Self {
        Self { shared, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
struct Function {
    handle: sys::CUfunction,
    /// Whether it was compiled to wait for the kernel before it.
    waits: bool,
}

/// The loaded kernels.
#[derive(Debug)]
pub struct Launcher {
    gpu: Arc<Gpu>,
    exact: bool,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<&'static str, Function>,
}

// SAFETY: modules and functions belong to the context, not to a thread.
unsafe impl Send for Launcher {}

impl Launcher {
    pub fn new(gpu: &Arc<Gpu>, exact: bool) -> Result<Self> {
        let mut launcher = Self { gpu: gpu.clone(), exact, modules: Vec::new(), functions: HashMap::new() };
        gpu.bind()?;
        for image in IMAGES.iter().chain(HOPPER_IMAGES.iter().filter(|_| gpu.info.has_warpgroups)) {
            let mut module = null_mut();
            // SAFETY: the image is a whole fatbin.
            let code = draining(|| unsafe { sys::cuModuleLoadData(&mut module, image.0.as_ptr().cast()) });
            if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                check("loading the kernels", code)?;
            } else if code != CUresult::CUDA_SUCCESS {
                let (name, why) = (&gpu.info.name, describe(code));
                return Err(unavailable(format!(
                    "the kernels do not load on {name} ({why}); update the driver, or build for this GPU"
                )));
            }
            launcher.modules.push(module);
        }
        Ok(launcher)
    }

    fn find(&self, name: &str) -> Result<Function> {
        let (symbol, doing) = (CString::new(name).expect("a kernel's name is text"), format!("loading {name}"));
        // SAFETY: the modules are loaded, and each call writes only the variable that it is given.
        unsafe {
            let (mut handle, mut code) = (null_mut(), CUresult::CUDA_ERROR_NOT_FOUND);
            for &module in &self.modules {
                if code == CUresult::CUDA_ERROR_NOT_FOUND {
                    code = sys::cuModuleGetFunction(&mut handle, module, symbol.as_ptr());
                }
            }
            check(&doing, code)?;
            let get = |which| {
                let mut value = 0;
                check(&doing, sys::cuFuncGetAttribute(&mut value, which, handle)).map(|()| value)
            };
            let dynamic = self.gpu.info.block_shared as i32 - get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            check(
                &doing,
                sys::cuFuncSetAttribute(handle, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic),
            )?;
            // Kernels can share a multiprocessor only if they divide its memory alike.
            check(
                &doing,
                sys::cuFuncSetAttribute(handle, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
            )?;
            Ok(Function { handle, waits: get(Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION)? >= 90 })
        }
    }

    /// Enqueues a kernel.
    pub fn launch<A>(
        &mut self,
        kernel: Kernel<A>,
        config: LaunchConfig,
        arguments: &A,
        chain: Chain,
        after: After,
    ) -> Result<()> {
        self.gpu.bind()?;
        if !self.functions.contains_key(kernel.name) {
            let function = draining(|| {
                self.find(&[kernel.name, if kernel.paired && self.exact { "_exact" } else { "" }].concat())
            })?;
            self.functions.insert(kernel.name, function);
        }
        let function = self.functions[kernel.name];
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: config.grid[0] as u32,
            gridDimY: config.grid[1] as u32,
            gridDimZ: config.grid[2] as u32,
            blockDimX: config.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: config.shared as u32,
            hStream: if let After::Side(side) = after { side.stream } else { self.gpu.stream },
            attrs: &mut attribute,
            numAttrs: (matches!(after, After::Overlapping) && function.waits && self.gpu.may_overlap).into(),
        };
        let mut parameters = [arguments as *const A as *mut c_void, &raw const chain as *mut c_void];
        // SAFETY: every kernel takes its own structure and a `Chain`, which the driver copies now. It reaches only
        // device memory and pinned memory.
        check(kernel.name, unsafe {
            sys::cuLaunchKernelEx(&config, function.handle, parameters.as_mut_ptr(), null_mut())
        })
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.gpu.wait();
        for &module in &self.modules {
            // SAFETY: none of its kernels is running.
            let _ = draining(|| unsafe { sys::cuModuleUnload(module) });
        }
    }
}

/// Launches that can be repeated as one.
#[derive(Debug)]
pub struct Graph {
    gpu: Arc<Gpu>,
    handle: sys::CUgraphExec,
}

// SAFETY: a graph belongs to the context, and is used by one thread at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Records the launches that `record` makes, without running them.
    pub fn capture(gpu: &Arc<Gpu>, record: impl FnOnce() -> Result<()>) -> Result<Self> {
        const DOING: &str = "recording a step";
        gpu.bind()?;
        let (mut graph, mut handle) = (null_mut(), null_mut());
        // SAFETY: the capture is always ended, and the graph that it gives is destroyed once.
        unsafe {
            check(
                DOING,
                sys::cuStreamBeginCapture_v2(gpu.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED),
            )?;
            let recorded = record().and(check(DOING, sys::cuStreamEndCapture(gpu.stream, &mut graph)));
            let made = recorded
                .and_then(|()| check(DOING, draining(|| sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0))));
            if !graph.is_null() {
                let _ = sys::cuGraphDestroy(graph);
            }
            made.map(|()| Self { gpu: gpu.clone(), handle })
        }
    }

    pub fn launch(&self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: as for each launch in it.
        check("replaying a step", unsafe { sys::cuGraphLaunch(self.handle, self.gpu.stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.gpu.bind();
        // SAFETY: the driver lets a running graph finish first.
        let _ = draining(|| unsafe { sys::cuGraphExecDestroy(self.handle) });
    }
}

/// Keeps the host from running far ahead of the GPU.
#[derive(Debug)]
pub struct Pace {
    gpu: Arc<Gpu>,
    /// The newer first. One that was never recorded counts as reached.
    events: [sys::CUevent; 2],
}

// SAFETY: events belong to the context, and are used by one thread at a time.
unsafe impl Send for Pace {}

impl Pace {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut pace = Self { gpu: gpu.clone(), events: [null_mut(); 2] };
        gpu.bind()?;
        for event in &mut pace.events {
            // SAFETY: it writes only the handle.
            check("making an event", unsafe {
                sys::cuEventCreate(event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
            })?;
        }
        Ok(pace)
    }

    /// Waits for the work that was enqueued before the last call.
    pub fn keep(&mut self) -> Result<()> {
        self.gpu.bind()?;
        self.events.swap(0, 1);
        // SAFETY: the events and the stream live as long as `self`.
        unsafe {
            check("running a step", sys::cuEventRecord(self.events[0], self.gpu.stream))?;
            check("running a step", sys::cuEventSynchronize(self.events[1]))
        }
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        let _ = self.gpu.bind();
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: the driver keeps an event until it has been reached.
            let _ = unsafe { sys::cuEventDestroy_v2(event) };
        }
    }
}
