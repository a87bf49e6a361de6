//! The weights of one stage of the tower, read from the file when its turn comes.

use redlite_backend::Result;
use redlite_gguf::Gguf;
use redlite_model::{Linear, Matrix};

use crate::formats::STRIP;
use crate::machine::Machine;
use crate::matmul::{Form, Input, ROW_STEP, Weights, lay_out};

/// Each slice starts on a cache line.
const ALIGN: usize = 64;

/// A matrix and its bias, padded with zeros to whole steps of rows and whole strips of columns.
pub(super) struct Loaded<'a> {
    /// Slices of its columns, in order.
    pub slices: Vec<Weights<'a>>,
    pub bias: Vec<f32>,
}

/// The slices of a matrix, each at most `width` wide, still without their data.
fn slices(matrix: &Matrix, width: usize, form: Form) -> impl Iterator<Item = Weights<'static>> {
    let (kind, cols) = (matrix.kind, matrix.cols.next_multiple_of(STRIP));
    (0..cols).step_by(width).map(move |first| Weights {
        kind,
        cols: width.min(cols - first),
        data: &[],
        form,
        scale: 1.0,
    })
}

fn bytes_of(matrix: &Matrix, slice: &Weights) -> usize {
    (matrix.rows.next_multiple_of(ROW_STEP) * slice.row_bytes()).next_multiple_of(ALIGN)
}

/// The most that [`load`] takes of its room.
pub(super) fn bytes(matrix: &Matrix, width: usize) -> usize {
    slices(matrix, width, Form::for_dense(matrix.kind, false, true)).map(|slice| bytes_of(matrix, &slice)).sum()
}

/// Reads a matrix into the start of some room, as slices of at most `width` columns, each in its fastest form.
pub(super) fn load<'a>(
    (machine, file): (&Machine, &Gguf),
    Linear { matrix, bias }: &Linear,
    width: usize,
    room: &mut &'a mut [u8],
) -> Result<Loaded<'a>> {
    let form = Form::for_dense(matrix.kind, false, Input::pairs(machine, matrix.kind));
    let slices: Vec<_> = slices(matrix, width, form).collect();
    let mut places: Vec<&'a mut [u8]> =
        slices.iter().map(|slice| room.split_off_mut(..bytes_of(matrix, slice)).expect("it was planned")).collect();
    let mut bands: Vec<_> =
        places.iter_mut().zip(&slices).map(|(place, slice)| place.chunks_mut(ROW_STEP * slice.row_bytes())).collect();
    let tasks =
        (0..matrix.rows).step_by(ROW_STEP).map(|row| (row, Vec::from_iter(bands.iter_mut().flat_map(Iterator::next))));
    let results = machine.pool.map(tasks, |(row, bands)| {
        let row_bytes = matrix.row_bytes();
        let mut stored = vec![0; ROW_STEP.min(matrix.rows - row) * row_bytes];
        file.read(matrix.extents[0].slice(row * row_bytes, stored.len()), &mut stored)?;
        for (number, (slice, band)) in slices.iter().zip(bands).enumerate() {
            let [first, len] = [number * width, slice.cols].map(|cols| matrix.kind.bytes_for(cols));
            let mut padded = Vec::new();
            if stored.len() != ROW_STEP * len || len != row_bytes {
                padded.resize(ROW_STEP * len, 0);
                for (into, whole) in padded.chunks_mut(len).zip(stored.chunks(row_bytes)) {
                    let part = &whole[first..row_bytes.min(first + len)];
                    into[..part.len()].copy_from_slice(part);
                }
            }
            let data = if padded.is_empty() { &stored } else { &padded };
            lay_out(machine.isa, Weights { data, form: Form::Stored, ..*slice }, form, band);
        }
        Ok(())
    });
    results.into_iter().collect::<Result<()>>()?;
    let mut bias = bias.as_ref().map_or(Ok(Vec::new()), |bias| bias.read(file))?;
    bias.resize(matrix.rows.next_multiple_of(ROW_STEP), 0.0);
    Ok(Loaded { slices: slices.into_iter().zip(places).map(|(slice, data)| Weights { data, ..slice }).collect(), bias })
}
