//! Pictures in a prompt: a template writes one placeholder for each, which is then repeated for each of its tokens.

use std::sync::Arc;

use redlite_engine::{PromptPicture, Sight};
use serde_json::{Value, json};

use super::shield;
use crate::conversation::{Piece, with_results_in_order};
use crate::markup::{PICTURE, PICTURE_PAD};
use crate::{Error, Message, Picture, Role, Tokenizer};

/// The shielded content of a message that has pictures: a list of parts if the template takes them, and else the text
/// that the model's own template would make of those.
pub(super) fn content(message: &Message, takes_parts: bool, tokenizer: &Tokenizer) -> Value {
    let shielded = message.pieces().into_iter().map(|piece| match piece {
        Piece::Text(text) => Some(shield::text(tokenizer, text)),
        Piece::Picture => None,
    });
    match takes_parts {
        true => shielded
            .map(|text| text.map_or(json!({"type": "image"}), |text| json!({"type": "text", "text": text})))
            .collect(),
        false => shielded.map(|text| text.unwrap_or(PICTURE.into())).collect::<String>().into(),
    }
}

/// Those of some messages, as a template comes to them.
pub(super) fn in_order(messages: &[Message]) -> Result<Vec<&Picture>, Error> {
    let showing = || messages.iter().filter(|message| !message.pictures.is_empty());
    if showing().any(|message| !matches!(message.role, Role::User | Role::Tool)) {
        return Err(Error::Request("only a user's messages and the results of tools can hold pictures".into()));
    }
    match showing().map(|message| message.pictures.len()).sum() {
        0 => Ok(Vec::new()),
        count if count > Picture::MOST_COUNT => {
            Err(Error::Request(format!("there are {count} pictures, above the limit of {}", Picture::MOST_COUNT)))
        }
        _ => Ok(with_results_in_order(messages)
            .into_iter()
            .flat_map(Message::pictures_in_order)
            .map(|inset| &inset.picture)
            .collect()),
    }
}

/// Gives each picture its tokens.
pub(super) fn spread(
    tokens: &mut Vec<u32>,
    pictures: &[&Picture],
    sight: Sight,
    tokenizer: &Tokenizer,
) -> Result<Vec<PromptPicture>, Error> {
    let lacking = || Error::Vocabulary(format!("it has no token {PICTURE_PAD} to stand for a picture"));
    let pad = tokenizer.special(PICTURE_PAD).ok_or_else(lacking)?;
    if tokens.iter().filter(|&&token| token == pad).count() != pictures.len() {
        return Err(Error::Request("the model's chat template has no place for each of these pictures".into()));
    }
    let (written, mut placed) = (std::mem::take(tokens), Vec::new());
    for (at, text) in written.split(|&token| token == pad).enumerate() {
        tokens.extend(text);
        if let Some(&picture) = pictures.get(at) {
            let [width, height] = picture.size();
            let (start, grid) = (tokens.len(), sight.grid(width, height));
            tokens.resize(start + grid.tokens(), pad);
            placed.push(PromptPicture { start, grid, pixels: Arc::new(picture.clone()) });
        }
    }
    Ok(placed)
}
