//! Pulls, lists and removes models, against a Hub on loopback.

mod headers;
mod mmproj;
mod mock;
mod names;
mod others;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use mock::{Mishap, Mock, REPO, sha256};
use redlite_hub::{Error, Hub, Observer, Offer, Remote, Result, Settings, Stage};
use redlite_model::Model;
use redlite_synth::checkpoint::Checkpoint;
use tempfile::TempDir;

const SMALL: &str = "m-Q4_K_M.gguf";
const SHARDS: [&str; 2] = ["Q8 0/m-Q8_0-00001-of-00002.gguf", "Q8 0/m-Q8_0-00002-of-00002.gguf"];
const LEN: usize = 5000;

#[derive(Default)]
struct Record {
    declines: bool,
    offers: Mutex<Vec<u64>>,
    waits: Mutex<Vec<String>>,
    progress: Mutex<Vec<(Stage, u64, u64)>>,
}

impl Observer for Record {
    fn approve(&self, offer: &Offer) -> bool {
        self.offers.lock().unwrap().push(offer.bytes);
        !self.declines
    }

    fn progress(&self, stage: Stage, done: u64, total: u64) {
        self.progress.lock().unwrap().push((stage, done, total));
    }

    fn waiting(&self, reason: &str) {
        self.waits.lock().unwrap().push(reason.into());
    }
}

struct World {
    mock: Mock,
    home: TempDir,
    settings: Settings,
    seen: Record,
}

fn contents(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(LEN).collect()
}

fn remote(quant: &str) -> Remote {
    Remote::parse(&format!("{REPO}:{quant}")).unwrap()
}

impl World {
    fn with(files: BTreeMap<String, Vec<u8>>) -> Self {
        let (mock, home) = (Mock::start(files), tempfile::tempdir().unwrap());
        let (endpoint, first_pause) = (mock.endpoint.clone(), Duration::from_millis(1));
        let settings = Settings { endpoint, first_pause, ..Settings::in_home(home.path().into()) };
        Self { mock, home, settings, seen: Record::default() }
    }

    fn new(mishaps: &[Mishap]) -> Self {
        let names = [SMALL, SHARDS[0], SHARDS[1], "README.md", "mmproj-F16.gguf", "../outside-Q2_K.gguf"];
        let names = names.into_iter().chain(["..\\outside-Q3_K.gguf", "C:outside-Q5_K.gguf", ".. /outside-Q6_K.gguf"]);
        let world = Self::with(names.map(|name| (name.to_owned(), contents(name))).collect());
        world.mock.state().mishaps.extend(mishaps);
        world
    }

    fn hub(&self) -> Hub {
        Hub::new(self.settings.clone())
    }

    fn resolve(&self, quant: &str) -> Result<PathBuf> {
        self.hub().resolve(&remote(quant), &self.seen)
    }

    fn listed(&self) -> Vec<(String, bool, usize)> {
        self.hub().list().iter().map(|m| (m.name.to_string(), m.path.is_some(), m.bytes as usize)).collect()
    }

    fn starts(&self) -> Vec<usize> {
        self.mock.transfers().iter().map(|transfer| transfer.1).collect()
    }
}

#[test]
fn all_shards_come_once_and_then_need_no_network() {
    let world = World::new(&[]);
    let first = world.resolve("q8_0").unwrap();
    assert!(first.ends_with(SHARDS[0]));
    SHARDS.iter().for_each(|s| assert_eq!(fs::read(world.settings.store.join(REPO).join(s)).unwrap(), contents(s)));
    assert_eq!(*world.seen.offers.lock().unwrap(), [2 * LEN as u64]);
    assert_eq!(world.seen.progress.lock().unwrap().last(), Some(&(Stage::Downloading, 2 * LEN as u64, 2 * LEN as u64)));

    let requests = world.mock.state().requests.len();
    let in_other_case = Remote::parse(&format!("{}:Q8_0", REPO.to_lowercase())).unwrap();
    assert_eq!(world.hub().resolve(&in_other_case, &world.seen).unwrap(), first);
    assert_eq!(world.mock.state().requests.len(), requests);
    assert_eq!(world.hub().pull(&in_other_case, &world.seen).unwrap(), first);
    assert_eq!(world.starts(), [0, 0]);
}

#[test]
fn an_ambiguous_name_lists_the_quantizations_but_no_path_outside_the_store() {
    let message = World::new(&[]).resolve("").unwrap_err().to_string();
    assert!(message.ends_with("from: Q4_K_M (5 KiB), Q8_0 (10 KiB)"), "{message}");
}

#[test]
fn a_dropped_connection_resumes_as_often_as_it_makes_progress() {
    let world = World::new(&[Mishap::DropAfter(500); 8]);
    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
    assert_eq!(world.starts(), (0..=8).map(|n| n * 500).collect::<Vec<_>>());
}

#[test]
fn a_partial_file_is_no_model_and_a_later_run_resumes_it() {
    let world = World::new(&[Mishap::DropAfter(1234)]);
    world.mock.state().mishaps.extend([Mishap::Refuse(503, "Server: x"); 5]);
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Network { reason, .. }) if reason.contains("503")));
    assert_eq!(world.hub().find(&remote("Q4_K_M")), None);
    assert_eq!(world.listed(), [(format!("{REPO}:Q4_K_M"), false, 1234)]);

    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
    assert_eq!(world.starts().last(), Some(&1234));
    assert_eq!(*world.seen.offers.lock().unwrap(), [5000, 5000 - 1234]);
}

#[test]
fn a_server_that_ignores_ranges_starts_the_file_again() {
    let world = World::new(&[Mishap::DropAfter(700), Mishap::IgnoreRange]);
    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
}

#[test]
fn a_wrong_hash_is_discarded() {
    let world = World::new(&[Mishap::FlipBit]);
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Corrupt { .. })));
    assert_eq!(world.listed(), []);
    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    let world = World::new(&[Mishap::Refuse(429, "RateLimit: \"resolvers\";r=0;t=1")]);
    world.resolve("Q4_K_M").unwrap();
    assert_eq!(*world.seen.waits.lock().unwrap(), ["HTTP 429 Too Many Requests; trying again in 1 s"]);
}

#[test]
fn refusals_are_explained_and_not_retried() {
    let world = World::new(&[Mishap::Refuse(401, "X-Error-Code: GatedRepo")]);
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Refused { status: 401, .. })));
    let missing = world.hub().pull(&Remote::parse("no/such").unwrap(), &world.seen);
    assert!(matches!(missing, Err(Error::NoRepository { .. })));
    world.mock.state().files.remove(SHARDS[1]);
    assert!(matches!(world.resolve("Q8_0"), Err(Error::MissingShards { .. })));
    world.mock.state().files.retain(|name, _| name == "README.md");
    assert!(matches!(world.resolve(""), Err(Error::NoModel { .. })));
    assert!(world.seen.waits.lock().unwrap().is_empty());
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_where_it_redirects() {
    let mut world = World::new(&[]);
    world.settings.token = Some("made-up".into());
    world.resolve("Q4_K_M").unwrap();
    let requests = world.mock.state().requests.clone();
    assert_eq!(requests.iter().filter(|request| request.to_storage).count(), 2);
    requests.iter().for_each(|r| assert_eq!(r.token.as_deref(), (!r.to_storage).then_some("made-up"), "{r:?}"));
    assert!(!format!("{:?}", world.hub()).contains("made-up"));
}

#[test]
fn nothing_is_fetched_without_room_consent_or_a_network() {
    let mut world = World::new(&[]);
    world.mock.state().claimed_size = Some(1 << 60);
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::NoSpace { needed, .. }) if needed == 1 << 60));
    world.mock.state().claimed_size = None;
    world.seen.declines = true;
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Declined { .. })));
    world.settings.offline = true;
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Offline { .. })));
    assert_eq!(world.starts(), [0; 0]);
}

#[test]
fn the_hugging_face_cache_is_reused_and_never_changed() {
    let world = World::new(&[]);
    let cache = world.home.path().join("hub/models--Owner--Model-GGUF");
    ["blobs", "refs", "snapshots/abc"].iter().for_each(|folder| fs::create_dir_all(cache.join(folder)).unwrap());
    let blobs = [SMALL, SHARDS[0]].map(|name| (cache.join("blobs").join(sha256(&contents(name))), contents(name)));
    blobs.iter().for_each(|(blob, bytes)| fs::write(blob, bytes).unwrap());
    fs::write(cache.join("refs/main"), "abc").unwrap();
    redlite_os::file::symlink(&blobs[0].0, cache.join("snapshots/abc").join(SMALL)).unwrap();

    assert_eq!(world.resolve("Q4_K_M").unwrap(), cache.join("snapshots/abc").join(SMALL));
    assert!(world.mock.state().requests.is_empty());
    assert_eq!(fs::read(world.resolve("Q8_0").unwrap()).unwrap(), contents(SHARDS[0]));
    assert_eq!(world.mock.transfers(), [(SHARDS[1].replace(' ', "%20"), 0)]);
    world.hub().remove(&remote("Q8_0"), &world.seen).unwrap();
    blobs.iter().for_each(|(blob, bytes)| assert_eq!(&fs::read(blob).unwrap(), bytes));
}

#[test]
fn remove_deletes_one_model_and_will_not_guess() {
    let world = World::new(&[]);
    ["Q4_K_M", "Q8_0"].iter().for_each(|quant| drop(world.resolve(quant).unwrap()));
    let remove = |quant| world.hub().remove(&remote(quant), &world.seen);
    assert!(matches!(remove(""), Err(Error::Choose { .. })));
    assert!(matches!(remove("Q2_K"), Err(Error::Choose { .. })));
    assert_eq!(remove("q8_0").unwrap().bytes, 2 * LEN as u64);
    assert_eq!(world.listed(), [(format!("{REPO}:Q4_K_M"), true, LEN)]);
    remove("").unwrap();
    assert!(matches!(remove("Q4_K_M"), Err(Error::NotStored { .. })));
}

#[test]
fn a_stale_token_is_given_up() {
    let mut world = World::new(&[]);
    (world.settings.token, world.mock.state().stale_token) = (Some("old".into()), Some("old".into()));
    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
    assert_eq!(world.mock.state().requests.iter().filter(|request| request.token.is_some()).count(), 1);
    assert!(matches!(&world.seen.waits.lock().unwrap()[..], [told] if told.contains("HF_TOKEN")));
    let missing = world.hub().pull(&Remote::parse("no/such").unwrap(), &world.seen);
    assert!(matches!(missing, Err(Error::NoRepository { .. })));
}

#[test]
fn a_name_that_is_only_near_never_deletes_or_hides_the_exact_one() {
    let names = [SMALL, "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf"];
    let mut world = World::with(names.map(|name| (name.to_owned(), contents(name))).into());
    let [near, only] = ["UD-Q4_K_M", "Q2_K_XL"].map(|quant| world.resolve(quant).unwrap());
    let refusal = world.hub().remove(&remote("Q4_K_M"), &world.seen).unwrap_err().to_string();
    assert!(near.is_file() && refusal.contains("UD-Q4_K_M"), "{refusal}");
    assert_eq!(world.resolve("Q2_K_XL").unwrap(), only);

    world.settings.offline = true;
    assert!(matches!(world.resolve("Q4_K_M"), Err(Error::Offline { .. })));
    assert_eq!(world.resolve("Q2_K_XL").unwrap(), only);
    world.settings.offline = false;
    assert_eq!(fs::read(world.resolve("Q4_K_M").unwrap()).unwrap(), contents(SMALL));
    assert_eq!(world.starts().len(), 3);
}

#[test]
fn drafts_and_projectors_are_no_models() {
    let names = ["m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "m.mmproj-Q8_0.gguf"];
    for quant in ["", "Q8_0"] {
        let world = World::with(names.map(|name| (name.to_owned(), contents(name))).into());
        assert!(world.resolve(quant).unwrap().ends_with(names[0]));
    }
}

#[test]
fn two_pulls_at_once_download_one_copy() {
    let world = World::new(&[]);
    std::thread::scope(|scope| [(); 2].map(|()| drop(scope.spawn(|| world.resolve("Q8_0").unwrap()))));
    assert_eq!(world.starts(), [0, 0]);
}

#[test]
fn a_checkpoint_is_converted_once_and_then_deleted() {
    let world = World::with(Checkpoint { shards: 2, ..Checkpoint::granitemoe() }.files());
    let path = world.resolve("").unwrap();
    assert_eq!(Model::open(&path).unwrap().architecture, "granitemoe");
    assert_eq!(world.listed(), [(format!("{REPO}:Q8_0"), true, path.metadata().unwrap().len() as usize)]);
    let transfers = world.starts().len();
    assert_eq!(world.hub().pull(&remote("Q8_0"), &world.seen).unwrap(), path);
    assert_eq!(world.starts().len(), transfers);
    assert!(world.resolve("Q4_K").unwrap_err().to_string().ends_with("from: Q8_0, BF16, F32"));
}

#[test]
fn an_unfinished_checkpoint_is_listed_and_can_be_removed() {
    let mut world = World::with(Checkpoint::granitemoe().files());
    world.seen.declines = true;
    world.resolve("Q8_0").unwrap_err();
    assert!(matches!(&world.listed()[..], [(name, false, _)] if name == REPO));
    world.hub().remove(&remote("Q4_K_M"), &world.seen).unwrap_err();
    world.hub().remove(&remote("Q8_0"), &world.seen).unwrap();
    assert_eq!(world.listed(), []);
}

#[test]
fn a_checkpoint_of_another_architecture_is_refused_before_its_weights_come() {
    let mut checkpoint = Checkpoint::granitemoe();
    checkpoint.config["model_type"] = "llama".into();
    let world = World::with(checkpoint.files());
    assert!(world.resolve("").unwrap_err().to_string().contains("model_type is \"llama\""));
    assert_eq!(world.mock.transfers(), [("config.json".to_owned(), 0)]);
    assert_eq!(world.listed(), []);
}
