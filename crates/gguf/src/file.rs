//! An open model: one file, or all the shards of a split one.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use redlite_os::file::ReadAt;

use crate::{BlockType, Error, Fault, Header, Locate, Metadata, Stamp, TensorInfo, zeros};

/// Shard names have five digits.
const MAX_SHARDS: u64 = 99_999;

/// A run of bytes in one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// Index into [`Gguf::shards`].
    pub shard: usize,
    /// From the start of that file.
    pub offset: u64,
    /// Bytes.
    pub len: usize,
}

impl Extent {
    /// The `len` bytes that start `start` bytes in.
    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "slice {start}+{len} of an extent of {} bytes", self.len);
        Self { offset: self.offset + start as u64, len, ..self }
    }
}

/// A tensor, and where its data lies.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Its name, unique in the model.
    pub name: String,
    /// How its weights are stored.
    pub kind: BlockType,
    /// Its dimensions, row length first.
    pub shape: Vec<usize>,
    /// Its data.
    pub extent: Extent,
}

/// One open file of a model.
#[derive(Debug)]
pub struct Shard {
    /// Where it was opened.
    pub path: PathBuf,
    /// The open file.
    pub file: File,
    /// Its size when it was opened.
    pub len: u64,
    /// The bytes before its first tensor.
    pub header_len: u64,
    /// How it was before its header was read.
    pub stamp: Stamp,
}

impl Shard {
    fn open(path: &Path) -> Result<(Self, Header), Error> {
        let open = || {
            let kind = path.metadata()?;
            if !kind.is_file() {
                return Err(Fault::NotGguf(if kind.is_dir() { "a folder" } else { "a pipe or a device" }));
            }
            let file = File::open(path)?;
            let stamp = Stamp::new(&file, path)?;
            let len = stamp.file_len();
            let header = Header::parse(BufReader::with_capacity(1 << 18, &file), len)?;
            zeros::check(&file, &header.tensors)?;
            let header_len = header.tensors.iter().map(|tensor| tensor.offset).min().unwrap_or(len);
            Ok((Self { path: path.to_owned(), file, len, header_len, stamp }, header))
        };
        open().map_err(|fault| fault.at(path))
    }

    /// How it is now. If it is still as `earlier`, that takes one call to the system.
    pub fn stamp_after(&self, earlier: &Stamp) -> Result<Stamp, Error> {
        Stamp::after(Some(earlier), &self.file, &self.path).map_err(|error| Fault::Io(error).at(&self.path))
    }
}

/// A file of a model, whether it is on this machine or not.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// Its name in messages.
    pub path: PathBuf,
    /// Its size.
    pub len: u64,
}

/// The headers of a model, parsed and checked, and its open files if it is on this machine.
#[derive(Debug)]
pub struct Gguf {
    parts: Vec<Part>,
    shards: Vec<Shard>,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    reads: AtomicU64,
}

impl Gguf {
    /// Opens a file. Given any shard of a split model, it opens them all.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let given = Shard::open(path)?;
        let opened = match given.1.metadata.u64("split.count") {
            None | Some(0 | 1) => vec![given],
            Some(count) => open_shards(path, count)?,
        };
        let (shards, headers): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
        let parts = shards.iter().map(|shard| Part { path: shard.path.clone(), len: shard.len });
        let described = Self::from_headers(parts.zip(headers).collect())?;
        Ok(Self { shards, ..described })
    }

    /// A model whose files are elsewhere, from their headers in order, of which there must be one at least. It can be
    /// described and planned for, but not read.
    pub fn from_headers(mut headers: Vec<(Part, Header)>) -> Result<Self, Error> {
        let count = headers.len() as u64;
        for ((part, header), index) in headers.iter().zip(0..) {
            let listed = header.metadata.u64("split.count").unwrap_or(1).max(1);
            if listed != count {
                return Err(Fault::Shards(format!("is one of {listed} files, not of {count}")).at(&part.path));
            }
            if count > 1 && header.metadata.u64("split.no") != Some(index) {
                return Err(Fault::Shards(format!("is not shard {} of {count}", index + 1)).at(&part.path));
            }
        }
        let metadata = std::mem::take(&mut headers[0].1.metadata);
        let (mut parts, mut tensors, mut by_name) = (Vec::new(), Vec::new(), HashMap::new());
        for (part, header) in headers {
            for TensorInfo { name, kind, shape, offset, len } in header.tensors {
                if by_name.insert(name.clone(), tensors.len()).is_some() {
                    return Err(Fault::Malformed(format!("tensor {name:?} appears twice")).at(&part.path));
                }
                tensors.push(Tensor { name, kind, shape, extent: Extent { shard: parts.len(), offset, len } });
            }
            parts.push(part);
        }
        match metadata.u64("split.tensors.count") {
            Some(listed) if count > 1 && listed != tensors.len() as u64 => {
                Err(Fault::Shards(format!("its shards hold {} tensors, not {listed}", tensors.len()))
                    .at(&parts[0].path))
            }
            _ => Ok(Self { parts, shards: Vec::new(), metadata, tensors, by_name, reads: AtomicU64::new(0) }),
        }
    }

    /// The same model, with those tensors of another file to which `name_of` gives a name, in place of any that have
    /// it. That file's shards follow these, so every extent stays valid.
    pub fn with_tensors_of(&self, other: &Self, name_of: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let share = |shard: &Shard| {
            let file = shard.file.try_clone().map_err(|error| Fault::from(error).at(&shard.path))?;
            Ok(Shard { path: shard.path.clone(), file, ..*shard })
        };
        let open = self.shards.iter().chain(&other.shards).filter(|_| self.has_weights() && other.has_weights());
        let (parts, shards) =
            ([&self.parts[..], &other.parts].concat(), open.map(share).collect::<Result<_, Error>>()?);
        let is_kept = |tensor: &&Tensor| name_of(&tensor.name).is_none_or(|name| name != tensor.name);
        let mut tensors: Vec<_> = self.tensors.iter().filter(is_kept).cloned().collect();
        tensors.extend(other.tensors.iter().filter_map(|tensor| {
            let extent = Extent { shard: self.parts.len() + tensor.extent.shard, ..tensor.extent };
            Some(Tensor { name: name_of(&tensor.name)?, extent, ..tensor.clone() })
        }));
        let by_name = tensors.iter().enumerate().map(|(index, tensor)| (tensor.name.clone(), index)).collect();
        Ok(Self { parts, shards, metadata: self.metadata.clone(), tensors, by_name, reads: AtomicU64::new(0) })
    }

    /// The path of the file, or of the first shard.
    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    /// The model's files, in order.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Whether its files are open, rather than known by their headers alone.
    pub fn has_weights(&self) -> bool {
        !self.shards.is_empty()
    }

    /// The open files, in order.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// The key-value pairs of the first shard.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor of every shard.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor with exactly this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// Reads an extent into a buffer of its size. Safe to call from many threads.
    pub fn read(&self, extent: Extent, into: &mut [u8]) -> Result<(), Error> {
        assert_eq!(extent.len, into.len());
        self.count_read();
        let shard = self.shards.get(extent.shard).ok_or_else(|| Fault::Elsewhere.at(self.path()))?;
        shard.file.read_exact_at(into, extent.offset).map_err(|error| Fault::from(error).at(&shard.path))
    }

    /// Fails if a shard may have been written to since it was opened, so that what was read cannot be trusted.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        self.shards.iter().try_for_each(|shard| {
            match shard.stamp_after(&shard.stamp)?.shows_a_write_since(&shard.stamp) {
                true => Err(Fault::Changed.at(&shard.path)),
                false => Ok(()),
            }
        })
    }

    /// Records a read of tensor data that was made without [`Gguf::read`].
    pub fn count_read(&self) {
        self.reads.fetch_add(1, Ordering::Relaxed);
    }

    /// How many reads of tensor data have been made.
    pub fn reads(&self) -> u64 {
        self.reads.load(Ordering::Relaxed)
    }
}

/// Opens `NAME-00001-of-0000N.gguf` and its siblings, given the path of any one.
fn open_shards(path: &Path, count: u64) -> Result<Vec<(Shard, Header)>, Error> {
    if count > MAX_SHARDS {
        return Err(Fault::OverLimit { what: "shards", found: count, limit: MAX_SHARDS }.at(path));
    }
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let total = format!("-of-{count:05}");
    let around_number = name.rsplit_once(&total).and_then(|(head, tail)| Some((head.rsplit_once('-')?.0, tail)));
    let Some((stem, extension)) = around_number else {
        return Err(
            Fault::Shards(format!("is one of {count} shards, but is not named NAME-00001{total}.gguf")).at(path)
        );
    };
    let open = |index: u64| {
        let number = index + 1;
        let path = path.with_file_name(format!("{stem}-{number:05}{total}{extension}"));
        if !path.exists() {
            return Err(Fault::Shards(format!("shard {number} of {count} is missing")).at(&path));
        }
        Shard::open(&path)
    };
    (0..count).map(open).collect()
}
