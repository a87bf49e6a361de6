//! A backend's host memory is limited, and then it is not.

use redlite_backend::{Backend, KvType};
use redlite_engine::{Feed, for_each_logits};
use redlite_model::Model;
use redlite_oracle::widen;
use redlite_synth::{Random, Size};

use super::{Load, Tally, open, small};
use crate::{Error, Result};

/// Of a prompt that uses most experts, and of some tokens after it.
fn logits(model: &Model, backend: &mut dyn Backend) -> Result<Vec<f32>> {
    let (tokens, mut all) = (Random::new(5).tokens(120, model.shape.vocab), Vec::new());
    for (tokens, chunk, first_output) in [(&tokens[..], None, 119), (&tokens[..8], Some(1), 0)] {
        for_each_logits(model, backend, Feed { tokens, chunk, first_output, mtp: false }, |_, row| {
            all.extend(row);
            Ok::<_, Error>(())
        })?;
    }
    Ok(all)
}

pub fn check(load: Load, tally: &mut Tally) -> Result<()> {
    let model = open(&small(Size { layers: 6, hidden: 128, experts: 32, expert_width: 512, ..Size::MICRO }))?;
    let backend = &mut *load(&model, KvType::F32)?;
    // A backend may hold conversations in larger pieces, of which this keeps one.
    backend.new_page()?;
    let (truth, full) = (widen(&logits(&model, backend)?), backend.held());
    let rest = full.total() - full.experts;
    let mut held = Vec::new();
    for limit in [rest + full.experts / 4 * 3, rest + full.experts / 3, 0, rest + full.experts / 2, u64::MAX] {
        backend.limit_memory(limit)?;
        let at_once = backend.held().total();
        tally.compare(&format!("a limit of {limit}"), &logits(&model, backend)?, &truth, 0.0);
        held.push(backend.held().experts);
        // The least cache is a small part of these experts.
        if at_once > limit.max(rest + full.experts / 4) {
            tally.failure.get_or_insert(format!("{at_once} bytes are held under a limit of {limit}"));
        }
    }
    if !(0 < full.experts && held[2] < held[3] && held[3] < held[4] && held[4] > full.experts / 10 * 9) {
        tally.failure.get_or_insert(format!("from {} bytes of experts, the cache went through {held:?}", full.experts));
    }
    backend.forget_experts()?;
    if backend.cached_experts()?.contains(&true) && backend.held().experts == held[4] {
        tally.failure.get_or_insert("experts that were read after loading were not forgotten".into());
    }
    tally.compare("experts that were forgotten", &logits(&model, backend)?, &truth, 0.0);
    Ok(())
}
