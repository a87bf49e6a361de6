//! The four decoders behind one face. They are those of the `image` crate, whose own colour management is not needed.

use std::io::Cursor;

use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{PictureError, jpeg};

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;
type Read<'a> = Box<dyn FnOnce(&mut [u8]) -> Fallible<()> + 'a>;

/// How a file's pixels lie, once they are decoded to a byte for each channel.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Pixels across and down.
    pub size: [usize; 2],
    /// Grey or RGB, and with 2 or 4 also opacity.
    pub channels: usize,
    /// As EXIF numbers it, from 1 to 8.
    pub orientation: u32,
    /// Decoding takes at most this many times the pixels' memory.
    pub copies: u64,
}

/// A file whose header has been read.
pub(super) struct Opened<'a> {
    pub layout: Layout,
    read: Read<'a>,
}

impl Opened<'_> {
    /// Of an animation, the first frame.
    pub fn samples(self) -> Result<Vec<u8>, PictureError> {
        let mut samples = vec![0; self.layout.size[0] * self.layout.size[1] * self.layout.channels];
        guarded(|| (self.read)(&mut samples)).map(|()| samples)
    }
}

/// A file's first bytes say what it is, whatever it is called.
pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, PictureError> {
    let open = match bytes {
        [0x89, b'P', b'N', b'G', ..] => open_png,
        [0xFF, 0xD8, 0xFF, ..] => open_jpeg,
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => open_webp,
        [b'G', b'I', b'F', b'8', ..] => open_gif,
        _ => return Err(PictureError::Format),
    };
    guarded(|| open(bytes))
}

/// Files come from anyone, so a decoder's panic is only one more way to refuse one.
fn guarded<T>(decode: impl FnOnce() -> Fallible<T>) -> Result<T, PictureError> {
    let outcome =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(decode)).unwrap_or(Err("its decoder failed".into()));
    outcome.map_err(|error| PictureError::Damaged(error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")))
}

/// Cameras' notes are often a little broken, which is no reason to refuse their pictures.
fn orientation(notes: Option<&[u8]>) -> u32 {
    let read = |notes: &[u8]| {
        let tiff = notes.strip_prefix(b"Exif\0\0").unwrap_or(notes).to_vec();
        let parsed = exif::Reader::new().continue_on_error(true).read_raw(tiff);
        let parsed = parsed.or_else(|error| error.distill_partial_result(drop)).ok()?;
        parsed.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)
    };
    notes.and_then(read).filter(|number| (1..=8).contains(number)).unwrap_or(1)
}

fn open_png(bytes: &[u8]) -> Fallible<Opened<'_>> {
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let mut reader = decoder.read_info()?;
    let (info, channels) = (reader.info(), reader.output_color_type().0.samples());
    let (size, orientation) = ([info.width as usize, info.height as usize], orientation(info.exif_metadata.as_deref()));
    let read: Read = Box::new(move |samples| Ok(reader.next_frame(samples).map(drop)?));
    Ok(Opened { layout: Layout { size, channels, orientation, copies: 1 }, read })
}

fn open_jpeg(bytes: &[u8]) -> Fallible<Opened<'_>> {
    let options = DecoderOptions::default().set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers()?;
    if !jpeg::is_whole(bytes) {
        return Err("the JPEG file is cut short".into());
    }
    let size = decoder.dimensions().ok_or("it has no size")?.into();
    // Up to four channels of coefficients, in 16 bits each.
    let copies = if decoder.buffers_all_coefficients() == Some(false) { 1 } else { 4 };
    let layout = Layout { size, channels: 3, orientation: orientation(decoder.exif().map(Vec::as_slice)), copies };
    Ok(Opened { layout, read: Box::new(move |samples| Ok(decoder.decode_into(samples)?)) })
}

fn open_webp(bytes: &[u8]) -> Fallible<Opened<'_>> {
    let mut decoder = image_webp::WebPDecoder::new(Cursor::new(bytes))?;
    decoder.set_memory_limit(bytes.len());
    let (size, channels) =
        (<[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize), 3 + usize::from(decoder.has_alpha()));
    let orientation = orientation(decoder.exif_metadata().ok().flatten().as_deref());
    let layout = Layout { size, channels, orientation, copies: if decoder.is_animated() { 4 } else { 3 } };
    Ok(Opened { layout, read: Box::new(move |samples| Ok(decoder.read_image(samples)?)) })
}

/// A frame may cover only a part of the picture, and leaves the rest clear.
fn open_gif(bytes: &[u8]) -> Fallible<Opened<'_>> {
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    options.set_memory_limit(gif::MemoryLimit::Unlimited);
    let mut decoder = options.read_info(bytes)?;
    let screen = [decoder.width(), decoder.height()].map(usize::from);
    let frame = decoder.next_frame_info()?.ok_or("it has no frame")?;
    let [left, top, width, height] = [frame.left, frame.top, frame.width, frame.height].map(usize::from);
    let size = [screen[0].max(left + width), screen[1].max(top + height)];
    let read: Read = Box::new(move |samples| {
        let mut frame = vec![0; decoder.buffer_size()];
        decoder.read_into_buffer(&mut frame)?;
        let rows = samples.chunks_mut(4 * size[0]).skip(top).zip(frame.chunks(4 * width.max(1)));
        rows.for_each(|(row, given)| row[4 * left..][..given.len()].copy_from_slice(given));
        Ok(())
    });
    Ok(Opened { layout: Layout { size, channels: 4, orientation: 1, copies: 2 }, read })
}
