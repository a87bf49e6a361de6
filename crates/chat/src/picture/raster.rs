//! Decoded pixels, read as upright rows of RGB on white. No second copy of a large picture is made for that.

use super::formats::Layout;

pub(super) struct Raster {
    pub samples: Vec<u8>,
    pub layout: Layout,
}

impl Layout {
    /// Whether upright rows are stored as columns.
    fn is_turned(&self) -> bool {
        self.orientation >= 5
    }

    pub fn upright_size(&self) -> [usize; 2] {
        if self.is_turned() { [self.size[1], self.size[0]] } else { self.size }
    }
}

impl Raster {
    pub fn read_row(&self, y: usize, row: &mut [[u8; 3]]) {
        let (Layout { size: stored, channels, orientation, .. }, [width, height]) =
            (self.layout, self.layout.upright_size());
        let (is_leftward, is_upward) = (matches!(orientation, 2 | 3 | 6 | 7), matches!(orientation, 3 | 4 | 7 | 8));
        let (across, down) = if self.layout.is_turned() { (stored[0], 1) } else { (1, stored[0]) };
        let first = down * if is_upward { height - 1 - y } else { y };
        for (x, rgb) in row.iter_mut().enumerate() {
            let pixel = &self.samples[(first + across * if is_leftward { width - 1 - x } else { x }) * channels..];
            *rgb = if channels < 3 { [pixel[0]; 3] } else { [pixel[0], pixel[1], pixel[2]] };
            if channels % 2 == 0 {
                let alpha = u32::from(pixel[channels - 1]);
                *rgb = rgb.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
            }
        }
    }
}
