//! Offline checks of this binary on this machine, on small random models.

use std::fs;

use redlite_backend::KvType;
use redlite_engine::Resources;
use redlite_experts::{ReadMode, Store};
use redlite_gguf::{BlockType, Fault, Header};
use redlite_model::Model;
use redlite_synth::{Architecture, Layout, Mix, Size, Spec, TempModel};
use serde::Serialize;

use crate::conformance::{self, Feature, Finding, POSITION, Tally};
use crate::parity::{Check, Stage};
use crate::{Error, Result};

/// How one check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Status {
    Pass,
    /// A backend of this build has no device here.
    Skip,
    Fail,
}

/// One check.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Outcome {
    pub name: String,
    pub status: Status,
    pub detail: String,
}

/// Runs every check. A backend that `resources` names must be able to run; without one, every backend present is
/// checked.
pub fn run(resources: &Resources) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let mut report = |name: String, finding: Result<Finding>| {
        use redlite_backend::Error::Unavailable;
        let (status, detail) = match finding {
            Ok(Ok(detail)) => (Status::Pass, detail),
            Ok(Err(detail)) => (Status::Fail, detail),
            Err(Error::Engine(redlite_engine::Error::Backend(error)))
                if resources.backend.is_none() && matches!(*error, Unavailable { .. }) =>
            {
                (Status::Skip, error.to_string())
            }
            Err(error) => (Status::Fail, error.to_string()),
        };
        outcomes.push(Outcome { name, status, detail });
        status
    };
    report("parser".into(), parser());
    report("layer classifier".into(), classifier());
    report("expert cache".into(), cache());
    let models = match kernel_models().iter().map(written).collect::<Result<Vec<_>>>() {
        Ok(models) => models,
        Err(error) => {
            report("kernels".into(), Err(error));
            return outcomes;
        }
    };
    let backends = resources.backend.as_deref().map_or_else(|| redlite_engine::backend_names().collect(), |b| vec![b]);
    'backends: for backend in backends {
        for (exact, mode) in [(true, "exact"), (false, "default")] {
            let real = if resources.backend.is_some() { Ok(()) } else { redlite_engine::check_real_device(backend) };
            let resources = Resources { backend: Some(backend.into()), exact, ..resources.clone() };
            let finding = real.map_err(Error::from).and_then(|()| kernels(&models, &resources));
            if report(format!("{backend} kernels, {mode}"), finding) == Status::Skip {
                continue 'backends;
            }
        }
        let load = |model: &Model, kv| {
            let (exact, kv8) = (kv == KvType::F32, kv == KvType::Q8);
            let resources = Resources { backend: Some(backend.into()), exact, kv8, ..resources.clone() };
            Ok(redlite_engine::load_unchecked(model, &resources, 1, &|_, _| ())?)
        };
        for (feature, name) in [(Feature::Steering, "steering"), (Feature::Mtp, "MTP head"), (Feature::Kv8, "8-bit KV")]
        {
            report(format!("{backend} {name}"), feature.check(&load));
        }
    }
    outcomes
}

fn written(spec: &Spec) -> Result<TempModel> {
    conformance::written(&spec.draft())
}

fn verdict(found_right: &str, claims: &[(bool, &str)]) -> Result<Finding> {
    Ok(claims.iter().find(|claim| !claim.0).map_or(Ok(found_right.into()), |claim| Err(claim.1.into())))
}

fn parser() -> Result<Finding> {
    let spec = Spec { size: Size::MICRO, layout: Layout { shards: 2, ..Layout::default() }, ..Spec::qwen3next() };
    let (draft, files) = (spec.draft(), written(&spec)?);
    let file = redlite_gguf::Gguf::open(&files.shards()[1])?;
    let mut same = file.tensors().len() == draft.tensors.len();
    for (found, expected) in file.tensors().iter().zip(&draft.tensors) {
        let mut data = vec![0; found.extent.len];
        file.read(found.extent, &mut data)?;
        same &= (&found.name, found.kind, &found.shape, &data)
            == (&expected.name, expected.kind, &expected.shape, &expected.data);
    }
    let bytes = fs::read(files.path()).map_err(Error::Temporary)?;
    let parse = |bytes: &[u8]| Header::parse(bytes, bytes.len() as u64);
    let is_cut = |len: usize| matches!(parse(&bytes[..len]), Err(Fault::Truncated(_)));
    verdict(
        "a split file reads back; cut and foreign files are refused",
        &[
            (same, "tensors read back differently"),
            ([30, 3000, bytes.len() / 2].into_iter().all(is_cut), "a truncated file was accepted"),
            (matches!(parse(&bytes[1..]), Err(Fault::NotGguf(_))), "a file that is no GGUF was accepted"),
        ],
    )
}

fn classifier() -> Result<Finding> {
    let mut draft = Spec { size: Size { layers: 4, attention_every: 3, ..Size::MICRO }, ..Spec::qwen3next() }.draft();
    draft.set("full_attention_interval", 4u32);
    let open =
        |draft: &redlite_synth::Draft| draft.try_temp().map(|file| Model::open(file.path())).map_err(Error::Temporary);
    let kinds: Vec<_> = open(&draft)??.layers.iter().map(|layer| layer.is_recurrent()).collect();
    draft.tensor("blk.2.attn_q_norm.weight").name = "blk.2.ssm_norm.weight".into();
    let names_the_layer = open(&draft)?.is_err_and(|error| error.to_string().contains("layer 2 mixes"));
    verdict(
        "layers are known by their tensors; a mixed one is refused",
        &[
            (kinds == [true, true, false, true], "a layer was given the wrong kind"),
            (names_the_layer, "a mixed layer was not named"),
        ],
    )
}

/// Two slots, through a hit and a miss whose read fails, then the same with the file restored.
fn cache() -> Result<Finding> {
    let file = written(&Spec { size: Size { layers: 1, top_k: 2, ..Size::MICRO }, ..Spec::qwen3next() })?;
    let (model, bytes) = (Model::open(file.path())?, fs::read(file.path()).map_err(Error::Temporary)?);
    let least = redlite_experts::Layout::new(&model).least_bytes();
    let store = Store::new(&model, least, ReadMode::Uncached).map_err(Error::Temporary)?;
    let stored = |expert: u32| {
        let extents = model.layers[0].moe.routed.tensors().map(|tensor| tensor.extent(expert as usize));
        extents.map(|extent| &bytes[extent.offset as usize..][..extent.len])
    };
    let fetches = |experts: &[u32]| {
        let ready = store.fetch(0, experts).and_then(|fetch| fetch.wait().ok());
        ready.is_some_and(|ready| ready.experts().filter(|(e, found)| *found == stored(*e)).count() == experts.len())
    };
    let counts = || (store.counters().hits, store.counters().misses);

    let filled = fetches(&[0, 1]);
    fs::write(file.path(), []).map_err(Error::Temporary)?;
    let (failed, counted) = (!fetches(&[0, 2]), counts());
    let held = [0, 1, 2].map(|expert| store.holds(0, expert));
    fs::write(file.path(), &bytes).map_err(Error::Temporary)?;
    verdict(
        "a failed read publishes and counts nothing; a commit does both",
        &[
            (filled, "experts read back differently"),
            (failed && counted == (0, 2), "a failed read was counted"),
            (held == [true, false, false], "a failed read left its slot findable"),
            (fetches(&[0, 2]) && counts() == (1, 3), "the cache did not recover from a failed read"),
        ],
    )
}

/// A layer of each block type; the 80B's head sizes; Qwen3.5's order of heads; Granite.
fn kernel_models() -> [Spec; 4] {
    let narrow = Size { experts: 4, key_heads: 2, value_heads: 4, ..Size::TINY };
    let each_type = Size { layers: BlockType::ALL.len(), ..narrow };
    let qwen = Size { layers: 2, attention_every: 2, heads: 8, kv_heads: 1, head_dim: 256, state_dim: 128, ..narrow };
    [
        Spec { size: each_type, mix: Mix::ByLayer, ..Spec::qwen3next() },
        Spec { size: Size { experts: 32, top_k: 10, ..qwen }, ..Spec::qwen3next() },
        Spec {
            architecture: Architecture::Qwen35Moe,
            size: Size { key_heads: 2, value_heads: 6, ..Size::MICRO },
            ..Spec::qwen3next()
        },
        Spec::granitemoe(),
    ]
}

fn kernels(models: &[TempModel], resources: &Resources) -> Result<Finding> {
    let mut tally = Tally::default();
    for (number, file) in models.iter().enumerate() {
        let model = Model::open(file.path())?;
        let mut backend = redlite_engine::load_unchecked(&model, resources, 1, &|_, _| ())?;
        for &stage in if number == 0 { &[Stage::Block][..] } else { &[Stage::Mixer, Stage::Stack] } {
            let check = Check { stage, position: POSITION, fast: !resources.exact, ..Check::default() };
            tally.parity(&model, backend.as_mut(), check)?;
        }
        if number == 1 {
            tally.first_run(&model, backend.as_mut(), KvType::new(resources.exact, resources.kv8))?;
        }
    }
    Ok(tally.finding())
}
