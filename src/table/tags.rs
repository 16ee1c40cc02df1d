//! Reads and writes tags. A tag is a named copy of a snapshot, and keeps the snapshot's files from being deleted. inlet
//! creates a tag before it replaces a table's contents.

use std::time::Duration;

use chrono::{Datelike, NaiveDate, Timelike};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Version;
use super::format::{Snapshot, SnapshotId};
use super::snapshots::SnapshotStore;
use crate::environment::{Environment, Millis};
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently, escape_name};

const PREFIX: &str = "tag-";
const UNCONFIRMED_PREFIX: &str = "unconfirmed-";
const REPLACED_TAG_PREFIX: &str = "inlet-replaced-";
const REPLACED_TAG_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// A table that is copied repeatedly gets at most this many tags for replaced rows in a day.
const MAX_COPY_TAGS_PER_DAY: usize = 3;
const DAY: Duration = Duration::from_secs(24 * 3600);
/// The names of the two JSON fields that a tag has in addition to those of its snapshot. Their values are in the format
/// of Java Paimon's JSON library.
const CREATE_TIME_FIELD: &str = "tagCreateTime";
const TIME_RETAINED_FIELD: &str = "tagTimeRetained";

/// How long a tag keeps the rows that a commit replaces.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplacedRetention {
    #[default]
    AWeek,
    /// A week, but no tag is created if the table has received [`MAX_COPY_TAGS_PER_DAY`] such tags in the last day.
    /// This is for repeated copies, which may happen at every checkpoint.
    AWeekUnlessFrequent,
    Forever,
}

#[derive(Clone)]
pub struct Tag {
    pub name: String,
    pub snapshot: Snapshot,
    pub created: Option<Millis>,
    /// How long after its creation the tag expires. `None` means never.
    pub time_retained: Option<Duration>,
}

impl Tag {
    pub(super) fn expires_at(&self) -> Option<Millis> {
        Some(self.created?.plus(self.time_retained?))
    }

    pub fn is_expired(&self, now: Millis) -> bool {
        self.expires_at().is_some_and(|time| now > time)
    }

    pub(super) fn holds_replaced_rows(&self) -> bool {
        self.name.starts_with(REPLACED_TAG_PREFIX)
    }

    /// Whether the tag is one that inlet has created for replaced rows, and that expires.
    pub(super) fn is_temporary(&self) -> bool {
        self.holds_replaced_rows() && self.time_retained.is_some()
    }

    /// Fails for a name that would need escaping, because other engines put a tag's name into a path as it is.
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

/// The name of the empty file that exists while a tag's creator has not yet seen that the snapshot is still there.
fn unconfirmed_marker(tag: &str, snapshot: SnapshotId) -> String {
    format!("{UNCONFIRMED_PREFIX}{snapshot}-{}", escape_name(tag))
}

/// The outcome of an attempt to create a tag.
#[derive(Clone, Copy, PartialEq)]
pub enum TagCreation {
    Created,
    NameTaken,
    SnapshotExpired,
}

/// A table's `tag` folder.
#[derive(Clone)]
pub struct TagStore {
    folder: Folder,
    snapshots: SnapshotStore,
    env: Environment,
}

impl TagStore {
    pub(super) const FOLDER: &str = "tag";

    pub(super) fn new(root: &Folder, snapshots: SnapshotStore, env: &Environment) -> Self {
        Self { folder: root.child(Self::FOLDER), snapshots, env: env.clone() }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Tag>> {
        self.read(&file_name(name), name).await
    }

    async fn read(&self, file: &str, name: &str) -> Result<Option<Tag>> {
        Ok(self.folder.read_json::<Snapshot>(file).await?.map(|mut snapshot| {
            let created = snapshot.other.remove(CREATE_TIME_FIELD).and_then(parse_time);
            let time_retained = snapshot
                .other
                .remove(TIME_RETAINED_FIELD)
                .and_then(|seconds| Duration::try_from_secs_f64(seconds.as_f64()?).ok());
            Tag { name: name.to_owned(), snapshot, created, time_retained }
        }))
    }

    /// Lists all tags, ordered by snapshot id and then by name.
    pub async fn list(&self) -> Result<Vec<Tag>> {
        let files = self.folder.file_names().await?;
        let reads = files.iter().filter_map(|file| Some(self.read(file, file.strip_prefix(PREFIX)?)));
        let mut tags = Vec::from_iter(concurrently(reads.collect()).await?.into_iter().flatten());
        tags.sort_by(|a, b| (a.snapshot.id, &a.name).cmp(&(b.snapshot.id, &b.name)));
        Ok(tags)
    }

    pub async fn has_unexpired_tag(&self) -> Result<bool> {
        Ok(self.list().await?.iter().any(|tag| !tag.is_expired(self.env.now())))
    }

    /// Creates a tag, which expires after `retained` if that is given. Returns false if the name is taken. Something
    /// else, such as another tag, must keep the snapshot's files meanwhile.
    pub async fn create(&self, name: &str, snapshot: &Snapshot, retained: Option<Duration>) -> Result<bool> {
        let (mut stored, now) = (snapshot.clone(), self.env.now().date_time());
        let created =
            json!([now.year(), now.month(), now.day(), now.hour(), now.minute(), now.second(), now.nanosecond()]);
        stored.other.insert(CREATE_TIME_FIELD.into(), created);
        stored.other.extend(retained.map(|retained| (TIME_RETAINED_FIELD.into(), retained.as_secs_f64().into())));
        self.folder.create_json(&file_name(name), &stored).await
    }

    /// Gives a [listed](Self::list) tag another snapshot with the same rows. The tag keeps its age and its lifetime.
    pub(super) async fn replace_snapshot(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        let (file, mut stored) = (format!("{PREFIX}{name}"), snapshot.clone());
        let Some(mut old) = self.folder.read_json::<Snapshot>(&file).await? else { return Ok(()) };
        // The name may have been given to another snapshot meanwhile.
        if old.id != snapshot.id {
            return Ok(());
        }
        for field in [CREATE_TIME_FIELD, TIME_RETAINED_FIELD] {
            stored.other.extend(old.other.remove_entry(field));
        }
        self.folder.write(&file, serde_json::to_vec(&stored).map_err(Error::internal)?).await
    }

    /// Deletes the tag's own file, and none of the files that it lists.
    pub async fn delete_tag_file(&self, name: &str) -> Result<()> {
        self.folder.delete(&format!("{PREFIX}{name}")).await
    }

    pub(super) async fn clear(&self) -> Result<()> {
        self.folder.clear().await
    }

    /// Creates a tag, and deletes it again if its snapshot has expired meanwhile. A concurrent expiry that has missed the
    /// tag has already deleted the snapshot, so one of the two processes notices the other.
    ///
    /// If this call is interrupted, a tag without files may remain. A marker file then shows that the tag is
    /// unconfirmed, so that it can be told from a tag whose files were lost later.
    pub async fn create_unless_expired(
        &self,
        name: &str,
        snapshot: &Snapshot,
        retained: Option<Duration>,
    ) -> Result<TagCreation> {
        // A broken tag for replaced rows is deleted whether it was confirmed or not.
        let marker = (!name.starts_with(REPLACED_TAG_PREFIX)).then(|| unconfirmed_marker(name, snapshot.id));
        if let Some(marker) = &marker {
            self.folder.write(marker, "").await?;
        }
        let outcome = if !self.create(name, snapshot, retained).await? {
            TagCreation::NameTaken
        } else if self.snapshots.has(snapshot.id).await? {
            TagCreation::Created
        } else {
            self.delete_tag_file(name).await?;
            TagCreation::SnapshotExpired
        };
        // A tag that has the name may come from an interrupted attempt, which nobody has confirmed.
        if let Some(marker) = marker
            && (outcome != TagCreation::NameTaken || self.snapshots.has(snapshot.id).await?)
        {
            self.folder.delete(&marker).await?;
        }
        Ok(outcome)
    }

    /// Whether the tag's creator was interrupted before it could check that the snapshot still existed.
    pub(super) async fn is_unconfirmed(&self, tag: &Tag) -> Result<bool> {
        self.folder.contains_file(&unconfirmed_marker(&tag.name, tag.snapshot.id)).await
    }

    /// Keeps the rows of `version` in a tag that does not expire, and returns the tag's name. Makes no tag if there are
    /// no rows.
    pub async fn tag_permanently(&self, version: &Version) -> Result<Option<String>> {
        let Some(snapshot) = version.snapshot.as_ref().filter(|_| !version.tree.is_empty()) else { return Ok(None) };
        let name = format!("{REPLACED_TAG_PREFIX}{}", snapshot.id);
        if self.get(&name).await?.is_some_and(|tag| tag.is_temporary()) {
            self.delete_tag_file(&name).await?;
        }
        self.create_unless_expired(&name, snapshot, None).await?;
        Ok(Some(name))
    }

    /// Tags the rows of `version`, which a commit is about to replace.
    pub async fn tag_replaced_rows(&self, version: &Version, retention: ReplacedRetention) -> Result<()> {
        let Some(snapshot) = &version.snapshot else { return Ok(()) };
        if retention == ReplacedRetention::AWeekUnlessFrequent {
            let now = self.env.now();
            let is_recent =
                |tag: &Tag| tag.is_temporary() && tag.created.is_some_and(|created| now.since(created) < DAY);
            if self.list().await?.into_iter().filter(is_recent).count() >= MAX_COPY_TAGS_PER_DAY {
                return Ok(());
            }
        }
        let retained = (retention != ReplacedRetention::Forever).then_some(REPLACED_TAG_RETENTION);
        self.create_unless_expired(&format!("{REPLACED_TAG_PREFIX}{}", snapshot.id), snapshot, retained).await?;
        Ok(())
    }
}

/// Parses a time in Java's JSON format, an array of year, month, day, hour, minute, second and nanosecond. Java omits
/// the last two if they are zero.
fn parse_time(parts: Value) -> Option<Millis> {
    let parts: Vec<u32> = serde_json::from_value(parts).ok()?;
    let [year, month, day, hour, minute, second, nanos] =
        std::array::from_fn(|index| parts.get(index).copied().unwrap_or(0));
    let time = NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_nano_opt(hour, minute, second, nanos)?;
    Some(Millis(time.and_utc().timestamp_millis()))
}
