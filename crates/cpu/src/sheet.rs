//! A rectangle of a row-major buffer, which unlike a slice can be split by columns.

use std::marker::PhantomData;

pub(crate) struct Sheet<'a> {
    first: *mut f32,
    rows: usize,
    cols: usize,
    stride: usize,
    buffer: PhantomData<&'a mut [f32]>,
}

// SAFETY: a sheet has its cells to itself, as a mutable slice does.
unsafe impl Send for Sheet<'_> {}

impl<'a> Sheet<'a> {
    /// The first `rows` rows of `cols` floats.
    pub fn new(buffer: &'a mut [f32], rows: usize, cols: usize) -> Self {
        Self { first: buffer[..rows * cols].as_mut_ptr(), rows, cols, stride: cols, buffer: PhantomData }
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Splits off the first columns.
    pub fn take_cols(&mut self, cols: usize) -> Self {
        assert!(cols <= self.cols);
        let taken = Self { cols, ..*self };
        (self.first, self.cols) = (self.first.wrapping_add(cols), self.cols - cols);
        taken
    }

    /// Splits off the first rows.
    pub fn take_rows(&mut self, rows: usize) -> Self {
        assert!(rows <= self.rows);
        let taken = Self { rows, ..*self };
        (self.first, self.rows) = (self.first.wrapping_add(rows * self.stride), self.rows - rows);
        taken
    }

    /// Pieces of at most `cols` columns, each with the number of its first column.
    pub fn into_columns(mut self, cols: usize) -> impl Iterator<Item = (usize, Self)> {
        (0..self.cols).step_by(cols).map(move |first| (first, self.take_cols(cols.min(self.cols))))
    }

    /// The same cells, for a while.
    pub fn reborrow(&mut self) -> Sheet<'_> {
        Sheet { ..*self }
    }

    /// Where a row starts.
    #[inline(always)]
    pub fn start(&mut self, row: usize) -> *mut f32 {
        assert!(row < self.rows);
        self.first.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: the row lies inside the buffer, and no other sheet has its cells.
        unsafe { std::slice::from_raw_parts_mut(self.start(row), self.cols) }
    }
}
