//! Checked look-ups of keys and tensors. A failed look-up records a problem and gives `None`, so that one
//! pass finds everything that is wrong with a file.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::RangeInclusive;

use redlite_gguf::{Array, BlockType, Gguf, Tensor, Value};

use crate::{BlockDiagonal, ExpertTable, ExpertTensor, Floats, Matrix};

/// Kernels work on this many inputs at a time.
const WIDTH_STEP: usize = 32;
/// These tell how to round a matrix's inputs, or its keys or values, to 4- or 8-bit floats, which no backend does.
const ROUNDING_SCALES: [&str; 3] = ["input_scale", "k_scale", "v_scale"];

/// One value for all layers, or one for each. The last also stands for any layer beyond.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PerLayer<T>(Vec<T>);

impl<T: Copy> PerLayer<T> {
    pub fn all(value: T) -> Self {
        Self(vec![value])
    }

    pub fn of(&self, layer: usize) -> T {
        self.0[layer.min(self.0.len() - 1)]
    }

    /// The one that tells more layers apart.
    pub fn longer<'a>(&'a self, other: &'a Self) -> &'a Self {
        if other.0.len() > self.0.len() { other } else { self }
    }

    pub fn try_map<U>(&self, map: impl Fn(usize, T) -> Option<U>) -> Option<PerLayer<U>> {
        self.0.iter().enumerate().map(|(layer, &value)| map(layer, value)).collect::<Option<_>>().map(PerLayer)
    }
}

impl PerLayer<usize> {
    pub fn most(&self) -> usize {
        self.0.iter().copied().max().unwrap_or(0)
    }
}

pub(crate) struct Directory<'a> {
    pub file: &'a Gguf,
    pub architecture: &'static str,
    problems: RefCell<Vec<String>>,
    used: RefCell<HashSet<String>>,
}

impl<'a> Directory<'a> {
    pub fn new(file: &'a Gguf, architecture: &'static str) -> Self {
        Self { file, architecture, problems: RefCell::default(), used: RefCell::default() }
    }

    pub fn is_sound(&self) -> bool {
        self.problems.borrow().is_empty()
    }

    pub fn into_problems(self) -> Vec<String> {
        self.problems.into_inner()
    }

    pub fn problem<T>(&self, text: String) -> Option<T> {
        let mut problems = self.problems.borrow_mut();
        // Several layers may read one key.
        if !problems.contains(&text) {
            problems.push(text);
        }
        None
    }

    pub fn require(&self, holds: bool, text: impl FnOnce() -> String) -> Option<()> {
        if holds { Some(()) } else { self.problem(text()) }
    }

    /// The full name of one of the architecture's keys.
    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// A whole number under the architecture's prefix.
    pub fn count(&self, key: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Option<usize> {
        let key = self.key(key);
        let found = self.file.metadata().get(&key).map_or(default, |value| value.as_u64().map(|n| n as usize));
        match found {
            Some(n) if range.contains(&n) => Some(n),
            Some(n) => self.problem(format!("{key} is {n}, outside {} to {}", range.start(), range.end())),
            None => self.problem(format!("{key} is missing or is not a whole number")),
        }
    }

    /// The same, or a list with one for each layer, in which 0 is for a layer that has no such thing.
    pub fn counts(
        &self,
        key: &str,
        default: Option<&PerLayer<usize>>,
        range: RangeInclusive<usize>,
    ) -> Option<PerLayer<usize>> {
        let (name, metadata) = (self.key(key), self.file.metadata());
        let list: Vec<_> = match (metadata.get(&name), default) {
            (None, Some(default)) => return Some(default.clone()),
            (Some(Value::Array(Array::U32(list))), _) => list.iter().map(|&n| n as usize).collect(),
            (Some(Value::Array(Array::I32(list))), _) => list.iter().map(|&n| n as usize).collect(),
            _ => return Some(PerLayer(vec![self.count(key, None, range)?])),
        };
        let is_whole = !list.is_empty() && metadata.u64(&self.key("block_count")) == Some(list.len() as u64);
        self.require(is_whole, || format!("{name} lists {} numbers, not one for each layer", list.len()))?;
        self.require(list.iter().all(|n| n <= range.end()), || {
            format!("{name} lists a number outside 0 to {}", range.end())
        })?;
        Some(PerLayer(list))
    }

    /// A list of whole numbers, of any of their types.
    pub fn list(&self, key: &str) -> Option<Vec<u64>> {
        let key = self.key(key);
        let found = match self.file.metadata().get(&key) {
            Some(Value::Array(Array::U64(list))) => Some(list.clone()),
            Some(Value::Array(Array::U32(list))) => Some(list.iter().map(|&n| n.into()).collect()),
            Some(Value::Array(Array::I64(list))) => list.iter().map(|&n| n.try_into().ok()).collect(),
            Some(Value::Array(Array::I32(list))) => list.iter().map(|&n| n.try_into().ok()).collect(),
            _ => None,
        };
        found.or_else(|| self.problem(format!("{key} is missing or is not a list of whole numbers")))
    }

    /// The width of a vector that kernels multiply by.
    pub fn width(&self, key: &str, default: Option<usize>, limit: usize) -> Option<usize> {
        self.whole_width(key, self.count(key, default, 1..=limit)?)
    }

    /// Checks such a width, which this key gave.
    pub fn whole_width(&self, key: &str, width: usize) -> Option<usize> {
        let whole = width.is_multiple_of(WIDTH_STEP);
        self.require(whole, || format!("{} is {width}, not a multiple of {WIDTH_STEP}", self.key(key)))?;
        Some(width)
    }

    /// A positive number under the architecture's prefix.
    pub fn factor(&self, key: &str, default: Option<f32>) -> Option<f32> {
        let key = self.key(key);
        let found = self.file.metadata().get(&key).map_or(default, |value| value.as_f32());
        let valid = found.filter(|x| x.is_normal() && *x > 0.0);
        valid.or_else(|| self.problem(format!("{key} is missing or is not a positive number")))
    }

    /// The one that it has of several names for a key, or else the first.
    pub fn keyed_as<'k>(&self, keys: &[&'k str]) -> &'k str {
        keys.iter().find(|key| self.has_key(key)).unwrap_or(&keys[0])
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.file.metadata().get(&self.key(key)).is_some()
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.tensor(name).is_some()
    }

    /// The tensors that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &'a Tensor> {
        self.file.tensors().iter().filter(|tensor| !self.used.borrow().contains(tensor.name.as_str()))
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Option<&'a Tensor> {
        let tensor = self.file.tensor(name).or_else(|| self.problem(format!("tensor {name} is missing")))?;
        self.used.borrow_mut().insert(tensor.name.clone());
        let dimension = |shape: &[usize], i: usize| shape.get(i).copied().unwrap_or(1);
        let same = (0..4).all(|i| dimension(&tensor.shape, i) == dimension(shape, i));
        self.require(same, || format!("tensor {name} has shape {:?}, not {shape:?}", tensor.shape))?;
        Some(tensor)
    }

    fn weights(&self, name: &str, shape: &[usize]) -> Option<&'a Tensor> {
        let tensor = self.tensor(name, shape)?;
        self.require(tensor.kind != BlockType::I32, || {
            format!("tensor {name} has type I32, which is not for weights")
        })?;
        Some(tensor)
    }

    pub fn matrix(&self, name: &str, cols: usize, rows: usize) -> Option<Matrix> {
        self.matrix_of(name, &[cols, rows])
    }

    /// Each block has `cols` and `rows`. A file may give the blocks a dimension of their own.
    pub fn block_diagonal(&self, name: &str, cols: usize, rows: usize, blocks: usize) -> Option<BlockDiagonal> {
        let is_flat = self.file.tensor(name).is_some_and(|tensor| tensor.shape.len() < 3);
        let shape = if is_flat { vec![cols, rows * blocks] } else { vec![cols, rows, blocks] };
        Some(BlockDiagonal { matrix: self.matrix_of(name, &shape)?, blocks })
    }

    pub fn expert_table(&self, name: &str, top_k: usize, vocab: usize) -> Option<ExpertTable> {
        let &Tensor { kind, extent, .. } = self.tensor(name, &[top_k, vocab])?;
        self.require(kind == BlockType::I32, || format!("tensor {name} has type {kind}, not I32"))?;
        Some(ExpertTable { name: name.to_owned(), extent })
    }

    fn matrix_of(&self, name: &str, shape: &[usize]) -> Option<Matrix> {
        let tensor = self.weights(name, shape)?;
        let (cols, rows, scale) = (shape[0], shape[1..].iter().product(), self.scales(name, 1));
        Some(Matrix { name: name.to_owned(), kind: tensor.kind, rows, cols, extents: vec![tensor.extent], scale })
    }

    /// The scale of each of a tensor's matrices, if it has them.
    fn scales(&self, weights: &str, matrices: usize) -> Option<Floats> {
        let stem = weights.strip_suffix(".weight")?;
        self.used.borrow_mut().extend(ROUNDING_SCALES.map(|suffix| format!("{stem}.{suffix}")));
        let name = format!("{stem}.scale");
        self.has(&name).then(|| self.floats(&name, &[matrices]))?
    }

    pub fn floats(&self, name: &str, shape: &[usize]) -> Option<Floats> {
        let &Tensor { kind, extent, .. } = self.tensor(name, shape)?;
        self.require(kind.is_wide_float(), || format!("tensor {name} has type {kind}, not F32, F16 or BF16"))?;
        Some(Floats { name: name.to_owned(), kind, extent })
    }

    pub fn experts(&self, name: &str, cols: usize, rows: usize, experts: usize) -> Option<ExpertTensor> {
        let &Tensor { kind, extent, .. } = self.weights(name, &[cols, rows, experts])?;
        let (stride, scales) = (extent.len / experts, self.scales(name, experts));
        Some(ExpertTensor { name: name.to_owned(), kind, rows, cols, tensor: extent, stride, start: 0, scales })
    }
}
