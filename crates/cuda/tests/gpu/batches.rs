//! Ragged batches, snapshots, and the transfer of states and pages.

use redlite_backend::{Branches, Options, Snapshot};
use redlite_model::Model;
use redlite_oracle::{Oracle, widen};
use redlite_synth::{Random, Size, Spec, TempModel};

use crate::{Conversation, WHOLE_GPU, assert_near, error, load, logits, no_gpu, options, run};

fn model() -> (TempModel, Model) {
    let file = Spec {
        size: Size { layers: 4, head_dim: 64, key_heads: 2, value_heads: 4, ..Size::MICRO },
        ..Spec::qwen3next()
    }
    .temp();
    let model = Model::open(file.path()).unwrap();
    (file, model)
}

#[test]
fn spans_of_one_step_do_not_affect_each_other() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model();
    let prompts: Vec<_> = (0..12).map(|seed| Random::new(seed).tokens(80, model.shape.vocab)).collect();
    let truths: Vec<_> = prompts.iter().map(|tokens| Oracle::new(&model).logits(tokens).unwrap()).collect();
    for exact in [true, false] {
        let mut backend = load(WHOLE_GPU, &model, &options(exact));
        let mut conversations: Vec<_> = prompts.iter().map(|_| Conversation::new(&mut *backend, 80)).collect();
        let steps: [&[usize]; 8] =
            [&[1, 66, 2, 7], &[9, 1, 1, 30, 1], &[1; 12], &[1; 12], &[1; 12], &[1; 3], &[1; 3], &[2, 1]];
        for lengths in steps {
            let (mut spans, mut truth) = (Vec::new(), Vec::new());
            for (index, (conversation, length)) in conversations.iter().zip(lengths).enumerate() {
                let (end, outputs) = (conversation.position + length, ((index + 3) % 4).min(*length));
                spans.push(conversation.span(&prompts[index][conversation.position..end], outputs, &[]));
                truth.extend_from_slice(&truths[index][end - outputs..end]);
            }
            assert_near(
                &run(&mut *backend, &model, &spans).unwrap(),
                &truth,
                exact,
                &format!("{lengths:?}, exact {exact}"),
            );
            conversations.iter_mut().zip(lengths).for_each(|(conversation, length)| conversation.position += length);
        }
    }
}

#[test]
fn a_snapshot_resumes_where_it_was_taken_even_on_another_backend() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model();
    let tokens = Random::new(5).tokens(74, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &options(true));
    let mut conversation = Conversation::new(&mut *backend, tokens.len());
    conversation.feed(&mut *backend, &model, &tokens[..4], 4);
    let snapshots = [1, 2, 19, 66].map(|after| Snapshot { after, into: backend.new_state().unwrap() });
    run(&mut *backend, &model, &[conversation.span(&tokens[4..70], 0, &snapshots)]).unwrap();

    let mut cpu = redlite_cpu::load(&model, &options(true), &|_, _| ()).unwrap();
    for Snapshot { after, into } in snapshots {
        let position = 4 + after;
        let mut copy = Conversation { position, ..Conversation::new(&mut *backend, tokens.len()) };
        let mut moved = Conversation { position, ..Conversation::new(&mut *cpu, tokens.len()) };
        let mut returned = Conversation { position, ..Conversation::new(&mut *backend, tokens.len()) };
        backend.copy_state(into, copy.state).unwrap();
        cpu.write_state(moved.state, &backend.read_state(into).unwrap()).unwrap();
        backend.write_state(returned.state, &cpu.read_state(moved.state).unwrap()).unwrap();
        for (index, &page) in conversation.pages.iter().enumerate() {
            backend.copy_page(page, copy.pages[index]).unwrap();
            cpu.write_page(moved.pages[index], &backend.read_page(page).unwrap()).unwrap();
            backend.write_page(returned.pages[index], &cpu.read_page(moved.pages[index]).unwrap()).unwrap();
        }
        let (next, truth) = (&tokens[position..][..4], &truth[position..][..4]);
        assert_near(&copy.feed(&mut *backend, &model, next, 1), truth, true, "a copy");
        assert_near(&moved.feed(&mut *cpu, &model, next, 4), truth, true, "on the CPU");
        assert_near(&returned.feed(&mut *backend, &model, next, 2), truth, true, "back from the CPU");
    }
}

#[test]
fn a_state_is_whole_after_any_number_of_decoded_tokens() {
    if no_gpu() {
        return;
    }
    let file = Spec { size: Size { state_dim: 64, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(8).tokens(10, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &options(true));
    for count in 1..=6 {
        let [mut decoded, mut read] = [(); 2].map(|()| Conversation::new(&mut *backend, tokens.len()));
        decoded.feed(&mut *backend, &model, &tokens[..count], 1);
        read.feed(&mut *backend, &model, &tokens[..count], count);
        let states = [decoded.state, read.state].map(|state| backend.read_state(state).unwrap());
        assert!(error(&states[0], &states[1]) < 1e-5, "after {count}");
        // Three tokens in a step, and then any that are left over alone.
        assert_near(&decoded.feed(&mut *backend, &model, &tokens[count..], 3), &truth[count..], true, "what follows");
    }
}

#[test]
fn the_branches_can_be_run_apart() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model();
    let (oracle, hidden) = (Oracle::new(&model), model.shape.hidden);
    let mut backend = load(WHOLE_GPU, &model, &options(false));
    for (count, branches) in
        [1, 20].into_iter().flat_map(|count| [(count, Branches::Routed), (count, Branches::Shared)])
    {
        let (input, conversation) =
            (Random::new(2).floats(count * hidden, 1.0), Conversation::new(&mut *backend, count));
        backend.begin(&[conversation.span(&vec![0; count], 0, &[])]).unwrap();
        backend.write_hidden(&input).unwrap();
        backend.route(2).unwrap();
        backend.write_hidden(&vec![0.0; input.len()]).unwrap();
        backend.experts(2, branches).unwrap();
        let branch = |x| {
            let (x, route) = (widen(x), oracle.route(2, &widen(x)).unwrap());
            if branches == Branches::Routed { oracle.routed(2, &x, &route) } else { oracle.shared(2, &x, &route) }
                .unwrap()
        };
        let error = error(&backend.read_hidden().unwrap(), &input.chunks(hidden).flat_map(branch).collect::<Vec<_>>());
        assert!(error < 3e-3, "{branches:?} of {count} tokens: {error}");
        backend.finish().unwrap();
    }
}

#[test]
fn conversations_stay_under_the_ceiling_and_reuse_memory() {
    if no_gpu() {
        return;
    }
    let (_file, model) = model();
    let asked = |vram| Options { vram: Some(vram), ..options(false) };
    let Err(redlite_backend::Error::Budget { least, .. }) = redlite_cuda::plan(&model, &asked(1)) else {
        panic!("a byte is too little")
    };
    let mut backend = load(WHOLE_GPU, &model, &asked(least));
    let (capacity, tokens) = (backend.plan().capacity, [5, 6, 7]);
    let mut first = Conversation::new(&mut *backend, 3);
    let expected = first.feed(&mut *backend, &model, &tokens, 3);
    backend.free_state(first.state);
    backend.free_page(first.pages[0]);

    let pages: Vec<_> = std::iter::from_fn(|| backend.new_page().ok()).collect();
    assert_eq!(pages.len() as u64, capacity.state_budget / capacity.page_bytes as u64);
    assert!(backend.new_state().is_err() && backend.peak_device_bytes() <= least);
    pages.into_iter().for_each(|page| backend.free_page(page));
    assert_eq!(logits(&mut *backend, &model, &tokens, 3), expected);
}
