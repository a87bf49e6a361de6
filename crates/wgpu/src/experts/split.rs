//! The CPU's part of a card's misses.

use redlite_backend::{Options, Result};
use redlite_model::{Model, Op};
use redlite_offload::{Offload, Pair, Share, Work};

use super::mailbox::Answer;
use super::{Experts, Tier};
use crate::scratch::ABSENT;

/// What the CPU is given of a MoE block.
pub struct Handover {
    /// `[token][top_k]`, with [`ABSENT`] for those that the GPU computes.
    pub experts: Vec<u32>,
    /// The router's.
    pub weights: Vec<f32>,
    /// `[token][hidden]`. That of a block without a hyper-connection is yet to be normed.
    pub input: Vec<f32>,
}

impl Handover {
    pub fn distinct(&self) -> Vec<u32> {
        let mut experts = Vec::from_iter(self.experts.iter().copied().filter(|&expert| expert != ABSENT));
        experts.sort_unstable();
        experts.dedup();
        experts
    }
}

pub struct Splitter {
    pub offload: Offload,
    /// Of each MoE block: the weights of the norm that its input still needs, and its scale.
    blocks: Vec<(Option<Vec<f32>>, f32)>,
    hidden: usize,
    epsilon: f32,
    /// Experts that it has computed.
    pub offloaded: u64,
}

impl Splitter {
    /// Its `offload` is yet to be told the link's rate.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let moes = model.blocks.iter().filter(|block| matches!(block.op, Op::Moe(_)));
        let blocks = moes.map(|block| {
            let norm = block.norm.as_ref().filter(|_| block.hyper.is_none());
            Ok((norm.map(|norm| norm.read(&model.file)).transpose()?, block.scale))
        });
        let (blocks, offload) = (blocks.collect::<Result<_>>()?, Offload::new(model, options, f64::INFINITY)?);
        Ok(Self { offload, blocks, hidden: model.shape.hidden, epsilon: model.shape.epsilon, offloaded: 0 })
    }

    /// Adds to `output` what its experts, which `far` has, add to the residual stream.
    fn compute(&mut self, far: &Tier, moe: usize, handover: &Handover, output: &mut [f32]) -> Result<()> {
        let ((norm, scale), Handover { experts, weights, input }) = (&self.blocks[moe], handover);
        let mut normed = input.clone();
        for (row, norm) in normed.chunks_mut(self.hidden).zip(norm.iter().cycle()) {
            let factor = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32 + self.epsilon).sqrt().recip();
            row.iter_mut().zip(norm).for_each(|(x, weight)| *x = *x * factor * weight);
        }
        let top_k = experts.len() * self.hidden / input.len();
        let pair = |at: usize| Pair { expert: experts[at], token: (at / top_k) as u32, weight: weights[at] * scale };
        let pairs = Vec::from_iter((0..experts.len()).filter(|&at| experts[at] != ABSENT).map(pair));
        let stored = Vec::from_iter(handover.distinct().into_iter().map(|expert| (expert, far.stored(moe, expert))));
        self.offloaded += stored.len() as u64;
        self.offload.compute(Work { mixture: moe, normed: &normed, pairs: &pairs }, &stored, output)
    }
}

impl Experts {
    /// Takes the bytes a second at which a card's kernels have been seen to fetch.
    pub fn set_link(&mut self, rate: f64) {
        self.splitter.iter_mut().for_each(|splitter| splitter.offload.set_link(rate));
        self.link.must_be_measured = false;
    }

    pub(super) fn share(&self, moe: usize) -> Option<Share> {
        self.splitter.as_ref().filter(|_| self.is_split).map(|splitter| splitter.offload.share(moe))
    }

    /// The experts that the CPU is to compute of those that a long step wants: the least chosen of the card's misses.
    pub fn cpu_share(&self, moe: usize, wanted: &[u32], chosen: &[u32]) -> Vec<u32> {
        let Some(share) = self.share(moe) else { return Vec::new() };
        let (mut misses, mut uses) = (self.asked_of_supply(moe, wanted), vec![0; self.count]);
        chosen.iter().for_each(|&expert| uses[expert as usize] += 1);
        misses.sort_by_key(|&expert| uses[expert as usize]);
        let count = share.of(misses.len(), 0);
        let fits = misses.len() <= self.supply.tier.slots(moe) && wanted.len() - count <= self.near().slots(moe);
        misses.truncate(if fits { count } else { 0 });
        misses
    }

    /// Adds to `output` the CPU's part of a block, whose experts the host has.
    pub fn compute(&mut self, moe: usize, handover: &Handover, output: &mut [f32]) -> Result<()> {
        self.splitter.as_mut().expect("the step is split").compute(&self.supply.tier, moe, handover, output)
    }

    /// Gives the kernels of a short step what they may be waiting for in a block, once the host has its misses. Its
    /// tokens have `chosen` some experts, and have so many floats of input.
    ///
    /// False if they will probably wait for more.
    pub fn answer(&mut self, moe: usize, chosen: &[u32], misses: &[u32], floats: usize) -> Result<bool> {
        let is_shared = self.share(moe).is_some_and(|share| share.of(misses.len(), 0) > 0);
        let (Some(card), far) = (&mut self.card, &self.supply.tier) else { return Ok(true) };
        if misses.is_empty() || card.mailbox.has_answered(moe, Answer::Result) {
            return Ok(true);
        }
        if !card.mailbox.has_answered(moe, Answer::Places) {
            if !misses.iter().all(|&expert| far.has(moe, expert)) {
                return Ok(false);
            }
            let places = Vec::from_iter(chosen.iter().flat_map(|&expert| far.entry(moe, expert)));
            card.mailbox.answer(moe, Answer::Places, Some(&places));
        }
        let Some(splitter) = self.splitter.as_mut().filter(|_| self.is_split) else { return Ok(true) };
        let Some(handover) = card.mailbox.handover(moe, chosen.len(), floats) else { return Ok(!is_shared) };
        let (own, mut output) = (handover.distinct(), vec![0.0; floats]);
        splitter.compute(far, moe, &handover, &mut output)?;
        card.mailbox.answer(moe, Answer::Result, Some(bytemuck::cast_slice(&output)));
        card.note_split(moe, &own, misses.len() - own.len());
        Ok(true)
    }
}
