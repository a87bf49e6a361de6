//! Plans for large models on machines that are not here.

use redlite_backend::Plan;
use redlite_gguf::Extent;
use redlite_model::{Block, Matrix, Op};
use redlite_wgpu::{Class, plan_for, recommend_for};

use crate::*;

const GIB: u64 = 1 << 30;

fn grow(matrix: &mut Matrix, rows: usize, cols: usize) {
    (matrix.rows, matrix.cols) = (rows, cols);
    matrix.extents = vec![Extent { len: matrix.bytes(), ..matrix.extents[0] }];
}

/// Repeats a model's layers, each of two blocks.
fn deepen(model: &mut Model, layers: usize) {
    let blocks = model.blocks.iter().cycle().take(2 * layers).enumerate();
    model.blocks = blocks.map(|(number, block)| Block { layer: number / 2, ..block.clone() }).collect();
}

/// The sizes of Qwen3-Next-80B in IQ2_XXS, from a file with four of its layers. No plan reads a weight.
fn target() -> Model {
    let size = Size { layers: 4, attention_every: 4, experts: 1, top_k: 1, ..Size::WIDE };
    let mut model = open(&Spec { size, ..Spec::qwen3next() });
    deepen(&mut model, 48);
    let [large, small] = [0, 1].map(|number| model.moes().nth(number).unwrap().routed.clone());
    for Block { layer, op, .. } in &mut model.blocks {
        if let Op::Moe(moe) = op {
            grow(&mut moe.router.matrix, 512, size.hidden);
            moe.router.top_k = 10;
            moe.routed = if (6..43).contains(layer) { small.clone() } else { large.clone() };
        }
    }
    grow(&mut model.head, 151_936, size.hidden);
    (model.shape.vocab, model.shape.context) = (151_936, 262_144);
    assert!(model.routed_expert_bytes() == 18_157_142_016 && matches!(model.blocks[6].op, Op::Attention(_)));
    model
}

/// Metal's working set is two thirds of a small Mac's memory, and three quarters of a large one's.
fn mac(gib: u64) -> (Hardware, Options) {
    let memory = if gib > 36 { gib * GIB / 4 * 3 } else { gib * GIB / 3 * 2 };
    let (name, class) = ("Apple M4".into(), Class::AppleSilicon);
    let hardware = Hardware {
        name,
        class,
        unified: true,
        memory,
        buffer_bytes: 4 * GIB - (1 << 20),
        integer_dots: false,
        matrices: None,
        host_memory: 0,
        host_buffer_bytes: 4 * GIB - (1 << 20),
        polls: 0,
    };
    (hardware, Options { reserved: 70 << 20, ..Options::new(8, (gib - 4) * GIB) })
}

fn card(gib: u64) -> Hardware {
    let (memory, buffer_bytes, host_memory) = (gib * GIB, 2 * GIB, 24 * GIB);
    Hardware { class: Class::Discrete, unified: false, memory, buffer_bytes, host_memory, ..mac(16).0 }
}

fn device_bytes(plan: &Plan) -> u64 {
    let memory = plan.vram.unwrap_or(plan.host);
    memory.dense + memory.scratch + memory.experts + plan.capacity.state_budget
}

#[test]
fn the_target_is_planned_within_each_machine() {
    let model = target();
    for (gib, least_slots) in [(16, 10_000), (24, 17_000), (48, 24_576)] {
        let (hardware, options) = mac(gib);
        let plan = plan_for(&hardware, &model, &options).unwrap();
        println!("{gib} GiB: {plan:?}");
        assert!(plan.vram.is_none() && device_bytes(&plan) <= hardware.memory.min(options.memory - options.reserved));
        assert!(plan.host.expert_slots >= least_slots && plan.capacity.context >= 32768, "{plan:?}");
        recommend_for(&hardware, &model, &options).unwrap();
    }

    let (hardware, options) = mac(24);
    let plan = plan_for(&hardware, &model, &Options { memory: 3 * GIB, ..options.clone() }).unwrap();
    assert!(device_bytes(&plan) < 3 * GIB - options.reserved);
    let plan = plan_for(&hardware, &model, &Options { cache: Some(256 << 20), ..options.clone() }).unwrap();
    assert!((250 << 20..=256 << 20).contains(&plan.host.experts));
    let Err(Error::Budget { option: "--memory", least, .. }) = plan_for(&hardware, &model, &Options::new(8, GIB))
    else {
        panic!("1 GiB was accepted");
    };
    assert!(plan_for(&hardware, &model, &Options::new(8, least)).is_ok());
    assert!(plan_for(&hardware, &model, &Options::new(8, least - 1)).is_err());

    let plan = plan_for(&card(8), &model, &options).unwrap();
    assert!(device_bytes(&plan) < 8 * GIB && plan.host.expert_slots == 24_576);
    // Beside its cache, a process with NVIDIA's driver has been seen to take 465 MiB.
    let small = plan_for(&card(8), &model, &Options { memory: 6 * GIB, ..options.clone() }).unwrap();
    assert!(small.host.experts + (465 << 20) <= 6 * GIB);
    // A driver that pins little or nothing.
    for (host_memory, slots) in [(GIB, 1000..1100), (0, 10..11)] {
        let plan = plan_for(&Hardware { host_memory, ..card(8) }, &model, &options).unwrap();
        assert!(slots.contains(&plan.host.expert_slots), "{plan:?}");
    }
    assert_eq!(plan_for(&card(24), &model, &options).unwrap().host.experts, 0);
    assert!(plan_for(&Hardware { buffer_bytes: 16 << 20, ..card(8) }, &model, &options).is_err());

    // What `auto` takes and leaves.
    assert!(recommend_for(&card(8), &model, &options).unwrap());
    assert!(recommend_for(&card(2), &model, &options).is_err());
    assert!(recommend_for(&card(8), &model, &Options { vram: Some(2 * GIB), ..options.clone() }).is_err());
    for (class, is_sure) in [(Class::Software, None), (Class::Modest, Some(false)), (Class::AppleSilicon, Some(true))] {
        assert_eq!(recommend_for(&Hardware { class, ..hardware.clone() }, &model, &options).ok(), is_sure);
    }
}

#[test]
fn ffns_as_wide_as_qwen3_32b_s_are_planned_within_the_least_buffers_that_vulkan_allows() {
    let (hidden, width) = (5120, 25_600);
    let mut model = open(&Spec { size: Size { layers: 1, hidden, ..Size::MICRO }, ..Spec::qwen3() });
    if let Op::Ffn(ffn) = &mut model.blocks[1].op {
        [&mut ffn.gate, &mut ffn.up].into_iter().for_each(|matrix| grow(matrix, width, hidden));
        grow(&mut ffn.down, hidden, width);
        assert!(ffn.down.bytes() > 128 << 20);
    }
    deepen(&mut model, 64);
    let (hardware, options) = (Hardware { buffer_bytes: 128 << 20, ..card(48) }, mac(24).1);
    for cache in [None, Some(0)] {
        let plan = plan_for(&hardware, &model, &Options { cache, ..options.clone() }).unwrap();
        assert!(plan.capacity.step_tokens >= 512 && plan.host.experts == 0, "{plan:?}");
        assert!((24 * GIB..48 * GIB).contains(&device_bytes(&plan)), "{plan:?}");
    }
    recommend_for(&hardware, &model, &options).unwrap();
    assert!(matches!(plan_for(&card(16), &model, &options), Err(Error::Unavailable { .. })));
}

#[test]
fn a_family_without_kernels_is_left_to_the_cpu() {
    let (hardware, options) = mac(128);
    for spec in [Spec::deepseek4(), Spec::glm5_next()] {
        let model = open(&Spec { size: Size::MICRO, ..spec });
        for refusal in [plan_for(&hardware, &model, &options).err(), recommend_for(&hardware, &model, &options).err()] {
            let Some(Error::Unavailable { reason, .. }) = refusal else { panic!("{refusal:?}") };
            assert!(reason.contains(&format!("no kernels for {}", model.architecture)), "{reason}");
        }
    }
}
