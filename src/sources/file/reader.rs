//! Reads messages and passes them to the decoder. Between messages, it handles the pipeline's checkpoint and stop
//! requests.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

use super::resume::{Bookmark, Messages};
use super::split::{Context, Ending, Splitter};
use super::{files, name, stem, unreadable};
use crate::changelog::{Position, SavedState, SourceState};
use crate::connector::{Link, Request};
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::sources::formats::{Decoder, FormatConfig, Message, OtherPartitions, Place, SavedDecoder};

const LOOK_FOR_GROWTH_EVERY: Duration = Duration::from_millis(200);

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    /// How far each file has been read. The map's keys are file names and not paths, so that the folder can be moved.
    bookmarks: BTreeMap<String, Bookmark>,
    messages: u64,
    decoder: SavedDecoder,
}

pub struct Reader {
    link: Link,
    decoder: Decoder,
    bookmarks: BTreeMap<String, Bookmark>,
    messages: u64,
    stopped: bool,
}

impl Reader {
    pub async fn open(link: Link, format: FormatConfig) -> Result<Self> {
        let saved = link.start.resume.as_ref().map(|state| &state.details);
        let Saved { bookmarks, messages, decoder } = SavedState::read_or_default(saved)?;
        let decoder = Decoder::new(format, decoder, &link.start.pipeline);
        decoder.send_resumed_tables(&link.output).await?;
        Ok(Self { decoder, link, bookmarks, messages, stopped: false })
    }

    pub async fn read_files(mut self, path: &Path) -> Result<()> {
        let mut seen = HashMap::new();
        while !self.stopped {
            for file in files(path)? {
                let state = file
                    .metadata()
                    .and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
                    .map_err(|error| unreadable(&file, error))?;
                if seen.insert(file.clone(), state) != Some(state) && !self.stopped {
                    self.read_file(&file).await?;
                }
            }
            self.link.start.gauges.caught_up();
            if self.link.start.once {
                self.barrier(Request::Stop).await?;
            } else if let Ok(request) = tokio::time::timeout(LOOK_FOR_GROWTH_EVERY, self.link.requests.next()).await {
                self.barrier(request).await?;
            }
        }
        Ok(())
    }

    async fn read_file(&mut self, path: &Path) -> Result<()> {
        let (name, table) = (name(path), stem(path));
        let mut bookmark = self.bookmarks.get(&name).cloned().unwrap_or_default();
        let opened = Messages::open(path, &bookmark, self.link.start.limits.message_bytes);
        let Some(mut messages) = opened.map_err(|error| unreadable(path, error))? else {
            return Err(Error::data(format!(
                "{} was replaced or cut short after {} lines were read",
                path.display(),
                bookmark.lines
            ))
            .help("only append to a file; give new contents a new file name, and keep the pipeline's --name"));
        };
        while !self.stopped {
            let ending = messages.next(&mut bookmark).map_err(|error| failure(path, error))?;
            if ending != Ending::Whole {
                if let Some(incomplete) =
                    describe_incomplete_end(ending, &messages.splitter).filter(|_| self.link.start.once)
                {
                    InternalEvent::FileIncomplete { path: path.display().to_string(), detail: incomplete }.emit();
                }
                break;
            }
            self.decode(&messages.splitter, &name, &table).await?;
            if let Some(request) = self.link.requests.waiting() {
                self.bookmarks.insert(name.clone(), bookmark.clone());
                self.barrier(request).await?;
            }
        }
        self.bookmarks.insert(name, bookmark);
        Ok(())
    }

    /// Reads a stream, such as a pipe, to its end. A stream cannot be read twice.
    pub async fn read_stream(mut self, input: impl AsyncRead + Unpin, origin_name: &str, table: &str) -> Result<()> {
        let mut input = BufReader::with_capacity(1 << 16, input);
        let mut splitter = Splitter::new(Context::Open, 0, self.link.start.limits.message_bytes);
        let failure = |error| failure(Path::new(origin_name), error);
        while !self.stopped {
            tokio::select! {
                bytes = input.fill_buf() => {
                    let bytes = bytes.map_err(failure)?;
                    if bytes.is_empty() {
                        return self.end_stream(splitter, origin_name, table).await;
                    }
                    let (taken, is_whole) = splitter.take(bytes).map_err(failure)?;
                    input.consume(taken);
                    if is_whole {
                        self.decode(&splitter, origin_name, table).await?;
                    }
                }
                request = self.link.requests.next() => self.barrier(request).await?,
            }
        }
        Ok(())
    }

    async fn end_stream(mut self, mut splitter: Splitter, origin_name: &str, table: &str) -> Result<()> {
        match splitter.end() {
            Ending::Clean => {}
            // No more input can arrive, so the decoder gets the last message even if it is incomplete.
            Ending::Whole | Ending::InMessage => self.decode(&splitter, origin_name, table).await?,
            Ending::InArray => {
                return Err(
                    Error::data(format!("{origin_name} ends inside its array")).help("send the whole input again")
                );
            }
        }
        self.barrier(Request::Stop).await
    }

    async fn decode(&mut self, splitter: &Splitter, origin: &str, table: &str) -> Result<()> {
        self.messages += 1;
        let message = Message {
            origin,
            table,
            place: Place::Line(splitter.first_line),
            time: None,
            key: None,
            value: Some(splitter.message()),
            totally_ordered: true,
            is_compacted: false,
            other_partitions: OtherPartitions::ReadOnce,
            generation: None,
        };
        self.decoder.decode(&message, &self.link).await
    }

    async fn barrier(&mut self, request: Request) -> Result<()> {
        if std::mem::replace(&mut self.stopped, request == Request::Stop) {
            self.stopped = true;
            return Ok(());
        }
        let decoder = self.decoder.flush_and_save(&self.link.output).await?;
        let saved = Saved { bookmarks: self.bookmarks.clone(), messages: self.messages, decoder };
        let details = SavedState::of(&saved)?;
        let position = Position(format!("{} messages", self.messages));
        self.link.output.barrier(SourceState { position, details }, self.stopped).await
    }
}

fn describe_incomplete_end(ending: Ending, splitter: &Splitter) -> Option<String> {
    match ending {
        Ending::Clean | Ending::Whole => None,
        Ending::InArray => Some(format!("line {}: the file ends inside its array", splitter.lines + 1)),
        Ending::InMessage => Some(format!("line {}: the file ends inside this line's message", splitter.first_line)),
    }
}

fn failure(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Error::data(format!("{}: {error}", path.display())).help("correct it, and run again")
        }
        _ => unreadable(path, error),
    }
}
