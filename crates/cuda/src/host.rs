//! The host's part in serving the device's misses. A layer is a mixture of experts, as [`Model::moes`] numbers them.

use redlite_backend::{Error, Result};
use redlite_experts::{ReadMode, Store};
use redlite_model::{Model, Moe};

use crate::abi::{Miss, Ptr};
use crate::driver::{Gpu, Pinned};
use crate::image::{Image, Loader};
use crate::stored::{expert_parts, expert_stride};

/// Experts that are sent while as many more are read.
pub const RUN: usize = 32;

/// Experts in the host's memory. A kernel fetches those of a mirrored layer, and the host sends the others.
#[derive(Debug)]
pub struct HostTier {
    /// The experts of the first layers, laid out as on the device.
    pub mirror: Vec<Pinned>,
    /// The most layers to mirror: all, or none.
    most_mirrored: usize,
    /// How many have stayed since loading.
    original: usize,
    pub store: Store,
    /// The misses that the device lists for the host.
    pub list: Pinned,
}

fn moe_of(model: &Model, layer: usize) -> &Moe {
    model.moes().nth(layer).expect("the model has that many mixtures")
}

fn layer_bytes(moe: &Moe) -> u64 {
    expert_stride(&moe.routed) * moe.experts() as u64
}

impl HostTier {
    /// An empty cache of up to `bytes`.
    pub fn new(loader: &Loader, model: &Model, bytes: u64) -> Result<Self> {
        let store = Store::new(model, bytes, ReadMode::Uncached);
        let store = store.map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })?;
        let list = Pinned::new(loader.gpu, (model.experts_per_moe() + 1) * size_of::<Miss>())?;
        Ok(Self { mirror: Vec::new(), most_mirrored: 0, original: 0, store, list })
    }

    /// Mirrors every layer, unless the driver refuses to pin so much, as it does beyond about 1 GiB under WSL.
    pub fn mirror_all(&mut self, loader: &Loader, model: &Model) -> Result<()> {
        match model.moes().map(|moe| Image::of_experts([moe]).pin(loader)).collect() {
            Ok(mirror) => self.mirror = mirror,
            Err(Error::OutOfMemory { reason, .. }) => tracing::info!("{reason}, so misses will be slower"),
            Err(error) => return Err(error),
        }
        (self.most_mirrored, self.original) = (self.mirror.len(), self.mirror.len());
        Ok(())
    }

    /// Whether a step needs nothing of the host.
    pub fn is_whole(&self, model: &Model) -> bool {
        self.mirror.len() == model.moes().count()
    }

    pub fn held_bytes(&self) -> u64 {
        self.mirror_bytes() + self.store.held_bytes()
    }

    fn mirror_bytes(&self) -> u64 {
        self.mirror.iter().map(|layer| layer.items::<u8>().len() as u64).sum()
    }

    /// Shrinks to `room`, or grows within it by a layer at most, so that no step waits long.
    pub fn fit(&mut self, loader: &Loader, model: &Model, room: u64) -> Result<()> {
        let mirrored = model.moes().take(self.most_mirrored).map(layer_bytes);
        // A cache keeps only what is used, so it gets room for half of the layers that are not mirrored.
        let all: u64 = mirrored.clone().sum();
        let mut left = room.saturating_mul(2).saturating_sub(all);
        let fits = |&bytes: &u64| left.checked_sub(bytes).map(|rest| left = rest).is_some();
        let (next, wanted) = (self.mirror.len(), mirrored.take_while(fits).count());
        self.mirror.truncate(wanted);
        self.original = self.original.min(wanted);
        let coming = if next < wanted { layer_bytes(moe_of(model, next)) } else { 0 };
        let is_needed = wanted.min(next + 1) < model.moes().count();
        let both = if self.most_mirrored > 0 { room.min(all) } else { room };
        self.store.resize(if is_needed { both.saturating_sub(self.mirror_bytes() + coming) } else { 0 });
        if next < wanted {
            match Image::of_experts([moe_of(model, next)]).pin(loader) {
                Err(Error::OutOfMemory { .. }) => self.most_mirrored = 0,
                pinned => self.mirror.push(pinned?),
            }
        }
        Ok(())
    }

    /// Drops what was read after loading.
    pub fn forget(&mut self) {
        self.mirror.truncate(self.original);
        self.store.forget();
    }

    /// Waits for a layer's list of misses, and sends them to the device as they come from the cache or the file.
    pub fn serve_misses(&self, gpu: &Gpu, model: &Model, layer: usize) -> Result<()> {
        gpu.wait()?;
        let (store, list) = (&self.store, self.list.items::<Miss>());
        let misses = &list[1..][..list[0].expert as usize];
        if misses.is_empty() {
            return Ok(());
        }
        let (parts, experts): (_, Vec<_>) =
            (expert_parts(&moe_of(model, layer).routed), misses.iter().map(|miss| miss.expert as u32).collect());
        let mut unsent = vec![None; model.experts_per_moe()];
        misses.iter().for_each(|miss| unsent[miss.expert as usize] = Some(miss.address));
        let mut send = |(expert, matrices): (u32, [&[u8]; 3])| {
            let Some(address) = unsent[expert as usize].take() else { return Ok(()) };
            parts.iter().zip(matrices).try_for_each(|(part, bytes)| gpu.write(Ptr::new(address + part.address), bytes))
        };

        // While one run of experts is sent the next is read, if the host's cache has room for two.
        store.record(layer, &experts, experts.len());
        let mut runs = experts.chunks((store.slots(layer) / 2).clamp(1, RUN)).peekable();
        let mut ahead = None;
        while let Some(run) = runs.next() {
            let fetch = ahead.take().or_else(|| store.fetch(layer, run)).expect("no other fetch holds slots");
            ahead = runs.peek().and_then(|next| store.fetch(layer, next));
            fetch.arrived().try_for_each(&mut send)?;
            fetch.wait()?.experts().try_for_each(&mut send)?;
        }
        Ok(())
    }
}
