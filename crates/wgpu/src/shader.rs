//! Puts a kernel's WGSL together: constants, the shared files, and code for the formats that it meets.

mod attention;
mod gemv;
mod shapes;
mod tilings;

use std::ops::Range;

use redlite_gguf::BlockType;
use redlite_model::{Activation, Model};

use crate::books::BOOKS;
use crate::hardware::Matrices;
use crate::kernel::{Form, Kernel, Numbers, Part, Product, Prologue, Recurrence, ShapeId, Tiles, Variant};
use crate::scratch::{SHORT_STEP, Scratch};
use crate::wgsl::Constants;

/// The text of these files of `shaders/`.
macro_rules! wgsl {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../shaders/", $name, ".wgsl"))),*) };
}

/// Threads in a workgroup of `unpack`, which takes so many rows and columns.
const UNPACK_THREADS: usize = 256;
pub const UNPACKED_TOGETHER: [usize; 2] = [UNPACK_THREADS / 8, 256];
/// Vectors of 16 bytes that a workgroup of `fetch` copies.
pub const FETCH_VECTORS: usize = 1024;

/// Writes the kernels of one model.
pub struct Library {
    constants: Constants,
    /// Those with each distinct shape's own, by [`ShapeId`].
    shapes: Vec<Constants>,
    /// Each block's, and that of its tokens whose keys an indexer chooses.
    of_block: Vec<[ShapeId; 2]>,
    pub variant: Variant,
}

impl Library {
    pub fn new(model: &Model, scratch: &Scratch, variant: Variant) -> Self {
        let (constants, mut shapes, mut of_block) = (shapes::of_model(model, scratch, variant), Vec::new(), Vec::new());
        for block in &model.blocks {
            of_block.push([false, true].map(|chooses| {
                let own = shapes::of_block(block, scratch, variant, chooses, constants.clone());
                ShapeId(shapes.iter().position(|known| *known == own).unwrap_or_else(|| {
                    shapes.push(own);
                    shapes.len() - 1
                }))
            }));
        }
        Self { constants, shapes, of_block, variant }
    }

    pub fn shape_of(&self, block: usize) -> ShapeId {
        self.of_block[block][0]
    }

    pub fn choosing_shape_of(&self, block: usize) -> ShapeId {
        self.of_block[block][1]
    }

    /// The tokens that one workgroup of a GEMV can take.
    pub fn gemv_tokens(&self, product: &Product) -> usize {
        gemv::Tiling::new(self.variant, product, true).tokens
    }

    /// Workgroups for each part of a product, along the grid's first axis.
    pub fn workgroups(&self, form: Form, product: &Product) -> impl Iterator<Item = usize> {
        product.parts.iter().map(move |part| match form {
            Form::Gemv { several } => {
                part.rows.div_ceil(gemv::Tiling::new(self.variant, product, several).block_rows()) * part.uses()
            }
            Form::Gemm(numbers, tiles) => part.rows.div_ceil(self.variant.gemm_tile(numbers, tiles)[0]),
            Form::Unpack => part.rows.div_ceil(self.variant.gemm_tile(Numbers::Halves, Tiles::Unpacked)[0]),
            Form::Activate | Form::Pack(_) | Form::Embed => 1,
        })
    }

    /// A kernel's WGSL and its entry point.
    pub fn source(&self, kernel: &Kernel) -> (String, &'static str) {
        let mut constants = match *kernel {
            Kernel::Routing(_, id) | Kernel::DeltaNet(_, id, _) | Kernel::Attention(_, id) => self.shapes[id.0].clone(),
            Kernel::Flash(id, _) | Kernel::Claim(id) | Kernel::Collect(id) => self.shapes[id.0].clone(),
            Kernel::Indexer(_, id) | Kernel::NGrams(_, id) | Kernel::Slide(id) => self.shapes[id.0].clone(),
            Kernel::Stream(_) | Kernel::Hyper(_) | Kernel::Fetch | Kernel::Product(..) => self.constants.clone(),
            Kernel::Tower(..) => self.constants.clone(),
        };
        let (body, entry) = match *kernel {
            Kernel::Routing(entry, _) => (wgsl!("scan", "routing").to_owned(), entry),
            Kernel::DeltaNet(entry, _, recurrence) => (with_states(recurrence, &mut constants), entry),
            Kernel::Attention(entry, _) => (wgsl!("pages", "heads", "attention").to_owned(), entry),
            Kernel::Indexer(entry, _) => (wgsl!("pages", "heads", "scan", "indexer").to_owned(), entry),
            Kernel::Slide(_) => (wgsl!("pages", "heads", "window").to_owned(), "slide"),
            Kernel::NGrams(entry, _) => (wgsl!("ngrams").to_owned(), entry),
            Kernel::Hyper(entry) => (wgsl!("hyper").to_owned(), entry),
            Kernel::Stream(entry) => (wgsl!("stream").to_owned(), entry),
            Kernel::Flash(_, rows) => {
                let subgroups = tilings::flash(self.matrices(), rows, &mut constants);
                (self.with_matrices(wgsl!("pages", "flash"), subgroups, &mut constants), "flash")
            }
            Kernel::Claim(_) => (wgsl!("mail", "claim").to_owned(), "claim"),
            Kernel::Collect(_) => (wgsl!("mail", "collect").to_owned(), "collect"),
            Kernel::Tower(entry, bench) => {
                bench.declare(&mut constants);
                (wgsl!("tower").to_owned(), entry)
            }
            Kernel::Fetch => {
                constants.integers(&[("FETCH_VECTORS", FETCH_VECTORS)]);
                (wgsl!("fetch").to_owned(), "fetch")
            }
            Kernel::Product(form, ref product) => (self.product(form, product, &mut constants), "main"),
        };
        let has_matrices =
            matches!(kernel, Kernel::Flash(..) | Kernel::Product(Form::Gemm(Numbers::Halves, _) | Form::Unpack, _));
        // naga takes every condition that is not a constant for one on which a subgroup's threads may differ.
        let directives = "enable f16, wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        let text = constants.source(&[wgsl!("common"), &body].concat(), self.variant.unrolled);
        (if has_matrices { directives.to_owned() + &text } else { text }, entry)
    }

    fn matrices(&self) -> Matrices {
        self.variant.matrices.expect("the GPU has them")
    }

    /// Puts what `matrices.wgsl` describes around a kernel.
    fn with_matrices(&self, kernel: &str, subgroups: usize, constants: &mut Constants) -> String {
        let matrices = self.matrices();
        let threads = subgroups * matrices.threads();
        constants.flags(&[("MORE_SUBGROUPS", matrices.least_subgroup < matrices.threads())]);
        let (cell, kind, put) = match matrices.from_vectors {
            false => (1, "f16", "@each 8 NAME[at + $] = bitcast<vec2<f16>>(eight[$ / 2u])[$ % 2u];"),
            true => (
                4,
                "vec4<f16>",
                "NAME[at / 4u] = bitcast<vec4<f16>>(eight.xy);\nNAME[at / 4u + 1u] = bitcast<vec4<f16>>(eight.zw);",
            ),
        };
        constants.integers(&[("SIDE", matrices.side), ("CELL", cell), ("SUBGROUPS", subgroups), ("THREADS", threads)]);
        let matrix = format!("coop_mat{0}x{0}", matrices.side);
        let types = format!(
            "alias Cell = {kind};\nalias Left = {matrix}<f16, A>;\nalias Right = {matrix}<f16, B>;\n\
             alias Sum = {matrix}<f32, C>;\n"
        );
        let line = |line: &str| match line.strip_prefix("@cells ") {
            Some(name) => format!("fn put_{name}(at: u32, eight: vec4<u32>) {{\n{}\n}}\n", put.replace("NAME", name)),
            None => format!("{line}\n"),
        };
        types + wgsl!("matrices") + &kernel.lines().map(line).collect::<String>()
    }

    fn product(&self, form: Form, product: &Product, constants: &mut Constants) -> String {
        let numbers = if let Form::Pack(numbers) | Form::Gemm(numbers, _) = form { Some(numbers) } else { None };
        let integer = numbers.map_or(self.variant.integer_dots, |numbers| numbers == Numbers::Bytes);
        let has_floats = product.parts.iter().any(|part| part.kind.is_float());
        // Its function in `product.wgsl`.
        let activation = match product.prologue {
            Prologue::Activate(Activation::SwiGlu) => "swiglu",
            Prologue::Activate(Activation::ClampedSwiGlu) => "clamped_swiglu",
            Prologue::Activate(Activation::LimitedSwiGlu(_)) => unreachable!("{}", redlite_backend::NO_GPU_KERNELS),
            _ => "no_activation",
        };
        constants.words(&[("ACTIVATION", activation)]);
        constants.integers(&[("TOP_K", product.parts.iter().map(Part::uses).fold(1, usize::max))]);
        let normed_head = if let Prologue::Heads(dim) = product.prologue { dim } else { 0 };
        constants.integers(&[("SLICES", product.parts[0].slices), ("NORMED_HEAD", normed_head)]);
        constants.integers(&[("F32_KIND", BlockType::F32 as usize), ("F16_KIND", BlockType::F16 as usize)]);
        let scale = product.epilogue.scale();
        constants.floats(&[("OUTPUT_SCALE", scale), ("LIMIT", Activation::LIMIT), ("SLOPE", Activation::SLOPE)]);
        constants.flags(&[
            ("INPUT_GATED", matches!(product.prologue, Prologue::Activate(_))),
            ("INPUT_PICKED", product.prologue == Prologue::PickAndNorm),
            ("INPUT_NORMED", matches!(product.prologue, Prologue::Norm | Prologue::PickAndNorm)),
            ("INPUT_STREAMS", product.prologue == Prologue::Streams),
            ("INPUT_LOWERED", product.prologue == Prologue::Lowered),
            ("OUTPUT_ADDED", product.epilogue.adds),
            ("OUTPUT_MIXED", product.epilogue.mixes),
            ("HAS_SCALES", product.parts.iter().any(|part| part.terms.scale.is_some())),
            ("HAS_BIASES", product.parts.iter().any(|part| part.terms.bias.is_some())),
            ("INTEGER", integer),
            ("HALVES", numbers == Some(Numbers::Halves)),
            ("HAS_FLOATS", has_floats),
        ]);
        let (threads, main) = match form {
            Form::Gemv { several } => {
                let gemv::Tiling { lanes, rows, tokens, chunk, ahead, shuffles, is_direct } =
                    gemv::Tiling::new(self.variant, product, several);
                constants.integers(&[("LANES", lanes), ("LANE_BITS", lanes.ilog2() as usize), ("ROWS", rows)]);
                constants.integers(&[("TOKENS_TOGETHER", tokens), ("CHUNK", chunk), ("AHEAD", ahead)]);
                constants.flags(&[("DIRECT", is_direct)]);
                (gemv::THREADS, if shuffles { wgsl!("gemv", "shuffles") } else { wgsl!("gemv", "lanes") })
            }
            Form::Gemm(numbers, tiles) => {
                let tile @ [rows, tokens] = self.variant.gemm_tile(numbers, tiles);
                constants.integers(&[("ROWS", rows), ("TILE_TOKENS", tokens)]);
                if numbers == Numbers::Halves {
                    let subgroups = tilings::gemm(self.matrices(), tiles, tile, constants);
                    (subgroups * self.matrices().threads(), wgsl!("tile", "halves", "cooperative"))
                } else {
                    (rows, wgsl!("tile", "gemm"))
                }
            }
            Form::Unpack => {
                constants.integers(&[("ROWS", self.variant.gemm_tile(Numbers::Halves, Tiles::Unpacked)[0])]);
                (UNPACK_THREADS, wgsl!("halves", "unpack"))
            }
            Form::Activate => (64, wgsl!("activate")),
            Form::Pack(_) => {
                constants.integers(&[("GROUPS", product.groups())]);
                ((2 * product.groups()).next_power_of_two().clamp(64, 256), wgsl!("pack"))
            }
            Form::Embed => (64, wgsl!("embed")),
        };
        constants.integers(&[("BOOK_WORDS", book_words(product).next_multiple_of(threads))]);
        let text =
            [wgsl!("hyper", "product", "formats"), &self.run_part(form, product), &decoders(product), main].concat();
        if matches!(form, Form::Gemm(Numbers::Halves, _)) {
            return self.with_matrices(&text, threads / self.matrices().threads(), constants);
        }
        constants.integers(&[("THREADS", threads)]);
        text
    }

    /// `run_part` sets `part` for a workgroup, and calls the kernel's `work` with its number within that part.
    ///
    /// Parts of one format get a call of their own, in which a driver knows the format and can load many groups at once.
    fn run_part(&self, form: Form, product: &Product) -> String {
        let (mut end, mut cases) = (0, Vec::new());
        for (number, (part, count)) in product.parts.iter().zip(self.workgroups(form, product)).enumerate() {
            let Part { kind, rows, cols, slices, terms, routed, input, output, output_stride } = *part;
            let (book, matrix) = (BOOKS.of(kind), routed.map_or(0, |routed| routed.matrix + 1));
            let sizes = [kind as usize, rows, cols, kind.bytes_for(slices * cols), matrix];
            let places = [input, output, output_stride, book.start, book.len()];
            let fields: String = sizes.iter().chain(&places).map(|field| format!("{field}u, ")).collect();
            let weights = format!("args.{}[{}]", ["at", "more"][number / 4], number % 4);
            let [scale, bias] = [terms.scale, terms.bias].map(|term| match term {
                None => "ABSENT".to_owned(),
                Some(at) if routed.is_some() => format!("{at}u"),
                Some(before) => format!("{weights} - {before}u"),
            });
            let flags = format!("{}, {}", kind.is_float(), routed.is_some());
            let class = self.variant.unrolled.then_some((kind, routed.is_some(), cols));
            let set = format!("part = Part({flags}, {fields}{weights}, {scale}, {bias}); first = {end}u;");
            cases.push((class, end..end + count, set));
            end += count;
        }
        let call = |alike: &[(_, Range<usize>, String)]| {
            let later =
                alike[1..].iter().map(|(_, range, set)| format!("if workgroup >= {}u {{ {set} }}\n", range.start));
            let set = alike[0].2.clone() + &later.collect::<String>();
            let call = format!("{set} work(workgroup - first, y, thread, subgroup); return;");
            (format!("workgroup < {}u", alike[alike.len() - 1].1.end), call)
        };
        let calls = chain(cases.chunk_by(|a, b| a.0 == b.0).map(call).collect());
        format!("fn run_part(workgroup: u32, y: u32, thread: u32, subgroup: u32) {{\nvar first: u32;\n{calls}}}\n")
    }
}

/// Of the longest code book.
fn book_words(product: &Product) -> usize {
    product.parts.iter().map(|part| BOOKS.of(part.kind).len()).fold(1, usize::max)
}

/// `delta_net.wgsl`, with the states that it describes.
fn with_states(Recurrence { states, is_brief }: Recurrence, constants: &mut Constants) -> String {
    // A workgroup's memory holds twice as many tokens of most heads.
    let batch = if is_brief || constants.evaluate("DIM") > 128 { SHORT_STEP } else { 2 * SHORT_STEP };
    constants.integers(&[("BATCH", batch)]);
    constants.flags(&[("IS_BRIEF", is_brief)]);
    let declare = |n| format!("@group(2) @binding({}) var<storage, read_write> state{n}: array<f32>;\n", n + 1);
    let line = |line: &str| match line.trim_start().strip_prefix("@states ") {
        Some(statement) => {
            let case = |n| format!("if state == {n}u {{\n{}\n}}", statement.replace("STATE", &format!("state{n}")));
            Vec::from_iter((0..states).map(case)).join(" else ") + "\n"
        }
        None => format!("{line}\n"),
    };
    (0..states).map(declare).chain(wgsl!("delta_net").lines().map(line)).collect()
}

/// The body of the first case whose condition holds, or else that of the last.
fn chain(mut cases: Vec<(String, String)>) -> String {
    let last = cases.pop().expect("there is a case").1;
    cases.iter().map(|(condition, body)| format!("if {condition} {{ {body} }}\n")).collect::<String>() + &last + "\n"
}

/// `group_at(row, g)` and `codes_at(row, g)` decode group `g` of the row at a byte address.
fn decoders(product: &Product) -> String {
    let mut kinds: Vec<_> = product.parts.iter().map(|part| part.kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let function = |name: &str, result: &str, body: fn(BlockType, String) -> String| {
        let case = |&kind: &BlockType| {
            let groups = kind.block_len().div_ceil(32);
            let call = format!("{kind}(row + g / {groups}u * {}u, g % {groups}u)", kind.bytes_for(32 * groups));
            (format!("part.kind == {}u", kind as u32), format!("return {};", body(kind, call)))
        };
        format!("fn {name}(row: u32, g: u32) -> {result} {{\n{}}}\n", chain(kinds.iter().map(case).collect()))
    };
    // Floats have no codes, and are never asked for them.
    function("group_at", "Group", |kind, call| if kind.is_float() { call } else { format!("widen({call})") })
        + &function("codes_at", "Codes", |kind, call| if kind.is_float() { "Codes()".into() } else { call })
}
