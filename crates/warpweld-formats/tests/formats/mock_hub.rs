//! A Hub with one repository, on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha2::Digest;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Debug, Clone)]
pub struct Request {
    pub path: String,
    pub authorization: Option<String>,
    pub start_bytes: usize,
}

pub struct Reply {
    pub status: u16,
    pub header: Option<String>,
    pub body: Vec<u8>,
    /// The connection breaks after this much of the body.
    pub cut_bytes: usize,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, header: None, body: body.into(), cut_bytes: usize::MAX }
    }

    pub fn with_header(self, header: impl Into<String>) -> Self {
        Self { header: Some(header.into()), ..self }
    }
}

pub struct MockHub {
    pub endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl MockHub {
    /// Serves `files` as `owner/name`. `tamper` is given each correct reply, and may spoil it.
    pub fn serve(
        files: &[(&str, &[u8])],
        mut tamper: impl FnMut(&Request, Reply) -> Reply + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let files: Vec<_> =
            files.iter().map(|&(path, bytes)| (path.into(), bytes.into())).collect();
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let log = requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let request = receive(&stream);
                log.lock().unwrap().push(request.clone());
                send(&stream, &tamper(&request, answer(&files, &request)));
            }
        });
        Self { endpoint, requests }
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// The files asked for since the last call, and from which byte.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        let download = |request: Request| Some((request.file()?.into(), request.start_bytes));
        self.requests().into_iter().filter_map(download).collect()
    }
}

impl Request {
    /// The file asked for, unless this is a call to the API.
    pub fn file(&self) -> Option<&str> {
        self.path.strip_prefix(&format!("/owner/name/resolve/{COMMIT}/"))
    }
}

/// The tree comes one entry a page, so that every test follows the links between pages.
fn answer(files: &[(String, Vec<u8>)], request: &Request) -> Reply {
    let tree = format!("/api/models/owner/name/tree/{COMMIT}?recursive=true");
    if request.path == "/api/models/owner/name/revision/main" {
        Reply::new(200, json!({ "sha": COMMIT }).to_string())
    } else if let Some(query) = request.path.strip_prefix(&tree) {
        let page = query.trim_start_matches("&cursor=").parse().unwrap_or(0);
        let reply = Reply::new(200, json!([entry(&files[page])]).to_string());
        let link = format!("Link: <{tree}&cursor={}>; rel=\"next\"", page + 1);
        if page + 1 < files.len() { reply.with_header(link) } else { reply }
    } else if let Some((_, bytes)) = files.iter().find(|(path, _)| request.file() == Some(path)) {
        Reply::new(if request.start_bytes > 0 { 206 } else { 200 }, &bytes[request.start_bytes..])
    } else {
        Reply::new(404, "")
    }
}

/// JSON files are in Git and the others in LFS.
fn entry((path, bytes): &(String, Vec<u8>)) -> Value {
    let git_id = sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat());
    let lfs = (!path.ends_with(".json")).then(|| json!({ "oid": sha256(bytes) }));
    json!({ "type": "file", "path": path, "size": bytes.len(), "oid": hex::encode(git_id), "lfs": lfs })
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(sha2::Sha256::digest(bytes))
}

fn receive(stream: &TcpStream) -> Request {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Request {
        path: lines[0].split(' ').nth(1).unwrap().into(),
        authorization: header("authorization: ").map(Into::into),
        start_bytes: header("range: bytes=")
            .map_or(0, |r| r.trim_end_matches('-').parse().unwrap()),
    }
}

fn send(mut stream: &TcpStream, Reply { status, header, body, cut_bytes }: &Reply) {
    let header = header.as_ref().map_or(String::new(), |header| format!("{header}\r\n"));
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{header}\r\n"
    );
    // The client may hang up first, when it has seen enough.
    let _ = stream.write_all(&[head.as_bytes(), &body[..length.min(*cut_bytes)]].concat());
}
