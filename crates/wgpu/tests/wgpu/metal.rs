//! Every kernel translates to Metal Shading Language. They are only recorded, so no driver compiles them.

use std::collections::BTreeSet;

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use redlite_backend::{Grid, Memory, Reading, Snapshot, Step};
use redlite_model::{Block, Op};
use redlite_synth::TowerSpec;
use redlite_wgpu::{Class, Matrices};

use crate::*;

/// The least that Apple's GPUs give a workgroup.
const WORKGROUP_BYTES: u32 = 32 << 10;

fn translate(source: &str, entry: &str) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let options = msl::Options { lang_version: (2, 4), fake_missing_bindings: true, ..Default::default() };
    let (metal, translated) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(translated.entry_point_names.iter().all(Result::is_ok) && metal.contains("kernel void"));

    let uses = info.get_entry_point(module.entry_points.iter().position(|point| point.name == entry).unwrap());
    let shared = module
        .global_variables
        .iter()
        .filter(|(handle, variable)| variable.space == naga::AddressSpace::WorkGroup && !uses[*handle].is_empty());
    let sizes: Vec<_> = shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).collect();
    assert!(!source.contains("coopLoad") || sizes.iter().all(|size| size % 16 == 0), "{entry} misaligns: {sizes:?}");
    let bytes: u32 = sizes.iter().sum();
    assert!(bytes <= WORKGROUP_BYTES, "{entry} takes {bytes} bytes");
}

/// A long step runs while it is recorded. The driver then gets kernels that do nothing, but for the proof of a pass.
fn emptied(name: &str, source: String) -> String {
    let entries = source.split("@compute").skip(1).filter_map(|rest| rest.split_once("fn ")?.1.split_once('('));
    let empty =
        entries.map(|(entry, _)| format!("@compute @workgroup_size(1) fn {entry}() {{}}\n")).collect::<Vec<_>>();
    if name == "tick" { source } else { empty.concat() }
}

/// These are also run, with the widest heads.
#[test]
#[ignore = "compiles many kernels"]
fn the_tower_s_kernels_translate() {
    if skipped() {
        return;
    }
    let tower = TowerSpec { blocks: 1, width: 160, heads: 2, ..TowerSpec::tiny(Size::MICRO.hidden) }.draft().temp();
    let model = open(&Spec { size: Size::MICRO, ..Spec::qwen35() }).with_tower(tower.path()).unwrap();
    let mut backend = load_as(|found| Hardware { class: Class::AppleSilicon, ..found }, &model, &options(true));
    let picture = redlite_verify::harness::noise(Grid { rows: 1, columns: 1 });
    backend.read_picture(&mut Reading::new(picture), &mut |_| true).unwrap();
    assert!(backend.shaders().iter().any(|shader| shader.1 == "survey"));
    backend.shaders().iter().for_each(|(source, entry)| translate(source, entry));
}

#[test]
#[ignore = "translates hundreds of kernels"]
fn every_kernel_translates() {
    if skipped() {
        return;
    }
    let wide = Spec { size: Size { experts: 10, ..Size::WIDE }, ..Spec::qwen3next() };
    let mut shaders = BTreeSet::new();
    let size = Size { layers: BlockType::ALL.len(), experts: 3, ..Size::TINY };
    let (layers, granite) = (Spec { size, mix: Mix::ByLayer, ..Spec::qwen3next() }, Spec::granitemoe());
    let dense = Spec { size: Size { layers: 1, ffn_width: 25_600, ..Size::TINY }, ..Spec::qwen3() };
    let published = |size, spec| Spec { size: Size { layers: 2, attention_every: 2, ..size }, ..spec };
    let small = |size| Size { experts: 10, expert_width: 64, vocab: 512, ngram_rows: 200, index_budget: 32, ..size };
    let oss = published(small(Size::GPT_OSS_120B), Spec::gpt_oss());
    let flash_next = published(small(Size::FLASH_NEXT), Spec::qwen4exp());
    let apple = Some(Matrices { side: 8, subgroup: 32, least_subgroup: 32, from_vectors: false });
    for (spec, exact, matrices) in [
        (&layers, true, apple),
        (&layers, false, apple),
        (&wide, false, apple),
        (&dense, false, apple),
        (&oss, false, apple),
        (&flash_next, false, apple),
        (&granite, false, None),
    ] {
        let mut model = open(spec);
        let op = Op::Steer(vec![0.0; model.shape.hidden]);
        model.blocks.push(Block { layer: model.layers() - 1, norm: None, hyper: None, op, scale: 1.0 });
        let mac = |found| Hardware { class: Class::AppleSilicon, integer_dots: false, matrices, ..found };
        let mut backend = load_as(mac, &model, &Options { kv8: matrices.is_none(), ..options(exact) });
        backend.edit_kernels(emptied);
        let conversation = Conversation::new(&mut backend, 512).unwrap();
        let snapshots = &[Snapshot { after: 1, into: backend.new_state().unwrap() }];
        record(&mut backend, &model, &[1]);
        // The long steps of one model are enough.
        for &len in &[3, 40, 200, 512][..if std::ptr::eq(spec, &wide) { 4 } else { 2 }] {
            record_span(&mut backend, &model, Span { snapshots, outputs: 1, ..conversation.span(&vec![1; len]) });
        }
        shaders.extend(backend.shaders());
    }
    let head = micro().mtp_file().temp();
    let model = open(&micro()).with_mtp(Some(head.path())).unwrap();
    let card = |found| Hardware { polls: 0, ..pinning(without_matrices(found)) };
    let mut backend = load_as(card, &model, &Options { cache: Some(100 << 10), ..options(false) });
    record(&mut backend, &model, &[1]);
    let (conversation, previous) = (Conversation::new(&mut backend, 1).unwrap(), vec![0.0; model.shape.hidden]);
    backend.begin(&Step::of_mtp(backend.plan(), &[conversation.span(&[1])], &previous).unwrap()).unwrap();
    shaders.extend(backend.shaders());

    let entries: BTreeSet<_> = shaders.iter().map(|shader| shader.1).collect();
    let all = "attend blend choose claim combine convolve enter fetch flash index join list main measure pair peaks \
               pick prepare recall recur remember score slide smear snapshot sort steer tick";
    assert_eq!(entries, all.split(' ').collect());
    shaders.iter().for_each(|(source, entry)| translate(source, entry));
}
