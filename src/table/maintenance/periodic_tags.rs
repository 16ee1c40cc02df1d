//! Creates periodic tags. Each period, such as a day, gets one tag of the table as it was when that period ended.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use crate::environment::Millis;
use crate::error::Result;
use crate::table::format::SnapshotId;
use crate::table::options::TagOptions;
use crate::table::{Layout, views};

const DAY_MILLIS: i64 = 86_400_000;

impl TagOptions {
    fn period_millis(&self) -> i64 {
        self.custom_period.unwrap_or(self.period).as_millis() as i64
    }

    /// The local time in milliseconds, minus `tag.creation-delay`.
    fn delayed_local_millis(&self, time: Millis) -> i64 {
        time.date_time().with_timezone(&self.zone).naive_local().and_utc().timestamp_millis()
            - self.delay.as_millis() as i64
    }

    fn name_format(&self) -> String {
        // For periods of two hours, Java Paimon ignores `tag.period-formatter`.
        let [dash, space] = if self.period_millis() == DAY_MILLIS / 12 { ["-", " "] } else { self.separators };
        match self.custom_period {
            Some(_) => "%Y%m%d%H%M".into(),
            None if self.period_millis() == DAY_MILLIS => format!("%Y{dash}%m{dash}%d"),
            None => format!("%Y{dash}%m{dash}%d{space}%H"),
        }
    }

    fn tag_name(&self, period: i64) -> String {
        DateTime::from_timestamp_millis(period * self.period_millis())
            .unwrap_or_default()
            .format(&self.name_format())
            .to_string()
    }

    /// The period that a tag of this name stands for, or `None` if the name is not that of a periodic tag.
    fn parse_period(&self, name: &str) -> Option<i64> {
        let period =
            parse_time(name, &self.name_format())?.and_utc().timestamp_millis().div_euclid(self.period_millis());
        (self.tag_name(period) == name).then_some(period)
    }
}

/// Parses a date with or without a time of day. The hours, minutes and seconds that the format lacks are zero.
pub(super) fn parse_time(text: &str, format: &str) -> Option<NaiveDateTime> {
    let mut parsed = chrono::format::Parsed::new();
    chrono::format::parse(&mut parsed, text, chrono::format::StrftimeItems::new(format)).ok()?;
    let hour = parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0);
    let time = NaiveTime::from_hms_opt(hour, parsed.minute().unwrap_or(0), parsed.second().unwrap_or(0))?;
    Some(NaiveDate::from_ymd_opt(parsed.year()?, parsed.month()?, parsed.day()?)?.and_time(time))
}

/// The number of the period that `time` lies in, or `None` if the table has no periodic tags.
pub fn tag_period_at(layout: &Layout, time: Millis) -> Option<i64> {
    let tagging = &layout.options.tagging;
    tagging.automatic.then(|| tagging.delayed_local_millis(time).div_euclid(tagging.period_millis()))
}

/// Tags the most recent complete period, unless it already has a tag. Returns the names of the old periodic tags that
/// exceed `tag.num-retained-max`.
pub(super) async fn tag_last_period(layout: &Layout) -> Result<Vec<String>> {
    let (folder, tagging, now) = (&layout.folder, &layout.options.tagging, layout.folder.env.now());
    let Some(last) = tag_period_at(layout, now).map(|current| current - 1) else { return Ok(Vec::new()) };
    let mut periods =
        Vec::from_iter(folder.tags.list().await?.iter().filter_map(|tag| tagging.parse_period(&tag.name)));
    periods.sort_unstable();
    let ended = Millis(now.0 - tagging.delayed_local_millis(now).rem_euclid(tagging.period_millis()));
    if periods.last() < Some(&last) {
        let snapshot = match (folder.snapshots.at_time(ended).await?, folder.snapshots.retained_ids().await?) {
            (None, Some(ids)) => folder.snapshots.get(SnapshotId(*ids.start())).await?,
            (snapshot, _) => snapshot,
        };
        if let Some(snapshot) = snapshot {
            folder
                .tags
                .create_unless_expired(
                    &tagging.tag_name(last),
                    &folder.snapshots.advance_over_compactions(snapshot).await?,
                    tagging.lifetime,
                )
                .await?;
            views::update_tags(layout).await?;
            periods.push(last);
        }
    }
    periods.truncate(periods.len().saturating_sub(tagging.max_tags.unwrap_or(usize::MAX)));
    Ok(periods.into_iter().map(|period| tagging.tag_name(period)).collect())
}
