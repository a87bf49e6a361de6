//! Host memory through which a card's kernels and the host talk during a submission. `mail.wgsl` is the other side.
//!
//! Kernels post each block's routing, and hand over the CPU's part of its experts. The host answers with where it has
//! the experts that they lack, and with the CPU's result.
//!
//! A card may keep any line of this memory that it has read until the submission ends. So each block's answers have
//! their own lines, and each is announced by many bells, a line apart, of which a kernel reads each once.
//!
//! Vulkan does not promise even that either side sees the other's words before then, or sees them in order. So a message
//! counts only when it is whole, a kernel that gets no answer halts the step, and a card that gets none stops asking.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use redlite_backend::Result;
use wgpu::BindGroup;

use super::Handover;
use crate::gpu::{Buffer, Gpu};
use crate::program::Bindings;
use crate::scratch::{ABSENT, Mail, Scratch};

/// A wait in vain costs about as much as so many answered ones save.
const COST_OF_SILENCE: u32 = 32;
/// The asking ends when it has lost so much.
const MOST_TRUST: u32 = 4 * COST_OF_SILENCE;
/// It is tried again after so many steps, since the cause may have been a busy disk or processor.
const MOST_SILENT_STEPS: u32 = 128;

/// What the kernels of a block may wait for.
#[derive(Clone, Copy)]
pub enum Answer {
    /// `[token][top_k][gate, up, down]`: addresses in the host's cache.
    Places,
    /// `[token][hidden]` from the CPU.
    Result,
}

pub struct Mailbox {
    pub buffer: Arc<Buffer>,
    pub group: BindGroup,
    layout: Mail,
    /// Of the present program. No bell or checksum of another is taken for one of its own.
    serial: u32,
    /// The last block that has had each kind of answer.
    answered: [Option<usize>; 2],
    polls: u32,
    trust: u32,
    silent_steps: u32,
    /// The kernels' counts of answered and unanswered waits, when they were last seen.
    waits: [u32; 2],
}

impl Mailbox {
    pub fn new(gpu: &Gpu, bindings: &Bindings, scratch: &Scratch) -> Result<Self> {
        let (layout, polls) = (scratch.mail, gpu.hardware.polls.min(Mail::BELLS as u32));
        let buffer = Arc::new(gpu.on_host(4 * layout.words as u64)?);
        buffer.words().into_iter().flatten().for_each(|word| word.store(0, Ordering::Relaxed));
        let (group, (serial, answered, silent_steps, waits)) = (bindings.memory(&buffer), Default::default());
        Ok(Self { buffer, group, layout, serial, answered, polls, trust: MOST_TRUST, silent_steps, waits })
    }

    fn words(&self) -> &[AtomicU32] {
        self.buffer.words().expect("it is mapped")
    }

    /// A block's, from some part on.
    fn own(&self, moe: usize, part: usize) -> &[AtomicU32] {
        &self.words()[self.layout.blocks + moe * self.layout.block_words + part..]
    }

    /// How often a kernel may look for an answer.
    pub fn polls(&self) -> u32 {
        if self.trust > 0 { self.polls } else { 0 }
    }

    pub fn begin_step(&mut self) {
        self.silent_steps = if self.trust == 0 { self.silent_steps + 1 } else { 0 };
        if self.silent_steps > MOST_SILENT_STEPS {
            self.trust = COST_OF_SILENCE;
        }
    }

    /// Takes the kernels' counts of answered and unanswered waits, and says how many answered ones are new.
    pub fn note_waits(&mut self, waits: [u32; 2]) -> u32 {
        let [answered, unanswered] = [0, 1].map(|kind| waits[kind].wrapping_sub(self.waits[kind]));
        self.trust = MOST_TRUST.min(self.trust + answered).saturating_sub(COST_OF_SILENCE * unanswered);
        self.waits = waits;
        answered
    }

    /// Gets ready for a program in which some blocks post so many words each. The GPU must be idle.
    pub fn expect(&mut self, posts: impl Iterator<Item = (usize, usize)>) {
        (self.serial, self.answered) = (self.serial % (u32::MAX / 2) + 1, [None; 2]);
        let unwritten = posts.flat_map(|(moe, len)| &self.own(moe, 0)[..len]);
        unwritten.chain([&self.words()[self.layout.handover]]).for_each(|word| word.store(ABSENT, Ordering::Relaxed));
        self.words()[self.layout.serial].store(self.serial, Ordering::Relaxed);
    }

    /// A block's post, once all of it is here.
    pub fn posted(&self, moe: usize, len: usize) -> Option<Vec<u32>> {
        self.own(moe, 0)[..len].iter().map(|word| Some(load(word)).filter(|&word| word != ABSENT)).collect()
    }

    /// What a block has handed over, once all of it is here. It follows the block's number and a checksum.
    pub fn handover(&self, moe: usize, pairs: usize, floats: usize) -> Option<Handover> {
        let message = &self.words()[self.layout.handover..][..2 + 2 * pairs + floats];
        (load(&message[0]) == moe as u32).then_some(())?;
        let words = Vec::from_iter(message[2..].iter().map(load));
        let floats = |words: &[u32]| bytemuck::cast_slice(words).to_vec();
        (checksum(self.serial + moe as u32, &words) == load(&message[1])).then(|| Handover {
            experts: words[..pairs].to_vec(),
            weights: floats(&words[pairs..2 * pairs]),
            input: floats(&words[2 * pairs..]),
        })
    }

    pub fn has_answered(&self, moe: usize, kind: Answer) -> bool {
        self.answered[kind as usize] == Some(moe)
    }

    /// Gives a block's kernels an answer, or tells them that none will come.
    pub fn answer(&mut self, moe: usize, kind: Answer, words: Option<&[u32]>) {
        let lines = self.own(moe, [self.layout.places, self.layout.result][kind as usize]);
        let (bells, message) = lines.split_at(Mail::BELLS * Mail::LINE);
        if let Some(words) = words {
            let all = words.iter().copied().chain([checksum(self.serial, words)]);
            message.iter().zip(all).for_each(|(place, word)| place.store(word, Ordering::Relaxed));
        }
        let ring = 2 * self.serial + u32::from(words.is_none());
        bells.iter().step_by(Mail::LINE).for_each(|bell| bell.store(ring, Ordering::Release));
        self.answered[kind as usize] = Some(moe);
    }

    /// Tells a block's kernels that they need not wait.
    pub fn refuse(&mut self, moe: usize) {
        [Answer::Places, Answer::Result].into_iter().for_each(|kind| self.answer(moe, kind, None));
    }
}

fn load(word: &AtomicU32) -> u32 {
    word.load(Ordering::Acquire)
}

/// As `mail.wgsl` has it.
fn checksum(start: u32, words: &[u32]) -> u32 {
    let mixed = (0u32..).zip(words).map(|(at, word)| (word ^ (word >> 16)).wrapping_mul(2 * at + 1));
    mixed.fold(start, u32::wrapping_add)
}
