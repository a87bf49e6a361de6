//! Plants faults, and sees the conformance suite fail. The CPU backend's own tests see it pass without them.

use redlite_backend::{Inspect, KvType, Options};
use redlite_model::{Model, Op};
use redlite_verify::conformance::{Bounds, Case, Load, Subject};

use crate::nosy::{Fault, Nosy};
use crate::{load_with, options};

#[track_caller]
fn fails(load: Load, kv: KvType, case: Case, expected: &str) {
    let finding =
        Subject { load, options: options(false), kv_types: &[kv], bounds: Bounds::BYTES }.check(case).unwrap();
    assert!(finding.as_ref().is_err_and(|fault| fault.contains(expected)), "{case:?}: {finding:?}");
}

#[test]
fn a_backend_that_misbehaves_fails() {
    for (fault, kv, case, expected) in [
        (Fault::SpoilsOneRow, KvType::F16, Case::Dense, "in row 63"),
        (Fault::SpoilsOneRow, KvType::F16, Case::Families, "in row 63"),
        (Fault::SharesPositions, KvType::F16, Case::Batches, "ragged steps"),
        (Fault::EarlySnapshots, KvType::F32, Case::Snapshots, "a snapshot after 64"),
        (Fault::TurnsPages, KvType::F16, Case::Transfers, "a page: relative"),
        (Fault::ScalesEmbeddings, KvType::F16, Case::Embeddings, "granitemoe"),
        (Fault::RoundsEmbeddings, KvType::F32, Case::SetAside, "[1, 1, 1] that was set aside"),
        (Fault::LeaksNans, KvType::F16, Case::Isolation, "with a NaN in the second"),
        (Fault::SpoilsProducts, KvType::F16, Case::Stages, "matrix"),
        (Fault::IgnoresLimits, KvType::F32, Case::Pressure, "are held under a limit"),
    ] {
        let load =
            |model: &Model, options: &Options| Ok(Box::new(Nosy::new(model, options, fault)) as Box<dyn Inspect>);
        fails(&load, kv, case, expected);
    }
}

/// A backend that is given an altered model computes what a faulty one would from the true model.
#[track_caller]
fn fails_if_altered(case: Case, expected: &str, alter: fn(&mut Model)) {
    let load = |model: &Model, options: &Options| {
        let mut model = model.clone();
        alter(&mut model);
        Ok(load_with(&model, options))
    };
    fails(&load, KvType::F32, case, expected);
}

fn each_op(model: &mut Model, alter: fn(&mut Op)) {
    model.blocks.iter_mut().for_each(|block| alter(&mut block.op));
}

#[test]
fn a_feature_that_is_ignored_or_misplaced_fails() {
    fails_if_altered(Case::Mtp, "mtp, logits", |model| {
        model.mtp.as_mut().unwrap().output_norm = model.output_norm.clone()
    });
    fails_if_altered(Case::Steering, "block, layer 1", |model| {
        each_op(model, |op| {
            if let Op::Steer(direction) = op {
                direction.fill(0.0)
            }
        });
    });
    fails_if_altered(Case::Yarn, "qwen3 ", |model| {
        each_op(model, |op| {
            let Op::Attention(attention) = op else { return };
            attention.shape.rope.yarn.as_mut().unwrap().factor = 1.0;
        });
    });
    fails_if_altered(Case::Tower, "embeddings", |model| model.tower.as_mut().unwrap().blocks.reverse());
    fails_if_altered(Case::Pictures, "pictures and the text after", |model| {
        each_op(model, |op| {
            let Op::Attention(attention) = op else { return };
            attention.shape.rope.sections[1] = 0;
        });
    });
    fails_if_altered(Case::BlockShapes, "qwen3 ", |model| {
        each_op(model, |op| {
            if let Op::Ffn(ffn) = op {
                std::mem::swap(&mut ffn.gate, &mut ffn.up)
            }
        });
    });
    let never_8_bits =
        |model: &Model, options: &Options| Ok(load_with(model, &Options { kv8: false, ..options.clone() }));
    fails(&never_8_bits, KvType::Q8, Case::Kv8, "a page in 8 bits");
}
