//! Reads messages and passes them to the decoder. Between messages, it handles the pipeline's checkpoint and stop
//! requests.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::time::MissedTickBehavior;

use super::resume::{Bookmark, FileMessages};
use super::split::{ArrayContext, InputEnd, Splitter};
use super::{file_name, file_stem, list_input_files, unreadable_error};
use crate::changelog::{Position, SavedState, SourceState};
use crate::connector::{BarrierRequest, Link};
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::sources::formats::{Decoder, FormatConfig, Message, MessagePosition, OtherPartitions, Replay, SavedDecoder};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default, Serialize, Deserialize)]
struct SavedReader {
    /// How far each file has been read. The map's keys are file names and not paths, so that the folder can be moved.
    bookmarks: BTreeMap<String, Bookmark>,
    messages: u64,
    decoder: SavedDecoder,
}

pub struct Reader {
    link: Link,
    decoder: Decoder,
    bookmarks: BTreeMap<String, Bookmark>,
    message_count: u64,
    has_read_since_barrier: bool,
    is_stopped: bool,
}

impl Reader {
    pub async fn open(link: Link, format: FormatConfig) -> Result<Self> {
        let saved = link.context.resume_state.as_ref().map(|state| &state.details);
        let SavedReader { bookmarks, messages: message_count, decoder } = SavedState::read_or_default(saved)?;
        let decoder = Decoder::new(format, decoder, &link.context.pipeline);
        decoder.send_resumed_tables(&link.output).await?;
        Ok(Self { decoder, link, bookmarks, message_count, has_read_since_barrier: false, is_stopped: false })
    }

    pub async fn read_files(mut self, path: &Path) -> Result<()> {
        Box::pin(self.replay_dead_letters(path)).await?;
        let mut seen = HashMap::new();
        while !self.is_stopped {
            let began = self.link.context.env.now();
            for file in list_input_files(path)? {
                let state = file
                    .metadata()
                    .and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
                    .map_err(|error| unreadable_error(&file, error))?;
                if seen.insert(file.clone(), state) != Some(state) && !self.is_stopped {
                    self.read_file(&file).await?;
                }
            }
            self.link.context.metrics.lag.set_read_up_to(began);
            if self.link.context.once {
                self.send_barrier(BarrierRequest::Stop).await?;
            } else if let Ok(request) = tokio::time::timeout(POLL_INTERVAL, self.link.requests.next()).await {
                self.send_barrier(request).await?;
            }
        }
        Ok(())
    }

    /// Reads the files again in the order of their names, from the first that has a dead letter.
    async fn replay_dead_letters(&mut self, path: &Path) -> Result<()> {
        let Some(mut replay) = Replay::start(&mut self.decoder, &self.link)? else { return Ok(()) };
        let (files, max_bytes) = (list_input_files(path)?, self.link.context.limits.max_message_bytes);
        let first = replay.starts().into_iter().next().map(|(name, _)| name).unwrap_or_default();
        while replay.next_pass() {
            for (name, end) in self.bookmarks.range(first.clone()..) {
                match files.iter().find(|file| file_name(file) == *name) {
                    Some(file) => redeliver(file, end, max_bytes, &mut replay).await?,
                    None => replay.note_gap(),
                }
            }
        }
        replay.finish(|name| file_stem(Path::new(name))).await
    }

    async fn read_file(&mut self, path: &Path) -> Result<()> {
        let (name, table) = (file_name(path), file_stem(path));
        let mut bookmark = self.bookmarks.get(&name).cloned().unwrap_or_default();
        let opened = FileMessages::open(path, &bookmark, self.link.context.limits.max_message_bytes);
        let Some(mut messages) = opened.map_err(|error| unreadable_error(path, error))? else {
            return Err(Error::data(format!(
                "{} was replaced or cut short after {} lines were read",
                path.display(),
                bookmark.lines
            ))
            .help("only append to a file; give new contents a new file name, and keep the pipeline's --name"));
        };
        while !self.is_stopped {
            let ending = messages.next(&mut bookmark).map_err(|error| read_error(path, error))?;
            if ending != InputEnd::Whole {
                if let Some(incomplete) =
                    describe_incomplete_end(ending, &messages.splitter).filter(|_| self.link.context.once)
                {
                    InternalEvent::FileIncomplete { path: path.display().to_string(), detail: incomplete }.emit();
                }
                break;
            }
            self.decode(&messages.splitter, &name, &table).await?;
            if let Some(request) = self.link.requests.try_next() {
                self.bookmarks.insert(name.clone(), bookmark.clone());
                self.send_barrier(request).await?;
            }
        }
        self.bookmarks.insert(name, bookmark);
        Ok(())
    }

    /// Reads a stream, such as a pipe, to its end. A stream cannot be read twice.
    pub async fn read_stream(mut self, input: impl AsyncRead + Unpin, origin_name: &str, table: &str) -> Result<()> {
        if let Some(replay) = Replay::start(&mut self.decoder, &self.link)? {
            Box::pin(replay.finish(|_| table.to_owned())).await?;
        }
        let mut input = BufReader::with_capacity(1 << 16, input);
        let mut splitter = Splitter::new(ArrayContext::Open, 0, self.link.context.limits.max_message_bytes);
        let failure = |error| read_error(Path::new(origin_name), error);
        let mut lag_updates = tokio::time::interval(POLL_INTERVAL);
        lag_updates.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_stopped {
            tokio::select! {
                bytes = input.fill_buf() => {
                    let bytes = bytes.map_err(failure)?;
                    if bytes.is_empty() {
                        return self.end_stream(splitter, origin_name, table).await;
                    }
                    let (taken, is_whole) = splitter.consume(bytes).map_err(failure)?;
                    input.consume(taken);
                    if is_whole {
                        self.decode(&splitter, origin_name, table).await?;
                    }
                }
                request = self.link.requests.next() => self.send_barrier(request).await?,
                // A pipe does not tell how long its input has waited, so a message is as old as the time since it was read.
                _ = lag_updates.tick() => self.link.context.metrics.lag.set_read_up_to(self.link.context.env.now()),
            }
        }
        Ok(())
    }

    async fn end_stream(mut self, mut splitter: Splitter, origin_name: &str, table: &str) -> Result<()> {
        match splitter.end_of_input() {
            InputEnd::Clean => {}
            // No more input can arrive, so the decoder gets the last message even if it is incomplete.
            InputEnd::Whole | InputEnd::InMessage => self.decode(&splitter, origin_name, table).await?,
            InputEnd::InArray => {
                return Err(
                    Error::data(format!("{origin_name} ends inside its array")).help("send the whole input again")
                );
            }
        }
        self.send_barrier(BarrierRequest::Stop).await
    }

    async fn decode(&mut self, splitter: &Splitter, origin: &str, default_table: &str) -> Result<()> {
        self.message_count += 1;
        if !std::mem::replace(&mut self.has_read_since_barrier, true) {
            self.link.context.metrics.lag.note_change();
        }
        self.decoder.decode(&to_message(splitter, origin, default_table), &self.link).await
    }

    async fn send_barrier(&mut self, request: BarrierRequest) -> Result<()> {
        // No barrier may follow the one that answered a stop request.
        if std::mem::replace(&mut self.is_stopped, request == BarrierRequest::Stop) {
            self.is_stopped = true;
            return Ok(());
        }
        self.has_read_since_barrier = false;
        let decoder = self.decoder.flush_and_save(&self.link.output).await?;
        let saved = SavedReader { bookmarks: self.bookmarks.clone(), messages: self.message_count, decoder };
        let details = SavedState::from_value(&saved)?;
        let position = Position(format!("{} messages", self.message_count));
        self.link.output.send_barrier(SourceState { position, details }, self.is_stopped).await
    }
}

fn to_message<'a>(splitter: &'a Splitter, origin: &'a str, default_table: &'a str) -> Message<'a> {
    Message {
        origin,
        default_table,
        position: MessagePosition::Line(splitter.first_line),
        time: None,
        key: None,
        value: Some(splitter.message()),
        is_totally_ordered: true,
        is_compacted: false,
        other_partitions: OtherPartitions::ReadOnce,
        generation: None,
    }
}

/// Passes the messages of a file up to `end` to a replay.
async fn redeliver(path: &Path, end: &Bookmark, max_bytes: usize, replay: &mut Replay<'_>) -> Result<()> {
    let open = |at: &Bookmark| FileMessages::open(path, at, max_bytes).map_err(|error| unreadable_error(path, error));
    let (name, table, mut bookmark) = (file_name(path), file_stem(path), Bookmark::default());
    // Opening the file at `end` shows whether it has been replaced.
    let Some(mut messages) = open(end)?.and(open(&bookmark)?) else {
        replay.note_gap();
        return Ok(());
    };
    while bookmark.is_before(end)
        && messages.next(&mut bookmark).map_err(|error| read_error(path, error))? == InputEnd::Whole
    {
        replay.decode(&to_message(&messages.splitter, &name, &table)).await?;
    }
    Ok(())
}

fn describe_incomplete_end(ending: InputEnd, splitter: &Splitter) -> Option<String> {
    match ending {
        InputEnd::Clean | InputEnd::Whole => None,
        InputEnd::InArray => Some(format!("line {}: the file ends inside its array", splitter.lines + 1)),
        InputEnd::InMessage => Some(format!("line {}: the file ends inside this line's message", splitter.first_line)),
    }
}

fn read_error(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Error::data(format!("{}: {error}", path.display())).help("correct it, and run again")
        }
        _ => unreadable_error(path, error),
    }
}
