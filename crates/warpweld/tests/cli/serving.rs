//! `serve` and `chat`. OpenAI's client tests the protocol in full, in `tools/server`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::tiny::Tiny;
use crate::{Expect, warpweld};

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(model: &Path, flags: &str) -> Self {
        let mut command = warpweld(model, &format!("serve --port 0 {flags}"));
        let mut process =
            command.env_remove("WARPWELD_API_KEY").stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address =
            lines.find_map(|line| Some(line.strip_prefix("listening on http://")?.into()));
        Self { process, address: address.unwrap() }
    }

    fn chat(&self, body: &Value) -> Value {
        let (body, mut response) = (body.to_string(), String::new());
        let mut connection = TcpStream::connect(&self.address).unwrap();
        let head = format!("POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}", body.len());
        write!(connection, "{head}\r\n\r\n{body}").unwrap();
        connection.read_to_string(&mut response).unwrap();
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

#[test]
fn the_server_answers_as_run_does_and_again_from_its_cache() {
    let (tiny, text) = (Tiny::new("llama"), "a".repeat(70));
    let model = tiny.gguf();
    let expected = warpweld(&model, &format!("run --device cpu -p {text} -n 4 -s 1 --json")).json();
    let body = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 4, "seed": 1});
    for device in ["cpu", "sim"] {
        let server = Server::start(&model, &format!("--device {device}"));
        let [first, second] = [0, 64].map(|cached_tokens| {
            let answer = server.chat(&body);
            assert_eq!(answer["usage"]["prompt_tokens"], expected["prompt_tokens"], "{answer}");
            assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], cached_tokens);
            answer["choices"][0]["message"]["content"].clone()
        });
        assert_eq!(first, second);
        assert!(device == "sim" || first == expected["text"]);
    }
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let (tiny, taken) = (Tiny::new("llama"), TcpListener::bind("127.0.0.1:0").unwrap());
    let serve = |flags: &str| warpweld(&tiny.gguf(), &format!("serve --device cpu {flags}"));
    let port = taken.local_addr().unwrap().port().to_string();
    serve(&format!("--port {port}")).fails_naming(&[&port, "--port"]);
    serve("--port 0").env("WARPWELD_API_KEY", "").fails_naming(&["API key", "empty"]);
    serve("--port 0 -c 128 --cache-tokens 64").fails_naming(&["64", "128"]);
}

#[test]
fn a_draft_changes_no_answer() {
    let (tiny, other) = (Tiny::new("llama"), Tiny::new("qwen3"));
    let run = || warpweld(&tiny.gguf(), "run --device cpu --raw -p abcabcabcabc -n 80 -s 1 --json");
    let expected = run().json();
    for draft in ["ngram".into(), tiny.gguf(), other.gguf()] {
        assert_eq!(run().arg("--draft").arg(draft).json(), expected);
    }
}

#[test]
fn a_chat_remembers_until_it_is_cleared_and_survives_a_full_context() {
    let tiny = Tiny::new("llama");
    let model = tiny.gguf();
    let chat = |input: &str| {
        let path = tiny.file("input.txt", input);
        let mut command = warpweld(&model, "chat --device cpu -n 8 --temp 0");
        command.stdin(std::fs::File::open(path).unwrap()).printed()
    };
    let once = warpweld(&model, "run --device cpu -n 8 --temp 0").args(["-p", "a\nb"]).printed();
    assert_eq!(chat("\u{feff}a\\\r\nb\r\n/exit\nc\n"), once);
    assert_eq!(chat(&format!("a\\\nb\n/clear\n{}\na\\\nb", "c".repeat(300))), once.repeat(2));
    assert_ne!(chat("a\\\nb\na\\\nb\n"), once.repeat(2));
}
