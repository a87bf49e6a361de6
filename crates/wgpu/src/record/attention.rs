//! The dispatches of attention, with its window or its indexer.

use std::ops::Range;

use redlite_backend::{PAGE_TOKENS, SpanLayout, ring_pages};
use redlite_model::{Attention, AttentionShape, IndexerShape};

use super::Recorder;
use crate::kernel::{Kernel, Prologue, sliding_rounds};
use crate::program::{Args, MOST_WORK};
use crate::scratch::{MOST_SPLITS, SHORT_STEP, Scratch, rounded_length};

/// Without cooperative matrices, attention's multiply-adds take several times as long as a product's.
const ATTENTION_COST: u64 = 4;
/// The most tokens for which a workgroup of an indexer scores its groups.
const MOST_SCORED_TOKENS: usize = 16;

impl Recorder<'_> {
    pub fn attention(&mut self, block: usize, attention: &Attention) {
        let inputs = &self.weights.blocks[block].inputs;
        self.project_in(inputs, self.scratch.projected, Scratch::attention_stride(attention));
        let only_decodes = self.step.spans.iter().all(|span| span.rows.len() == 1 && span.snapshots.is_empty());
        // Drafts go token by token, and so have the bits of decoding.
        if (only_decodes || self.tokens <= SHORT_STEP) && sliding_rounds(attention).is_some() {
            self.slide(block, &attention.shape);
        } else {
            self.store_and_attend(block, attention);
        }
        self.project_out(block, self.scratch.mixed, Prologue::None);
    }

    fn slide(&mut self, block: usize, shape: &AttentionShape) {
        let ((image, id), at) = (self.locate(block), self.args(&self.weights.blocks[block].lists).at);
        for span in &self.step.spans {
            for (after, row) in (1..).zip(span.rows.clone()) {
                let (args, ring) = (self.state_args(block, row..row + 1), self.conversations.state(span.state));
                self.push(Kernel::Slide(id), image, Args { at, ..args }, [shape.heads, 1, 1]).memory =
                    Some(ring.as_memory.clone());
                if let Some(snapshot) = span.snapshots.iter().find(|snapshot| snapshot.after == after) {
                    self.snapshot(block, span.state, snapshot.into);
                }
            }
        }
    }

    fn store_and_attend(&mut self, block: usize, attention: &Attention) {
        let (weights, shape, (image, id)) = (&self.weights.blocks[block], &attention.shape, self.locate(block));
        let (pages, args) = (self.conversations.pages(block), self.args(&weights.lists));
        let grid = [shape.heads + 2 * shape.kv_heads, self.tokens, 1];
        self.push(Kernel::Attention("prepare", id), image, args, grid).memory = pages.cloned();
        if let Some(window) = shape.window {
            self.snapshot_rings(block, shape, window);
        }
        let mut seeing_all = self.tokens;
        if let Some(indexer) = attention.indexer.as_ref().map(|indexer| indexer.shape) {
            let grid = [indexer.heads + 1, self.tokens, 1];
            self.push(Kernel::Indexer("index", id), image, args, grid).memory = pages.cloned();
            if let Some(first) = self.step.positions().position(|position| position >= indexer.most_seen()) {
                seeing_all = first;
                self.attend(block, attention, seeing_all..self.tokens, Some(indexer));
            }
        }
        self.attend(block, attention, 0..seeing_all, None);
    }

    /// Before any of the step's tokens has entered its own ring.
    fn snapshot_rings(&mut self, block: usize, shape: &AttentionShape, window: usize) {
        let (image, id) = self.locate(block);
        for span in &self.step.spans {
            for snapshot in &span.snapshots {
                let count = snapshot.after.min(ring_pages(window) * PAGE_TOKENS);
                let end = span.rows.start + snapshot.after;
                let (args, grid) =
                    (self.state_args(block, end - count..end), [shape.kv_width().div_ceil(64), count, 1]);
                let into = self.snapshot(block, span.state, snapshot.into);
                self.push(Kernel::Attention("enter", id), image, args, grid).memory = Some(into);
            }
        }
    }

    /// For some tokens. With an indexer they see only what it chooses.
    fn attend(&mut self, block: usize, attention: &Attention, rows: Range<usize>, indexer: Option<IndexerShape>) {
        let (shape, variant, (image, id)) = (&attention.shape, self.variant(), self.locate(block));
        let id = if indexer.is_some() { self.pipelines.library.choosing_shape_of(block) } else { id };
        let longest = rounded_length(self.step.spans.iter().map(|span| span.end()).fold(0, usize::max));
        let most_seen = attention.indexer.as_ref().map_or(longest, |indexer| indexer.shape.most_seen().min(longest));
        let pages = shape.window.map_or(most_seen.div_ceil(PAGE_TOKENS), ring_pages);
        let together = variant.heads_together(shape, indexer.is_some());
        let (kernel, run, cost) = match variant.flash_rows(shape, indexer.is_some() || self.tokens <= SHORT_STEP) {
            Some(rows) => (Kernel::Flash(id, rows), if indexer.is_some() { 1 } else { rows / together }, 1),
            None => (Kernel::Attention("attend", id), 1, ATTENTION_COST),
        };
        let work = cost * (2 * shape.query_width() * pages * PAGE_TOKENS) as u64;
        let most = indexer.map_or(usize::MAX, |indexer| Scratch::indexed_at_once(indexer, longest));
        let at_once = ((MOST_WORK / work) as usize / run).clamp(1, most) * run;
        for first in rows.clone().step_by(at_once) {
            let some = first..rows.end.min(first + at_once);
            if let Some(indexer) = indexer {
                self.choose_groups(block, indexer, longest, some.clone());
            }
            // Each state has a buffer of its own, so a window takes the spans one by one.
            let pieces = match self.conversations.pages(block) {
                Some(pages) => vec![(some, 0, pages)],
                None => Vec::from_iter(self.step.spans.iter().map(|span| {
                    let own = span.rows.start.max(some.start)..span.rows.end.min(some.end);
                    (own, span.rows.start, &self.conversations.state(span.state).as_memory)
                })),
            };
            for (own, span_start, memory) in pieces.into_iter().filter(|piece| !piece.0.is_empty()) {
                let splits = (self.scratch.attention_pieces / own.len()).clamp(1, MOST_SPLITS.min(pages));
                let at =
                    [splits as u32, self.weights.blocks[block].lists[2], own.end as u32, 0, span_start as u32, 0, 0, 0];
                let args = Args { at, count: self.tokens as u32, ..self.state_args(block, own.clone()) };
                let breaks_a_run = |span: &&SpanLayout| run > 1 && (own.start + 1..own.end).contains(&span.rows.start);
                let runs = own.len().div_ceil(run) + self.step.spans.iter().filter(breaks_a_run).count();
                let attend = self.push(kernel.clone(), image, args, [shape.heads / together, runs, splits]);
                (attend.memory, attend.work) = (Some(memory.clone()), work * own.len() as u64);
                let join = self.push(Kernel::Attention("join", id), image, args, [shape.heads, own.len(), 1]);
                join.memory = Some(memory.clone());
            }
        }
    }

    /// Lists the groups that some tokens see, in conversations of up to `longest`.
    fn choose_groups(&mut self, block: usize, indexer: IndexerShape, longest: usize, rows: Range<usize>) {
        let (image, id) = (self.locate(block).0, self.pipelines.library.choosing_shape_of(block));
        let (groups, each) = (longest / indexer.group, rows.len().div_ceil(MOST_SCORED_TOKENS).min(MOST_SCORED_TOKENS));
        let args = Args { first: rows.start as u32, ..Args::new(rows.end, &[groups as u32, each as u32]) };
        let pages = self.conversations.pages(block).cloned();
        let score =
            self.push(Kernel::Indexer("score", id), image, args, [groups.div_ceil(64), rows.len().div_ceil(each), 1]);
        (score.memory, score.work) =
            (pages, ATTENTION_COST * (rows.len() * groups * indexer.heads * indexer.dim) as u64);
        self.push(Kernel::Indexer("list", id), image, args, [rows.len(), 1, 1]);
    }
}
