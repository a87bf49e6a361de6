//! Faulty compilers, and work that the GPU drops.

use redlite_backend::{Device, Inspect, Kernels, Progress, Result};
use redlite_trial::Finding;
use redlite_wgpu::Adapter;

use crate::*;

/// The GPU behind a compiler that changes kernels.
struct Miscompiling(Adapter, Edit, Vec<usize>);

impl Device for Miscompiling {
    fn backend(&self) -> &'static str {
        self.0.backend()
    }

    fn identity(&self) -> String {
        self.0.identity()
    }

    fn kernels(&self, options: &Options) -> Vec<Kernels> {
        self.0.kernels(options)
    }

    fn load(
        &mut self,
        kernels: usize,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Box<dyn Inspect>> {
        self.2.push(kernels);
        let mut backend = self.0.put(kernels, model, options, progress)?;
        backend.edit_kernels(self.1);
        Ok(Box::new(backend))
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn kernels_that_do_not_compile_or_are_wrong_give_way_to_plainer_ones() {
    if skipped() || !has_matrices() {
        return;
    }
    let model = open(&micro());
    let start = |edit: Edit| {
        let mut device = Miscompiling(Adapter::find().unwrap(), edit, Vec::new());
        device.0.hardware.integer_dots = true;
        let outcome = redlite_trial::load(&mut device, &model, &options(false), &|_, _| (), None);
        (device.2, outcome.map(drop).map_err(|error| error.to_string()))
    };
    // Cooperative matrices do not compile, and the products of bytes for prompts are off by a fifth.
    let two_faults: Edit = |name, source| match name.split(',').next() {
        Some("Gemm(Halves") => source + "not WGSL",
        Some("Gemm(Bytes") => source.replace("OUTPUT_SCALE = 1e0f", "OUTPUT_SCALE = 1.2f"),
        _ => source,
    };
    assert_eq!(start(two_faults), (vec![0, 1, 2], Ok(())));
    let (_, line) = start(|name, source| if name.starts_with("Embed") { source + "not WGSL" } else { source });
    assert!(
        line.as_ref().is_err_and(|line| line.contains("plain exact kernels failed (Embed, Q8_0 1×64 does not compile")),
        "{line:?}"
    );
}

#[test]
#[ignore = "compiles many kernels"]
fn the_first_run_check_reaches_every_kernel_that_steps_use() {
    if skipped() {
        return;
    }
    let model = open(&Spec { size: Size { layers: 4, experts: 40, ..Size::MICRO }, ..micro() });
    let options = Options { cache: Some(200 << 10), ..options(false) };
    let mut backend = load_as(pinning, &model, &options);
    let finding = redlite_trial::compare(&model, &mut backend, options.kv_type(), false).unwrap();
    assert!(matches!(finding, Finding::Agrees { .. }), "{finding:?}");
    let checked = backend.shaders().len();
    for chunk in [1, 2, 7, 9, 31, 300] {
        let conversation = Conversation::new(&mut backend, chunk).unwrap();
        let span = Span { outputs: chunk.min(20), ..conversation.span(&[7; 300][..chunk]) };
        harness::step(&mut backend, &model, &[span]).unwrap();
    }
    assert_eq!(backend.shaders().len(), checked);
}

#[test]
fn a_command_buffer_that_is_dropped_is_an_error_and_never_a_stale_result() {
    if skipped() {
        return;
    }
    let model = open(&micro());
    for cache in [None, Some(50 << 10)] {
        let fresh = || load(&model, &Options { cache, ..options(true) });
        let (mut backend, tokens) = (fresh(), [3, 4, 5]);
        let (truth, mut dropped) = (logits(&mut backend, &model, &tokens, 1).unwrap(), [0, 0]);
        for count in 0..6 {
            backend.drop_commands_after(count);
            let error = logits(&mut backend, &model, &tokens, 1).unwrap_err();
            assert!(matches!(error, Error::Device { .. }));
            let was_transfer = error.to_string().contains("dropped a transfer");
            dropped[usize::from(was_transfer)] += 1;
            if was_transfer {
                assert!(logits(&mut backend, &model, &tokens, 1).is_err());
                backend = fresh();
            }
            assert!(logits(&mut backend, &model, &tokens, 1).unwrap() == truth, "after {error}");
        }
        assert!(dropped[0] > 0 && dropped[1] > 0, "{dropped:?}");
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn a_long_step_is_submitted_layer_by_layer_and_each_part_is_proved() {
    if skipped() {
        return;
    }
    let model = open(&Spec { size: Size { layers: 6, ..Size::MICRO }, ..micro() });
    let mut backend = load(&model, &options(true));
    for (tokens, submitted, drops) in [(127, 0, false), (128, 6, false), (128, 6, true)] {
        let (conversation, before) = (Conversation::new(&mut backend, tokens).unwrap(), backend.submissions());
        if drops {
            backend.drop_commands_after(3);
        }
        record_span(&mut backend, &model, Span { outputs: 1, ..conversation.span(&[1; 128][..tokens]) });
        assert_eq!((backend.submissions() - before, harness::finish(&mut backend, 0).is_err()), (submitted, drops));
    }
}
