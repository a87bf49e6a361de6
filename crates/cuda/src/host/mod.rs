//! The host's part in serving the device's misses. A layer is a mixture of experts, as [`Model::moes`] numbers them.
//!
//! Kernels fetch by themselves the misses of a pinned layer, and those that the directory of the host's cache lists.
//! For others, and for those that the CPU is to compute, they call the host through its mailbox. A step that is replayed
//! runs on, and waits only for the answers. In any other the host takes each mixture's call before it launches the
//! kernels that need the answer.

mod courier;
mod link;
mod mailbox;
mod pins;

use std::sync::Arc;

use redlite_backend::{Error, Options, Result, Split, StepLayout};
use redlite_experts::{HostTier, ReadMode, Store};
use redlite_model::{Model, Moe};
use redlite_offload::{Offload, Share};

pub use self::courier::RUN;
use self::courier::{Courier, Origin, Totals, numbers};
use self::link::{Link, Rates};
use self::mailbox::{Mailbox, Request};
use self::pins::Pins;
use crate::abi::{self, CpuShare, Ptr};
use crate::driver::{Gpu, PinnedBuffer};
use crate::image::{Image, Loader};
use crate::queue::Queue;
use crate::scratch::Scratch;
use crate::stored::expert_stride;

/// Uploads that may be under way. With more the cache gains less than the misses that wait behind them lose.
pub const MOST_UPLOADS: usize = 1;

/// What the device lacked in one mixture of a step.
#[derive(Debug)]
pub struct Missed {
    pub layer: usize,
    pub tokens: usize,
    pub count: usize,
    /// Those of the experts that it took into its cache.
    pub arrived: Vec<u32>,
}

/// Experts in the host's memory, and their way to the device.
pub struct Supply {
    gpu: Arc<Gpu>,
    /// Before the tier, whose memory it has pinned.
    courier: Courier,
    /// A pinned layer's experts are laid out as on the device.
    tier: HostTier<PinnedBuffer>,
    rates: Option<Rates>,
    shares: Ptr<CpuShare>,
    /// Whether the present step is split.
    is_split: bool,
    /// The call of the mixture that is being launched.
    request: Option<Request>,
    steps: u64,
}

fn layer_bytes(moe: &Moe) -> u64 {
    expert_stride(&moe.routed) * moe.experts() as u64
}

fn origin(tier: &HostTier<PinnedBuffer>, layer: usize) -> Origin<'_> {
    tier.pinned().get(layer).map_or(Origin::Store(tier.store()), |pinned| Origin::Pinned(pinned.bytes()))
}

impl Supply {
    /// The host memory that it takes besides its experts.
    pub fn scratch_bytes(model: &Model, exact: bool) -> u64 {
        let (experts, bytes) = link::staging(model);
        // The mailbox's rows are copied out and in.
        (experts * bytes + 3 * Mailbox::bytes_for(model, exact)) as u64 + Offload::host_bytes(model)
    }

    /// An empty cache of up to `bytes`.
    pub fn new(gpu: &Arc<Gpu>, model: &Model, scratch: Scratch, options: &Options, bytes: u64) -> Result<Self> {
        let store = Store::new(model, bytes, ReadMode::Uncached);
        let store = store.map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })?;
        Ok(Self {
            gpu: gpu.clone(),
            courier: Courier::new(
                gpu,
                Link::new(gpu, model, scratch, options)?,
                Pins::new(gpu, model, &store),
                model.experts_per_moe(),
            )?,
            tier: HostTier::new(store),
            rates: None,
            shares: scratch.shares,
            is_split: false,
            request: None,
            steps: 0,
        })
    }

    /// Times the link of a card, with `room` for a layer there, and gets the CPU ready to take its share.
    pub fn calibrate(&mut self, queue: &mut Queue, model: &Model, options: &Options, room: u64) -> Result<()> {
        let rates = self.courier.link.measure(queue, (room, model.experts_per_moe()), options.link)?;
        self.rates = Some(rates);
        if options.split != Split::Never {
            self.courier.offload = Some(Offload::new(model, options, rates.link)?);
        }
        Ok(())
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

    pub fn held_bytes(&self) -> u64 {
        self.tier.held_bytes()
    }

    pub fn bytes_read(&self) -> u64 {
        self.tier.store().bytes_read()
    }

    pub fn totals(&self) -> Totals {
        self.courier.totals
    }

    /// How many of the first layers are pinned whole.
    pub fn pinned_layers(&self) -> usize {
        self.tier.pinned().len()
    }

    /// Shrinks to `room`, or grows within it. Call it between steps.
    pub fn fit(&mut self, loader: &Loader, model: &Model, room: u64) -> Result<()> {
        let slots = self.tier.store_slots_within(room);
        let stays = self.tier.store().pools().map(|pool| pool.slots).eq(slots.iter().copied());
        if stays && self.tier.layers_within(room) == self.pinned_layers() {
            return Ok(());
        }
        self.courier.settle()?;
        self.courier.unpin_beyond(slots);
        self.tier.fit(room, |layer| match Image::of_experts(model.moes().nth(layer)).pin(loader) {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            pinned => pinned.map(Some),
        })
    }

    /// Drops what was read after loading.
    pub fn forget(&mut self) -> Result<()> {
        self.courier.settle()?;
        self.courier.unpin_beyond(std::iter::repeat(0));
        self.tier.forget();
        Ok(())
    }

    /// Ends all traffic with the device, whose slots are about to be emptied.
    pub fn reset(&mut self) -> Result<()> {
        self.request = None;
        self.courier.link.reset().and(self.courier.settle())
    }

    /// Waits until no slot is being filled beside the steps.
    pub fn finish_uploads(&mut self) -> Result<()> {
        self.courier.link.finish_uploads()
    }

    /// Takes note of a mixture's misses in an earlier step.
    pub fn note(&mut self, Missed { layer, tokens, count, arrived }: Missed) {
        self.tier.record(layer, &arrived, self.steps);
        self.courier.offload.iter_mut().for_each(|offload| offload.note(layer, tokens, count));
    }

    /// Starts a step while the device is idle, and says whether it is split. Uploads go on only into one that is,
    /// and that has no overflow area.
    pub fn begin(&mut self, step: &StepLayout, overflows: bool) -> Result<bool> {
        self.pin(false)?;
        let (Courier { link, pins, offload, .. }, store) = (&mut self.courier, self.tier.store());
        self.steps += 1;
        self.is_split = offload.as_mut().zip(self.rates).is_some_and(|(offload, Rates { link, staging })| {
            offload.set_link(1.0 / (1.0 / link + (1.0 - pins.share(store)) / staging));
            offload.begin(step)
        });
        if overflows || !self.is_split {
            link.finish_uploads()?;
        }
        self.write_shares().map(|()| self.is_split)
    }

    /// Pins a few more of the cache's empty slots, which spares a later read their page faults and a second copy.
    /// False when nothing is left to do. The device must be idle.
    pub fn warm(&mut self) -> Result<bool> {
        if self.pinned_layers() > 0 { Ok(false) } else { self.pin(true) }
    }

    fn pin(&mut self, is_idle: bool) -> Result<bool> {
        let (Courier { link, pins, .. }, store) = (&mut self.courier, self.tier.store());
        // SAFETY: the store is dropped after the pins, has no valve, and shrinks only in `fit` and `forget`.
        unsafe { pins.follow(store, is_idle, || link.finish_uploads().map(|()| link.mailbox.clear_directory())) }
    }

    fn write_shares(&self) -> Result<()> {
        let Some(offload) = self.courier.offload.as_ref().filter(|_| self.is_split) else { return Ok(()) };
        let shares = (0..self.courier.link.parts.len()).map(|layer| offload.share(layer));
        self.gpu
            .write(self.shares, &shares.map(|Share { slope, offset }| CpuShare { slope, offset }).collect::<Vec<_>>())
    }

    /// Where kernels find the mailbox.
    pub fn mailbox(&self) -> abi::Mailbox {
        self.courier.link.mailbox.parts
    }

    /// Where kernels find the matrices of a layer's first expert; zeros unless the layer is pinned.
    pub fn sources(&self, layer: usize) -> [u64; 3] {
        let at = self.courier.link.parts[layer].at;
        self.tier.pinned().get(layer).map_or([0; 3], |pinned| at.map(|at| pinned.address() + at))
    }

    fn is_whole(&self) -> bool {
        self.pinned_layers() == self.courier.link.parts.len()
    }

    /// Whether a step can be replayed, if it wants up to so many experts of a layer. Each of its calls must be answered
    /// at once, with no wait for the device to make room.
    pub fn can_replay(&self, wanted: usize) -> bool {
        let (Courier { link, pins, .. }, store) = (&self.courier, self.tier.store());
        let fits = |layer| store.slots(layer) >= wanted + 2 * MOST_UPLOADS;
        self.is_whole()
            || (self.pinned_layers()..link.parts.len()).all(fits)
                && (wanted <= link.staged_experts || pins.is_whole(store))
    }

    /// Whether the present step may call the host.
    pub fn is_on_call(&self) -> bool {
        self.is_split || !self.is_whole()
    }

    /// Answers the calls of a step that is being replayed, until it has ended.
    pub fn serve(&mut self, queue: &mut Queue) -> Result<()> {
        while let Some(request) = self.courier.next(self.is_split)? {
            self.answer(queue, &request)?;
        }
        Ok(())
    }

    /// Answers the call that it has made, if any.
    pub fn serve_now(&mut self, queue: &mut Queue) -> Result<()> {
        self.courier.pending().map_or(Ok(()), |request| self.answer(queue, &request))
    }

    fn answer(&mut self, queue: &mut Queue, request: &Request) -> Result<()> {
        let origin = origin(&self.tier, request.call.mixture as usize);
        if let Origin::Store(store) = origin {
            self.courier.point_out(store, request)?;
        }
        self.courier.compute(queue, origin, request)?;
        // The others are noted once they have arrived.
        let Request { call, computed, .. } = request;
        self.tier.record(call.mixture as usize, &numbers(&computed[call.uploaded as usize..]), self.steps);
        Ok(())
    }

    /// Launches the copies of a layer's linked misses, after the kernel that lists them.
    pub fn fetch(&mut self, queue: &mut Queue, layer: usize, is_captured: bool) -> Result<()> {
        if is_captured || layer < self.pinned_layers() {
            return self.courier.link.fetch(queue, layer);
        }
        self.request = self.next()?;
        self.request.iter().try_for_each(|request| self.courier.send(queue, self.tier.store(), request))
    }

    /// Computes the CPU's share of a layer in a split step that is being launched, and says whether it had any.
    pub fn compute(&mut self, queue: &mut Queue, layer: usize) -> Result<bool> {
        let request = if layer < self.pinned_layers() { self.next()? } else { self.request.take() };
        let Some(request) = request.filter(|request| !request.computed.is_empty()) else { return Ok(false) };
        self.courier.compute(queue, origin(&self.tier, layer), &request)?;
        queue.unlink();
        self.write_shares().map(|()| true)
    }

    fn next(&mut self) -> Result<Option<Request>> {
        let request = self.courier.next(self.is_split)?;
        if let Some(Request { call, linked, computed }) = &request {
            self.tier.record(call.mixture as usize, &[numbers(linked), numbers(computed)].concat(), self.steps);
        }
        Ok(request)
    }
}
