//! The weights of hyper-connections. A matrix with far fewer rows than a kernel takes at once is kept as floats.

use redlite_backend::Result;
use redlite_model::{self as model, GatedStreams, HyperConnection};

use super::{Dense, Loader};

pub(crate) enum Hyper {
    Gated(Gated),
    Sinkhorn(Sinkhorn),
    Mean,
}

pub(crate) struct Gated {
    pub down: Dense,
    pub up: Dense,
    /// `[stream][input]`. Empty before a head.
    pub inject: Vec<f32>,
}

pub(crate) struct Sinkhorn {
    /// `[mix][input]`.
    pub mix: Vec<f32>,
    /// For each mix.
    pub scales: Vec<f32>,
    pub base: Vec<f32>,
    pub iterations: usize,
    pub epsilon: f32,
}

impl<'a> Loader<'a> {
    pub(super) fn hyper(&mut self, hyper: &'a Option<HyperConnection>) -> Result<Option<Hyper>> {
        Ok(match hyper {
            None => None,
            Some(HyperConnection::Gated(GatedStreams { down, up, inject })) => {
                let inject = inject.as_ref().map_or(Ok(Vec::new()), |inject| self.decoded(inject))?;
                Some(Hyper::Gated(Gated { down: self.place(down), up: self.place(up), inject }))
            }
            Some(HyperConnection::Sinkhorn(model::Sinkhorn { mix, base, scale, iterations, epsilon })) => {
                let parts = self.floats(scale)?;
                Some(Hyper::Sinkhorn(Sinkhorn {
                    scales: (0..mix.rows).map(|row| parts[(row / model::Sinkhorn::STREAMS).min(2)]).collect(),
                    mix: self.decoded(mix)?,
                    base: self.floats(base)?,
                    iterations: *iterations,
                    epsilon: *epsilon,
                }))
            }
            Some(HyperConnection::Mean) => Some(Hyper::Mean),
        })
    }
}
