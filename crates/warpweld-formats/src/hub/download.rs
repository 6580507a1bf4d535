//! Brings one file into the cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::{Digest, DynDigest};
use ureq::http::StatusCode;

use super::Progress;
use super::cache::{self, Cache};
use super::client::{Client, header_text};
use super::listing::RemoteFile;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 18;

/// Puts `file` in the snapshot of `commit`, downloading it unless its blob is there already.
pub(super) fn ensure(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &RemoteFile,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let gated = "the model is gated; accept its terms on its page and set HF_TOKEN";
    let hash = file.hash().ok_or_else(|| client.name.error(gated))?;
    let is_whole = |path: &Path| path.metadata().is_ok_and(|about| about.len() == file.size_bytes);

    let _lock = cache.lock(hash)?;
    if is_whole(&cache.snapshot(commit).join(&file.path)) {
        return Ok(());
    }
    let blob = cache.blob(hash);
    if !is_whole(&blob) {
        let path = blob.with_extension("incomplete");
        let mut partial = Partial::open(&path, file)?;
        partial.complete(client, commit, progress)?;
        if partial.finish()? != hash {
            fs::remove_file(&path).map_err(Error::io(&path))?;
            return Err(client.name.error(format!("{} arrived damaged; try again", file.path)));
        }
        fs::rename(&path, &blob).map_err(Error::io(&blob))?;
    }
    cache.link(commit, &file.path, hash)
}

/// The beginning of a file on disk, and the hash of it.
struct Partial<'a> {
    path: &'a Path,
    remote: &'a RemoteFile,
    file: File,
    done_bytes: u64,
    hasher: Box<dyn DynDigest>,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, remote: &'a RemoteFile) -> Result<Self> {
        cache::create(path, |_| {
            let mut file =
                File::options().create(true).read(true).write(true).truncate(false).open(path)?;
            let (mut hasher, mut done_bytes) = (hasher(remote), 0);
            let mut buffer = vec![0; BUFFER_BYTES];
            while let count @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..count]);
                done_bytes += count as u64;
            }
            Ok(Self { path, remote, file, done_bytes, hasher })
        })
    }

    /// Downloads the rest. A broken connection is taken up again for as long as that gets further.
    fn complete(
        &mut self,
        client: &Client,
        commit: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let RemoteFile { path, size_bytes, .. } = self.remote;
        let url = client.url(&format!("{}/resolve/{commit}/{path}", client.name.repository));
        while self.done_bytes < *size_bytes {
            let before_bytes = self.done_bytes;
            let response = client.get(url.clone(), before_bytes)?;
            if header_text(&response, "content-type").is_some_and(|t| t.starts_with("text/html")) {
                let problem =
                    format!("an HTML page came instead of {path}; is a proxy in the way?");
                return Err(client.name.error(problem));
            }
            // A server that ignores the range sends what is already here once more.
            let ranged = response.status() == StatusCode::PARTIAL_CONTENT;
            let repeated_bytes = if ranged { 0 } else { before_bytes };
            let mut body = response.into_body().into_reader();
            if io::copy(&mut (&mut body).take(repeated_bytes), &mut io::sink()).is_ok() {
                self.append(body.take(size_bytes - before_bytes), progress)?;
            }
            if self.done_bytes == before_bytes {
                let problem = format!("{path} broke off at byte {before_bytes} of {size_bytes}");
                return Err(client.name.error(format!("{problem}; run again to resume")));
            }
        }
        Ok(())
    }

    /// Appends `body` until it ends or breaks off. Only a failure to write is an error.
    fn append(&mut self, mut body: impl Read, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let (file, total_bytes) = (self.remote.path.as_str(), self.remote.size_bytes);
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(count @ 1..) = body.read(&mut buffer) {
            self.file.write_all(&buffer[..count]).map_err(Error::io(self.path))?;
            self.hasher.update(&buffer[..count]);
            self.done_bytes += count as u64;
            progress(Progress { file, done_bytes: self.done_bytes, total_bytes });
        }
        Ok(())
    }

    /// Flushes the file to disk and returns its hash.
    fn finish(self) -> Result<String> {
        self.file.sync_all().map_err(Error::io(self.path))?;
        Ok(hex::encode(self.hasher.finalize()))
    }
}

/// Large files are named by their SHA-256, and the others by their id in Git.
fn hasher(file: &RemoteFile) -> Box<dyn DynDigest> {
    match file.lfs {
        Some(_) => Box::new(Sha256::new()),
        None => Box::new(Sha1::new_with_prefix(format!("blob {}\0", file.size_bytes))),
    }
}
