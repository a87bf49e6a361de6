// Where DeltaNet's kernels find a token's prepared inputs, and the parts of a head's state.
#pragma once
#include "common.cuh"

DEVICE int channel_count(const Delta& p) { return (2 * p.key_heads + p.value_heads) * p.dim; }
DEVICE int prepared_stride(const Delta& p) { return channel_count(p) + 4 * p.value_heads; }

static_assert(sizeof(Pending) == 4 * PENDING_LEN);

// A value head's history, which its matrix follows.
DEVICE float* history_of(const Delta& p, int state, int head) {
    int number = p.first_head + head;
    return (float*)p.batch.chunks[state + number / p.chunk_heads] + number % p.chunk_heads * p.head_stride;
}

DEVICE float* matrix_after(const Delta& p, float* history) { return history + 3 * HISTORY * p.dim; }
DEVICE Pending* pending_after(const Delta& p, float* history) {
    return (Pending*)(matrix_after(p, history) + p.dim * p.dim);
}

// The first channel of a value head's query (part 0), key (1) or value (2).
DEVICE int channel_of(const Delta& p, int head, int part) {
    return (part * p.key_heads + (part == 2 ? head
                                  : p.tiled ? head % p.key_heads
                                            : head / (p.value_heads / p.key_heads))) *
           p.dim;
}

// Writes one column of one part of a head's history as it is after `done` tokens of a span. The span's own state is
// saved last, so its old history serves every snapshot.
DEVICE void save_history(const Delta& p, const Sequence& sequence, int head, int done, int part, int col, float* to) {
    for (int i = 0; i < HISTORY; i++) {
        int kept = done + i;
        to[(3 * i + part) * p.dim + col] =
            kept < HISTORY
                ? history_of(p, sequence.state, head)[(3 * kept + part) * p.dim + col]
                : p.projected[(u64)(sequence.first + kept - HISTORY) * p.stride + channel_of(p, head, part) + col];
    }
}
