// The tokens that one workgroup of a GEMM takes.

struct Tile {
    // The byte address of the matrix.
    weights: u32,
    // 0 if there is nothing to do.
    count: u32,
}

var<workgroup> output_rows: array<u32, TILE_TOKENS>;
// What `pack` has divided each input by.
var<workgroup> factors: array<f32, TILE_TOKENS>;

// Fills those lists and the code book. A barrier must follow.
fn open_tile(number: u32, thread: u32) -> Tile {
    var first = args.first + number * TILE_TOKENS;
    var tile = Tile(part.weights, min(TILE_TOKENS, args.count - first));
    if part.is_routed {
        if number >= ints[TILE_COUNT] {
            return Tile();
        }
        tile = Tile(expert_weights(ints[TILES + number * 3u]), ints[TILES + number * 3u + 2u]);
        first = ints[TILES + number * 3u + 1u];
    }
    if halted() || tile.weights == ABSENT {
        return Tile();
    }
    if thread < tile.count {
        var row = first + thread;
        if part.is_routed {
            row = ints[SORTED + row];
        }
        output_rows[thread] = row;
        if HALVES {
            factors[thread] = floats[FACTORS + input_row(row)];
        }
    }
    load_book(thread);
    return tile;
}
