//! Makes the output of `COPY` cheap for `tokio-postgres` to read.
//!
//! The server sends each row as one message, and the driver reads at most 8 KiB at a time. Its work for each message
//! and for each read costs as much as decoding the rows. So the socket reads ahead, and joins consecutive `CopyData`
//! messages into one. All other messages reach the driver unchanged.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};

const COPY_DATA: u8 = b'd';
/// A message starts with its tag, and with a length that includes itself but not the tag.
const HEADER_BYTES: usize = 5;
const READ_AHEAD_BYTES: usize = 128 * 1024;
/// If a copy has to wait for the server after fewer bytes than this, the thread sleeps to let packets accumulate.
/// Otherwise it would be woken for each packet. A copy that gets more at a time is never slowed down.
const MIN_BYTES_PER_WAKE_UP: usize = 64 * 1024;
const PACKET_BATCHING_PAUSE: Duration = Duration::from_millis(1);

pub struct CopyBatching {
    buffer: Vec<u8>,
    /// The part of `buffer` that has not been passed on yet.
    unread: Range<usize>,
    /// How many bytes remain of a message that is passed on unchanged.
    rest_of_message: usize,
    /// The size of all `CopyData` messages since the last message of another kind.
    copied_bytes: usize,
    bytes_since_wake_up: usize,
}

/// The tag and the whole size of the message at the start of `bytes`, if its header is complete.
fn parse_header(bytes: &[u8]) -> Option<(u8, usize)> {
    let [tag, length @ ..] = *bytes.first_chunk::<HEADER_BYTES>()?;
    Some((tag, (u32::from_be_bytes(length) as usize).saturating_add(1)))
}

impl CopyBatching {
    pub fn new() -> Self {
        let buffer = vec![0; READ_AHEAD_BYTES];
        Self { buffer, unread: 0..0, rest_of_message: 0, copied_bytes: 0, bytes_since_wake_up: 0 }
    }

    /// Like [`AsyncRead::poll_read`] on `transport`, which must be at the start of a message in the first call.
    pub fn poll_read(
        &mut self,
        transport: &mut (impl AsyncRead + Unpin),
        context: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let room = out.remaining();
        loop {
            self.pass_on(out);
            if out.remaining() < room || room == 0 {
                return Poll::Ready(Ok(()));
            }
            // At most a part of a header is left.
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let mut free = ReadBuf::new(&mut self.buffer[self.unread.end..]);
            if Pin::new(&mut *transport).poll_read(context, &mut free)?.is_pending() {
                let received = std::mem::take(&mut self.bytes_since_wake_up);
                if self.copied_bytes > READ_AHEAD_BYTES && (1..MIN_BYTES_PER_WAKE_UP).contains(&received) {
                    std::thread::sleep(PACKET_BATCHING_PAUSE);
                }
                return Poll::Pending;
            }
            let received = free.filled().len();
            if received == 0 {
                return Poll::Ready(Ok(()));
            }
            self.unread.end += received;
            self.bytes_since_wake_up = self.bytes_since_wake_up.saturating_add(received);
        }
    }

    /// Moves as much of the buffer to `out` as it can.
    fn pass_on(&mut self, out: &mut ReadBuf) {
        while out.remaining() > 0 && !self.unread.is_empty() {
            let unread = &self.buffer[self.unread.clone()];
            if self.rest_of_message > 0 {
                let count = self.rest_of_message.min(unread.len()).min(out.remaining());
                out.put_slice(&unread[..count]);
                self.rest_of_message -= count;
                self.unread.start += count;
                continue;
            }
            let Some((tag, size)) = parse_header(unread) else { return };
            let joined = join_copy_data(unread, out);
            self.unread.start += joined;
            if joined == 0 {
                self.rest_of_message = size;
            }
            self.copied_bytes = if tag == COPY_DATA { self.copied_bytes.saturating_add(joined.max(size)) } else { 0 };
        }
    }
}

/// Writes the whole `CopyData` messages at the start of `messages` as one message, as far as they fit. Returns how many
/// bytes of `messages` it has used.
fn join_copy_data(messages: &[u8], out: &mut ReadBuf) -> usize {
    let (start, mut used) = (out.filled().len(), 0);
    while let Some((COPY_DATA, size @ HEADER_BYTES..)) = parse_header(&messages[used..])
        && let Some(message) = messages[used..].get(..size).filter(|_| size <= out.remaining())
    {
        out.put_slice(if used == 0 { message } else { &message[HEADER_BYTES..] });
        used += size;
    }
    if used > 0 {
        let length = (out.filled().len() - start - 1) as u32;
        out.filled_mut()[start + 1..start + HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    }
    used
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn rows_are_joined_but_never_split_however_the_bytes_arrive() {
        let mut random = StdRng::seed_from_u64(1);
        let sent = Vec::from_iter((0..400).map(|nth| {
            let length = if nth == 200 { 2 * READ_AHEAD_BYTES } else { random.random_range(1..90) };
            (if random.random_bool(0.9) { COPY_DATA } else { b'N' }, vec![nth as u8; length])
        }));
        let framed = |(tag, body): &(u8, Vec<u8>)| [&[*tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
        let bytes = Vec::from_iter(sent.iter().flat_map(framed));
        for (packet_bytes, room) in [(3, 8192), (1000, 7), (777, 300), (bytes.len(), 8192)] {
            let (mut server, mut transport) = tokio::io::duplex(packet_bytes);
            let (mut batching, mut received, mut space) = (CopyBatching::new(), Vec::new(), vec![0; room]);
            let send = async {
                server.write_all(&bytes).await.unwrap();
                server.shutdown().await.unwrap();
            };
            let receive = async {
                loop {
                    let mut out = ReadBuf::new(&mut space);
                    // The test need not wait for the pauses.
                    poll_fn(|context| {
                        batching.copied_bytes = 0;
                        batching.poll_read(&mut transport, context, &mut out)
                    })
                    .await
                    .unwrap();
                    if out.filled().is_empty() {
                        break;
                    }
                    received.extend_from_slice(out.filled());
                }
            };
            tokio::join!(send, receive);

            let (mut rest, mut expected, mut messages) = (&received[..], sent.iter(), 0);
            while let Some((tag, size)) = parse_header(rest) {
                let mut body = &rest.split_off(..size).unwrap()[HEADER_BYTES..];
                while !body.is_empty() {
                    let (sent_tag, sent_body) = expected.next().unwrap();
                    body = body.strip_prefix(&sent_body[..]).unwrap();
                    assert!(tag == *sent_tag && (tag == COPY_DATA || body.is_empty()));
                }
                messages += 1;
            }
            assert!(rest.is_empty() && expected.next().is_none());
            assert!(packet_bytes < bytes.len() || messages < sent.len() / 3, "{messages}");
        }
    }
}
