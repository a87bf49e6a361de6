//! The launches of the router, the expert cache and the experts.

use redlite_backend::{Branches, Result};

use super::{Encoder, LONE, Loaded, Opens, Operation, Release, SWEEP, WIDE, WIDTHS_CHECKED};
use crate::abi::{
    Choose, Combine, Experts, Fetch, NARROW_TOKENS, PAIR_HEADROOM, Place, Product, Ptr, Route, Routes, Sort, Sweep,
    WIDE_TOKENS,
};
use crate::driver::{Kernel, Shape};
use crate::geometry::Cut;
use crate::host::HostTier;
use crate::room::choice_bytes;
use crate::scratch::most_bundles;
use crate::sweep::SweepCut;
use crate::weights::columns;

const CHOOSE: Kernel<Route> = Kernel::new("choose");
const SORT_PAIRS: Kernel<Sort> = Kernel::new("sort_pairs");
const PLACE: Kernel<Place> = Kernel::new("place");
const FETCH: Kernel<Fetch> = Kernel::new("fetch");
const COMBINE: Kernel<Combine> = Kernel::new("combine");

/// So few tokens seldom share an expert, and go faster pair by pair than sorted by expert.
const MOST_PAIRWISE_TOKENS: usize = 4;
/// With more pairs than this to an expert on average, the sweep would decode too many experts twice.
const MOST_SWEPT_PAIRS: usize = 3;

/// How a step's pairs meet their experts.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it lives for one launch")]
enum Method {
    /// Each pair alone, straight into the residual stream.
    Pairwise,
    /// These have gate and up, then down.
    Swept([SweepCut; 2]),
    Wide([Cut; 2]),
}

/// The launch of a kernel that sees all of a step's pairs.
fn one_block(shared: usize) -> Shape {
    Shape::new([1; 3], 1024).sharing(shared)
}

impl Loaded {
    /// The experts that a layer's router chose, by pair.
    pub fn chosen(&self, layer: usize) -> Ptr<i32> {
        self.scratch.chosen.at(layer * self.scratch.most_pairs)
    }

    /// Whether a step may want more experts of a layer than the cache has slots, and so needs the overflow area.
    pub fn overflows(&self, tokens: usize) -> bool {
        (tokens * self.model.shape.top_k).min(self.model.shape.experts) > self.routed.size.kept + self.routed.size.lent
    }

    /// Whether the host must count the experts that a step wants, since no kernel sees all its pairs.
    pub fn counts_on_host(&self, tokens: usize) -> bool {
        tokens == 1 && self.routed.cache().is_none()
    }
}

impl Encoder<'_> {
    fn routes(&self, layer: usize, branches: Branches) -> Routes {
        let shape = &self.loaded.model.shape;
        let shared = shape.shared_width > 0 && branches != Branches::Routed;
        Routes {
            experts: self.loaded.chosen(layer),
            weights: self.loaded.scratch.route_weights,
            tokens: self.outline.tokens as i32,
            top_k: shape.top_k as i32,
            first_place: if branches == Branches::Shared { shape.top_k as i32 } else { 0 },
            end_place: shape.top_k as i32 + i32::from(shared),
        }
    }

    fn method(&self, layer: usize, branches: Branches) -> Method {
        let (Loaded { model, dense, geometry, .. }, tokens) = (self.loaded, self.outline.tokens);
        let (up, down) = (&dense.layers[layer].up, &dense.layers[layer].down);
        if tokens <= MOST_PAIRWISE_TOKENS {
            return Method::Pairwise;
        }
        let sparse = tokens * model.shape.top_k <= MOST_SWEPT_PAIRS * model.shape.experts;
        let shared = self.routes(layer, branches).end_place as usize > model.shape.top_k;
        let swept = geometry.sweep_experts(up, down, if shared { tokens } else { 0 }).filter(|_| sparse);
        let wide = || geometry.wide_experts(up, down, most_bundles(model, tokens, WIDE_TOKENS));
        match swept {
            Some(cuts) => Method::Swept(cuts),
            None if tokens <= NARROW_TOKENS => Method::Pairwise,
            None => wide().map_or(Method::Pairwise, Method::Wide),
        }
    }

    pub(super) fn chooses_late(&self, layer: usize, next: Option<&Operation>) -> bool {
        self.outline.tokens == 1 && next == Some(&Operation::Experts(layer, Branches::Both))
    }

    /// The router's products. Pair by pair the shared expert's first two join them, on multiprocessors that would idle.
    pub(super) fn score(&mut self, layer: usize) -> Result<Choose> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        let weights = &dense.layers[layer];
        let most = if matches!(self.method(layer, Branches::Both), Method::Pairwise) { 4 } else { 2 };
        let matrices = &weights.router[..weights.router.len().min(most)];
        self.queue.part = "router";
        self.project(weights.moe_norm, matrices, Opens::Experts)?;
        let at = columns(matrices);
        let gate_at = if matrices.len() > 1 { at[1] as i32 } else { -1 };
        Ok(Choose {
            scores: scratch.projected,
            stride: at[matrices.len()] as i32,
            experts: model.shape.experts as i32,
            gate_at,
        })
    }

    pub(super) fn route(&mut self, layer: usize) -> Result<()> {
        let route = Route { routes: self.routes(layer, Branches::Both), choose: self.score(layer)? };
        let shape = Shape::new([self.outline.tokens, 1, 1], 256).sharing(choice_bytes(self.loaded.model.shape.experts));
        self.queue.launch(CHOOSE, shape, Release::Early, &route)
    }

    /// Brings the experts that the step wants to the device, and gives their addresses.
    fn gather(&mut self, layer: usize, routes: Routes, choose: Choose, host: &HostTier) -> Result<Ptr<u64>> {
        let Loaded { model, scratch, routed, geometry, .. } = self.loaded;
        let (size, stride) = (routed.size, routed.stride(layer));
        let slots = size.kept + size.lent;
        let place = Place {
            routes,
            choose,
            slots: scratch.slots.at(layer * slots),
            clock: scratch.clocks.at(layer),
            counters: scratch.counters,
            addresses: scratch.addresses,
            misses: if layer < host.mirror.len() { scratch.misses } else { host.list.start() },
            kept_at: routed.kept_at(layer),
            lent_at: routed.lent_at(layer),
            overflow_at: routed.overflow_at(),
            stride,
            kept: size.kept as i32,
            usable: if self.loaded.overflows(self.outline.tokens) { size.kept } else { slots } as i32,
            experts: model.shape.experts as i32,
        };
        self.queue.part = "cache";
        self.queue.launch(
            PLACE,
            one_block(16 * model.shape.experts + choice_bytes(model.shape.experts)),
            Release::Early,
            &place,
        )?;
        match host.mirror.get(layer) {
            Some(mirror) => {
                let fetch = Fetch { misses: scratch.misses, source: mirror.start::<u8>().0, stride };
                self.queue.launch(FETCH, Shape::new([geometry.multiprocessors, 1, 1], 256), Release::Early, &fetch)?;
            }
            None => {
                host.serve_misses(self.gpu, model, layer)?;
                self.queue.unlink();
            }
        }
        Ok(scratch.addresses)
    }

    /// `choose` has scores if the router's choice is still to be made. `next` is the operation that follows.
    pub(super) fn experts(
        &mut self,
        layer: usize,
        branches: Branches,
        mut choose: Choose,
        next: Option<&Operation>,
    ) -> Result<()> {
        let Loaded { model, dense, scratch, routed, geometry, .. } = self.loaded;
        let (shape, weights, tokens) = (&model.shape, &dense.layers[layer], self.outline.tokens);
        let routes = self.routes(layer, branches);
        let places = (routes.end_place - routes.first_place) as usize;
        if places == 0 {
            return Ok(());
        }
        let mut experts = Experts { addresses: Ptr::NULL, first: routed.kept_at(layer), stride: routed.stride(layer) };
        if let Some((_, host)) = routed.cache().filter(|_| branches != Branches::Shared) {
            experts.addresses = self.gather(layer, routes, std::mem::take(&mut choose), host)?;
        }

        let method = self.method(layer, branches);
        let sorted = !matches!(method, Method::Pairwise);
        let counts = routed.cache().is_none() && !self.loaded.counts_on_host(tokens);
        self.queue.part = "experts";
        if sorted || counts {
            let sort = Sort {
                routes,
                bundles: scratch.bundles,
                counters: if counts { scratch.counters } else { Ptr::NULL },
                experts: shape.experts as i32,
                bundle_pairs: if matches!(method, Method::Swept(..)) { NARROW_TOKENS } else { WIDE_TOKENS } as i32,
            };
            self.queue.launch(SORT_PAIRS, one_block(4 * shape.experts), Release::Early, &sort)?;
        }
        let (hidden, width) = (shape.hidden as i32, shape.expert_width.max(shape.shared_width) as i32);
        let (scale, at) = (shape.scales.residual, columns(&weights.router));
        let (input, inner, bundles) = (scratch.normed, scratch.inner, scratch.bundles);
        let output = if sorted { scratch.projected } else { scratch.residual }.cast();
        let complete = |product, (input, input_stride), (output, output_stride)| Product {
            input,
            input_stride,
            output,
            output_stride,
            routes,
            experts,
            bundles,
            choose: Choose { stride: at[weights.router.len()] as i32, ..choose },
            shared_sums: scratch.projected.at(at[weights.router.len().min(2)]),
            shared_width: shape.shared_width as i32,
            scale,
            add: 1,
            ..product
        };
        let mut up_then_down = |kernel: Kernel<Product>, [up, down]: [Cut; 2]| {
            self.queue.part = "experts up";
            self.queue.launch(
                kernel,
                up.shape,
                Release::Late,
                &complete(up.product, (input, hidden), (inner, width)),
            )?;
            self.queue.part = "experts down";
            let product = complete(down.product, (inner, width), (output, hidden));
            self.queue.launch(kernel, down.shape, Release::Early, &product)
        };
        match method {
            Method::Pairwise => {
                let cuts = [
                    geometry.narrow_up(&weights.up, shape.experts, places, tokens),
                    geometry.narrow_down(&weights.down, places, tokens),
                ];
                return up_then_down(LONE, cuts.map(|cut| cut.expect(WIDTHS_CHECKED)));
            }
            Method::Wide(cuts) => up_then_down(WIDE, cuts),
            Method::Swept([up, down]) => {
                let complete = |sweep, (input, input_stride), (output, output_stride): (_, i32)| {
                    let (places, output_bytes) = (routes.top_k + 1, 2 * output_stride);
                    Sweep { input, input_stride, output, output_bytes, experts, bundles, places, ..sweep }
                };
                self.queue.part = "experts up";
                self.queue.launch(
                    SWEEP,
                    up.shape,
                    Release::Late,
                    &complete(up.sweep, (input, hidden), (inner, width)),
                )?;
                self.queue.part = "experts down";
                let sweep = Sweep { scale: 1.0 / PAIR_HEADROOM as f32, ..down.sweep };
                self.queue.launch(SWEEP, down.shape, Release::Early, &complete(sweep, (inner, width), (output, hidden)))
            }
        }?;
        let threads = self.norm_threads();
        let blocks = Shape::new([shape.hidden.div_ceil(4 * threads), tokens, 1], threads);
        let next_norm = match next {
            Some(&Operation::Mixer(next)) if blocks.grid[0] == 1 => dense.layers[next].mixer_norm,
            _ => Ptr::NULL,
        };
        self.normed = next_norm.0 != 0;
        let combine = Combine { routes, pairs: output, norm: self.norm(next_norm, Ptr::NULL, scratch.normed), scale };
        self.queue.launch(COMBINE, blocks, Release::Early, &combine)
    }
}
