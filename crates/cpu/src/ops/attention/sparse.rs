//! Attention in which each token sees rows of its own: an indexer's choice of them, and a softmax over them.

use redlite_backend::sampling::best;
use redlite_backend::{PAGE_TOKENS, SpanLayout};
use redlite_model::IndexerShape;

use super::scattered::Tile;
use super::softmax;
use crate::batch::Chunk;
use crate::flat::FlatPart;
use crate::machine::Machine;
use crate::scratch::partial_len;
use crate::simd::{Simd, with_simd};
use crate::slab::Slab;

/// Groups that one task scores.
const GROUPS_PER_TASK: usize = 512;
/// How many rows ahead of its use a key or a value is fetched.
const AHEAD: usize = 8;

/// One token of a chunk.
pub(super) struct Token<'a> {
    pub span: &'a SpanLayout,
    pub position: usize,
    /// Its row of the workspace.
    pub projected: &'a [f32],
    /// The rows of its piece, up to and with its own.
    pub so_far: &'a [f32],
}

impl Token<'_> {
    /// The page of a position in its conversation.
    #[inline(always)]
    pub fn page<'p>(&self, pages: &'p Slab, position: usize) -> &'p [f32] {
        pages.get(self.span.pages[position / PAGE_TOKENS].0)
    }
}

pub(super) fn tokens_of<'a>(chunk: &Chunk<'a>, projected: &'a [f32], stride: usize) -> Vec<Token<'a>> {
    let tokens = chunk.pieces.iter().flat_map(|piece| {
        (0..piece.tokens.len()).map(move |token| {
            let so_far = &projected[piece.row * stride..][..(token + 1) * stride];
            Token { span: piece.span, position: piece.position() + token, projected: &so_far[token * stride..], so_far }
        })
    });
    tokens.collect()
}

/// Where some numbers start.
#[derive(Clone, Copy)]
pub(super) enum Row<'a> {
    Floats(&'a [f32]),
    /// At a number of a part of a page.
    Paged(&'a FlatPart, &'a [f32], usize),
}

impl Row<'_> {
    #[inline(always)]
    pub fn load<S: Simd>(self, from: usize, into: &mut [f32]) {
        match self {
            Self::Floats(floats) => into.copy_from_slice(&floats[from..][..into.len()]),
            Self::Paged(part, page, at) => part.load::<S>(page, at + from, into),
        }
    }

    #[inline(always)]
    fn prefetch(self, from: usize, len: usize) {
        if let Self::Paged(part, page, at) = self {
            part.prefetch(page, at + from, len);
        }
    }
}

/// An indexer's choice among groups whose keys lie in the pages.
pub(super) struct Chooser<'a> {
    pub shape: IndexerShape,
    pub part: &'a FlatPart,
    pub pages: &'a Slab,
    /// The first number of the keys in that part.
    pub keys: usize,
    /// The column of a token's queries.
    pub queries: usize,
    /// That of their weights, unless those are all 1.
    pub weights: Option<usize>,
}

impl Chooser<'_> {
    /// What `then` makes of each token and its groups, in order. A score that is not a number leaves the default.
    pub fn choose<'t, T: Default + Send>(
        &self,
        machine: &Machine,
        tokens: &'t [Token<'t>],
        then: impl Fn(&'t Token<'t>, Vec<usize>) -> T + Sync,
    ) -> Vec<T> {
        machine.pool.map(tokens.iter().zip(self.scores(machine, tokens)), |(token, scores)| {
            if scores.is_empty() {
                return then(token, (0..(token.position + 1) / self.shape.group).collect());
            }
            if scores.iter().any(|score| score.is_nan()) {
                return T::default();
            }
            let mut chosen: Vec<_> =
                best(&scores, self.shape.top_k).into_iter().map(|(number, _)| number as usize).collect();
            chosen.sort_unstable();
            then(token, chosen)
        })
    }

    /// The positions of some groups, and those of a token's unfinished one.
    pub fn positions(&self, token: &Token, groups: Vec<usize>) -> impl Iterator<Item = usize> {
        let (group, end) = (self.shape.group, token.position + 1);
        groups.into_iter().flat_map(move |number| number * group..(number + 1) * group).chain(end / group * group..end)
    }

    /// Empty for a token that sees all its groups.
    fn scores(&self, machine: &Machine, tokens: &[Token]) -> Vec<Vec<f32>> {
        let IndexerShape { group, top_k, .. } = self.shape;
        let to_score = |token: &Token| Some((token.position + 1) / group).filter(|&groups| groups > top_k).unwrap_or(0);
        let mut scores: Vec<_> = tokens.iter().map(|token| vec![0.0; to_score(token)]).collect();
        let tasks = tokens.iter().zip(&mut scores).flat_map(|(token, scores)| {
            (0..).step_by(GROUPS_PER_TASK).zip(scores.chunks_mut(GROUPS_PER_TASK)).map(move |task| (token, task))
        });
        machine.pool.for_each(
            tasks,
            |(token, (first, scores))| with_simd!(machine.isa, S => self.score::<S>(token, *first, scores)),
        );
        scores
    }

    /// Scores consecutive groups, from number `first`.
    #[inline(always)]
    fn score<S: Simd>(&self, token: &Token, first: usize, scores: &mut [f32]) {
        let IndexerShape { heads, dim, group, .. } = self.shape;
        let (queries, shift) = (&token.projected[self.queries..][..heads * dim], group.ilog2());
        let (mut tile, mut products, last) = (Tile::new(), vec![[0.0; PAGE_TOKENS]; heads], first + scores.len() - 1);
        for (first, scores) in (first..).step_by(PAGE_TOKENS).zip(scores.chunks_mut(PAGE_TOKENS)) {
            tile.score::<S>(
                queries,
                scores.len(),
                #[inline(always)]
                |i, key| {
                    let [now, soon] = [first + i, last.min(first + i + AHEAD)].map(|number| number << shift);
                    let at = |position: usize| self.keys + ((position % PAGE_TOKENS) >> shift) * dim;
                    self.part.prefetch(token.page(self.pages, soon), at(soon), dim);
                    self.part.load::<S>(token.page(self.pages, now), at(now), key);
                },
                &mut products,
            );
            for (head, products) in products.iter().enumerate() {
                let weight = self.weights.map_or(1.0, |column| token.projected[column + head]);
                for (score, &product) in scores.iter_mut().zip(products) {
                    *score += weight * if product < 0.0 { 0.0 } else { product };
                }
            }
        }
    }
}

/// Writes the partial result of each query head over some keys. A key's value lies `to_value` numbers after it.
#[inline(always)]
pub(super) fn attend<S: Simd>(queries: &[f32], dim: usize, (keys, to_value): (&[Row], usize), partials: &mut [f32]) {
    let (mut tile, mut scores) = (Tile::new(), vec![[0.0; PAGE_TOKENS]; queries.len() / dim]);
    partials.chunks_mut(partial_len(dim)).for_each(|partial| softmax::clear(partial, dim));
    for first in (0..keys.len()).step_by(PAGE_TOKENS) {
        let count = PAGE_TOKENS.min(keys.len() - first);
        tile.score::<S>(
            queries,
            count,
            #[inline(always)]
            |i, key| fetch::<S>(keys, first + i, 0, key),
            &mut scores,
        );
        for (scores, partial) in scores.iter_mut().zip(partials.chunks_exact_mut(partial_len(dim))) {
            softmax::weigh::<S>(scores, 0..count, partial, dim);
        }
        tile.blend::<S>(
            &scores,
            (count, dim),
            #[inline(always)]
            |i, value| fetch::<S>(keys, first + i, to_value, value),
            partials,
        );
    }
}

/// Loads numbers of a row, and starts on those of a later one.
#[inline(always)]
fn fetch<S: Simd>(rows: &[Row], row: usize, from: usize, into: &mut [f32]) {
    rows[(row + AHEAD).min(rows.len() - 1)].prefetch(from, into.len());
    rows[row].load::<S>(from, into);
}
