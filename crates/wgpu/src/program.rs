//! Lists of dispatches, and the pipelines and bindings that they name.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use redlite_backend::Result;
use wgpu::{BindGroup, BindGroupLayout, BufferBinding, Device};

use crate::gpu::{BLOCK_BYTES, Buffer, full, one_line};
use crate::kernel::Kernel;
use crate::scratch::SHORT_STEP;
use crate::shader::Library;
use crate::trace::Trace;
use crate::unavailable;

/// Multiply-adds in one submission, unless one dispatch has more. At a fifth of a second on a slow GPU, that is well
/// inside the two seconds after which a desktop resets it.
pub const MOST_WORK: u64 = 1 << 35;
/// Of a compiler's complaint, which may quote a whole kernel.
const MOST_ERROR_CHARS: usize = 300;

/// Gives a kernel's WGSL, from its name and its true WGSL.
pub type Edit = fn(&str, String) -> String;

/// `Args` of `common.wgsl`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Args {
    pub at: [u32; 8],
    pub first: u32,
    pub count: u32,
    pub ticket: u32,
    pub place: u32,
}

impl Args {
    /// For the first `count` tokens, with the first few of `at`.
    pub fn new(count: usize, first_of_at: &[u32]) -> Self {
        let mut at = [0; 8];
        at[..first_of_at.len()].copy_from_slice(first_of_at);
        Self { at, first: 0, count: count as u32, ticket: 0, place: 0 }
    }
}

/// One run of a kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    pub pipeline: usize,
    pub weights: BindGroup,
    pub memory: Option<BindGroup>,
    pub args: Args,
    pub grid: [usize; 3],
    /// About how many multiply-adds it does.
    pub work: u64,
}

/// The place in a program from which one block's routed experts are needed.
#[derive(Clone, Debug)]
pub struct Gate {
    /// The block's number among the MoE blocks.
    pub moe: usize,
    pub top_k: usize,
    /// Its first dispatch. In a short step on a card, those before the products fetch what is missing.
    pub start: usize,
    /// They can be repeated, and skip the experts that are absent.
    pub products: Range<usize>,
    /// Whether a kernel posts its routing to the host, and waits for it.
    pub posts: bool,
    pub next: Option<Early>,
}

/// A router that has been run early, on the input of the MoE block before its own.
#[derive(Clone, Copy, Debug)]
pub struct Early {
    pub moe: usize,
    /// Experts that it has ranked for each token, and where in the ints they are.
    pub width: usize,
    pub at: usize,
}

impl Gate {
    /// Of the experts that some tokens have chosen, and those ranked for them.
    pub fn routing_words(&self, tokens: usize) -> usize {
        tokens * (self.top_k + self.next.map_or(0, |next| next.width))
    }
}

/// What has been recorded and not yet run.
#[derive(Debug, Default)]
pub struct Program {
    pub dispatches: Vec<Dispatch>,
    pub gates: Vec<Gate>,
    /// Rows of logits that it leaves.
    pub outputs: usize,
}

/// The three groups of bindings in `common.wgsl`.
#[derive(Clone)]
pub struct Bindings {
    device: Device,
    layouts: [BindGroupLayout; 3],
    /// What DeltaNet has in place of the last, for [`Bindings::most_states`].
    many_states: BindGroupLayout,
    /// That one dispatch can reach.
    pub most_states: usize,
}

impl Bindings {
    pub fn new(device: &Device) -> Self {
        let (scratch, weights) = ([false, false, false, true, false], [true; 4]);
        let room = device.limits().max_storage_buffers_per_shader_stage as usize;
        let most_states = room.saturating_sub(scratch.len() + weights.len() + 1).clamp(1, SHORT_STEP);
        let layout = |read_only: &[bool]| {
            let entry = |(binding, &read_only)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only },
                    has_dynamic_offset: false,
                    min_binding_size: wgpu::BufferSize::new(16),
                },
                count: None,
            };
            let entries: Vec<_> = (0..).zip(read_only).map(entry).collect();
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
        };
        let (layouts, many_states) =
            ([&scratch[..], &weights, &[false; 2]].map(layout), layout(&vec![false; 1 + most_states]));
        Self { device: device.clone(), layouts, many_states, most_states }
    }

    fn group(&self, number: usize, buffers: &[&Buffer]) -> BindGroup {
        self.group_of(&self.layouts[number], buffers.iter().map(|buffer| buffer.raw.as_entire_buffer_binding()))
    }

    fn group_of<'a>(&self, layout: &BindGroupLayout, parts: impl IntoIterator<Item = BufferBinding<'a>>) -> BindGroup {
        let entry = |(binding, part)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) };
        let entries: Vec<_> = (0..).zip(parts).map(entry).collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }

    /// Floats, ints, packed and tables.
    pub fn scratch(&self, buffers: [&Buffer; 4]) -> BindGroup {
        self.group(0, &[&buffers[..], &buffers[..1]].concat())
    }

    pub fn weights(&self, dense: &Buffer, experts: Option<&Buffer>) -> BindGroup {
        let experts = experts.unwrap_or(dense);
        self.group(1, &[dense, dense, experts, experts])
    }

    /// A buffer's first `window` bytes as the dense weights, and the rest as the experts.
    pub fn windows(&self, buffer: &Buffer, window: u64) -> BindGroup {
        let (buffer, size) = (&buffer.raw, buffer.raw.size());
        let second = if size > window { window } else { 0 };
        let part = |offset| BufferBinding { buffer, offset, size: wgpu::BufferSize::new(window.min(size - offset)) };
        self.group_of(&self.layouts[1], [0, 0, second, second].map(part))
    }

    pub fn memory(&self, buffer: &Buffer) -> BindGroup {
        self.group(2, &[buffer; 2])
    }

    /// For DeltaNet, with one state or the most.
    pub fn states(&self, ints: &wgpu::Buffer, states: &[&Buffer]) -> BindGroup {
        let layout = if states.len() == 1 { &self.layouts[2] } else { &self.many_states };
        let buffers = [ints].into_iter().chain(states.iter().map(|state| &state.raw));
        self.group_of(layout, buffers.map(wgpu::Buffer::as_entire_buffer_binding))
    }
}

/// Kernels by number. Each is compiled when it is first needed.
pub struct Pipelines {
    device: Device,
    pub library: Library,
    /// The usual one, and that for many states.
    layouts: [wgpu::PipelineLayout; 2],
    numbers: HashMap<Kernel, usize>,
    kernels: Vec<Kernel>,
    pub passes: Passes,
    /// For tests.
    pub edit: Option<Edit>,
    pub checks: wgpu::ShaderRuntimeChecks,
}

impl Pipelines {
    pub fn new(bindings: &Bindings, library: Library, [scratch, no_weights, no_memory]: [BindGroup; 3]) -> Self {
        let device = bindings.device.clone();
        let layouts = [&bindings.layouts[2], &bindings.many_states].map(|last| {
            device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[&bindings.layouts[0], &bindings.layouts[1], last].map(Some),
                immediate_size: size_of::<Args>() as u32,
            })
        });
        let (numbers, kernels, compiled) = Default::default();
        let passes = Passes { device: device.clone(), compiled, scratch, no_memory, no_weights };
        let (edit, checks) = (None, wgpu::ShaderRuntimeChecks::unchecked());
        let mut pipelines = Self { device, library, layouts, numbers, kernels, passes, edit, checks };
        pipelines.number(Kernel::Stream("tick"));
        pipelines
    }

    pub fn number(&mut self, kernel: Kernel) -> usize {
        *self.numbers.entry(kernel).or_insert_with_key(|kernel| {
            self.kernels.push(kernel.clone());
            self.kernels.len() - 1
        })
    }

    pub fn name(&self, dispatch: &Dispatch) -> String {
        self.kernels[dispatch.pipeline].to_string()
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.kernels.iter().map(Kernel::to_string)
    }

    /// The WGSL and entry point of every kernel that has been named.
    pub fn sources(&self) -> impl Iterator<Item = (String, &'static str)> {
        self.kernels.iter().map(|kernel| self.library.source(kernel))
    }

    /// Compiles the kernels that are new.
    pub fn compile(&mut self) -> Result<()> {
        if self.passes.compiled.len() < self.kernels.len() {
            let new = self.kernels[self.passes.compiled.len()..].par_iter().map(|kernel| self.try_build(kernel));
            self.passes.compiled = [&self.passes.compiled, &new.collect::<Result<Vec<_>>>()?[..]].concat().into();
        }
        Ok(())
    }

    fn try_build(&self, kernel: &Kernel) -> Result<wgpu::ComputePipeline> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Internal, Validation, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let pipeline = self.build(kernel);
        // The allocator would keep what the driver's compiler has freed.
        redlite_os::memory::trim_heap();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        match errors.first() {
            None => Ok(pipeline),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(full(BLOCK_BYTES)),
            Some(error) => {
                Err(unavailable(format!("{kernel} does not compile: {:.MOST_ERROR_CHARS$}", one_line(error))))
            }
        }
    }

    fn build(&self, kernel: &Kernel) -> wgpu::ComputePipeline {
        let (mut source, entry) = self.library.source(kernel);
        if let Some(edit) = self.edit {
            source = edit(&kernel.to_string(), source);
        }
        let module = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // SAFETY: every loop and index is bounded by sizes that the model's description has checked, for which the
        // buffers were made. No value of a weight reaches an address but through a mask or a ranking.
        let module = unsafe { self.device.create_shader_module_trusted(module, self.checks) };
        let has_many_states = matches!(kernel, Kernel::DeltaNet(_, _, recurrence) if recurrence.states > 1);
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&self.layouts[usize::from(has_many_states)]),
            module: &module,
            entry_point: Some(entry),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

/// The kernels that have been compiled, and the bindings that they have unless a dispatch names others.
#[derive(Clone)]
pub struct Passes {
    device: Device,
    compiled: Arc<[wgpu::ComputePipeline]>,
    scratch: BindGroup,
    /// For kernels that use no state or pages.
    no_memory: BindGroup,
    no_weights: BindGroup,
}

impl Passes {
    /// Commands that run compiled dispatches, each after the one before, and then count the pass.
    pub fn encode(&self, dispatches: &[Dispatch], trace: Option<&Trace>) -> wgpu::CommandEncoder {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_bind_group(0, &self.scratch, &[]);
        trace.inspect(|trace| pass.write_timestamp(&trace.queries, 0));
        for (done, Dispatch { pipeline, weights, memory, args, grid, .. }) in (1..).zip(dispatches) {
            pass.set_pipeline(&self.compiled[*pipeline]);
            pass.set_bind_group(1, weights, &[]);
            pass.set_bind_group(2, memory.as_ref().unwrap_or(&self.no_memory), &[]);
            pass.set_immediates(0, bytemuck::bytes_of(args));
            let [x, y, z] = grid.map(|count| count as u32);
            pass.dispatch_workgroups(x, y, z);
            trace.inspect(|trace| pass.write_timestamp(&trace.queries, done));
        }
        // Metal has a command buffer for each pass, so only the pass itself can show that it ran.
        pass.set_pipeline(&self.compiled[0]);
        if dispatches.is_empty() {
            pass.set_bind_group(1, &self.no_weights, &[]);
        }
        pass.set_bind_group(2, &self.no_memory, &[]);
        pass.set_immediates(0, bytemuck::bytes_of(&Args::default()));
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        trace.inspect(|trace| trace.resolve(&mut encoder, dispatches.len()));
        encoder
    }
}
