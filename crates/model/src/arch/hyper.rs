//! The tensors through which a block or a head reads the residual streams: a norm, and any hyper-connection.

use super::layer::Layer;
use super::sizes::Sizes;
use crate::directory::Directory;
use crate::{Floats, GatedStreams, HyperConnection, Matrix, Shape, Sinkhorn};

/// How a family mixes its residual streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Streams {
    One,
    Gated {
        rank: usize,
    },
    /// If it `ends_in_mean`, the head reads that, and the MTP head has a plain residual stream.
    Sinkhorn {
        iterations: usize,
        epsilon: f32,
        ends_in_mean: bool,
    },
}

/// A norm, and the hyper-connection that goes with it if there are several residual streams.
pub(super) type Entry = (Floats, Option<HyperConnection>);

/// That of a block, with the role of a plain `norm`. The roles of a hyper-connection start with `stem`.
pub(super) fn of_block(layer: &Layer, norm: &str, stem: &str) -> Option<Entry> {
    let (directory, shape) = (layer.directory, layer.sizes.shape);
    let Streams::Gated { rank } = layer.sizes.streams else {
        let reader = if layer.is_mtp() { Reader::MtpBlock } else { Reader::Block };
        return with_plain_norm(directory, layer.sizes, [&layer.name(norm), &layer.name(stem)], reader);
    };
    let [merged, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("{stem}_{part}.weight"));
    let [down, inject] =
        layer.matrices(&merged, shape.residual_width(), [(&down, rank), (&inject, shape.residual_streams)]);
    let (norm, up) = norm_and_up(directory, shape, rank, &layer.name(stem))?;
    Some((norm, Some(HyperConnection::Gated(GatedStreams { down: down?, up, inject: Some(inject?) }))))
}

/// That of a head, by whole names.
pub(super) fn of_head(directory: &Directory, sizes: &Sizes, norm: &str, stem: &str) -> Option<Entry> {
    let Streams::Gated { rank } = sizes.streams else {
        return with_plain_norm(directory, sizes, [norm, stem], Reader::Head);
    };
    let down = directory.matrix(&format!("{stem}_down.weight"), sizes.shape.residual_width(), rank);
    let (norm, up) = norm_and_up(directory, sizes.shape, rank, stem)?;
    Some((norm, Some(HyperConnection::Gated(GatedStreams { down: down?, up, inject: None }))))
}

fn norm_and_up(directory: &Directory, shape: Shape, rank: usize, stem: &str) -> Option<(Floats, Matrix)> {
    let norm = directory.floats(&format!("{stem}_norm.weight"), &[shape.residual_width()]);
    norm.zip(directory.matrix(&format!("{stem}_up.weight"), rank, shape.residual_width()))
}

#[derive(PartialEq)]
enum Reader {
    Block,
    MtpBlock,
    Head,
}

fn with_plain_norm(directory: &Directory, sizes: &Sizes, [norm, stem]: [&str; 2], reader: Reader) -> Option<Entry> {
    let norm = directory.floats(norm, &[sizes.shape.hidden]);
    let Streams::Sinkhorn { iterations, epsilon, ends_in_mean } = sizes.streams else { return Some((norm?, None)) };
    if ends_in_mean && reader != Reader::Block {
        return Some((norm?, Some(HyperConnection::Mean)));
    }
    let (rows, parts) = if reader == Reader::Head { (Sinkhorn::STREAMS, 1) } else { (Sinkhorn::MIXES, 3) };
    let mix = directory.matrix(&format!("{stem}_fn.weight"), sizes.shape.residual_width(), rows);
    let [base, scale] = [("base", rows), ("scale", parts)]
        .map(|(part, len)| directory.floats(&format!("{stem}_{part}.weight"), &[len]));
    let sinkhorn = Sinkhorn { mix: mix?, base: base?, scale: scale?, iterations, epsilon };
    Some((norm?, Some(HyperConnection::Sinkhorn(sinkhorn))))
}
