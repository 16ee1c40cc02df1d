//! Reader processes that are reused from test to test, because starting one costs more than its work.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;

struct ReaderProcess {
    child: Child,
    answers: BufReader<ChildStdout>,
    log: File,
}

/// The idle processes of one program. Each exits when its stdin closes, which happens when the test process ends.
pub struct ReaderPool(Mutex<Vec<ReaderProcess>>);

impl ReaderPool {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Sends the requests to an idle process, or to a new one, and returns the answers. Both are lines in the format
    /// that `tests/readers/answers.py` describes.
    #[track_caller]
    pub fn run_requests(&self, command: impl FnOnce() -> Command, warehouse: &str, requests: &str) -> String {
        let idle = self.0.lock().unwrap().pop();
        let (mut resident, mut answers) = (idle.unwrap_or_else(|| ReaderProcess::start(command())), String::new());
        for request in requests.lines() {
            let is_answered = writeln!(resident.child.stdin.as_ref().unwrap(), "{warehouse}\n{request}").is_ok()
                && resident.answers.read_line(&mut answers).unwrap() > 0;
            assert!(is_answered, "cannot read {request}: {}", resident.log());
        }
        self.0.lock().unwrap().push(resident);
        answers
    }
}

impl ReaderProcess {
    fn start(mut command: Command) -> Self {
        let log = tempfile::tempfile().unwrap();
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone().unwrap()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child, log }
    }

    fn log(&mut self) -> String {
        self.log.rewind().unwrap();
        std::io::read_to_string(&self.log).unwrap()
    }
}
