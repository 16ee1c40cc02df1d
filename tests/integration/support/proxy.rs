//! A TCP proxy on loopback whose connections can be cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Proxy {
    pub port: u16,
    /// `None` while it lets nobody through.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let (listener, open) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Some(Vec::new()))));
        let (port, shared) = (listener.local_addr().unwrap().port(), open.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(open) = &mut *shared.lock().unwrap() else { continue };
                let server = TcpStream::connect(("127.0.0.1", target)).unwrap();
                let copy = |socket: &TcpStream| socket.try_clone().unwrap();
                open.extend([copy(&client), copy(&server)]);
                pump(copy(&client), copy(&server), Vec::new());
                pump(server, client, spellings(target).into_iter().zip(spellings(port)).collect());
            }
        });
        Self { port, open }
    }

    /// Returns how many connections there had been.
    pub fn cut(&self) -> usize {
        let sockets = self.open.lock().unwrap().take().unwrap();
        sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        sockets.len() / 2
    }

    pub fn mend(&self) {
        *self.open.lock().unwrap() = Some(Vec::new());
    }
}

/// Kafka and Pulsar tell clients their own addresses, in these forms, which would lead past the proxy.
fn spellings(port: u16) -> [Vec<u8>; 2] {
    [[&b"127.0.0.1"[..], &i32::from(port).to_be_bytes()].concat(), format!("pulsar://localhost:{port}").into()]
}

fn pump(mut from: TcpStream, mut to: TcpStream, replacements: Vec<(Vec<u8>, Vec<u8>)>) {
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            for (old, new) in &replacements {
                while let Some(start) = memchr::memmem::find(&buffer[..length], old) {
                    buffer[start..start + old.len()].copy_from_slice(new);
                }
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        drop(to.shutdown(Shutdown::Both));
    });
}
