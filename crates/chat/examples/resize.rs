//! Writes what a model sees of each picture beside it, as `FILE.ppm`, for checks: `resize LEAST_TOKENS MOST_TOKENS FILE...`

use std::error::Error;
use std::fs;

use redlite_chat::Picture;
use redlite_engine::{Pixels, Sight};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [least, most, files @ ..] = &arguments[..] else {
        return Err("give the least and most tokens, and files".into());
    };
    let sight = Sight { token_side: 32, least_tokens: least.parse()?, most_tokens: most.parse()? };
    for file in files {
        let picture = Picture::new(fs::read(file)?).map_err(|error| format!("{file}: {error}"))?;
        let size @ [width, height] = sight.size(sight.grid(picture.size()[0], picture.size()[1]));
        let pixels = picture.resized(size).map_err(|error| format!("{file}: {error}"))?;
        fs::write(format!("{file}.ppm"), [format!("P6 {width} {height} 255\n").into_bytes(), pixels].concat())?;
    }
    Ok(())
}
