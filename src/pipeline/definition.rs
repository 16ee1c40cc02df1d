//! A pipeline's definition: its blocks of settings, parsed and checked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::flink_conf;
use super::journal::{Journal, Record};
use crate::connector::masks::ColumnRules;
use crate::connector::{ConnectorDefaults, Limits, Registry, SinkConfig, Source};
use crate::error::{Error, Result};
use crate::routing::{Rules, SchemaChangeBehavior};
use crate::settings::{Access, Address, Block, PIPELINE_KEYS, one_of};
use crate::storage::Folder;
use crate::units::{parse_count, parse_duration, parse_flag, parse_memory_budget};

/// The keys by which any source chooses tables. Its descriptor may name more.
const SELECTION_KEYS: [&str; 4] = ["tables", "tables.exclude", "tables.glob", "tables.exclude.glob"];

pub struct Definition {
    pub name: String,
    pub source: Arc<dyn Source>,
    /// The source's keys that choose tables or topics, with their values.
    pub(super) selection: BTreeMap<String, String>,
    pub rules: Rules,
    pub sink: Box<dyn SinkConfig>,
    pub(super) registry: &'static Registry,
    /// The location of the warehouse. If the sink is not a lake, this is the folder for the pipeline's checkpoints.
    pub warehouse_location: String,
    /// Whether the run ends when it has caught up.
    pub once: bool,
    /// Whether the user allows the pipeline to replace a table, or to drop a replication slot, that it did not create.
    pub take_over: bool,
    /// Whether the user allows the pipeline to go on with a server that its checkpoint is not from.
    pub accepts_new_server: bool,
    pub(super) replays_dead_letters: bool,
    pub group: Option<String>,
    pub listen: Option<Address>,
    pub access: Access,
    pub(super) checkpoint_interval: Duration,
    pub memory: usize,
    pub(super) limits: Limits,
}

impl Definition {
    /// `default_state` is the folder for the checkpoints if the sink is not a lake and the settings do not name a
    /// folder.
    pub fn parse(mut blocks: Vec<Block>, default_state: &str, registry: &'static Registry) -> Result<Self> {
        let catalog = registry.key_catalog();
        blocks.iter_mut().try_for_each(|block| block.validate_keys(&catalog))?;
        let [mut source_block, mut sink_block, mut block] = ["source", "sink", "pipeline"].map(|name| {
            let found = blocks.iter().position(|block| block.name == name);
            found.map_or_else(|| Block::new(name), |index| blocks.remove(index))
        });

        flink_conf::apply(&mut block, &mut sink_block)?;
        let is_mirror_mode = PIPELINE_KEYS.read(&mut block, "mode", one_of(&["flink", "mirror"]))? == "mirror";
        let copy_connections = PIPELINE_KEYS.read(&mut block, "parallelism", |text| parse_count(text, 1))? as usize;
        let copy_rate = block.optional("copy-rate", |text| parse_count(text, 1))?;
        let behavior = SchemaChangeBehavior::parse(&mut block, &mut sink_block, is_mirror_mode)?;
        let memory = PIPELINE_KEYS.read(&mut block, "memory", parse_memory_budget)?;
        let interval = PIPELINE_KEYS.read(&mut block, "checkpoint-interval", |text| match parse_duration(text)? {
            Duration::ZERO => Err("it must be longer than zero".into()),
            interval => Ok(interval),
        })?;
        let (name, once) = (block.text("name"), PIPELINE_KEYS.read(&mut block, "once", parse_flag)?);
        let take_over = PIPELINE_KEYS.read(&mut block, "take-over", parse_flag)?;
        let (state, limits) = (block.text("state"), Limits::parse(&mut block)?);
        let is_batch_mode =
            PIPELINE_KEYS.read(&mut block, "execution.runtime-mode", one_of(&["STREAMING", "BATCH"]))? == "BATCH";
        let defaults = ConnectorDefaults { is_mirror_mode, is_batch_mode, copy_connections, copy_rate, take_over };

        let source_type = registry.take_source_type(&mut source_block)?;
        let selects = |key: &str| SELECTION_KEYS.contains(&key) || source_type.selection_keys.contains(&key);
        let selecting = source_block.settings.iter().filter(|setting| selects(&setting.key));
        let selection = selecting.map(|setting| (setting.key.clone(), setting.value.clone())).collect();
        let source = (source_type.build)(&mut source_block, defaults)?;
        let columns = ColumnRules::parse(&mut source_block)?;
        // The source and the sink may each have a `name`, which is accepted and not used.
        source_block.text("name");
        source_block.reject_unknown_keys()?;

        let sink = (registry.take_sink_type(&mut sink_block)?.build)(&mut sink_block, defaults)?;
        let warehouse_location = match (sink.warehouse(), state) {
            (Some(warehouse), None) => warehouse.location().to_owned(),
            (Some(_), Some(_)) => {
                return Err(Error::usage("`state`: a lake holds its own checkpoints").help("remove it"));
            }
            (None, state) => state.unwrap_or(default_state.into()),
        };
        flink_conf::ignore_rest(&mut sink_block);
        sink_block.text("name");
        sink_block.reject_unknown_keys()?;

        let accepts_new_server = PIPELINE_KEYS.read(&mut block, "accept-new-server", parse_flag)?;
        if accepts_new_server && !source.can_copy_again() {
            return Err(Error::usage("--accept-new-server needs a database, because messages cannot be copied again")
                .help("for the same cluster at a new address, use --take-over; for another, use another warehouse"));
        }
        if source.consumer_groups().is_none() || !sink.is_lake() {
            block.reject_key(
                "group",
                "only a pipeline from Kafka into a lake can be shared; split a database with --tables",
            )?;
        }
        let group = block.optional("group", |name| match name.trim() {
            "" => Err("it names no group".into()),
            name => Ok(name.to_owned()),
        })?;
        sink.warehouse().filter(|_| group.is_some()).map_or(Ok(()), |warehouse| warehouse.check_group_support())?;
        let replays_dead_letters = PIPELINE_KEYS.read(&mut block, "replay-dead-letters", parse_flag)?;
        if replays_dead_letters {
            check_replay(source.as_ref(), sink.as_ref(), group.is_some())?;
        }
        let listen = block.optional("listen", Address::parse)?;
        let access = Access {
            token: block.optional("listen.token", |token| Ok(token.to_owned()))?,
            allows_anonymous: PIPELINE_KEYS.read(&mut block, "listen.allow-anonymous", parse_flag)?,
        };
        let rules =
            Rules::parse(blocks, &mut block, (behavior, columns), (source.as_ref(), sink.as_ref()), is_mirror_mode)?;
        block.reject_unknown_keys()?;

        Ok(Self {
            name: name.unwrap_or_else(|| source.default_name()),
            once: once || is_batch_mode || source.properties().is_bounded,
            take_over,
            accepts_new_server,
            replays_dead_letters,
            source,
            selection,
            rules,
            sink,
            registry,
            warehouse_location,
            group,
            listen,
            access,
            limits,
            checkpoint_interval: interval,
            memory,
        })
    }

    /// Opens the warehouse, or the folder for the checkpoints if the sink is not a lake. Nothing is read or written yet.
    pub fn open_warehouse(&self) -> Result<Folder> {
        match self.sink.warehouse() {
            Some(warehouse) => Folder::open_with(&self.warehouse_location, warehouse.store_settings()),
            None => Folder::open(&self.warehouse_location),
        }
    }

    /// The newest record of this pipeline. Fails if it has never run in this warehouse.
    pub async fn require_newest_record(&self, warehouse: &Folder) -> Result<Record> {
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

fn check_replay(source: &dyn Source, sink: &dyn SinkConfig, is_in_group: bool) -> Result<()> {
    let (cause, remedy) = if source.can_copy_again() {
        ("is for messages", "correct the document or row at the source, and it arrives as any other change does")
    } else if !sink.is_lake() {
        ("needs a lake, from which the dead letters can be read", "send the messages to the source again")
    } else if is_in_group {
        ("needs a single process", "stop the members, and run once without --group")
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("--replay-dead-letters {cause}")).help(remedy))
}
