//! Offline checks of this binary on this machine, on small random models.

use std::fs;

use redlite_backend::{Inspect, KvType};
use redlite_experts::{ReadMode, Store};
use redlite_gguf::{BlockType, Fault, Header};
use redlite_model::{Model, Op};
use redlite_synth::{Architecture, Mix, Size, Spec, TempModel, TensorLayout, Yarn};
use serde::Serialize;

use crate::conformance::suite::{EVERY_KV, POSITION, Suite};
use crate::conformance::{Bounds, Case, Finding};
use crate::parity::Stage;
use crate::{Error, Result, harness};

/// How one check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Status {
    Pass,
    /// A backend of this build has no device here, or no kernels for a family.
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

/// Loads the backend of this name with its fastest kernels. [`KvType::F32`] asks for exact arithmetic.
/// [`Error::Absent`] skips the backend.
pub type Load<'a> = &'a dyn Fn(&str, &Model, KvType) -> Result<Box<dyn Inspect>>;

/// Runs every check, on these backends. Their default arithmetic has pages of `default_kv`.
pub fn run(backends: &[&str], default_kv: KvType, load: Load) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let mut report = |name: String, finding: Result<Finding>| {
        let (status, detail) = match finding {
            Ok(Ok(detail)) => (Status::Pass, detail),
            Ok(Err(detail)) => (Status::Fail, detail),
            Err(Error::Absent(reason)) => (Status::Skip, reason),
            Err(error) => (Status::Fail, error.to_string()),
        };
        outcomes.push(Outcome { name, status, detail });
        status
    };
    report("parser".into(), parser());
    report("layer classifier".into(), classifier());
    report("expert cache".into(), cache());
    let models = match kernel_models().iter().map(|spec| harness::open(&spec.draft())).collect::<Result<Vec<_>>>() {
        Ok(models) => models,
        Err(error) => {
            report("kernels".into(), Err(error));
            return outcomes;
        }
    };
    'backends: for backend in backends {
        let load = |model: &Model, kv| load(backend, model, kv);
        // Any backend may round its products' inputs to 8 bits.
        let check = |check: &dyn Fn(&mut Suite) -> Result<()>| Suite::run(&load, &EVERY_KV, Bounds::BYTES, check);
        for (kv, mode) in [(KvType::F32, "exact"), (default_kv, "default")] {
            if report(format!("{backend} kernels, {mode}"), check(&|suite| kernels(suite, &models, kv))) == Status::Skip
            {
                continue 'backends;
            }
        }
        for (case, name) in [(Case::Steering, "steering"), (Case::Mtp, "MTP head"), (Case::Kv8, "8-bit KV")] {
            report(format!("{backend} {name}"), check(&|suite| case.run(suite)));
        }
        for spec in [Spec::gpt_oss(), Spec::qwen4exp(), Spec::deepseek4(), Spec::glm5_next()] {
            let spec = Spec { size: Size { index_budget: 80, ..Size::TINY }, ..spec };
            let finding = match spec.architecture.is_latent() && *backend != "cpu" {
                true => Err(Error::Absent("only the CPU has kernels for this family".into())),
                false => check(&|suite| family(suite, &spec, default_kv)),
            };
            report(format!("{backend} {}", spec.architecture.name()), finding);
        }
    }
    outcomes
}

fn family(suite: &mut Suite, spec: &Spec, default_kv: KvType) -> Result<()> {
    let model = harness::open(&spec.draft())?;
    suite.each(&model, &[KvType::F32, default_kv], |suite, backend| {
        [Stage::Mixer, Stage::Stack].into_iter().try_for_each(|stage| suite.stage(&model, backend, stage, POSITION))
    })
}

fn written(spec: &Spec) -> Result<TempModel> {
    harness::written(&spec.draft())
}

fn verdict(found_right: &str, claims: &[(bool, &str)]) -> Result<Finding> {
    Ok(claims.iter().find(|claim| !claim.0).map_or(Ok(found_right.into()), |claim| Err(claim.1.into())))
}

fn parser() -> Result<Finding> {
    let spec =
        Spec { size: Size::MICRO, layout: TensorLayout { shards: 2, ..TensorLayout::default() }, ..Spec::qwen3next() };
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
    let open = |draft: &redlite_synth::Draft| harness::written(draft).map(|file| Model::open(file.path()));
    let mixers = open(&draft)??.blocks.into_iter().filter(|block| block.op.is_mixer());
    let kinds: Vec<_> = mixers.map(|block| matches!(block.op, Op::DeltaNet(_))).collect();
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
    let least = redlite_experts::SlotLayout::new(&model).least_bytes();
    let store = Store::new(&model, least, ReadMode::Uncached).map_err(Error::Temporary)?;
    let moe = model.moes().next().expect("the model has experts");
    let stored = |expert: u32| {
        let extents = moe.routed.tensors().map(|tensor| tensor.extent(expert as usize));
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

/// A layer of each block type; the 80B's head sizes; Qwen3.5's order of heads; Granite; a dense model with YaRN.
fn kernel_models() -> [Spec; 5] {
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
        Spec { yarn: Some(Yarn { factor: 4.0, original_context: Size::TINY.context / 4 }), ..Spec::qwen3() },
    ]
}

fn kernels(suite: &mut Suite, models: &[Model], kv: KvType) -> Result<()> {
    for (number, model) in models.iter().enumerate() {
        suite.each(model, &[kv], |suite, backend| {
            for &stage in if number == 0 { &[Stage::Block][..] } else { &[Stage::Mixer, Stage::Stack] } {
                suite.stage(model, backend, stage, POSITION)?;
            }
            if number == 1 { suite.trial(model, backend) } else { Ok(()) }
        })?;
    }
    Ok(())
}
