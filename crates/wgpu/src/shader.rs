//! Puts a kernel's WGSL together: constants, the shared files, and code for the formats that it meets.

use std::ops::Range;

use redlite_backend::KvType;
use redlite_gguf::BlockType;
use redlite_model::{HeadOrder, Model, RopePairs};

use crate::books::BOOKS;
use crate::hardware::{Class, Hardware, Matrices};
use crate::pages::Layout;
use crate::scratch::{MOST_SPLITS, SHORT_STEP, Scratch, TICKS};
use crate::source::Constants;

/// The text of these files of `shaders/`.
macro_rules! wgsl {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../shaders/", $name, ".wgsl"))),*) };
}

/// Threads in a workgroup of a narrow product.
const NARROW_THREADS: usize = 256;
/// Threads that may share a row of a narrow product. Fewer have less work besides multiplying.
const NARROW_LANES: [usize; 4] = [8, 16, 32, 64];
/// A narrow product takes the fewest lanes, and then the most rows for each, that give it so many workgroups.
const ENOUGH_WORKGROUPS: usize = 256;
/// Steps of a product with cooperative matrices whose weights are loaded together.
const STEPS_AHEAD: usize = 2;
/// Enough for four subgroups of 64.
const FLASH_THREADS: usize = 256;
/// Vectors of 16 bytes that a workgroup of `fetch` copies.
pub const FETCH_VECTORS: usize = 1024;

/// A compute pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// An entry point of `routing.wgsl`.
    Routing(&'static str),
    /// An entry point of `delta_net.wgsl`.
    DeltaNet(&'static str),
    /// An entry point of `attention.wgsl`.
    Attention(&'static str),
    /// An entry point of `ends.wgsl`.
    Ends(&'static str),
    Flash,
    Fetch,
    Product(Form, Product),
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Routing(entry) | Self::DeltaNet(entry) | Self::Attention(entry) | Self::Ends(entry) => {
                f.write_str(entry)
            }
            Self::Flash => f.write_str("flash"),
            Self::Fetch => f.write_str("fetch"),
            Self::Product(form, product) => {
                write!(f, "{form:?}")?;
                product.parts.iter().try_for_each(|part| write!(f, ", {} {}×{}", part.kind, part.rows, part.cols))
            }
        }
    }
}

/// The kernels that work on a [`Product`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Narrow,
    Pack(Numbers),
    Wide(Numbers),
    Embed,
}

/// What a product for many tokens multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Numbers {
    Floats,
    /// With packed integer dot products.
    Bytes,
    /// With cooperative matrices.
    Halves,
}

impl Numbers {
    /// Tokens that share one decoding of a weight.
    pub fn tile_tokens(self) -> usize {
        if self == Self::Halves { 64 } else { 32 }
    }
}

/// Matrices that are multiplied in one dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub parts: Vec<Part>,
    pub input: Input,
    pub output: Output,
}

/// One matrix of a [`Product`]. Offsets are into the floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
    /// Which matrix of the routed experts it is, if it is not dense: gate, up or down.
    pub routed: Option<usize>,
    pub source: usize,
    pub output: usize,
    pub output_stride: usize,
}

/// What is done to a row of input first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    Plain,
    /// An RMS norm.
    Normed,
    /// The same, of the tokens that get logits.
    Picked,
    /// Its second half times the SiLU of its first.
    Gated,
}

/// What a product's results are, which gives their scale and whether they are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Plain,
    Branch,
    Embedding,
    Logits,
}

impl Product {
    /// Groups of 32 in the longest row.
    fn groups(&self) -> usize {
        self.parts.iter().map(|part| part.cols / 32).fold(1, usize::max)
    }
}

/// Query heads that one workgroup of attention takes.
pub fn heads_together(model: &Model) -> usize {
    let group = model.shape.attention.heads / model.shape.attention.kv_heads;
    (1..=8).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1)
}

/// What the kernels of one backend are built for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variant {
    pub kv: KvType,
    pub streaming: bool,
    /// Whether kernels fetch missing experts themselves.
    pub landing: bool,
    pub integer_dots: bool,
    pub matrices: Option<Matrices>,
    /// Whether code is written out for speed, which a software GPU would take minutes to compile.
    pub unrolled: bool,
}

impl Variant {
    /// With all experts resident. Exact arithmetic uses no optional feature.
    pub fn new(hardware: &Hardware, kv: KvType) -> Self {
        let (rounds, unrolled) = (kv != KvType::F32, hardware.class != Class::Software);
        let (integer_dots, matrices) = (hardware.integer_dots && rounds, hardware.matrices.filter(|_| rounds));
        Self { kv, streaming: false, landing: false, integer_dots, matrices, unrolled }
    }

    /// The kernel for many tokens that a matrix takes.
    pub fn numbers(&self, part: &Part) -> Numbers {
        if self.matrices.is_some() {
            Numbers::Halves
        } else if self.integer_dots && !part.kind.is_float() {
            Numbers::Bytes
        } else {
            Numbers::Floats
        }
    }

    /// The tokens that one workgroup of `flash` takes, if this model's attention can use it.
    pub fn flash_tokens(&self, model: &Model) -> Option<usize> {
        let matrices = self.matrices.filter(|_| model.shape.attention.head_dim.is_multiple_of(64))?;
        Some(2 * matrices.side / heads_together(model))
    }

    /// Rows of a workgroup in a wide product.
    fn wide_rows(&self, numbers: Numbers) -> usize {
        self.matrices.filter(|_| numbers == Numbers::Halves).map_or(128, |matrices| 8 * matrices.side)
    }
}

/// Writes the kernels of one model.
pub struct Library {
    constants: Constants,
    pub variant: Variant,
    top_k: usize,
    scales: redlite_model::Scales,
}

impl Library {
    pub fn new(model: &Model, scratch: &Scratch, variant: Variant) -> Self {
        let (shape, mut constants) = (model.shape, Constants::default());
        let (attention, net, pages) = (shape.attention, shape.delta_net, Layout::new(model, variant.kv));
        constants.integers(&[
            ("HIDDEN", shape.hidden),
            ("EXPERTS", shape.experts),
            ("TOP_K", shape.top_k),
            ("SHARED_WIDTH", shape.shared_width),
            ("HEADS", attention.heads),
            ("KV_HEADS", attention.kv_heads),
            ("HEAD_DIM", attention.head_dim),
            ("TOGETHER", heads_together(model)),
            ("ROPE_DIMS", attention.rope.dims),
            ("KEY_HEADS", net.key_heads),
            ("VALUE_HEADS", net.value_heads),
            ("DIM", net.dim),
            ("BATCH", if net.dim > 128 { 8 } else { 16 }),
            ("VOCAB", shape.vocab),
            ("UNIT_WORDS", pages.unit_words()),
            ("SCALE_WORDS", pages.scale_words()),
            ("SHORT_STEP", SHORT_STEP),
            ("MOST_SPLITS", MOST_SPLITS),
            ("FETCH_VECTORS", FETCH_VECTORS),
            ("COLUMNS", scratch.columns),
            ("FACTORS", scratch.factors),
            ("LOGITS", scratch.work),
            ("PAIRED", scratch.paired),
            ("PREVIOUS", scratch.previous),
            ("ARRIVALS", scratch.arrivals),
            ("SPARES", scratch.spares),
            ("LANDED", scratch.landed),
            ("RESIDUAL", scratch.residual),
            ("TURNS", scratch.turns),
            ("SCORES", scratch.scores),
            ("ROUTE_WEIGHTS", scratch.route_weights),
            ("SHARED_GATES", scratch.shared_gates),
            ("PROJECTED", scratch.projected),
            ("CONVOLVED", scratch.between),
            ("PARTIALS", scratch.between),
            ("MIXED", scratch.mixed),
            ("ROUTED_OUTER", scratch.routed_outer),
            ("SHARED_OUTER", scratch.shared_outer),
            ("HALT", 0),
            ("TICKS", TICKS),
            ("HISTORY", scratch.history),
            ("CHOSEN", scratch.chosen),
            ("SORTED", scratch.sorted),
            ("TILE_COUNT", scratch.tile_count),
            ("TILES", scratch.tiles),
            ("OUTPUTS", scratch.outputs),
            ("TOKENS", scratch.tokens),
            ("SLOTS", scratch.slots),
        ]);
        constants.floats(&[
            ("EPSILON", shape.epsilon),
            ("SCORE_SCALE", attention.score_scale),
            ("RESIDUAL_SCALE", shape.scales.residual),
        ]);
        constants.flags(&[
            ("LANDING", variant.landing),
            ("STREAMING", variant.streaming),
            ("HEADS_TILED", net.order == HeadOrder::Tiled),
            ("ROPE_ADJACENT", attention.rope.pairs == RopePairs::Adjacent),
        ]);
        Self { constants, variant, top_k: shape.top_k, scales: shape.scales }
    }

    /// Threads that share a row, and rows for each thread, in the narrow kernel.
    fn narrow_shape(&self, product: &Product) -> (usize, usize) {
        let rows: usize = product.parts.iter().map(|part| part.rows * part.routed.map_or(1, |_| self.top_k)).sum();
        let most_lanes = product.groups().next_power_of_two().clamp(8, 64);
        // Inputs that are floats take longer to load, so more rows share them.
        let each = if self.variant.integer_dots { 2 } else { 4 };
        let shapes = NARROW_LANES.map(|lanes| (lanes.min(most_lanes), each)).into_iter();
        let fills = |&(lanes, each): &(usize, usize)| rows * lanes / (NARROW_THREADS * each) >= ENOUGH_WORKGROUPS;
        shapes.chain([(most_lanes, 2)]).find(fills).unwrap_or((most_lanes, 1))
    }

    /// Workgroups for each part of a product, along the grid's first axis.
    pub fn workgroups(&self, form: Form, product: &Product) -> impl Iterator<Item = usize> {
        let (lanes, rows) = self.narrow_shape(product);
        product.parts.iter().map(move |part| match form {
            Form::Narrow => part.rows.div_ceil(NARROW_THREADS / lanes * rows) * part.routed.map_or(1, |_| self.top_k),
            Form::Wide(numbers) => part.rows.div_ceil(self.variant.wide_rows(numbers)),
            Form::Pack(_) | Form::Embed => 1,
        })
    }

    /// A kernel's WGSL and its entry point.
    pub fn source(&self, kernel: &Kernel) -> (String, &'static str) {
        let mut constants = self.constants.clone();
        let (body, entry) = match *kernel {
            Kernel::Routing(entry) => (wgsl!("routing").to_owned(), entry),
            Kernel::DeltaNet(entry) => (wgsl!("delta_net").to_owned(), entry),
            Kernel::Attention(entry) => (wgsl!("pages", "attention").to_owned(), entry),
            Kernel::Ends(entry) => (wgsl!("ends").to_owned(), entry),
            Kernel::Flash => (self.with_matrices(wgsl!("pages", "flash"), FLASH_THREADS, &mut constants), "flash"),
            Kernel::Fetch => (wgsl!("fetch").to_owned(), "fetch"),
            Kernel::Product(form, ref product) => (self.product(form, product, &mut constants), "main"),
        };
        let has_matrices = matches!(kernel, Kernel::Flash | Kernel::Product(Form::Wide(Numbers::Halves), _));
        // naga takes every condition that is not a constant for one on which a subgroup's threads may differ.
        let directives = "enable f16, wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        let text = constants.source(&[wgsl!("common"), &body].concat(), self.variant.unrolled);
        (if has_matrices { directives.to_owned() + &text } else { text }, entry)
    }

    /// Puts what `matrices.wgsl` describes around a kernel.
    fn with_matrices(&self, kernel: &str, threads: usize, constants: &mut Constants) -> String {
        let matrices = self.variant.matrices.expect("the GPU has them");
        let subgroups = threads / matrices.subgroup.max(32);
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
        let numbers = if let Form::Pack(numbers) | Form::Wide(numbers) = form { Some(numbers) } else { None };
        let integer = numbers.map_or(self.variant.integer_dots, |numbers| numbers == Numbers::Bytes);
        let has_floats = product.parts.iter().any(|part| part.kind.is_float());
        let scale = match product.output {
            Output::Plain => 1.0,
            Output::Branch => self.scales.residual,
            Output::Embedding => self.scales.embedding,
            Output::Logits => self.scales.logits,
        };
        constants.floats(&[("OUTPUT_SCALE", scale)]);
        constants.flags(&[
            ("INPUT_GATED", product.input == Input::Gated),
            ("INPUT_PICKED", product.input == Input::Picked),
            ("INPUT_NORMED", matches!(product.input, Input::Normed | Input::Picked)),
            ("OUTPUT_ADDED", product.output == Output::Branch),
            ("INTEGER", integer),
            ("HALVES", numbers == Some(Numbers::Halves)),
            ("HAS_FLOATS", has_floats),
        ]);
        let (threads, main) = match form {
            Form::Narrow => {
                let (lanes, rows) = self.narrow_shape(product);
                // Floats take twice the room, and Apple's GPUs give a workgroup only 32 KiB.
                let chunk = product.groups().min(if integer && !has_floats { 128 } else { 64 });
                constants.integers(&[("LANES", lanes), ("ROWS", rows), ("CHUNK", chunk)]);
                (NARROW_THREADS, wgsl!("narrow"))
            }
            Form::Wide(numbers) => {
                let sizes = [
                    ("TILE_TOKENS", numbers.tile_tokens()),
                    ("ROWS", self.variant.wide_rows(numbers)),
                    ("AHEAD", STEPS_AHEAD),
                ];
                constants.integers(&sizes);
                match numbers {
                    Numbers::Halves => (2 * self.variant.wide_rows(numbers), wgsl!("tile", "cooperative")),
                    _ => (128, wgsl!("tile", "wide")),
                }
            }
            Form::Pack(_) => (64, wgsl!("pack")),
            Form::Embed => (64, wgsl!("embed")),
        };
        let book_words = product.parts.iter().map(|part| BOOKS.of(part.kind).len()).fold(1, usize::max);
        constants.integers(&[("BOOK_WORDS", book_words.next_multiple_of(threads))]);
        let text = [wgsl!("product", "formats"), &self.run_part(form, product), &decoders(product), main].concat();
        if form == Form::Wide(Numbers::Halves) {
            return self.with_matrices(&text, threads, constants);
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
            let Part { kind, rows, cols, routed, source, output, output_stride } = *part;
            let (book, matrix) = (BOOKS.of(kind), routed.map_or(0, |matrix| matrix + 1));
            let sizes = [kind as usize, rows, cols, kind.bytes_for(cols), matrix];
            let places = [source, output, output_stride, book.start, book.len()];
            let fields: String = sizes.iter().chain(&places).map(|field| format!("{field}u, ")).collect();
            let weights = format!("args.{}[{}]", ["at", "more"][number / 4], number % 4);
            let flags = format!("{}, {}", kind.is_float(), routed.is_some());
            let class = self.variant.unrolled.then_some((kind, routed.is_some(), cols));
            cases.push((class, end..end + count, format!("part = Part({flags}, {fields}{weights}); first = {end}u;")));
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
