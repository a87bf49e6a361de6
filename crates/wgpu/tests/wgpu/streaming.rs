//! Experts that pass through the cache.

use redlite_synth::Random;

use crate::*;

#[test]
#[ignore = "compiles many kernels"]
fn streamed_logits_are_the_resident_ones_and_only_misses_wait() {
    if skipped() {
        return;
    }
    let file = Spec { size: Size { layers: 6, experts: 12, ..Size::MICRO }, ..micro() }.temp();
    let model = Model::open(file.path()).unwrap();
    let (tokens, bytes) = (Random::new(4).tokens(40, model.shape.vocab), std::fs::read(file.path()).unwrap());
    let mut resident = load(&model, &options(true));
    let truth = [1, 3, 20].map(|chunk| (chunk, logits(&mut resident, &model, &tokens, chunk).unwrap()));
    // Read in place, through a cache on the host, and from the host's memory by the GPU itself.
    let (mac, card, pinning) = ((true, 0), (false, 0), (false, 1 << 30));
    let setups = [(mac, 48), (mac, 450), (card, 14), (card, 300), (pinning, 14), (pinning, 60), (pinning, 450)];
    for ((unified, host_memory), kib) in setups {
        let (adjust, cache) = (|found| Hardware { unified, host_memory, ..found }, kib << 10);
        let mut backend = load_as(adjust, &model, &Options { cache: Some(cache), ..options(true) });

        // A failed read must leave no slot that the kernels can still find.
        record(&mut backend, &model, &tokens[..1]);
        std::fs::write(file.path(), []).unwrap();
        assert_eq!(matches!(harness::finish(&mut backend, 0), Err(Error::File(_))), host_memory == 0);
        std::fs::write(file.path(), &bytes).unwrap();

        for (chunk, truth) in &truth {
            let before = backend.expert_stats();
            assert!(logits(&mut backend, &model, &tokens, *chunk).unwrap() == *truth, "{unified} {cache} {chunk}");
            let after = backend.expert_stats();
            let (hits, misses) = (after.hits - before.hits, after.misses - before.misses);
            assert!(misses > 0 && after.evictions > 0 && (after.bytes_uploaded == 0) == unified);
            if *chunk == 1 {
                assert_eq!(hits + misses, 40 * 6 * 2);
                assert!(after.host_waits - before.host_waits <= misses.min(40 * 6) + 40);
                // With spare slots, few misses make the GPU wait.
                assert!(host_memory == 0 || kib < 450 || after.host_waits - before.host_waits < 40 + misses / 4);
            }
        }
        if cache > 100 << 10 {
            logits(&mut backend, &model, &tokens[..1], 1).unwrap();
            logits(&mut backend, &model, &tokens[..1], 1).unwrap();
            let before = backend.expert_stats();
            logits(&mut backend, &model, &tokens[..1], 1).unwrap();
            let after = backend.expert_stats();
            assert!(after.host_waits - before.host_waits <= after.misses - before.misses + 1);
            let (cached, last) = (backend.cached_experts().unwrap(), backend.last_experts().unwrap());
            assert!(last[10..].iter().all(|&expert| cached[5 * 12 + expert as usize]));
        }
    }
}
