//! The `mysql` source block.

use super::descriptor::KEYS;
use super::startup_mode::{self, LogStart};
use super::url::{CLIENT_KEYS, SCHEMES, read_url};
use crate::changelog::{DataType, TableId};
use crate::connector::ConnectorDefaults;
use crate::error::Result;
use crate::settings::{Block, one_of};
use crate::sources::database::{ServerConfig, ServerDialect};
use crate::sources::mapping::MappingRule;
use crate::sources::mysql_dialect::ColumnType;
use crate::sources::tls::TlsMode;
use crate::units::{parse_count, parse_flag};

const SYSTEM_DATABASES: [&str; 4] = ["mysql", "information_schema", "performance_schema", "sys"];
const DIALECT: ServerDialect = ServerDialect {
    keys: KEYS,
    parameter_keys: CLIENT_KEYS,
    schemes: SCHEMES,
    read_url,
    takes_several_hosts: false,
    allowed_metadata: &["op_ts"],
    synonyms: &[("jdbc.properties.sslMode", "ssl.mode"), ("debezium.database.ssl.mode", "ssl.mode")],
};

pub struct Config {
    pub server: ServerConfig,
    pub server_id: Option<u32>,
    pub log_start: Option<LogStart>,
    pub is_bounded: bool,
    tinyint1_is_boolean: bool,
}

impl Config {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        // Flink needs a range of ids, one for each reader. inlet has one reader.
        let server_id =
            block.optional("server-id", |range| parse_count(range.split('-').next().unwrap_or(range), 1))?;
        let as_boolean = block.optional("treat-tinyint1-as-boolean.enabled", parse_flag)?;
        let as_bit = block.optional("jdbc.properties.tinyInt1isBit", parse_flag)?;
        let by_default = KEYS.default_flag("treat-tinyint1-as-boolean.enabled", defaults.is_mirror_mode)?;
        let (mode, log_start) = startup_mode::parse(block)?;
        let tls_mode = legacy_tls_mode(block)?;
        let mut server = ServerConfig::parse(block, defaults, &DIALECT, tls_mode)?;
        server.mapping.read_rule(
            KEYS,
            block,
            "use.legacy.json.format",
            &[("true", None), ("false", Some(MappingRule::SpacedJson))],
        )?;
        block.optional("debezium.decimal.handling.mode", one_of(&["precise"]))?;
        block.optional("debezium.bigint.unsigned.handling.mode", one_of(&["precise"]))?;
        block.optional("debezium.binary.handling.mode", one_of(&["bytes"]))?;
        server.read_copy_from(block, &DIALECT)?;
        let keeps_numbers =
            server.mapping.has(MappingRule::Tinyint1NotBool) || server.mapping.has(MappingRule::ToString);
        Ok(Self {
            server,
            server_id,
            log_start: log_start.filter(|_| !defaults.is_batch_mode),
            is_bounded: defaults.is_batch_mode || mode == "snapshot",
            tinyint1_is_boolean: as_boolean.or(as_bit).unwrap_or(by_default) && !keeps_numbers,
        })
    }

    pub fn lake_type(&self, table: &TableId, column: &str, kind: &ColumnType) -> DataType {
        kind.lake_type(self.server.mapping.wants_text(table, column), self.tinyint1_is_boolean)
    }

    pub fn selects(&self, id: &TableId) -> bool {
        let in_scope = match &self.server.database {
            Some(database) => *database == id.database,
            None => !SYSTEM_DATABASES.contains(&id.database.as_str()),
        };
        in_scope && self.server.selection.includes(id)
    }
}

/// Derives the TLS mode from the three legacy flags that `sslMode` has replaced, in the same way as Connector/J.
fn legacy_tls_mode(block: &mut Block) -> Result<Option<TlsMode>> {
    let used = KEYS.read(block, "jdbc.properties.useSSL", parse_flag)?;
    let required = KEYS.read(block, "jdbc.properties.requireSSL", parse_flag)?;
    let verified = KEYS.read(block, "jdbc.properties.verifyServerCertificate", parse_flag)?;
    Ok(match (used, required, verified) {
        (false, ..) => Some(TlsMode::Disable),
        (_, _, true) => Some(TlsMode::VerifyCa),
        (_, true, _) => Some(TlsMode::Require),
        _ => None,
    })
}
