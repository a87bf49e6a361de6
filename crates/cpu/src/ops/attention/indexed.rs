//! Attention over the tokens that an indexer chooses. Each token chooses its own, and so has tasks of its own.

use redlite_backend::sampling::best;
use redlite_backend::{PAGE_TOKENS, SpanLayout};
use redlite_model::{AttentionShape, IndexerShape};

use super::scattered::Tile;
use super::{Partials, set_turns, softmax, turn};
use crate::batch::Chunk;
use crate::flat::FlatPart;
use crate::machine::Machine;
use crate::ops::Ops;
use crate::rows;
use crate::scratch::{INDEXED_TOGETHER, SEEN_PER_TASK, partial_len};
use crate::simd::{Simd, with_simd};
use crate::slab::Slab;
use crate::weights::{Attention, Block, Indexer};

/// Groups that one task scores.
const GROUPS_PER_TASK: usize = 512;
/// How many rows ahead of its use a key or a value is fetched.
const AHEAD: usize = 8;

/// One token of a chunk.
struct Token<'a> {
    span: &'a SpanLayout,
    position: usize,
    /// Its queries, keys, values and gate, then the indexer's queries and raw key.
    projected: &'a [f32],
}

/// What the tasks of a block share.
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
        let token_len = shape.heads * partial_len(&shape);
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

fn tokens_of<'a>(chunk: &Chunk<'a>, projected: &'a [f32], stride: usize) -> Vec<Token<'a>> {
    let places = chunk
        .pieces
        .iter()
        .flat_map(|piece| piece.tokens.clone().map(|token| (piece.span, piece.span.position + token)));
    places
        .zip(projected.chunks(stride))
        .map(|((span, position), projected)| Token { span, position, projected })
        .collect()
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
    for &Token { span, position, projected } in tokens {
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
        let IndexerShape { group, top_k, .. } = self.index;
        let to_score = |token: &Token| Some((token.position + 1) / group).filter(|&groups| groups > top_k).unwrap_or(0);
        let mut scores: Vec<_> = tokens.iter().map(|token| vec![0.0; to_score(token)]).collect();
        let tasks = tokens.iter().zip(&mut scores).flat_map(|(token, scores)| {
            (0..).step_by(GROUPS_PER_TASK).zip(scores.chunks_mut(GROUPS_PER_TASK)).map(move |task| (token, task))
        });
        machine.pool.for_each(
            tasks,
            |(token, (first, scores))| with_simd!(machine.isa, S => self.score::<S>(token, *first, scores)),
        );
        machine.pool.map(tokens.iter().zip(scores), |(token, scores)| {
            if scores.iter().any(|score| score.is_nan()) {
                return Vec::new();
            }
            let mut chosen: Vec<_> = best(&scores, top_k).into_iter().map(|(number, _)| number as usize).collect();
            chosen.sort_unstable();
            let chosen = chosen.into_iter().flat_map(|number| number * group..(number + 1) * group);
            chosen.chain(scores.len() * group..=token.position).map(|position| position as u32).collect()
        })
    }

    /// Scores consecutive groups, from number `first`.
    #[inline(always)]
    fn score<S: Simd>(&self, token: &Token, first: usize, scores: &mut [f32]) {
        let IndexerShape { heads, dim, group, .. } = self.index;
        let (start, shift) = (starts(self.shape, self.index)[3], group.ilog2());
        let queries = &token.projected[token.projected.len() - (heads + 1) * dim..][..heads * dim];
        let (mut tile, mut products, last) = (Tile::new(), vec![[0.0; PAGE_TOKENS]; heads], first + scores.len() - 1);
        for (first, scores) in (first..).step_by(PAGE_TOKENS).zip(scores.chunks_mut(PAGE_TOKENS)) {
            tile.score::<S>(
                queries,
                scores.len(),
                #[inline(always)]
                |i, key| {
                    let [now, soon] = [first + i, last.min(first + i + AHEAD)].map(|number| number << shift);
                    self.part.prefetch(self.page(token, soon), start + ((soon % PAGE_TOKENS) >> shift) * dim, dim);
                    self.part.load::<S>(self.page(token, now), start + ((now % PAGE_TOKENS) >> shift) * dim, key);
                },
                &mut products,
            );
            for products in &products {
                for (score, &product) in scores.iter_mut().zip(products) {
                    *score += if product < 0.0 { 0.0 } else { product };
                }
            }
        }
    }

    #[inline(always)]
    fn page(&self, token: &Token, position: usize) -> &[f32] {
        self.pages.get(token.span.pages[position / PAGE_TOKENS].0)
    }

    /// Writes `[token][head][partial_len]`.
    fn attend_to(&self, machine: &Machine, tokens: &[Token], seen: &[Vec<u32>], results: &mut [f32]) {
        let (dim, len, isa) = (self.shape.head_dim, partial_len(&self.shape), machine.isa);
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
        let (dim, len) = (self.shape.head_dim, partial_len(&self.shape));
        let (heads, [keys, values, ..]) = (partials.len() / len, starts(self.shape, self.index));
        let queries = &token.projected[kv_head * heads * dim..][..heads * dim];
        let (mut tile, mut scores) = (Tile::new(), vec![[0.0; PAGE_TOKENS]; heads]);
        partials.chunks_mut(len).for_each(|partial| softmax::clear(partial, dim));
        let place = |&position: &u32| {
            let position = position as usize;
            (self.page(token, position), position % PAGE_TOKENS * self.shape.kv_width() + kv_head * dim)
        };
        // The last stands for those that would be fetched beyond the end.
        let places: Vec<_> = seen.iter().chain(&[seen[seen.len() - 1]; AHEAD]).map(place).collect();
        for first in (0..seen.len()).step_by(PAGE_TOKENS) {
            let count = PAGE_TOKENS.min(seen.len() - first);
            tile.score::<S>(
                queries,
                count,
                #[inline(always)]
                |i, key| {
                    let [(page, at), (later, soon)] = [places[first + i], places[first + i + AHEAD]];
                    self.part.prefetch(later, keys + soon, dim);
                    self.part.load::<S>(page, keys + at, key);
                },
                &mut scores,
            );
            for (scores, partial) in scores.iter_mut().zip(partials.chunks_exact_mut(len)) {
                softmax::weigh::<S>(scores, 0..count, partial, dim);
            }
            tile.blend::<S>(
                &scores,
                (count, dim),
                #[inline(always)]
                |i, value| {
                    let [(page, at), (later, soon)] = [places[first + i], places[first + i + AHEAD]];
                    self.part.prefetch(later, values + soon, dim);
                    self.part.load::<S>(page, values + at, value);
                },
                partials,
            );
        }
    }
}
