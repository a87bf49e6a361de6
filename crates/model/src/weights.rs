//! Where weights lie in the file, and how to read them.

use half::{bf16, f16};
use redlite_gguf::{BlockType, Error, Extent, Gguf};

/// A weight matrix: `rows` outputs, each the product of one stored row with `cols` inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// The tensor that its rows come from.
    pub name: String,
    /// How the rows are stored.
    pub kind: BlockType,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// Runs of whole rows, in order. There are several when the file interleaves this matrix with another. Where two
    /// tensors lie side by side in it, each run is half a row.
    pub extents: Vec<Extent>,
    /// One number that multiplies every weight, as NVFP4 and F8_E4M3 matrices have.
    pub scale: Option<Floats>,
}

impl Matrix {
    /// Bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes_for(self.cols)
    }

    /// Bytes in all rows.
    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Reads the rows, as stored, into a buffer of [`Matrix::bytes`].
    pub fn read_into(&self, file: &Gguf, mut into: &mut [u8]) -> Result<(), Error> {
        assert_eq!(into.len(), self.bytes());
        for &extent in &self.extents {
            let (part, rest) = into.split_at_mut(extent.len);
            file.read(extent, part)?;
            into = rest;
        }
        Ok(())
    }

    /// Reads the rows, as stored.
    pub fn read(&self, file: &Gguf) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.bytes()];
        self.read_into(file, &mut bytes).map(|()| bytes)
    }

    /// Reads the scale, which is 1 if there is none.
    pub fn read_scale(&self, file: &Gguf) -> Result<f32, Error> {
        self.scale.as_ref().map_or(Ok(1.0), |scale| Ok(scale.read(file)?[0]))
    }

    /// A whole tensor with another of its shape and type beside it, which takes the second half of the inputs.
    pub(crate) fn beside(&self, other: &Self) -> Self {
        let len = self.row_bytes();
        let halves = (0..self.rows).flat_map(|row| [self, other].map(|part| part.extents[0].slice(row * len, len)));
        Self { cols: 2 * self.cols, extents: halves.collect(), ..self.clone() }
    }

    /// Sees a whole tensor as `groups` equal groups of rows, and takes each of `parts` (first row, count) from
    /// every group in turn.
    pub(crate) fn gather(&self, groups: usize, parts: &[(usize, usize)]) -> Self {
        let (group_rows, row_bytes) = (self.rows / groups, self.row_bytes());
        let runs = parts.iter().flat_map(|&(first, count)| (0..groups).map(move |g| (g * group_rows + first, count)));
        let extents = runs.map(|(first, count)| self.extents[0].slice(first * row_bytes, count * row_bytes));
        let rows = groups * parts.iter().map(|&(_, count)| count).sum::<usize>();
        Self { rows, extents: extents.collect(), ..self.clone() }
    }
}

/// Equal matrices, each of which takes its own part of the input.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockDiagonal {
    /// Their rows, one matrix after another. Each has a multiple of 32.
    pub matrix: Matrix,
    /// How many they are.
    pub blocks: usize,
}

impl BlockDiagonal {
    /// One of them.
    pub fn block(&self, number: usize) -> Matrix {
        let rows = self.matrix.rows / self.blocks;
        self.matrix.gather(1, &[(number * rows, rows)])
    }
}

/// `matrix · y + bias`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Floats>,
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

/// A short list of F32, F16 or BF16 numbers, such as a norm's weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Floats {
    /// The tensor.
    pub name: String,
    /// One of the float types.
    pub kind: BlockType,
    /// Its data.
    pub extent: Extent,
}

impl Floats {
    /// How many numbers it has.
    pub fn count(&self) -> usize {
        self.extent.len / self.kind.bytes_for(1)
    }

    /// `count` of them, from number `first`.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        Self { extent: self.extent.slice(self.kind.bytes_for(first), self.kind.bytes_for(count)), ..self.clone() }
    }

    /// Reads the numbers.
    pub fn read(&self, file: &Gguf) -> Result<Vec<f32>, Error> {
        let mut bytes = vec![0; self.extent.len];
        file.read(self.extent, &mut bytes)?;
        Ok(match self.kind {
            BlockType::F16 => bytes.as_chunks().0.iter().map(|&b| f16::from_le_bytes(b).to_f32()).collect(),
            BlockType::BF16 => bytes.as_chunks().0.iter().map(|&b| bf16::from_le_bytes(b).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
        })
    }
}

/// One matrix of every routed expert of a block.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertTensor {
    /// The tensor.
    pub name: String,
    /// How the rows are stored.
    pub kind: BlockType,
    /// Outputs of one expert's matrix.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// The whole tensor.
    pub tensor: Extent,
    /// Bytes from one expert to the next. It exceeds [`ExpertTensor::bytes`] when gate and up are fused.
    pub stride: usize,
    /// Where this matrix starts within a stride.
    pub start: usize,
    /// Each expert's [`Matrix::scale`].
    pub scales: Option<Floats>,
}

impl ExpertTensor {
    /// Bytes in one expert's matrix.
    pub fn bytes(&self) -> usize {
        self.rows * self.kind.bytes_for(self.cols)
    }

    /// Where one expert's matrix lies.
    pub fn extent(&self, expert: usize) -> Extent {
        self.tensor.slice(expert * self.stride + self.start, self.bytes())
    }

    /// One expert's matrix.
    pub fn matrix(&self, expert: usize) -> Matrix {
        let Self { kind, rows, cols, .. } = *self;
        let scale = self.scales.as_ref().map(|scales| {
            let bytes = scales.kind.block_bytes();
            Floats { extent: scales.extent.slice(expert * bytes, bytes), ..scales.clone() }
        });
        Matrix { name: self.name.clone(), kind, rows, cols, extents: vec![self.extent(expert)], scale }
    }
}

/// The routed experts of a block. Each has a gate, an up and a down matrix.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct RoutedExperts {
    pub gate: ExpertTensor,
    pub up: ExpertTensor,
    pub down: ExpertTensor,
}

impl RoutedExperts {
    /// Gate, up and down.
    pub fn tensors(&self) -> [&ExpertTensor; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Reads each expert's scales for gate, up and down, which are 1 where there are none.
    pub fn read_scales(&self, file: &Gguf) -> Result<Vec<[f32; 3]>, Error> {
        let mut all = vec![[1.0; 3]; self.down.tensor.len / self.down.stride];
        for (i, tensor) in self.tensors().into_iter().enumerate() {
            let scales = tensor.scales.as_ref().map(|scales| scales.read(file)).transpose()?;
            all.iter_mut().zip(scales.into_iter().flatten()).for_each(|(three, scale)| three[i] = scale);
        }
        Ok(all)
    }

    /// Bytes in one expert.
    pub fn expert_bytes(&self) -> usize {
        self.tensors().iter().map(|tensor| tensor.bytes()).sum()
    }
}
