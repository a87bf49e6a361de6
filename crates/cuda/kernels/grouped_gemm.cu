// Grouped GEMM, for bundles of up to eight tokens: dense products, and those of experts that have a few tokens each.
//
// A warp keeps GROUPED_COLS columns of a bundle's inputs in registers, and the weights stream past it a stage at a
// time: two runs of rows, which lie together in memory. All of a launch's stages are divided evenly among its blocks.
#include "fixed.cuh"

constexpr int THREADS = 32 * GROUPED_WARPS, STEPS = GROUPED_COLS / STEP_COLS, SPANS = GROUPED_COLS / SPAN_COLS;

// Shared memory for a warp's sums of a stage, by token and then row. The padding keeps lanes in different banks.
DEVICE u32 sums_at(const Grouped& p, int stage, int warp, int token) {
    return p.book_end + ((stage & 1) * GROUPED_WARPS + warp) * GROUPED_SUMS_BYTES +
           token * (GROUPED_SUMS_BYTES / MMA_TOKENS);
}

// The stages in shared memory. A run is copied in pieces, each followed by 16 bytes so that rows fall in different
// banks.
struct Ring {
    static DEVICE u32 slot_at(const Grouped& p, const GroupedPart& m, int slot) {
        return p.ring_at + slot * 2 * m.run_room;
    }
    static DEVICE u32 padded(const GroupedPart& m, u32 offset) {
        return offset + 16 * __umulhi(offset, m.pieces_in_bytes);
    }

#ifdef BULK_COPIES
    u32 parities = 0;  // of each slot's gate

    static DEVICE u32 gate(const Grouped& p, int slot) { return p.ring_at - GROUPED_GATES_BYTES + 8 * slot; }

    DEVICE Ring(const Grouped& p) {
        if (threadIdx.x <= GROUPED_AHEAD) make_gate(gate(p, threadIdx.x));
        __syncthreads();
    }

    // Starts to copy a stage, unless that is `end` or later. The whole block calls it, with one warp `chosen`.
    DEVICE void fill(const Grouped& p, const GroupedPart& m, u64 base, int stage, int end, int slot,
                     bool chosen) const {
        if (!chosen || stage >= end) return;
        int start = stage * m.stage_step, run = lane_id() % 2;
        int bytes = max(min(m.bytes[run] - start, m.run_bytes), 0) + 15 & ~15;
        int both = bytes + __shfl_xor_sync(ALL_LANES, bytes, 1);
        if (lane_id() == 0) expect_bytes(gate(p, slot), both);
        __syncwarp();
        ROLLED for (int at = lane_id() / 2 * m.piece_bytes; at < bytes; at += 16 * m.piece_bytes) {
            copy_bulk(slot_at(p, m, slot) + run * m.run_room + padded(m, at),
                      (const u8*)(base + m.addresses[run] + start + at), min(m.piece_bytes, bytes - at), gate(p, slot));
        }
        __syncwarp();
    }

    // Waits for the oldest stage and for the code books. The block must then synchronize.
    DEVICE void await(const Grouped& p, const GroupedPart&, int slot) {
        await_copies<0>();
        await_gate(gate(p, slot), parities >> slot & 1);
        parities ^= 1 << slot;
    }
#else
    DEVICE Ring(const Grouped&) {}

    DEVICE void fill(const Grouped& p, const GroupedPart& m, u64 base, int stage, int end, int slot, bool) const {
        int start = stage * m.stage_step;
        ROLLED for (int at = 16 * threadIdx.x; stage < end && at < m.run_bytes; at += 16 * THREADS) {
            UNROLL for (int run = 0; run < 2; run++) {
                const u8* from = (const u8*)(base + m.addresses[run] + start) + at;
                if (start + at < m.bytes[run])
                    copy_weights(slot_at(p, m, slot) + run * m.run_room + padded(m, at), from);
            }
        }
        commit_copies();
    }

    DEVICE void await(const Grouped&, const GroupedPart& m, int) const {
        if (m.ahead == GROUPED_AHEAD) await_copies<GROUPED_AHEAD - 1>();
        else await_copies<0>();
    }
#endif
};

// A warp's columns of a bundle's inputs, in global memory.
struct InputRows {
    const Half* row;  // of the token of the lane's quad
    int tokens;
    int cols;         // from the warp's first to the matrix's last
    int peer, peers;  // the warp's place among the neighbours that have the same columns
};

// The same in registers, as halves. `multiply` takes a row from each run.
struct HalfInputs {
    uint4 x[STEPS][4] = {};

    DEVICE void read(const Grouped&, const InputRows& from) {
        const uint4* pieces = (const uint4*)from.row + 4 * quad_lane();
        UNROLL for (int i = 0; i < 4 * STEPS; i++) {
            if (quad_id() < from.tokens && i / 4 * STEP_COLS + 32 * quad_lane() < from.cols)
                x[i / 4][i % 4] = pieces[i / 4 * 16 + i % 4];
        }
    }

    DEVICE void multiply(int kind, u32 first_row, u32 second_row, int cols, float (&sum)[4]) const {
        float sums[2][4] = {};
        with_type(kind, [&](auto type) {
            if constexpr (is_quantized(type.value) && !is_ternary(type.value)) {
                UNROLL for (int step = 0; step < STEPS; step++) {
                    // Only a row of small blocks can end inside a span.
                    constexpr bool SMALL = Block<type.value>::LEN < SPAN_COLS;
                    if ((SMALL ? step > 0 : step == STEPS / 2) && cols <= step * STEP_COLS) break;
                    u32 w[2][16], group = 4 * step + quad_lane();
                    if (SMALL) group = Tile::group_in(step * STEP_COLS, cols, from_here(quad_lane()));
                    decode_halves<type.value>(first_row, group, w[0]),
                        decode_halves<type.value>(second_row, group, w[1]);
                    UNROLL for (int i = 0; i < 8; i++) multiply_piece(sums[i % 2], w, i / 2, x[step][i / 2], i % 2);
                }
            }
        });
        UNROLL for (int i = 0; i < 4; i++) sum[i] = (sums[0][i] + sums[1][i]) * gain_of(kind);
    }
};

// The same as whole numbers, for IQ1.
struct FixedInputs {
    u32 x[SPANS][2][Ternary::WORDS] = {};
    float scales[SPANS][2] = {};  // of the two tokens whose sums the lane gets

    // The whole block calls it. Each of the peers rounds a token, and then all take those tokens from shared memory.
    DEVICE void read(const Grouped& p, const InputRows& from) {
        constexpr int ROOM = SPANS * FIXED_SPAN_BYTES;
        u32 rooms = p.book_end + 2 * GROUPED_WARPS * GROUPED_SUMS_BYTES + (warp_id() - from.peer) * ROOM;
        float4 next[SPANS][2], eights[SPANS][2];
        auto request = [&](int token) {
            const Half* row = (const Half*)__shfl_sync(ALL_LANES, (u64)from.row, 4 * token);
            UNROLL for (int span = 0; span < SPANS; span++)
                read_span(next[span], row, span, token < from.tokens ? from.cols : 0);
        };
        request(from.peer);
        ROLLED for (int first = 0; first < from.tokens; first += from.peers) {
            UNROLL for (int span = 0; span < SPANS; span++) widen<Half>(eights[span], next[span]);
            request(first + from.peers + from.peer);
            if (first > 0) __syncthreads();
            if (first + from.peer < from.tokens) {
                UNROLL for (int span = 0; span < SPANS; span++)
                    fix_span(rooms + from.peer * ROOM + span * FIXED_SPAN_BYTES, eights[span], true);
            }
            __syncthreads();
            u32 count = from.cols > 0 ? min(from.peers, from.tokens - first) : 0;
            UNROLL for (int i = 0; i < 2 * SPANS; i++) {
                u32 at = rooms + i / 2 * FIXED_SPAN_BYTES, own = quad_id() - first,
                    summed = 2 * quad_lane() + i % 2 - first;
                if (own < count) Ternary::read_inputs(at + own * ROOM + fixed_row(i % 2, quad_lane()), x[i / 2][i % 2]);
                if (summed < count) scales[i / 2][i % 2] = in_arena<float>(at + summed * ROOM + FIXED_SCALE_AT);
            }
        }
    }

    template <int KIND> DEVICE void multiply(u32 first_row, u32 second_row, int cols, float (&sum)[4]) const {
        UNROLL for (int span = 0; span < SPANS; span++) {
            if (span > 0 && cols < GROUPED_COLS) break;
            u32 block = span * Block<KIND>::BYTES;
            Ternary w[2] = {Ternary::decode<KIND>(first_row + block, quad_lane()),
                            Ternary::decode<KIND>(second_row + block, quad_lane())};
            int planes[2][4] = {};
            UNROLL for (int i = 0; i < Ternary::WORDS; i++)
                multiply_words(planes[i % 2], w[0].q, w[1].q, x[span][i % 2], i / 2 * 2);
            UNROLL for (int i = 0; i < 4; i++) sum[i] +=
                w[i / 2].d * scales[span][i % 2] * join_planes(planes[0][i], planes[1][i]);
        }
    }

    DEVICE void multiply(int kind, u32 first_row, u32 second_row, int cols, float (&sum)[4]) const {
        if (kind == IQ1_M) multiply<IQ1_M>(first_row, second_row, cols, sum);
        else multiply<IQ1_S>(first_row, second_row, cols, sum);
    }
};

DEVICE void leave_sums(const Grouped& p, int stage, int warp, const float (&sum)[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        in_arena<float>(sums_at(p, stage, warp, 2 * quad_lane() + i % 2) + 4 * (i / 2 * 8 + quad_id())) = sum[i];
    }
}

// Adds up a tile's sums and writes them. A lane takes four rows of its quad's token or pair, unless that is negative.
DEVICE void finish(const Grouped& p, const GroupedPart& m, int stage, int tile, int token) {
    float4 sum = zero4();
    ROLLED for (int warp = tile; warp < m.tiles * m.splits; warp += m.tiles) sum =
        sum + in_arena<float4>(sums_at(p, stage, warp, quad_id()) + 16 * quad_lane());
    int run = quad_lane() / 2, row = 8 * tile + quad_lane() % 2 * 4;
    bool up = p.mode == PRODUCT_UP;
    row += (up ? stage : 2 * stage + run) * 8 * m.tiles;
    // The pair's expert is looked up again, which spares the products a register.
    auto expert = [&] { return m.bundles == 0 && token >= 0 ? __ldcg(p.chosen + token) : -1; };
    if (const float* scales = m.scales[up && run]) sum = sum * scale_of(scales, expert());
    if (p.experts.biases[0] && row < m.rows && expert() >= 0)
        sum = sum + as<float4>(p.experts.biases[up && run] + expert() * m.rows + row);
    sum = sum * p.scale;
    if (up) {
        auto with_up = [&](float gate) { return activated(p.activation, gate, __shfl_xor_sync(ALL_LANES, gate, 2)); };
        sum = {with_up(sum.x), with_up(sum.y), with_up(sum.z), with_up(sum.w)};
        if (run) return;
    }
    if (token < 0 || row >= m.rows) return;
    u8* output = p.output + (u64)token * p.output_bytes;
    float* to = (float*)output + m.first_output + row;
    if (p.mode != PRODUCT_DENSE) store((Half*)output + row, sum);
    else if (!p.add) store(to, sum);
    // Nothing else adds here: the atomics only save waiting for the old values.
    else atomicAdd(to, sum.x), atomicAdd(to + 1, sum.y), atomicAdd(to + 2, sum.z), atomicAdd(to + 3, sum.w);
}

// What a block keeps from one bundle to the next.
struct Progress {
    Ring ring;
    bool waited = false;

    DEVICE void await(const Chain& chain) {
        if (!waited) await_inputs(chain);
        waited = true;
    }
};

// Some stages of a bundle.
template <class Inputs> DEVICE void multiply_bundle(const Grouped& p, const Chain& chain, Progress& progress,
                                                    const GroupedPart& m, Bundle bundle, int first, int end) {
    u64 base = bundle.expert < 0 ? 0 : expert_address(p.experts, bundle.expert);
    base = (u64)uniform(base >> 32) << 32 | uniform(base);
    if (p.experts.biases[0] && bundle.expert >= 0) {
        const float* biases = p.experts.biases[p.mode == PRODUCT_UP && threadIdx.x % 2] + bundle.expert * m.rows;
        ROLLED for (int at = threadIdx.x / 2 * 16; at < m.rows; at += 8 * THREADS) prefetch(biases + at);
    }
    int row = bundle.first + min(quad_id(), bundle.count - 1);
    if (p.mode != PRODUCT_DENSE) row = __ldcg(p.bundles.pairs + row);
    int warp = uniform(warp_id()), tile = warp % m.tiles, split = warp / m.tiles, cols = m.cols - split * GROUPED_COLS;
    ROLLED for (int i = 0; i < m.ahead; i++) progress.ring.fill(p, m, base, first + i, end, i, warp == i);
    u32 weights = Ring::padded(m, (8 * tile + quad_id()) * m.row_bytes) + split * m.split_bytes;

    progress.await(chain);
    Inputs inputs;
    const Half* input = (const Half*)p.input + (p.mode == PRODUCT_UP ? row / p.places : row) * p.input_stride;
    inputs.read(p, {input + split * GROUPED_COLS, bundle.count, cols, tile, m.tiles});
    if (quad_id() >= bundle.count) row = -1;

    // Each stage is finished while the next is multiplied, by a warp that changes from stage to stage.
    ROLLED for (int stage = first, slot = 0, finisher = 0;; stage++) {
        bool copier = warp == (finisher * m.tiles + GROUPED_WARPS - 1) % GROUPED_WARPS;
        if (stage < end) {
            if (m.ahead == 0) __syncthreads(), progress.ring.fill(p, m, base, stage, end, 0, copier);
            progress.ring.await(p, m, slot);
        }
        __syncthreads();
        if (m.ahead > 0) progress.ring.fill(p, m, base, stage + m.ahead, end, slot ? slot - 1 : m.ahead, copier);
        if (stage > first && split == finisher) finish(p, m, stage - 1, tile, row);
        if (stage == end) break;
        if (cols > 0) {
            float sum[4] = {};
            u32 at = Ring::slot_at(p, m, slot) + weights;
            inputs.multiply(m.kind, at, at + m.run_room, cols, sum);
            leave_sums(p, stage, warp, sum);
        }
        slot = slot == m.ahead ? 0 : slot + 1, finisher = finisher + 1 == m.splits ? 0 : finisher + 1;
    }
}

// Two blocks for each multiprocessor. Down reads the bundles early, so up must not be early.
KERNEL(THREADS, 2) grouped_gemm(ARGUMENTS(Grouped)) {
    start(chain);
    stage_book(p.book_start, p.book_end, true);
    Progress progress = {Ring(p)};
    if (p.mode == PRODUCT_UP) progress.await(chain);
    u32 routed = p.mode == PRODUCT_DENSE ? 0 : uniform(__ldcg(p.bundles.count) - p.parts[0].bundles);
    // The block's share of the whole cost, counted from the start of each part in turn.
    u64 whole = p.fixed_cost + routed * p.parts[1].units * p.parts[1].cost;
    int from = whole * blockIdx.x * p.share >> 32, to = whole * (blockIdx.x + 1) * p.share >> 32, earlier = 0;
    ROLLED for (int part = 0; part < p.part_count && to > 0; part++) {
        const GroupedPart& m = p.parts[part];
        int bundles = m.bundles + (part == 1 ? routed : 0), all = bundles * m.units;
        u32 next = (u32)(max(from, 0) + m.cost - 1) / m.cost, stop = min((u32)(to + m.cost - 1) / m.cost, (u32)all);
        ROLLED for (u32 number = next / m.units; next < stop; next = ++number * m.units) {
            int token = number * MMA_TOKENS, start = number * m.units;
            int first = uniform((next - start) * m.unit_stages);
            int end = uniform(min(((int)stop - start) * m.unit_stages, m.stages));
            Bundle bundle = {-1, token, min(MMA_TOKENS, p.tokens - token)};
            if (p.mode != PRODUCT_DENSE) {
                const Bundle& listed = p.bundles.list[earlier + number];
                bundle = {__ldcg(&listed.expert), __ldcg(&listed.first), __ldcg(&listed.count)};
            }
            if (is_ternary(m.kind)) multiply_bundle<FixedInputs>(p, chain, progress, m, bundle, first, end);
            else multiply_bundle<HalfInputs>(p, chain, progress, m, bundle, first, end);
        }
        from -= all * m.cost, to -= all * m.cost, earlier += bundles;
    }
    await_copies<0>(), progress.await(chain);
}
