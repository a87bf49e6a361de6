//! The dense weights: a buffer for each layer, and as many as the head needs.

use redlite_backend::Result;
use redlite_gguf::{BlockType, Extent};
use redlite_model::{Floats, Layer, Matrix, Mixer, Model};

use crate::gpu::{Buffer, Gpu, Source};

/// A matrix in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub at: u32,
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
}

#[derive(Clone, Debug)]
enum Item {
    Stored(Extent),
    /// Widened to F32.
    Floats(Floats),
    Values(Vec<f32>),
}

/// What goes where in one buffer.
#[derive(Clone, Debug, Default)]
pub struct Image {
    items: Vec<(u64, Item)>,
    pub bytes: u64,
}

impl Image {
    /// Float matrices and norms are read 16 bytes at a time.
    fn align(&mut self) -> u32 {
        self.bytes = self.bytes.next_multiple_of(16);
        self.bytes as u32
    }

    fn push(&mut self, item: Item, len: usize) {
        self.items.push((self.bytes, item));
        self.bytes += len as u64;
    }

    /// Places some of a matrix's rows.
    pub fn rows(&mut self, matrix: &Matrix, first: usize, rows: usize) -> Placed {
        let at = self.align();
        let (mut skip, mut left) = (first * matrix.row_bytes(), rows * matrix.row_bytes());
        for extent in &matrix.extents {
            let skipped = skip.min(extent.len);
            let len = left.min(extent.len - skipped);
            self.push(Item::Stored(extent.slice(skipped, len)), len);
            (skip, left) = (skip - skipped, left - len);
        }
        Placed { at, kind: matrix.kind, rows, cols: matrix.cols }
    }

    fn matrix(&mut self, matrix: &Matrix) -> Placed {
        self.rows(matrix, 0, matrix.rows)
    }

    fn floats(&mut self, floats: &Floats) -> u32 {
        let at = self.align();
        self.push(Item::Floats(floats.clone()), floats.extent.len / floats.kind.block_bytes() * size_of::<f32>());
        at
    }

    fn values(&mut self, values: &[f32]) -> u32 {
        let at = self.align();
        self.push(Item::Values(values.into()), size_of_val(values));
        at
    }

    /// Reads it all into a new buffer.
    pub fn load(&self, gpu: &mut Gpu, model: &Model) -> Result<Buffer> {
        let widen = |(_, item): &(u64, Item)| match item {
            Item::Floats(floats) => floats.read(&model.file),
            Item::Values(values) => Ok(values.clone()),
            Item::Stored(_) => Ok(Vec::new()),
        };
        let widened = self.items.iter().map(widen).collect::<std::result::Result<Vec<_>, _>>()?;
        let sources = self.items.iter().zip(&widened).map(|((at, item), floats)| match item {
            Item::Stored(extent) => (*at, Source::File(&model.file, *extent)),
            Item::Floats(_) | Item::Values(_) => (*at, Source::Bytes(bytemuck::cast_slice(floats))),
        });
        let buffer = gpu.weights(self.bytes)?;
        gpu.write(&buffer, &sources.collect::<Vec<_>>()).map(|()| buffer)
    }
}

/// Where one layer's weights lie.
#[derive(Clone, Debug)]
pub struct LayerWeights {
    pub image: Image,
    pub mixer_norm: u32,
    /// The mixer's input matrices, in the order in which its kernels want their outputs.
    pub projections: Vec<Placed>,
    /// The mixer's short lists, as its kernels want them in `at`. 0 stands for one that is absent.
    pub lists: Vec<u32>,
    pub output: Placed,
    pub moe_norm: u32,
    /// The router, and the shared expert's scalar gate as one more row.
    pub routers: Vec<Placed>,
    /// Gate, up and down.
    pub shared: Option<[Placed; 3]>,
    /// The direction of the control vectors, or 0.
    pub steering: u32,
}

impl LayerWeights {
    fn new(layer: &Layer) -> Self {
        let mut image = Image::default();
        let [mixer_norm, moe_norm] = [&layer.mixer_norm, &layer.moe_norm].map(|norm| image.floats(norm));
        let (projections, lists, output) = match &layer.mixer {
            Mixer::DeltaNet(net) => (
                vec![&net.qkv, &net.gate, &net.beta, &net.alpha],
                [&net.conv, &net.decay_bias, &net.decay_rate, &net.norm].map(Some).to_vec(),
                &net.output,
            ),
            Mixer::Attention(a) => (
                [&a.query, &a.key, &a.value].into_iter().chain(&a.gate).collect(),
                vec![a.query_norm.as_ref(), a.key_norm.as_ref()],
                &a.output,
            ),
        };
        let projections = projections.into_iter().map(|matrix| image.matrix(matrix)).collect();
        let lists = lists.into_iter().map(|list| list.map_or(0, |list| image.floats(list))).collect();
        let (output, router) = (image.matrix(output), image.matrix(&layer.moe.router));
        let (shared, mut routers) = (layer.moe.shared.as_ref(), vec![router]);
        let scalar_gate = shared.map(|shared| image.floats(&shared.scalar_gate));
        routers.extend(scalar_gate.map(|at| Placed { at, kind: BlockType::F32, rows: 1, cols: router.cols }));
        let shared = shared.map(|shared| [&shared.gate, &shared.up, &shared.down].map(|matrix| image.matrix(matrix)));
        let steering = layer.steering.as_ref().map_or(0, |direction| image.values(direction));
        Self { image, mixer_norm, projections, lists, output, moe_norm, routers, shared, steering }
    }
}

/// Consecutive rows of the head, with a copy of the final norms.
#[derive(Clone, Debug)]
pub struct HeadPiece {
    pub image: Image,
    /// That of the model, and that of its MTP head.
    pub norms: [u32; 2],
    pub first: usize,
    pub rows: Placed,
}

/// The input of an MTP head, in the buffer of the last layer.
#[derive(Clone, Copy, Debug)]
pub struct Join {
    pub embedding_norm: u32,
    pub matrix: Placed,
}

/// Where all dense weights lie. The embedding stays in the file.
#[derive(Clone, Debug)]
pub struct Weights {
    pub layers: Vec<LayerWeights>,
    pub head: Vec<HeadPiece>,
    pub join: Option<Join>,
}

impl Weights {
    /// The most rows that the narrow kernel covers with the 65,535 workgroups that every GPU allows.
    pub const MOST_ROWS: usize = 1 << 19;

    pub fn new(model: &Model, buffer_bytes: u64) -> Self {
        let room = (buffer_bytes as usize).saturating_sub(2 * model.shape.hidden * size_of::<f32>());
        let each = (room / model.head.row_bytes()).clamp(1, Self::MOST_ROWS);
        let piece = |first: usize| {
            let mut image = Image::default();
            let norms =
                [image.floats(&model.output_norm), model.mtp.as_ref().map_or(0, |mtp| image.floats(&mtp.output_norm))];
            let rows = image.rows(&model.head, first, each.min(model.head.rows - first));
            HeadPiece { image, norms, first, rows }
        };
        let head = (0..model.head.rows).step_by(each).map(piece).collect();
        let mut layers: Vec<_> = model.layers.iter().map(LayerWeights::new).collect();
        let join = model.mtp.as_ref().map(|mtp| {
            let image = &mut layers[model.depth()].image;
            Join { embedding_norm: image.floats(&mtp.embedding_norm), matrix: image.matrix(&mtp.join) }
        });
        Self { layers, head, join }
    }

    /// The layers' buffers, then the head's.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.layers.iter().map(|layer| &layer.image).chain(self.head.iter().map(|piece| &piece.image))
    }
}
