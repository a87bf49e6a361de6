//! The suite of all backends, on each kind of GPU that a case can tell apart.

use redlite_backend::{Inspect, KvType};
use redlite_verify::conformance::{Bounds, Case, Subject};

use crate::*;

redlite_verify::conformance_tests!(run, ignore = "compiles many kernels");

const EXACT: &[KvType] = &[KvType::F32];
const ROUNDED: &[KvType] = &[KvType::F16, KvType::Q8];
/// A GEMV rounds its inputs to 16 bits, by 2e-5. Where codes are unsigned, as in Q4_1, their mean carries one draw of
/// that error into all rows alike, so a single token can be several times as far off.
const BYTES: Bounds = Bounds { gemv: 1e-4, gemm: 6e-3, ..Bounds::BYTES };

/// A cache that a model's experts do not fit in, unless they are very few.
fn small_cache(model: &Model, options: &Options) -> Option<u64> {
    let unified = Hardware { unified: true, ..redlite_wgpu::hardware().unwrap() };
    match redlite_wgpu::plan_for(&unified, model, &Options { cache: Some(0), ..options.clone() }) {
        Err(Error::Budget { least, .. }) => Some(least.max(model.routed_expert_bytes() / 3)),
        _ => None,
    }
}

type Cache = fn(&Model, &Options) -> Option<u64>;

fn conforms(case: Case, adjust: fn(Hardware) -> Hardware, cache: Cache, kv_types: &[KvType]) {
    let load = |model: &Model, options: &Options| {
        let options = Options { cache: cache(model, options), ..options.clone() };
        Ok(Box::new(try_load(adjust, model, &options)?) as Box<dyn Inspect>)
    };
    let hardware = adjust(redlite_wgpu::hardware().unwrap());
    let takes_bytes = hardware.integer_dots && hardware.matrices.is_none();
    let gemv = if hardware.integer_dots { BYTES.gemv } else { 4e-5 };
    let bounds = if takes_bytes { BYTES } else { Bounds { gemv, gemm: 1.5e-3, ..Bounds::HALVES } };
    let subject = Subject { kv_types, ..Subject::new(&load, options(true), bounds) };
    if case.runs_on_gpus() { subject.assert(case) } else { subject.assert_refused(case) }
}

fn run(case: Case) {
    if skipped() {
        return;
    }
    let (found, resident): (fn(Hardware) -> Hardware, Cache) = (|found| found, |_, _| None);
    if case == Case::Pressure {
        let unified = |found| Hardware { unified: true, ..found };
        conforms(case, unified, resident, EXACT);
        conforms(case, unified, |_, _| Some(20 << 20), EXACT);
        conforms(case, pinning, |_, _| Some(4 << 20), EXACT);
        return conforms(
            case,
            |found| Hardware { host_memory: 20 << 20, ..polling(found) },
            |_, _| Some(4 << 20),
            EXACT,
        );
    }
    if case == Case::Replay {
        conforms(case, pinning, |_, _| Some(1700 << 10), EXACT);
        conforms(case, |found| Hardware { host_memory: 4 << 20, ..polling(found) }, |_, _| Some(1700 << 10), EXACT);
        return conforms(case, |found| Hardware { unified: true, ..found }, |_, _| Some(3400 << 10), EXACT);
    }
    conforms(case, found, resident, &[EXACT, ROUNDED].concat());
    if matches!(case, Case::Products | Case::Kv8 | Case::Dense) {
        conforms(case, without_matrices, resident, ROUNDED);
    }
    match case {
        Case::Stages | Case::Types | Case::Batches | Case::Snapshots | Case::SetAside | Case::Steering => {
            conforms(case, found, small_cache, EXACT)
        }
        Case::Mtp => conforms(case, pinning, small_cache, EXACT),
        Case::Isolation => conforms(case, without_matrices, small_cache, &[EXACT, ROUNDED].concat()),
        _ => {}
    }
}
