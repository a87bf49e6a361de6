//! A model's vision tower comes with it, and is found again.

use redlite_synth::{Size, Spec};

use crate::*;

const TOWER: &str = "mmproj-F16.gguf";
const IN_FOLDER: &str = "large/m-Q8_0.gguf";

fn world() -> (World, Vec<u8>) {
    let model = fs::read(Spec { size: Size::MICRO, ..Spec::qwen3next() }.temp().path()).unwrap();
    let towers = [TOWER, "mmproj-F32.gguf"].map(|name| (name.to_owned(), contents(name)));
    let models = [SMALL, IN_FOLDER].map(|name| (name.to_owned(), model.clone()));
    (World::with(towers.into_iter().chain(models).collect()), model)
}

/// The towers that are found for a model once it has been pulled.
fn pull(world: &World, quant: &str, wants_tower: bool) -> Vec<PathBuf> {
    let hub = world.hub().checking(Box::new(move |_| Ok(wants_tower)));
    hub.mmproj_files(&hub.pull(&remote(quant), &world.seen).unwrap())
}

#[test]
fn one_tower_is_offered_with_the_first_model_and_serves_all() {
    let (world, model) = world();
    let tower = [world.settings.store.join(REPO).join(TOWER)];
    assert_eq!([pull(&world, "Q8_0", true), pull(&world, "Q4_K_M", true)], [&tower; 2].map(|tower| tower.to_vec()));
    assert_eq!(*world.seen.offers.lock().unwrap(), [model.len() + LEN, model.len()].map(|bytes| bytes as u64));
    assert_eq!(fs::read(&tower[0]).unwrap(), contents(TOWER));
}

#[test]
fn a_model_that_came_without_its_tower_gets_it_from_another_pull() {
    let (world, model) = world();
    assert!(pull(&world, "Q4_K_M", false).is_empty());
    assert_eq!(pull(&world, "Q4_K_M", true).len(), 1);
    assert_eq!(*world.seen.offers.lock().unwrap(), [model.len() as u64, LEN as u64]);
}

#[test]
fn only_a_folder_named_for_the_quantization_lets_the_search_go_up() {
    let top = tempfile::tempdir().unwrap();
    fs::write(top.path().join(TOWER), "").unwrap();
    let found = |folder: &str| redlite_hub::mmproj_beside(&top.path().join(folder).join(SMALL));
    assert_eq!([found("Q4_K_M"), found("m-Q4_K_M"), found("")], [(); 3].map(|()| vec![top.path().join(TOWER)]));
    assert!(found("other").is_empty());
}

#[test]
fn another_programs_model_gets_a_tower_in_our_own_store() {
    let ((mut world, model), theirs) = (world(), tempfile::tempdir().unwrap());
    let folder = theirs.path().join(REPO);
    fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(SMALL), model)).unwrap();
    world.settings.others = vec![(redlite_hub::Keeper::LmStudio, theirs.path().into())];
    assert_eq!(pull(&world, "Q4_K_M", true), [world.settings.store.join(REPO).join(TOWER)]);
    assert_eq!((world.mock.transfers(), fs::read_dir(folder).unwrap().count()), (vec![(TOWER.to_owned(), 0)], 1));
}
