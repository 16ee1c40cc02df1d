//! Joins the chunks of one partition's chunked messages. Other messages, and their chunks, may lie between them.
//!
//! A message takes effect at its last chunk. A checkpoint lists the messages that are incomplete, and the subscription
//! is not acknowledged past their first chunks. After a restart, the partition is read again from there, and only the
//! chunks of the listed messages are kept until the checkpoint's position is reached.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use pulsar::Payload;

use super::cursor::{EntryId, IncompleteMessage};
use crate::connector::Limits;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::events::InternalEvent;

/// How long the next chunk of a message may take. A producer that fails leaves its message incomplete for ever.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_INCOMPLETE_MESSAGES: usize = 500;

pub struct Chunk<'a> {
    pub id: EntryId,
    pub payload: &'a Payload,
    /// When the chunk was read, or `None` if an earlier run has already read it.
    pub first_read_at: Option<Millis>,
}

pub struct Chunks {
    topic: String,
    partition: i32,
    /// In the order of their first chunks.
    messages: Vec<PendingMessage>,
}

struct PendingMessage {
    saved: IncompleteMessage,
    /// It is `None` for a message from the checkpoint, until its first chunk has been read again.
    content: Option<Content>,
}

struct Content {
    /// The id that the producer has given to all chunks of the message.
    uuid: String,
    next_chunk: i32,
    missing_bytes: usize,
    buffer: Buffer,
}

enum Buffer {
    Memory(Vec<u8>),
    /// A temporary file without a name, which disappears with the process.
    File(File),
}

impl Buffer {
    fn new(bytes: usize, free_memory: usize) -> io::Result<Self> {
        if bytes <= free_memory {
            Ok(Self::Memory(Vec::with_capacity(bytes)))
        } else {
            tempfile::tempfile().map(Self::File)
        }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(buffer) => buffer.write_all(bytes),
            Self::File(file) => file.write_all(bytes),
        }
    }

    fn into_bytes(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Memory(bytes) => Ok(bytes),
            Self::File(mut file) => {
                let mut bytes = Vec::new();
                file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
                Ok(bytes)
            }
        }
    }
}

fn temporary_file_error(error: io::Error) -> Error {
    Error::setup(format!("cannot keep its chunks in {}: {error}", std::env::temp_dir().display()))
        .help("set TMPDIR to a folder with room, or raise --memory")
}

pub fn is_chunk(payload: &Payload) -> bool {
    payload.metadata.num_chunks_from_msg() > 1
}

impl Chunks {
    pub fn new(topic: &str, partition: i32, incomplete: &[IncompleteMessage]) -> Self {
        let messages = incomplete.iter().map(|&saved| PendingMessage { saved, content: None }).collect();
        Self { topic: topic.to_owned(), partition, messages }
    }

    pub fn incomplete(&self) -> Vec<IncompleteMessage> {
        self.messages.iter().map(|message| message.saved).collect()
    }

    /// The earliest entry that a restart would have to read again.
    pub fn first_needed(&self) -> Option<EntryId> {
        self.messages.first().map(|message| message.saved.first_chunk)
    }

    pub fn memory_bytes(&self) -> usize {
        let bytes_of =
            |content: &Content| if let Buffer::Memory(bytes) = &content.buffer { bytes.capacity() } else { 0 };
        self.messages.iter().filter_map(|message| message.content.as_ref()).map(bytes_of).sum()
    }

    /// Adds a chunk, and returns the message's payload if that is now complete. A message that is larger than
    /// `free_memory` waits in a file. An error of the kind `Data` comes only once for a message.
    pub fn add(&mut self, chunk: &Chunk<'_>, free_memory: usize, limits: Limits) -> Result<Option<Vec<u8>>> {
        let (metadata, data) = (&chunk.payload.metadata, &chunk.payload.data);
        let (number, total_bytes) = (metadata.chunk_id(), metadata.total_chunk_msg_size().max(0) as usize);
        let ends_message = chunk.first_read_at.is_some() && number == metadata.num_chunks_from_msg().saturating_sub(1);
        if let Err(error) = limits.check_message(total_bytes) {
            return if ends_message { Err(error) } else { Ok(None) };
        }
        if number == 0 {
            self.start_message(chunk, total_bytes, free_memory)?;
        }
        let found = self.messages.iter_mut().enumerate().find_map(|(index, PendingMessage { saved, content })| {
            Some((index, saved, content.as_mut().filter(|content| content.uuid == metadata.uuid())?))
        });
        let Some((index, saved, content)) = found else {
            if ends_message {
                self.report_skipped(chunk.id, "it repeats a message, or inlet has not read its first chunk");
            }
            return Ok(None);
        };
        // A producer that has lost its connection sends some chunks again.
        if number < content.next_chunk {
            return Ok(None);
        }
        if number > content.next_chunk {
            self.skip(index, "one of its chunks is missing");
            return Ok(None);
        }
        let missing_bytes = content.missing_bytes.checked_sub(data.len());
        let Some(missing_bytes) = missing_bytes.filter(|&missing| missing == 0 || !ends_message) else {
            self.messages.remove(index);
            return Err(Error::data("its chunks do not add up to its size"));
        };
        content.buffer.append(data).map_err(temporary_file_error)?;
        content.missing_bytes = missing_bytes;
        content.next_chunk = number.saturating_add(1);
        saved.read_at = chunk.first_read_at.unwrap_or(saved.read_at);
        if !ends_message {
            return Ok(None);
        }
        let content = self.messages.remove(index).content;
        content.map(|content| content.buffer.into_bytes()).transpose().map_err(temporary_file_error)
    }

    fn start_message(&mut self, chunk: &Chunk<'_>, total_bytes: usize, free_memory: usize) -> Result<()> {
        let uuid = chunk.payload.metadata.uuid();
        if let Some(read_at) = chunk.first_read_at {
            // The producer may be sending the message again from its start.
            self.messages.retain(|message| message.content.as_ref().is_none_or(|content| content.uuid != uuid));
            if self.messages.len() >= MAX_INCOMPLETE_MESSAGES {
                self.skip(0, &format!("{MAX_INCOMPLETE_MESSAGES} later messages are incomplete too"));
            }
            let saved = IncompleteMessage { first_chunk: chunk.id, read_at };
            self.messages.push(PendingMessage { saved, content: None });
        }
        let is_waiting = |message: &PendingMessage| message.saved.first_chunk == chunk.id && message.content.is_none();
        if let Some(message) = self.messages.iter_mut().find(|message| is_waiting(message)) {
            let buffer = Buffer::new(total_bytes, free_memory).map_err(temporary_file_error)?;
            message.content =
                Some(Content { uuid: uuid.to_owned(), next_chunk: 0, missing_bytes: total_bytes, buffer });
        }
        Ok(())
    }

    /// Gives up the messages whose next chunk is overdue. All entries that were published up to `time` have been read.
    pub fn skip_overdue(&mut self, time: Millis) {
        while let Some(index) =
            self.messages.iter().position(|message| message.saved.read_at.plus(CHUNK_TIMEOUT) < time)
        {
            self.skip(
                index,
                &format!("its producer has sent no chunk for {}", humantime::format_duration(CHUNK_TIMEOUT)),
            );
        }
    }

    /// Forgets all messages, after entries have been lost.
    pub fn clear(&mut self) {
        self.messages.clear();
    }

    fn skip(&mut self, index: usize, reason: &str) {
        let message = self.messages.remove(index);
        self.report_skipped(message.saved.first_chunk, reason);
    }

    fn report_skipped(&self, entry: EntryId, reason: &str) {
        let (topic, partition) = (self.topic.clone(), self.partition);
        InternalEvent::ChunksSkipped { topic, partition, entry: entry.to_string(), reason: reason.into() }.emit();
    }
}

#[cfg(test)]
mod tests {
    use pulsar::message::proto::MessageMetadata;

    use super::*;

    /// Each chunk is one byte of its message's text, which is also the message's id.
    const LOG: [(&str, i32); 14] = [
        ("abc", 0),
        ("de", 0),
        ("abc", 1),
        ("abandoned", 0),
        ("abc", 1),
        ("de", 1),
        ("fgh", 0),
        ("fgh", 1),
        ("abc", 2),
        ("abc", 2),
        ("fgh", 0),
        ("fgh", 1),
        ("begun before", 11),
        ("fgh", 2),
    ];

    fn add(chunks: &mut Chunks, entry: usize, is_new: bool, free_memory: usize) -> Option<String> {
        let (text, number) = LOG[entry];
        let size = Some(text.len() as i32);
        let metadata = MessageMetadata {
            uuid: Some(text.into()),
            chunk_id: Some(number),
            num_chunks_from_msg: size,
            total_chunk_msg_size: size,
            ..Default::default()
        };
        let payload = Payload { metadata, data: vec![text.as_bytes()[number as usize]] };
        let id = EntryId { ledger: 1, entry: entry as i64 };
        let chunk = Chunk { id, payload: &payload, first_read_at: is_new.then_some(Millis(0)) };
        chunks.add(&chunk, free_memory, Limits::default()).unwrap().map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn each_message_is_joined_once_wherever_a_restart_falls() {
        for (checkpoint, free_memory) in (0..=LOG.len()).flat_map(|entry| [(entry, 0), (entry, 100)]) {
            let mut before = Chunks::new("t", 0, &[]);
            let mut joined =
                Vec::from_iter((0..checkpoint).filter_map(|entry| add(&mut before, entry, true, free_memory)));
            assert!(before.memory_bytes() <= free_memory);
            let mut after = Chunks::new("t", 0, &before.incomplete());
            joined.extend((0..LOG.len()).filter_map(|entry| add(&mut after, entry, entry >= checkpoint, free_memory)));
            assert_eq!(joined, ["de", "abc", "fgh"], "with a checkpoint before entry {checkpoint}");

            after.skip_overdue(Millis(0).plus(CHUNK_TIMEOUT));
            assert_eq!(after.first_needed(), Some(EntryId { ledger: 1, entry: 3 }));
            after.skip_overdue(Millis(1).plus(CHUNK_TIMEOUT));
            assert_eq!(after.first_needed(), None);
        }
    }
}
