//! Puts a kernel's WGSL together: constants, the shared files, and code for the formats that it meets.

use std::fmt::Write;

use redlite_gguf::BlockType;
use redlite_model::{HeadOrder, Model, RopePairs};

use crate::books::BOOKS;
use crate::scratch::{SHORT_STEP, Scratch};

const COMMON: &str = include_str!("../shaders/common.wgsl");
const PRODUCT: &str = concat!(include_str!("../shaders/product.wgsl"), include_str!("../shaders/formats.wgsl"));

/// Rows of a workgroup in a wide product.
const WIDE_ROWS: usize = 128;
/// A narrow product gives each thread fewer rows rather than have fewer workgroups than this.
const ENOUGH_WORKGROUPS: usize = 256;

/// A compute pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// An entry point of `routing.wgsl`.
    Routing(&'static str),
    /// An entry point of `delta_net.wgsl`.
    DeltaNet(&'static str),
    /// An entry point of `attention.wgsl`.
    Attention(&'static str),
    Product(Form, Product),
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Routing(entry) | Self::DeltaNet(entry) | Self::Attention(entry) => f.write_str(entry),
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
    Pack { integer: bool },
    Wide { integer: bool },
    Embed,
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
    /// Threads that share a row, and rows for each thread, in the narrow kernel.
    fn narrow_shape(&self, top_k: usize) -> (usize, usize) {
        let groups = self.parts.iter().map(|part| part.cols / 32).max().unwrap_or(1);
        let lanes = groups.next_power_of_two().clamp(8, 64);
        let rows: usize = self.parts.iter().map(|part| part.rows * part.routed.map_or(1, |_| top_k)).sum();
        (lanes, [4, 2].into_iter().find(|each| rows * lanes / (256 * each) >= ENOUGH_WORKGROUPS).unwrap_or(1))
    }

    /// Workgroups for each part, along the grid's first axis.
    pub fn workgroups(&self, form: Form, top_k: usize) -> impl Iterator<Item = usize> {
        let (lanes, rows) = self.narrow_shape(top_k);
        self.parts.iter().map(move |part| match form {
            Form::Narrow => part.rows.div_ceil(256 / lanes * rows) * part.routed.map_or(1, |_| top_k),
            _ => part.rows.div_ceil(WIDE_ROWS),
        })
    }
}

/// Query heads that one workgroup of attention takes.
pub fn heads_together(model: &Model) -> usize {
    let group = model.shape.attention.heads / model.shape.attention.kv_heads;
    (1..=8).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1)
}

/// WGSL constants.
#[derive(Clone, Default)]
struct Constants {
    text: String,
    integers: Vec<(&'static str, usize)>,
}

impl Constants {
    fn integers(&mut self, values: &[(&'static str, usize)]) {
        self.integers.extend(values);
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value}u;"));
    }

    fn floats(&mut self, values: &[(&str, f32)]) {
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value:e}f;"));
    }

    fn flags(&mut self, values: &[(&str, bool)]) {
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value};"));
    }
}

/// What the kernels of one backend are built for.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub exact: bool,
    pub streaming: bool,
    /// Whether `@each` is written out, which keeps arrays in a GPU's registers but takes a software one long to compile.
    pub unrolled: bool,
}

/// Writes the kernels of one model.
pub struct Library {
    constants: Constants,
    unrolled: bool,
    top_k: usize,
    scales: redlite_model::Scales,
}

impl Library {
    pub fn new(model: &Model, scratch: &Scratch, variant: Variant) -> Self {
        let (shape, mut constants) = (model.shape, Constants::default());
        let (attention, net) = (shape.attention, shape.delta_net);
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
            ("SHORT_STEP", SHORT_STEP),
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
            ("EXACT", variant.exact),
            ("STREAMING", variant.streaming),
            ("HEADS_TILED", net.order == HeadOrder::Tiled),
            ("ROPE_ADJACENT", attention.rope.pairs == RopePairs::Adjacent),
        ]);
        Self { constants, unrolled: variant.unrolled, top_k: shape.top_k, scales: shape.scales }
    }

    /// A kernel's WGSL and its entry point.
    pub fn source(&self, kernel: &Kernel) -> (String, &'static str) {
        let mut constants = self.constants.clone();
        let (body, entry) = match kernel {
            Kernel::Routing(entry) => (include_str!("../shaders/routing.wgsl").to_owned(), *entry),
            Kernel::DeltaNet(entry) => (include_str!("../shaders/delta_net.wgsl").to_owned(), *entry),
            Kernel::Attention(entry) => (include_str!("../shaders/attention.wgsl").to_owned(), *entry),
            Kernel::Product(form, product) => (self.product(*form, product, &mut constants), "main"),
        };
        let lines = COMMON.lines().chain(body.lines()).map(|line| self.expand(line, &constants) + "\n");
        let text = constants.text.clone() + &lines.collect::<String>();
        // A step of 1 that the driver cannot see keeps it from unrolling loops of its own accord.
        (if self.unrolled { text } else { text.replace("++) {", " += 1u + (args.count >> 31u)) {") }, entry)
    }

    fn product(&self, form: Form, product: &Product, constants: &mut Constants) -> String {
        let (lanes, rows) = product.narrow_shape(self.top_k);
        let book_words = product.parts.iter().map(|part| BOOKS.of(part.kind).len()).fold(1, usize::max);
        constants.integers(&[("LANES", lanes), ("ROWS", rows), ("BOOK_WORDS", book_words)]);
        let scale = match product.output {
            Output::Plain => 1.0,
            Output::Branch => self.scales.residual,
            Output::Embedding => self.scales.embedding,
            Output::Logits => self.scales.logits,
        };
        constants.floats(&[("OUTPUT_SCALE", scale)]);
        constants.flags(&[
            ("HAS_ROUTED", product.parts.iter().any(|part| part.routed.is_some())),
            ("INPUT_GATED", product.input == Input::Gated),
            ("INPUT_PICKED", product.input == Input::Picked),
            ("INPUT_NORMED", matches!(product.input, Input::Normed | Input::Picked)),
            ("OUTPUT_ADDED", product.output == Output::Branch),
            ("INTEGER", matches!(form, Form::Pack { integer: true } | Form::Wide { integer: true })),
        ]);
        let main = match form {
            Form::Narrow => include_str!("../shaders/narrow.wgsl"),
            Form::Pack { .. } => include_str!("../shaders/pack.wgsl"),
            Form::Wide { .. } => include_str!("../shaders/wide.wgsl"),
            Form::Embed => include_str!("../shaders/embed.wgsl"),
        };
        [PRODUCT, &self.choose_part(form, product), &decoders(product), main].concat()
    }

    /// `choose_part(workgroup)` sets `part`, and gives the workgroup's number within it.
    fn choose_part(&self, form: Form, product: &Product) -> String {
        let (mut start, mut cases) = (0, Vec::new());
        for (number, (part, count)) in product.parts.iter().zip(product.workgroups(form, self.top_k)).enumerate() {
            let Part { kind, rows, cols, routed, source, output, output_stride } = *part;
            let (book, routed) = (BOOKS.of(kind), routed.map_or(0, |matrix| matrix + 1));
            let sizes = [kind as usize, rows, cols, kind.bytes_for(cols), routed];
            let places = [source, output, output_stride, book.start, book.len()];
            let fields: String = sizes.iter().chain(&places).map(|field| format!("{field}u, ")).collect();
            let weights = format!("args.{}[{}]", ["at", "more"][number / 4], number % 4);
            let body = format!("part = Part({fields}{weights}); return workgroup - {start}u;");
            start += count;
            cases.push((format!("workgroup < {start}u"), body));
        }
        format!("fn choose_part(workgroup: u32) -> u32 {{\n{}}}\n", chain(cases))
    }

    /// Turns `@each COUNT STATEMENT` into that statement for each `$` below the count.
    fn expand(&self, line: &str, constants: &Constants) -> String {
        let Some((count, statement)) = line.trim_start().strip_prefix("@each ").and_then(|rest| rest.split_once(' '))
        else {
            return line.to_owned();
        };
        let named = || constants.integers.iter().find(|constant| constant.0 == count).expect("it is a constant").1;
        let count = count.parse().unwrap_or_else(|_| named());
        if self.unrolled {
            return (0..count).map(|i| statement.replace('$', &format!("{i}u")) + "\n").collect();
        }
        // Nested uses are in different functions, so one name does.
        format!("for (var each = 0u; each < {count}u; each++) {{ {} }}", statement.replace('$', "each"))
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
    // Floats never take the integer kernel.
    function("group_at", "Group", |kind, call| if kind.is_float() { call } else { format!("widen({call})") })
        + &function("codes_at", "Codes", |kind, call| if kind.is_float() { "Codes()".into() } else { call })
}
