//! A TCP proxy on loopback whose connections can be cut or go silent.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const SLOW_DOWN: &str = "<Error><Code>SlowDown</Code></Error>";

pub struct Proxy {
    pub port: u16,
    target: Arc<AtomicU16>,
    state: Arc<Mutex<State>>,
}

enum State {
    Open { sockets: Vec<TcpStream>, is_silent: Arc<AtomicBool> },
    Cut,
    Throttling,
}

impl State {
    fn open() -> Self {
        Self::Open { sockets: Vec::new(), is_silent: Arc::default() }
    }
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(State::open())));
        let (port, shared) = (listener.local_addr().unwrap().port(), state.clone());
        let target = Arc::new(AtomicU16::new(target));
        let current_target = target.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let target = current_target.load(Ordering::Relaxed);
                match &mut *shared.lock().unwrap() {
                    State::Open { sockets, is_silent } => {
                        let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                        let copy = |socket: &TcpStream| socket.try_clone().unwrap();
                        sockets.extend([copy(&client), copy(&server)]);
                        forward(copy(&client), copy(&server), Vec::new(), is_silent.clone());
                        let addresses =
                            advertised_addresses(target).into_iter().zip(advertised_addresses(port)).collect();
                        forward(server, client, addresses, is_silent.clone());
                    }
                    State::Cut => {}
                    State::Throttling => drop(std::thread::spawn(move || ask_to_slow_down(client))),
                }
            }
        });
        Self { port, target, state }
    }

    /// Forwards new connections to another port, as an address does that is moved in a failover.
    pub fn lead_to(&self, target: u16) {
        self.target.store(target, Ordering::Relaxed);
    }

    /// Closes all connections, and drops new ones until `restore` is called. Returns how many connections there had been.
    pub fn cut(&self) -> usize {
        self.close_all(State::Cut)
    }

    /// Closes all connections, and answers new ones with S3's `SlowDown` error until `restore` is called.
    pub fn throttle(&self) {
        self.close_all(State::Throttling);
    }

    /// Keeps the existing connections open, but stops forwarding their data. New connections work.
    pub fn silence(&self) {
        let State::Open { is_silent, .. } = &mut *self.state.lock().unwrap() else { panic!("it is not open") };
        std::mem::take(is_silent).store(true, Ordering::Relaxed);
    }

    pub fn restore(&self) {
        *self.state.lock().unwrap() = State::open();
    }

    fn close_all(&self, next: State) -> usize {
        let State::Open { sockets, .. } = std::mem::replace(&mut *self.state.lock().unwrap(), next) else { return 0 };
        sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        sockets.len() / 2
    }
}

fn ask_to_slow_down(mut client: TcpStream) -> std::io::Result<()> {
    // Closing a socket with unread input could discard the answer.
    client.set_read_timeout(Some(Duration::from_millis(50)))?;
    drop(client.read_to_end(&mut Vec::new()));
    write!(
        client,
        "HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{SLOW_DOWN}",
        SLOW_DOWN.len()
    )
}

/// The forms in which Kafka and Pulsar advertise their own address to clients. The proxy replaces them with its
/// address, or else the clients would bypass it.
fn advertised_addresses(port: u16) -> [Vec<u8>; 2] {
    [[&b"127.0.0.1"[..], &i32::from(port).to_be_bytes()].concat(), format!("pulsar://localhost:{port}").into()]
}

fn forward(mut from: TcpStream, mut to: TcpStream, replacements: Vec<(Vec<u8>, Vec<u8>)>, is_silent: Arc<AtomicBool>) {
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            for (old, new) in &replacements {
                while let Some(start) = memchr::memmem::find(&buffer[..length], old) {
                    buffer[start..start + old.len()].copy_from_slice(new);
                }
            }
            if !is_silent.load(Ordering::Relaxed) && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !is_silent.load(Ordering::Relaxed) {
            drop(to.shutdown(Shutdown::Both));
        }
    });
}
