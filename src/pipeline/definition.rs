//! A pipeline, checked and ready to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::journal::{Journal, Record};
use crate::connector::masks::ColumnRules;
use crate::connector::{Defaults, Limits, Source};
use crate::error::{Error, Result};
use crate::routing::{Behavior, Rules};
use crate::serve::{Access, Address};
use crate::settings::{Block, one_of};
use crate::sinks::SinkConfig;
use crate::sinks::lake::LakeConfig;
use crate::sources;
use crate::storage::Folder;
use crate::units::{MIB, parse_count, parse_duration, parse_flag, parse_size};

const LEAST_MEMORY: usize = 32 * MIB;
/// The keys of a source that say which of its server's tables or topics are read.
const SELECTION_KEYS: [&str; 8] = [
    "database",
    "tables",
    "tables.exclude",
    "tables.glob",
    "tables.exclude.glob",
    "publication.name",
    "topic",
    "topic-pattern",
];

pub struct Definition {
    pub name: String,
    pub source: Arc<dyn Source>,
    /// Those of the [`SELECTION_KEYS`] that are set, with their values.
    pub(super) selection: BTreeMap<String, String>,
    pub rules: Rules,
    pub sink: SinkConfig,
    /// The warehouse, or where a pipeline that has none keeps its checkpoints.
    pub home: String,
    pub once: bool,
    /// Whether the user allows it to replace a table, or to drop a replication slot, that it did not create.
    pub take_over: bool,
    pub group: Option<String>,
    pub listen: Option<Address>,
    pub access: Access,
    pub(super) checkpoint_interval: Duration,
    pub memory: usize,
    pub(super) limits: Limits,
}

impl Definition {
    /// `default_state` is for a sink that cannot hold the checkpoints.
    pub fn parse(mut blocks: Vec<Block>, default_state: &str) -> Result<Self> {
        blocks.iter_mut().try_for_each(Block::screen)?;
        let [mut source_block, mut sink_block, mut block] = ["source", "sink", "pipeline"].map(|name| {
            let found = blocks.iter().position(|block| block.name == name);
            found.map_or_else(|| Block::new(name), |index| blocks.remove(index))
        });

        let mirror = block.optional("mode", one_of(&["flink", "mirror"]))? == Some("mirror");
        let copy_connections = block.optional("parallelism", |text| parse_count(text, 1))?.unwrap_or(2) as usize;
        let copy_rate = block.optional("copy-rate", |text| parse_count(text, 1))?;
        let behavior = Behavior::parse(&mut block, &mut sink_block, mirror)?;
        let memory = block.optional("memory", |text| match parse_size(text)? {
            ..LEAST_MEMORY => Err(format!("`{text}` is less than the 32MiB that inlet needs")),
            enough => Ok(enough),
        })?;
        let interval = block.optional("checkpoint-interval", |text| match parse_duration(text)? {
            Duration::ZERO => Err("it must be longer than zero".into()),
            interval => Ok(interval),
        })?;
        let (name, once) = (block.text("name"), block.optional("once", parse_flag)?.unwrap_or(false));
        let take_over = block.optional("take-over", parse_flag)?.unwrap_or(false);
        let (state, limits) = (block.text("state"), Limits::parse(&mut block)?);
        let batch = block.optional("execution.runtime-mode", one_of(&["STREAMING", "BATCH"]))? == Some("BATCH");

        let selecting = source_block.settings.iter().filter(|setting| SELECTION_KEYS.contains(&setting.key.as_str()));
        let selection = selecting.map(|setting| (setting.key.clone(), setting.value.clone())).collect();
        let source = sources::parse(&mut source_block, Defaults { mirror, batch, copy_connections, copy_rate })?;
        let columns = ColumnRules::parse(&mut source_block)?;
        source_block.text("name");
        source_block.finish()?;

        let sink = SinkConfig::parse(&mut sink_block, mirror, take_over)?;
        let home = match (&sink, state) {
            (SinkConfig::Lake(lake), None) => lake.warehouse.clone(),
            (SinkConfig::Lake(_), Some(_)) => {
                return Err(Error::usage("`state`: a lake holds its own checkpoints").help("remove it"));
            }
            (_, state) => state.unwrap_or(default_state.into()),
        };
        sink_block.text("name");
        sink_block.finish()?;

        if source.kind() != "kafka" || !sink.is_lake() {
            block.refuse(
                "group",
                "only a pipeline from Kafka into a lake can be shared; split a database with --tables",
            )?;
        }
        let group = block.optional("group", |name| match name.trim() {
            "" => Err("it names no group".into()),
            name => Ok(name.to_owned()),
        })?;
        sink.lake().filter(|_| group.is_some()).map_or(Ok(()), LakeConfig::check_for_group)?;
        let listen = block.optional("listen", Address::parse)?;
        let access = Access {
            token: block.optional("listen.token", |token| Ok(token.to_owned()))?,
            allows_anonymous: block.optional("listen.allow-anonymous", parse_flag)?.unwrap_or(false),
        };
        let rules = Rules::parse(blocks, &mut block, (behavior, columns), (source.as_ref(), &sink), mirror)?;
        block.finish()?;

        Ok(Self {
            name: name.unwrap_or_else(|| source.default_name()),
            once: once || batch || source.is_bounded(),
            take_over,
            source,
            selection,
            rules,
            sink,
            home,
            group,
            listen,
            access,
            limits,
            checkpoint_interval: interval.unwrap_or(Duration::from_secs(10)),
            memory: memory.unwrap_or(512 * MIB),
        })
    }

    /// The newest record of this pipeline, which has to have run.
    pub async fn record_in(&self, warehouse: &Folder) -> Result<Record> {
        let record = Journal::new(warehouse, &self.name).newest_record().await?;
        if let Some(record) = record.filter(|record| record.source_type == self.source.kind()) {
            return Ok(record);
        }
        let names = Vec::from_iter(Journal::all(warehouse).await?.into_iter().map(|journal| journal.name));
        let error = Error::setup(format!("{warehouse} has no {} pipeline `{}`", self.source.kind(), self.name));
        Err(match names.is_empty() {
            true => error.help("check the location; `inlet sync` creates a warehouse"),
            false => error.help(format!("its pipelines are {}; name one with --name", names.join(", "))),
        })
    }
}
