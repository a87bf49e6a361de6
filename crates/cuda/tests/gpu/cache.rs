//! The expert cache and what lies behind it.

use redlite_backend::{Backend, Error, Grid, Options, Reading, Span};
use redlite_cuda::Restrictions;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Architecture, Mix, Random, Size, Spec, TempModel, TowerSpec};
use redlite_verify::harness::{Conversation, logits, noise, step};

use crate::{NO_PINNING, WHOLE_GPU, load, no_gpu, options};

const EXPERTS: usize = 48;
const TOP_K: usize = 3;

pub fn model(size: Size) -> (TempModel, Model) {
    let file = Spec { size: Size { experts: EXPERTS, top_k: TOP_K, ..size }, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    (file, model)
}

pub fn with_slots(model: &Model, slots: usize) -> Options {
    Options { cache: Some(model.routed_expert_bytes() / EXPERTS as u64 * slots as u64), ..options(false) }
}

fn least(model: &Model, options: Options) -> u64 {
    let Err(Error::Budget { least, .. }) = redlite_cuda::plan(model, &options) else {
        panic!("{options:?} is too little")
    };
    least
}

/// The same, with so little host memory that experts come from the file.
fn streamed(model: &Model, options: Options) -> Options {
    Options { memory: least(model, Options { memory: 1, ..options.clone() }), ..options }
}

/// Each way in which the host can hold the experts: all pinned, a few or many of them cached, and cached but not
/// pinned. All but the first read the file.
pub fn backings(model: &Model, options: Options) -> [(Restrictions, Options); 4] {
    let few = streamed(model, options.clone());
    let many = Options { memory: few.memory + model.routed_expert_bytes() / 2, ..few.clone() };
    [(WHOLE_GPU, options.clone()), (WHOLE_GPU, few), (WHOLE_GPU, many), (NO_PINNING, options)]
}

#[test]
fn the_size_of_the_cache_changes_no_bit() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model(Size { layers: 8, hidden: 128, expert_width: 128, ..Size::MICRO });
    let tokens = Random::new(1).tokens(60, model.shape.vocab);
    let answers = |gpu, options: &Options| {
        let mut backend = load(gpu, &model, options);
        let mut conversation = Conversation::new(&mut *backend, tokens.len()).unwrap();
        let steps = [(0..5, 1), (5..45, 40), (45..54, 3), (54..60, 1)];
        let logits =
            steps.map(|(range, chunk)| conversation.feed(&mut *backend, &model, &tokens[range], chunk).unwrap());
        (logits, backend.expert_stats(), backend.plan().vram.unwrap().expert_slots / model.moes().count())
    };
    let (expected, resident, _) = answers(WHOLE_GPU, &options(false));
    assert!(resident.hits > 0 && resident.misses == 0);

    // The least device memory lends all of its slots, and a little more keeps some.
    // The streams are there for their rows of logits.
    let within = |vram| Options { vram: Some(vram), streams: 40, ..options(false) };
    let vram = least(&model, within(1));
    let by_vram = [vram, vram + (4 << 20)].map(within);
    for options in [0, 2, 20].map(|slots| with_slots(&model, slots)).into_iter().chain(by_vram) {
        for (index, (gpu, options)) in backings(&model, options).into_iter().enumerate() {
            let (found, stats, slots) = answers(gpu, &options);
            assert!(found == expected, "{options:?}");
            assert!(slots < EXPERTS && stats.misses > 0 && (stats.hits > 0) == (slots > 0), "{slots} slots: {stats:?}");
            assert_eq!((stats.hits + stats.misses, stats.bytes_read > 0), (resident.hits, index > 0));
        }
    }
}

#[test]
fn steps_of_changing_sizes_keep_their_bits_in_a_large_pool() {
    if no_gpu() {
        return;
    }
    // More slots are offered than the kernel has threads.
    let size = Size { layers: 8, experts: 512, top_k: 10, ..Size::MICRO };
    let file = Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(3).tokens(120, model.shape.vocab);
    let answers = |options: &Options| {
        let mut backend = load(WHOLE_GPU, &model, options);
        let rows = [12, 1, 40, 3, 12, 2].map(|chunk| logits(&mut *backend, &model, &tokens, chunk).unwrap());
        (rows, backend.expert_stats())
    };
    let roomy = Options { streams: 40, ..options(false) };
    let (expected, resident) = answers(&roomy);
    let vram = least(&model, Options { vram: Some(1), ..roomy.clone() });
    let lending = [0, 8 << 20].map(|more| Options { vram: Some(vram + more), ..roomy.clone() });
    for options in lending.into_iter().chain([Options { cache: Some(model.routed_expert_bytes() / 3), ..roomy }]) {
        let (found, stats) = answers(&options);
        assert!(found == expected, "{options:?}");
        assert!(stats.evictions > 0 && stats.hits + stats.misses == resident.hits, "{stats:?}");
    }
}

#[test]
fn the_cache_borrows_what_conversations_and_long_steps_leave_idle() {
    if no_gpu() {
        return;
    }
    // Conversations take memory by slabs, and this one's context needs several.
    let attention = Size { heads: 4, kv_heads: 4, head_dim: 256, ..Size::MICRO };
    let size = Size { hidden: 256, expert_width: 128, experts: 512, top_k: 16, ..attention };
    let file = Spec { size: Size { layers: 4, ..size }, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(6).tokens(330, model.shape.vocab);
    let answers = |options: &Options| {
        let backend = &mut *load(WHOLE_GPU, &model, options);
        let cached = |backend: &mut dyn Backend| backend.cached_experts().unwrap().iter().filter(|&&is| is).count();
        let mut conversation = Conversation::new(backend, tokens.len()).unwrap();
        let mut rows = conversation.feed(backend, &model, &tokens[..4], 1).unwrap();
        rows.extend(step(backend, &model, &[Span { outputs: 1, ..conversation.span(&tokens[4..264]) }]).unwrap());
        conversation.advance(&tokens[4..264]);
        let after_prompt = cached(backend);
        rows.extend(conversation.feed(backend, &model, &tokens[264..320], 4).unwrap());
        let after_answer = cached(backend);
        if options.vram.is_some() {
            while backend.new_page().is_ok() {}
        }
        let beside_others = cached(backend);
        rows.extend(conversation.feed(backend, &model, &tokens[320..], 2).unwrap());
        assert!(options.vram.is_none_or(|vram| backend.peak_device_bytes() <= vram));
        (rows, [after_prompt, after_answer, beside_others])
    };
    let within = |vram| Options { vram: Some(vram), context: Some(size.context), ..options(false) };
    let has_long_steps = |options: &Options| redlite_cuda::plan(&model, options).unwrap().capacity.step_tokens >= 1024;
    let small = (least(&model, within(1))..).step_by(1 << 20).map(within).find(has_long_steps).unwrap();
    let (found, [after_prompt, after_answer, beside_others]) = answers(&small);
    let counts = [after_prompt, after_answer, beside_others];
    assert!(found == answers(&options(false)).0);
    assert!(after_prompt < after_answer && beside_others < after_answer, "{counts:?}");
}

#[test]
fn a_picture_takes_its_room_from_the_cache_and_spoils_no_expert() {
    if no_gpu() {
        return;
    }
    let size = Size { layers: 4, hidden: 256, expert_width: 128, experts: 512, top_k: 32, ..Size::MICRO };
    let (architecture, mix) = (Architecture::Qwen35Moe, Mix::All(BlockType::Q8_0));
    let (file, tower) = (Spec { architecture, size, mix, ..Spec::qwen3next() }.temp(), TowerSpec::tiny(size.hidden));
    let model = Model::open(file.path()).unwrap().with_tower(tower.draft().temp().path()).unwrap();
    let tokens = Random::new(6).tokens(24, model.shape.vocab);
    let answers = |options: &Options| {
        let backend = &mut *load(WHOLE_GPU, &model, options);
        let cached = |backend: &mut dyn Backend| backend.cached_experts().unwrap().iter().filter(|&&is| is).count();
        let mut rows = logits(backend, &model, &tokens, 2).unwrap();
        let (before, mut reading) = (cached(backend), Reading::new(noise(Grid { rows: 5, columns: 8 })));
        backend.read_picture(&mut reading, &mut |_| true).unwrap();
        let evicted = before - cached(backend);
        rows.extend(reading.into_embeddings().into_iter().chain(logits(backend, &model, &tokens[..8], 2).unwrap()));
        (rows, evicted)
    };
    let within = |vram| Options { vram: Some(vram), ..options(false) };
    let has_long_steps = |options: &Options| redlite_cuda::plan(&model, options).unwrap().capacity.step_tokens >= 512;
    let (found, evicted) =
        answers(&(least(&model, within(1))..).step_by(1 << 20).map(within).find(has_long_steps).unwrap());
    assert!(evicted > 0 && found == answers(&options(false)).0, "{evicted}");
}

#[test]
fn the_host_s_books_follow_the_device_s_table() {
    if no_gpu() {
        return;
    }
    const SLOTS: usize = 3 * TOP_K;
    let (_file, model) = model(Size::MICRO);
    let mut backend = load(WHOLE_GPU, &model, &with_slots(&model, SLOTS));
    let mut conversation = Conversation::new(&mut *backend, 30).unwrap();
    let (mut cached, mut misses) = (backend.cached_experts().unwrap(), 0);
    for token in Random::new(2).tokens(30, model.shape.vocab) {
        conversation.feed(&mut *backend, &model, &[token], 1).unwrap();
        let (stats, last) = (backend.expert_stats(), backend.last_experts().unwrap());
        let before = std::mem::replace(&mut cached, backend.cached_experts().unwrap());
        assert_eq!(stats, backend.expert_stats());
        let keys: Vec<_> = last.iter().enumerate().map(|(i, &expert)| i / TOP_K * EXPERTS + expert as usize).collect();
        assert!(keys.iter().all(|&key| cached[key]));
        // Nothing is evicted before the first mixture runs, but a later one may lose what it was about to use.
        let absent = keys.iter().filter(|&&key| !before[key]).count() as u64;
        assert!((absent..=absent + TOP_K as u64).contains(&(stats.misses - misses)));
        misses = stats.misses;
    }
    let held = cached.iter().filter(|&&here| here).count() as u64;
    let stats = backend.expert_stats();
    assert!(held == 2 * SLOTS as u64 && stats.evictions == misses - held, "{stats:?}");
}

#[test]
fn a_failed_read_is_an_error_and_leaves_no_wrong_slot() {
    if no_gpu() {
        return;
    }
    let (file, model) = model(Size::MICRO);
    let tokens = [1, 2, 3, 4];
    let expected = logits(&mut *load(WHOLE_GPU, &model, &options(false)), &model, &tokens, 4).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &streamed(&model, with_slots(&model, 20)));
    let bytes = std::fs::read(file.path()).unwrap();
    std::fs::write(file.path(), &bytes[..64]).unwrap();
    let conversation = Conversation::new(&mut *backend, 4).unwrap();
    assert!(matches!(step(&mut *backend, &model, &[conversation.span(&tokens)]), Err(Error::File(_))));
    std::fs::write(file.path(), &bytes).unwrap();
    assert_eq!(logits(&mut *backend, &model, &tokens, 4).unwrap(), expected);
}

#[test]
fn the_host_is_called_only_for_what_its_cache_lacks() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model(Size { layers: 4, ..Size::MICRO });
    let tokens = Random::new(5).tokens(4, model.shape.vocab);
    let expected = logits(&mut *load(WHOLE_GPU, &model, &options(false)), &model, &tokens, 1).unwrap();
    let few = streamed(&model, with_slots(&model, TOP_K));
    let mut backend =
        load(WHOLE_GPU, &model, &Options { memory: few.memory + model.routed_expert_bytes() * 9 / 10, ..few });
    let stats = [0; 3].map(|_| {
        assert!(logits(&mut *backend, &model, &tokens, 1).unwrap() == expected);
        backend.expert_stats()
    });
    assert!(stats[0].host_waits > 0 && stats[2].misses > stats[1].misses, "{stats:?}");
    assert_eq!((stats[2].host_waits, stats[2].bytes_read), (stats[1].host_waits, stats[1].bytes_read));
}

#[test]
fn idle_time_pins_the_host_s_cache_and_reads_nothing() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model(Size::MICRO);
    let expected = logits(&mut *load(WHOLE_GPU, &model, &options(false)), &model, &[1, 2], 1).unwrap();
    for (index, (gpu, options)) in backings(&model, with_slots(&model, TOP_K)).into_iter().enumerate() {
        let mut backend = load(gpu, &model, &options);
        let before = backend.held().experts;
        while backend.warm().unwrap() {}
        assert_eq!((backend.held().experts > before, backend.expert_stats().bytes_read), (matches!(index, 1 | 2), 0));
        assert!(backend.held().total() <= options.memory);
        assert_eq!(logits(&mut *backend, &model, &[1, 2], 1).unwrap(), expected);
    }
}

#[test]
fn a_failed_read_ends_a_replayed_step_at_once() {
    if no_gpu() {
        return;
    }
    let (file, model) = model(Size { layers: 8, ..Size::MICRO });
    let tokens = Random::new(4).tokens(20, model.shape.vocab);
    let expected = logits(&mut *load(WHOLE_GPU, &model, &options(false)), &model, &tokens, 1).unwrap();
    let [_, _, (gpu, options), _] = backings(&model, with_slots(&model, 20));
    let mut backend = load(gpu, &model, &options);
    logits(&mut *backend, &model, &tokens[..3], 1).unwrap();
    let bytes = std::fs::read(file.path()).unwrap();
    std::fs::write(file.path(), &bytes[..64]).unwrap();
    assert!(matches!(logits(&mut *backend, &model, &tokens, 1), Err(Error::File(_))));
    std::fs::write(file.path(), &bytes).unwrap();
    assert_eq!(logits(&mut *backend, &model, &tokens, 1).unwrap(), expected);
}
