//! Snapshots, transfers of states and pages, and limits on memory.

use redlite_backend::{Backend, KvType, PAGE_TOKENS, Snapshot, Span};
use redlite_model::Model;
use redlite_oracle::{Oracle, State, narrow};
use redlite_synth::{Random, Size, Spec};
use redlite_trial::transfer;

use super::fixtures::{MICRO, SMALL, hybrid, steady, uneven};
use super::suite::{EVERY_KV, Suite, USUAL_KV};
use crate::Result;
use crate::harness::{self, Conversation, Rows, open};

/// The oracle's way through some tokens.
struct Truth {
    tokens: Vec<u32>,
    logits: Vec<Vec<f64>>,
    /// After each token, as backends transfer it.
    states: Vec<Vec<f64>>,
    first_page: Vec<f64>,
}

impl Truth {
    fn new(model: &Model, len: usize) -> Result<Self> {
        let tokens = Random::new(5).tokens(len, model.shape.vocab);
        let (mut state, (mut logits, mut states, mut first_page)) = (State::new(model), (vec![], vec![], vec![]));
        for &token in &tokens {
            logits.push(Oracle::new(model).step(token, &mut state)?);
            let mut numbers = Vec::new();
            for (block, kept) in model.blocks.iter().zip(&state.blocks) {
                numbers.extend(transfer::in_state(&block.op, kept).concat());
                if logits.len() == PAGE_TOKENS {
                    first_page
                        .extend(transfer::in_pages(&block.op, kept).into_iter().flat_map(|(_, all)| all.into_owned()));
                }
            }
            states.push(numbers);
        }
        Ok(Self { tokens, logits, states, first_page })
    }

    /// A conversation goes on as the oracle does.
    fn follows(&self, suite: &mut Suite, what: &str, found: &Rows, position: usize) {
        suite.outputs(what, found, &self.logits[position..][..found.len()]);
    }
}

pub fn snapshots(suite: &mut Suite) -> Result<()> {
    snapshots_of(suite, &hybrid(steady(Size { state_dim: 64, ..SMALL })))
}

pub fn snapshots_of(suite: &mut Suite, spec: &Spec) -> Result<()> {
    const START: usize = 4;
    let model = open(&spec.draft())?;
    let truth = Truth::new(&model, 310)?;
    suite.each(&model, &USUAL_KV, |suite, backend| {
        // A draft is checked with a snapshot after each token. A prompt's lie at the ends of chunks, and inside them.
        for places in [&[1, 2, 3, 4, 5][..], &[1, 2, 19, 66], &[64, 256, 257, 300]] {
            let len = places[places.len() - 1];
            let (mut conversation, other) =
                (Conversation::new(backend, START + len + 4)?, Conversation::new(backend, 2)?);
            conversation.feed(backend, &model, &truth.tokens[..START], START)?;
            let snapshots = places.iter().map(|&after| Ok(Snapshot { after, into: backend.new_state()? }));
            let snapshots: Vec<_> = snapshots.collect::<Result<_>>()?;
            let span = Span { snapshots: &snapshots, outputs: 0, ..conversation.span(&truth.tokens[START..][..len]) };
            harness::step(backend, &model, &[other.span(&[1, 2]), span])?;
            // Each overwrites the keys and values that follow it, so the last goes first.
            for &Snapshot { after, into } in snapshots.iter().rev() {
                let (what, position) = (format!("a snapshot after {after} of {len}"), START + after);
                suite.outputs(&what, &[backend.read_state(into)?], &truth.states[position - 1..position]);
                backend.free_state(std::mem::replace(&mut conversation.state, into));
                conversation.hold(&truth.tokens[..position]);
                let found = conversation.feed(backend, &model, &truth.tokens[position..][..4], 1 + after % 2)?;
                truth.follows(suite, &format!("going on from {what}"), &found, position);
            }
            [conversation, other].into_iter().for_each(|conversation| conversation.free(backend));
        }
        // A backend may put off writing a state while it decodes.
        for count in 1..=6 {
            let (what, mut conversation) = (format!("{count} decoded tokens"), Conversation::new(backend, 10)?);
            conversation.feed(backend, &model, &truth.tokens[..count], 1)?;
            suite.outputs(&what, &[backend.read_state(conversation.state)?], &truth.states[count - 1..count]);
            truth.follows(suite, &what, &conversation.feed(backend, &model, &truth.tokens[count..10], 3)?, count);
            conversation.free(backend);
        }
        Ok(())
    })
}

pub fn transfers(suite: &mut Suite) -> Result<()> {
    // Qwen3's state is empty.
    let specs = [hybrid(steady(SMALL)), Spec { size: Size { layers: 3, ..SMALL }, ..Spec::qwen3() }].map(uneven);
    specs.iter().try_for_each(|spec| transfers_of(suite, spec))
}

pub fn transfers_of(suite: &mut Suite, spec: &Spec) -> Result<()> {
    let model = open(&spec.draft())?;
    let truth = Truth::new(&model, PAGE_TOKENS + 3)?;
    suite.each(&model, &EVERY_KV, |suite, backend| transfer(suite, &model, backend, &truth))
}

fn transfer(suite: &mut Suite, model: &Model, backend: &mut dyn Backend, truth: &Truth) -> Result<()> {
    let ((history, next), room) = (truth.tokens.split_at(PAGE_TOKENS), truth.tokens.len());
    let mut first = Conversation::new(backend, room)?;
    first.feed(backend, model, history, 32)?;
    let mut after_history = || {
        Result::Ok(Conversation { position: PAGE_TOKENS, before: first.before, ..Conversation::new(backend, room)? })
    };
    let (mut copied, mut reloaded, mut foreign) = (after_history()?, after_history()?, after_history()?);
    for copy in [&copied, &reloaded] {
        backend.copy_state(first.state, copy.state)?;
        backend.copy_page(first.pages[0], copy.pages[0])?;
    }
    reloaded.reload(backend)?;
    // The bounds are not made for keys and values in 8 bits.
    if suite.kv != KvType::Q8 {
        let kept = [truth.states[PAGE_TOKENS - 1].clone(), truth.first_page.clone()];
        suite.outputs("a state", &[backend.read_state(first.state)?], &kept[..1]);
        suite.outputs("a page", &[backend.read_page(first.pages[0])?], &kept[1..]);
        backend.write_state(foreign.state, &narrow(&kept[0]))?;
        backend.write_page(foreign.pages[0], &narrow(&kept[1]))?;
        truth.follows(suite, "going on from the oracle's state", &foreign.feed(backend, model, next, 2)?, PAGE_TOKENS);
    }
    let expected = first.feed(backend, model, next, 1)?;
    suite.same("going on from a copy", &copied.feed(backend, model, next, 1)?, &expected);
    suite.same("going on from what was read and written back", &reloaded.feed(backend, model, next, 1)?, &expected);

    first.free(backend);
    let state = backend.new_state()?;
    let is_blank = backend.read_state(state)?.iter().all(|&number| number == 0.0);
    suite.require(is_blank, || "a new state is not zeros".into());
    Ok(())
}

/// Of a prompt that uses most experts, and of some tokens after it.
fn busy_logits(model: &Model, backend: &mut dyn Backend) -> Result<Rows> {
    let tokens = Random::new(5).tokens(120, model.shape.vocab);
    let conversation = Conversation::new(backend, tokens.len())?;
    let prompt = harness::step(backend, model, &[Span { outputs: 1, ..conversation.span(&tokens) }])?;
    conversation.free(backend);
    Ok([prompt, harness::logits(backend, model, &tokens[..8], 1)?].concat())
}

pub fn pressure(suite: &mut Suite) -> Result<()> {
    let model = open(&hybrid(Size { layers: 6, hidden: 128, experts: 32, expert_width: 512, ..MICRO }).draft())?;
    suite.each(&model, &[KvType::F32], |suite, backend| {
        // A backend may hold conversations in larger pieces, of which this keeps one.
        backend.new_page()?;
        let (truth, full) = (busy_logits(&model, backend)?, backend.held());
        let (rest, mut held) = (full.total() - full.experts, Vec::new());
        for limit in [rest + full.experts / 4 * 3, rest + full.experts / 3, 0, rest + full.experts / 2, u64::MAX] {
            backend.limit_memory(limit)?;
            let at_once = backend.held().total();
            suite.same(&format!("a limit of {limit}"), &busy_logits(&model, backend)?, &truth);
            held.push(backend.held().experts);
            // The least cache is a small part of these experts.
            let is_within = at_once <= limit.max(rest + full.experts / 4);
            suite.require(is_within, || format!("{at_once} bytes are held under a limit of {limit}"));
        }
        let grew_back = 0 < full.experts && held[2] < held[3] && held[3] < held[4] && held[4] > full.experts / 10 * 9;
        suite.require(grew_back, || format!("from {} bytes of experts, the cache went through {held:?}", full.experts));
        backend.forget_experts()?;
        let forgot = !backend.cached_experts()?.contains(&true) || backend.held().experts != held[4];
        suite.require(forgot, || "experts that were read after loading were not forgotten".into());
        suite.same("experts that were forgotten", &busy_logits(&model, backend)?, &truth);
        Ok(())
    })
}
