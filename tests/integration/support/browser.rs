//! Requests pages from inlet's HTTP server, either with a plain HTTP client or with a browser.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use reqwest::Client;

use super::{block_on, output_of, tool_path};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --no-proxy-server";

pub fn fetch(url: &str, token: &str) -> (u16, String) {
    block_on(async {
        let response = Client::builder().no_proxy().build().unwrap().get(url).bearer_auth(token).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    })
}

/// Loads the page in headless Chromium, and returns its HTML after its script has run.
pub fn render(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new(tool_path("chromium/usr/lib/chromium/chromium"));
    chromium.env("LD_LIBRARY_PATH", tool_path("chromium/libraries")).args(CHROMIUM_FLAGS.split_whitespace());
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    if profile.path().metadata().unwrap().uid() == 0 {
        // Chromium does not start as root without this flag.
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    output_of(chromium.args(["--virtual-time-budget=1500", "--dump-dom", url]), "")
}
