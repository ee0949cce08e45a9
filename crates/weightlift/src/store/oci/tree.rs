//! The files that an artifact's layers add up to.
//!
//! The tree is only a table in memory. No name in it is ever used as a path on this machine, and links are followed
//! within the table alone.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::archive::{Entry, EntryKind, IMAGE_FOLDER, WHITEOUT};
use super::layers::{Archive, Layer};
use super::version::{BlobVersion, Member};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::text::shown;
use crate::format::has_weights_suffix;
use crate::store::{self, Listing, Object, Version, local};

/// The name of an entry that removes all that the lower layers have in its folder.
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";
/// Files that show a folder to be a model's, even if the weights are further down.
const MODEL_MARKERS: [&str; 3] = ["config.json", "model_index.json", "SHA256SUMS"];
const MAX_LINKS: usize = 40;

/// What a tar layer was found to hold.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) entries: Vec<Entry>,
    /// For a compressed layer, where each file has been unpacked to, by its offset in the archive.
    pub(crate) unpacked: HashMap<u64, PathBuf>,
    /// Whatever keeps those files in being.
    pub(crate) guards: Vec<Box<dyn Send + Sync>>,
}

#[derive(Clone)]
enum Node {
    Folder,
    InBlob {
        size: u64,
        version: BlobVersion,
    },
    Unpacked {
        location: PathBuf,
        sha256: Option<String>,
    },
    Symlink(String),
    /// Why it cannot be read, which matters only if it is chosen.
    Unreadable(String),
}

pub(super) struct Tree {
    url: String,
    nodes: BTreeMap<String, Node>,
    /// The folder that links may not leave.
    top: &'static str,
    /// The model's folder, which is shown as the root.
    root: String,
    _guards: Vec<Box<dyn Send + Sync>>,
}

impl Tree {
    /// Stacks the layers. `contents` has what each archive among them holds.
    pub(super) fn new(url: String, layers: &[Layer], contents: HashMap<Archive, Contents>) -> Result<Self> {
        let top = if contents.keys().any(|archive| archive.in_image) { IMAGE_FOLDER } else { "" };
        let nodes = [(String::new(), Node::Folder)].into();
        let mut tree = Self { url, nodes, top, root: top.into(), _guards: Vec::new() };
        for layer in layers {
            match layer {
                Layer::File { path, blob } => {
                    let version = BlobVersion { blob: blob.clone(), member: None };
                    tree.insert(path, Node::InBlob { size: blob.size, version })?;
                }
                Layer::Archive(archive) => tree.add_archive(archive, &contents[archive])?,
            }
        }
        if !matches!(tree.nodes.get(top), Some(Node::Folder)) {
            let message = format!("{} is a container image with no folder /{IMAGE_FOLDER}", tree.url);
            let hint = "copy the model there when the image is built, or push it with `weightlift push`";
            return Err(Error::new(ErrorCode::NoWeights, message, hint));
        }
        while let Some(folder) = tree.only_folder_with_weights() {
            tree.root = folder;
        }
        tree._guards = contents.into_values().flat_map(|contents| contents.guards).collect();
        Ok(tree)
    }

    fn add_archive(&mut self, archive: &Archive, contents: &Contents) -> Result<()> {
        let is_whiteout = |entry: &&Entry| archive.in_image && store::split(&entry.path).1.starts_with(WHITEOUT);
        // Whiteouts apply only to lower layers, wherever in their own they stand.
        for entry in contents.entries.iter().filter(is_whiteout) {
            match store::split(&entry.path) {
                (folder, OPAQUE_WHITEOUT) => self.clear(folder),
                (_, WHITEOUT) => {}
                (folder, name) => {
                    let path = store::join(folder, &name[WHITEOUT.len()..]);
                    self.clear(&path);
                    self.nodes.remove(&path);
                }
            }
        }
        for Entry { path, kind } in contents.entries.iter().filter(|entry| !is_whiteout(entry)) {
            let node = match kind {
                EntryKind::Folder => Node::Folder,
                EntryKind::File { range, sha256 } => match contents.unpacked.get(&range.start) {
                    Some(location) => Node::Unpacked { location: location.clone(), sha256: sha256.clone() },
                    None => {
                        let member = Member { path: path.clone(), offset: range.start, in_image: archive.in_image };
                        let version = BlobVersion { blob: archive.blob.clone(), member: Some(member) };
                        Node::InBlob { size: range.end - range.start, version }
                    }
                },
                EntryKind::Symlink(target) => Node::Symlink(target.clone()),
                EntryKind::HardLink(target) => {
                    self.nodes.get(target).cloned().unwrap_or_else(|| Node::Unreadable(dangling(target)))
                }
                EntryKind::Special => Node::Unreadable("is a pipe or a device".into()),
            };
            self.insert(path, node)?;
        }
        Ok(())
    }

    /// Adds a node in place of whatever is at `path`, and makes folders of all that is above it.
    fn insert(&mut self, path: &str, node: Node) -> Result<()> {
        if self.nodes.len() > limits::ARTIFACT_ENTRIES || path.matches('/').count() > limits::NESTING {
            let message = format!("{} has too many files, or folders that are too deep", self.url);
            return Err(Error::new(ErrorCode::TooLarge, message, "pack the model's own files alone"));
        }
        if !matches!(node, Node::Folder) {
            self.clear(path);
        }
        self.nodes.extend(path.match_indices('/').map(|(end, _)| (path[..end].to_owned(), Node::Folder)));
        self.nodes.insert(path.into(), node);
        Ok(())
    }

    fn clear(&mut self, folder: &str) {
        for path in self.below(folder).cloned().collect::<Vec<_>>() {
            self.nodes.remove(&path);
        }
    }

    /// Every path inside `folder`, at any depth.
    fn below(&self, folder: &str) -> impl Iterator<Item = &String> {
        let prefix = store::folder_prefix(folder);
        let paths = self.nodes.range(prefix.clone()..).map(|(path, _)| path);
        paths.take_while(move |path| path.starts_with(&prefix)).filter(|path| !path.is_empty())
    }

    /// The root's one subfolder that holds all the weights, since tools often pack a folder with its name.
    fn only_folder_with_weights(&self) -> Option<String> {
        if MODEL_MARKERS.iter().any(|name| self.nodes.contains_key(&store::join(&self.root, name))) {
            return None;
        }
        let weights = self.below(&self.root).filter(|path| has_weights_suffix(path));
        let mut folders = weights.map(|path| Some(path[self.root.len()..].trim_start_matches('/').split_once('/')?.0));
        let first = folders.next()??;
        folders.all(|other| other == Some(first)).then(|| store::join(&self.root, first))
    }

    /// Follows the links in `path`, and returns where that ends. `None` if nothing is there, or it is outside the top.
    fn follow(&self, path: &str) -> Option<(String, &Node)> {
        let mut pending: Vec<_> = path.rsplit('/').collect();
        let mut reached = String::new();
        let mut links = 0;
        while let Some(part) = pending.pop() {
            match part {
                "" | "." => {}
                ".." if reached.is_empty() => return None,
                ".." => reached = store::split(&reached).0.into(),
                name => {
                    let next = store::join(&reached, name);
                    let Node::Symlink(target) = self.nodes.get(&next)? else {
                        reached = next;
                        continue;
                    };
                    links += 1;
                    // Only an image has a root that an absolute link could start at.
                    if links > MAX_LINKS || (target.starts_with('/') && self.top.is_empty()) {
                        return None;
                    }
                    if target.starts_with('/') {
                        reached.clear();
                    }
                    pending.extend(target.rsplit('/'));
                }
            }
        }
        let node = self.nodes.get(&reached).filter(|_| reached.starts_with(self.top))?;
        Some((reached, node))
    }

    /// Finds a folder by its path from the model's folder or else, as it was packed, from the top.
    fn folder(&self, path: &str) -> Option<String> {
        let mut found = [&*self.root, self.top].into_iter().filter_map(|start| self.follow(&store::join(start, path)));
        found.find(|(_, node)| matches!(node, Node::Folder)).map(|(path, _)| path)
    }

    /// Makes the object named `path` for the node at `place`. Returns `None` for a folder. It may block.
    fn object(&self, place: &str, path: &str) -> Option<Object> {
        let unreadable = |why: &str| {
            let message = format!("{} {why}", shown(&store::join(&self.url, path)));
            let error = Error::new(ErrorCode::NotACheckpoint, message, "pack the file itself, as `tar -h` does");
            (0, Version::Unreadable(error))
        };
        let (size, version) = match self.follow(place).map(|(_, node)| node).or_else(|| self.nodes.get(place))? {
            Node::Folder => return None,
            Node::InBlob { size, version } => (*size, Version::Blob(version.clone())),
            Node::Unpacked { location, sha256 } => {
                let mut object = local::describe(location.clone(), path)?;
                if let Version::File(stamp) = &mut object.version {
                    stamp.sha256.clone_from(sha256);
                }
                return Some(object);
            }
            Node::Symlink(target) => unreadable(&dangling(target)),
            Node::Unreadable(why) => unreadable(why),
        };
        Some(Object { path: path.into(), size, version })
    }

    pub(super) fn list(&self, folder: &str) -> Listing {
        let mut listing = Listing::default();
        let Some(found) = self.folder(folder) else { return listing };
        for place in self.below(&found).filter(|place| store::split(place).0 == found) {
            let path = store::join(folder, store::split(place).1);
            match self.object(place, &path) {
                Some(object) => listing.files.push(object),
                None => listing.folders.push(path),
            }
        }
        listing
    }

    pub(super) fn stat(&self, path: &str) -> Option<Object> {
        let (folder, name) = store::split(path);
        self.object(&store::join(&self.folder(folder)?, name), path)
    }
}

fn dangling(target: &str) -> String {
    format!("is a link to `{}`, which is not a file inside the model's folder", shown(target))
}
