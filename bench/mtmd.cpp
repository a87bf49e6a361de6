// Times llama.cpp's vision tower on a square picture of noise, as `cargo bench -p redlite-engine --bench pictures` times ours.
//
//   c++ bench/mtmd.cpp -I$L/include -I$L/ggml/include -I$L/tools/mtmd -L$B -Wl,-rpath,$B -lmtmd -lllama -lggml -o mtmd
//   ./mtmd MODEL MMPROJ cpu|gpu THREADS SIDE_IN_TOKENS RUNS flash|plain
//
// L is llama.cpp's source and B its build's bin folder.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "llama.h"
#include "mtmd.h"

int main(int count, char** arguments) {
    if (count != 8) return fputs("usage: mtmd MODEL MMPROJ cpu|gpu THREADS SIDE_IN_TOKENS RUNS flash|plain\n", stderr), 2;
    ggml_backend_load_all();
    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    mtmd_context_params settings = mtmd_context_params_default();
    settings.use_gpu = !strcmp(arguments[3], "gpu"), settings.n_threads = atoi(arguments[4]);
    settings.flash_attn_type = strcmp(arguments[7], "flash") ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_ENABLED;
    settings.warmup = false;
    mtmd_context* tower = model ? mtmd_init_from_file(arguments[2], model, settings) : nullptr;
    if (!tower) return 1;

    unsigned side = 32 * atoi(arguments[5]);
    std::vector<unsigned char> pixels(3 * side * side);
    for (unsigned char& level : pixels) level = rand();
    const mtmd_bitmap* picture = mtmd_bitmap_init(side, side, pixels.data());
    mtmd_input_text text = {};
    text.text = mtmd_default_marker(), text.text_len = strlen(text.text), text.parse_special = true;
    mtmd_input_chunks* chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(tower, chunks, &text, &picture, 1)) return 1;
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks); i++) {
        const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, i);
        for (int run = 0; run < atoi(arguments[6]) && mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_IMAGE; run++) {
            auto start = std::chrono::steady_clock::now();
            if (mtmd_encode_chunk(tower, chunk)) return 1;
            std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
            printf("%zu tokens: %.3f s\n", mtmd_input_chunk_get_n_tokens(chunk), taken.count());
        }
    }
}
