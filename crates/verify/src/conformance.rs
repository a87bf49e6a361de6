//! Checks of what a backend does beyond a plain step, on small random models. `selftest` runs them on every backend,
//! and a backend's own tests can run them in each of its configurations.

mod batches;
mod pressure;

use redlite_backend::{Backend, Branches, KvType, Options, PAGE_TOKENS, PageId, Span, StateId};
use redlite_engine::Layout;
use redlite_gguf::BlockType;
use redlite_model::{ControlVector, Model};
use redlite_oracle::{Oracle, round_to_8_bits, widen};
use redlite_synth::{Draft, Mix, Random, Size, Spec, TempModel};

use crate::parity::{Check, Difference, Limit, Stage};
use crate::{Error, Result};

/// Kernels differ for one token, a few, and a prompt. The last is no multiple of any tile.
pub(crate) const BATCHES: [usize; 3] = [1, 3, 37];
/// The longest batch then crosses from one page of keys to the next.
pub(crate) const POSITION: usize = 50;
/// Enough pages that a backend divides them among its workers.
const DEEP_POSITION: usize = 450;
/// The longest context of any supported model.
const LONGEST_CONTEXT: usize = 262_144;
/// A device may replay a step from its second or third coming.
const ROUNDS: usize = 4;

/// What was found right, or what was found wrong.
pub type Finding = std::result::Result<String, String>;

/// Loads the backend under test. [`KvType::F32`] asks for exact arithmetic; [`options`] does the translation.
pub type Load<'a> = &'a dyn Fn(&Model, KvType) -> Result<Box<dyn Backend>>;

/// `base`, with the arithmetic that a [`Load`] is asked for, and the model's whole context.
pub fn options(model: &Model, kv: KvType, base: Options) -> Options {
    Options { exact: kv == KvType::F32, kv8: kv == KvType::Q8, context: Some(model.shape.context), ..base }
}

/// What is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// [`Backend::steer`].
    Steering,
    /// [`Backend::join`], and steps of the MTP head between those of the model.
    Mtp,
    /// [`KvType::Q8`].
    Kv8,
    /// Attention at the end of 262,144 tokens, with each type of page. It takes some seconds.
    FarPosition,
    /// A step that is set aside after each layer, while others run, gives the bits of an unbroken one.
    SetAside,
    /// One conversation's NaN reaches no other, in its step or later.
    Isolation,
    /// [`Backend::limit_memory`] and [`Backend::forget_experts`], for a backend that keeps experts in host memory.
    Pressure,
}

impl Feature {
    /// Checks a backend.
    pub fn check(self, load: Load) -> Result<Finding> {
        let mut tally = Tally::default();
        match self {
            Self::Steering => steering(load, &mut tally),
            Self::Mtp => mtp(load, &mut tally),
            Self::Kv8 => kv8(load, &mut tally),
            Self::FarPosition => far_position(load, &mut tally),
            Self::SetAside => batches::set_aside(load, &mut tally),
            Self::Isolation => batches::isolation(load, &mut tally),
            Self::Pressure => pressure::check(load, &mut tally),
        }?;
        Ok(tally.finding())
    }
}

/// Comparisons with the oracle, and the first that failed.
#[derive(Default)]
pub(crate) struct Tally {
    device: String,
    count: usize,
    worst: Difference,
    failure: Option<String>,
}

impl Tally {
    /// Runs a parity check with a step of each size.
    pub fn parity(&mut self, model: &Model, backend: &mut dyn Backend, check: Check) -> Result<()> {
        BATCHES.into_iter().try_for_each(|tokens| self.one(model, backend, Check { tokens, ..check.clone() }))
    }

    fn one(&mut self, model: &Model, backend: &mut dyn Backend, check: Check) -> Result<()> {
        self.device.clone_from(&backend.plan().device);
        let report = check.run(model, backend)?;
        if let Some(row) = report.failure() {
            let kind = row.layer.map_or(model.head.kind, |layer| model.layers[layer].moe.routed.gate.kind);
            let (stage, error, note) = (check.stage.name(), row.difference.norm_rel, row.note.as_deref().unwrap_or(""));
            let place = format!("{} {stage}, {} ({kind}), {} tokens", model.architecture, row.title(), check.tokens);
            self.failure.get_or_insert(format!("{place}: relative error {error:.1e} {note}"));
        }
        (self.worst, self.count) = (self.worst.max(report.worst()), self.count + report.rows.len());
        Ok(())
    }

    /// Runs the check that a GPU gets before it is first used, with the limits for any backend's rounding.
    pub fn first_run(&mut self, model: &Model, backend: &mut dyn Backend, kv: KvType) -> Result<()> {
        if let redlite_trial::Finding::Differs(reason) = redlite_trial::compare(model, backend, kv, true)? {
            self.failure.get_or_insert(reason);
        }
        Ok(())
    }

    /// Compares by the norm of the error.
    fn compare(&mut self, what: &str, found: &[f32], truth: &[f64], limit: f64) {
        let difference = Difference::between(&widen(found), truth);
        if difference.norm_rel > limit {
            self.failure.get_or_insert(format!("{what}: relative error {:.1e}", difference.norm_rel));
        }
        (self.worst, self.count) = (self.worst.max(difference), self.count + 1);
    }

    pub fn finding(self) -> Finding {
        let Self { device, count, worst, failure } = self;
        match failure {
            Some(failure) => Err(format!("{device}: {failure}")),
            None => Ok(format!(
                "{device}: {count} comparisons with the oracle, relative error up to {:.1e}",
                worst.norm_rel
            )),
        }
    }
}

pub(crate) fn written(draft: &Draft) -> Result<TempModel> {
    draft.try_temp().map_err(Error::Temporary)
}

/// An open model outlives its file's name.
fn open(spec: &Spec) -> Result<Model> {
    Ok(Model::open(written(&spec.draft())?.path())?)
}

fn small(size: Size) -> Spec {
    Spec { size: Size { context: 512, ..size }, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }
}

fn at(stage: Stage, position: usize, kv: KvType) -> Check {
    Check { stage, position, fast: kv != KvType::F32, ..Check::default() }
}

fn steering(load: Load, tally: &mut Tally) -> Result<()> {
    // Granite scales its branches, but not the directions.
    for spec in [small(Size { layers: 4, ..Size::MICRO }), Spec { size: small(Size::MICRO).size, ..Spec::granitemoe() }]
    {
        let file = written(&spec.control_vector())?;
        let model = open(&spec)?.steered(&ControlVector { scale: -1.5, ..ControlVector::new(file.path()) })?;
        for kv in [KvType::F32, KvType::F16] {
            let mut backend = load(&model, kv)?;
            for stage in [Stage::Block, Stage::Stack] {
                tally.parity(&model, backend.as_mut(), at(stage, POSITION, kv))?;
            }
            if kv == KvType::F32 {
                unobserved_steps(&model, backend.as_mut(), tally)?;
            }
        }
    }
    Ok(())
}

fn mtp(load: Load, tally: &mut Tally) -> Result<()> {
    let spec = Spec { types: vec![("eh_proj", BlockType::Q4_K)], ..small(Size { hidden: 256, ..Size::MICRO }) };
    let model = open(&spec)?.with_mtp(Some(written(&spec.mtp_file())?.path()))?;
    for kv in [KvType::F32, KvType::F16] {
        let mut backend = load(&model, kv)?;
        for stage in [Stage::Mtp, Stage::Mixer, Stage::Stack] {
            tally.parity(&model, backend.as_mut(), at(stage, POSITION, kv))?;
        }
        if kv == KvType::F32 {
            unobserved_steps(&model, backend.as_mut(), tally)?;
        }
    }
    Ok(())
}

/// Runs two conversations as the engine would, with nothing read inside a step: a step of the model and then, if there
/// is one, a step of the MTP head, of the same shape. The backend's arithmetic must be exact.
fn unobserved_steps(model: &Model, backend: &mut dyn Backend, tally: &mut Tally) -> Result<()> {
    let (oracle, limit) = (Oracle::new(model), Limit::of(true, false).value());
    let mut conversations: Vec<(Vec<u32>, StateId, [PageId; 1], _)> = Vec::new();
    for each in [1, 2] {
        let tokens = Random::new(each as u64).tokens(each * ROUNDS, model.shape.vocab);
        let drafts = if model.mtp.is_some() { oracle.mtp_logits(&tokens, tokens.len())? } else { Vec::new() };
        let truth = [oracle.logits(&tokens)?, drafts];
        conversations.push((tokens, backend.new_state()?, [backend.new_page()?], truth));
    }
    let width = model.shape.hidden;
    let mut carried = vec![0.0; 2 * width];
    for round in 0..ROUNDS {
        let spans = conversations.iter().map(|(tokens, state, pages, _)| {
            let each = tokens.len() / ROUNDS;
            let position = round * each;
            Span { tokens: &tokens[position..][..each], position, state: *state, pages, snapshots: &[], outputs: 1 }
        });
        let spans: Vec<_> = spans.collect();
        let mut compare = |backend: &mut dyn Backend, side: usize| {
            backend.finish()?;
            for (row, (span, (.., truth))) in spans.iter().zip(&conversations).enumerate() {
                let what = format!("{} logits in step {round}", ["the model's", "the MTP head's"][side]);
                tally.compare(&what, backend.logits(row)?, &truth[side][span.position + span.tokens.len() - 1], limit);
            }
            Result::Ok(())
        };
        Layout::from(model).forward(backend, &spans, |_| Ok(()))?;
        compare(backend, 0)?;
        if model.mtp.is_none() {
            continue;
        }
        let hidden = oracle.mtp_previous(&widen(&backend.read_hidden()?))?;
        let hidden = redlite_oracle::narrow(&hidden);
        let previous = [&carried[..], &hidden[width..2 * width]].concat();
        carried = [&hidden[..width], &hidden[2 * width..]].concat();
        backend.begin(&spans)?;
        backend.join(&previous)?;
        backend.attention(model.depth())?;
        // Every other step only leaves its keys and values.
        if round % 2 == 0 {
            backend.finish()?;
            continue;
        }
        backend.route(model.depth())?;
        backend.experts(model.depth(), Branches::Both)?;
        backend.head()?;
        compare(backend, 1)?;
    }
    Ok(())
}

fn kv8(load: Load, tally: &mut Tally) -> Result<()> {
    // The heads of the 80B, of Qwen3-30B and of Granite.
    for (heads, kv_heads, head_dim) in [(8, 1, 256), (4, 2, 128), (4, 2, 64)] {
        let model = open(&small(Size { layers: 4, heads, kv_heads, head_dim, ..Size::MICRO }))?;
        let mut backend = load(&model, KvType::Q8)?;
        for position in [POSITION, DEEP_POSITION] {
            let check = Check { layer: Some(3), ..at(Stage::Mixer, position, KvType::Q8) };
            tally.parity(&model, backend.as_mut(), check)?;
        }

        // Blocks of very different sizes, so that a scale that is shared too widely or misplaced shows.
        let len = model.attention_layers() * 2 * PAGE_TOKENS * model.shape.attention.kv_width();
        let mut random = Random::new(1);
        let mut block = |_| {
            let spread = [0.0, 0.25, 1.0, 16.0][random.below(4)];
            random.floats(KvType::BLOCK, spread)
        };
        let values: Vec<_> = (0..len / KvType::BLOCK).flat_map(&mut block).collect();
        let pages = [backend.new_page()?, backend.new_page()?];
        backend.write_page(pages[0], &values)?;
        backend.copy_page(pages[0], pages[1])?;
        let held = backend.read_page(pages[1])?;
        // Dividing by the scale before it is rounded moves about one number in a hundred by a step.
        tally.compare("a page in 8 bits", &held, &round_to_8_bits(&widen(&values)), 1.5e-3);
        backend.write_page(pages[0], &held)?;
        tally.compare("a page that was read and written back", &backend.read_page(pages[0])?, &widen(&held), 0.0);
    }
    Ok(())
}

fn far_position(load: Load, tally: &mut Tally) -> Result<()> {
    let mut spec = small(Size { head_dim: 64, ..Size::MICRO });
    spec.size.context = LONGEST_CONTEXT;
    let model = open(&spec)?;
    for (kv, tokens) in [(KvType::F32, 2), (KvType::F16, 1), (KvType::Q8, 1), (KvType::Q8, 9)] {
        let check = Check { layer: Some(1), tokens, ..at(Stage::Mixer, LONGEST_CONTEXT - tokens, kv) };
        tally.one(&model, load(&model, kv)?.as_mut(), check)?;
    }
    Ok(())
}
