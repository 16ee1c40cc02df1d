//! Requests pages from inlet's HTTP server, either with a plain HTTP client or with a browser.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use reqwest::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{block_on, tool_path, wait_until};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe";

pub fn fetch(url: &str, token: &str) -> (u16, String) {
    block_on(async {
        let response = Client::builder().no_proxy().build().unwrap().get(url).bearer_auth(token).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    })
}

/// Returns the value of one series of the pipeline's metrics at `url`. `labels` are those after `pipeline`, each with
/// a comma before it.
pub fn metric(url: &str, name: &str, labels: &str) -> Option<f64> {
    let (text, start) = (fetch(&format!("{url}/metrics"), "").1, format!("inlet_{name}{{pipeline=\""));
    text.lines().find_map(|line| {
        let (_pipeline, rest) = line.strip_prefix(&start)?.split_once('"')?;
        rest.strip_prefix(labels)?.strip_prefix("} ")?.parse().ok()
    })
}

/// Loads the page in headless Chromium, and returns its HTML once it shows a status or a notice.
pub fn render(url: &str) -> String {
    let mut browser = Browser::open(url);
    browser.wait_for("document.querySelector('header, #notice:not([hidden])')");
    browser.evaluate("document.documentElement.outerHTML").as_str().unwrap().to_owned()
}

/// One page in headless Chromium, which is driven over the DevTools protocol.
pub struct Browser {
    chromium: Child,
    answers: BufReader<ChildStdout>,
    last_request: u64,
    /// The DevTools session of the page.
    session: Option<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        // Chromium reads requests from file descriptor 3, and writes its answers to 4.
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#]);
        command.arg(tool_path("chromium/usr/lib/chromium/chromium")).args(CHROMIUM_FLAGS.split_whitespace());
        command.env("LD_LIBRARY_PATH", tool_path("chromium/libraries"));
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        if profile.path().metadata().unwrap().uid() == 0 {
            // Chromium does not start as root without this flag.
            command.arg("--no-sandbox");
        }
        command.arg(format!("--user-data-dir={}", profile.path().display())).arg("about:blank");
        let mut chromium = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(chromium.stdout.take().unwrap());
        let mut browser = Self { chromium, answers, last_request: 0, session: None, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = Some(attached["sessionId"].take());
        browser.go_to(url);
        browser
    }

    /// Loads a page afresh, even if only the fragment of its address is new.
    pub fn go_to(&mut self, url: &str) {
        for url in ["about:blank", url] {
            self.call("Page.navigate", json!({"url": url}));
        }
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_request += 1;
        let mut request = json!({"id": self.last_request, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.chromium.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            self.answers.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "Chromium has ended");
            let mut answer: Value = serde_json::from_slice(&message).unwrap();
            if answer["id"] == self.last_request {
                assert!(answer["error"].is_null(), "{request}: {answer}");
                return answer["result"].take();
            }
        }
    }

    /// Returns the value of a JavaScript expression in the page.
    #[track_caller]
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let mut outcome = self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}));
        assert!(outcome["exceptionDetails"].is_null(), "{expression}: {outcome}");
        outcome["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_for(&mut self, condition: &str) {
        wait_until(condition, || self.evaluate(&format!("Boolean({condition})")) == true);
    }

    /// The text of each visible element that matches a CSS selector, with single spaces for all white space.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let visible = format!("[...document.querySelectorAll({})].filter(e => e.checkVisibility())", json!(selector));
        serde_json::from_value(self.evaluate(&format!(r"{visible}.map(e => e.innerText.trim().replace(/\s+/g, ' '))")))
            .unwrap()
    }

    /// Waits until the visible elements that match `selector` have this text among theirs.
    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, text: &str) {
        wait_until(&format!("`{selector}` says `{text}`"), || self.texts(selector).join("\n").contains(text));
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector({}).click()", json!(selector)));
    }

    /// Types into the element that has the focus.
    pub fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({"text": text}));
    }

    pub fn set_width(&mut self, width: u32) {
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }
}

impl Drop for Browser {
    /// Chromium ends, with all of its processes, when its input is closed.
    fn drop(&mut self) {
        self.chromium.wait().unwrap();
    }
}
