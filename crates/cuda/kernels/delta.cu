// Gated DeltaNet. For each token and value head, with S the head's state:
//
//   S ← decay × S;  S ← S + k ⊗ β (v − k · S);  o = q · S
//
// `delta_step` does it all for spans of one token, and `delta_steps` with the same bits for a few. Longer
// spans take `delta_prepare`, `delta_scan`, which keeps
// the state in registers from the first token to the last, and `delta_gate`. All of it is in single precision.
//
// Decoding is bound by the traffic of states. So most steps only note their decay, k and change beside the matrix,
// and whoever reads the matrix applies the notes.
#include "delta.cuh"

DEVICE float output_gate(const Delta& p, float x) { return (p.sigmoid_gate ? 1 : x) * sigmoid(x); }

DEVICE float decay_of(float alpha, float bias, float rate) {
    float x = alpha + bias;
    return expf((fmaxf(x, 0) + log1pf(expf(-fabsf(x)))) * rate);
}

// Grid: value heads, spans; 4 × dim threads. The state is read early, so the kernel before must not be early.
template <class A, int DIM, bool SEVERAL> DEVICE void step(const Delta& p, const Chain& chain) {
    constexpr int SLICES = 16, ROWS = DIM / SLICES;
    __shared__ __align__(16) float qkv[3][DIM], sums[2][SLICES][DIM], change[DIM];
    __shared__ float squares[DIM / 32], products[3], shared_decay;
    __shared__ __align__(16) struct Notes {
        Pending pending;
        float tokens[MOST_PENDING][2][DIM];
    } notes;
    start(chain);
    int head = blockIdx.x;
    Sequence sequence = p.batch.sequences[blockIdx.y];
    int first = SEVERAL ? sequence.first : blockIdx.y, tokens = SEVERAL ? sequence.tokens : 1;
    float* history = history_of(p, sequence.state, head);

    // Each thread holds four columns of every sixteenth row. Like weights, they only pass through the L2 cache.
    int slice = threadIdx.x / (DIM / 4), quad = threadIdx.x % (DIM / 4) * 4;
    auto cells = [&](float* history, int i) { return history + (3 * HISTORY + i * SLICES + slice) * DIM + quad; };
    float4 state[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) state[i] = __ldcs((const float4*)cells(history, i));
    Notes* noted = (Notes*)pending_after(p, history);
    if (threadIdx.x < sizeof notes / 16) ((float4*)&notes)[threadIdx.x] = ((float4*)noted)[threadIdx.x];
    auto advance = [&](float decay, const float* key, const float* change) {
        UNROLL for (int i = 0; i < ROWS; i++) state[i] =
            multiply_add(as<float4>(change + quad), key[i * SLICES + slice], state[i] * decay);
    };

    // Three quarters of the threads convolve a channel each, and the last quarter finish a column each.
    int part = threadIdx.x / DIM, col = threadIdx.x % DIM;
    int source = part < 3 ? channel_of(p, head, part) + col : p.gate_at + head * DIM + col;
    float4 taps;
    float3 inputs;
    if (part < 3) {
        taps = as<float4>(p.conv + 4 * source);
        inputs.x = history[threadIdx.x], inputs.y = history[3 * DIM + threadIdx.x],
        inputs.z = history[6 * DIM + threadIdx.x];
    } else {
        taps = make_float4(p.decay_bias[head], p.decay_rate[head], p.norm[col], 0);
    }
    __syncthreads();
    int count = notes.pending.counts[0];
    ROLLED for (int i = 0; i < count; i++) advance(notes.pending.decays[i], notes.tokens[i][0], notes.tokens[i][1]);
    // The next snapshot, or else the span's own state.
    int snapshot = 0;
    auto next_copy = [&] { return SEVERAL ? checkpoint_of(p.batch, sequence, snapshot) : Checkpoint{}; };
    Checkpoint copy = next_copy();
    float* copied = SEVERAL ? history_of(p, copy.state, head) : nullptr;
    auto save_inputs = [&](float* to) {
        if (part == 3) return;
        to[threadIdx.x] = inputs.x, to[3 * DIM + threadIdx.x] = inputs.y, to[6 * DIM + threadIdx.x] = inputs.z;
    };
    auto save_count = [&](float* to, int count) {
        if (threadIdx.x < DIM / SCAN_COLS) pending_after(p, to)->counts[threadIdx.x] = count;
    };
    auto save_matrix = [&](float* to) {
        save_count(to, 0);
        UNROLL for (int i = 0; i < ROWS; i++) store(cells(to, i), state[i]);
    };
    bool is_noted = count + tokens <= MOST_PENDING;
    await_inputs(chain);
    // A thread's channel or gate, and for the last quarter β and α.
    float ahead[3];
    auto read_ahead = [&](int token) {
        const float* projected = p.projected + (u64)token * p.stride;
        ahead[0] = projected[source];
        if (part == 3) ahead[1] = projected[p.beta_at + head], ahead[2] = projected[p.alpha_at + head];
    };
    read_ahead(first);
    ROLLED for (int done = 0; done < tokens; done++) {
        bool is_last = done + 1 == tokens;
        float input = ahead[0], decay, beta;
        if (part < 3) {
            float sum = fmaf(taps.w, input, fmaf(taps.z, inputs.z, fmaf(taps.y, inputs.y, taps.x * inputs.x)));
            qkv[part][col] = silu(sum);
            inputs = {inputs.y, inputs.z, input};
            if (is_last) save_inputs(history);
        } else {
            beta = sigmoid(ahead[1]), decay = decay_of(ahead[2], taps.x, taps.y);
            if (col == 0) shared_decay = decay;
        }
        if (!is_last) read_ahead(first + done + 1);
        __syncthreads();

        // q and k meet the old state as they are; their lengths, and the decay, are applied to the sums.
        float4 by_query = zero4(), by_key = zero4();
        UNROLL for (int i = 0; i < ROWS; i++) {
            by_query = multiply_add(state[i], qkv[0][i * SLICES + slice], by_query);
            by_key = multiply_add(state[i], qkv[1][i * SLICES + slice], by_key);
        }
        store(&sums[0][slice][quad], by_query), store(&sums[1][slice][quad], by_key);
        if (warp_id() < 3) {
            float product = 0;  // q · q, q · k, k · k
            for (int i = lane_id(); i < DIM; i += 32) product += qkv[warp_id() / 2][i] * qkv[(warp_id() + 1) / 2][i];
            product = warp_sum(product);
            if (lane_id() == 0) products[warp_id()] = product;
        }
        __syncthreads();

        float output;
        if (part == 3) {
            float read = 0, recalled = 0;
            UNROLL for (int i = 0; i < SLICES; i++) read += sums[0][i][col], recalled += sums[1][i][col];
            float key_factor = rsqrtf(products[2] + p.epsilon), query_factor = rsqrtf((products[0] + p.epsilon) * DIM);
            float step = change[col] = key_factor * beta * (qkv[2][col] - decay * key_factor * recalled);
            output = query_factor * fmaf(decay, read, products[1] * step);
            float sum = warp_sum(__fmul_rn(output, output));
            if (lane_id() == 0) squares[col / 32] = sum;
        }
        __syncthreads();

        if (part == 3) {
            float sum = 0;
            for (int i = 0; i < DIM / 32; i++) sum += squares[i];
            store((A*)p.output + ((u64)(first + done) * p.value_heads + head) * DIM + col,
                  output * rms_factor(sum, DIM, p.epsilon) * taps.z * output_gate(p, input));
        }
        if (is_noted) {
            if (part < 2) noted->tokens[count + done][part][col] = part ? change[col] : qkv[1][col];
            if (threadIdx.x == 0) noted->pending.decays[count + done] = shared_decay;
            if (is_last) save_count(history, count + tokens);
            if (!SEVERAL) return;
        }
        advance(shared_decay, qkv[1], change);
        ROLLED while (SEVERAL && snapshot < sequence.snapshots && copy.after == done + 1) {
            save_inputs(copied), save_matrix(copied);
            snapshot++, copy = next_copy(), copied = history_of(p, copy.state, head);
        }
        if (!is_last) __syncthreads();
    }
    if (!is_noted) save_matrix(history);
}

template <class A, bool SEVERAL = false> DEVICE void delta_step_body(const Delta& p, const Chain& chain) {
    if (p.dim == 64) step<A, 64, SEVERAL>(p, chain);
    else step<A, 128, SEVERAL>(p, chain);
}

template <class A> DEVICE void delta_steps_body(const Delta& p, const Chain& chain) {
    delta_step_body<A, true>(p, chain);
}

KERNEL_PAIR(delta_step, Delta, 4 * 128, 2)
KERNEL_PAIR(delta_steps, Delta, 4 * 128, 2)

DEVICE float4 silu(float4 v) { return make_float4(silu(v.x), silu(v.y), silu(v.z), silu(v.w)); }

// The convolution, the L2 norms, β and the decay. A warp takes one head of queries, keys or values, each lane
// up to two runs of four channels. Grid: heads, tokens.
KERNEL(128) delta_prepare(ARGUMENTS(Delta)) {
    start_and_await(chain);
    int number = blockIdx.x * warp_count() + warp_id(), token = blockIdx.y, dim = p.dim;
    if (number >= 2 * p.key_heads + p.value_heads) return;
    int part = min(number / p.key_heads, 2), head = number - part * p.key_heads;
    if (part < 2 && !p.tiled) head *= p.value_heads / p.key_heads;
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    const float* projected = p.projected + (u64)token * p.stride;
    float* prepared = p.prepared + (u64)token * prepared_stride(p);

    float4 convolved[2] = {zero4(), zero4()};
    UNROLL for (int run = 0; run < 2; run++) {
        int col = 128 * run + 4 * lane_id(), channel = number * dim + col;
        if (col >= dim) continue;
        float4 x[HISTORY + 1];
        UNROLL for (int tap = 0; tap <= HISTORY; tap++) {
            int kept = token - sequence.first + tap;  // counted from the oldest input in the history
            x[tap] = as<float4>(kept >= HISTORY ? projected + channel - (HISTORY - tap) * p.stride
                                                : history_of(p, sequence.state, head) + (3 * kept + part) * dim + col);
        }
        const float4* taps = (const float4*)p.conv + channel;
        convolved[run] = silu(make_float4(dot(taps[0], make_float4(x[0].x, x[1].x, x[2].x, x[3].x)),
                                          dot(taps[1], make_float4(x[0].y, x[1].y, x[2].y, x[3].y)),
                                          dot(taps[2], make_float4(x[0].z, x[1].z, x[2].z, x[3].z)),
                                          dot(taps[3], make_float4(x[0].w, x[1].w, x[2].w, x[3].w))));
    }
    float squares = warp_sum(dot(convolved[0], convolved[0]) + dot(convolved[1], convolved[1]));
    float factor = part == 2 ? 1 : rsqrtf((squares + p.epsilon) * (part == 0 ? dim : 1));
    UNROLL for (int run = 0; run < 2; run++) {
        int col = 128 * run + 4 * lane_id();
        if (col < dim) store(prepared + number * dim + col, convolved[run] * factor);
    }
    if (part == 2 && lane_id() == 0) {
        float decay = decay_of(projected[p.alpha_at + head], p.decay_bias[head], p.decay_rate[head]);
        store(prepared + channel_count(p) + 4 * head, make_float4(decay, sigmoid(projected[p.beta_at + head]), 0, 0));
    }
}

// Eight lanes share two columns of the state, each holding RUNS runs of four rows. Outputs replace the values.
template <int RUNS> DEVICE void scan(const Delta& p) {
    // A token in shared memory: q, k, the block's values, then decay and β.
    constexpr int DIM = 32 * RUNS, PIECES = (2 * DIM + SCAN_COLS) / 4 + 1, TOKEN_BYTES = 16 * PIECES;
    int head = blockIdx.x / RUNS, first_col = blockIdx.x % RUNS * SCAN_COLS, slice = threadIdx.x % 8,
        col = threadIdx.x / 8 * 2;
    Sequence sequence = p.batch.sequences[blockIdx.y];
    int stride = prepared_stride(p), queries = channel_of(p, head, 0), keys = channel_of(p, head, 1);
    int values = channel_of(p, head, 2) + first_col, gates = channel_count(p) + 4 * head;
    float* prepared = p.prepared + (u64)sequence.first * stride;
    float* history = history_of(p, sequence.state, head);

    float4 state[2][RUNS];
    auto cell = [&](float* history, int run, int row) {
        return matrix_after(p, history) + (32 * run + 4 * slice + row) * DIM + first_col + col;
    };
    UNROLL for (int run = 0; run < RUNS; run++) {
        float2 a = as<float2>(cell(history, run, 0)), b = as<float2>(cell(history, run, 1));
        float2 c = as<float2>(cell(history, run, 2)), d = as<float2>(cell(history, run, 3));
        state[0][run] = make_float4(a.x, b.x, c.x, d.x), state[1][run] = make_float4(a.y, b.y, c.y, d.y);
    }
    const Pending* pending = pending_after(p, history);
    ROLLED for (int i = 0; i < pending->counts[blockIdx.x % RUNS]; i++) {
        const float *key = (const float*)(pending + 1) + 2 * i * DIM, *change = key + DIM + first_col + col;
        UNROLL for (int j = 0; j < 2 * RUNS; j++) {
            float4& four = state[j % 2][j / 2];
            four = four * pending->decays[i] + as<float4>(key + j / 2 * 32 + 4 * slice) * change[j % 2];
        }
    }

    // Eight threads copy each token.
    auto stage = [&](int from, int end, int buffer) {
        int token = threadIdx.x / 8;
        if (from + token < end) {
            const float* row = prepared + (u64)(from + token) * stride + 4 * slice;
            u32 to = (buffer * SCAN_TOKENS + token) * TOKEN_BYTES + 16 * slice;
            UNROLL for (int run = 0; run < RUNS; run++) {
                copy_async(to + 128 * run, row + queries + 32 * run),
                    copy_async(to + 4 * DIM + 128 * run, row + keys + 32 * run);
            }
            copy_async(to + 8 * DIM, row + values);
            if (slice == 0) copy_async(to + 8 * DIM + 4 * SCAN_COLS, row + gates);
        }
        commit_copies();
    };
    auto advance = [&](u32 at, float* output) {
        float4 k[RUNS], recalled[2] = {zero4(), zero4()}, read[2] = {zero4(), zero4()};
        UNROLL for (int run = 0; run < RUNS; run++) {
            k[run] = in_arena<float4>(at + 4 * DIM + 128 * run + 16 * slice);
            UNROLL for (int c = 0; c < 2; c++) recalled[c] = recalled[c] + state[c][run] * k[run];
        }
        float2 v = in_arena<float2>(at + 8 * DIM + 4 * col), gate = in_arena<float2>(at + 8 * DIM + 4 * SCAN_COLS);
        float step[2], out[2];
        UNROLL for (int c = 0; c < 2; c++) {
            float sum = warp_sum<8>((recalled[c].x + recalled[c].y) + (recalled[c].z + recalled[c].w));
            step[c] = gate.y * ((c ? v.y : v.x) - gate.x * sum);
        }
        UNROLL for (int run = 0; run < RUNS; run++) {
            float4 q = in_arena<float4>(at + 128 * run + 16 * slice);
            UNROLL for (int c = 0; c < 2; c++) {
                float4 &s = state[c][run], decayed = s * gate.x;
                s = make_float4(fmaf(k[run].x, step[c], decayed.x), fmaf(k[run].y, step[c], decayed.y),
                                fmaf(k[run].z, step[c], decayed.z), fmaf(k[run].w, step[c], decayed.w));
                read[c] = read[c] + s * q;
            }
        }
        UNROLL for (int c = 0; c < 2; c++) out[c] = (read[c].x + read[c].y) + (read[c].z + read[c].w);
        // The upper four lanes finish the second column.
        bool upper = slice >= 4;
        float sum = warp_sum<4>((upper ? out[1] : out[0]) + __shfl_xor_sync(ALL_LANES, upper ? out[0] : out[1], 4));
        if (slice % 4 == 0) output[upper] = sum;
    };

    int done = 0;
    for (int stop = 0; stop <= sequence.snapshots; stop++) {
        Checkpoint until = checkpoint_of(p.batch, sequence, stop);
        stage(done, until.after, 0);
        for (int buffer = 0; done < until.after; buffer ^= 1) {
            await_copies<0>();
            __syncthreads();
            stage(done + SCAN_TOKENS, until.after, buffer ^ 1);
            int count = min(SCAN_TOKENS, until.after - done);
            float* output = prepared + (u64)done * stride + values + col;
            UNROLL_BY(4)
            for (int i = 0; i < count; i++) advance((buffer * SCAN_TOKENS + i) * TOKEN_BYTES, output + i * stride);
            done += count;
        }
        __syncthreads();

        float* saved = history_of(p, until.state, head);
        if (threadIdx.x == 0) pending_after(p, saved)->counts[blockIdx.x % RUNS] = 0;
        UNROLL for (int run = 0; run < RUNS; run++) {
            const float4 &a = state[0][run], &b = state[1][run];
            as<float2>(cell(saved, run, 0)) = make_float2(a.x, b.x),
                                        as<float2>(cell(saved, run, 1)) = make_float2(a.y, b.y);
            as<float2>(cell(saved, run, 2)) = make_float2(a.z, b.z),
                                        as<float2>(cell(saved, run, 3)) = make_float2(a.w, b.w);
        }
        if (warp_id() < 3) save_history(p, sequence, head, done, warp_id(), first_col + lane_id(), saved);
    }
}

// Grid: value heads × runs of columns, spans.
KERNEL(8 * SCAN_TOKENS) delta_scan(ARGUMENTS(Delta)) {
    start_and_await(chain);
    switch (p.dim / 32) {
        case 1: return scan<1>(p);
        case 2: return scan<2>(p);
        case 3: return scan<3>(p);
        case 4: return scan<4>(p);
        case 5: return scan<5>(p);
        case 6: return scan<6>(p);
        case 7: return scan<7>(p);
        case 8: return scan<8>(p);
    }
}

// rms(o) × SiLU(z), a warp for each value head. Grid: heads, tokens.
template <class A> DEVICE void delta_gate_body(const Delta& p, const Chain& chain) {
    start_and_await(chain);
    int head = blockIdx.x * warp_count() + warp_id();
    u64 token = blockIdx.y;
    if (head >= p.value_heads) return;
    float4 o[2] = {zero4(), zero4()}, z[2];
    UNROLL for (int run = 0; run < 2; run++) {
        int col = 128 * run + 4 * lane_id();
        if (col >= p.dim) continue;
        o[run] = as<float4>(p.prepared + token * prepared_stride(p) + channel_of(p, head, 2) + col);
        z[run] = as<float4>(p.projected + token * p.stride + p.gate_at + head * p.dim + col);
    }
    float factor = rms_factor(warp_sum(dot(o[0], o[0]) + dot(o[1], o[1])), p.dim, p.epsilon);
    UNROLL for (int run = 0; run < 2; run++) {
        int col = 128 * run + 4 * lane_id();
        if (col < p.dim)
            store((A*)p.output + (token * p.value_heads + head) * p.dim + col,
                  o[run] * factor * as<float4>(p.norm + col) *
                      make_float4(output_gate(p, z[run].x), output_gate(p, z[run].y), output_gate(p, z[run].z),
                                  output_gate(p, z[run].w)));
    }
}

KERNEL_PAIR(delta_gate, Delta, 128)
