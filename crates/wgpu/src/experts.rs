//! Where the routed experts are. The file fills one [`Tier`] of slots, the [`Supply`]. Kernels compute from it if it is
//! in unified memory or holds every expert. Otherwise it is on the host, and a [`Card`] fetches from it into a second.
//!
//! A `moe` is a block's number among the MoE blocks.

mod card;
mod mailbox;
mod split;
mod supply;
mod tier;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use redlite_backend::{ExpertStats, Options, Result, Split, StepLayout};
use redlite_model::Model;
use redlite_offload::Share;
use wgpu::BindGroup;

use self::card::Card;
pub use self::split::Handover;
use self::split::Splitter;
use self::supply::Supply;
use self::tier::{Hold, Home, Tier};
use crate::gpu::{Buffer, Gpu};
use crate::pools::Pools;
use crate::program::Bindings;
use crate::scratch::{SHORT_STEP, Scratch};

/// Running routers early costs a few percent, which pays once this share of the MoE blocks needs the file.
const READING_SHARE: f64 = 0.125;
/// That share is a mean over about so many blocks.
const REMEMBERED_BLOCKS: f64 = 256.0;

/// What kernels need to fetch a block's experts.
pub struct Landing {
    pub from: BindGroup,
    pub to: BindGroup,
    pub mailbox: BindGroup,
    pub spares: Range<usize>,
    /// 0 if they are not to talk to the host.
    pub polls: u32,
    /// The CPU's, if the step is split.
    pub share: Option<Share>,
    /// For benchmarks: the bytes that they read for each that they need.
    pub slowdown: f64,
}

/// What is known of a card's link.
pub struct Link {
    pub must_be_measured: bool,
    /// For benchmarks: the bytes a second that it is to be slowed to, and [`Landing::slowdown`] for that.
    pub narrowed: Option<f64>,
    pub slowdown: f64,
}

/// The experts on the device, and those on their way to it.
pub struct Experts {
    /// First, so that its copies end before their sources go.
    pub card: Option<Card>,
    pub supply: Supply,
    splitter: Option<Splitter>,
    /// Whether the CPU takes a share of the present step.
    is_split: bool,
    /// Whether that is a short one.
    is_short: bool,
    pub link: Link,
    count: usize,
    /// Of the MoE blocks in recent short steps, the share for which the file was read.
    reading_share: f64,
    hits: u64,
    misses: u64,
}

impl Experts {
    /// Empty slots, of which kernels learn through `tables`. With `behind`, the device's are a card's.
    pub fn new(
        gpu: &mut Gpu,
        bindings: &Bindings,
        (model, options, scratch): (&Model, &Options, &Scratch),
        (pools, behind): (Pools, Option<Pools>),
        tables: Arc<Buffer>,
    ) -> Result<Self> {
        let home = if behind.is_some() { Home::Card } else { Home::Device };
        let mut near = Tier::new(model, home, tables, scratch.slots);
        near.lay_out(gpu, bindings, pools)?;
        let (supply, card) = match behind {
            None => (Supply::new(model, near, false), None),
            Some(planned) => {
                let card = Card::new(gpu, bindings, scratch, near, options.link)?;
                let mut far = Tier::new(model, Home::Host, card.mailbox.buffer.clone(), 0);
                far.lay_out_what_fits(gpu, bindings, &planned)?;
                // The system's page cache makes up for what the driver would not pin.
                let wants_page_cache = far.pools().is_squeezed;
                (Supply::new(model, far, wants_page_cache), Some(card))
            }
        };
        let splitter = (card.is_some() && options.split != Split::Never).then(|| Splitter::new(model, options));
        let must_be_measured = splitter.is_some() || card.is_some() && options.link.is_some();
        Ok(Self {
            link: Link { must_be_measured, narrowed: options.link, slowdown: 1.0 },
            card,
            supply,
            splitter: splitter.transpose()?,
            is_split: false,
            is_short: true,
            count: model.experts_per_moe(),
            reading_share: 1.0,
            hits: 0,
            misses: 0,
        })
    }

    /// Starts a step. The GPU must be idle.
    pub fn begin(&mut self, gpu: &mut Gpu, step: &StepLayout) -> Result<()> {
        let is_short = step.tokens() <= SHORT_STEP;
        self.card.iter_mut().for_each(|card| card.mailbox.begin_step());
        let can_split = !is_short || self.card.as_ref().is_some_and(|card| card.mailbox.polls() > 0);
        let was_feeding = self.is_split && self.is_short;
        self.is_short = is_short;
        self.is_split = can_split && self.splitter.as_mut().is_some_and(|splitter| splitter.offload.begin(step));
        // Between two such steps the ferry goes on filling spare slots.
        if was_feeding && self.is_split && is_short { Ok(()) } else { self.drain(gpu) }
    }

    /// The tier that kernels compute from.
    pub fn near(&self) -> &Tier {
        self.card.as_ref().map_or(&self.supply.tier, |card| &card.tier)
    }

    /// In each block.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_resident(&self) -> bool {
        self.near().pools().is_resident
    }

    /// Of the MoE blocks in a short step, the share that will probably need the file.
    pub fn reading_share(&self) -> f64 {
        if self.supply.tier.is_complete() { 0.0 } else { self.reading_share }
    }

    /// Whether a step is to run each next router early, so that its experts can be prefetched.
    pub fn prefetches(&self, tokens: usize) -> bool {
        let reads = self.supply.tier.pools().direct && !self.supply.tier.is_complete();
        match tokens {
            ..=SHORT_STEP => reads && self.reading_share >= READING_SHARE,
            _ => reads || self.card.is_some(),
        }
    }

    pub fn landing(&self, moe: usize) -> Option<Landing> {
        let (card, far) = (self.card.as_ref()?, &self.supply.tier);
        let [spares, _] = card.spares(moe, self.is_split);
        Some(Landing {
            from: far.shelf(moe).group.clone(),
            to: card.tier.shelf(moe).group.clone(),
            mailbox: card.mailbox.group.clone(),
            spares,
            polls: if far.is_complete() && !self.is_split { 0 } else { card.mailbox.polls() },
            share: self.share(moe).filter(|_| card.mailbox.polls() > 0),
            slowdown: self.link.slowdown,
        })
    }

    /// Notes what a step's tokens chose in a block, and gives the distinct experts: first those that are near.
    pub fn note(&mut self, moe: usize, chosen: &[u32], tokens: usize) -> Vec<u32> {
        let mut is_chosen = vec![false; self.count];
        chosen.iter().for_each(|&expert| is_chosen[expert as usize] = true);
        let distinct = (0..self.count as u32).filter(|&expert| is_chosen[expert as usize]);
        if self.is_resident() {
            let distinct = Vec::from_iter(distinct);
            self.hits += distinct.len() as u64;
            return distinct;
        }
        let (here, mut absent): (Vec<_>, Vec<_>) = distinct.partition(|&expert| self.near().has(moe, expert));
        let distinct = [&here[..], &absent].concat();
        let prefetched = self.card.as_mut().map_or(Vec::new(), |card| card.take_prefetched(moe));
        absent.extend(prefetched.into_iter().filter(|&expert| is_chosen[expert as usize]));
        let missed = absent.len();
        let read = self.supply.note(moe, chosen, if self.card.is_some() { &absent } else { &distinct });
        let misses = self.card.as_ref().map_or(read, |card| {
            card.tier.record(moe, chosen, |_| true);
            missed
        });
        (self.hits, self.misses) = (self.hits + (distinct.len() - misses) as u64, self.misses + misses as u64);
        self.splitter.iter_mut().for_each(|splitter| splitter.offload.note(moe, tokens, missed));
        if tokens <= SHORT_STEP {
            self.reading_share += (f64::from(read > 0) - self.reading_share) / REMEMBERED_BLOCKS;
        }
        distinct
    }

    /// Those of some experts that the supply must have.
    pub fn asked_of_supply(&self, moe: usize, experts: &[u32]) -> Vec<u32> {
        let is_on_card = |&expert: &u32| self.card.as_ref().is_some_and(|card| card.tier.has(moe, expert));
        experts.iter().copied().filter(|expert| !is_on_card(expert)).collect()
    }

    /// The experts that an early router has ranked for each token, `width` for each, with the likeliest first.
    pub fn likely(&self, ranked: &[u32], width: usize) -> Vec<u32> {
        let mut votes = vec![0; self.count];
        ranked.iter().enumerate().for_each(|(at, &expert)| votes[expert as usize] += width - at % width);
        let mut likely: Vec<_> = (0..self.count as u32).filter(|&expert| votes[expert as usize] > 0).collect();
        likely.sort_by_key(|&expert| Reverse(votes[expert as usize]));
        likely
    }

    /// Has the supply read a block's likely experts, when it has nothing surer to do.
    pub fn prefetch(&mut self, moe: usize, likely: &[u32], is_short: bool) {
        self.supply.prefetch(moe, &self.asked_of_supply(moe, likely), is_short);
    }

    /// Forgets what was last wanted, for a short step or a block of a long one. A step that uses most experts names its
    /// block, to spare those of the later ones, whose last uses are the oldest only because their turn has not come.
    pub fn restart(&mut self, broad: Option<usize>) {
        self.supply.restart();
        self.supply.tier.spare_after(broad);
        self.card.iter_mut().for_each(|card| card.tier.spare_after(broad));
    }

    /// Whether [`Experts::pump`] may have more to do.
    pub fn is_busy(&self) -> bool {
        self.supply.is_busy() || self.card.as_ref().is_some_and(Card::is_busy)
    }

    /// Keeps the disk and the link busy, and the CPU's threads awake.
    pub fn pump(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.pump_host(gpu).and_then(|()| self.pump_link(gpu))
    }

    pub fn pump_host(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.splitter.iter_mut().filter(|_| self.is_split).for_each(|splitter| splitter.offload.rouse());
        self.supply.pump(gpu)
    }

    pub fn pump_link(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.card.iter_mut().try_for_each(|card| card.pump(gpu, &mut self.supply.tier))
    }

    /// Ends the work of a card's ferry. The GPU must be idle.
    pub fn drain(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.card.iter_mut().try_for_each(|card| card.drain(gpu))
    }

    pub fn wait_for_ferry(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.card.iter_mut().try_for_each(|card| card.wait(gpu, |gpu| self.supply.pump(gpu)))
    }

    /// Drops what has been read since loading, unless the experts are resident. The GPU must be idle, and the ferry
    /// drained.
    pub fn forget(&mut self) {
        self.card.iter_mut().for_each(Card::clear);
        if !self.is_resident() {
            self.supply.forget();
        }
    }

    /// Brings the kernels' tables and their list of spare slots up to date.
    pub fn publish(&mut self, gpu: &mut Gpu, ints: &Buffer, scratch: &Scratch) -> Result<()> {
        self.supply.tier.publish(gpu)?;
        self.card.iter_mut().try_for_each(|card| card.publish(gpu, ints, scratch))
    }

    pub fn stats(&self) -> ExpertStats {
        let (counters, bytes) = self.near().counters();
        ExpertStats {
            hits: self.hits,
            misses: self.misses,
            offloaded: self.splitter.as_ref().map_or(0, |splitter| splitter.offloaded),
            evictions: counters.evictions,
            bytes_read: self.supply.bytes_read,
            bytes_uploaded: if self.card.is_some() { bytes } else { 0 },
            ..ExpertStats::default()
        }
    }
}
