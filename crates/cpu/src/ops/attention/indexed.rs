//! Attention over the tokens that an indexer chooses. Each token chooses its own, and so has tasks of its own.

use redlite_backend::PAGE_TOKENS;
use redlite_model::{AttentionShape, IndexerShape};

use super::sparse::{self, Chooser, Row, Token, tokens_of};
use super::{Partials, set_turns, softmax, turn};
use crate::flat::FlatPart;
use crate::machine::Machine;
use crate::ops::Ops;
use crate::rows;
use crate::scratch::{INDEXED_TOGETHER, SEEN_PER_TASK, partial_len};
use crate::simd::{Simd, with_simd};
use crate::slab::Slab;
use crate::weights::{Attention, Block, Indexer};

/// What the tasks of a block share. A token's row has its queries, keys, values and gate, then the indexer's queries
/// and raw key.
struct Kernel<'a> {
    shape: AttentionShape,
    index: IndexerShape,
    part: FlatPart,
    pages: &'a Slab,
}

impl Ops<'_> {
    /// If it `is_last`, tokens that are not [wanted](Chunk::is_wanted) need only leave what later ones read.
    pub fn indexed_attention(
        &mut self,
        (block, weights): (&Block, &Attention),
        (part, pages): (FlatPart, &mut Slab),
        is_last: bool,
    ) {
        let (shape, indexer) = (weights.shape, weights.indexer.as_ref().expect("it has an indexer"));
        let token_len = shape.heads * partial_len(shape.head_dim);
        self.prepare_turns(shape.rope);
        for chunk in self.batch.chunks(self.chunk_room(), |_| 1) {
            let stride = self.enter_mixer(&chunk.rows, &block.norm, &weights.inputs);
            self.rotate(&chunk, weights, stride, shape.query_width());
            let (work, epsilon) = (&mut self.scratch.work, self.model.shape.epsilon);
            let tokens = tokens_of(&chunk, &work.projected, stride);
            with_simd!(self.machine.isa, S => store::<S>(&tokens, (shape, indexer, epsilon), part, pages));
            if is_last && !chunk.is_wanted() {
                continue;
            }
            let kernel = Kernel { shape, index: indexer.shape, part, pages };
            for (tokens, results) in
                tokens.chunks(INDEXED_TOGETHER).zip(work.results.chunks_mut(INDEXED_TOGETHER * token_len))
            {
                kernel.attend_to(self.machine, tokens, &kernel.select(self.machine, tokens), results);
            }
            let whole = |row| Partials { piece: row * token_len..(row + 1) * token_len, token: 0, count: 1 };
            let partials: Vec<_> = (0..tokens.len()).map(whole).collect();
            self.leave_attention((block, weights), &chunk.rows, &partials, stride);
        }
    }
}

/// Where a page's keys, values, raw keys and groups' keys start.
fn starts(shape: AttentionShape, index: IndexerShape) -> [usize; 4] {
    [0, shape.kv_width(), 2 * shape.kv_width(), 2 * shape.kv_width() + index.dim].map(|before| before * PAGE_TOKENS)
}

/// Stores each token's key, value and raw key, and the key of each group that one of them finishes.
#[inline(always)]
fn store<S: Simd>(
    tokens: &[Token],
    (shape, indexer, epsilon): (AttentionShape, &Indexer, f32),
    part: FlatPart,
    pages: &mut Slab,
) {
    let (IndexerShape { dim, group, .. }, width) = (indexer.shape, shape.kv_width());
    let [keys, values, raw_keys, group_keys] = starts(shape, indexer.shape);
    let (frequencies, [mut mean, mut raw, mut turns]) =
        (shape.rope.frequencies(), [dim, dim, shape.rope.dims].map(|len| vec![0.0; len]));
    for &Token { span, position, projected, .. } in tokens {
        let (page, slot) = (pages.get_mut(span.pages[position / PAGE_TOKENS].0), position % PAGE_TOKENS);
        part.store::<S>(page, keys + slot * width, &projected[shape.query_width()..][..width]);
        part.store::<S>(page, values + slot * width, &projected[shape.query_width() + width..][..width]);
        part.store::<S>(page, raw_keys + slot * dim, &projected[projected.len() - dim..]);
        if (slot + 1).is_multiple_of(group) {
            mean.fill(0.0);
            for member in slot + 1 - group..=slot {
                part.load::<S>(page, raw_keys + member * dim, &mut raw);
                rows::add_scaled::<S>(&mut mean, (group as f32).recip(), &raw);
            }
            rows::rms_norm::<S>(&mut mean, &indexer.key_norm, epsilon);
            set_turns(&mut turns, span.places.of(position + 1 - group), &frequencies, shape.rope);
            turn(&mut mean, &turns, shape.rope);
            part.store::<S>(page, group_keys + slot / group * dim, &mean);
        }
    }
}

impl Kernel<'_> {
    /// The positions that each token sees, in order. A score that is not a number leaves it none, and so spoils its result.
    fn select(&self, machine: &Machine, tokens: &[Token]) -> Vec<Vec<u32>> {
        let (shape, keys) = (self.index, starts(self.shape, self.index)[3]);
        let queries = tokens[0].projected.len() - (shape.heads + 1) * shape.dim;
        let chooser = Chooser { shape, part: &self.part, pages: self.pages, keys, queries, weights: None };
        chooser.choose(machine, tokens, |token, groups| chooser.positions(token, groups).map(|at| at as u32).collect())
    }

    /// Writes `[token][head][partial_len]`.
    fn attend_to(&self, machine: &Machine, tokens: &[Token], seen: &[Vec<u32>], results: &mut [f32]) {
        let (dim, len, isa) = (self.shape.head_dim, partial_len(self.shape.head_dim), machine.isa);
        let token_len = self.shape.heads * len;
        let mut parts: Vec<_> =
            seen.iter().map(|seen| vec![0.0; seen.len().div_ceil(SEEN_PER_TASK) * token_len]).collect();
        let mut tasks = Vec::new();
        for (token, (seen, parts)) in tokens.iter().zip(seen.iter().zip(&mut parts)) {
            for (number, (seen, part)) in seen.chunks(SEEN_PER_TASK).zip(parts.chunks_mut(token_len)).enumerate() {
                let by_head = part.chunks_mut(token_len / self.shape.kv_heads).enumerate();
                tasks.extend(by_head.map(|(kv_head, partials)| ((number, kv_head), token, seen, partials)));
            }
        }
        // Neighbouring tokens see much the same, so tasks that follow each other then find it in the cache.
        tasks.sort_by_key(|task| task.0);
        machine.pool.for_each(tasks, |((_, kv_head), token, seen, partials)| {
            with_simd!(isa, S => self.attend::<S>(token, *kv_head, seen, partials));
        });
        machine.pool.for_each(results.chunks_mut(token_len).zip(&parts), |(result, parts)| {
            result.chunks_mut(len).for_each(|partial| softmax::clear(partial, dim));
            for part in parts.chunks(token_len) {
                with_simd!(isa, S => softmax::merge_rows::<S>(result, part, dim, len));
            }
        });
    }

    /// The query heads of one KV head, over some positions.
    #[inline(always)]
    fn attend<S: Simd>(&self, token: &Token, kv_head: usize, seen: &[u32], partials: &mut [f32]) {
        let (dim, len) = (self.shape.head_dim, partial_len(self.shape.head_dim));
        let (heads, [keys, values, ..]) = (partials.len() / len, starts(self.shape, self.index));
        let queries = &token.projected[kv_head * heads * dim..][..heads * dim];
        let key = |&position: &u32| {
            let (position, start) = (position as usize, keys + kv_head * dim);
            Row::Paged(
                &self.part,
                token.page(self.pages, position),
                start + position % PAGE_TOKENS * self.shape.kv_width(),
            )
        };
        sparse::attend::<S>(queries, dim, (&Vec::from_iter(seen.iter().map(key)), values - keys), partials);
    }
}
