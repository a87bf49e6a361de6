//! Keeps the device's table of experts and the host's [`Residency`] in step, without making the device wait.
//!
//! The host offers slots, the `place` kernel fills them and logs what it did, and the host follows the log. It does so
//! while the next step runs, so offers are made without knowing of the step before theirs. The steps that share some
//! offers are a round. Only a step of another size than those before it waits for new offers.

use std::sync::Arc;

use redlite_backend::Result;
use redlite_experts::{Counters, Offers, Report, Residency};
use redlite_model::Model;

use crate::abi::{ENTRY_WORDS, Exchange, ROUND_WORDS, Round, Slot};
use crate::driver::{Gpu, LaunchConfig, Pinned};
use crate::experts::Extent;
use crate::host::{MOST_UPLOADS, Missed};
use crate::queue::Queue;
use crate::scratch::{log_words, offer_words};
use crate::step::{EXCHANGE, Loaded};

/// Offers suffice for the largest of so many steps, since drafts and their checks take turns.
const RECENT_STEPS: usize = 8;

pub struct Ledger {
    gpu: Arc<Gpu>,
    residency: Residency,
    /// The log of the last round that was submitted.
    log: Pinned,
    /// Whether the host has yet to follow that log.
    is_unread: bool,
    /// Whether the device may still be writing it.
    is_under_way: bool,
    /// The most entries that the device's own log can have now.
    logged: usize,
    offers: Pinned,
    round: u64,
    /// For how many experts in each layer the device's offers suffice.
    offered: usize,
    /// The most that each of the last short steps could want in a layer.
    recent: [usize; RECENT_STEPS],
    pub extent: Extent,
    /// Of each entry that has been followed, until they are taken.
    pub misses: Vec<Missed>,
}

/// The entries of a log.
fn reports(mut words: &[u32]) -> impl Iterator<Item = Report<'_>> {
    std::iter::from_fn(move || {
        let (&[layer, tokens, hits, misses, chosen, arrivals], rest) = words.split_first_chunk::<ENTRY_WORDS>()?;
        let (chosen, rest) = rest.split_at(chosen as usize);
        let (arrivals, rest) = rest.split_at(2 * arrivals as usize);
        words = rest;
        let (layer, tokens, arrivals) = (layer as usize, tokens as usize, bytemuck::cast_slice(arrivals));
        Some(Report { layer, tokens, chosen, hits, misses, arrivals })
    })
}

impl Ledger {
    /// It must be cleared before its first step.
    pub fn new(gpu: &Arc<Gpu>, model: &Model) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            residency: Residency::new(model),
            log: Pinned::new(gpu, 4 * log_words(model))?,
            is_unread: false,
            is_under_way: false,
            logged: 0,
            offers: Pinned::new(gpu, 4 * offer_words(model))?,
            round: 0,
            offered: 0,
            recent: [0; RECENT_STEPS],
            extent: Extent::default(),
            misses: Vec::new(),
        })
    }

    /// Empties every slot, and withdraws the offers.
    pub fn clear(&mut self, loaded: &Loaded) -> Result<()> {
        let Loaded { model, scratch, routed, .. } = loaded;
        self.catch_up(loaded)?;
        (self.offered, self.extent) = (0, Extent::default());
        self.residency.lay_out(&routed.pool_of_layer, &routed.slots(0));
        self.gpu.clear(scratch.table, model.routed_experts())?;
        self.gpu.clear(scratch.slots, model.routed_experts())?;
        self.gpu.clear(scratch.offers, offer_words(model))
    }

    /// Changes the cache's extent, and withdraws the offers. No upload may be under way.
    pub fn resize(&mut self, loaded: &Loaded, extent: Extent) -> Result<()> {
        self.empty_log(loaded)?;
        (self.offered, self.extent) = (0, extent);
        self.residency.resize(&loaded.routed.slots(extent.rows));
        if self.residency.take_changes().is_empty() {
            return Ok(());
        }
        self.publish(loaded).inspect_err(|_| drop(self.clear(loaded)))
    }

    /// Gets ready for a step, for which the cache has the right extent. The device must be idle.
    pub fn begin(&mut self, loaded: &Loaded, tokens: usize) -> Result<()> {
        self.is_under_way = false;
        if loaded.routed.is_resident {
            return Ok(());
        }
        let wanted = loaded.most_wanted(tokens);
        self.recent.rotate_right(1);
        self.recent[0] = if self.extent.overflows { 0 } else { wanted };
        if wanted <= self.offered && self.logged == 0 {
            return Ok(());
        }
        self.empty_log(loaded)?;
        let words = self.next_round(loaded, self.round + 1);
        self.gpu.write(loaded.scratch.offers, &words).inspect_err(|_| self.offered = 0)
    }

    /// Whether the device's log lacks room for another mixture, until [`Ledger::empty_log`].
    pub fn is_full(&self, loaded: &Loaded) -> bool {
        self.logged >= loaded.routed.pool_of_layer.len()
    }

    /// Notes that a mixture is to run.
    pub fn expect_entry(&mut self) {
        self.logged += 1;
    }

    /// Ends a round whose kernels have been launched. Meanwhile it follows the round before and makes the next offers,
    /// with pauses for what is more `urgent`.
    pub fn submit(&mut self, loaded: &Loaded, queue: &mut Queue, mut urgent: impl FnMut(&mut Queue)) -> Result<()> {
        if self.logged == 0 {
            return Ok(());
        }
        if self.is_under_way {
            self.gpu.wait()?;
        }
        let log = self.unread().to_vec();
        for report in reports(&log) {
            urgent(queue);
            self.follow(report);
        }
        self.is_unread = false;
        urgent(queue);
        let words = self.next_round(loaded, self.round);
        urgent(queue);
        self.offers.bytes_mut()[..4 * words.len()].copy_from_slice(bytemuck::cast_slice(&words));
        let exchange = Exchange {
            log: loaded.scratch.log,
            host_log: self.log.start(),
            offers: loaded.scratch.offers,
            host_offers: self.offers.start(),
            offer_words: words.len() as i32,
        };
        queue.launch_alone(EXCHANGE, LaunchConfig::new([1; 3], 1024), &exchange)?;
        (self.is_unread, self.is_under_way, self.logged) = (true, true, 0);
        Ok(())
    }

    /// Catches up at a time when no mixture is still to be launched.
    pub fn empty_log(&mut self, loaded: &Loaded) -> Result<()> {
        self.catch_up(loaded).map(|()| self.logged = 0)
    }

    /// Waits for the device, and follows all that it has done.
    fn catch_up(&mut self, loaded: &Loaded) -> Result<()> {
        let words = self.backlog(loaded)?;
        if self.logged > 0 {
            self.gpu.clear(loaded.scratch.log, 1)?;
        }
        reports(&words).for_each(|report| self.follow(report));
        (self.is_unread, self.is_under_way) = (false, false);
        Ok(())
    }

    /// Totals since loading, and the bytes of all misses. A device that has failed adds nothing to them.
    pub fn counters(&self, loaded: &Loaded) -> (Counters, u64) {
        self.residency.counters(reports(&self.backlog(loaded).unwrap_or_default()))
    }

    /// Whether each expert is in a slot, as `[layer][expert]`.
    pub fn published(&mut self, loaded: &Loaded) -> Result<Vec<bool>> {
        self.catch_up(loaded).map(|()| self.residency.published())
    }

    fn follow(&mut self, report: Report) {
        self.residency.follow(report);
        let Report { layer, tokens, misses, arrivals, .. } = report;
        let arrived = arrivals.iter().map(|&[expert, _]| expert).collect();
        self.misses.push(Missed { layer, tokens, count: misses as usize, arrived });
    }

    fn unread(&self) -> &[u32] {
        let log = self.log.items::<u32>();
        if self.is_unread { &log[1..][..log[0] as usize] } else { &[] }
    }

    /// Waits for the entries that the host has not followed.
    fn backlog(&self, loaded: &Loaded) -> Result<Vec<u32>> {
        self.gpu.wait()?;
        let (log, mut words) = (loaded.scratch.log, self.unread().to_vec());
        if self.logged > 0 {
            words.extend(self.gpu.read(log.at(1), self.gpu.read(log, 1)?[0] as usize)?);
        }
        Ok(words)
    }

    /// Starts a round, and gives its offers as the kernel reads them. The host has followed the rounds before `since`.
    fn next_round(&mut self, Loaded { routed, .. }: &Loaded, since: u64) -> Vec<u32> {
        let Extent { rows, overflows } = self.extent;
        self.round += 1;
        self.offered = if overflows { usize::MAX } else { self.recent.into_iter().fold(0, usize::max) };
        let Offers { slots, of_layer } =
            if overflows { self.residency.offers_by_layer() } else { self.residency.offers(self.offered) };
        let first = ROUND_WORDS + 2 * of_layer.len();
        let ranges = of_layer.into_iter().flat_map(|range| [first + range.start, range.len()]);
        let round: [u32; ROUND_WORDS] = bytemuck::cast(Round {
            number: self.round,
            since,
            overflow_at: routed.at(rows as u64 * routed.row_bytes),
            most_uploads: if overflows { 0 } else { MOST_UPLOADS as u64 },
        });
        round.into_iter().chain(ranges.map(|word| word as u32)).chain(slots).collect()
    }

    /// Writes the device's table anew.
    fn publish(&self, loaded: &Loaded) -> Result<()> {
        let Loaded { model, scratch, routed, .. } = loaded;
        let (mut table, mut slots) = (vec![0; model.routed_experts()], vec![Slot::default(); model.routed_experts()]);
        for (number, pool) in routed.pools.iter().enumerate() {
            for (index, &tenant) in self.residency.tenants(number).iter().enumerate() {
                let Some(key) = tenant else { continue };
                (table[key], slots[pool.first_slot + index].tenant) = (index as u32 + 1, key as u32 + 1);
            }
        }
        self.gpu.write(scratch.table, &table)?;
        self.gpu.write(scratch.slots, &slots)
    }
}
