//! Steps of several conversations that are interrupted, or of which one goes wrong.

use redlite_backend::{Backend, Branches, Draw, KvType, PAGE_TOKENS, PageId, Snapshot, Span, StateId};
use redlite_model::{ControlVector, Model};
use redlite_oracle::widen;
use redlite_synth::{Random, Size};

use super::{Load, Tally, open, small, written};
use crate::Result;

/// Tokens of each conversation: decoding, a few, and more than a GPU runs ahead of.
const LENGTHS: [[usize; 3]; 3] = [[1, 1, 1], [3, 2, 3], [20, 9, 131]];

struct Conversation {
    tokens: Vec<u32>,
    state: StateId,
    snapshot: [Snapshot; 1],
    pages: Vec<PageId>,
}

/// The first step of some conversations.
struct Batch(Vec<Conversation>);

impl Batch {
    fn new(model: &Model, backend: &mut dyn Backend, lengths: &[usize]) -> Result<Self> {
        let start = |&len: &usize| {
            Ok(Conversation {
                tokens: Random::new(len as u64).tokens(len, model.shape.vocab),
                state: backend.new_state()?,
                snapshot: [Snapshot { after: len.div_ceil(2), into: backend.new_state()? }],
                pages: (0..len.div_ceil(PAGE_TOKENS))
                    .map(|_| backend.new_page())
                    .collect::<redlite_backend::Result<_>>()?,
            })
        };
        lengths.iter().map(start).collect::<Result<_>>().map(Self)
    }

    fn begin(&self, backend: &mut dyn Backend) -> Result<()> {
        let spans = self.0.iter().map(|Conversation { tokens, state, snapshot, pages }| Span {
            tokens,
            position: 0,
            state: *state,
            pages,
            snapshots: snapshot,
            outputs: 1,
        });
        Ok(backend.begin(&spans.collect::<Vec<_>>())?)
    }

    /// Ends the step and the conversations, and gives the logits, state and snapshot of each.
    fn end(self, backend: &mut dyn Backend) -> Result<Vec<Vec<f32>>> {
        backend.head()?;
        backend.finish()?;
        let logits = (0..self.0.len()).map(|row| Ok(backend.logits(row)?.to_vec()));
        let mut results = logits.collect::<Result<Vec<_>>>()?;
        for (conversation, result) in self.0.into_iter().zip(&mut results) {
            for state in [conversation.state, conversation.snapshot[0].into] {
                result.extend(backend.read_state(state)?);
                backend.free_state(state);
            }
            conversation.pages.into_iter().for_each(|page| backend.free_page(page));
        }
        Ok(results)
    }
}

fn layer(model: &Model, backend: &mut dyn Backend, layer: usize) -> Result<()> {
    if model.layers[layer].is_recurrent() { backend.delta_net(layer) } else { backend.attention(layer) }?;
    backend.route(layer)?;
    backend.experts(layer, Branches::Both)?;
    Ok(model.layers[layer].steering.iter().try_for_each(|direction| backend.steer(layer, direction))?)
}

/// A whole step, whose residual stream `edit` may change first.
fn whole(
    model: &Model,
    backend: &mut dyn Backend,
    lengths: &[usize],
    edit: impl Fn(&mut [f32]),
) -> Result<Vec<Vec<f32>>> {
    let batch = Batch::new(model, backend, lengths)?;
    batch.begin(backend)?;
    let mut hidden = backend.read_hidden()?;
    edit(&mut hidden);
    backend.write_hidden(&hidden)?;
    (0..model.depth()).try_for_each(|number| layer(model, backend, number))?;
    batch.end(backend)
}

pub fn set_aside(load: Load, tally: &mut Tally) -> Result<()> {
    let spec = small(Size { layers: 4, ..Size::MICRO });
    let mut model = open(&spec)?.steered(&ControlVector::new(written(&spec.control_vector())?.path()))?;
    // Without steering, a layer's last kernel may do part of the next one's work.
    model.layers[1].steering = None;
    for kv in [KvType::F32, KvType::F16] {
        let backend = &mut *load(&model, kv)?;
        for lengths in LENGTHS {
            let (truth, batch) = (whole(&model, backend, &lengths, |_| ())?, Batch::new(&model, backend, &lengths)?);
            batch.begin(backend)?;
            for number in 0..model.depth() {
                layer(&model, backend, number)?;
                let hidden = backend.read_hidden()?;
                backend.finish()?;
                whole(&model, backend, &[[1, 12][number % 2]], |_| ())?;
                batch.begin(backend)?;
                backend.write_hidden(&hidden)?;
            }
            let what = format!("a step of {lengths:?} that was set aside");
            tally.compare(&what, &batch.end(backend)?.concat(), &widen(&truth.concat()), 0.0);
        }
    }
    Ok(())
}

pub fn isolation(load: Load, tally: &mut Tally) -> Result<()> {
    // Rows that end inside a tile, and heads that flash attention takes.
    let model = open(&small(Size { layers: 4, hidden: 96, head_dim: 64, ..Size::MICRO }))?;
    for kv in [KvType::F32, KvType::F16, KvType::Q8] {
        let backend = &mut *load(&model, kv)?;
        let shortest = whole(&model, backend, &LENGTHS[0], |_| ())?;
        for lengths in LENGTHS {
            let truth = whole(&model, backend, &lengths, |_| ())?;
            let [start, len] = [lengths[0], lengths[1]].map(|tokens| tokens * model.shape.hidden);
            let found = whole(&model, backend, &lengths, |hidden| hidden[start..][..len].fill(f32::NAN))?;
            for row in [0, 2] {
                tally.compare(&format!("{lengths:?} beside a NaN"), &found[row], &widen(&truth[row]), 0.0);
            }
            let drawn = [0, 1, 2].map(|row| backend.sample(&[Draw { row, ..Draw::GREEDY }]));
            if !matches!(drawn, [Ok(_), Err(redlite_backend::Error::NotANumber), Ok(_)]) {
                tally.failure.get_or_insert(format!("{lengths:?} with a NaN in the second gave {drawn:?}"));
            }
            // Later conversations get the spoiled pages.
            for (lengths, truth) in [(LENGTHS[0], &shortest), (lengths, &truth)] {
                let later = whole(&model, backend, &lengths, |_| ())?.concat();
                tally.compare(&format!("{lengths:?} after a NaN"), &later, &widen(&truth.concat()), 0.0);
            }
        }
    }
    Ok(())
}
