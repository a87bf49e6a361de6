//! Replays a model's routing over real text against several cache policies, and prints the misses of each.
//!
//! ```sh
//! cargo run --release --example cache_study -- granite.gguf prose.txt code.py
//! ```

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use redlite_backend::{Input, Inspect, PAGE_TOKENS, Span, Step};
use redlite_chat::Tokenizer;
use redlite_engine::{Resources, load_backend};
use redlite_experts::{Cache, Policy, SlotLayout};
use redlite_model::{Model, Op, Preceding};

/// Tokens taken from each text.
const TOKENS: usize = 2048;
/// Cache sizes, as percentages of all the experts.
const SIZES: [u64; 4] = [10, 25, 50, 75];

/// One token in one layer.
#[derive(Clone, Default)]
struct Visit {
    layer: usize,
    chosen: Vec<u32>,
    /// What the router would have chosen before the experts of the layer below ran, the best first.
    early: Vec<u32>,
    /// The same after them, but before the layer's own mixer.
    late: Vec<u32>,
}

fn main() -> Result<()> {
    let mut args = std::env::args_os().skip(1);
    let model = Model::open(args.next().context("usage: cache_study MODEL TEXT...")?)?;
    let top_k = model.moes().next().context("a dense model has no experts to cache")?.router.top_k;
    let tokenizer = Tokenizer::new(model.file.metadata())?;
    let resources = Resources { backend: Some("cpu".into()), ..Resources::default() };
    let mut backend = load_backend(&model, &resources, 1, &|_, _| ())?;
    let mut trace = Vec::new();
    for path in args {
        let ids = tokenizer.encode(&std::fs::read_to_string(path)?);
        trace.extend(visits(&mut *backend, &model, top_k, &ids[..ids.len().min(TOKENS)])?);
    }
    let (layers, layout) = (model.moes().count(), SlotLayout::new(&model));
    let tokens = trace.len() / layers;
    println!("Misses for each token, of {} experts used, over {tokens} tokens\n", layers * top_k);
    println!(
        "| Cache, as a share of all experts | {} |\n|---|--:|--:|--:|--:|",
        SIZES.map(|n| format!("{n}%")).join(" | ")
    );
    let row = |name: &str, misses: &dyn Fn(u64) -> u64| {
        let cells = SIZES.map(|size| format!("{:.1}", misses(layout.all_bytes() * size / 100) as f64 / tokens as f64));
        println!("| {name} | {} |", cells.join(" | "));
    };

    let (pools, experts) = (layout.pool_of_layer(), model.experts_per_moe());
    let sized = |bytes, policy| Cache::new(pools, experts, &layout.slots(bytes), policy);
    row("Plain LRU", &|bytes| evict_by_rank(&trace, pools, &layout.slots(bytes), |now, _| now));
    for half_life in [1.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0] {
        let name = format!("Decaying counts, half-life {half_life}");
        row(&name, &|bytes| replay(&trace, &sized(bytes, Policy { half_life }), (0, 0)).0);
    }
    row("The optimum, which knows the future", &|bytes| {
        evict_by_rank(&trace, pools, &layout.slots(bytes), |_, next| !next)
    });

    let largest = pools.iter().map(|&pool| layout.slot_bytes(pool) as u64).max().unwrap_or(1);
    row("Default policy, every slot the largest size", &|bytes| {
        replay(&trace, &Cache::new(&vec![0; layers], experts, &[(bytes / largest) as usize], Policy::default()), (0, 0))
            .0
    });
    for (when, early, late) in [("early", top_k / 2, 0), ("early", top_k, 0), ("late", 0, top_k)] {
        let run = |bytes| replay(&trace, &sized(bytes, Policy::default()), (early, late));
        let name = format!("Default policy, {} {when} prefetches", early + late);
        row(&format!("{name}: misses not foreseen"), &|bytes| run(bytes).0);
        row(&format!("{name}: experts read"), &|bytes| run(bytes).1);
    }
    Ok(())
}

/// A text's visits, in the order in which decoding would make them.
fn visits(backend: &mut dyn Inspect, model: &Model, top_k: usize, ids: &[u32]) -> Result<Vec<Visit>> {
    let moes: Vec<_> = model.trunk().filter(|&block| matches!(model.blocks[block].op, Op::Moe(_))).collect();
    let (state, layers) = (backend.new_state()?, moes.len());
    let (mut pages, mut visits) = (Vec::new(), vec![Visit::default(); ids.len() * layers]);
    for (position, tokens) in (0..).step_by(PAGE_TOKENS).zip(ids.chunks(PAGE_TOKENS)) {
        pages.push(backend.new_page()?);
        let before = Preceding::of(&ids[..position]);
        let span = Span {
            input: Input::Ids(tokens),
            position,
            before,
            pictures: &[],
            state,
            pages: &pages,
            snapshots: &[],
            outputs: 0,
        };
        backend.begin(&Step::new(backend.plan(), &[span])?.keeping_hidden(true))?;
        let (mut early, mut done) = (vec![0; tokens.len() * top_k], 0);
        for (layer, &block) in moes.iter().enumerate() {
            let late = backend.route(block)?.experts;
            backend.run(std::mem::replace(&mut done, block + 1)..block)?;
            let early = std::mem::replace(&mut early, backend.route(moes[(layer + 1) % layers])?.experts);
            let chosen = backend.route(block)?.experts;
            backend.run(block..done)?;
            for token in 0..tokens.len() {
                let [chosen, early, late] = [&chosen, &early, &late].map(|all| all[token * top_k..][..top_k].into());
                visits[(position + token) * layers + layer] = Visit { layer, chosen, early, late };
            }
        }
        backend.submit()?;
        backend.wait()?;
    }
    Ok(visits)
}

/// Runs the real cache with some early or some late prefetches. Gives the misses that no prefetch foresaw, and all the experts read.
fn replay(trace: &[Visit], cache: &Cache, prefetches: (usize, usize)) -> (u64, u64) {
    let mut unforeseen = 0;
    for Visit { layer, chosen, early, late } in trace {
        let predicted = early[..prefetches.0].iter().chain(&late[..prefetches.1]);
        let absent = predicted.filter(|&&expert| *layer > 0 && cache.find(*layer, expert).is_none());
        drop(cache.prepare(*layer, &absent.copied().collect::<Vec<_>>()).map(|prefetches| prefetches.commit()));
        cache.record(*layer, chosen, chosen.len());
        for &expert in chosen {
            let lease = cache.prepare(*layer, &[expert]).expect("nothing is pinned").commit();
            unforeseen += u64::from(!lease.places()[0].hit);
        }
    }
    (unforeseen, cache.counters().misses)
}

/// The misses of a cache that evicts the lowest `rank(time of last use, time of next use)`.
fn evict_by_rank(trace: &[Visit], pools: &[usize], slots: &[usize], rank: fn(usize, usize) -> usize) -> u64 {
    let uses: Vec<_> =
        trace.iter().flat_map(|visit| visit.chosen.iter().map(|&expert| (visit.layer, expert))).collect();
    let (mut next_use, mut seen) = (vec![0; uses.len()], std::collections::HashMap::new());
    for (now, &key) in uses.iter().enumerate().rev() {
        next_use[now] = seen.insert(key, now).unwrap_or(usize::MAX);
    }
    let (mut held, mut misses) = (vec![BTreeSet::new(); slots.len()], 0);
    for (now, &key) in uses.iter().enumerate() {
        let (pool, new_rank) = (pools[key.0], rank(now, next_use[now]));
        let old_rank = seen.insert(key, new_rank).unwrap_or_default();
        if !held[pool].remove(&(old_rank, key)) {
            misses += 1;
            if held[pool].len() == slots[pool] {
                held[pool].pop_first();
            }
        }
        held[pool].insert((new_rank, key));
    }
    misses
}
