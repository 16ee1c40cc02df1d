//! `inlet run`, and what `sync` shares with it: the flags, the signals and the closing summary.

use std::path::PathBuf;

use indicatif::MultiProgress;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{definition, dry_run, progress, table};
use crate::catalogs::{CATALOGS_KEY, as_one_catalog};
use crate::connector::OutsideCatalogs;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::pipeline::{self, Definition, Progress};
use crate::serve::{Monitor, Server};
use crate::settings::{Block, PIPELINE_KEYS};
use crate::sinks::lake::{PROPERTIES_PREFIX, VIEWS_KEY};

#[derive(clap::Args)]
pub struct Arguments {
    /// A YAML file as Flink CDC takes it, with the blocks source, transform, route, sink and pipeline
    pipeline: PathBuf,
    /// Show each source table, where it goes and with which columns, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: Flags,
}

/// Each flag sets one key of the pipeline.
#[derive(clap::Args, Default)]
pub struct Flags {
    /// Copy what is not copied, apply the log up to where it ends now, and exit
    #[arg(long)]
    once: bool,
    /// Only these tables: comma-separated globs, such as orders,audit_* or sales.*
    #[arg(long, value_name = "GLOBS")]
    pub tables: Vec<String>,
    /// Not these tables
    #[arg(long, value_name = "GLOBS")]
    pub exclude: Vec<String>,
    #[command(flatten)]
    pub columns: ColumnFlags,
    #[arg(long, value_name = "DURATION", help = help_with_default("How often changes become visible", "checkpoint-interval"))]
    checkpoint_interval: Option<String>,
    #[arg(long, value_name = "SIZE", help = help_with_default("The memory budget of the whole process", "memory"))]
    memory: Option<String>,
    #[arg(long, value_name = "COUNT", help = help_with_default("How many connections copy tables at once", "parallelism"))]
    pub copy_connections: Option<String>,
    #[arg(long, value_name = "ROWS", help = help_with_default("The most rows that all copies together read in a second", "copy-rate"))]
    pub copy_rate: Option<String>,
    /// A table option under its Paimon name, for every table or for one
    #[arg(long, value_name = "[DB.TABLE:]KEY=VALUE")]
    set: Vec<String>,
    /// Also publish these formats over the same files. A table keeps its views until it is given others
    #[arg(long, value_name = "iceberg,delta,hudi|none")]
    views: Option<String>,
    /// Register the tables in this catalog, and keep it current: thrift://host:9083 for a Hive metastore, glue:// for AWS
    /// Glue, or the URL of an Iceberg REST catalog. FORMAT is paimon, iceberg, delta or hudi. Repeatable. A table stays in
    /// its catalogs until a run names others, or none
    #[arg(long = "catalog", value_name = "[FORMAT=]URL")]
    pub catalogs: Vec<String>,
    /// For Kafka: share the pipeline with the other processes of this consumer group
    #[arg(long)]
    group: Option<String>,
    /// Serve the status page, metrics, probes and the REST catalog, on a port of loopback or on HOST:PORT.
    /// $INLET_TOKEN sets a bearer token, which an address that is not on loopback needs
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Without a token, answer everyone who reaches the address of --listen
    #[arg(long)]
    allow_anonymous: bool,
    /// For queues and files: json, avro, protobuf, json-schema, debezium-json, debezium-avro, canal-json, maxwell-json,
    /// ogg-json, aws-dms-json, mongodb-json or mongodb-avro [default: detected from the first message]
    #[arg(long)]
    format: Option<String>,
    /// For queues and files: the key columns, of every table or of one [default: those that the messages name]
    #[arg(long, value_name = "[DB.TABLE:]A,B")]
    primary_key: Vec<String>,
    /// For queues and files: add some of the columns _topic, _partition, _offset and _timestamp
    #[arg(long, value_name = "topic,partition,offset,timestamp")]
    metadata_columns: Option<String>,
    /// For queues, files and MongoDB: keep bad messages and documents in the table dead_letters.<pipeline>, and go on
    #[arg(long)]
    dead_letters: bool,
    /// For queues and files: first apply the dead letters that are no longer bad, unless their rows have changed since
    #[arg(long)]
    replay_dead_letters: bool,
    #[arg(long, value_name = "stop|recopy|keep", help = help_with_default("If a table's transform was edited: stop, recopy the table, or keep its rows as they are", "on-edit"))]
    on_edit: Option<String>,
    /// Allow the run to replace the rows of a table, or to drop a replication slot, that this pipeline did not create
    #[arg(long)]
    pub take_over: bool,
    /// The database has moved or was upgraded: bind the pipeline to this server, and copy its tables again
    #[arg(long)]
    pub accept_new_server: bool,
    #[command(flatten)]
    pub connection: ConnectionFlags,
    /// The pipeline's identity in the warehouse [default: the source's database, topics or file]
    #[arg(long)]
    pub name: Option<String>,
}

/// The flags that say how to reach the source, which the commands that look at a pipeline take too.
#[derive(clap::Args, Clone, Default)]
pub struct ConnectionFlags {
    /// For Postgres and MySQL: copy and verify tables from this replica, while the log comes from the source
    #[arg(long, value_name = "URL")]
    copy_from: Option<String>,
    /// Read the source's password or token from this file, again for each connection
    #[arg(long, value_name = "FILE")]
    password_file: Option<String>,
    /// Take the source's password or token from the output of this shell command, again for each connection
    #[arg(long, value_name = "CMD")]
    password_command: Option<String>,
}

/// The flags that hide columns, which the commands that look at a pipeline take too.
#[derive(clap::Args, Clone, Default)]
pub struct ColumnFlags {
    /// Leave these columns out, and never ask the source for them: comma-separated globs, such as password, users.ssn
    /// or public.users.*_token
    #[arg(long, value_name = "GLOBS")]
    exclude_columns: Vec<String>,
    /// Store these columns as their keyed hash. $INLET_HASH_KEY is the key
    #[arg(long, value_name = "GLOBS")]
    hash_columns: Vec<String>,
    /// Store these columns as they are, even if those globs match them, or they have the name of a hidden column
    #[arg(long, value_name = "GLOBS")]
    reveal_columns: Vec<String>,
    /// Accept a glob of columns, or a transform, that matches nothing yet
    #[arg(long)]
    allow_unmatched_rules: bool,
}

/// The help of a flag that sets this key of the `pipeline` block.
pub fn help_with_default(help: &str, key: &str) -> String {
    format!("{help} [default: {}]", PIPELINE_KEYS.default_of(key))
}

impl Flags {
    pub fn apply(self, mut blocks: Vec<Block>) -> Result<Vec<Block>> {
        // These flags add to a file's globs and do not replace them, so that a flag never reveals a hidden column by
        // accident.
        let ColumnFlags { exclude_columns, hash_columns, reveal_columns, .. } = &self.columns;
        let lists =
            [("columns.exclude", exclude_columns), ("columns.hash", hash_columns), ("columns.reveal", reveal_columns)];
        let hidden = lists.map(|(key, globs)| {
            let in_file =
                blocks.iter().filter(|block| block.name == "source").filter_map(|block| block.clone().text(key));
            (key, (!globs.is_empty()).then(|| Vec::from_iter(in_file.chain(globs.clone())).join(",")))
        });
        let mut set = |name: &str, key: &str, value: Option<&str>| {
            let Some(value) = value else { return };
            if blocks.iter().all(|block| block.name != name) {
                blocks.push(Block::new(name));
            }
            blocks.iter_mut().filter(|block| block.name == name).for_each(|block| block.set(key, value));
        };
        let joined = |globs: &[String]| (!globs.is_empty()).then(|| globs.join(","));
        set("source", "tables.glob", joined(&self.tables).as_deref());
        set("source", "tables.exclude.glob", joined(&self.exclude).as_deref());
        for (key, globs) in hidden {
            set("source", key, globs.as_deref());
        }
        set("pipeline", "allow-unmatched-rules", self.columns.allow_unmatched_rules.then_some("true"));
        set("source", "format", self.format.as_deref());
        set("source", "metadata.list", self.metadata_columns.as_deref());
        set("source", "bad-messages", self.dead_letters.then_some("dead-letter"));
        for key in &self.primary_key {
            match key.rsplit_once(':').filter(|(table, _)| table.contains('.')) {
                Some((table, columns)) => set("source", &format!("primary-key.{table}"), Some(columns)),
                None => set("source", "primary-key", Some(key)),
            }
        }
        for option in &self.set {
            let no_value = || Error::usage(format!("--set {option} has no value")).help("write --set KEY=VALUE");
            let (key, value) = option.split_once('=').ok_or_else(no_value)?;
            set("sink", &format!("{PROPERTIES_PREFIX}{key}"), Some(value));
        }
        set("sink", VIEWS_KEY, self.views.as_deref());
        let catalogs = Vec::from_iter(self.catalogs.iter().map(|url| as_one_catalog(url)));
        set("sink", CATALOGS_KEY, joined(&catalogs).as_deref());
        set("pipeline", "group", self.group.as_deref());
        set("pipeline", "listen", self.listen.as_deref());
        set("pipeline", "listen.allow-anonymous", self.allow_anonymous.then_some("true"));
        set("pipeline", "name", self.name.as_deref());
        set("pipeline", "on-edit", self.on_edit.as_deref());
        set("pipeline", "replay-dead-letters", self.replay_dead_letters.then_some("true"));
        set("pipeline", "take-over", self.take_over.then_some("true"));
        set("pipeline", "accept-new-server", self.accept_new_server.then_some("true"));
        set("source", "copy-from", self.connection.copy_from.as_deref());
        set("source", "password-file", self.connection.password_file.as_deref());
        set("source", "password-command", self.connection.password_command.as_deref());
        set("pipeline", "once", self.once.then_some("true"));
        set("pipeline", "checkpoint-interval", self.checkpoint_interval.as_deref());
        set("pipeline", "memory", self.memory.as_deref());
        set("pipeline", "parallelism", self.copy_connections.as_deref());
        set("pipeline", "copy-rate", self.copy_rate.as_deref());
        Ok(blocks)
    }
}

pub async fn execute(arguments: Arguments, env: &Environment, bars: &MultiProgress) -> Result<()> {
    let definition = definition::load_pipeline_file(&arguments.pipeline, arguments.flags)?;
    if arguments.dry_run { dry_run::execute(&definition, env).await } else { start(&definition, env, bars).await }
}

pub async fn start(definition: &Definition, env: &Environment, bars: &MultiProgress) -> Result<()> {
    crate::allocator::tune_for_budget(definition.memory);
    let warehouse = definition.open_warehouse()?;
    let (progress, stop) = (Progress::default(), CancellationToken::new());
    let _signals = AbortOnDropHandle::new(tokio::spawn(stop_on_signal(stop.clone())?));
    let catalogs = definition.sink.warehouse().map(|lake| lake.outside_catalogs());
    let _server = match &definition.listen {
        Some(address) => {
            let monitor = Monitor {
                name: definition.name.clone(),
                source: definition.source.describe(),
                sink: definition.sink.describe(&warehouse),
                progress: progress.clone(),
                catalogs: catalogs.clone(),
                env: env.clone(),
            };
            let lake = definition.sink.is_lake().then_some((&warehouse, env));
            let server = Server::bind(address, &definition.access, lake, Some(monitor)).await?;
            Some(AbortOnDropHandle::new(tokio::spawn(server.run())))
        }
        None => None,
    };
    let outcome = tokio::select! {
        outcome = pipeline::run(definition, &warehouse, env, &progress, &stop) => outcome,
        never = progress::show(&progress, bars, env) => match never {},
    };
    match catalogs {
        Some(catalogs) => finish_catalogs(catalogs.as_ref(), outcome, &stop).await?,
        None => outcome?,
    }
    if stop.is_cancelled() {
        tracing::info!("stopped; the same command carries on from here");
        return Ok(());
    }
    if definition.sink.is_lake() { table::summarize(&warehouse, &definition.name, env).await } else { Ok(()) }
}

/// Lets the outside catalogs catch up with a run that has had this `outcome`. A catalog that stays behind fails only a
/// run that has otherwise reached its end.
async fn finish_catalogs(catalogs: &dyn OutsideCatalogs, outcome: Result<()>, stop: &CancellationToken) -> Result<()> {
    if outcome.as_ref().is_err_and(|error| error.kind() == Kind::Fenced) {
        return outcome;
    }
    match catalogs.finish(stop).await {
        Err(behind) if outcome.is_err() || stop.is_cancelled() => {
            tracing::warn!("{behind}; the next run catches it up");
            outcome
        }
        finished => outcome.and(finished),
    }
}

#[cfg(unix)]
pub fn stop_on_signal(stop: CancellationToken) -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| signal(kind).map_err(|error| Error::setup(format!("cannot listen for signals: {error}")));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => stop.cancel(),
            _ = terminate.recv() => stop.cancel(),
        }
    })
}

#[cfg(not(unix))]
pub fn stop_on_signal(stop: CancellationToken) -> Result<impl Future<Output = ()>> {
    Ok(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            stop.cancel();
        }
    })
}
