//! `scan.startup.mode`: where a pipeline without a checkpoint starts in the log, if it does not copy its tables.

use super::descriptor::KEYS;
use super::position::{ExecutedSet, FilePosition};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};
use crate::units::parse_time;

/// A file's first event comes after its magic number.
pub const FIRST_OFFSET: u64 = 4;
const MODES: [&str; 6] = ["initial", "snapshot", "latest-offset", "earliest-offset", "timestamp", "specific-offset"];

#[derive(Clone)]
pub enum LogStart {
    Latest,
    Earliest,
    Time(Millis),
    After(ExecutedSet),
}

/// Returns the mode's name and the start in the log. As in Flink CDC, the keys of other modes may be present.
pub fn parse(block: &mut Block) -> Result<(&'static str, Option<LogStart>)> {
    let mode = KEYS.read(block, "scan.startup.mode", one_of(&MODES))?;
    let time = block.optional("scan.startup.timestamp-millis", parse_time)?;
    let offset = specific_offset(block)?;
    let lacks = |keys: &str| {
        let error = Error::usage(format!("`scan.startup.mode: {mode}` does not say where to start"));
        block.locate_error(error.help(format!("add {keys}")))
    };
    let start = match mode {
        "latest-offset" => LogStart::Latest,
        "earliest-offset" => LogStart::Earliest,
        "timestamp" => LogStart::Time(time.ok_or_else(|| lacks("`scan.startup.timestamp-millis`"))?),
        "specific-offset" => LogStart::After(
            offset.ok_or_else(|| lacks("`scan.startup.specific-offset.gtid-set`, or `….file` and `….pos`"))?,
        ),
        _ => return Ok((mode, None)),
    };
    Ok((mode, Some(start)))
}

fn specific_offset(block: &mut Block) -> Result<Option<ExecutedSet>> {
    for key in ["scan.startup.specific-offset.skip-events", "scan.startup.specific-offset.skip-rows"] {
        block.optional(key, |count| match count {
            "0" => Ok(()),
            _ => Err("inlet starts only between transactions, so this must be 0".into()),
        })?;
    }
    let gtids = block.optional("scan.startup.specific-offset.gtid-set", |text| {
        let parsed = text.parse().map(ExecutedSet::Gtids).or_else(|_| text.parse().map(ExecutedSet::Domains));
        parsed.map(|set| (!text.is_empty()).then_some(set)).map_err(|_| format!("`{text}` is not a GTID set"))
    })?;
    let file = block.text("scan.startup.specific-offset.file");
    let offset = block.optional("scan.startup.specific-offset.pos", |text| {
        text.parse::<u32>().map_err(|_| format!("`{text}` is not an offset"))
    })?;
    let place = file.zip(offset).map(|(file, offset)| FilePosition::new(file, FIRST_OFFSET.max(offset.into())));
    Ok(gtids.flatten().or(place.map(ExecutedSet::Before)))
}
