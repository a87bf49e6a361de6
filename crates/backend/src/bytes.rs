//! Sizes, for people.

use std::fmt;

/// Shows a size in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_unit = |shift: u32| self.0 as f64 / (1u64 << shift) as f64;
        f.pad(&match self.0.checked_ilog2() {
            Some(30..) => format!("{:.2} GiB", in_unit(30)),
            Some(20..) => format!("{:.0} MiB", in_unit(20)),
            Some(10..) => format!("{:.0} KiB", in_unit(10)),
            _ => format!("{} B", self.0),
        })
    }
}
