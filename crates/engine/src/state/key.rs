//! Names for saved state that say exactly what it is the state of: which model, after which tokens.

use std::io;

use redlite_backend::KvType;
use redlite_gguf::Gguf;
use redlite_model::{Model, Op};
use redlite_os::file::{self, ReadAt};
use sha2::{Digest, Sha256};

/// Bytes read from the middle of each tensor. With the files' times, they tell apart models that share a header.
const SAMPLE: usize = 1024;

/// A SHA-256 hash, so that no prompt can be made to pass for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// The key of the state after these further tokens.
    pub fn then(self, tokens: &[u32]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(bytemuck::cast_slice::<u32, u8>(tokens)).finalize().into())
    }

    pub fn words(self) -> [u32; 8] {
        std::array::from_fn(|at| u32::from_le_bytes(self.0.as_chunks().0[at]))
    }

    /// Its first half in hexadecimal, which is enough for a file's name.
    pub fn hex(self) -> String {
        format!("{:032x}", u128::from_be_bytes(std::array::from_fn(|at| self.0[at])))
    }
}

/// The key of a conversation's start. Hashing every weight would take longer than most saved state saves, so it
/// covers each file's header, size and time of last change, and a sample of every tensor; and all
/// else that changes what a conversation computes or keeps.
pub fn model_key(model: &Model, kv: KvType) -> io::Result<Key> {
    let arithmetic = match kv {
        KvType::F16 => 0,
        KvType::F32 => 1,
        KvType::Q8 => 2,
    };
    // With an MTP head a page has one more layer.
    let mut hash = Sha256::new().chain_update([arithmetic | u8::from(model.mtp.is_some()) << 4]);
    for block in &model.blocks {
        if let Op::Steer(direction) = &block.op {
            hash.update((block.layer as u64).to_le_bytes());
            hash.update(bytemuck::cast_slice::<f32, u8>(direction));
        }
    }
    with_file(hash, &model.file)
}

/// The key of a vision tower's file. It goes into those of pictures, so state without any does not depend on it.
pub fn tower_key(file: &Gguf) -> io::Result<Key> {
    with_file(Sha256::new(), file)
}

fn with_file(mut hash: Sha256, gguf: &Gguf) -> io::Result<Key> {
    for (index, shard) in gguf.shards().iter().enumerate() {
        let (seconds, nanoseconds) = file::status(&shard.file)?.modified;
        [shard.len as i64, seconds, nanoseconds].iter().for_each(|n| hash.update(n.to_le_bytes()));
        let extents = gguf.tensors().iter().map(|tensor| tensor.extent).filter(|extent| extent.shard == index);
        let samples = extents.map(|extent| (extent.offset + extent.len as u64 / 2, SAMPLE.min(extent.len / 2)));
        for (offset, len) in [(0, shard.header_len as usize)].into_iter().chain(samples) {
            let mut bytes = vec![0; len];
            shard.file.read_exact_at(&mut bytes, offset)?;
            hash.update(bytes);
        }
    }
    Ok(Key(hash.finalize().into()))
}
