//! The vision tower, and conversations with pictures.

use redlite_backend::{Error, Grid, Placed, Reading, Span};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::{Oracle, narrow, widen};
use redlite_synth::{Architecture, Random, Spec, TowerSpec};

use super::fixtures::{MICRO, SMALL, hybrid, steady};
use super::suite::{Suite, USUAL_KV};
use crate::Result;
use crate::harness::{self, Conversation, noise, open, written};
use crate::parity::{Check, Stage};

fn qwen35(spec: Spec) -> Spec {
    Spec { architecture: Architecture::Qwen35Moe, ..spec }
}

pub fn tower(suite: &mut Suite) -> Result<()> {
    let tiny = TowerSpec::tiny(MICRO.hidden);
    // The published heads, and an inner width that is cut in two, with a rest of 16.
    let wide = TowerSpec { blocks: 1, width: 288, inner: 1552, kind: BlockType::Q8_0, ..tiny };
    // The largest picture has more patches than a backend takes at a time, and none has whole tiles of them.
    for (spec, [rows, columns]) in
        [(tiny, [19, 14]), (wide, [3, 11]), (TowerSpec { kind: BlockType::BF16, ..tiny }, [2, 1])]
    {
        let mut model = open(&qwen35(hybrid(MICRO)).draft())?.with_tower(written(&spec.draft())?.path())?;
        model.tower.iter_mut().for_each(|tower| tower.most_tokens = rows * columns);
        read(suite, &model, Grid { rows, columns })?;
    }
    Ok(())
}

fn read(suite: &mut Suite, model: &Model, grid: Grid) -> Result<()> {
    let (picture, hidden, ids) = (noise(grid), model.shape.hidden, [3, 1, 4]);
    let truth: Vec<_> = Oracle::new(model).see(&picture)?.chunks(hidden).map(<[_]>::to_vec).collect();
    suite.each(model, &USUAL_KV, |suite, backend| {
        let (before, mut whole) = (harness::logits(backend, model, &ids, 3)?, Reading::new(picture.clone()));
        backend.read_picture(&mut whole, &mut |_| true)?;
        let tokens = |reading: Reading| -> Vec<_> {
            reading.into_embeddings().unwrap_or_default().chunks(hidden).map(<[_]>::to_vec).collect()
        };
        let (found, bounds) = (tokens(whole), suite.bounds());
        suite.rows("embeddings", &found, &truth, [bounds.median, bounds.worst]);

        let mut paused = Reading::new(picture.clone());
        while paused.embeddings().is_none() {
            backend.read_picture(&mut paused, &mut |_| false)?;
            suite.same("a step beside a picture", &harness::logits(backend, model, &ids, 3)?, &before);
        }
        suite.same("a picture that was put aside", &tokens(paused), &found);

        let too_large = noise(Grid { rows: grid.rows + 1, ..grid });
        let is_refused =
            matches!(backend.read_picture(&mut Reading::new(too_large), &mut |_| true), Err(Error::Step(_)));
        suite.require(is_refused, || "a picture beyond the plan is read".into());
        suite.parity(model, backend, Check { stage: Stage::Tower, tokens: 1, ..Check::default() })
    })
}

pub fn places(suite: &mut Suite) -> Result<()> {
    places_of(suite, &qwen35(hybrid(steady(SMALL))))
}

/// Three pictures, two of them neighbours, in steps that start and end inside them, beside a conversation without any.
pub fn places_of(suite: &mut Suite, spec: &Spec) -> Result<()> {
    const TOKENS: usize = 100;
    let (model, mut random) = (open(&spec.draft())?, Random::new(5));
    let (oracle, tokens) = (Oracle::new(&model), random.tokens(TOKENS, model.shape.vocab));
    let pictures = [(3, 3, 7), (24, 2, 1), (50, 9, 3)].map(|(start, rows, columns)| {
        (start, Grid { rows, columns }, widen(&random.floats(rows * columns * model.shape.hidden, 1.0)))
    });
    let (truth, plain) = (oracle.logits_with(&tokens, &pictures)?, oracle.logits(&tokens)?);
    let embeddings = pictures.each_ref().map(|picture| narrow(&picture.2));
    let pictures = [0, 1, 2].map(|i| Placed { start: pictures[i].0, grid: pictures[i].1, embeddings: &embeddings[i] });
    suite.each(&model, &USUAL_KV, |suite, backend| {
        for lens in [&[1][..], &[2, 31, 5]] {
            let [mut other, mut seeing] = [Conversation::new(backend, TOKENS)?, Conversation::new(backend, TOKENS)?];
            let (mut found, most) = ([Vec::new(), Vec::new()], backend.plan().capacity.output_rows / 2);
            for len in lens.iter().cycle() {
                let fed = &tokens[seeing.position..TOKENS.min(seeing.position + most.min(*len))];
                if fed.is_empty() {
                    break;
                }
                let spans = [other.span(fed), Span { pictures: &pictures, ..seeing.span(fed) }];
                let mut rows =
                    harness::set_aside(backend, &model, &spans, &[model.blocks_of(1).start], &mut |_| Ok(()))?;
                found[1].extend(rows.split_off(fed.len()));
                found[0].extend(rows);
                [&mut other, &mut seeing].into_iter().for_each(|conversation| conversation.advance(fed));
            }
            suite.outputs("text beside pictures", &found[0], &plain);
            suite.outputs("pictures and the text after them", &found[1], &truth);
            [other, seeing].into_iter().for_each(|conversation| conversation.free(backend));
        }
        Ok(())
    })
}
