//! How other programs lay out their models. Nothing here writes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::folders::{files_in, names_in};
use crate::name::{HOSTS, MAIN, is_gguf};
use crate::shelf::{Shelf, Title};
use crate::{Hub, Keeper, Remote};

impl Hub {
    /// All that other programs keep, or what they have of one repository.
    pub(crate) fn other_shelves(&self, only: Option<&Remote>) -> Vec<Shelf> {
        let mut shelves = snapshots(Keeper::HuggingFace, &self.settings.shared_cache, only);
        for (keeper, folder) in &self.settings.others {
            match keeper {
                Keeper::RedLite | Keeper::HuggingFace => shelves.extend(snapshots(*keeper, folder, only)),
                Keeper::LlamaCpp => {
                    // Newer versions lay their folder out as Hugging Face does, and by default share its cache.
                    let is_shared = *folder == self.settings.shared_cache;
                    shelves.extend(if is_shared { Vec::new() } else { snapshots(*keeper, folder, only) });
                    shelves.extend(llama_cpp(folder));
                }
                Keeper::LmStudio => shelves.extend(lm_studio(folder)),
                Keeper::Ollama => shelves.extend(ollama(folder)),
            }
        }
        if let Some(wanted) = only.map(|remote| remote.repository().to_string()) {
            shelves.retain(|s| matches!(&s.title, Title::Repository(r) if r.to_string().eq_ignore_ascii_case(&wanted)));
        }
        shelves
    }
}

/// `models--OWNER--REPO/snapshots/COMMIT/PATH`, with the commit of each branch in `refs/BRANCH`. A snapshot has only
/// the files that were fetched at its commit, so the older ones count too, the newest first.
fn snapshots(keeper: Keeper, cache: &Path, only: Option<&Remote>) -> Vec<Shelf> {
    let mut shelves = Vec::new();
    for name in names_in(cache) {
        let title = name.strip_prefix("models--").and_then(|id| id.split_once("--")).map(|(o, r)| Title::of(o, r));
        let Some(Title::Repository(repository)) = title else { continue };
        if only.is_some_and(|wanted| !wanted.id().eq_ignore_ascii_case(&repository.id())) {
            continue;
        }
        let (refs, snapshots) = (cache.join(&name).join("refs"), cache.join(&name).join("snapshots"));
        let branch = |name: String| Some((fs::read_to_string(refs.join(&name)).ok()?.trim().to_owned(), name));
        let mut revisions: Vec<_> = files_in(&refs).into_iter().filter_map(|file| branch(file.path)).collect();
        let mut older = names_in(&snapshots);
        older.retain(|commit| revisions.iter().all(|(named, _)| named != commit));
        older.sort_by_cached_key(|commit| Reverse(snapshots.join(commit).metadata().and_then(|m| m.modified()).ok()));
        revisions.extend(older.into_iter().map(|commit| (commit, MAIN.into())));
        revisions.extend(only.and_then(|wanted| wanted.revision.clone()).map(|commit| (commit.clone(), commit)));
        shelves.extend(revisions.iter().filter_map(|(commit, revision)| {
            let title = Title::Repository(repository.clone().at(revision)?);
            Some(Shelf::in_folder(keeper, title, &snapshots.join(commit)))
        }));
    }
    shelves
}

/// `OWNER_REPO_PATH`, with every slash an underscore. Names have underscores of their own, so a repository is told by
/// its `manifest=OWNER=REPO=TAG.json`, or else by the `GGUF` that nearly all end in.
fn llama_cpp(cache: &Path) -> Vec<Shelf> {
    let names = names_in(cache);
    let manifests = names.iter().filter_map(|name| {
        let (owner, rest) = name.strip_prefix("manifest=")?.split_once('=')?;
        Some((owner, rest.split_once('=')?.0))
    });
    let mut repositories = BTreeMap::<_, BTreeMap<_, _>>::new();
    for name in names.iter().filter(|name| is_gguf(name)) {
        let listed = manifests.clone().filter(|(owner, repo)| name.starts_with(&format!("{owner}_{repo}_")));
        let guessed = || name[..name.to_ascii_lowercase().find("-gguf_")? + "-gguf".len()].split_once('_');
        let repository = listed.max_by_key(|(_, repo)| repo.len()).or_else(guessed);
        let path = &name[repository.map_or(0, |(owner, repo)| owner.len() + repo.len() + 2)..];
        repositories.entry(repository).or_default().insert(path.to_owned(), cache.join(name));
    }
    let title = |repository: Option<_>| repository.map_or(Title::None, |(owner, repo)| Title::of(owner, repo));
    repositories.into_iter().map(|(id, files)| Shelf { keeper: Keeper::LlamaCpp, title: title(id), files }).collect()
}

/// `OWNER/REPO/PATH`.
fn lm_studio(models: &Path) -> Vec<Shelf> {
    let repositories = |owner: String| {
        let folder = models.join(&owner);
        let shelf = |repo: &String| Shelf::in_folder(Keeper::LmStudio, Title::of(&owner, repo), &folder.join(repo));
        names_in(&folder).iter().map(shelf).collect::<Vec<_>>()
    };
    names_in(models).into_iter().flat_map(repositories).collect()
}

/// `manifests/HOST/OWNER/MODEL/TAG` lists layers, of which one is the GGUF file `blobs/sha256-HASH`.
fn ollama(models: &Path) -> Vec<Shelf> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Layer {
        media_type: String,
        digest: String,
    }
    let manifests = models.join("manifests");
    let shelf = |path: &str| {
        let [host, owner, model, tag] = path.split('/').collect::<Vec<_>>()[..] else { return None };
        let manifest: Manifest = serde_json::from_slice(&fs::read(manifests.join(path)).ok()?).ok()?;
        let blob = |kind: &str| {
            let is_it = |layer: &&Layer| layer.media_type.strip_prefix("application/vnd.ollama.image.") == Some(kind);
            let hash = manifest.layers.iter().find(is_it)?.digest.strip_prefix("sha256:")?;
            hash.bytes().all(|b| b.is_ascii_hexdigit()).then(|| models.join("blobs").join(format!("sha256-{hash}")))
        };
        let (title, file) = match (host, owner) {
            _ if HOSTS.contains(&host) => (Title::of(owner, model), tag),
            ("registry.ollama.ai", "library") => (Title::Own(format!("{model}:{tag}")), "model"),
            ("registry.ollama.ai", _) => (Title::Own(format!("{owner}/{model}:{tag}")), "model"),
            _ => (Title::Own(format!("{host}/{owner}/{model}:{tag}")), "model"),
        };
        let file = format!("{}.gguf", file.trim_end_matches(".gguf"));
        let tower = blob("projector").map(|blob| ("mmproj.gguf".to_owned(), blob));
        Some(Shelf {
            keeper: Keeper::Ollama,
            title,
            files: tower.into_iter().chain([(file, blob("model")?)]).collect(),
        })
    };
    files_in(&manifests).iter().filter_map(|file| shelf(&file.path)).collect()
}
