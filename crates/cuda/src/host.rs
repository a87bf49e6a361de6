//! The host's part in serving the device's misses. A layer is a mixture of experts, as [`Model::moes`] numbers them.

use redlite_backend::{Error, Result};
use redlite_experts::{HostTier, ReadMode, Store};
use redlite_model::{Model, Moe};

use crate::abi::{Miss, Ptr};
use crate::driver::{Gpu, Pinned};
use crate::image::{Image, Loader};
use crate::stored::{expert_parts, expert_stride};

/// Experts that are sent while as many more are read.
pub const RUN: usize = 32;

/// Experts in the host's memory. A kernel fetches those of a pinned layer, and the host sends the others.
#[derive(Debug)]
pub struct Supply {
    /// A pinned layer's experts are laid out as on the device.
    pub tier: HostTier<Pinned>,
    /// The misses that the device lists for the host.
    pub list: Pinned,
}

fn moe_of(model: &Model, layer: usize) -> &Moe {
    model.moes().nth(layer).expect("the model has that many mixtures")
}

fn layer_bytes(moe: &Moe) -> u64 {
    expert_stride(&moe.routed) * moe.experts() as u64
}

impl Supply {
    /// An empty cache of up to `bytes`.
    pub fn new(loader: &Loader, model: &Model, bytes: u64) -> Result<Self> {
        let store = Store::new(model, bytes, ReadMode::Uncached);
        let store = store.map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })?;
        let list = Pinned::new(loader.gpu, (model.experts_per_moe() + 1) * size_of::<Miss>())?;
        Ok(Self { tier: HostTier::new(Some(store)), list })
    }

    /// Pins every layer, unless the driver refuses so much, as it does beyond about 1 GiB under WSL.
    pub fn pin_all(&mut self, loader: &Loader, model: &Model) -> Result<()> {
        match model.moes().map(|moe| Ok((Image::of_experts([moe]).pin(loader)?, layer_bytes(moe)))).collect() {
            Ok(layers) => self.tier.pin_all(layers),
            Err(Error::OutOfMemory { reason, .. }) => tracing::info!("{reason}, so misses will be slower"),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether a step needs nothing of the host.
    pub fn is_whole(&self, model: &Model) -> bool {
        self.tier.pinned().len() == model.moes().count()
    }

    pub fn store(&self) -> &Store {
        self.tier.store().expect("it was made with one")
    }

    /// Shrinks to `room`, or grows within it.
    pub fn fit(&mut self, loader: &Loader, model: &Model, room: u64) -> Result<()> {
        self.tier.fit(room, |layer| match Image::of_experts([moe_of(model, layer)]).pin(loader) {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            pinned => pinned.map(Some),
        })
    }

    /// Waits for a layer's list of misses, and sends them to the device as they come from the cache or the file.
    pub fn serve_misses(&self, gpu: &Gpu, model: &Model, layer: usize) -> Result<()> {
        gpu.wait()?;
        let (store, list) = (self.store(), self.list.items::<Miss>());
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
