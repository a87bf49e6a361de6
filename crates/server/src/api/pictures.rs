//! The pictures of a request. They must be in its body: no address is fetched, and no file is opened.

use std::cell::Cell;

use redlite_chat::{Chat, Picture, PictureError};

use crate::failure::Failure;
use crate::field::Field;

const ONLY_DATA: &str = "this server fetches no address and opens no file; send the picture itself, in base64";

/// Opens one request's pictures, and counts them.
pub struct Pictures<'a> {
    chat: &'a Chat,
    count: Cell<usize>,
    tokens: Cell<usize>,
    spelled: Cell<usize>,
}

/// Whether a part of a message is a picture, in any API.
pub fn is_picture(part: &Field) -> bool {
    matches!(part.kind(), "image_url" | "input_image" | "image")
}

impl<'a> Pictures<'a> {
    pub fn new(chat: &'a Chat) -> Self {
        Self { chat, count: Cell::new(0), tokens: Cell::new(0), spelled: Cell::new(0) }
    }

    pub fn are_seen(&self) -> bool {
        self.chat.engine().sight().is_ok()
    }

    /// The bytes of the body that have turned out to be pictures.
    pub fn spelled(&self) -> usize {
        self.spelled.get()
    }

    pub fn tokens(&self) -> usize {
        self.tokens.get()
    }

    /// A part's picture or, inside, what is wrong with that one alone.
    pub fn open(&self, part: &Field) -> Result<Result<Picture, String>, Failure> {
        let (url, source) = (part.at("image_url"), part.at("source"));
        let text = [url.at("url"), url, source.at("data"), source.at("url")].iter().find_map(|at| at.value.as_str());
        self.spelled.update(|bytes| bytes + text.map_or(0, str::len));
        let sight = match self.chat.engine().sight() {
            Ok(sight) => sight,
            Err(error) => return Ok(Err(error.to_string())),
        };
        if self.count.replace(self.count.get() + 1) == Picture::MOST_COUNT {
            return Err(part.invalid(format_args!("a request may have at most {} pictures", Picture::MOST_COUNT)));
        }
        let picture = match text.ok_or(ONLY_DATA.to_owned()).and_then(decoded) {
            Ok(picture) => picture,
            refusal => return Ok(refusal),
        };
        let [width, height] = picture.size();
        self.tokens.update(|tokens| tokens + sight.grid(width, height).tokens());
        // The request will be refused for its length, so nothing more is worth decoding.
        if self.tokens.get() > self.chat.engine().context() {
            return Ok(Ok(picture));
        }
        match self.chat.check_picture(&picture).map_err(Failure::from) {
            Err(failure) if failure.status.as_u16() != 400 => Err(failure),
            checked => Ok(checked.map(|()| picture).map_err(|failure| failure.message)),
        }
    }
}

/// A `data:` URL, or bare base64. The file's own bytes say what kind it is, since clients often name the wrong one.
fn decoded(text: &str) -> Result<Picture, String> {
    let text = text.trim_start();
    let is_url = text.get(.."data:".len()).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let data = text.split_once(',').filter(|_| is_url).map_or(text, |(_, data)| data);
    // A path may well be valid base64.
    let may_be_a_name = !is_url && (text.contains(':') || (text.len() < 1024 && text.contains(['/', '\\', '.'])));
    Picture::from_base64(data).map_err(|error| match error {
        PictureError::Base64 | PictureError::Format if may_be_a_name => ONLY_DATA.to_owned(),
        error => error.to_string(),
    })
}
