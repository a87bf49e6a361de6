//! Finds the best GPU, and what the plan needs to know of it.

use std::path::Path;

use redlite_backend::Result;
use redlite_experts::Regions;
use wgpu::{Adapter, CooperativeScalarType, DeviceType, Features};

use crate::unavailable;

/// Kernels read a little past the end of what they use.
pub const SLACK: u64 = 1024;
/// What a buffer of weights or scratch has beyond its contents, at most.
pub const BUFFER_MARGIN: u64 = 2 * SLACK + Regions::ALIGN as u64;
/// Kernels address bytes with 32 bits.
const MOST_BUFFER_BYTES: u64 = (1 << 32) - (1 << 20);
/// They take ever longer: on an H100, 9 ms together for one token, which outlasts a block's reads or its part on the CPU.
const POLLS: u32 = 256;

/// A kind of GPU, the slowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// The CPU, behind a GPU's interface.
    Software,
    /// A virtual one, or one inside an ordinary processor, with the same path to memory and little more arithmetic.
    Modest,
    /// Apple's own.
    AppleSilicon,
    /// A card with its own memory.
    Discrete,
}

/// What the plan and the kernels need to know of a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    /// The device and its interface.
    pub name: String,
    /// What kind it is.
    pub class: Class,
    /// Whether its memory is the host's.
    pub unified: bool,
    /// The memory that this process may use: what is free, or Metal's working-set size.
    pub memory: u64,
    /// The most that one buffer can hold and one binding can show.
    pub buffer_bytes: u64,
    /// Whether it has an instruction for dot products of bytes.
    pub integer_dots: bool,
    /// Its cooperative matrices, if the kernels can use them.
    pub matrices: Option<Matrices>,
    /// How much of the host's memory a card can be given to read for itself.
    pub host_memory: u64,
    /// The most that one buffer of that can hold, which may be more than a binding shows.
    pub host_buffer_bytes: u64,
    /// How often a card's kernel looks into the host's memory for an answer before it halts the step. 0 if it cannot.
    pub polls: u32,
}

impl Hardware {
    pub(crate) const POLLING: Features =
        Features::MEMORY_DECORATION_COHERENT.union(Features::MEMORY_DECORATION_VOLATILE);

    /// The most weights or scratch in one buffer.
    pub(crate) fn usable_bytes(&self) -> u64 {
        self.buffer_bytes - BUFFER_MARGIN
    }

    /// A kernel that fetches sees a buffer on the host through two bindings, of which the second starts here.
    pub(crate) fn window_bytes(&self) -> u64 {
        self.buffer_bytes / Regions::ALIGN as u64 * Regions::ALIGN as u64
    }

    /// The most experts in such a buffer.
    pub(crate) fn usable_host_bytes(&self) -> u64 {
        self.host_buffer_bytes.min(2 * self.window_bytes()) - BUFFER_MARGIN
    }
}

/// Square cooperative matrices of F16 numbers, with F32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    /// Rows and columns: 8 or 16.
    pub side: usize,
    /// The most threads that a subgroup has: up to 64.
    pub subgroup: usize,
    /// The fewest.
    pub least_subgroup: usize,
    /// Whether one can be loaded from vectors, which are quicker to store. Metal wants single numbers.
    pub from_vectors: bool,
}

impl Matrices {
    pub(crate) const FEATURES: Features =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

    /// The largest that an adapter has, and has the workgroup memory for.
    fn find(adapter: &Adapter, class: Class) -> Option<Self> {
        let (info, bytes) = (adapter.get_info(), adapter.limits().max_compute_workgroup_storage_size);
        // Metal tells no subgroup's size in advance. That of Apple's own GPUs is known.
        let [least_subgroup, subgroup] = match class {
            Class::AppleSilicon => [32; 2],
            _ if info.backend == wgpu::Backend::Metal => return None,
            _ => [info.subgroup_min_size, info.subgroup_max_size].map(|size| size as usize),
        };
        let offered = adapter.cooperative_matrix_properties();
        let has = |side| {
            offered.iter().any(|found| {
                let types = (found.ab_type, found.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32);
                types && [found.m_size, found.n_size, found.k_size] == [side; 3]
            })
        };
        let (side, _) =
            [(16, 48 << 10), (8, 32 << 10)].into_iter().find(|&(side, needed)| has(side) && needed <= bytes)?;
        let is_usable = adapter.features().contains(Self::FEATURES) && subgroup <= 64;
        let from_vectors = info.backend != wgpu::Backend::Metal;
        is_usable.then_some(Self { side: side as usize, subgroup, least_subgroup, from_vectors })
    }

    /// What a workgroup has for each subgroup that it counts on.
    pub(crate) fn threads(self) -> usize {
        self.subgroup.max(32)
    }
}

/// What only the native interface tells.
struct Native {
    memory: u64,
    host_memory: u64,
    integer_dots: bool,
}

/// False if this is Linux and no GPU has a device node. That is far quicker to learn than it is to load the drivers.
pub fn may_exist() -> bool {
    let is_render_node = |entry: std::fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"renderD");
    !cfg!(target_os = "linux")
        || ["/dev/nvidiactl", "/dev/dxg"].iter().any(|node| Path::new(node).exists())
        || std::fs::read_dir("/dev/dri").is_ok_and(|nodes| nodes.flatten().any(is_render_node))
}

/// Keeps Mesa from complaining of a missing desktop, as it does over SSH when it asks which GPU drives the display.
///
/// # Safety
/// It sets an environment variable, so no other thread may be running.
pub unsafe fn quiet_drivers() {
    let is_set = |name| std::env::var_os(name).is_some();
    let has_desktop = std::env::var_os("XDG_RUNTIME_DIR").is_some_and(|path| Path::new(&path).is_absolute());
    if !has_desktop && !is_set("MESA_VK_DEVICE_SELECT") && !is_set("DRI_PRIME") {
        // SAFETY: the caller promises that no other thread reads the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

/// The GPU of the best class, and of those the one with the most memory.
pub fn find() -> Result<(Adapter, Hardware)> {
    let backends = wgpu::Backends::METAL | wgpu::Backends::VULKAN;
    let flags = wgpu::InstanceFlags::DISCARD_HAL_LABELS.with_env();
    let instance =
        wgpu::InstanceDescriptor { backends, flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let adapters = pollster::block_on(wgpu::Instance::new(instance).enumerate_adapters(backends));
    let described = adapters.into_iter().filter_map(|adapter| describe(&adapter).map(|hardware| (adapter, hardware)));
    described
        .max_by_key(|(_, hardware)| (hardware.class, hardware.memory))
        .ok_or_else(|| unavailable("no Metal or Vulkan device was found; install your GPU's Vulkan driver"))
}

fn describe(adapter: &Adapter) -> Option<Hardware> {
    let (info, limits, Native { memory, host_memory, integer_dots }) =
        (adapter.get_info(), adapter.limits(), native(adapter)?);
    let class = match info.device_type {
        DeviceType::DiscreteGpu => Class::Discrete,
        DeviceType::Cpu => Class::Software,
        _ if info.name.starts_with("Apple M") || info.name.starts_with("Apple A") => Class::AppleSilicon,
        _ => Class::Modest,
    };
    Some(Hardware {
        name: format!("{}, {:?}", info.name, info.backend),
        class,
        unified: matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu),
        memory,
        buffer_bytes: limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(MOST_BUFFER_BYTES),
        integer_dots,
        matrices: Matrices::find(adapter, class),
        host_memory,
        host_buffer_bytes: limits.max_buffer_size.min(MOST_BUFFER_BYTES),
        polls: if class == Class::Discrete && adapter.features().contains(Hardware::POLLING) { POLLS } else { 0 },
    })
}

/// The interface of this system.
#[cfg(target_vendor = "apple")]
pub type Api = wgpu::hal::api::Metal;
/// The interface of this system.
#[cfg(not(target_vendor = "apple"))]
pub type Api = wgpu::hal::api::Vulkan;

#[cfg(target_vendor = "apple")]
fn native(adapter: &Adapter) -> Option<Native> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only asked for a property.
    let adapter = unsafe { adapter.as_hal::<Api>() }?;
    Some(Native { memory: adapter.raw_device().recommendedMaxWorkingSetSize(), host_memory: 0, integer_dots: false })
}

#[cfg(not(target_vendor = "apple"))]
fn native(adapter: &Adapter) -> Option<Native> {
    use ash::vk;
    let is_discrete = adapter.get_info().device_type == DeviceType::DiscreteGpu;
    // SAFETY: the handle is only asked for properties.
    let adapter = unsafe { adapter.as_hal::<Api>() }?;
    let (shared, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    let capabilities = adapter.physical_device_capabilities();
    let version = capabilities.properties().api_version.min(shared.instance_api_version());
    if version < vk::API_VERSION_1_1 {
        return None;
    }

    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    if version >= vk::API_VERSION_1_3 {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dots);
        // SAFETY: the device is this instance's, and both know the structure.
        unsafe { shared.raw_instance().get_physical_device_properties2(device, &mut properties) };
    }

    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        properties = properties.push_next(&mut budget);
    }
    // SAFETY: the device is this instance's, and supports every structure in the chain.
    unsafe { shared.raw_instance().get_physical_device_memory_properties2(device, &mut properties) };
    let heaps = properties.memory_properties;
    let all = heaps.memory_heaps_as_slice().iter().enumerate();
    let (own, hosts): (Vec<_>, _) =
        all.partition(|(_, heap)| !is_discrete || heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let free = |(number, heap): (usize, &vk::MemoryHeap)| match has_budget {
        true => budget.heap_budget[number].saturating_sub(budget.heap_usage[number]),
        false => heap.size,
    };
    let integer_dots = dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE;
    let [memory, host_memory] = [own, hosts].map(|heaps| heaps.into_iter().map(free).max());
    Some(Native { memory: memory?, host_memory: host_memory.unwrap_or(0), integer_dots })
}
