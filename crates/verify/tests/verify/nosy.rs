//! A backend that misbehaves in ways that no file can make it.

use std::ops::Range;

use redlite_backend::*;
use redlite_model::{Matrix, Model};

/// What happens in place of a kernel.
pub type Trouble = fn() -> Error;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// It reads the file whenever it mixes experts.
    ReadsTheFile,
    /// The last product of each matrix is NaN.
    SpoilsProducts,
    Fails(Trouble),
    /// The last of many rows of logits is 30% too large.
    SpoilsOneRow,
    /// Snapshots are taken a token early.
    EarlySnapshots,
    /// Embeddings are multiplied as the model's own are.
    ScalesEmbeddings,
    /// A step that starts from embeddings has lost their last bits.
    RoundsEmbeddings,
    /// Every span has the first one's position, as far as it can.
    SharesPositions,
    /// A span's NaN reaches the whole step.
    LeaksNans,
    /// A page is read with its halves exchanged, and written likewise.
    TurnsPages,
    IgnoresLimits,
}

pub struct Nosy {
    inner: Box<dyn Inspect>,
    model: Model,
    fault: Fault,
    outputs: usize,
    row: Vec<f32>,
}

impl Nosy {
    pub fn new(model: &Model, options: &Options, fault: Fault) -> Self {
        Self { inner: crate::load_with(model, options), model: model.clone(), fault, outputs: 0, row: Vec::new() }
    }

    fn turned(&self, mut page: Vec<f32>) -> Vec<f32> {
        let by = if matches!(self.fault, Fault::TurnsPages) { page.len() / 2 } else { 0 };
        page.rotate_left(by);
        page
    }

    fn altered(&self, input: Input) -> Vec<f32> {
        let Input::Embeddings(values) = input else { return Vec::new() };
        let alter = |value: &f32| match self.fault {
            Fault::ScalesEmbeddings => value * self.model.shape.scales.embedding,
            Fault::RoundsEmbeddings => f32::from_bits(value.to_bits() & !3),
            _ => *value,
        };
        values.iter().map(alter).collect()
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
    fn begin(&mut self, step: &Step) -> Result<()> {
        let mut layout = step.layout().clone();
        let first_position = layout.spans[0].position;
        for span in &mut layout.spans {
            match (self.fault, span.snapshots.first_mut()) {
                (Fault::EarlySnapshots, Some(first)) if first.after > 1 => first.after -= 1,
                (Fault::SharesPositions, _) => span.position = span.position.min(first_position),
                _ => {}
            }
        }
        let embeddings: Vec<_> = step.inputs().map(|(_, input)| self.altered(input)).collect();
        let spans = layout.spans.iter().zip(step.inputs()).zip(&embeddings).map(|((span, (_, input)), values)| {
            let SpanLayout { position, before, state, ref pages, ref snapshots, outputs, .. } = *span;
            let input = if values.is_empty() { input } else { Input::Embeddings(values) };
            Span { input, position, before, pictures: &[], state, pages, snapshots, outputs }
        });
        let spans: Vec<_> = spans.collect();
        self.outputs = layout.outputs.len();
        self.inner.begin(&Step::new(self.plan(), &spans)?.keeping_hidden(layout.keeps_hidden))?;
        if matches!(self.fault, Fault::LeaksNans) && embeddings.iter().flatten().any(|value| value.is_nan()) {
            self.inner.write_hidden(&vec![f32::NAN; layout.tokens() * self.model.shape.hidden])?;
        }
        Ok(())
    }

    fn run(&mut self, blocks: Range<usize>) -> Result<()> {
        if let Fault::Fails(trouble) = self.fault { Err(trouble()) } else { self.inner.run(blocks) }
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        let spoils = matches!(self.fault, Fault::SpoilsOneRow) && row > 8 && row + 1 == self.outputs;
        self.row = self.inner.logits(row)?.iter().map(|logit| if spoils { logit * 1.3 } else { *logit }).collect();
        Ok(&self.row)
    }

    fn limit_memory(&mut self, bytes: u64) -> Result<()> {
        if matches!(self.fault, Fault::IgnoresLimits) { Ok(()) } else { self.inner.limit_memory(bytes) }
    }

    fn plan(&self) -> &Plan {
        self.inner.plan()
    }

    fn held(&self) -> Held {
        self.inner.held()
    }

    fn expert_stats(&self) -> ExpertStats {
        self.inner.expert_stats()
    }

    pass_on! {
        read_picture(reading: &mut Reading, go_on: GoOn) -> Result<()>;
        head() -> Result<()>;
        submit() -> Result<()>;
        wait() -> Result<()>;
        read_hidden() -> Result<Vec<f32>>;
        cached_experts() -> Result<Vec<bool>>;
        last_experts() -> Result<Vec<u32>>;
    }
}

impl Inspect for Nosy {
    fn mix(&mut self, block: usize, routing: &Routing) -> Result<()> {
        if matches!(self.fault, Fault::ReadsTheFile) {
            self.model.output_norm.read(&self.model.file)?;
        }
        self.inner.mix(block, routing)
    }

    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let mut products = self.inner.multiply(matrix, input)?;
        if let (Fault::SpoilsProducts, Some(last)) = (self.fault, products.last_mut()) {
            *last = f32::NAN;
        }
        Ok(products)
    }

    pass_on! {
        write_hidden(hidden: &[f32]) -> Result<()>;
        route(block: usize) -> Result<Routing>;
    }
}

impl Memory for Nosy {
    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        self.inner.read_page(page).map(|numbers| self.turned(numbers))
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        self.inner.write_page(page, &self.turned(values.to_vec()))
    }

    pass_on! {
        new_state() -> Result<StateId>;
        free_state(state: StateId) -> ();
        copy_state(from: StateId, to: StateId) -> Result<()>;
        read_state(state: StateId) -> Result<Vec<f32>>;
        write_state(state: StateId, values: &[f32]) -> Result<()>;
        new_page() -> Result<PageId>;
        free_page(page: PageId) -> ();
        copy_page(from: PageId, to: PageId) -> Result<()>;
    }
}
