// The norm and the rotation of a head, by a warp. A lane has every 32nd of its numbers.
#pragma once
#include "pages.cuh"

constexpr int EACH = MAX_DIM / 32;

// The cosine and the sine by which a pair turns, for a token or for one that is up to a page `earlier`.
DEVICE float2 turn_of(const Attend& p, int token, int earlier, int pair) {
    Frequency frequency = p.frequencies[pair];
    int place = token + (p.batch.tokens[token].sequence + 1) * PAGE_TOKENS - earlier;
    double angle = p.batch.places[3 * place + frequency.axis] * frequency.turns;
    float sine, cosine;
    sincospif(2 * (float)(angle - rint(angle)), &sine, &cosine);
    return make_float2(cosine * p.rope_magnitude, sine * p.rope_magnitude);
}

// A head's numbers, and `otherwise` past its end or if there are none.
DEVICE void read_head(float (&x)[EACH], const float* from, int dim, float otherwise) {
    UNROLL for (int i = 0; i < EACH; i++) x[i] = from && 32 * i < dim ? from[32 * i + lane_id()] : otherwise;
}

DEVICE void norm_head(const Attend& p, float (&x)[EACH], const float (&weights)[EACH], int dim) {
    float squares = 0;
    UNROLL for (int i = 0; i < EACH; i++) squares += x[i] * x[i];
    float factor = rms_factor(warp_sum(squares), dim, p.epsilon);
    UNROLL for (int i = 0; i < EACH; i++) x[i] *= factor * weights[i];
}

// `room` is the warp's own shared memory.
DEVICE void rotate_head(const Attend& p, float (&x)[EACH], const float2* turns, float (&room)[MAX_DIM]) {
    int pairs = p.rope_dims / 2;
    UNROLL for (int i = 0; i < EACH; i++) room[32 * i + lane_id()] = x[i];
    __syncwarp();
    UNROLL for (int i = 0; i < EACH; i++) {
        int col = 32 * i + lane_id();
        if (col >= p.rope_dims) break;
        bool second = p.rope_adjacent ? col % 2 : col >= pairs;
        float2 turn = turns[p.rope_adjacent ? col / 2 : col - second * pairs];
        float other = room[p.rope_adjacent ? col ^ 1 : second ? col - pairs : col + pairs];
        x[i] = x[i] * turn.x + (second ? other : -other) * turn.y;
    }
}
