//! What a square picture costs: `cargo bench -p redlite-engine --bench pictures -- MODEL MMPROJ BACKEND SIDE_IN_TOKENS RUNS [GiB]`.
//!
//! Each run is the whole tower, from the pixels to the embeddings, with the reading of its weights. `bench/mtmd.cpp`
//! times llama.cpp's.

use std::error::Error;
use std::time::Instant;

use redlite_backend::{Bytes, Grid, Picture, Reading};
use redlite_engine::{Resources, load_backend};
use redlite_model::Model;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let [model, tower, backend, side, runs, budget @ ..] = &arguments[..] else {
        println!("give MODEL MMPROJ BACKEND SIDE_IN_TOKENS RUNS, and perhaps a budget in GiB");
        return Ok(());
    };
    let memory = budget.first().map(|gib| gib.parse::<u64>()).transpose()?.map(|gib| gib << 30);
    let resources = Resources { backend: Some(backend.clone()), memory, ..Resources::default() };
    let mut backend = load_backend(&Model::open(model)?.with_tower(tower.as_ref())?, &resources, 1, &|_, _| ())?;
    while backend.warm()? {}
    let grid = Grid { rows: side.parse()?, columns: side.parse()? };
    let picture = Picture { grid, pixels: (0..grid.tokens() * Picture::TOKEN_BYTES).map(|_| rand::random()).collect() };
    for _ in 0..runs.parse()? {
        let start = Instant::now();
        backend.read_picture(&mut Reading::new(picture.clone()), &mut |_| true)?;
        println!("{} tokens: {:.3} s", grid.tokens(), start.elapsed().as_secs_f64());
    }
    println!("{}; at most {} of memory", backend.plan().device, Bytes(redlite_os::host::peak_memory()?));
    Ok(())
}
