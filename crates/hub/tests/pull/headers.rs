//! Models that are looked at, or refused, before they are downloaded.

use std::sync::Arc;

use redlite_gguf::{Fault, Gguf};
use redlite_synth::{Draft, Size, Spec};

use crate::*;

/// Of the words that stand in for a vocabulary.
const WORD_BYTES: usize = 100_000 * 16;

/// A model whose header is long, and has `before` and `after` more bytes around the long part.
fn model(before: usize, after: usize) -> Draft {
    let mut draft = Spec { size: Size { experts: 64, ..Size::TINY }, ..Spec::granitemoe() }.draft();
    draft.metadata.insert("a.before", "x".repeat(before));
    draft.metadata.insert("b.words", (0..WORD_BYTES / 16).map(|n| format!("{n:08}")).collect::<Vec<_>>());
    draft.metadata.insert("c.after", "y".repeat(after));
    draft
}

fn files(models: &[(&str, &Draft)]) -> BTreeMap<String, Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let paths = models.iter().flat_map(|(name, draft)| draft.write(&folder.path().join(name)).unwrap());
    paths.map(|path| (path.file_name().unwrap().to_str().unwrap().into(), fs::read(&path).unwrap())).collect()
}

#[track_caller]
fn assert_describes(header: &Gguf, draft: &Draft) {
    let written = draft.temp();
    let local = Gguf::open(written.path()).unwrap();
    assert!(header.metadata() == local.metadata() && header.tensors() == local.tensors());
}

fn checked(world: &World) -> Hub {
    let sees = |file| Model::describe(Arc::new(file)).map(|model| model.can_see()).map_err(|error| error.to_string());
    world.hub().checking(Box::new(sees))
}

#[test]
fn the_headers_of_all_shards_are_read_without_their_bodies_or_a_leak_of_the_token() {
    let draft = Draft { shards: 3, ..model(0, 0) };
    let mut world = World::with(files(&[("m-Q8_0.gguf", &draft)]));
    world.settings.token = Some("made-up".into());
    let header = world.hub().inspect(&remote("Q8_0"), &world.seen).unwrap();
    assert_describes(&header, &draft);
    let extent = header.tensors()[0].extent;
    assert!(matches!(header.read(extent, &mut vec![0; extent.len]).unwrap_err().fault, Fault::Elsewhere));
    let state = world.mock.state();
    assert!(state.bytes_sent < 5 << 20 && state.files.values().map(Vec::len).sum::<usize>() > 25 << 20);
    assert!(state.requests.iter().all(|request| request.token.is_some() != request.to_storage));
    assert!(!world.settings.store.exists());
}

#[test]
fn a_header_comes_through_breaks_and_from_a_server_without_ranges() {
    let draft = model(0, 0);
    let world = World::with(files(&[(SMALL, &draft)]));
    let mishaps = [Mishap::DropAfter(99), Mishap::IgnoreRange, Mishap::Refuse(503, "Server: x"), Mishap::IgnoreRange];
    world.mock.state().mishaps.extend(mishaps);
    assert_describes(&world.hub().inspect(&remote(""), &world.seen).unwrap(), &draft);
    world.mock.state().mishaps.push_back(Mishap::Refuse(401, "X-Error-Code: GatedRepo"));
    assert!(matches!(world.hub().inspect(&remote(""), &world.seen), Err(Error::Refused { .. })));
}

#[test]
fn a_file_that_cannot_run_is_refused_from_its_header() {
    let (sound, mut alien, mut partial) = (model(0, 0), model(0, 0), Draft { shards: 2, ..model(0, 0) });
    alien.metadata.insert("general.architecture", "mamba");
    partial.remove("blk.1.ffn_up_exps.weight");
    let mut files = files(&[("m-Q8_0.gguf", &sound), ("m-Q2_K.gguf", &alien), ("m-Q3_K.gguf", &partial)]);
    files.insert("m-Q4_0.gguf".into(), files["m-Q8_0.gguf"][..9 << 20].to_vec());
    files.extend([("m-Q5_0.gguf".into(), b"<html>".into()), ("m-Q6_K.gguf".into(), Vec::new())]);
    let world = World::with(files);
    for (quant, cause) in
        [("Q2_K", "mamba"), ("Q3_K", "ffn_up_exps"), ("Q4_0", "truncated"), ("Q5_0", "HTML"), ("Q6_K", "empty")]
    {
        let error = checked(&world).resolve(&remote(quant), &world.seen).unwrap_err();
        assert!(
            matches!(&error, Error::Unfit { reason } if reason.contains(cause) && reason.contains(quant)),
            "{error}"
        );
    }
    assert!(world.seen.offers.lock().unwrap().is_empty() && !world.settings.store.exists());
    assert!(Model::open(checked(&world).resolve(&remote("Q8_0"), &world.seen).unwrap()).is_ok());
}

#[test]
fn a_survey_fetches_a_vocabulary_once_and_still_gives_each_its_own_header() {
    let mut longer = model(0, 0);
    longer.metadata.insert(
        "b.words",
        (0..WORD_BYTES / 16).map(|n| format!("{n:08}{}", "z".repeat(n / 50_000))).collect::<Vec<_>>(),
    );
    let drafts = [("F16", model(0, 0)), ("Q2_K", model(777, 0)), ("Q3_K", model(40, 9000)), ("Q4_K", longer)];
    let names = drafts.each_ref().map(|(quant, _)| format!("m-{quant}.gguf"));
    let mut files = files(&names.iter().zip(&drafts).map(|(name, (_, draft))| (&**name, draft)).collect::<Vec<_>>());
    files.extend(
        ["m-Q5_K-00001-of-00002.gguf", "m-Q6_K.gguf", "mmproj-F16.gguf"].map(|name| (name.into(), contents(name))),
    );
    let world = World::with(files);
    let (hub, mut found) = (world.hub(), BTreeMap::new());
    let survey = hub.survey(&remote(""), &world.seen).unwrap().unwrap();
    survey.read(|quantization| drop(found.insert(quantization.label, quantization.header))).unwrap();
    assert!(matches!(found.remove("Q6_K"), Some(Err(Error::Header(_)))));
    assert!(matches!(found.remove("Q5_K"), Some(Err(Error::MissingShards { .. }))) && found.len() == drafts.len());
    drafts.iter().for_each(|(quant, draft)| assert_describes(found[*quant].as_ref().unwrap(), draft));
    for name in &names[1..3] {
        let starts: Vec<_> = world.mock.transfers().into_iter().filter(|t| t.0 == *name).map(|t| t.1).collect();
        assert!(matches!(starts[..], [0, late] if late > WORD_BYTES * 3 / 4), "{starts:?}");
    }
    assert!(hub.survey(&remote("F16"), &world.seen).unwrap().is_none());
}
