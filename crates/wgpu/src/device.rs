//! The best GPU, and its sets of kernels from the fastest to the plainest.

use redlite_backend::{Device, Inspect, Kernels, KvType, Options, Progress, Result};
use redlite_model::Model;

use crate::hardware::{self, Hardware};
use crate::kernel::Variant;
use crate::{NAME, Wgpu};

/// A GPU that no model is on yet.
pub struct Adapter {
    raw: wgpu::Adapter,
    /// What it is treated as.
    pub hardware: Hardware,
}

impl Adapter {
    /// The GPU of the best class, and of those the one with the most memory.
    pub fn find() -> Result<Self> {
        hardware::find().map(|(raw, hardware)| Self { raw, hardware })
    }

    /// Each does without one more thing that drivers get wrong.
    fn variants(&self, options: &Options) -> Vec<Variant> {
        let fastest = Variant::new(&self.hardware, options.kv_type());
        let without_matrices = Variant { matrices: None, ..fastest };
        let without_dots = Variant { integer_dots: false, ..without_matrices };
        let exact = Variant { kv: KvType::F32, unrolled: false, ..without_dots };
        let mut variants = vec![fastest, without_matrices, without_dots, exact];
        variants.dedup();
        variants
    }

    /// [`Device::load`], with the backend's own type.
    pub fn put(&self, kernels: usize, model: &Model, options: &Options, progress: Progress) -> Result<Wgpu> {
        let variant = self.variants(options)[kernels];
        let options = Options { exact: variant.kv == KvType::F32, ..options.clone() };
        Wgpu::new((&self.raw, self.hardware.clone()), variant, model, &options, progress)
    }
}

impl Device for Adapter {
    fn backend(&self) -> &'static str {
        NAME
    }

    fn identity(&self) -> String {
        let wgpu::AdapterInfo { vendor, device, driver, driver_info, .. } = self.raw.get_info();
        format!("{} ({vendor:04x}:{device:04x}) {driver} {driver_info}", self.hardware.name).trim_end().into()
    }

    fn kernels(&self, options: &Options) -> Vec<Kernels> {
        let describe = |variant: Variant| {
            let name = match variant {
                Variant { matrices: Some(_), .. } => "kernels with cooperative matrices",
                Variant { integer_dots: true, .. } => "kernels with integer dot products",
                Variant { kv: KvType::F32, unrolled: false, .. } => "plain exact kernels",
                _ => "F32 kernels",
            };
            Kernels { name, byte_inputs: variant.integer_dots && variant.matrices.is_none() }
        };
        self.variants(options).into_iter().map(describe).collect()
    }

    fn load(
        &mut self,
        kernels: usize,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Box<dyn Inspect>> {
        Ok(Box::new(self.put(kernels, model, options, progress)?))
    }
}
