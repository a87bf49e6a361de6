//! Everything that the host and the kernels must agree on. The build script turns it into a C++ header.
//!
//! An "activation" is a `Half`, or an `f32` in the exact kernels. A "pair" is one token's use of one expert:
//! pair `token × (top_k + 1) + place`, where the last place is the shared expert's.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use redlite_gguf::BlockType;

/// An address on the device.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

// SAFETY: it is a `u64`.
unsafe impl<T> Zeroable for Ptr<T> {}
// SAFETY: it is a `u64`.
unsafe impl<T: Copy + 'static> Pod for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }

    /// The address `count` elements further on.
    pub fn at(self, count: usize) -> Self {
        Self::new(self.0 + (count * size_of::<T>()) as u64)
    }
}

pub type Array<T, const N: usize> = [T; N];

macro_rules! shared_with_kernels {
    ($($(#[$about:meta])* const $constant:ident = $value:expr;)*
     ---
     $($(#[$doc:meta])* struct $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {
        $($(#[$about])* pub const $constant: usize = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            $(#[$doc])*
            pub struct $name { $($(#[$note])* pub $field: $type,)* }
        )*

        /// The same declarations in C++.
        #[allow(dead_code, reason = "the build script calls it")]
        pub fn declarations() -> String {
            [
                $(format!("constexpr int {} = {};\n", stringify!($constant), $constant),)*
                $(concat!(
                    "struct ", stringify!($name), " {", $(" ", stringify!($type), " ", stringify!($field), ";",)* " };\n"
                ).to_owned(),)*
            ].concat()
        }
    };
}

shared_with_kernels! {
    /// Rows of weights in one tensor-core tile.
    const TILE_ROWS = 16;
    /// Columns that a warp multiplies at a time: 32 for each of the four lanes that share a row.
    const STEP_COLS = 128;
    /// Columns in the largest block of any format.
    const SPAN_COLS = 256;
    /// Shared memory of a span of inputs as whole numbers.
    const FIXED_SPAN_BYTES = 640;
    /// Tokens that the tensor cores take at a time.
    const MMA_TOKENS = 8;
    /// A step of at most so many tokens gives each the bits that it would get in a step of its own.
    const FEW_TOKENS = 4;
    /// Between a GEMV block's inputs and its weights: each token's sums of squares.
    const SQUARES_BYTES = 64 * FEW_TOKENS;
    /// With this many, two blocks fit a multiprocessor and no decoder is short of registers.
    const GEMV_WARPS = 12;
    /// Most tokens in a block of the GEMM.
    const GEMM_TOKENS = 64;
    /// Each has two tiles.
    const GEMM_WARPS = 4;
    /// Shared memory of the GEMM's inputs: two steps of halves, and two words for each token.
    const GEMM_INPUT_BYTES = GEMM_TOKENS * (2 * 2 * STEP_COLS + 8);
    /// Most tokens in a block of the warpgroups' GEMM, and its warps, which each have one tile.
    const WARPGROUP_TOKENS = 128;
    const WARPGROUP_GEMM_WARPS = 8;
    /// As for the GEMM, with room to start the steps at a multiple of 1,024 bytes.
    const WARPGROUP_INPUT_BYTES = WARPGROUP_TOKENS * (2 * 2 * STEP_COLS + 8) + 1024;
    /// What the GEMM or the grouped GEMM computes.
    const PRODUCT_DENSE = 0;
    const PRODUCT_UP = 1;
    const PRODUCT_DOWN = 2;
    /// How the router's scores become weights.
    const WEIGHTING_SOFTMAX = 0;
    /// Pairs' outputs are stored as halves, divided by this so that outliers fit.
    const PAIR_HEADROOM = 16;
    /// The most threads of a kernel that takes a token's row, four columns each at a time.
    const COMBINE_THREADS = 1024;
    /// The host learns what so many of a step's last tokens chose. Earlier ones would count for little.
    const LOGGED_TOKENS = 64;
    /// Words that open an entry of the cache's log: the mixture, tokens, hits, misses, and the numbers of the choices
    /// and of the arrivals that follow. An arrival is an expert and its slot.
    const ENTRY_WORDS = 6;
    /// How long a kernel waits for the host: enough for a disk to spin up.
    const PATIENCE_SECONDS = 20;
    /// Words of a [`Round`].
    const ROUND_WORDS = 8;
    const GROUPED_WARPS = 8;
    /// Columns whose inputs a warp of the grouped GEMM keeps in registers.
    const GROUPED_COLS = 2 * SPAN_COLS;
    /// Stages that it copies ahead where there is room, which hides the latency of memory.
    const GROUPED_AHEAD = 3;
    /// Shared memory that tells when each stage has arrived.
    const GROUPED_GATES_BYTES = 128;
    /// Of one warp's sums in one stage, padded.
    const GROUPED_SUMS_BYTES = MMA_TOKENS * (TILE_ROWS + 4) * 4;

    /// Byte offsets of the code books, in shared memory as in the kernels' image. The most used come first.
    const BOOK_IQ2_XXS = 0;
    const BOOK_SIGNS = BOOK_IQ2_XXS + 256 * 4;
    const BOOK_IQ2_XS = BOOK_SIGNS + 128 * 4;
    const BOOK_IQ3_XXS = BOOK_IQ2_XS + 512 * 4;
    const BOOK_IQ3_S = BOOK_IQ3_XXS + 256 * 2;
    const BOOK_IQ1 = BOOK_IQ3_S + 512 * 2;
    const BOOK_IQ2_S = BOOK_IQ1 + 2048 * 4;
    const BOOK_BYTES = BOOK_IQ2_S + 1024 * 4;
    /// The first two books, with each word in every bank.
    const SPREAD_BOOK_BYTES = 32 * BOOK_IQ2_XS;
    /// An entry of the IQ1 grid has its levels from this bit on, the highest at which a half is still linear in them.
    const IQ1_FIRST_BIT = 4;

    /// The vision tower's heads are padded to this many numbers.
    const PATCH_DIM = 80;
    /// Pixels along a patch.
    const PATCH_SIDE = 16;
    /// Queries in a block of its attention, which has as many threads.
    const PATCH_QUERIES = 128;

    const PAGE_TOKENS = 64;
    /// Dimensions of a key or value that share a scale, in a page of bytes.
    const KV_BLOCK = 32;
    /// Keys that flash attention takes at a time.
    const FLASH_KEYS = 32;
    /// Columns of the residual stream to which a warp adds a bias.
    const BIAS_COLS = 128;
    /// Of a block that copies rings, 16 bytes each. Any page of a ring is a whole number of such blocks.
    const RING_THREADS = 256;
    /// Groups that a block of the indexer scores.
    const SCORED_GROUPS = 8 * TILE_ROWS;
    /// Of the block that chooses a token's groups.
    const CHOOSING_THREADS = 1024;
    /// The most warps of a hyper-connection's own products. With this many, a block fits beside one of the GEMV.
    const HYPER_WARPS = 10;
    const NGRAM_THREADS = 256;
    /// Earlier inputs that DeltaNet's convolution keeps.
    const HISTORY = 3;
    /// Decoded tokens whose changes a head's matrix may lack. It is written back only once in one more than this many.
    const MOST_PENDING = 3;
    /// Floats of a head's [`Pending`].
    const PENDING_LEN = 12;
    const MOST_TOP_K = 64;
    /// Shared memory for the router's choice, besides eight bytes for each expert.
    const CHOICE_BYTES = 768;
    /// Columns of a head's state in one block of the scan.
    const SCAN_COLS = 32;
    /// Tokens that the scan brings into shared memory at a time.
    const SCAN_TOKENS = 16;
    /// The width of head that the scan in chunks takes, the columns of its state in a block, and its shared memory.
    const CHUNKS_DIM = 128;
    const CHUNKS_COLS = 64;
    const CHUNKS_BYTES = 93 << 10;
    /// Most tokens that the sampler hands to the host, and the threads of its block.
    const CANDIDATES = 1024;
    /// Blocks that search a row of logits for its best token.
    const SEARCHERS = 16;
    ---

    /// How a kernel follows the one before it. It is every kernel's second argument.
    struct Chain {
        /// Where to write the times at which it started and got its inputs, or null.
        trace: Ptr<u64>,
        /// Lets the next kernel start before this one has its inputs.
        early: i32,
    }

    /// One span of a step. `state` and `pages` index [`Batch::chunks`].
    #[derive(Pod, Zeroable)]
    struct Sequence {
        first: i32,
        tokens: i32,
        position: i32,
        state: i32,
        pages: i32,
        first_snapshot: i32,
        snapshots: i32,
    }

    /// A copy of a state to take after some tokens of a span. `state` indexes [`Batch::chunks`].
    #[derive(Pod, Zeroable)]
    struct Checkpoint {
        after: i32,
        state: i32,
    }

    #[derive(Pod, Zeroable)]
    struct Token {
        /// Negative if its row of the residual stream has been given.
        id: i32,
        sequence: i32,
    }

    /// How a rotated pair turns.
    #[derive(Pod, Zeroable)]
    struct Frequency {
        /// For each step along its axis.
        turns: f64,
        /// Which of a place's three numbers counts.
        axis: u64,
    }

    /// A block's share of a span's queries. Row `r` is token `r / group`, head `r % group` of a KV head's group.
    #[derive(Pod, Zeroable)]
    struct QueryTile {
        sequence: i32,
        first_row: i32,
        end_row: i32,
    }

    /// The description of a step.
    struct Batch {
        tokens: Ptr<Token>,
        sequences: Ptr<Sequence>,
        /// For each span, the time, row and column of a page of tokens before it, and then of its own.
        places: Ptr<i32>,
        checkpoints: Ptr<Checkpoint>,
        query_tiles: Ptr<QueryTile>,
        /// The tokens that get logits.
        outputs: Ptr<i32>,
        /// Addresses of pages and of the pieces of states.
        chunks: Ptr<u64>,
    }

    /// A matrix as stored.
    struct Weights {
        /// For a routed expert, the offset within the expert.
        address: u64,
        /// What multiplies it, or each routed expert's; or null.
        scales: Ptr<f32>,
        kind: i32,
        rows: i32,
        cols: i32,
        /// Bytes of [`SPAN_COLS`] columns, and from one row to the next.
        span: i32,
        row_bytes: i32,
        /// Columns that a warp brings into shared memory at a time.
        panel: i32,
        /// Where its outputs start, when several matrices share a launch.
        first_tile: i32,
        first_block: i32,
        /// Warps, or in the GEMM blocks, that share a tile, and the columns of each.
        splits: i32,
        share: i32,
        /// Bytes from one row to the next in shared memory.
        row_stride: i32,
        /// 2 if a warp of the GEMV copies one panel while it multiplies another; otherwise 1.
        buffers: i32,
        /// A block's shared memory has the part of the code books that it reads, then inputs, then tiles of weights.
        /// The books end at [`SPREAD_BOOK_BYTES`] if they are spread.
        book_start: i32,
        book_end: i32,
        weights_at: i32,
        tile_bytes: i32,
    }

    /// An RMS norm of rows of the residual stream, giving activations.
    struct Norm {
        source: Ptr<f32>,
        /// Which rows, or null for all.
        rows: Ptr<i32>,
        weights: Ptr<f32>,
        output: Ptr<u8>,
        width: i32,
        epsilon: f32,
    }

    /// `g × sigmoid(slope × g) × (u + offset)`, where `g` is the gate, at most `limit`, and `u` is up, within ±`limit`.
    struct Activation {
        limit: f32,
        slope: f32,
        offset: f32,
    }

    /// The router's choice, by pair.
    struct Routes {
        experts: Ptr<i32>,
        weights: Ptr<f32>,
        tokens: i32,
        top_k: i32,
        /// The experts of a token: one more if there is a shared one.
        places: i32,
        weighting: i32,
    }

    /// Pairs that use one expert, as many as a kernel takes at a time.
    struct Bundle {
        /// Negative for the shared expert.
        expert: i32,
        /// Index into [`Bundles::pairs`].
        first: i32,
        count: i32,
    }

    /// A step's pairs, sorted by expert.
    struct Bundles {
        count: Ptr<i32>,
        list: Ptr<Bundle>,
        pairs: Ptr<i32>,
    }

    /// Where a mixture's routed experts are.
    struct Experts {
        /// The address of each expert that the step uses, or null when all lie in order from `first`.
        addresses: Ptr<u64>,
        first: u64,
        stride: u64,
        /// `[expert][row]`, of gate and up or of down alone. Null without biases.
        biases: Array<Ptr<f32>, 2>,
    }

    /// What the router's choice is made from.
    struct Choose {
        /// Null when the choice has been made.
        scores: Ptr<f32>,
        /// To be added to them, unless it is null.
        bias: Ptr<f32>,
        stride: i32,
        experts: i32,
        /// The column of the shared expert's gate; negative without one.
        gate_at: i32,
    }

    /// The arguments of every matrix kernel.
    struct Product {
        /// Dense: up to four with one input. Up: gate and up, routed then shared. Down: routed, shared.
        matrices: Array<Weights, 4>,
        /// Activations, unless `norm` has a source.
        input: Ptr<u8>,
        norm: Norm,
        output: Ptr<u8>,
        routes: Routes,
        experts: Experts,
        bundles: Bundles,
        choose: Choose,
        /// Beside each token's scores: the shared expert's gate products, then its up products.
        shared_sums: Ptr<f32>,
        /// For GEMM blocks that share columns: each warp's sums, and how many warps have left theirs.
        partial: Ptr<f32>,
        arrivals: Ptr<u32>,
        shared_width: i32,
        input_stride: i32,
        output_stride: i32,
        /// Tiles in all dense matrices.
        tiles: i32,
        tokens: i32,
        block_tokens: i32,
        /// Multiplies dense outputs, and all that is added to the residual stream.
        scale: f32,
        /// Adds to the output rather than replacing it.
        add: i32,
        mode: i32,
        /// Whether there is a multiprocessor for every block.
        one_wave: i32,
        /// Of one row of a GEMV block's inputs.
        input_bytes: i32,
        activation: Activation,
        /// Whether a GEMV asks for all its weights at once. If they are many, they leave the L2 cache before their turn.
        prefetches: i32,
        /// Runs of tiles that a block of the warpgroups' GEMM takes.
        rounds: i32,
    }

    /// Copies activations into the order in which the warpgroups' GEMM takes them.
    struct Arrange {
        input: Ptr<u8>,
        output: Ptr<u8>,
        input_stride: i32,
        cols: i32,
    }

    /// A matrix of a grouped GEMM, or a gate with its up. Each stage has a run of rows from each of two addresses.
    struct GroupedPart {
        /// For a routed expert, offsets within the expert.
        addresses: Array<u64, 2>,
        /// As in [`Weights`]: the matrix's, or those of gate and up.
        scales: Array<Ptr<f32>, 2>,
        /// From each address to the matrix's end.
        bytes: Array<i32, 2>,
        kind: i32,
        rows: i32,
        cols: i32,
        /// Where a dense matrix's outputs start in a token's row.
        first_output: i32,
        /// 0 for the routed experts, whose bundles only the device has counted.
        bundles: i32,
        /// In a bundle; and the units in which they are shared out, of so many stages each.
        stages: i32,
        units: i32,
        unit_stages: i32,
        /// Of a unit, on any scale.
        cost: i32,
        /// In a stage, each of eight rows from either run; and the warps that share one.
        tiles: i32,
        splits: i32,
        /// Bytes as stored: from one stage to the next, of a run, of a piece of it, of a row, and of a warp's columns.
        stage_step: i32,
        run_bytes: i32,
        piece_bytes: i32,
        row_bytes: i32,
        split_bytes: i32,
        /// Pieces in 2³² bytes.
        pieces_in_bytes: u32,
        /// Bytes of a run in shared memory.
        run_room: i32,
        /// Stages on their way while one is multiplied: 0, 1 or [`GROUPED_AHEAD`].
        ahead: i32,
    }

    struct Grouped {
        /// Dense: up to four with one input. Otherwise the shared expert, then a routed one.
        parts: Array<GroupedPart, 4>,
        /// Halves.
        input: Ptr<u8>,
        output: Ptr<u8>,
        experts: Experts,
        bundles: Bundles,
        /// The expert of each pair.
        chosen: Ptr<i32>,
        part_count: i32,
        /// Of all but the routed experts.
        fixed_cost: i32,
        /// A block's share of the cost, in units of 2⁻³².
        share: u32,
        tokens: i32,
        places: i32,
        input_stride: i32,
        /// From one token's or pair's outputs to the next.
        output_bytes: i32,
        scale: f32,
        add: i32,
        mode: i32,
        /// Shared memory: the part of the code books in use, then sums, each warp's room for rounding inputs if
        /// any part is IQ1, gates and the ring of stages.
        book_start: i32,
        book_end: i32,
        ring_at: i32,
        activation: Activation,
    }

    struct Embed {
        batch: Batch,
        table: Weights,
        output: Ptr<u8>,
        /// Of each row, one after another.
        copies: i32,
        scale: f32,
    }

    /// A hyper-connection, with its norm.
    struct Hyper {
        /// Down and inject. These are only for the kernels that multiply for themselves.
        down: Array<Weights, 2>,
        up: Weights,
        /// `[token][stream][hidden]`; and which of its tokens, or null for all.
        residual: Ptr<f32>,
        rows: Ptr<i32>,
        /// `[token][hidden]`: the result of a block's operation.
        branch: Ptr<f32>,
        /// `[token][stream]`: the gates with which the streams have yet to take that in, or null.
        owed: Ptr<f32>,
        /// The same for this block's. Null before a head.
        gates: Ptr<f32>,
        /// Null to do no more than pay what is owed.
        norm: Ptr<f32>,
        /// Activations: the normed streams, what up takes, and what the operation takes.
        normed: Ptr<u8>,
        low: Ptr<u8>,
        output: Ptr<u8>,
        /// Of down and inject, and later of up.
        products: Ptr<f32>,
        partial: Ptr<f32>,
        tokens: i32,
        streams: i32,
        hidden: i32,
        rank: i32,
        epsilon: f32,
    }

    /// A table of n-grams, after its products.
    struct Recall {
        batch: Batch,
        /// By token: a key for each stream, then the value.
        projected: Ptr<f32>,
        residual: Ptr<f32>,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        conv_norm: Ptr<f32>,
        conv: Ptr<f32>,
        /// Where a state has the convolution's earlier inputs: in which chunk, and from which byte.
        chunk: i32,
        offset: i32,
        stride: i32,
        hidden: i32,
        /// Of all streams.
        width: i32,
        taps: i32,
        dilation: i32,
        history: i32,
        least_match: f32,
        epsilon: f32,
    }

    /// Adds each token's pairs, as the GEMM or the grouped GEMM left them, to the residual stream.
    struct Combine {
        routes: Routes,
        pairs: Ptr<u8>,
        /// Its source is the residual stream. With weights, it norms the result for the next product.
        norm: Norm,
        scale: f32,
    }

    /// Joins a dense FFN's gate and up.
    struct Activate {
        /// By token: the gate's `width` products, then those of up.
        projected: Ptr<f32>,
        /// Activations, which are to be multiplied by their token's entry of `scales`.
        output: Ptr<u8>,
        scales: Ptr<f32>,
        width: i32,
        activation: Activation,
    }

    /// Adds a dense FFN's outputs, times `scale` and their token's entry of `scales`, to the residual stream.
    struct Accumulate {
        outputs: Ptr<f32>,
        scales: Ptr<f32>,
        /// As in [`Combine`].
        norm: Norm,
        scale: f32,
    }

    /// Adds a direction to every token's residual stream.
    struct Steer {
        direction: Ptr<f32>,
        residual: Ptr<f32>,
        width: i32,
        scale: f32,
    }

    /// The input of an MTP head's first matrix: each row of `norm`, followed by one of `previous`.
    struct Join {
        norm: Norm,
        previous: Ptr<f32>,
    }

    struct Route {
        routes: Routes,
        choose: Choose,
    }

    struct Sort {
        routes: Routes,
        bundles: Bundles,
        /// A count of distinct experts. Null when another kernel counts.
        wanted: Ptr<u64>,
        experts: i32,
        /// The most pairs in a bundle.
        bundle_pairs: i32,
    }

    struct Count {
        /// Those of the first mixture. The next one's experts lie `stride` further on.
        routes: Routes,
        wanted: Ptr<u64>,
        stride: i32,
    }

    /// One slot of the expert cache.
    #[derive(Pod, Zeroable)]
    struct Slot {
        /// The key of the expert in it, plus 1; 0 when it is empty.
        tenant: u32,
        /// The number of the upload that fills it, which counts only while that is under way.
        upload: u32,
        /// The last round that used it.
        used: u64,
    }

    /// It opens the host's offers. Each mixture's first word and count follow, and then the offers: slots of its pool.
    #[derive(Pod, Zeroable)]
    struct Round {
        number: u64,
        /// The first round of which the host did not know.
        since: u64,
        /// Where experts go that find no slot.
        overflow_at: u64,
        /// That may be under way.
        most_uploads: u64,
    }

    #[derive(Pod, Zeroable)]
    struct Miss {
        address: u64,
        expert: u64,
    }

    /// What is on its way between the host and the device.
    struct Traffic {
        /// The number of the last call to the host.
        calls: u64,
        /// When a narrowed link has carried all that it was given.
        link_free_at: u64,
        /// Uploads bring experts that the CPU has computed into their slots, beside the step. They end in order.
        uploads_begun: u32,
        uploads_done: u32,
        /// The present mixture's misses that cross the link at once, and those that the CPU computes.
        linked: u32,
        computed: u32,
        /// Whether the host has failed or not answered, so that no kernel waits for it again.
        has_stopped: u32,
    }

    /// The CPU computes `⌊slope × (misses + uploads under way + 1) − offset⌋` of a mixture's misses.
    #[derive(Pod, Zeroable)]
    struct CpuShare {
        slope: f32,
        offset: f32,
    }

    /// A pair that the CPU computes.
    #[derive(Pod, Zeroable)]
    struct CpuPair {
        expert: u32,
        token: u32,
        weight: f32,
    }

    /// A mixture's request to the host. Its misses are the linked ones and then the computed ones, of which the
    /// first are to be uploaded.
    #[derive(Pod, Zeroable)]
    struct Call {
        /// Written last.
        number: u64,
        mixture: u32,
        tokens: u32,
        linked: u32,
        computed: u32,
        uploaded: u32,
        pairs: u32,
        /// As in [`Traffic`], before this call.
        uploads_begun: u32,
        uploads_done: u32,
    }

    /// The last calls whose transfers and whose results are ready. The host gives up by setting all their bits.
    struct Answer {
        transfers: u64,
        results: u64,
    }

    /// An expert's place on the device, and its gate, up and down matrices in pinned memory.
    #[derive(Pod, Zeroable)]
    struct Transfer {
        to: u64,
        from: Array<u64, 3>,
    }

    /// Host memory through which kernels call the host, and it answers.
    struct Mailbox {
        call: Ptr<Call>,
        misses: Ptr<Miss>,
        pairs: Ptr<CpuPair>,
        /// `[token][hidden]` activations.
        inputs: Ptr<u8>,
        /// Set by a kernel that has waited in vain.
        has_timed_out: Ptr<u64>,
        answer: Ptr<Answer>,
        transfers: Ptr<Transfer>,
        /// `[token][hidden]`.
        results: Ptr<f32>,
        /// By key: where the host's cache has an expert's three matrices pinned; zeros if the host must be asked. It
        /// changes only between steps, and before the last answer to a call.
        directory: Ptr<u64>,
    }

    /// One mixture's pool of the expert cache, and a step's demands on it.
    struct Place {
        routes: Routes,
        choose: Choose,
        /// By key, which is `mixture × experts + expert`: its slot, plus 1; 0 when it is absent.
        table: Ptr<u32>,
        slots: Ptr<Slot>,
        offers: Ptr<u32>,
        /// The first word is the number of those that follow.
        log: Ptr<u32>,
        addresses: Ptr<u64>,
        /// Of the linked misses.
        transfers: Ptr<Transfer>,
        /// The matrices of the mixture's first expert, if the host has all in order; if not, zeros.
        sources: Array<u64, 3>,
        traffic: Ptr<Traffic>,
        mailbox: Mailbox,
        /// Null unless the step is split.
        share: Ptr<CpuShare>,
        /// The activations that the experts take.
        inputs: Ptr<u8>,
        /// An expert that is all zeros, which stands in for those that the CPU computes.
        zeros_at: u64,
        /// The pool's slots lie in rows, `across` of them in each.
        pool_at: u64,
        row_bytes: u64,
        stride: u64,
        across: u32,
        mixture: i32,
        experts: i32,
        input_bytes: i32,
        /// Whether to look in the directory, and wait for the transfers that it lacks. If not, the host launches all.
        waits: i32,
        scale: f32,
    }

    /// Moves the cache's log to the host, and takes the next offers from there. Without a log it does nothing.
    struct Exchange {
        log: Ptr<u32>,
        host_log: Ptr<u32>,
        offers: Ptr<u32>,
        host_offers: Ptr<u32>,
        offer_words: i32,
    }

    /// Copies missed experts from pinned host memory.
    struct Fetch {
        traffic: Ptr<Traffic>,
        transfers: Ptr<Transfer>,
        /// 0 for as many as there are linked misses.
        count: u32,
        /// Where an expert's up and down matrices start, and where it ends.
        up_at: u32,
        down_at: u32,
        stride: u32,
    }

    /// Waits until a narrower link would have carried the experts that were just copied.
    struct Narrow {
        traffic: Ptr<Traffic>,
        /// Nanoseconds for an expert, on the real link and on the narrow one.
        took: u64,
        takes: u64,
        /// 0 for all linked misses.
        count: u32,
    }

    /// Adds what the CPU has computed to the residual stream.
    struct Merge {
        traffic: Ptr<Traffic>,
        mailbox: Mailbox,
        residual: Ptr<f32>,
        len: i32,
        /// Whether the results may be yet to come.
        waits: i32,
    }

    /// The tokens that a head's matrix has yet to take in. Each one's key and change follow, as `dim` floats each.
    #[derive(Pod, Zeroable)]
    struct Pending {
        /// The same number for each block of the scan, so that each can clear its own.
        counts: Array<i32, 8>,
        decays: Array<f32, 4>,
    }

    /// A DeltaNet. A state is cut into chunks of whole heads; each value head has its own history of
    /// `[HISTORY][query, key, value][dim]`, so that no two blocks share any, then its matrix and its [`Pending`].
    struct Delta {
        batch: Batch,
        /// By token: queries, keys and values, then the gate, β and α at the columns below.
        projected: Ptr<f32>,
        /// By token: the convolved channels, then four floats for each value head, decay and β first.
        prepared: Ptr<f32>,
        output: Ptr<u8>,
        conv: Ptr<f32>,
        decay_bias: Ptr<f32>,
        decay_rate: Ptr<f32>,
        norm: Ptr<f32>,
        stride: i32,
        gate_at: i32,
        beta_at: i32,
        alpha_at: i32,
        key_heads: i32,
        value_heads: i32,
        /// Whether the key heads take turns, rather than each serving neighbouring value heads.
        tiled: i32,
        /// Whether the output's gate is a sigmoid rather than SiLU.
        sigmoid_gate: i32,
        dim: i32,
        /// Value heads in earlier blocks of the model.
        first_head: i32,
        chunk_heads: i32,
        /// Floats from one head of a chunk to the next.
        head_stride: i32,
        epsilon: f32,
    }

    /// The ring of attention with a window. Each of its pages lies in a chunk of the state, as activations.
    struct Window {
        /// Pages for the keys and values of long spans.
        spill: Ptr<u8>,
        /// That a token sees, with itself; 0 without a window.
        tokens: i32,
        pages: i32,
        page_bytes: i32,
        first_chunk: i32,
    }

    /// Attention's indexer.
    struct Index {
        /// By token: the query heads, then the raw key.
        projected: Ptr<f32>,
        /// Activations.
        queries: Ptr<u8>,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        /// `[token][group]`, for the tokens from `first_token` to `end_token`.
        scores: Ptr<f32>,
        /// `[token][top_k + 1]`: each group that it sees, as its page's address times [`PAGE_TOKENS`] plus its first
        /// token's place there. Null when every token sees all.
        chosen: Ptr<u64>,
        stride: i32,
        heads: i32,
        dim: i32,
        group: i32,
        top_k: i32,
        score_stride: i32,
        first_token: i32,
        end_token: i32,
        block_tokens: i32,
    }

    /// Grouped-query attention.
    struct Attend {
        batch: Batch,
        /// By token: queries, then keys, values and the gate at the columns below.
        projected: Ptr<f32>,
        queries: Ptr<u8>,
        output: Ptr<u8>,
        /// `[token][head][split]`: `dim` weighted sums, their highest score, their total weight and two spare floats.
        partial: Ptr<f32>,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        frequencies: Ptr<Frequency>,
        /// Of the queries, keys, values and output. Like the sinks and the norms, any may be null.
        biases: Array<Ptr<f32>, 4>,
        sinks: Ptr<f32>,
        /// What the output's bias, times `scale`, is added to: `[token][hidden]`.
        residual: Ptr<f32>,
        window: Window,
        index: Index,
        /// Where in a chunk its keys start, in bytes.
        page_offset: u64,
        hidden: i32,
        scale: f32,
        stride: i32,
        key_at: i32,
        value_at: i32,
        /// Negative without a gate.
        gate_at: i32,
        heads: i32,
        kv_heads: i32,
        dim: i32,
        rope_dims: i32,
        rope_adjacent: i32,
        rope_magnitude: f32,
        splits: i32,
        /// Keys that a block asks for before it has its queries.
        early_keys: i32,
        score_scale: f32,
        epsilon: f32,
    }

    /// A picture in the vision tower. A launch takes the `count` patches from `first`.
    struct Patches {
        /// `[patch][row, column]`.
        places: Ptr<i32>,
        /// `[row or column][dim / 4][cosine, sine]`.
        turns: Ptr<f32>,
        /// For each row and then each column: where it lies in the table, as a whole number and a fraction.
        taps: Ptr<f32>,
        pixels: Ptr<u8>,
        /// `[patch][width]`.
        residual: Ptr<f32>,
        /// Activations, as `[queries, keys, values][head][patch][PATCH_DIM]`.
        heads_of_all: Ptr<u8>,
        /// What the last product gave, and the next one's activations, for the launch's patches.
        projected: Ptr<f32>,
        output: Ptr<u8>,
        /// A norm's, or the table of positions.
        weights: Ptr<f32>,
        bias: Ptr<f32>,
        /// Null, or what a norm adds to the residual stream once it has read it.
        added: Ptr<f32>,
        /// For each colour, a factor and an offset.
        standardizing: Array<f32, 6>,
        first: i32,
        count: i32,
        /// The picture's, in patches.
        rows: i32,
        columns: i32,
        width: i32,
        heads: i32,
        table_side: i32,
        /// Numbers in a row of `projected`, for a GELU.
        inner: i32,
        is_erf: i32,
        score_scale: f32,
        epsilon: f32,
    }

    #[derive(Pod, Zeroable)]
    struct Penalty {
        token: u32,
        repeat: f32,
        bias: f32,
    }

    /// One token to draw.
    #[derive(Pod, Zeroable)]
    struct Ticket {
        logits: Ptr<f32>,
        penalties: Ptr<Penalty>,
        /// Null allows every token.
        allowed: Ptr<u32>,
        penalty_count: i32,
        /// Lists at least this many best tokens; 0 picks one from the whole row.
        best: i32,
        /// 0 leaves the total weight out.
        temperature: f32,
        min_p: f32,
        uniform: f32,
        padding: u32,
    }

    #[derive(Pod, Zeroable)]
    struct Candidate {
        token: u32,
        score: f32,
    }

    #[derive(Pod, Zeroable)]
    struct Outcome {
        /// Whether every logit was finite.
        finite: i32,
        /// Candidates found, which may be more than were listed.
        count: i32,
        /// Of the whole row, relative to the best token.
        total_weight: f32,
    }

    /// Finds the best token in each of [`SEARCHERS`] parts of each row. Its score is a NaN unless all are finite.
    struct Search {
        logits: Ptr<f32>,
        leaders: Ptr<Candidate>,
        vocab: i32,
        stride: i32,
    }

    struct Sample {
        tickets: Ptr<Ticket>,
        outcomes: Ptr<Outcome>,
        candidates: Ptr<Candidate>,
        scores: Ptr<f32>,
        vocab: i32,
        stride: i32,
    }
}

/// The bytes of the code books that a format reads.
pub fn book_range(kind: BlockType) -> Option<(usize, usize)> {
    use BlockType::*;
    match kind {
        IQ2_XXS => Some((BOOK_IQ2_XXS, BOOK_IQ2_XS)),
        IQ2_XS => Some((BOOK_SIGNS, BOOK_IQ3_XXS)),
        IQ3_XXS | IQ3_S => Some((BOOK_SIGNS, BOOK_IQ1)),
        IQ1_S | IQ1_M => Some((BOOK_IQ1, BOOK_IQ2_S)),
        IQ2_S => Some((BOOK_SIGNS, BOOK_BYTES)),
        _ => None,
    }
}
