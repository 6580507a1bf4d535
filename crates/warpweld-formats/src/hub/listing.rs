//! The files of a repository's latest revision.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Body;
use url::Url;

use super::client::{Client, header_text};
use crate::Result;

/// The Hub lists a thousand files a page.
const MAX_PAGES: usize = 100;

pub(super) struct Listing {
    pub(super) commit: String,
    files: BTreeMap<String, RemoteFile>,
}

/// An entry of the Hub's tree.
#[derive(Deserialize)]
pub(super) struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub(super) path: String,
    #[serde(default, rename = "size")]
    pub(super) size_bytes: u64,
    /// Git's id for the file, or for the pointer to it if it is large.
    oid: String,
    /// Present for large files.
    pub(super) lfs: Option<Lfs>,
}

#[derive(Deserialize)]
pub(super) struct Lfs {
    /// The SHA-256 of the contents.
    oid: String,
}

impl RemoteFile {
    /// The hash that names the file's blob. The Hub masks it while a model's terms are unaccepted.
    pub(super) fn hash(&self) -> Option<&str> {
        Some(self.lfs.as_ref().map_or(&*self.oid, |lfs| &lfs.oid)).filter(|hash| is_hash(hash))
    }

    /// Whether this is a file whose path stays inside a snapshot on every system.
    fn is_plain_file(&self) -> bool {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']);
        self.kind == "file" && self.path.split('/').all(is_plain)
    }
}

impl Listing {
    pub(super) fn fetch(client: &Client) -> Result<Self> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let api =
            |route: &str| client.url(&format!("api/models/{}/{route}", client.name.repository));
        let Revision { sha: commit } =
            json(client, client.get(api("revision/main"), 0)?.body_mut())?;
        if !is_hash(&commit) {
            return Err(client.name.error(format!("the Hub's commit {commit:?} is not a hash")));
        }

        let mut files = BTreeMap::new();
        let mut page = api(&format!("tree/{commit}"));
        page.set_query(Some("recursive=true"));
        for _ in 0..MAX_PAGES {
            let mut response = client.get(page.clone(), 0)?;
            let entries: Vec<RemoteFile> = json(client, response.body_mut())?;
            let entries = entries.into_iter().filter(RemoteFile::is_plain_file);
            files.extend(entries.map(|file| (file.path.clone(), file)));
            match header_text(&response, "link").and_then(|links| next_page(&page, links)) {
                Some(next) => page = next,
                None => return Ok(Self { commit, files }),
            }
        }
        Err(client.name.error(format!("the list of files is over {MAX_PAGES} pages long")))
    }

    pub(super) fn paths(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    /// The file at one of [`Self::paths`].
    pub(super) fn file(&self, path: &str) -> &RemoteFile {
        &self.files[path]
    }
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn json<T: DeserializeOwned>(client: &Client, body: &mut Body) -> Result<T> {
    let error = |cause: String| {
        client.name.error(format!("the answer is not the Hub's ({cause}); is a proxy in the way?"))
    };
    let bytes = body.read_to_vec().map_err(|cause| error(cause.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|cause| error(cause.to_string()))
}

/// The target of `<…>; rel="next"` in a `Link` header.
fn next_page(page: &Url, links: &str) -> Option<Url> {
    let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    page.join(link.split_once('>')?.0).ok()
}
