// GEMV, for one token in each block: dense products, its experts' gate and up, and their down.
//
// The three are one kernel, since a layer's instructions then fit the GPU's cache of them. Fetching them from memory
// would take longer than the products do. Grid: tiles, tokens, and for up the places.
//
// In a dense product a block may take a few tokens instead, and gives each the bits that it would have alone.
#include "choice.cuh"
#include "fixed.cuh"
#include "gemv.cuh"

template <class A> DEVICE bool is_fixed(const Weights& m) { return sizeof(A) == 2 && is_quantized(m.kind); }

// A token's sums of squares, one for each of the block's warps.
DEVICE float* squares_of(const Weights& m, int token) {
    return &in_arena<float>(m.weights_at - SQUARES_BYTES + token * (SQUARES_BYTES / FEW_TOKENS));
}

// The block must synchronize between the warps' leaving those and this.
DEVICE float norm_factor(const Norm& norm, const Weights& m, int token) {
    float own = lane_id() < warp_count() ? squares_of(m, token)[lane_id()] : 0;
    return rms_factor(warp_sum(own), norm.width, norm.epsilon);
}

DEVICE void leave_squares(const Weights& m, int token, float squares) {
    squares = warp_sum(squares);
    if (lane_id() == 0) squares_of(m, token)[warp_id()] = squares;
}

// The step's token that is a block's nth. Past the last it repeats that.
template <int TOKENS> DEVICE int token_of(const Product& p, int n) {
    return TOKENS == 1 ? blockIdx.y : min(n, p.tokens - 1);
}

// Whole numbers have scales of their own, so unless the norm itself is wanted its factor can wait for the end.
template <class A> DEVICE bool norms_late(const Product& p, const Weights& m) {
    return p.norm.source && !p.norm.output && is_fixed<A>(m);
}

// Awaits the residual stream, and norms the warp's span of it. Gives the lane's sums of squares.
template <class A, int TOKENS> DEVICE void norm_span(const Product& p, const Chain& chain, const Weights& m, int span,
                                                     float4 (&x)[TOKENS][2], float (&squares)[TOKENS]) {
    const Norm& norm = p.norm;
    float4 weights[2];
    read_span(weights, norm.weights, span, norm.width);
    const float* sources[TOKENS];
    UNROLL for (int n = 0; n < TOKENS; n++) {
        int token = token_of<TOKENS>(p, n);
        sources[n] = norm.source + (u64)(norm.rows ? norm.rows[token] : token) * norm.width;
    }
    await_inputs(chain);
    UNROLL for (int n = 0; n < TOKENS; n++) read_span(x[n], sources[n], span, norm.width);
    UNROLL for (int n = 0; n < TOKENS; n++) {
        squares[n] = squares_in(x[n][0]) + squares_in(x[n][1]);
        UNROLL for (int i = 0; i < 2; i++) x[n][i] = x[n][i] * weights[i];
    }
    if (norms_late<A>(p, m)) return;
    UNROLL for (int n = 0; n < TOKENS; n++) leave_squares(m, n, squares[n]);
    __syncthreads();
    UNROLL for (int n = 0; n < TOKENS; n++) {
        float factor = norm_factor(norm, m, n);
        UNROLL for (int i = 0; i < 2; i++) {
            x[n][i] = x[n][i] * factor;
            int col = 8 * threadIdx.x + 4 * i;
            if (norm.output && blockIdx.x == 0 && col < norm.width)
                store((A*)norm.output + token_of<TOKENS>(p, n) * norm.width + col, x[n][i]);
        }
    }
}

// Writes a span of each token's inputs in the form that a matrix takes.
template <class A, int TOKENS>
DEVICE void write_spans(const Weights& m, u32 inputs, u32 apart, int span, const float4 (&x)[TOKENS][2]) {
    if (is_fixed<A>(m)) {
        UNROLL for (int n = 0; n < TOKENS; n++)
            fix_span(inputs + n * apart + span * FIXED_SPAN_BYTES, x[n], is_ternary(m.kind));
        return;
    }
    u32 piece = span * SPAN_COLS / 8 + lane_id();
    UNROLL for (int n = 0; n < TOKENS; n++) {
        A* to = &in_arena<A>(inputs + n * apart + (sizeof(A) == 2 ? piece_at(piece, 0) : 32 * piece));
        store(to, x[n][0]), store(to + 4, x[n][1]);
    }
}

// Adds a panel of weights that are not quantized. One token needs one of the tensor cores' eight columns, so each of a
// step's four pieces gets its own, and its own sums.
template <int KIND, int TOKENS>
DEVICE void multiply_halves(const Tile& tile, u32 inputs, u32 apart, int cols, float (&sum)[TOKENS][2]) {
    u32 lane = from_here(quad_lane());
    ROLLED for (int done = 0; done < cols; done += STEP_COLS) {
        u32 w[2][16];
        tile.decode<KIND>(Tile::group_in(done, cols, lane), w);
        UNROLL for (int n = 0; n < TOKENS; n++) {
            float parts[4][4] = {};
            uint4 x = in_arena<uint4>(inputs + n * apart + 2 * done + piece_at(4 * lane + quad_id() % 4, 0));
            UNROLL for (int i = 0; i < 8; i++) multiply_piece(parts[i / 2], w, i / 2, x, i % 2);
            UNROLL for (int h = 0; h < 2; h++) {
                if (lane == 0) sum[n][h] += parts[0][2 * h] + parts[1][2 * h + 1];
                if (lane == 1) sum[n][h] += parts[2][2 * h] + parts[3][2 * h + 1];
            }
        }
    }
}

// Adds a panel of any type in single precision.
DEVICE void multiply_exactly(const Job& job, u32 inputs, int cols, float (&sum)[2]) {
    ROLLED for (int i = 0; i < 2 * round_up(cols, STEP_COLS) / STEP_COLS; i++) {
        int done = i / 2 * STEP_COLS;
        float w[32], part = 0;
        decode_floats(job.m.kind, i % 2 ? job.tile.row[1] : job.tile.row[0], Tile::group_in(done, cols, quad_lane()),
                      w);
        UNROLL for (int j = 0; j < 32; j++) part += w[j] * in_arena<float>(inputs + 4 * (done + 32 * quad_lane() + j));
        sum[0] += i % 2 ? 0 : part, sum[1] += i % 2 ? part : 0;
    }
}

// Leaves each lane of a quad with a part of its two rows' sums. The code books and the inputs must have arrived.
template <class A, int TOKENS> DEVICE void multiply(Job& job, u32 inputs, u32 apart, float (&sum)[TOKENS][2]) {
    job.for_panels([&](u32 from, int cols) {
        if constexpr (sizeof(A) == 4) {
            multiply_exactly(job, inputs + 4 * from, cols, sum[0]);
        } else {
            u32 spans = inputs + from / SPAN_COLS * FIXED_SPAN_BYTES;
            if (job.m.book_end == SPREAD_BOOK_BYTES)
                return multiply_spans<IQ2_XXS, true>(job.tile, spans, apart, cols, sum);
            with_type(job.m.kind, [&](auto type) {
                constexpr int KIND = type.value;
                if constexpr (is_quantized(KIND)) multiply_spans<KIND, false>(job.tile, spans, apart, cols, sum);
                else multiply_halves<KIND>(job.tile, inputs + 2 * from, apart, cols, sum);
            });
        }
    });
}

// Gives the expert at a token's place. Given scores, every block makes the router's choice for itself, and one saves
// it.
DEVICE int choose_expert(const Product& p, Choice& choice, int pair, int place) {
    if (!p.choose.scores) return p.routes.experts[pair];
    choice.make(p.choose, blockIdx.y, p.routes.top_k);
    if (blockIdx.x == 0 && blockIdx.z == gridDim.z - 1) {
        if (warp_id() == 0) choice.save(p.choose, p.routes, blockIdx.y), __threadfence();
        __syncthreads();
    }
    return choice.experts[min(place, p.routes.top_k - 1)];
}

// What is left for a block of up that has no tile. The router's launch has done the shared expert's two products.
template <class A> DEVICE void stand_by(const Product& p, int pair, bool shared) {
    const float* row = p.shared_sums + (u64)blockIdx.y * p.choose.stride;
    ROLLED for (int i = blockIdx.x * blockDim.x + threadIdx.x; shared && i < p.shared_width;
                i += gridDim.x * blockDim.x) {
        store((A*)p.output + (u64)pair * p.output_stride + i, activated(p.activation, row[i], row[p.shared_width + i]));
    }
#if __CUDA_ARCH__ >= 900
    // It stays until the next kernel's blocks have been placed, or two of them would take its multiprocessor.
    constexpr int NANOSECONDS = 3000;
    for (u64 start = nanoseconds(); p.one_wave && nanoseconds() - start < NANOSECONDS;) continue;
#endif
}

// What a warp does.
struct Role {
    Share share;
    int team;               // the warps whose sums are added
    int inputs;             // which of the block's rows of inputs it reads
    int bringers, bringer;  // the warps that bring that row in, and its place among them
    bool idle;              // whether the whole block has no tile

    // Some warps share a tile's columns.
    static DEVICE Role dense(const Product& p, int warp) {
        Share share = dense_share(p, warp);
        return {share, p.matrices[share.matrix].splits, 0, warp_count(), warp, false};
    }

    // Some share a tile of gate, and as many again the same tile of up. Two formats may want their inputs differently.
    static DEVICE Role up(const Product& p, int warp, bool shared) {
        const Weights& gate = p.matrices[0];
        int own = over_splits(warp, gate), first_tile = blockIdx.x * (over_splits(warp_count(), gate) / 2);
        int tile = first_tile + own / 2, split = warp & (gate.splits - 1);
        Share share = {own % 2, tile, split, tile * TILE_ROWS < gate.rows};
        bool idle = shared || first_tile * TILE_ROWS >= gate.rows;
        if (gate.kind == p.matrices[1].kind) return {share, 2 * gate.splits, 0, warp_count(), warp, idle};
        return {share, 2 * gate.splits, own % 2, warp_count() / 2, own / 2 * gate.splits + split, idle};
    }

    // Each warp takes the block's tile for one place after another, unless there are several warps for every place.
    static DEVICE Role down(int warp, int splits, bool shared) {
        return {{shared, (int)blockIdx.x, warp % splits, true}, warp_count(), warp / splits, 1, 0, false};
    }
};

// Adds up the sums of a team for the block's nth token, each half of a warp taking half of them, and writes the tile's
// outputs.
template <class A> DEVICE void finish(const Product& p, const Role& role, int first_warp, int n, int token, int pair) {
    const Weights& m = p.matrices[role.share.matrix];
    float factor = norms_late<A>(p, m) ? norm_factor(p.norm, m, n) : 1;
    int half = (role.team + 1) / 2, second = lane_id() / TILE_ROWS, row = role.share.tile * TILE_ROWS + lane_id();
    float sum =
        total(m, first_warp + second * half, second ? role.team - half : half, n * TILE_ROWS + lane_id() % TILE_ROWS);
    float other = __shfl_xor_sync(ALL_LANES, sum, TILE_ROWS);
    if (second) return;
    A* inner = (A*)p.output + (u64)pair * p.output_stride + row;
    if (p.mode == PRODUCT_UP) store(inner, activated(p.activation, sum, other));
    else write_sum(p, token, m.first_tile * TILE_ROWS + row, factor * (sum + other));
}

// Up must wait before it knows its weights. Down reads the routes and its weights early, since up lets it start only
// once they are in memory.
//
// GENERAL adds scale tensors, and the biases of gpt-oss's few wide experts. Other files lack the registers for that.
template <class A, bool GENERAL, int TOKENS = 1> DEVICE void gemv_body(const Product& p, const Chain& chain) {
    start(chain);
    int warp = uniform(warp_id()), token = blockIdx.y, top_k = p.routes.top_k;
    bool up = TOKENS == 1 && p.mode == PRODUCT_UP, down = TOKENS == 1 && p.mode == PRODUCT_DOWN;
    int splits = GENERAL && down ? p.matrices[0].splits : 1;
    int place = up ? blockIdx.z : warp / splits, pair = token * (top_k + 1) + place;
    Role role = up     ? Role::up(p, warp, place == top_k)
                : down ? Role::down(warp, splits, place == top_k)
                       : Role::dense(p, warp);
    const Weights& layout = p.matrices[role.share.matrix];
    u32 inputs = layout.book_end + role.inputs * p.input_bytes;
    if (layout.book_end == SPREAD_BOOK_BYTES) spread_book();
    else if (!role.idle) stage_book(layout.book_start, layout.book_end, sizeof(A) == 2);

    float sums[TOKENS][2] = {}, squares[TOKENS] = {};
    ROLLED for (bool first = true;; first = false) {
        Job job(p, role.share, warp);
        const Weights& m = job.m;
        float4 x[TOKENS][2] = {}, read[TOKENS][2] = {}, next[TOKENS][2] = {};
        auto read_spans = [&](float4 (&into)[TOKENS][2], int span) {
            UNROLL for (int n = 0; n < TOKENS; n++) {
                u64 row = down ? pair : token_of<TOKENS>(p, n);
                read_span(into[n], (const A*)p.input + row * p.input_stride, span, m.cols);
            }
        };
        // In down, a warp brings in only the inputs that it multiplies.
        int expert = -1, span = splits > 1 ? job.begin / SPAN_COLS : role.bringer, end = splits > 1 ? job.end : m.cols;
        float weight = 1;
        if (up) {
            Choice& choice = in_arena<Choice>(m.book_end + 2 * p.input_bytes);
            choice.clear();
            if (GENERAL && p.choose.bias && 32 * threadIdx.x < p.choose.experts) prefetch(p.choose.bias + 32 * threadIdx.x);
            __syncthreads();
            await_previous_kernel();
            stamp(chain, 1);
            read_spans(read, span);
            expert = choose_expert(p, choice, pair, place);
            release_next_kernel();
            if (role.idle) return stand_by<A>(p, pair, place == top_k);
        } else if (down) {
            if (place < top_k) expert = __ldcg(p.routes.experts + pair);
            weight = __ldcg(p.routes.weights + pair);
        }
        job.start_copying(p, expert < 0 ? 0 : expert_address(p.experts, expert));
        if (GENERAL && p.experts.biases[0] && expert >= 0 && role.share.busy && role.share.split == 0 &&
            quad_lane() == 0) {
            float2 bias = bias_of(p.experts, role.share.matrix, expert, m.rows, role.share.tile);
            sums[0][0] += weight * bias.x, sums[0][1] += weight * bias.y;
        }
        if (GENERAL) weight *= scale_of(m.scales, expert);
        await_copies<2>();
        if (down && first) __syncthreads();

        if (p.norm.source) {
            norm_span<A>(p, chain, m, span, x, squares);
        } else {
            if (!up && first) await_inputs(chain);
            if (!up) read_spans(read, span);
            read_spans(next, span + role.bringers);
            UNROLL for (int n = 0; n < TOKENS; n++) widen<A>(x[n], read[n]);
        }
        ROLLED while (span * SPAN_COLS < end) {
            write_spans<A>(m, inputs, p.input_bytes, span, x);
            span += role.bringers;
            UNROLL for (int n = 0; n < TOKENS; n++) widen<A>(x[n], next[n]);
            if ((span + role.bringers) * SPAN_COLS < end) read_spans(next, span + role.bringers);
        }
        if (!down) __syncthreads();

        float parts[TOKENS][2] = {};
        multiply<A>(job, inputs, p.input_bytes, parts);
        UNROLL for (int i = 0; i < 2 * TOKENS; i++) sums[i / 2][i % 2] += weight * parts[i / 2][i % 2];
        if (!down || place + warp_count() >= p.routes.places) break;
        place += warp_count(), pair += warp_count(), role.share.matrix = place == top_k;
    }

    UNROLL for (int n = 0; n < TOKENS; n++) {
        float first = warp_sum<4>(sums[n][0]), second = warp_sum<4>(sums[n][1]);
        if (quad_lane() == 0 && role.share.busy) publish(layout, warp, n, first, second);
    }
    if (norms_late<A>(p, layout)) UNROLL for (int n = 0; n < TOKENS; n++) leave_squares(layout, n, squares[n]);
    __syncthreads();
    // A team's warps take the tokens by turns.
    int member = down ? warp : warp & (role.team - 1);
    ROLLED for (int n = member; role.share.busy && n < (TOKENS == 1 ? 1 : p.tokens); n += role.team) {
        finish<A>(p, role, warp - member, TOKENS == 1 ? 0 : n, token_of<TOKENS>(p, n), pair);
        if (TOKENS == 1) break;
    }
}

// Two blocks' worth of registers, so that a kernel can start beside the one before it.
KERNEL(32 * GEMV_WARPS, 2) gemv(ARGUMENTS(Product)) { gemv_body<Half, false>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_general(ARGUMENTS(Product)) { gemv_body<Half, true>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_exact(ARGUMENTS(Product)) { gemv_body<float, true>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_2(ARGUMENTS(Product)) { gemv_body<Half, true, 2>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_4(ARGUMENTS(Product)) { gemv_body<Half, true, FEW_TOKENS>(p, chain); }
