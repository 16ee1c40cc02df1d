//! Replays dead letters whose cause has been mended, when a run starts.
//!
//! The source delivers its messages twice, from the first dead letter up to its position. The first pass finds out which
//! rows the later messages have changed. The second pass applies the dead letters of the other rows. A dead letter that
//! the source no longer has is taken from the dead-letter table, which is safe only if its table has no key.
//!
//! An applied dead letter is deleted in the checkpoint that commits its rows, so it takes effect once.

use std::collections::BTreeMap;

use super::decoder::Decoder;
use super::format::Format;
use super::message::{Message, MessagePosition, OtherPartitions};
use super::replay_order::{ReplayOrder, Sequence, Step};
use crate::changelog::RowKind;
use crate::connector::Link;
use crate::environment::Millis;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::sources::dead_letters::DeadLetter;

/// A message's origin, position and time. Several messages can share one line of a file.
type Place = (String, MessagePosition, Option<Millis>);

struct Letter {
    stored: DeadLetter,
    /// The message that the first pass has found for it, and that message's index within its place.
    found: Option<(Sequence, usize)>,
    /// The message key, as the first pass has found it.
    message_key: Option<Vec<u8>>,
    is_finished: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    NotStarted,
    Note,
    Apply,
}

pub struct Replay<'a> {
    decoder: &'a mut Decoder,
    link: &'a Link,
    letters: BTreeMap<Place, Vec<Letter>>,
    pass: Pass,
    sequence: Sequence,
    /// The place of the last message, and its index within that place.
    last_place: Option<(Place, usize)>,
    /// For each topic and message key of a dead letter, the last tombstone that has been applied.
    tombstones: BTreeMap<(String, Vec<u8>), Sequence>,
    replayed: u64,
    remaining: u64,
}

impl<'a> Replay<'a> {
    /// Returns `None` if the pipeline has given the source no dead letters to replay.
    pub fn start(decoder: &'a mut Decoder, link: &'a Link) -> Result<Option<Self>> {
        let mut letters = BTreeMap::<Place, Vec<Letter>>::new();
        for batch in &link.context.dead_letters_to_replay {
            for row in 0..batch.rows() {
                let stored = DeadLetter::from_row(batch, row);
                let position = stored.as_ref().and_then(MessagePosition::of_dead_letter);
                let (stored, position) = stored.zip(position).ok_or_else(|| {
                    Error::setup("the dead-letter table has a row that inlet did not write")
                        .help("run without --replay-dead-letters")
                })?;
                let place = (stored.topic.clone(), position, stored.time);
                let letter = Letter { stored, found: None, message_key: None, is_finished: false };
                letters.entry(place).or_default().push(letter);
            }
        }
        if letters.is_empty() {
            return Ok(None);
        }
        decoder.tables.replay = Some(ReplayOrder::new());
        let (sequence, last_place, tombstones, replayed, remaining) = Default::default();
        let pass = Pass::NotStarted;
        Ok(Some(Self { decoder, link, letters, pass, sequence, last_place, tombstones, replayed, remaining }))
    }

    /// Returns the position of the first dead letter in each file or partition, in the order of their names.
    pub fn starts(&self) -> Vec<(String, MessagePosition)> {
        let mut starts = Vec::from_iter(self.letters.keys().map(|(origin, position, _)| (origin.clone(), *position)));
        starts.dedup_by(|one, other| one.0 == other.0 && one.1.partition() == other.1.partition());
        starts
    }

    /// Returns whether the source has to deliver the messages from [`Self::starts`] on, once more.
    pub fn next_pass(&mut self) -> bool {
        self.last_place = None;
        let is_over = self.pass == Pass::Apply;
        self.pass = if self.pass == Pass::NotStarted { Pass::Note } else { Pass::Apply };
        !is_over
    }

    /// Notes that the source cannot deliver some messages that it has applied after the ones so far.
    pub fn note_gap(&mut self) {
        if let Some(order) = self.decoder.tables.replay.as_mut().filter(|_| self.pass == Pass::Note) {
            order.last_gap = self.sequence;
        }
    }

    pub async fn decode(&mut self, message: &Message<'_>) -> Result<()> {
        let place = (message.origin.to_owned(), message.position, message.time);
        let index = self.last_place.take().filter(|(last, _)| *last == place).map_or(0, |(_, index)| index + 1);
        match self.pass {
            Pass::Apply => self.apply_found(message, &place, index).await?,
            Pass::NotStarted | Pass::Note => self.note(message, &place, index).await?,
        }
        self.last_place = Some((place, index));
        Ok(())
    }

    async fn note(&mut self, message: &Message<'_>, place: &Place, index: usize) -> Result<()> {
        self.sequence += 1;
        let letters = self.letters.get_mut(place).map(Vec::as_mut_slice).unwrap_or_default();
        if index > 0 {
            // Without its content, a dead letter cannot be told from the other messages on its line.
            for letter in letters.iter_mut().filter(|letter| letter.stored.value.is_none()) {
                letter.found = None;
            }
        }
        let is_this = |letter: &&mut Letter| {
            let has_same_value = letter.stored.value.as_deref().map(|value| Some(value) == message.value);
            letter.found.is_none() && has_same_value.unwrap_or(index == 0)
        };
        let key = message.key.map(|key| (message.origin.to_owned(), key.to_vec()));
        let step = match letters.iter_mut().find(is_this) {
            Some(letter) => {
                letter.found = Some((self.sequence, index));
                letter.message_key = message.key.map(<[u8]>::to_vec);
                if let Some(key) = key {
                    self.tombstones.entry(key).or_default();
                }
                Step::NoteLetter
            }
            None => {
                if let Some(last) =
                    key.filter(|_| message.value.is_none()).and_then(|key| self.tombstones.get_mut(&key))
                {
                    *last = self.sequence;
                }
                Step::NoteApplied(self.sequence)
            }
        };
        if self.try_step(message, step).await?.is_some() && matches!(step, Step::NoteApplied(_)) {
            self.note_gap();
        }
        Ok(())
    }

    async fn apply_found(&mut self, message: &Message<'_>, place: &Place, index: usize) -> Result<()> {
        let mut letters = self.letters.get_mut(place).into_iter().flatten();
        let Some(letter) = letters.find(|letter| letter.found.is_some_and(|(_, found)| found == index)) else {
            return Ok(());
        };
        letter.is_finished = true;
        let (stored, sequence) = (letter.stored.clone(), letter.found.map(|(sequence, _)| sequence));
        let tombstone = letter.message_key.take().and_then(|key| self.tombstones.get(&(place.0.clone(), key)).copied());
        let error = self.try_step(message, Step::Apply { sequence, has_tombstone: tombstone > sequence }).await?;
        self.record_outcome(stored, error).await
    }

    /// Returns the error that makes the message a bad one, if there is any.
    async fn try_step(&mut self, message: &Message<'_>, step: Step) -> Result<Option<Error>> {
        if let Some(order) = &mut self.decoder.tables.replay {
            order.step = step;
        }
        match self.decoder.decode_without_dead_letters(message, self.link).await {
            Ok(()) => Ok(None),
            Err(error) if error.kind() == Kind::Data => Ok(Some(error)),
            Err(error) => Err(error.with_context(format!("{}, {}", message.origin, message.position))),
        }
    }

    /// Deletes a dead letter that has been applied. Any other gets its present error.
    async fn record_outcome(&mut self, stored: DeadLetter, error: Option<Error>) -> Result<()> {
        let (table, output) = (&mut self.decoder.dead_letters, &self.link.output);
        let Some(error) = error.map(|error| error.to_string()) else {
            self.replayed += 1;
            return table.write(&stored, RowKind::Delete, output).await;
        };
        self.remaining += 1;
        if error != stored.error {
            table.write(&stored, RowKind::Delete, output).await?;
            table.write(&DeadLetter { error, ..stored }, RowKind::Insert, output).await?;
        }
        Ok(())
    }

    /// Tries the dead letters that the source has not delivered again, and ends the replay. `default_table` returns
    /// the [`Message::default_table`] of an origin.
    pub async fn finish(mut self, default_table: impl Fn(&str) -> String) -> Result<()> {
        for ((origin, position, time), letters) in std::mem::take(&mut self.letters) {
            let table = default_table(&origin);
            // Pulsar keeps the version of a message's schema beside the message, and a dead letter does not have it.
            let may_lack_schema = matches!(position, MessagePosition::Entry { .. })
                && self.decoder.format_of(&origin).is_none_or(Format::is_described);
            for Letter { stored, .. } in letters.into_iter().filter(|letter| !letter.is_finished) {
                if stored.value.is_none() || may_lack_schema {
                    self.remaining += 1;
                    continue;
                }
                let message = Message {
                    origin: &origin,
                    default_table: &table,
                    position,
                    time,
                    key: stored.key.as_deref(),
                    value: stored.value.as_deref(),
                    is_totally_ordered: false,
                    is_compacted: false,
                    other_partitions: OtherPartitions::ReadOnce,
                    generation: None,
                };
                let error = self.try_step(&message, Step::Apply { sequence: None, has_tombstone: false }).await?;
                self.record_outcome(stored, error).await?;
            }
        }
        self.decoder.tables.replay = None;
        self.link.context.metrics.count_replayed_dead_letters(self.replayed);
        InternalEvent::DeadLettersReplayed { replayed: self.replayed, remaining: self.remaining }.emit();
        Ok(())
    }
}
