//! A stand-in for a schema registry, and Confluent's real serializers, which register their schemas in it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{Kafka, output_of, project_path, tool_path};

pub struct SchemaRegistry {
    server: Child,
    port: u16,
}

/// The keys and the values of one batch of messages.
pub struct Serialized {
    topic: String,
    pub messages: Vec<[Option<Vec<u8>>; 2]>,
}

fn python(script: &str) -> Command {
    let mut command = Command::new(tool_path("serializers/bin/python"));
    command.arg(project_path(script)).env("NO_PROXY", "127.0.0.1");
    command
}

impl SchemaRegistry {
    pub fn start() -> Self {
        let mut command = python("tests/servers/schema_registry.py");
        let (mut server, mut line) =
            (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(server.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { server, port: line.trim().parse().unwrap() }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The URL of a topic of the shared broker, with this registry.
    pub fn source(&self, topic: &str) -> String {
        Kafka::shared().url(&format!("{topic}?schema.registry.url={}", self.url()))
    }

    /// Serializes batches, in the format that `serialize.py` describes.
    pub fn serialize(&self, batches: &[Value]) -> Vec<Serialized> {
        let input = String::from_iter(batches.iter().map(|batch| format!("{batch}\n")));
        let output = output_of(python("tests/producers/serialize.py").arg(self.url()), &input);
        let decode = |pair: [Option<String>; 2]| pair.map(|part| Some(BASE64_STANDARD.decode(part?).unwrap()));
        let serialized = |(batch, line): (&Value, &str)| Serialized {
            topic: batch["topic"].as_str().unwrap().to_owned(),
            messages: serde_json::from_str::<Vec<_>>(line).unwrap().into_iter().map(decode).collect(),
        };
        batches.iter().zip(output.lines()).map(serialized).collect()
    }

    /// Reads Avro keys or values with Confluent's deserializer. A value that JSON has no type for becomes its text.
    pub fn deserialize(&self, messages: &[&[u8]]) -> Vec<Value> {
        let input = String::from_iter(messages.iter().map(|message| BASE64_STANDARD.encode(message) + "\n"));
        let output = output_of(python("tests/readers/deserialize.py").arg(self.url()), &input);
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Makes the next `count` reads of a schema fail with this HTTP status.
    pub fn fail(&self, status: u16, count: usize) {
        self.request("POST /fault", &json!({"status": status, "count": count}).to_string());
    }

    /// How many times a schema has been asked for.
    pub fn reads(&self) -> u64 {
        self.request("GET /reads", "")["reads"].as_u64().unwrap()
    }

    /// Sends a request such as `GET /schemas/ids/1`, and returns the answer's JSON.
    pub fn request(&self, line: &str, body: &str) -> Value {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), String::new());
        write!(stream, "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}

impl Drop for SchemaRegistry {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

impl Serialized {
    /// Sends the messages to their topic on the shared broker.
    pub fn send(&self) {
        let sender = Kafka::shared().sender();
        for [key, value] in &self.messages {
            sender.send(&self.topic, None, key.as_deref(), value.as_deref());
        }
        sender.flush();
    }
}
