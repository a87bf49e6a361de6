//! A backend that misbehaves in ways that no file can make it.

use redlite_backend::*;
use redlite_model::{Matrix, Model};

/// What happens in place of a kernel.
pub type Trouble = fn() -> Error;

/// Reads the file whenever it computes experts.
pub struct Nosy {
    pub inner: Box<dyn Backend>,
    pub model: Model,
    /// Also makes the last product of each matrix NaN.
    pub spoils_products: bool,
    pub trouble: Option<Trouble>,
}

impl Nosy {
    pub fn new(model: &Model, exact: bool) -> Self {
        Self { inner: crate::load(model, exact), model: model.clone(), spoils_products: false, trouble: None }
    }
}

macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> $result {
            self.inner.$name($($argument),*)
        }
    )*};
}

impl Backend for Nosy {
    fn experts(&mut self, layer: usize, branches: Branches) -> Result<()> {
        self.model.output_norm.read(&self.model.file)?;
        self.trouble.map_or_else(|| self.inner.experts(layer, branches), |trouble| Err(trouble()))
    }

    fn plan(&self) -> &Plan {
        self.inner.plan()
    }

    fn expert_stats(&self) -> ExpertStats {
        self.inner.expert_stats()
    }

    pass_on! {
        begin(spans: &[Span]) -> Result<()>;
        delta_net(layer: usize) -> Result<()>;
        attention(layer: usize) -> Result<()>;
        route(layer: usize) -> Result<()>;
        steer(layer: usize, direction: &[f32]) -> Result<()>;
        join(previous: &[f32]) -> Result<()>;
        head() -> Result<()>;
        finish() -> Result<()>;
        logits(row: usize) -> Result<&[f32]>;
        cached_experts() -> Result<Vec<bool>>;
        last_experts() -> Result<Vec<u32>>;
    }
}

impl Inspect for Nosy {
    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let mut products = self.inner.multiply(matrix, input)?;
        products.last_mut().filter(|_| self.spoils_products).into_iter().for_each(|last| *last = f32::NAN);
        Ok(products)
    }

    pass_on! {
        write_hidden(hidden: &[f32]) -> Result<()>;
        read_hidden() -> Result<Vec<f32>>;
        read_routing() -> Result<Routing>;
    }
}

impl Memory for Nosy {
    pass_on! {
        new_state() -> Result<StateId>;
        free_state(state: StateId) -> ();
        copy_state(from: StateId, to: StateId) -> Result<()>;
        read_state(state: StateId) -> Result<Vec<f32>>;
        write_state(state: StateId, values: &[f32]) -> Result<()>;
        new_page() -> Result<PageId>;
        free_page(page: PageId) -> ();
        copy_page(from: PageId, to: PageId) -> Result<()>;
        read_page(page: PageId) -> Result<Vec<f32>>;
        write_page(page: PageId, values: &[f32]) -> Result<()>;
    }
}
