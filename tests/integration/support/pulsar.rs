//! A real Pulsar broker, which asks for a token, and clients for it.

use std::process::Command;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use pulsar::producer::Message;
use pulsar::{Authentication, TokioExecutor};
use reqwest::Method;
use serde_json::Value;

use super::processes::{Process, launch};
use super::{block_on, free_port, run_with_input, tool_path, wait_until};

const SECRET: &str = "a key of at least thirty-two bytes";

pub struct Pulsar {
    pub port: u16,
    pub tls_port: u16,
    http_port: u16,
    pub token: String,
    pub process: Process,
}

pub fn token_signed_with(secret: &str) -> String {
    let claims = [r#"{"alg":"HS256"}"#, r#"{"sub":"admin"}"#].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let mut sign = Command::new(tool_path("postgres/bin/openssl"));
    let signature = run_with_input(sign.args(["dgst", "-sha256", "-binary", "-hmac", secret]), &claims).stdout;
    format!("{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

impl Pulsar {
    pub fn shared() -> &'static Self {
        static PULSAR: LazyLock<Pulsar> = LazyLock::new(Pulsar::start);
        &PULSAR
    }

    pub fn start() -> Self {
        let (ports, token) = ([(); 3].map(|()| free_port()), token_signed_with(SECRET));
        let arguments =
            [&ports.map(|port| port.to_string())[..], &[BASE64_STANDARD.encode(SECRET), token.clone()]].concat();
        let [port, http_port, tls_port] = ports;
        let pulsar = Pulsar { port, tls_port, http_port, token, process: launch("pulsar", &arguments) };
        pulsar.await_ready();
        pulsar
    }

    pub fn await_ready(&self) {
        let namespaces = || self.try_admin(Method::GET, "namespaces/public", "").unwrap_or_default();
        wait_until("Pulsar is up", || namespaces().contains("public/default"));
    }

    pub fn url(&self, topics: &str) -> String {
        format!("pulsar://token:{}@127.0.0.1:{}/{topics}", self.token, self.port)
    }

    fn try_admin(&self, method: Method, path: &str, body: &str) -> Result<String, String> {
        let url = format!("http://localhost:{}/admin/v2/{path}", self.http_port);
        let request =
            reqwest::Client::builder().no_proxy().build().unwrap().request(method, url).bearer_auth(&self.token);
        block_on(async {
            let sent = request.header("Content-Type", "application/json").body(body.to_owned()).send().await;
            let response = sent.map_err(|error| error.to_string())?;
            let (succeeded, text) = (response.status().is_success(), response.text().await.unwrap());
            if succeeded { Ok(text) } else { Err(text) }
        })
    }

    /// Calls the admin API. `path` starts with the name of a topic in the default namespace.
    #[track_caller]
    pub fn admin(&self, method: Method, path: &str, body: &str) -> Value {
        serde_json::from_str(&self.try_admin(method, &format!("persistent/public/default/{path}"), body).unwrap())
            .unwrap_or_default()
    }

    /// Creates a topic. If `partitions` is 0, the topic is not partitioned.
    pub fn create(&self, topic: &str, partitions: u32) {
        match partitions {
            0 => self.admin(Method::PUT, topic, ""),
            _ => self.admin(Method::PUT, &format!("{topic}/partitions"), &partitions.to_string()),
        };
    }

    /// Each message is a key and a value.
    pub fn send(&self, topic: &str, messages: impl IntoIterator<Item = (Option<String>, String)>) {
        let credentials = Authentication { name: "token".into(), data: self.token.clone().into() };
        block_on(async {
            let client = pulsar::Pulsar::builder(format!("pulsar://127.0.0.1:{}", self.port), TokioExecutor)
                .with_auth(credentials);
            let mut producer = client
                .with_outbound_channel_size(100_000)
                .build()
                .await
                .unwrap()
                .producer()
                .with_topic(topic)
                .build()
                .await
                .unwrap();
            let mut receipts = Vec::new();
            for (partition_key, value) in messages {
                receipts.push(
                    producer
                        .send_non_blocking(Message { payload: value.into(), partition_key, ..Message::default() })
                        .await
                        .unwrap(),
                );
            }
            futures::future::try_join_all(receipts).await.unwrap();
            producer.close().await.unwrap();
        });
    }
}
