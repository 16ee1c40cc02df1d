//! A TCP proxy on loopback that records what passes through it, as someone on the network could.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

/// The bytes of each direction of each connection.
type Records = Arc<Mutex<Vec<Vec<u8>>>>;

pub struct Recorder {
    pub port: u16,
    records: Records,
}

impl Recorder {
    pub fn in_front_of(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let recorder = Self { port: listener.local_addr().unwrap().port(), records: Records::default() };
        let records = recorder.records.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(("127.0.0.1", target)).unwrap();
                forward_and_record(server.try_clone().unwrap(), client.try_clone().unwrap(), records.clone());
                forward_and_record(client, server, records.clone());
            }
        });
        recorder
    }

    pub fn count(&self, text: &str) -> usize {
        self.records.lock().unwrap().iter().map(|bytes| memchr::memmem::find_iter(bytes, text).count()).sum()
    }

    /// The text of each direction of each connection.
    pub fn texts(&self) -> Vec<String> {
        self.records.lock().unwrap().iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
    }

    pub fn has_seen(&self, text: &str) -> bool {
        self.records.lock().unwrap().iter().any(|bytes| memchr::memmem::find(bytes, text.as_bytes()).is_some())
    }
}

fn forward_and_record(mut from: TcpStream, mut to: TcpStream, records: Records) {
    to.set_nodelay(true).unwrap();
    let index = {
        let mut records = records.lock().unwrap();
        records.push(Vec::new());
        records.len() - 1
    };
    std::thread::spawn(move || {
        let mut buffer = [0; 1 << 14];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            records.lock().unwrap()[index].extend(&buffer[..length]);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        drop(to.shutdown(Shutdown::Both));
    });
}
