//! The dense weights: a buffer for each block and one for the head, or several where a device's buffers are too small.

use redlite_backend::NO_GPU_KERNELS;
use redlite_backend::Result;
use redlite_gguf::{BlockType, Extent, Gguf};
use redlite_model::{Block, Floats, GatedStreams, HyperConnection, Matrix, Model, Op};

use crate::gpu::{Buffer, Gpu, Payload};
use crate::kernel::Terms;

/// Consecutive rows of a matrix, in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    /// The buffer's place in [`Weights::images`].
    pub image: usize,
    pub at: u32,
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
    pub terms: Terms,
}

/// A matrix, and its biases if it has any.
type Affine<'a> = (&'a Matrix, Option<&'a Floats>);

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
    /// The number of the MoE block whose experts are bound beside it.
    pub moe: Option<usize>,
}

impl Image {
    /// One that has only some norms, and their addresses.
    fn of_norms<'a>(norms: impl IntoIterator<Item = &'a Floats>) -> (Self, Vec<u32>) {
        let mut image = Self::default();
        let addresses = norms.into_iter().map(|norm| image.floats(norm)).collect();
        (image, addresses)
    }

    /// Float matrices and norms are read 16 bytes at a time.
    fn align(&mut self) -> u32 {
        self.bytes = self.bytes.next_multiple_of(16);
        self.bytes as u32
    }

    fn push(&mut self, item: Item, len: usize) {
        self.items.push((self.bytes, item));
        self.bytes += len as u64;
    }

    /// Places some of a matrix's rows here, in the image of this number, after its scale and their biases.
    pub fn rows(&mut self, image: usize, (matrix, bias): Affine, first: usize, rows: usize) -> Placed {
        let bias = bias.map(|bias| bias.slice(first, rows));
        let lists = [&matrix.scale, &bias].map(|list| list.as_ref().map(|list| self.floats(list)));
        let at = self.align();
        let [scale, bias] = lists.map(|list| list.map(|start| at - start));
        let (mut skip, mut left) = (first * matrix.row_bytes(), rows * matrix.row_bytes());
        for extent in &matrix.extents {
            let skipped = skip.min(extent.len);
            let len = left.min(extent.len - skipped);
            self.push(Item::Stored(extent.slice(skipped, len)), len);
            (skip, left) = (skip - skipped, left - len);
        }
        Placed { image, at, kind: matrix.kind, rows, cols: matrix.cols, terms: Terms { scale, bias } }
    }

    pub fn floats(&mut self, floats: &Floats) -> u32 {
        let at = self.align();
        self.push(Item::Floats(floats.clone()), floats.extent.len / floats.kind.block_bytes() * size_of::<f32>());
        at
    }

    pub fn values(&mut self, values: Vec<f32>) {
        let len = size_of_val(&values[..]);
        self.align();
        self.push(Item::Values(values), len);
    }

    /// Reads it all into a new buffer.
    pub fn load(&self, gpu: &mut Gpu, file: &Gguf) -> Result<Buffer> {
        let widen = |(_, item): &(u64, Item)| match item {
            Item::Floats(floats) => floats.read(file),
            Item::Values(values) => Ok(values.clone()),
            Item::Stored(_) => Ok(Vec::new()),
        };
        let widened = self.items.iter().map(widen).collect::<std::result::Result<Vec<_>, _>>()?;
        let payloads = self.items.iter().zip(&widened).map(|((at, item), floats)| match item {
            Item::Stored(extent) => (*at, Payload::File(file, *extent)),
            Item::Floats(_) | Item::Values(_) => (*at, Payload::Bytes(bytemuck::cast_slice(floats))),
        });
        let buffer = gpu.weights(self.bytes)?;
        gpu.write(&buffer, &payloads.collect::<Vec<_>>()).map(|()| buffer)
    }
}

/// Fills images with the weights of one block or end. A GEMV norms its own input, so each image starts with the norms.
struct Placer<'a> {
    images: &'a mut Vec<Image>,
    /// What a new image starts as.
    start: Image,
    buffer_bytes: u64,
}

impl<'a> Placer<'a> {
    fn new(images: &'a mut Vec<Image>, start: Image, buffer_bytes: u64) -> Self {
        images.push(start.clone());
        Self { images, start, buffer_bytes }
    }

    fn last(&mut self) -> &mut Image {
        self.images.last_mut().expect("one was added at the start")
    }

    fn rows_that_fit(&mut self, (matrix, bias): Affine) -> usize {
        // A scale, and the padding after the biases.
        let taken = self.last().bytes.next_multiple_of(16) + 32;
        self.buffer_bytes.saturating_sub(taken) as usize / (matrix.row_bytes() + bias.map_or(0, |_| size_of::<f32>()))
    }

    fn matrices<'m>(&mut self, matrices: impl IntoIterator<Item = &'m Matrix>) -> Vec<Placed> {
        self.affines(matrices.into_iter().map(|matrix| (matrix, None)))
    }

    fn hyper(&mut self, hyper: &HyperConnection) -> HyperWeights {
        let GatedStreams { down, up, inject } = hyper.gated().expect(NO_GPU_KERNELS);
        HyperWeights { lower: self.matrices([down].into_iter().chain(inject)), raise: self.matrices([up]) }
    }

    /// The pieces of some matrices, in order. One that does not fit goes on in a new image.
    fn affines<'m>(&mut self, affines: impl IntoIterator<Item = Affine<'m>>) -> Vec<Placed> {
        let mut pieces = Vec::new();
        for affine @ (matrix, _) in affines {
            let mut first = 0;
            while first < matrix.rows {
                if first > 0 || self.rows_that_fit(affine) == 0 {
                    self.images.push(self.start.clone());
                }
                let rows = self.rows_that_fit(affine).clamp(1, Weights::MOST_ROWS).min(matrix.rows - first);
                let image = self.images.len() - 1;
                pieces.push(self.last().rows(image, affine, first, rows));
                first += rows;
            }
        }
        pieces
    }

    /// The addresses of short lists. 0, where the norm is, stands for one that is absent.
    fn lists(&mut self, lists: &[Option<&Floats>]) -> Vec<u32> {
        lists.iter().map(|list| list.map_or(0, |list| self.last().floats(list))).collect()
    }
}

/// Where a hyper-connection's matrices lie.
#[derive(Clone, Debug)]
pub struct HyperWeights {
    /// Down, and then inject.
    pub lower: Vec<Placed>,
    pub raise: Vec<Placed>,
}

/// Where one block's weights lie. Each of its images starts with its norm, or with the direction by which it steers.
#[derive(Clone, Debug, Default)]
pub struct BlockWeights {
    /// The first image, which has the short lists.
    pub image: usize,
    /// A mixer's short lists, as its kernels want them in `at`.
    pub lists: Vec<u32>,
    /// The matrices that read its input, in the order in which kernels want their outputs. In a MoE block
    /// they are the shared expert's, as is the output.
    pub inputs: Vec<Placed>,
    pub output: Vec<Placed>,
    /// The router, and the shared expert's scalar gate as one more row.
    pub router: Vec<Placed>,
    /// Of the routed experts' gate, up and down matrices.
    pub routed: [Terms; 3],
    pub hyper: Option<HyperWeights>,
}

impl BlockWeights {
    fn new(block: &Block, mut placer: Placer) -> Self {
        let mut weights = Self { image: placer.images.len() - 1, ..Self::default() };
        let plain = |matrix| (matrix, None);
        let (inputs, output): (Vec<Affine>, _) = match &block.op {
            Op::DeltaNet(net) => {
                weights.lists = placer.lists(&[&net.conv[0], &net.decay_bias, &net.decay_rate, &net.norm].map(Some));
                (net.inputs().map(plain).collect(), Some(plain(&net.output)))
            }
            Op::Attention(a) => {
                weights.lists = placer.lists(&[&a.query_norm, &a.key_norm, &a.sinks].map(Option::as_ref));
                let mut others = Vec::from_iter(&a.gate);
                if let Some(indexer) = &a.indexer {
                    weights.lists.extend(placer.lists(&[&indexer.query_norm, &indexer.key_norm].map(Some)));
                    others.extend([&indexer.query, &indexer.key]);
                }
                let [query, key, value, output] = a.linears().map(|linear| (&linear.matrix, linear.bias.as_ref()));
                ([query, key, value].into_iter().chain(others.into_iter().map(plain)).collect(), Some(output))
            }
            Op::Latent(_) => unreachable!("{NO_GPU_KERNELS}"),
            Op::Ffn(ffn) => ([&ffn.gate, &ffn.up].map(plain).into(), Some(plain(&ffn.down))),
            Op::Moe(moe) => {
                let (shared, image, cols) = (moe.shared.as_ref(), weights.image, moe.router.matrix.cols);
                weights.routed = std::array::from_fn(|matrix| Terms {
                    scale: moe.routed.tensors()[matrix].scales.as_ref().map(|scales| placer.last().floats(scales)),
                    bias: moe.biases.as_ref().map(|biases| placer.last().floats(&biases[matrix])),
                });
                let scalar_gate =
                    shared.map(|shared| placer.last().floats(shared.scalar_gate.as_ref().expect(NO_GPU_KERNELS)));
                let row = |at| Placed { image, at, kind: BlockType::F32, rows: 1, cols, terms: Terms::default() };
                weights.router = placer.affines([(&moe.router.matrix, moe.router.bias.as_ref())]);
                weights.router.extend(scalar_gate.map(row));
                shared.map_or((Vec::new(), None), |shared| {
                    ([&shared.ffn.gate, &shared.ffn.up].map(plain).into(), Some(plain(&shared.ffn.down)))
                })
            }
            Op::NGrams(ngrams) => {
                weights.lists = placer.lists(&[&ngrams.key_norm, &ngrams.conv_norm, &ngrams.conv].map(Some));
                ([&ngrams.key, &ngrams.value].map(plain).into(), None)
            }
            Op::Steer(direction) => {
                placer.last().values(direction.iter().map(|value| value * block.scale).collect());
                (Vec::new(), None)
            }
        };
        let (inputs, output) = (placer.affines(inputs), placer.affines(output));
        Self { inputs, output, hyper: block.hyper.as_ref().map(|hyper| placer.hyper(hyper)), ..weights }
    }
}

/// Where all dense weights lie. The embedding stays in the file.
#[derive(Clone, Debug)]
pub struct Weights {
    pub images: Vec<Image>,
    pub blocks: Vec<BlockWeights>,
    pub head: Vec<Placed>,
    /// In each of the head's images: the model's last norm, and that of its MTP head.
    pub head_norms: Vec<u32>,
    /// What follows each of those, with several residual streams.
    pub head_hypers: Vec<HyperWeights>,
    /// The first matrix of an MTP head, whose images start with the norm of the embedding.
    pub join: Vec<Placed>,
}

impl Weights {
    /// The most rows that a GEMV covers with the 65,535 workgroups that every GPU allows.
    pub const MOST_ROWS: usize = 1 << 19;

    pub fn new(model: &Model, buffer_bytes: u64) -> Self {
        let (mut images, mtp) = (Vec::new(), model.mtp.as_ref());
        let place = |(number, block): (usize, &Block)| {
            let moe = matches!(block.op, Op::Moe(_)).then(|| model.moe_index(number));
            let start = Image { moe, ..Image::of_norms(&block.norm).0 };
            BlockWeights::new(block, Placer::new(&mut images, start, buffer_bytes))
        };
        let blocks = model.blocks.iter().enumerate().map(place).collect();
        let join = mtp.map_or(Vec::new(), |mtp| {
            Placer::new(&mut images, Image::of_norms([&mtp.embedding_norm]).0, buffer_bytes).matrices([&mtp.join])
        });
        let (start, head_norms) =
            Image::of_norms([&model.output_norm].into_iter().chain(mtp.map(|mtp| &mtp.output_norm)));
        let mut placer = Placer::new(&mut images, start, buffer_bytes);
        let head_hypers = model.output_hypers().map(|hyper| placer.hyper(hyper)).collect();
        let head = placer.matrices([&model.head]);
        Self { images, blocks, head, head_norms, head_hypers, join }
    }
}
