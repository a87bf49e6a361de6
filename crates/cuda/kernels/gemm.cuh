// What the two GEMMs for many tokens share: a block's tokens, a tile's matrix, and what becomes of its sums.
#pragma once
#include "tile.cuh"

// At most `most` tokens or pairs, or none. A block of experts awaits its inputs here.
DEVICE Bundle bundle_of(const Product& p, const Chain& chain, int most) {
    int first = blockIdx.y * most;
    if (p.mode == PRODUCT_DENSE) return {-1, first, min(most, p.tokens - first)};
    await_inputs(chain);
    int bundles = *p.bundles.count;
    Bundle bundle = p.bundles.list[blockIdx.y];
    return blockIdx.y < bundles ? bundle : Bundle{};
}

// Lists the bundle's rows of outputs at `at`, and after those where each one's inputs start, in pieces of 16 bytes.
// These are in the order in which a thread copies them: it takes every TOKENS / 8th token.
template <int TOKENS> DEVICE void list_rows(const Product& p, Bundle bundle, u32 at) {
    if (threadIdx.x >= TOKENS) return;
    int row = bundle.first + min((int)threadIdx.x, bundle.count - 1);
    if (p.mode != PRODUCT_DENSE) row = p.bundles.pairs[row];
    in_arena<int>(at + 4 * threadIdx.x) = row;
    int place = TOKENS + threadIdx.x % (TOKENS / 8) * 8 + threadIdx.x / (TOKENS / 8);
    in_arena<u32>(at + 4 * place) = (p.mode == PRODUCT_UP ? row / (p.routes.top_k + 1) : row) * (p.input_stride / 8);
}

// The matrix of a tile, which in up is that of the gate or, with `second`, that of up.
DEVICE int matrix_of(const Product& p, int tile, bool shared, int second) {
    int dense = 0;
    UNROLL for (int i = 1; i < 4; i++) dense += tile >= p.matrices[i].first_tile;
    return uniform(p.mode == PRODUCT_DENSE ? dense : p.mode == PRODUCT_UP ? 2 * shared + second : shared);
}

// Makes outputs of the sums of a quad's two rows, which are for two tokens.
struct Affine {
    float factor;
    float2 bias = {0, 0};

    DEVICE Affine(const Product& p, int matrix, int expert, int tile) {
        const Weights& m = p.matrices[matrix];
        factor = gain_of(m.kind) * scale_of(m.scales, expert);
        if (p.experts.biases[0] && expert >= 0) bias = bias_of(p.experts, matrix, expert, m.rows, tile);
    }

    DEVICE float4 operator()(const float* sum) const {
        return make_float4(sum[0], sum[1], sum[2], sum[3]) * factor + make_float4(bias.x, bias.x, bias.y, bias.y);
    }
};

// Two neighbouring outputs of a dense product or of down, `at` numbers into all.
DEVICE void write_two(const Product& p, u64 at, float a, float b) {
    float* to = (float*)p.output + at;
    if (p.mode != PRODUCT_DENSE) as<u32>((Half*)p.output + at) = pack_halves(a / PAIR_HEADROOM, b / PAIR_HEADROOM);
    else if (p.add) add_two(to, p.scale * a, p.scale * b);
    else as<float2>(to) = make_float2(p.scale * a, p.scale * b);
}
