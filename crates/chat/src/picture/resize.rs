//! Bicubic resizing that gives the bytes of Pillow's, which `transformers` uses. Rust's libraries round otherwise.

use super::raster::Raster;

/// Bits of a weight after the point.
const FRACTION: u32 = 22;
const HALF: i32 = 1 << (FRACTION - 1);

/// The inputs that make one output: the first of them, and each one's weight.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

/// The Catmull-Rom spline.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        _ => 0.0,
    }
}

/// When a side shrinks, the filter widens by as much.
fn windows(from: usize, to: usize) -> Vec<Window> {
    let scale = from as f64 / to as f64;
    let (reach, narrowing) = (2.0 * scale.max(1.0), scale.max(1.0).recip());
    let window = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let inputs = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
        let raw = inputs.clone().map(|input| cubic((input as f64 - centre + 0.5) * narrowing));
        let total: f64 = raw.clone().sum();
        let weights = raw.map(|weight| (weight / total * f64::from(1 << FRACTION)).round() as i32).collect();
        Window { first: inputs.start, weights }
    };
    (0..to).map(window).collect()
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION).clamp(0, 255) as u8
}

/// RGB bytes, row by row. Rows are resized first, and rounded to bytes.
pub(super) fn bicubic(raster: &Raster, [width, height]: [usize; 2]) -> Vec<u8> {
    let [old_width, old_height] = raster.layout.upright_size();
    let (across, mut row) = (windows(old_width, width), vec![[0; 3]; old_width]);
    let mut rows = Vec::with_capacity(3 * width * old_height);
    for y in 0..old_height {
        raster.read_row(y, &mut row);
        for Window { first, weights } in &across {
            let add = |[red, green, blue]: [i32; 3], (&[r, g, b], weight): (&[u8; 3], &i32)| {
                [red + i32::from(r) * weight, green + i32::from(g) * weight, blue + i32::from(b) * weight]
            };
            rows.extend(row[*first..].iter().zip(weights).fold([HALF; 3], add).map(to_byte));
        }
    }
    let (mut resized, mut sums) = (Vec::with_capacity(3 * width * height), vec![0; 3 * width]);
    for Window { first, weights } in windows(old_height, height) {
        sums.fill(HALF);
        for (row, weight) in rows[first * sums.len()..].chunks(sums.len()).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        resized.extend(sums.iter().copied().map(to_byte));
    }
    resized
}
