//! The launches of the router and the experts.

use redlite_backend::Result;

use super::products::{Dense, GEMM, GROUPED_GEMM, WARPGROUP_GEMM};
use super::{Encoder, Loaded, one_block};
use crate::abi::{
    Choose, Combine, Count, Experts, FEW_TOKENS, GEMM_TOKENS, Grouped, MMA_TOKENS, MOST_TOP_K, PAIR_HEADROOM, Product,
    Ptr, Route, Routes, STEP_COLS, Sort, WARPGROUP_TOKENS,
};
use crate::driver::{Kernel, LaunchConfig};
use crate::geometry::Cut;
use crate::grouped::GroupedCut;
use crate::queue::Release;
use crate::scratch::most_bundles;
use crate::shared_memory::choice_bytes;
use crate::stored::columns;
use crate::weights::{BlockWeights, MoeWeights};

const CHOOSE: Kernel<Route> = Kernel::new("choose");
const SORT_PAIRS: Kernel<Sort> = Kernel::new("sort_pairs");
const COUNT_WANTED: Kernel<Count> = Kernel::new("count_wanted");
const COMBINE: Kernel<Combine> = Kernel::new("combine");

/// With more pairs than this to an expert on average, the grouped GEMM would decode too many experts twice.
const MOST_GROUPED_PAIRS: usize = 3;

/// How a step's pairs meet their experts.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it lives for one launch")]
enum Method {
    /// Each pair alone, straight into the residual stream.
    Pairwise,
    /// These have gate and up, then down.
    Grouped([GroupedCut; 2]),
    Gemm([Cut; 2]),
    Warpgroups([Cut; 2]),
}

impl Method {
    fn bundle_pairs(&self) -> usize {
        match self {
            Self::Pairwise | Self::Grouped(_) => MMA_TOKENS,
            Self::Gemm(_) => GEMM_TOKENS,
            Self::Warpgroups(_) => WARPGROUP_TOKENS,
        }
    }
}

impl Loaded {
    /// The experts that a mixture's router chose, by pair.
    pub fn chosen(&self, moe: &MoeWeights) -> Ptr<i32> {
        self.scratch.chosen.at(moe.number * self.scratch.most_pairs)
    }

    /// The most distinct experts that a step can want of a mixture.
    pub fn most_wanted(&self, tokens: usize) -> usize {
        self.dense.moes().map(|moe| (tokens * moe.top_k).min(moe.experts())).max().unwrap_or(0)
    }

    /// Whether the host must count the experts that a step wants, since no kernel sees all its pairs.
    pub fn counts_on_host(&self, tokens: usize) -> bool {
        tokens == 1 && self.routed.is_resident
    }
}

impl Encoder<'_> {
    pub(super) fn moe(&mut self, block: &BlockWeights, moe: &MoeWeights, next_norm: Ptr<f32>) -> Result<()> {
        // Few tokens' choice is made by the first kernel that needs it, which saves a launch. The cache's makes only one.
        let most = if self.loaded.routed.is_resident { FEW_TOKENS } else { 1 };
        let choose = match self.outline.tokens <= most {
            true => self.score(block, moe)?,
            false => self.route(block, moe).map(|()| Choose::default())?,
        };
        self.experts(block, moe, choose, next_norm)
    }

    pub(super) fn routes(&self, moe: &MoeWeights) -> Routes {
        Routes {
            experts: self.loaded.chosen(moe),
            weights: self.loaded.scratch.route_weights,
            tokens: self.outline.tokens as i32,
            top_k: moe.top_k as i32,
            places: moe.places() as i32,
            weighting: moe.weighting,
        }
    }

    /// Leaves a mixture's distinct experts to be counted with those of the next ones, in one launch.
    fn count_later(&mut self, moe: &MoeWeights) -> Result<()> {
        let routes = self.routes(moe);
        match &mut self.uncounted {
            Some((first, numbers)) if (first.top_k, numbers.end) == (routes.top_k, moe.number) => numbers.end += 1,
            _ => {
                self.count()?;
                self.uncounted = Some((routes, moe.number..moe.number + 1));
            }
        }
        Ok(())
    }

    /// That launch.
    pub fn count(&mut self) -> Result<()> {
        let Some((routes, numbers)) = self.uncounted.take() else { return Ok(()) };
        let count = Count { routes, wanted: self.loaded.scratch.wanted, stride: self.loaded.scratch.most_pairs as i32 };
        let config = LaunchConfig::new([numbers.len(), 1, 1], FEW_TOKENS * MOST_TOP_K);
        self.queue.launch(COUNT_WANTED, config, Release::Early, &count)
    }

    fn method(&self, moe: &MoeWeights) -> Method {
        let (geometry, tokens, MoeWeights { up, down, .. }) = (self.loaded.geometry, self.outline.tokens, moe);
        // So few tokens seldom share an expert.
        if tokens <= FEW_TOKENS {
            return Method::Pairwise;
        }
        let sparse = tokens * moe.top_k <= MOST_GROUPED_PAIRS * moe.experts();
        let shared_tokens = if moe.shared_width() > 0 { tokens } else { 0 };
        let grouped = geometry.grouped_experts(up, down, shared_tokens).filter(|_| sparse);
        let gemm = || geometry.gemm_experts(up, down, most_bundles(moe, tokens, GEMM_TOKENS));
        let warpgroups = || geometry.warpgroup_experts(up, down, most_bundles(moe, tokens, WARPGROUP_TOKENS));
        match grouped {
            Some(cuts) => Method::Grouped(cuts),
            None if tokens <= MMA_TOKENS => Method::Pairwise,
            None => {
                warpgroups().map(Method::Warpgroups).or_else(|| gemm().map(Method::Gemm)).unwrap_or(Method::Pairwise)
            }
        }
    }

    /// The router's products. Pair by pair the shared expert's first two join them, on multiprocessors that would idle.
    fn score(&mut self, block: &BlockWeights, moe: &MoeWeights) -> Result<Choose> {
        let most = if matches!(self.method(moe), Method::Pairwise) { 4 } else { 2 };
        let matrices = &moe.router[..moe.router.len().min(most)];
        self.queue.part = "router";
        let opening = self.opening(block, matrices)?;
        self.dense(Dense { keeps_input: true, ..opening })?;
        let at = columns(matrices);
        let gate_at = if matrices.len() > 1 { at[1] as i32 } else { -1 };
        let (stride, experts) = (at[matrices.len()] as i32, moe.experts() as i32);
        Ok(Choose { scores: opening.output, bias: moe.router_bias, stride, experts, gate_at })
    }

    pub fn route(&mut self, block: &BlockWeights, moe: &MoeWeights) -> Result<()> {
        let route = Route { routes: self.routes(moe), choose: self.score(block, moe)? };
        let config = LaunchConfig::new([self.outline.tokens, 1, 1], 256).sharing(choice_bytes(moe.experts()));
        self.queue.launch(CHOOSE, config, Release::Early, &route)
    }

    /// `choose` has scores if the router's choice is still to be made.
    pub fn experts(
        &mut self,
        block: &BlockWeights,
        moe: &MoeWeights,
        mut choose: Choose,
        next_norm: Ptr<f32>,
    ) -> Result<()> {
        let Loaded { model, scratch, routed, geometry, .. } = self.loaded;
        let (tokens, routes, activation) = (self.outline.tokens, self.routes(moe), moe.activation);
        let (first, stride) = (routed.resident_at(moe.number), routed.stride(moe.number));
        let [gate_biases, up_biases, down_biases] = moe.biases;
        let mut experts = Experts { addresses: Ptr::NULL, first, stride, biases: [gate_biases, up_biases] };
        if !routed.is_resident {
            experts.addresses = self.gather(block, moe, std::mem::take(&mut choose))?;
        }

        let (method, downs) = (self.method(moe), Experts { biases: [down_biases, Ptr::NULL], ..experts });
        let sorted = !matches!(method, Method::Pairwise);
        let counts = routed.is_resident && !self.loaded.counts_on_host(tokens);
        self.queue.part = "experts";
        if counts && tokens <= FEW_TOKENS {
            self.count_later(moe)?;
        } else if sorted || counts {
            let sort = Sort {
                routes,
                bundles: scratch.bundles,
                wanted: if counts { scratch.wanted } else { Ptr::NULL },
                experts: moe.experts() as i32,
                bundle_pairs: method.bundle_pairs() as i32,
            };
            self.queue.launch(SORT_PAIRS, one_block(4 * moe.experts()), Release::Early, &sort)?;
        }
        let (hidden, width) = (model.shape.hidden as i32, moe.width() as i32);
        let (scale, at) = (block.scale, columns(&moe.router));
        let (input, inner) = match method {
            Method::Warpgroups(_) => (
                self.arrange(scratch.normed, &moe.up[0], tokens)?,
                (scratch.inner, moe.width().next_multiple_of(STEP_COLS) as i32),
            ),
            _ => ((scratch.normed, hidden), (scratch.inner, width)),
        };
        let (bundles, has_biases) = (scratch.bundles, down_biases.0 != 0);
        let gemv = self.gemv_for(&[&moe.up[..], &moe.down].concat(), has_biases);
        let output = if sorted { scratch.projected } else { scratch.branch }.cast();
        let complete = |product, (input, input_stride), (output, output_stride)| Product {
            input,
            input_stride,
            output,
            output_stride,
            routes,
            experts,
            bundles,
            choose: Choose { stride: at[moe.router.len()] as i32, ..choose },
            shared_sums: scratch.projected.at(at[moe.router.len().min(2)]),
            shared_width: moe.shared_width() as i32,
            activation,
            scale,
            add: 1,
            ..product
        };
        let mut up_then_down = |kernel: Kernel<Product>, [up, down]: [Cut; 2]| {
            self.queue.part = "experts up";
            self.queue.launch(kernel, up.config, Release::Late, &complete(up.product, input, inner))?;
            self.queue.part = "experts down";
            let product = Product { experts: downs, ..complete(down.product, inner, (output, hidden)) };
            self.queue.launch(kernel, down.config, Release::Early, &product)
        };
        match method {
            Method::Pairwise => {
                let is_biased = has_biases && !geometry.exact;
                let split = is_biased.then(|| geometry.gemv_down_split(&moe.down, moe.places(), tokens)).flatten();
                let cuts = [
                    geometry.gemv_up(&moe.up, moe.experts(), moe.places(), tokens),
                    split.or_else(|| geometry.gemv_down(&moe.down, moe.places(), tokens)),
                ];
                up_then_down(gemv, cuts.map(|cut| cut.expect("the plan has checked the widths")))
            }
            Method::Gemm(cuts) => up_then_down(GEMM, cuts),
            Method::Warpgroups(cuts) => up_then_down(WARPGROUP_GEMM, cuts),
            Method::Grouped([up, down]) => {
                let complete = |grouped, (input, input_stride), (output, output_stride): (_, i32)| {
                    let (places, output_bytes) = (routes.top_k + 1, 2 * output_stride);
                    Grouped {
                        input,
                        input_stride,
                        output,
                        output_bytes,
                        experts,
                        bundles,
                        chosen: routes.experts,
                        places,
                        activation,
                        ..grouped
                    }
                };
                self.queue.part = "experts up";
                self.queue.launch(GROUPED_GEMM, up.config, Release::Late, &complete(up.grouped, input, inner))?;
                self.queue.part = "experts down";
                let grouped = Grouped { scale: 1.0 / PAIR_HEADROOM as f32, ..down.grouped };
                self.queue.launch(
                    GROUPED_GEMM,
                    down.config,
                    Release::Early,
                    &Grouped { experts: downs, ..complete(grouped, inner, (output, hidden)) },
                )
            }
        }?;
        self.merge(moe)?;
        if !sorted {
            return Ok(());
        }
        self.queue.part = "experts down";
        let threads = self.norm_threads();
        let blocks = LaunchConfig::new([model.shape.hidden.div_ceil(4 * threads), tokens, 1], threads);
        let norm = self.norm_for_next(if blocks.grid[0] == 1 { next_norm } else { Ptr::NULL });
        self.queue.launch(COMBINE, blocks, Release::Early, &Combine { routes, pairs: output, norm, scale })
    }
}
