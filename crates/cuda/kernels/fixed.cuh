// Products in whole numbers, which spare the work of turning weights into halves.
//
// A span of inputs is rounded to 16 bits on a scale of its own, and meets the weights' bytes as two planes of signed
// bytes: the high and the low. The lanes of a quad each take 64 of its columns. For each plane and lane, shared memory
// has those 64 bytes and then 16 more, called its tail.
#pragma once
#include "tile.cuh"

#ifndef AT_ONCE_ALSO
#define AT_ONCE_ALSO false
#endif
constexpr int FIXED_ROW_BYTES = FIXED_SPAN_BYTES / 8, TAIL_AT = 64;
// The last word of the last tail.
constexpr int FIXED_SCALE_AT = FIXED_SPAN_BYTES - 4;

DEVICE u32 fixed_row(int plane, int lane) { return (4 * plane + lane) * FIXED_ROW_BYTES; }

// Writes a span at `at`. A warp calls it, each lane with eight columns.
//
// For most formats the first plane's tails have the sum of every 16 inputs. For IQ1, see `Ternary`: the inputs are
// changed to suit its bytes, and the tails continue the planes with minus the mean of every eight.
DEVICE void fix_span(u32 at, const float4 (&eight)[2], bool ternary) {
    float x[8] = {eight[0].x, eight[0].y, eight[0].z, eight[0].w, eight[1].x, eight[1].y, eight[1].z, eight[1].w};
    constexpr float MOST = 26000;  // five quarters of it fit two signed bytes
    float largest = 1e-30f;
    UNROLL for (int i = 0; i < 8; i++) largest = max_or_nan(largest, fabsf(x[i]));
    // By its bits a NaN is the largest of all, and so spoils the scale.
    float scale = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest))) * (1 / MOST);
    float factor = fast_reciprocal(scale), later_factor = factor * (ternary ? 0.25f : 1);
    // Adding this rounds a float, and leaves it in the low bits with 128 added. The second byte is then its high one.
    constexpr u32 BIAS = 0x4b400080;
    u32 q[8], pairs[4], sum = -(ternary ? 24 : 8) * BIAS;
    UNROLL for (int i = 0; i < 4; i++) {
        q[4 + i] = __float_as_uint(fmaf(x[4 + i], later_factor, __uint_as_float(BIAS)));
        q[i] = __float_as_uint(fmaf(x[i], factor, __uint_as_float(BIAS))) - ternary * (q[4 + i] - BIAS);
        sum += q[i] + q[4 + i] * (ternary ? 5 : 1);
    }
    u32 high = at + fixed_row(0, lane_id() / 8), low = at + fixed_row(1, lane_id() / 8), own = lane_id() % 8;
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = pick_bytes(q[2 * i], q[2 * i + 1], 0x5140) ^ 0x8080;
    in_arena<uint2>(high + 8 * own) = {pick_bytes(pairs[0], pairs[1], 0x7632), pick_bytes(pairs[2], pairs[3], 0x7632)};
    in_arena<uint2>(low + 8 * own) = {pick_bytes(pairs[0], pairs[1], 0x5410), pick_bytes(pairs[2], pairs[3], 0x5410)};
    int mean = (4 - (int)sum) >> 3, place = TAIL_AT + own % 2 * 4 + own / 2;
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    if (ternary) in_arena<u8>(high + place) = (mean + 128) >> 8, in_arena<u8>(low + place) = mean;
    else in_arena<u32>(high + TAIL_AT + own / 2 * 4) = sum;
    if (lane_id() == 0) in_arena<float>(at + FIXED_SCALE_AT) = scale;
}

// A lane's eight columns of a span, which are zeros past the row's end. Halves stay in the first four words until
// `widen`.
template <class Number> DEVICE void read_span(float4 (&eight)[2], const Number* row, int span, int cols) {
    int col = span * SPAN_COLS + 8 * lane_id();
    UNROLL for (int i = 0; i < sizeof(Number) / 2; i++) eight[i] =
        col < cols ? __ldcg((const float4*)(row + col) + i) : zero4();
}

template <class Number> DEVICE void widen(float4 (&eight)[2], const float4 (&read)[2]) {
    auto floats = [](float low, float high) { return four_halves(__float_as_uint(low), __float_as_uint(high)); };
    eight[0] = sizeof(Number) == 2 ? floats(read[0].x, read[0].y) : read[0];
    eight[1] = sizeof(Number) == 2 ? floats(read[0].z, read[0].w) : read[1];
}

// 64 weights of IQ1, as unsigned bytes. Each is d × s × (L − 1 ± ⅛), where L is 0, 1 or 2 and s is odd and below 16.
//
// An entry of the grid has L[i] + 4 L[i + 4] in byte i. Masked, it gives four weights' s × L. As it is, it gives the
// other four, which are met by a quarter of their inputs, and the first four again, whose inputs make up for that.
// The last two words have s × (8 ∓ 1) for each entry, even ones first.
struct Ternary {
    static constexpr int WORDS = 18;
    u32 q[WORDS];
    float d;

    // Quarter t of the block at offset b.
    template <int KIND> static DEVICE Ternary decode(u32 b, u32 t) {
        u32 low[2], entries[8], s[4], minus[2], book = arena_address(BOOK_IQ1);
        Ternary out;
        if constexpr (KIND == IQ1_M) {
            read_words<8>(b + 8 * t, low);
            u32 high = read_word<4>(b + 32 + 4 * t);
            UNROLL for (int i = 0; i < 4; i++) {
                int word = i / 2, odd = i % 2;  // two indexes, each a byte of `low` and then a nibble of `high`
                u32 two = pick_bytes(low[word], high & 0x07070707 << 4 * odd, 0x5240 + 0x2020 * word + 0x0101 * odd);
                u32 weights = 4 | 1024 >> 4 * odd << 16;
                entries[4 * word + odd] = __dp2a_lo(weights, two, book);
                entries[4 * word + odd + 2] = __dp2a_hi(weights, two, book);
            }
            minus[0] = pick_bytes(high << 4, 0, 0xba98), minus[1] = pick_bytes(high, 0, 0xba98);
            uint2 words = in_arena<uint2>(b + 48);
            u32 scales = pick_bytes(words.x, words.y, 0x10 + 0x22 * t);
            UNROLL for (int i = 0; i < 4; i++) s[i] = mask_and_set(i ? scales >> (3 * i - 1) : scales << 1, 14, 1);
            out.d = half_value(iq1_m_scale(words));
        } else {
            read_words<2>(b + 2 + 8 * t, low);
            u32 high = read_word<2>(b + 34 + 4 * t);
            UNROLL for (int i = 0; i < 8; i++) entries[i] = book + iq1_s_entry(low[i / 4], high >> i / 4 * 16, i % 4);
            minus[0] = minus[1] = pick_bytes(high, 0, 0xbb99);
            UNROLL for (int i = 0; i < 4; i++) s[i] = mask_and_set(high >> (11 + i / 2 * 16), 14, 1);
            out.d = read_half(b);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            u32 levels = shared_word(entries[i]);
            out.q[2 * i] = (levels & 0x03030303) * s[i / 2], out.q[2 * i + 1] = levels * s[i / 2];
        }
        u32 all = s[0] + (s[1] << 8) + (s[2] << 16) + (s[3] << 24);
        UNROLL for (int i = 0; i < 2; i++) out.q[16 + i] = (9 * all & minus[i]) | (7 * all & ~minus[i]);
        return out;
    }

    // A lane's part of a plane, from its row at `at`.
    static DEVICE void read_inputs(u32 at, u32 (&x)[WORDS]) {
        read_words<16>(at, (u32(&)[16])x), read_words<8>(at + TAIL_AT, (u32(&)[2])x[16]);
    }
};

// Adds words i and i + 1 of two rows' weights, times those of the inputs.
DEVICE void multiply_words(int (&sum)[4], const u32* first, const u32* second, const u32* x, int i) {
    mma(sum, first[i], second[i], first[i + 1], second[i + 1], x[i], x[i + 1]);
}

// Whatever overflows on the way, the result does not.
DEVICE float join_planes(int high, int low) { return (int)(256u * high + low); }

// Adds some tokens' spans, at `at` and `apart` bytes from each other, times a tile's columns from `done` on, in a panel
// of `cols`. A quad's lanes are left with parts of its two rows' sums. `t` is the lane in the quad. `x` must start as
// zeros, and be kept from span to span.
template <int KIND, bool SPREAD, int TOKENS>
DEVICE void multiply_span(const Tile& tile, int done, int cols, u32 t, u32 at, u32 apart, u32 (&x)[Ternary::WORDS],
                          float (&sum)[TOKENS][2]) {
    float scales[TOKENS];
    UNROLL for (int n = 0; n < TOKENS; n++) scales[n] = in_arena<float>(at + n * apart + FIXED_SCALE_AT);
    if constexpr (is_ternary(KIND)) {
        // The planes are the first two of the tensor cores' eight columns.
        auto read_inputs = [&](int n) {
            if (quad_id() < 2) Ternary::read_inputs(at + n * apart + fixed_row(quad_id(), t), x);
        };
        read_inputs(0);
        u32 block = (u32)done / SPAN_COLS * Block<KIND>::BYTES;
        Ternary w[2] = {Ternary::decode<KIND>(tile.row[0] + block, t), Ternary::decode<KIND>(tile.row[1] + block, t)};
        UNROLL for (int n = 0; n < TOKENS; n++) {
            int whole[4] = {};
            if (n > 0) read_inputs(n);
            UNROLL for (int i = 0; i < Ternary::WORDS; i += 2) multiply_words(whole, w[0].q, w[1].q, x, i);
            UNROLL for (int h = 0; h < 2; h++) sum[n][h] =
                fmaf(w[h].d * scales[n], join_planes(whole[2 * h], whole[2 * h + 1]), sum[n][h]);
        }
    } else {
        // Two groups of Q4_K or Q5_K share their bytes, and go to one lane. Elsewhere the lanes read side by side, and
        // so share fewer banks. Taking both groups at once pays only in two formats: others run out of registers.
        constexpr bool PAIRED = KIND == Q4_K || KIND == Q5_K, AT_ONCE = TOKENS == 1 && (KIND == Q4_K || SPREAD || AT_ONCE_ALSO);
        auto group_of = [&](int g) { return PAIRED ? 2 * t + g : 4 * g + t; };
        // Each lane of a quad has scales of its own. So its planes get the two columns whose sums come back to it, and
        // are zeros in the others.
        auto read_inputs = [&](int n, u32 group, u32* into) {
            constexpr int RUN = interleaved_run(KIND) / 4;  // in words
            u32 words[8];
            read_words<16>(at + n * apart + fixed_row(quad_id() % 2, group / 2) + group % 2 * 32, words);
            UNROLL for (int i = 0; i < 8; i++) {
                int first = i / 2 + (RUN == 2 ? i / 4 * 2 : 0);
                into[i] = RUN ? pick_bytes(words[first], words[first + RUN], i % 2 ? 0x7362 : 0x5140) : words[i];
            }
        };
        bool own_column = quad_id() / 2 == t;
        if (AT_ONCE && own_column) read_inputs(0, group_of(0), x), read_inputs(0, group_of(1), x + 8);
        float parts[TOKENS][2] = {};
        UNROLL_BY(AT_ONCE ? 2 : 1) for (int g = 0; g < 2; g++) {
            u32 group = group_of(g);
            Group w[2];
            UNROLL for (int n = 0; n < TOKENS; n++) {
                u32 *own = x + 8 * (AT_ONCE ? g : n % 2), totals[2];
                if (!AT_ONCE && own_column) read_inputs(n, group, own);
                read_words<8>(at + n * apart + fixed_row(0, group / 2) + TAIL_AT + group % 2 * 8, totals);
                UNROLL for (int h = 0; h < 2 && n == 0; h++) {
                    u32 block = tile.row[h] + (u32)done / SPAN_COLS * Block<KIND>::BYTES;
                    if constexpr (Block<KIND>::LEN == SPAN_COLS) w[h] = decode<KIND, SPREAD>(block, group);
                    else w[h] = decode_in_row<KIND>(tile.row[h], min((u32)done / 32 + group, (u32)cols / 32 - 1));
                }
                constexpr int RUNS = has_two_scales(KIND) ? 2 : 1;
                UNROLL for (int run = 0; run < RUNS; run++) {
                    int total = RUNS == 2 ? totals[run] : totals[0] + totals[1];
                    int whole[4] = {0, -w[0].zero * total, 0, -w[0].zero * total};
                    UNROLL for (int i = 0; i < 8 / RUNS; i += 2)
                        multiply_words(whole, w[0].q, w[1].q, own, 4 * run + i);
                    UNROLL for (int h = 0; h < 2; h++) {
                        float& part = parts[n][h];
                        part = fmaf(w[h].scale[run], join_planes(whole[2 * h], whole[2 * h + 1]), part);
                        if (has_offsets(KIND)) part = fmaf(w[h].offset[run], total, part);
                    }
                }
            }
        }
        UNROLL for (int i = 0; i < 2 * TOKENS; i++) sum[i / 2][i % 2] =
            fmaf(scales[i / 2], parts[i / 2][i % 2], sum[i / 2][i % 2]);
    }
}

// Adds a panel of `cols` columns, whose first token's inputs start at `at`.
template <int KIND, bool SPREAD, int TOKENS>
DEVICE void multiply_spans(const Tile& tile, u32 at, u32 apart, int cols, float (&sum)[TOKENS][2]) {
    u32 x[Ternary::WORDS] = {}, t = from_here(quad_lane());
    ROLLED for (int done = 0; done < cols; done += SPAN_COLS, at += FIXED_SPAN_BYTES) {
        multiply_span<KIND, SPREAD>(tile, done, cols, t, at, apart, x, sum);
    }
}
