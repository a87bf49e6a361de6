//! A model, and its files.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;

use redlite_gguf::{BlockType, Metadata, Value, Writer};
use tempfile::TempDir;

/// Large enough that writing costs few system calls.
const BUFFER_BYTES: usize = 1 << 20;

/// What a tensor's data is a list of: bytes, or something that makes them.
pub trait Data: Clone + Sync {
    /// Writes the bytes that the list stands for.
    fn write(list: &[Self], out: &mut impl Write) -> io::Result<()>;
}

impl Data for u8 {
    fn write(bytes: &[Self], out: &mut impl Write) -> io::Result<()> {
        out.write_all(bytes)
    }
}

/// A tensor with its data.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Tensor<D = u8> {
    pub name: String,
    pub kind: BlockType,
    /// Row length first.
    pub shape: Vec<usize>,
    pub data: Vec<D>,
}

/// A model, by default with its weights in memory. Nothing is checked, so a test can break it before it is written.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Draft<D = u8> {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor<D>>,
    /// How many files to write.
    pub shards: usize,
}

impl<D: Data> Draft<D> {
    /// The tensor of this name, which must exist.
    pub fn tensor(&mut self, name: &str) -> &mut Tensor<D> {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap_or_else(|| panic!("no tensor {name}"))
    }

    /// Takes a tensor out.
    pub fn remove(&mut self, name: &str) -> Option<Tensor<D>> {
        let index = self.tensors.iter().position(|tensor| tensor.name == name)?;
        Some(self.tensors.remove(index))
    }

    /// Sets a key under the architecture's prefix, such as `block_count`.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let key = format!("{}.{key}", self.metadata.str("general.architecture").unwrap_or_default());
        self.metadata.insert(key, value);
    }

    /// Replaces `attn_q`, `attn_k` and `attn_v`, which must have one type, by `attn_qkv` in every layer.
    pub fn fuse_attention(&mut self) {
        while let Some(query) = self.tensors.iter().find(|tensor| tensor.name.ends_with(".attn_q.weight")) {
            let names = ["q", "k", "v", "qkv"].map(|role| query.name.replace("attn_q", &format!("attn_{role}")));
            let parts: Vec<_> = names[..3].iter().filter_map(|name| self.remove(name)).collect();
            let shape = vec![parts[0].shape[0], parts.iter().map(|part| part.shape[1]).sum()];
            let data = parts.iter().flat_map(|part| &part.data).cloned().collect();
            self.tensors.push(Tensor { name: names[3].clone(), kind: parts[0].kind, shape, data });
        }
    }

    /// Changes the type and the data of every tensor.
    pub fn map<E>(self, change: impl Fn(BlockType, Vec<D>) -> (BlockType, Vec<E>)) -> Draft<E> {
        let tensors = self.tensors.into_iter().map(|Tensor { name, kind, shape, data }| {
            let (kind, data) = change(kind, data);
            Tensor { name, kind, shape, data }
        });
        Draft { metadata: self.metadata, tensors: tensors.collect(), shards: self.shards }
    }

    /// Writes one file of the full size with holes, which read as zeros, for all the weights but the norms. Without
    /// those it would pass for an unfinished copy.
    pub fn write_hollow(&self, path: &Path) -> io::Result<()> {
        let mut file = File::create(path)?;
        start_file(&mut file, &self.metadata, &self.tensors)?;
        let alignment = self.metadata.u64("general.alignment").unwrap_or(32);
        let mut end = file.stream_position()?;
        for Tensor { name, kind, shape, data } in &self.tensors {
            if name.ends_with("norm.weight") {
                file.seek(SeekFrom::Start(end))?;
                D::write(data, &mut file)?;
            }
            end += (kind.bytes_for(shape.iter().product()) as u64).next_multiple_of(alignment);
        }
        file.set_len(end)
    }

    /// Writes `path`, or shards named after it on a thread each, and gives the paths of the files.
    pub fn write(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        if self.shards <= 1 {
            return write_file(path, &self.metadata, &self.tensors).map(|()| vec![path.to_owned()]);
        }
        let (count, total) = (self.shards, self.tensors.len());
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let write_shard = |index: usize| {
            let mut metadata = if index == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.insert("split.no", index as u16);
            metadata.insert("split.count", count as u16);
            metadata.insert("split.tensors.count", total as i32);
            let path = path.with_file_name(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1));
            let tensors = &self.tensors[index * total / count..(index + 1) * total / count];
            write_file(&path, &metadata, tensors).map(|()| path)
        };
        thread::scope(|scope| {
            let writers: Vec<_> = (0..count).map(|index| scope.spawn(move || write_shard(index))).collect();
            writers.into_iter().map(|writer| writer.join().expect("a shard's writer panicked")).collect()
        })
    }

    /// Writes it to a temporary folder.
    pub fn try_temp(&self) -> io::Result<TempModel> {
        let folder = tempfile::tempdir()?;
        Ok(TempModel { shards: self.write(&folder.path().join("model.gguf"))?, folder })
    }

    /// Writes it to a temporary folder. It panics if it cannot.
    pub fn temp(&self) -> TempModel {
        self.try_temp().expect("the temporary folder is writable")
    }
}

fn start_file<W: Write, D>(out: W, metadata: &Metadata, tensors: &[Tensor<D>]) -> io::Result<Writer<W>> {
    let directory: Vec<_> = tensors.iter().map(|t| (t.name.clone(), t.kind, t.shape.clone())).collect();
    Writer::new(out, metadata, &directory)
}

fn write_file<D: Data>(path: &Path, metadata: &Metadata, tensors: &[Tensor<D>]) -> io::Result<()> {
    let mut writer = start_file(BufWriter::with_capacity(BUFFER_BYTES, File::create(path)?), metadata, tensors)?;
    tensors.iter().try_for_each(|tensor| D::write(&tensor.data, &mut writer))?;
    writer.finish().map(drop)
}

/// A model's files, which are deleted when this is dropped.
#[derive(Debug)]
pub struct TempModel {
    folder: TempDir,
    shards: Vec<PathBuf>,
}

impl TempModel {
    /// The file, or the first shard.
    pub fn path(&self) -> &Path {
        &self.shards[0]
    }

    /// Every file.
    pub fn shards(&self) -> &[PathBuf] {
        &self.shards
    }

    /// The folder, which a test may also use.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}
