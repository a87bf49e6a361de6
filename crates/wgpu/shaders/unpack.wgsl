// Decodes blocks of ROWS rows once, for a GEMM of many tokens. A workgroup takes 256 columns of THREADS / 8 rows, and
// passes them through its memory so that neighbouring threads write neighbouring vectors.

const PIECE_ROWS = THREADS / 8u;

// The odd pitch spreads a row's groups over the banks.
var<workgroup> turned: array<vec4<u32>, 5u * THREADS>;
var<private> piece: vec3<u32>;

// The grid has pieces of columns, pieces of a block's rows, and the blocks from `more.z` on.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if !halted() {
        piece = id;
        run_part(args.more.z + id.z, 0u, thread, 0u);
    }
}

fn work(block: u32, unused: u32, thread: u32, subgroup: u32) {
    load_book(thread);
    workgroupBarrier();
    let row = min(block * ROWS + piece.y * PIECE_ROWS + thread / 8u, part.rows - 1u);
    let g = min(piece.x * 8u + thread % 8u, 2u * steps() - 1u);
    var halves = halves_of(fetch_group(part.weights + row * part.row_bytes, g));
    @each 4 turned[thread * 5u + $] = halves[$];
    workgroupBarrier();
    @each 4 as i {
        let step = piece.x * 4u + i;
        if step < steps() {
            let group = thread / 8u * 8u + 2u * i + thread % 8u / 4u;
            packed[unpacked_at(piece.z, step) + piece.y * THREADS + thread] = turned[group * 5u + thread % 4u];
        }
    }
}
