// The vision tower, but for its matrix products.
#include "common.cuh"

// A patch's standardized pixels, and its residual stream before their product is added. Grid: patches.
template <class A> DEVICE void tower_embed_body(const Patches& p, const Chain& chain) {
    constexpr int AREA = PATCH_SIDE * PATCH_SIDE;
    start_and_await(chain);
    int patch = p.first + blockIdx.x, row = p.places[2 * patch], column = p.places[2 * patch + 1];
    for (int i = threadIdx.x; i < 3 * AREA; i += blockDim.x) {
        int colour = i / AREA, y = row * PATCH_SIDE + i % AREA / PATCH_SIDE, x = column * PATCH_SIDE + i % PATCH_SIDE;
        float level = p.pixels[((u64)y * p.columns * PATCH_SIDE + x) * 3 + colour];
        store((A*)p.output + blockIdx.x * 3 * AREA + i,
              level * p.standardizing[2 * colour] + p.standardizing[2 * colour + 1]);
    }
    float2 down = as<float2>(p.taps + 2 * row), across = as<float2>(p.taps + 2 * (p.rows + column));
    const float* corner = p.weights + ((int)down.x * p.table_side + (int)across.x) * p.width;
    for (int col = 4 * threadIdx.x; col < p.width; col += 4 * blockDim.x) {
        auto along = [&](const float* left) { return load4(left) * (1 - across.y) + load4(left + p.width) * across.y; };
        float4 learned = along(corner + col) * (1 - down.y) + along(corner + p.table_side * p.width + col) * down.y;
        store(p.residual + (u64)patch * p.width + col, learned + load4(p.bias + col));
    }
}

// A layer norm, with a warp for each patch.
template <class A> DEVICE void tower_norm_body(const Patches& p, const Chain& chain) {
    start_and_await(chain);
    int row = blockIdx.x * warp_count() + warp_id();
    if (row >= p.count) return;
    float *x = p.residual + (u64)(p.first + row) * p.width, sum = 0, squares = 0;
    float4 ones = make_float4(1, 1, 1, 1);
    UNROLL_BY(3) for (int col = 4 * lane_id(); col < p.width; col += 128) sum += dot(load4(x + col), ones);
    float4 shift = ones * (-warp_sum(sum) / p.width);
    UNROLL_BY(3) for (int col = 4 * lane_id(); col < p.width; col += 128) {
        squares += dot(load4(x + col) + shift, load4(x + col) + shift);
    }
    float factor = rms_factor(warp_sum(squares), p.width, p.epsilon);
    UNROLL_BY(3) for (int col = 4 * lane_id(); col < p.width; col += 128) {
        float4 own = load4(x + col);
        store((A*)p.output + row * p.width + col, (own + shift) * factor * load4(p.weights + col) + load4(p.bias + col));
        if (p.added) store(x + col, own + load4(p.added + col));
    }
}

// Part 0, 1 and 2 are queries, keys and values.
template <class A> DEVICE A* head_of(const Patches& p, int part, int head, int patch) {
    return (A*)p.heads_of_all + ((u64)(part * p.heads + head) * p.rows * p.columns + patch) * PATCH_DIM;
}

// Adds the biases, rotates, and stores each head. A thread takes four pairs, or eight zeros. Grid: patches.
template <class A> DEVICE void tower_heads_body(const Patches& p, const Chain& chain) {
    constexpr int EIGHTS = PATCH_DIM / 8;
    start_and_await(chain);
    int patch = p.first + blockIdx.x, dim = p.width / p.heads, pairs = dim / 4;
    for (int i = threadIdx.x; i < 3 * p.heads * EIGHTS; i += blockDim.x) {
        int number = i / EIGHTS, first = i % EIGHTS * 4, part = number / p.heads, col = number * dim + first;
        A* to = head_of<A>(p, part, number % p.heads, patch);
        if (2 * first >= dim) {
            store(to + 2 * first, zero4()), store(to + 2 * first + 4, zero4());
            continue;
        }
        const float* from = p.projected + (u64)blockIdx.x * 3 * p.width + col;
        float4 low = load4(from) + load4(p.bias + col), high = load4(from + dim / 2) + load4(p.bias + col + dim / 2);
        auto rotate = [&](float& a, float& b, int pair) {
            int axis = pair >= pairs;
            float2 turn = as<float2>(p.turns + 2 * ((p.places[2 * patch + axis] - axis) * pairs + pair));
            float turned = a * turn.x - b * turn.y;
            b = a * turn.y + b * turn.x, a = turned;
        };
        if (part < 2) {
            rotate(low.x, high.x, first), rotate(low.y, high.y, first + 1);
            rotate(low.z, high.z, first + 2), rotate(low.w, high.w, first + 3);
        }
        store(to + first, low), store(to + dim / 2 + first, high);
    }
}

// Adds the bias first, and pads each row to whole groups of 32. Grid: rows.
template <class A> DEVICE void tower_gelu_body(const Patches& p, const Chain& chain) {
    start_and_await(chain);
    auto gelu = [&](float x) {
        return p.is_erf ? x / 2 * (1 + erff(x * 0.70710678f)) : x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
    };
    int padded = round_up(p.inner, 32);
    for (int col = 4 * threadIdx.x; col < padded; col += 4 * blockDim.x) {
        float4 x = col < p.inner ? load4(p.projected + (u64)blockIdx.x * p.inner + col) + load4(p.bias + col) : zero4();
        store((A*)p.output + (u64)blockIdx.x * padded + col, make_float4(gelu(x.x), gelu(x.y), gelu(x.z), gelu(x.w)));
    }
}

KERNEL_PAIR(tower_embed, Patches, 256)
KERNEL_PAIR(tower_norm, Patches, 256)
KERNEL_PAIR(tower_heads, Patches, 256)
KERNEL_PAIR(tower_gelu, Patches, 256)

// Flash attention of every patch to every patch. A warp has two tiles of 16 queries. Grid: queries, heads.
KERNEL(PATCH_QUERIES, 2) tower_attend(ARGUMENTS(Patches)) {
    // With an odd number of pieces from row to row, eight rows lie in different banks.
    constexpr int KEYS = 64, STEPS = PATCH_DIM / 16, PIECES = PATCH_DIM / 8, PITCH = 16 * (PIECES + 1);
    constexpr int TILE_BYTES = KEYS * PITCH;
    start_and_await(chain);
    int head = blockIdx.y, all = p.rows * p.columns, lane = lane_id(), first = blockIdx.x * PATCH_QUERIES + 32 * warp_id();
    auto stage = [&](int from) {
        UNROLL for (int i = 0; i < 2 * KEYS * PIECES / PATCH_QUERIES; i++) {
            int part = i / STEPS, piece = i % STEPS * PATCH_QUERIES + threadIdx.x, key = piece / PIECES;
            u32 to = (from / KEYS % 2 * 2 + part) * TILE_BYTES + 16 * (piece + key);
            bool inside = from + key < all;
            copy_async_or_zero(to, head_of<Half>(p, 1 + part, head, from) + (inside ? 8 * piece : 0), inside);
        }
        commit_copies();
    };
    stage(0);
    u32 queries[2][STEPS][4];
    UNROLL for (int i = 0; i < 4; i++) {
        const Half* row = head_of<Half>(p, 0, head, p.first + min(first + 8 * i + lane / 4, p.count - 1));
        UNROLL for (int k = 0; k < 2 * STEPS; k++) {
            queries[i / 2][k / 2][k % 2 * 2 + i % 2] = as<u32>(row + 8 * k + lane % 4 * 2);
        }
    }

    float sums[2][PIECES][4] = {}, totals[4] = {}, tops[4], scale = p.score_scale * LOG2_E;
    UNROLL for (int i = 0; i < 4; i++) tops[i] = MINUS_INFINITY;
    ROLLED for (int from = 0; from < all; from += KEYS) {
        await_copies<0>();
        __syncthreads();
        if (from + KEYS < all) stage(from + KEYS);
        u32 keys = from / KEYS % 2 * 2 * TILE_BYTES, values = keys + TILE_BYTES;
        float scores[2][KEYS / 8][4] = {};
        UNROLL for (int k = 0; k < STEPS; k++) {
            UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
                uint4 b = load_matrices(keys + (8 * n + lane / 16 * 8 + lane % 8) * PITCH + 32 * k + lane / 8 % 2 * 16);
                UNROLL for (int t = 0; t < 2; t++) {
                    const u32 (&a)[4] = queries[t][k];
                    mma(scores[t][n], a[0], a[1], a[2], a[3], b.x, b.y);
                    mma(scores[t][n + 1], a[0], a[1], a[2], a[3], b.z, b.w);
                }
            }
        }
        if (from + KEYS > all) {
            UNROLL for (int i = 0; i < KEYS; i++) {
                int n = i / 4 % (KEYS / 8);
                if (from + 8 * n + lane % 4 * 2 + i % 2 >= all) scores[2 * i / KEYS][n][i % 4] = MINUS_INFINITY;
            }
        }
        u32 weights[2][KEYS / 8][2];
        UNROLL for (int i = 0; i < 4; i++) {
            int t = i / 2, at = i % 2 * 2;
            float top = tops[i];
            UNROLL for (int n = 0; n < KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[t][n][at], scores[t][n][at + 1]));
            top = warp_max<4>(top);
            float kept = fast_exp2((tops[i] - top) * scale), shift = -top * scale;
            tops[i] = top, totals[i] *= kept;
            UNROLL for (int d = 0; d < PIECES; d++) sums[t][d][at] *= kept, sums[t][d][at + 1] *= kept;
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                float a = fast_exp2(scores[t][n][at] * scale + shift), b = fast_exp2(scores[t][n][at + 1] * scale + shift);
                totals[i] += a + b, weights[t][n][i % 2] = round_halves(a, b);
            }
        }
        UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
            UNROLL for (int d = 0; d < PIECES; d += 2) {
                uint4 b = load_matrices_transposed(values + (8 * n + lane % 16) * PITCH + 16 * (d + lane / 16));
                UNROLL for (int t = 0; t < 2; t++) {
                    const u32 (&w)[KEYS / 8][2] = weights[t];
                    mma(sums[t][d], w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], b.x, b.y);
                    mma(sums[t][d + 1], w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], b.z, b.w);
                }
            }
        }
    }

    int dim = p.width / p.heads;
    UNROLL for (int i = 0; i < 4; i++) {
        float factor = 1 / warp_sum<4>(totals[i]);
        int row = first + 8 * i + lane / 4, at = i % 2 * 2;
        Half* to = (Half*)p.output + row * p.width + head * dim + lane % 4 * 2;
        UNROLL for (int d = 0; d < PIECES; d++) {
            u32 pair = pack_halves(sums[i / 2][d][at] * factor, sums[i / 2][d][at + 1] * factor);
            if (row < p.count && 8 * d < dim) as<u32>(to + 8 * d) = pair;
        }
    }
}

// The same in single precision, with a thread for each query.
KERNEL(PATCH_QUERIES) tower_attend_exact(ARGUMENTS(Patches)) {
    constexpr int FOURS = PATCH_DIM / 4;
    start_and_await(chain);
    int head = blockIdx.y, row = blockIdx.x * PATCH_QUERIES + threadIdx.x, dim = p.width / p.heads;
    if (row >= p.count) return;
    float4 query[FOURS], sums[FOURS] = {};
    UNROLL for (int i = 0; i < FOURS; i++) query[i] = load4(head_of<float>(p, 0, head, p.first + row) + 4 * i);
    float top = MINUS_INFINITY, total = 0;
    ROLLED for (int patch = 0; patch < p.rows * p.columns; patch++) {
        const float *key = head_of<float>(p, 1, head, patch), *value = head_of<float>(p, 2, head, patch);
        float score = 0;
        UNROLL for (int i = 0; i < FOURS; i++) score += dot(query[i], load4(key + 4 * i));
        score *= p.score_scale * LOG2_E;
        float higher = fmaxf(top, score), kept = fast_exp2(top - higher), weight = fast_exp2(score - higher);
        top = higher, total = total * kept + weight;
        UNROLL for (int i = 0; i < FOURS; i++) sums[i] = sums[i] * kept + load4(value + 4 * i) * weight;
    }
    UNROLL for (int i = 0; i < FOURS; i++) {
        if (4 * i < dim) store((float*)p.output + row * p.width + head * dim + 4 * i, sums[i] * (1 / total));
    }
}
