//! The `warpweld` command, run as a user would on tiny models that the tests write.

mod errors;
mod measuring;
mod models;
mod running;
mod serving;
mod tiny;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// The command with the given words, and `model` after the first. It cannot reach the network.
fn warpweld(model: &Path, words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(env!("CARGO_BIN_EXE_warpweld"));
    command.args(words.next()).arg(model).args(words);
    command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", model.with_file_name("hub"));
    command
}

/// Ways to run a command that say how it must end.
trait Expect {
    /// Runs it, and checks its exit status.
    fn exits(&mut self, status: i32) -> Output;

    fn printed(&mut self) -> Vec<u8> {
        self.exits(0).stdout
    }

    fn json(&mut self) -> Value {
        serde_json::from_slice(&self.printed()).unwrap()
    }

    fn floats(&mut self) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&self.printed())
    }

    /// Checks that it prints no result, and one error line that holds each of `causes`.
    fn fails_naming(&mut self, causes: &[&str]) {
        let Output { stdout, stderr, .. } = self.exits(1);
        let stderr = String::from_utf8(stderr).unwrap();
        let lines: Vec<_> = stderr.lines().filter(|line| !line.starts_with("warning: ")).collect();
        assert!(
            stdout.is_empty() && lines.len() == 1 && lines[0].starts_with("error: "),
            "{stderr}"
        );
        assert!(causes.iter().all(|cause| lines[0].contains(cause)), "no {causes:?} in {stderr}");
    }
}

impl Expect for Command {
    fn exits(&mut self, status: i32) -> Output {
        let output = self.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{self:?}\n{stderr}");
        output
    }
}
