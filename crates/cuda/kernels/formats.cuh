// The block formats. A thread decodes one group of 32 weights from a row, as stored, in shared memory.
#pragma once
#include "common.cuh"

#define X(name, id, len, bytes) name = id,
enum BlockType { BLOCK_TYPES(X) };
#undef X

template <int KIND> struct Block;
#define X(name, id, len, bytes)                        \
    template <> struct Block<name> {                   \
        static constexpr int LEN = len, BYTES = bytes; \
    };
BLOCK_TYPES(X)
#undef X

// Calls `body` with a Constant for a type that is known only at run time.
template <class Body> DEVICE void with_type(int kind, Body body) {
    switch (kind) {
#define X(name, id, len, bytes) \
    case name: body(Constant<name>{}); break;
        BLOCK_TYPES(X)
#undef X
        default: __builtin_unreachable();
    }
}

DEVICE u32 bytes_for(const Weights& m, int cols) { return (u32)cols * m.span / SPAN_COLS; }

// The second has the IQ1 grid as products in whole numbers take it.
__device__ __align__(16) const u32 BOOKS[2][BOOK_BYTES / 4] = {BOOK_WORDS};

// Starts to copy part of the code books to the start of shared memory, as one group of copies.
DEVICE void stage_book(int start, int end, bool whole_numbers = false) {
    ROLLED for (int at = start + 16 * threadIdx.x; at < end; at += 16 * blockDim.x)
        copy_async(at, (const u8*)BOOKS[whole_numbers] + at);
    commit_copies();
}

// The same for IQ2_XXS's grid and the signs, with each word in all 32 banks so that no two lanes meet in one.
DEVICE void spread_book() {
    ROLLED for (u32 word = threadIdx.x; word < SPREAD_BOOK_BYTES / 128; word += blockDim.x) {
        u32 entry = BOOKS[0][word];
        ROLLED for (u32 i = 0; i < 8; i++)
            in_arena<uint4>(128 * word + (word + i) % 8 * 16) = {entry, entry, entry, entry};
    }
}

DEVICE u32 both_halves(float value) { return round_halves(value, value); }

DEVICE constexpr bool is_quantized(int kind) { return kind != F32 && kind != F16 && kind != BF16 && kind != F8_E4M3; }
DEVICE constexpr bool is_ternary(int kind) { return kind == IQ1_S || kind == IQ1_M; }

// Whether the halves of a group can differ in scale, and whether it can have an offset.
DEVICE constexpr bool has_two_scales(int kind) {
    return kind == Q2_K || kind == Q3_K || kind == Q6_K || kind == IQ1_M || kind == IQ2_XS || kind == IQ2_S ||
           kind == NVFP4;
}
DEVICE constexpr bool has_offsets(int kind) {
    return kind == Q4_1 || kind == Q5_1 || kind == Q2_K || kind == Q4_K || kind == Q5_K;
}

// Formats whose nibbles are indexes keep those in their stored order: a run of so many weights takes turns with the
// next. It is 0 for the others.
DEVICE constexpr int interleaved_run(int kind) {
    return kind == NVFP4 ? 8 : kind == MXFP4 || kind == IQ4_NL || kind == IQ4_XS ? 16 : 0;
}

// The byte of a decoded group that has weight i.
DEVICE constexpr int place_of(int kind, int i) {
    int run = interleaved_run(kind);
    return run ? i - i % (2 * run) + i % run * 2 + i / run % 2 : i;
}

// These formats become halves that are GAIN times too small, so that a level's bits can serve as a subnormal half.
// That adds an error of 5e-6 to each, which is far below that of their few bits. It keeps weights up to 16 in range;
// a factor beyond that is infinite, and makes every weight that has it a NaN.
DEVICE constexpr bool is_shrunk(int kind) {
    return is_ternary(kind) || kind == IQ2_XXS || kind == IQ2_XS || kind == IQ2_S || kind == IQ3_XXS;
}
constexpr float GAIN = 256;
DEVICE float gain_of(int kind) { return is_shrunk(kind) ? GAIN : 1; }

// Weight i is scale[i / 16] × (its byte of q − zero) + offset[i / 16].
//
// IQ1 has a form of its own, which becomes halves sooner. Pair j of weights 8i onwards has its levels, with 1 added,
// in the two bits from IQ1_FIRST_BIT + 2j of each half of q[i]. The sign of half i / 2 of q[4 + i % 2] is that of the
// eighth which is added to them.
struct Group {
    u32 q[8];
    float scale[2], offset[2];
    int zero;
    u32 factors;  // of a shrunk format: both scales as halves, for levels that are read as halves

    DEVICE void scale_by(int zero_level, float first, float second) {
        zero = zero_level, scale[0] = first, scale[1] = second, offset[0] = offset[1] = 0;
    }
    DEVICE void scale_by(int zero_level, float both) { scale_by(zero_level, both, both); }

    // The scales of a shrunk format are d × unit × (2n + 1). `fields` has the first n in the lowest of `bits` bits,
    // and the second from bit 16 + `second_at`.
    template <int KIND> DEVICE void scale_by_odd(u32 d, float unit, u32 fields, int bits, int second_at) {
        u32 mask = (1 << bits) - 1;
        float step = 2.0f / (1 << second_at);
        // Under 0x6400 a field is added to the half 1024.
        u32 odd = multiply_add_halves(mask_and_set(fields, mask | mask << (16 + second_at), 0x64006400),
                                      round_halves(2, step), round_halves(1 - 2048, 1 - 1024 * step));
        scale_by(128, half_value(d) * unit * half_value(odd), half_value(d) * unit * half_value(odd >> 16));
        float lift = 0x1p24f / GAIN / (is_ternary(KIND) ? 1 << IQ1_FIRST_BIT : 1);
        factors = multiply_halves(odd, multiply_halves(twice(d, 0), both_halves(unit * lift)));
    }

    DEVICE u32 ternary_pair(int pair) const { return q[pair / 4] & 0x30003 << (IQ1_FIRST_BIT + 2 * (pair % 4)); }
    // The eighths of words i and i + 2, as halves on the scale of their first pairs.
    DEVICE u32 eighths(int i) const { return mask_and_set(q[4 + i], 0x80008000, 0x10001 << (IQ1_FIRST_BIT - 3)); }
};

// Reads words from an offset that is a multiple of ALIGN. Below 4 it also touches the word after them.
template <int ALIGN, int N> DEVICE void read_words(u32 at, u32 (&w)[N]) {
    if constexpr (ALIGN % 16 == 0 && N % 4 == 0) {
        UNROLL for (int i = 0; i < N; i += 4) {
            uint4 v = in_arena<uint4>(at + 4 * i);
            w[i] = v.x, w[i + 1] = v.y, w[i + 2] = v.z, w[i + 3] = v.w;
        }
    } else if constexpr (ALIGN % 8 == 0 && N % 2 == 0) {
        UNROLL for (int i = 0; i < N; i += 2) {
            uint2 v = in_arena<uint2>(at + 4 * i);
            w[i] = v.x, w[i + 1] = v.y;
        }
    } else if constexpr (ALIGN % 4 == 0) {
        UNROLL for (int i = 0; i < N; i++) w[i] = in_arena<u32>(at + 4 * i);
    } else {
        u32 whole[N + 1];
        read_words<4>(at & ~3u, whole);
        UNROLL for (int i = 0; i < N; i++) w[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * at);
    }
}

template <int ALIGN> DEVICE u32 read_word(u32 at) {
    u32 w[1];
    read_words<ALIGN>(at, w);
    return w[0];
}

DEVICE u32 read_byte(u32 at) { return in_arena<u8>(at); }
DEVICE u32 read_short(u32 at) { return in_arena<u16>(at); }
DEVICE float read_half(u32 at) { return half_value(read_short(at)); }
DEVICE u32 byte_of(u32 word, int index) { return pick_bytes(word, 0, 0x4440 + index); }

// Byte `index` of a word, or its half, times a constant. Decoders are bound by the unit that shifts and masks,
// and these run on another.
DEVICE u32 byte_times(u32 word, int index, u32 factor, u32 plus = 0) {
    u32 weights = factor << 16 * (index % 2);
    return index < 2 ? __dp2a_lo(weights, word, plus) : __dp2a_hi(weights, word, plus);
}
DEVICE u32 short_times(u32 word, int index, u32 factor) { return __dp2a_lo(word, factor << 8 * index, 0u); }

// Sets, or adds to, each weight's byte: BITS bits of the 32 bytes at `at`, from bit `from`, moved up to bit TO.
template <int ALIGN, int BITS, int TO> DEVICE void take_bits(Group& out, u32 at, int from) {
    constexpr u32 MASK = ((1 << BITS) - 1) * 0x01010101u << TO;
    u32 w[8];
    read_words<ALIGN>(at, w);
    UNROLL for (int i = 0; i < 8; i++) out.q[i] = (TO ? out.q[i] : 0) | (__funnelshift_r(w[i], w[i], from - TO) & MASK);
}

// Sixteen bytes whose low nibbles are the first weights, and whose high nibbles the rest.
template <int ALIGN> DEVICE void take_nibbles(Group& out, u32 at) {
    u32 w[4];
    read_words<ALIGN>(at, w);
    UNROLL for (int i = 0; i < 4; i++) out.q[i] = w[i] & 0x0f0f0f0f, out.q[4 + i] = w[i] >> 4 & 0x0f0f0f0f;
}

DEVICE void add_fifth_bits(Group& out, u32 bits) {
    UNROLL for (int i = 0; i < 8; i++) out.q[i] |= (bits >> 4 * i & 15) * 0x02040810u & 0x10101010u;
}

// A byte permutation takes one constant. Given two, the compiler rebuilds one of them before every use, unless it
// seems to vary: this fills the top byte, which must not be picked, with the thread's number.
DEVICE u32 in_register(u32 three_bytes) { return (three_bytes & 0xffffff) | threadIdx.x << 24; }

DEVICE u32 pick_levels(u64 levels, u32 choice) { return pick_bytes((u32)levels, (u32)(levels >> 32), choice); }

// Sixteen bytes whose nibbles are indexes into sixteen levels. A permutation picks among eight bytes, and takes an
// index's top bit to ask for the byte's sign. So of two tables of bytes below 128, one gives each nibble 0, and
// `join(first, second)` makes the level of what they give.
template <int ALIGN, class Join> DEVICE void take_levels(Group& out, u32 at, u64 first, u64 second, Join join) {
    u32 w[4];
    read_words<ALIGN>(at, w);
    UNROLL for (int i = 0; i < 8; i++) {
        auto four = [&](u32 indexes) { return i % 2 ? short_times(indexes, 1, 1) : indexes; };
        out.q[i] = join(pick_levels(first, four(w[i / 2])), pick_levels(second, four(w[i / 2] ^ 0x88888888)));
    }
}

constexpr u64 EVERY_BYTE = 0x0101010101010101ull;

// The first eight levels are negative, and the others positive. Their zero level is 128.
template <int ALIGN> DEVICE void take_iq4(Group& out, u32 at) {
    take_levels<ALIGN>(out, at, 128 * EVERY_BYTE - IQ4_LOW, IQ4_HIGH - 128 * EVERY_BYTE,
                       [](u32 below, u32 above) { return 0x80808080 - below + above; });
}

constexpr int FP4_ZERO = 16;

template <int ALIGN> DEVICE void take_fp4(Group& out, u32 at) {
    constexpr u64 LOWERED = (128 - FP4_ZERO) * EVERY_BYTE;
    take_levels<ALIGN>(out, at, MXFP4_LOW - LOWERED, MXFP4_HIGH - LOWERED, [](u32 a, u32 b) { return a + b; });
}

// Two E4M3 numbers, from the bytes of a word that `choice` puts at the top of each half. Their bits are the high ones
// of halves that are 256 times smaller, and the magnitude that is a NaN carries into the bit that makes a half one.
DEVICE u32 e4m3_halves(u32 word, u32 choice) {
    u32 two = pick_bytes(word, 0, choice), magnitudes = two >> 1 & 0x3f803f80;
    return multiply_halves((two & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000), both_halves(256));
}

// The six-bit scale and minimum of Q4_K and Q5_K.
DEVICE void take_scale_and_minimum(Group& out, u32 block, int g) {
    uint4 head = in_arena<uint4>(block);
    u32 a = head.y >> 8 * (g % 4), b = head.z >> 8 * (g % 4), c = head.w >> 8 * (g % 4);
    u32 scale = g < 4 ? a & 63 : (c & 15) | (a >> 2 & 48), minimum = g < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48);
    out.scale_by(0, half_value(head.x) * scale);
    out.offset[0] = out.offset[1] = -half_value(head.x >> 16) * minimum;
}

DEVICE u32 seven_signs(u32 bits) { return in_arena<u32>(BOOK_SIGNS + 4 * (bits & 127)); }
DEVICE u32 eight_signs(u32 bits) { return (seven_signs(bits) & 0x0fffffff) | (bits & 128) << 23; }

// Levels with 128 added, negated.
DEVICE constexpr u64 negated(u64 levels) { return 0x0101010101010100ull - levels; }

// Weights 8 × part onwards, from the entry of an IQ2 grid at offset `entry` and their signs.
DEVICE void take_iq2(Group& out, int part, u32 entry, u32 signs) {
    u32 choice = in_arena<u32>(entry) + signs;
    UNROLL for (int i = 0; i < 2; i++) out.q[2 * part + i] =
        pick_bytes(in_register((u32)IQ2_LOW), (u32)negated(IQ2_LOW), choice >> 16 * i);
}

// Four weights from an entry of an IQ3 grid.
DEVICE u32 iq3_bytes(int grid, u64 levels, u32 index, u32 signs) {
    u32 choice = in_arena<u16>(grid + 2 * index);
    return pick_bytes(pick_levels(levels, choice), pick_levels(negated(levels), choice), signs | 0x3210);
}

// The offset of entry i of a group of IQ1_S.
DEVICE u32 iq1_s_entry(u32 low, u32 high, int i) { return byte_times(low, i, 4, (high >> 3 * i & 7) << 10); }

// A block of IQ1_M ends in four words of 16 bits, each with a nibble of its scale on top.
DEVICE u32 iq1_m_scale(uint2 words) {
    return pick_bytes((pick_bytes(words.x, words.y, 0x7531) & 0xf0f0f0f0) * 17, 0, 0x3131);
}

// Group g of the block at offset b. SPREAD is for the books of `spread_book`.
template <int KIND, bool SPREAD = false> DEVICE Group decode(u32 b, int g) {
    Group out;
    if constexpr (KIND == Q2_0) {
        u32 w[2];
        read_words<2>(b + 2 + 8 * g, w);
        UNROLL for (int i = 0; i < 8; i++) {
            // A byte's nibbles go to the halves of a word, and then their high fields to the next byte.
            u32 nibbles = pick_bytes(w[i / 4] & 0x0f0f0f0f, w[i / 4] >> 4 & 0x0f0f0f0f, 0x8480 + i % 4 * 0x0101);
            out.q[i] = nibbles * 0x41 & 0x03030303;
        }
        out.scale_by(1, read_half(b));
    } else if constexpr (KIND == Q4_0) {
        take_nibbles<2>(out, b + 2);
        out.scale_by(8, read_half(b));
    } else if constexpr (KIND == Q5_0) {
        take_nibbles<2>(out, b + 6);
        add_fifth_bits(out, read_word<2>(b + 2));
        out.scale_by(16, read_half(b));
    } else if constexpr (KIND == Q4_1 || KIND == Q5_1) {
        take_nibbles<4>(out, b + (KIND == Q4_1 ? 4 : 8));
        if (KIND == Q5_1) add_fifth_bits(out, read_word<4>(b + 4));
        out.scale_by(0, read_half(b));
        out.offset[0] = out.offset[1] = read_half(b + 2);
    } else if constexpr (KIND == Q8_0) {
        read_words<2>(b + 2, out.q);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] ^= 0x80808080;
        out.scale_by(128, read_half(b));
    } else if constexpr (KIND == IQ4_NL) {
        take_iq4<2>(out, b + 2);
        out.scale_by(128, read_half(b));
    } else if constexpr (KIND == MXFP4) {
        take_fp4<1>(out, b + 1);
        u32 exponent = read_byte(b);  // the scale is 2 to the power of this less 128
        out.scale_by(FP4_ZERO, __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23));
    } else if constexpr (KIND == NVFP4) {
        take_fp4<4>(out, b + 4 + 16 * g);
        // A scale has no sign, and `fmaxf` makes 0 of its NaN.
        u32 scales = e4m3_halves(read_short(b + 2 * g) & 0x7f7f, 0x1404);
        out.scale_by(FP4_ZERO, 0.5f * fmaxf(half_value(scales), 0), 0.5f * fmaxf(half_value(scales >> 16), 0));
    } else if constexpr (KIND == IQ4_XS) {
        take_iq4<8>(out, b + 8 + 16 * g);
        uint2 head = in_arena<uint2>(b);
        int scale = (head.y >> 4 * g & 15) | (head.x >> (16 + 2 * g) & 3) << 4;
        out.scale_by(128, half_value(head.x) * (scale - 32));
    } else if constexpr (KIND == Q2_K) {
        take_bits<4, 2, 0>(out, b + 16 + 32 * (g / 4), 2 * (g % 4));
        u32 scales = in_arena<u16>(b + 2 * g);
        float d = read_half(b + 80), minimum = read_half(b + 82);
        out.scale_by(0, d * (scales & 15), d * (scales >> 8 & 15));
        out.offset[0] = -minimum * (scales >> 4 & 15), out.offset[1] = -minimum * (scales >> 12);
    } else if constexpr (KIND == Q3_K) {
        take_bits<2, 2, 0>(out, b + 32 + 32 * (g / 4), 2 * (g % 4));
        take_bits<2, 1, 2>(out, b, g);
        u32 low = in_arena<u16>(b + 96 + 2 * (g % 4)) >> 4 * (g / 4),
            high = in_arena<u16>(b + 104 + 2 * (g % 2)) >> 2 * (g / 2);
        int scales = (low & 0x0f0f) | (high & 0x0303) << 4;
        float d = read_half(b + 108);
        out.scale_by(4, d * ((scales & 63) - 32), d * ((scales >> 8) - 32));
    } else if constexpr (KIND == Q4_K || KIND == Q5_K) {
        take_bits<16, 4, 0>(out, b + (KIND == Q4_K ? 16 : 48) + 32 * (g / 2), 4 * (g % 2));
        if (KIND == Q5_K) take_bits<16, 1, 4>(out, b + 16, g);
        take_scale_and_minimum(out, b, g);
    } else if constexpr (KIND == Q6_K) {
        take_bits<2, 4, 0>(out, b + 64 * (g / 4) + 32 * (g % 2), 4 * (g / 2 % 2));
        take_bits<2, 2, 4>(out, b + 128 + 32 * (g / 4), 2 * (g % 4));
        int scales = in_arena<short>(b + 192 + 2 * g);
        float d = read_half(b + 208);
        out.scale_by(32, d * (signed char)scales, d * (scales >> 8));
    } else if constexpr (KIND == IQ1_S) {
        u32 low = read_word<2>(b + 2 + 4 * g), high = in_arena<u16>(b + 34 + 2 * g);
        UNROLL for (int i = 0; i < 4; i++) out.q[i] = in_arena<u32>(BOOK_IQ1 + iq1_s_entry(low, high, i));
        out.q[4] = out.q[5] = high * 0x10001;
        out.scale_by_odd<KIND>(read_short(b), 1, (high >> 12) * 0x10001, 3, 0);
    } else if constexpr (KIND == IQ1_M) {
        // Each index has a byte in `low`, and a nibble in `high`: three more bits, then the sign of its eighth.
        u32 low = read_word<4>(b + 4 * g), high = read_short(b + 32 + 2 * g);
        u32 tops = (high & 0x0707) | (high << 12 & 0x07070000);  // one in each byte, in the order 0, 2, 1, 3
        UNROLL for (int i = 0; i < 4; i++) {
            out.q[i] = in_arena<u32>(BOOK_IQ1 + 4 * pick_bytes(low, tops, 0xcc40 + i + (i / 2 + i % 2 * 2) * 0x10));
        }
        out.q[5] = pick_bytes(high, 0, 0x1100), out.q[4] = out.q[5] << 4;
        uint2 words = in_arena<uint2>(b + 48);
        u32 scales = pick_bytes(g < 4 ? words.x : words.y, 0, g & 2 ? 0x3232 : 0x1010) >> 6 * (g % 2);
        out.scale_by_odd<KIND>(iq1_m_scale(words), 1, scales, 3, 3);
    } else if constexpr (KIND == IQ2_XXS) {
        u32 w[2];
        read_words<2>(b + 2 + 8 * g, w);
        UNROLL for (int i = 0; i < 4; i++) {
            if constexpr (SPREAD) {
                u32 own = 4 * lane_id(), signs = mask_and_set(i ? w[1] >> 7 * (i - 1) : w[1] << 7, 127 << 7, own);
                take_iq2(out, i, 32 * BOOK_IQ2_XXS + byte_times(w[0], i, 128, own),
                         in_arena<u32>(32 * BOOK_SIGNS + signs));
            } else {
                take_iq2(out, i, BOOK_IQ2_XXS + byte_times(w[0], i, 4), seven_signs(w[1] >> 7 * i));
            }
        }
        out.scale_by_odd<KIND>(read_short(b), 0.125f, (w[1] >> 28) * 0x10001, 4, 0);
    } else if constexpr (KIND == IQ2_XS || KIND == IQ2_S) {
        if constexpr (KIND == IQ2_XS) {
            u32 w[2];  // nine bits of index, then seven of signs
            read_words<2>(b + 2 + 8 * g, w);
            UNROLL for (int i = 0; i < 4; i++) {
                u32 signs = in_arena<u32>(BOOK_SIGNS + byte_times(w[i / 2] & 0xfe00fe00, i % 2 * 2 + 1, 2));
                take_iq2(out, i, BOOK_IQ2_XS + short_times(w[i / 2] & 0x01ff01ff, i % 2, 4), signs);
            }
        } else {
            u32 low = read_word<2>(b + 2 + 4 * g), signs = read_word<2>(b + 34 + 4 * g), high = read_byte(b + 66 + g);
            UNROLL for (int i = 0; i < 4; i++) {
                u32 entry = BOOK_IQ2_S + byte_times(low, i, 4, (high >> 2 * i & 3) << 10);
                take_iq2(out, i, entry, eight_signs(signs >> 8 * i));
            }
        }
        out.scale_by_odd<KIND>(read_short(b), 0.125f, read_byte(b + (KIND == IQ2_XS ? 66 : 74) + g) * 0x10001, 4, 4);
    } else if constexpr (KIND == IQ3_XXS) {
        u32 w[2], rest = read_word<2>(b + 66 + 4 * g);
        read_words<2>(b + 2 + 8 * g, w);
        UNROLL for (int i = 0; i < 8; i++) {
            u32 signs = seven_signs(rest >> 7 * (i / 2)) >> 16 * (i % 2);
            out.q[i] = iq3_bytes(BOOK_IQ3_XXS, IQ3_XXS_LOW, byte_of(w[i / 4], i % 4), signs);
        }
        out.scale_by_odd<KIND>(read_short(b), 0.25f, (rest >> 28) * 0x10001, 4, 0);
    } else {
        static_assert(KIND == IQ3_S, "a block type has no decoder");
        u32 w[2], high = read_byte(b + 66 + g), bits = read_word<2>(b + 74 + 4 * g);
        read_words<2>(b + 2 + 8 * g, w);
        UNROLL for (int i = 0; i < 8; i++) {
            u32 signs = eight_signs(bits >> 8 * (i / 2)) >> 16 * (i % 2);
            out.q[i] = iq3_bytes(BOOK_IQ3_S, IQ3_S_LOW, byte_of(w[i / 4], i % 4) | (high >> i & 1) << 8, signs);
        }
        out.scale_by(128, read_half(b) * (2 * (read_byte(b + 106 + g / 2) >> 4 * (g % 2) & 15) + 1));
    }
    return out;
}

template <int KIND> DEVICE Group decode_in_row(u32 row, u32 group) {
    constexpr u32 GROUPS = Block<KIND>::LEN / 32;
    return decode<KIND>(row + group / GROUPS * Block<KIND>::BYTES, group % GROUPS);
}

// A group of the row at offset `row`, exactly.
template <int KIND> DEVICE void decode_floats(u32 row, u32 group, float (&values)[32]) {
    if constexpr (Block<KIND>::LEN == 1) {
        u32 w[8 * Block<KIND>::BYTES];
        read_words<16>(row + group * sizeof w, w);
        UNROLL for (int i = 0; i < 32; i++) {
            if constexpr (KIND == F32) values[i] = __uint_as_float(w[i]);
            if constexpr (KIND == F16) values[i] = half_value(w[i / 2] >> 16 * (i % 2));
            if constexpr (KIND == BF16) values[i] = __uint_as_float(i % 2 ? w[i / 2] & 0xffff0000 : w[i / 2] << 16);
            if constexpr (KIND == F8_E4M3) values[i] = half_value(e4m3_halves(w[i / 4], 0x4404 + i % 4 * 0x10));
        }
    } else {
        Group in = decode_in_row<KIND>(row, group);
        UNROLL for (int i = 0; i < 32; i++) {
            float level = is_ternary(KIND) ? (in.q[i / 8] >> (IQ1_FIRST_BIT + i % 8 / 2 * 2 + i % 2 * 16) & 3) - 1.0f +
                                                 (in.q[4 + i / 8 % 2] >> (15 + i / 16 * 16) & 1 ? -0.125f : 0.125f)
                                           : (int)byte_of(in.q[place_of(KIND, i) / 4], place_of(KIND, i) % 4) - in.zero;
            values[i] = in.scale[i / 16] * level + in.offset[i / 16];
        }
    }
}

// The same for a type that is known only at run time.
DEVICE void decode_floats(int kind, u32 row, u32 group, float (&values)[32]) {
    with_type(kind, [&](auto type) { decode_floats<type.value>(row, group, values); });
}

// A group as pairs of halves, which `gain_of` scales.
template <int KIND> DEVICE void decode_halves(u32 row, u32 group, u32 (&pairs)[16]) {
    if constexpr (KIND == F16) {
        // The subtraction frees the compiler from keeping every format's pairs in the registers that a load fills.
        read_words<16>(row + group * sizeof pairs, pairs);
        UNROLL for (int i = 0; i < 16; i++) pairs[i] = subtract_halves(pairs[i], 0);
    } else if constexpr (KIND == F8_E4M3) {
        u32 w[8];
        read_words<16>(row + group * sizeof w, w);
        UNROLL for (int i = 0; i < 16; i++) pairs[i] = e4m3_halves(w[i / 2], i % 2 ? 0x3424 : 0x1404);
    } else if constexpr (Block<KIND>::LEN == 1) {
        float values[32];
        decode_floats<KIND>(row, group, values);
        UNROLL for (int i = 0; i < 16; i++) pairs[i] = round_halves(values[2 * i], values[2 * i + 1]);
    } else {
        Group in = decode_in_row<KIND>(row, group);
        UNROLL for (int i = 0; i < 16; i++) {
            u32 word = in.q[place_of(KIND, 2 * i) / 4];
            u32 bytes = 0x4040 + place_of(KIND, 2 * i) % 4 + place_of(KIND, 2 * i + 1) % 4 * 0x100;
            if constexpr (is_ternary(KIND)) {
                // Each pair of a word lies two bits above the last.
                u32 factors = i % 4 ? multiply_halves(in.factors, both_halves(1.0f / (1 << 2 * (i % 4)))) : in.factors;
                u32 minus_one = multiply_halves(in.factors, 0x80008000 | 0x10001 << IQ1_FIRST_BIT);
                u32 offsets = multiply_add_halves(in.eighths(i / 4 % 2), in.factors, minus_one);
                pairs[i] = multiply_add_halves(in.ternary_pair(i), twice(factors, i / 8), twice(offsets, i / 8));
            } else if constexpr (is_shrunk(KIND)) {
                // A byte alone is the half byte × 2⁻²⁴, and 0x8080 is minus the zero level, 128, in that unit.
                u32 offsets = multiply_halves(in.factors, 0x80808080);
                pairs[i] = multiply_add_halves(pick_bytes(word, 0, bytes), twice(in.factors, i / 8),
                                               twice(offsets, i / 8));
            } else {
                // A byte under 0x64 is the half 1024 + byte, from which the zero level can be taken exactly.
                u32 levels =
                    subtract_halves(pick_bytes(word, in_register(0x64), bytes), (0x6400 + in.zero) * 0x10001u);
                pairs[i] = multiply_add_halves(levels, both_halves(in.scale[i / 8]), both_halves(in.offset[i / 8]));
            }
        }
    }
}
