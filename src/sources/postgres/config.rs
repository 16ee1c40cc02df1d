//! The `postgres` source block.

use std::sync::Arc;

use super::descriptor::KEYS;
use super::url::{LIBPQ_KEYS, SCHEMES, read_url};
use crate::connector::ConnectorDefaults;
use crate::error::{Error, Result};
use crate::settings::{Block, choice, one_of};
use crate::sources::database::{ServerConfig, ServerDialect};
use crate::sources::mapping::{MappingRule, TypeMapping};
use crate::sources::tls::TlsMode;
use crate::units::parse_flag;

const DIALECT: ServerDialect = ServerDialect {
    keys: KEYS,
    parameter_keys: LIBPQ_KEYS,
    schemes: SCHEMES,
    read_url,
    takes_several_hosts: true,
    allowed_metadata: &["op_ts", "table_name", "database_name", "schema_name"],
    synonyms: &[
        ("jdbc.properties.sslmode", "ssl.mode"),
        ("jdbc.properties.sslrootcert", "ssl.ca"),
        ("jdbc.properties.sslcert", "ssl.cert"),
        ("jdbc.properties.sslkey", "ssl.key"),
        ("debezium.database.sslmode", "ssl.mode"),
        ("debezium.database.sslrootcert", "ssl.ca"),
        ("debezium.database.sslcert", "ssl.cert"),
        ("debezium.database.sslkey", "ssl.key"),
        ("debezium.slot.name", "slot.name"),
    ],
};

#[derive(Clone, Copy, PartialEq)]
pub enum StartupMode {
    Initial,
    Snapshot,
    LatestOffset,
    /// Starts where another program has left its slot.
    CommittedOffset,
}

pub struct Config {
    pub server: Arc<ServerConfig>,
    pub startup: StartupMode,
    pub slot: Option<String>,
    /// The name of a publication that someone else maintains.
    pub publication: Option<String>,
    /// Whether Debezium would create `publication` if it were missing. In that case inlet creates its own publications
    /// instead.
    pub publication_is_optional: bool,
    pub ids_include_database: bool,
}

impl Config {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        let encrypts = KEYS.read(block, "jdbc.properties.ssl", parse_flag)?;
        let tls_mode = encrypts.then_some(TlsMode::VerifyFull);
        let mut server = ServerConfig::parse(block, defaults, &DIALECT, tls_mode)?;
        let named = server.selection.catalog().map_err(|error| block.locate_error(error))?.map(String::from);
        server.database = Some(server.database.take().or(named).map_or_else(|| block.required_text("database"), Ok)?);
        read_handling_modes(block, &mut server.mapping)?;
        server.read_copy_from(block, &DIALECT)?;
        if KEYS.read(block, "decoding.plugin.name", one_of(&["pgoutput", "decoderbufs"]))? == "decoderbufs" {
            tracing::info!("`decoding.plugin.name` has no effect in inlet, which reads with pgoutput");
        }
        let modes = [
            ("initial", StartupMode::Initial),
            ("snapshot", StartupMode::Snapshot),
            ("latest-offset", StartupMode::LatestOffset),
            ("committed-offset", StartupMode::CommittedOffset),
        ];
        let startup = KEYS.read(block, "scan.startup.mode", choice(&modes))?;
        let startup = if defaults.is_batch_mode { StartupMode::Snapshot } else { startup };
        let slot = block.optional("slot.name", parse_slot_name)?;
        if startup == StartupMode::CommittedOffset && slot.is_none() {
            let error = Error::usage("`scan.startup.mode: committed-offset` needs the slot to carry on from");
            return Err(block.locate_error(error.help("add `slot.name`")));
        }
        let (own_name, debezium_name) = (block.text("publication.name"), block.text("debezium.publication.name"));
        let creation = one_of(&["all_tables", "filtered", "disabled"]);
        let must_exist = KEYS.read(block, "debezium.publication.autocreate.mode", creation)? == "disabled";
        Ok(Self {
            server: Arc::new(server),
            startup,
            // A run in snapshot mode drops its slot at the end, so it never uses a named slot that other programs may
            // rely on.
            slot: slot.filter(|_| startup != StartupMode::Snapshot),
            publication_is_optional: own_name.is_none() && !must_exist && startup != StartupMode::CommittedOffset,
            publication: own_name
                .or(debezium_name)
                .or(must_exist.then(|| super::publication::DEBEZIUM_PUBLICATION.into())),
            ids_include_database: KEYS.read(block, "table-id.include-database", parse_flag)?,
        })
    }
}

fn parse_slot_name(name: &str) -> Result<String, String> {
    let valid = (1..64).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if valid { Ok(name.to_owned()) } else { Err("use up to 63 small letters, digits and underscores".into()) }
}

fn read_handling_modes(block: &mut Block, mapping: &mut TypeMapping) -> Result<()> {
    let decimals = [
        ("precise", None),
        ("double", Some(MappingRule::DecimalToDouble)),
        ("string", Some(MappingRule::DecimalToString)),
    ];
    let binaries =
        [("bytes", None), ("base64", Some(MappingRule::BinaryToBase64)), ("hex", Some(MappingRule::BinaryToHex))];
    let intervals = [("numeric", None), ("string", Some(MappingRule::IntervalToString))];
    mapping.read_rule(KEYS, block, "debezium.decimal.handling.mode", &decimals)?;
    mapping.read_rule(KEYS, block, "debezium.binary.handling.mode", &binaries)?;
    mapping.read_rule(KEYS, block, "debezium.interval.handling.mode", &intervals)?;
    mapping.read_rule(
        KEYS,
        block,
        "debezium.hstore.handling.mode",
        &[("json", None), ("map", Some(MappingRule::HstoreToMap))],
    )?;
    mapping.read_rule(KEYS, block, "debezium.money.fraction.digits", &[("2", None)])
}
