//! Tags: named copies of a snapshot that keep its files alive. inlet makes one before it replaces a table's contents.

use std::time::Duration;

use chrono::{Datelike, NaiveDate, Timelike};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::format::Snapshot;
use super::{TableFolder, Version};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently, escape_name};

const PREFIX: &str = "tag-";
const REPLACED: &str = "inlet-replaced-";
const REPLACED_RETAINED: Duration = Duration::from_secs(7 * 24 * 3600);
/// A table that is copied again and again gets no more tags than this in a day.
const MOST_TAGS_FOR_COPIES: usize = 3;
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Both are in the forms that Java Paimon's JSON library gives them.
const CREATED: &str = "tagCreateTime";
const RETAINED: &str = "tagTimeRetained";

/// How long a tag keeps the rows that a commit replaces.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    #[default]
    AWeek,
    /// For a new copy, which may come at every checkpoint: there is no tag if the last day has left enough of them.
    AWeekUnlessFrequent,
    Forever,
}

#[derive(Clone)]
pub struct Tag {
    pub name: String,
    pub snapshot: Snapshot,
    pub created: Option<Millis>,
    pub retained: Option<Duration>,
}

impl Tag {
    pub fn is_expired(&self, now: Millis) -> bool {
        self.created.zip(self.retained).is_some_and(|(created, retained)| now.since(created) > retained)
    }

    pub(super) fn is_of_replaced_rows(&self) -> bool {
        self.name.starts_with(REPLACED)
    }

    /// Whether inlet has made it as a precaution, which ends by itself.
    pub(super) fn is_temporary(&self) -> bool {
        self.is_of_replaced_rows() && self.retained.is_some()
    }

    /// Other engines put the name into a path as it is.
    pub fn check_name(name: &str) -> Result<()> {
        match name.trim().is_empty() || escape_name(name) != name {
            true => Err(Error::usage(format!("{name:?} cannot name a tag")).help("leave out /, \\, % and #")),
            false => Ok(()),
        }
    }
}

fn file_name(tag: &str) -> String {
    format!("{PREFIX}{}", escape_name(tag))
}

impl TableFolder {
    fn tag_folder(&self) -> Folder {
        self.root.child("tag")
    }

    pub async fn tag(&self, name: &str) -> Result<Option<Tag>> {
        self.read_tag(&file_name(name), name).await
    }

    async fn read_tag(&self, file: &str, name: &str) -> Result<Option<Tag>> {
        Ok(self.tag_folder().read_json::<Snapshot>(file).await?.map(|mut snapshot| {
            let created = snapshot.other.remove(CREATED).and_then(parse_time);
            let retained =
                snapshot.other.remove(RETAINED).and_then(|it| Duration::try_from_secs_f64(it.as_f64()?).ok());
            Tag { name: name.to_owned(), snapshot, created, retained }
        }))
    }

    /// Oldest snapshot first.
    pub async fn tags(&self) -> Result<Vec<Tag>> {
        let files = self.tag_folder().file_names().await?;
        let reads = files.iter().filter_map(|file| Some(self.read_tag(file, file.strip_prefix(PREFIX)?)));
        let mut tags = Vec::from_iter(concurrently(reads.collect()).await?.into_iter().flatten());
        tags.sort_by(|a, b| (a.snapshot.id, &a.name).cmp(&(b.snapshot.id, &b.name)));
        Ok(tags)
    }

    pub async fn has_live_tags(&self) -> Result<bool> {
        Ok(self.tags().await?.iter().any(|tag| !tag.is_expired(self.env.now())))
    }

    /// Returns false if the name is taken.
    pub async fn create_tag(&self, name: &str, snapshot: &Snapshot, retained: Option<Duration>) -> Result<bool> {
        let (mut stored, now) = (snapshot.clone(), self.env.now().date_time());
        let created =
            json!([now.year(), now.month(), now.day(), now.hour(), now.minute(), now.second(), now.nanosecond()]);
        stored.other.insert(CREATED.into(), created);
        stored.other.extend(retained.map(|retained| (RETAINED.into(), retained.as_secs_f64().into())));
        self.tag_folder().create_json(&file_name(name), &stored).await
    }

    /// Leaves the tag's files where they are.
    pub async fn unlink_tag(&self, name: &str) -> Result<()> {
        self.tag_folder().delete(&format!("{PREFIX}{name}")).await
    }
}

impl Version {
    /// Keeps these rows in a tag that does not expire, and returns its name. `None` if there are no rows.
    pub async fn tag_for_ever(&self, folder: &TableFolder) -> Result<Option<String>> {
        let Some(snapshot) = self.snapshot.as_ref().filter(|_| !self.tree.is_empty()) else { return Ok(None) };
        let name = format!("{REPLACED}{}", snapshot.id);
        if folder.tag(&name).await?.is_some_and(|tag| tag.is_temporary()) {
            folder.unlink_tag(&name).await?;
        }
        folder.create_tag_in_time(&name, snapshot, None).await?;
        Ok(Some(name))
    }

    pub(super) async fn tag_before_replacement(&self, folder: &TableFolder, keep: Keep) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        if keep == Keep::AWeekUnlessFrequent {
            let now = folder.env.now();
            let is_recent = |tag: &Tag| tag.is_temporary() && tag.created.is_some_and(|it| now.since(it) < DAY);
            if folder.tags().await?.into_iter().filter(is_recent).count() >= MOST_TAGS_FOR_COPIES {
                return Ok(());
            }
        }
        let retained = (keep != Keep::Forever).then_some(REPLACED_RETAINED);
        folder.create_tag_in_time(&format!("{REPLACED}{}", snapshot.id), snapshot, retained).await
    }
}

/// Java leaves out the seconds and their fraction where these are zero.
fn parse_time(parts: Value) -> Option<Millis> {
    let parts: Vec<u32> = serde_json::from_value(parts).ok()?;
    let [year, month, day, hour, minute, second, nanos] =
        std::array::from_fn(|index| parts.get(index).copied().unwrap_or(0));
    let time = NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_nano_opt(hour, minute, second, nanos)?;
    Some(Millis(time.and_utc().timestamp_millis()))
}
