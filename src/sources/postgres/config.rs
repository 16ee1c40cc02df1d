//! The `postgres` source block.

use std::sync::Arc;

use super::descriptor::KEYS;
use crate::connector::Defaults;
use crate::error::{Error, Result};
use crate::settings::{Block, choice, one_of};
use crate::sources::database::{Dialect, Server};
use crate::sources::mapping::{Rule, TypeMapping};
use crate::sources::tls::TlsMode;
use crate::units::parse_flag;

pub const PASSWORD_VARIABLE: &str = "PGPASSWORD";
const DIALECT: Dialect = Dialect {
    port: 5432,
    password_variable: PASSWORD_VARIABLE,
    metadata: &["op_ts", "table_name", "database_name", "schema_name"],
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
pub enum Startup {
    Initial,
    Snapshot,
    Latest,
    /// Starts where another program has left its slot.
    Committed,
}

pub struct Config {
    pub server: Arc<Server>,
    pub startup: Startup,
    pub slot: Option<String>,
    /// The name of a publication that someone else maintains.
    pub publication: Option<String>,
    /// Whether Debezium would create `publication` if it were missing. In that case inlet creates its own publications
    /// instead.
    pub publication_is_optional: bool,
    pub ids_include_database: bool,
}

impl Config {
    pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Self> {
        let encrypts = KEYS.read(block, "jdbc.properties.ssl", parse_flag)?;
        let tls_mode = if encrypts { TlsMode::VerifyFull } else { TlsMode::Prefer };
        let mut server = Server::parse(block, defaults, &DIALECT, tls_mode)?;
        let named = server.selection.catalog().map_err(|error| block.locate(error))?.map(String::from);
        server.database = Some(server.database.take().or(named).map_or_else(|| block.required_text("database"), Ok)?);
        handling_modes(block, &mut server.mapping)?;
        if KEYS.read(block, "decoding.plugin.name", one_of(&["pgoutput", "decoderbufs"]))? == "decoderbufs" {
            tracing::info!("`decoding.plugin.name` has no effect in inlet, which reads with pgoutput");
        }
        let modes = [
            ("initial", Startup::Initial),
            ("snapshot", Startup::Snapshot),
            ("latest-offset", Startup::Latest),
            ("committed-offset", Startup::Committed),
        ];
        let startup = KEYS.read(block, "scan.startup.mode", choice(&modes))?;
        let startup = if defaults.batch { Startup::Snapshot } else { startup };
        let slot = block.optional("slot.name", slot_name)?;
        if startup == Startup::Committed && slot.is_none() {
            let error = Error::usage("`scan.startup.mode: committed-offset` needs the slot to carry on from");
            return Err(block.locate(error.help("add `slot.name`")));
        }
        let (own_name, debezium_name) = (block.text("publication.name"), block.text("debezium.publication.name"));
        let creation = one_of(&["all_tables", "filtered", "disabled"]);
        let must_exist = KEYS.read(block, "debezium.publication.autocreate.mode", creation)? == "disabled";
        Ok(Self {
            server: Arc::new(server),
            startup,
            // A bounded run drops its slot at the end, so it never uses a named slot that other programs may rely on.
            slot: slot.filter(|_| startup != Startup::Snapshot),
            publication_is_optional: own_name.is_none() && !must_exist && startup != Startup::Committed,
            publication: own_name.or(debezium_name).or(must_exist.then(|| super::publication::DEBEZIUMS.into())),
            ids_include_database: KEYS.read(block, "table-id.include-database", parse_flag)?,
        })
    }
}

fn slot_name(name: &str) -> Result<String, String> {
    let valid = (1..64).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if valid { Ok(name.to_owned()) } else { Err("use up to 63 small letters, digits and underscores".into()) }
}

fn handling_modes(block: &mut Block, mapping: &mut TypeMapping) -> Result<()> {
    let decimals =
        [("precise", None), ("double", Some(Rule::DecimalToDouble)), ("string", Some(Rule::DecimalToString))];
    let binaries = [("bytes", None), ("base64", Some(Rule::BinaryToBase64)), ("hex", Some(Rule::BinaryToHex))];
    let intervals = [("numeric", None), ("string", Some(Rule::IntervalToString))];
    mapping.take(KEYS, block, "debezium.decimal.handling.mode", &decimals)?;
    mapping.take(KEYS, block, "debezium.binary.handling.mode", &binaries)?;
    mapping.take(KEYS, block, "debezium.interval.handling.mode", &intervals)?;
    mapping.take(KEYS, block, "debezium.hstore.handling.mode", &[("json", None), ("map", Some(Rule::HstoreToMap))])?;
    mapping.take(KEYS, block, "debezium.money.fraction.digits", &[("2", None)])
}
