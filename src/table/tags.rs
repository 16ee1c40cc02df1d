//! Tags: copies of a snapshot that keep its files alive. inlet makes one before it replaces a table's contents.

use std::time::Duration;

use chrono::{Datelike, NaiveDate, Timelike};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::format::Snapshot;
use super::{TableFolder, Version};
use crate::error::Result;
use crate::host::Millis;
use crate::storage::Folder;

const OURS: &str = "tag-inlet-replaced-";
const RETAINED: Duration = Duration::from_secs(7 * 24 * 3600);

/// The two times are in the forms that Java Paimon's JSON library gives them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    #[serde(flatten)]
    snapshot: Snapshot,
    #[serde(default)]
    tag_create_time: Value,
    #[serde(default)]
    tag_time_retained: Value,
}

pub(super) struct Tag {
    pub file: String,
    pub snapshot: Snapshot,
    /// Only inlet's own tags ever count as expired.
    pub expired: bool,
}

impl TableFolder {
    pub(super) fn tag_folder(&self) -> Folder {
        self.root.child("tag")
    }

    pub(super) async fn tags(&self) -> Result<Vec<Tag>> {
        let mut tags = Vec::new();
        for file in self.tag_folder().file_names().await?.into_iter().filter(|name| name.starts_with("tag-")) {
            if let Some(stored) = self.tag_folder().read_json::<Stored>(&file).await? {
                let old = parse_time(stored.tag_create_time).is_some_and(|made| self.host.now().since(made) > RETAINED);
                tags.push(Tag { expired: old && file.starts_with(OURS), file, snapshot: stored.snapshot });
            }
        }
        Ok(tags)
    }

    pub async fn has_live_tags(&self) -> Result<bool> {
        Ok(self.tags().await?.iter().any(|tag| !tag.expired))
    }
}

impl Version {
    pub(super) async fn tag_before_replacement(&self, folder: &TableFolder) -> Result<()> {
        let Some(snapshot) = self.snapshot.clone() else { return Ok(()) };
        let (name, now) = (format!("{OURS}{}", snapshot.id), folder.host.now().date_time());
        let tag_create_time = json!([now.year(), now.month(), now.day(), now.hour(), now.minute(), now.second(), 0]);
        let tag = Stored { snapshot, tag_create_time, tag_time_retained: RETAINED.as_secs_f64().into() };
        // A tag that an interrupted attempt left is as good.
        folder.tag_folder().create_json(&name, &tag).await.map(drop)
    }
}

fn parse_time(parts: Value) -> Option<Millis> {
    let [year, month, day, hour, minute, second, _]: [u32; 7] = serde_json::from_value(parts).ok()?;
    let time = NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_opt(hour, minute, second)?;
    Some(Millis(time.and_utc().timestamp_millis()))
}
