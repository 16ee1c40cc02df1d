//! A Hive metastore. The numbers in this file are the field ids of Hive's `hive_metastore.thrift`.

mod connection;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::json;
use tokio::sync::OnceCell;

use self::connection::{Connections, Reply};
use self::value::{Struct, Value};
use super::access::Access;
use super::address::CatalogAddress;
use super::metastore::{HiveColumn, HiveTable, METADATA_LOCATION, Metastore, Partition, Storage};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::storage::unescape_name;

const PARTITIONS_PER_CALL: usize = 100;
/// The start of the message with which a metastore refuses a change whose expected parameter has another value.
const CONFLICT_MESSAGE: &str = "The table has been modified";

pub struct HiveMetastore {
    connections: Arc<Connections>,
    user: String,
    is_hive_3_or_later: OnceCell<bool>,
}

impl HiveMetastore {
    pub fn new(address: &CatalogAddress, access: &Access) -> Self {
        let user = access.store.get("HADOOP_USER_NAME").or_else(|| whoami::username().ok());
        let user = user.unwrap_or_else(|| "inlet".into());
        let servers = address.authority().split(',').map(String::from).collect();
        Self { connections: Connections::new(servers, user.clone()), user, is_hive_3_or_later: OnceCell::new() }
    }

    /// Returns the struct with the call's result, or `None` if the call throws the exception with the id `expected`.
    async fn call(&self, method: &'static str, arguments: Struct, expected: Option<i16>) -> Result<Option<Struct>> {
        result_of(method, self.connections.call(method, arguments).await?, expected)
    }

    async fn create_missing_database(&self, name: &str) -> Result<()> {
        let (no_such_database, exists) = (Some(1), Some(1));
        if self.call("get_database", Struct::new([(1, Value::text(name))]), no_such_database).await?.is_none() {
            // The database gets the metastore's default location. With the lake's folder as its location, dropping the
            // database would delete the lake's tables.
            let database = Struct::new([(1, Value::text(name)), (4, Value::TextMap(BTreeMap::new()))]);
            self.call("create_database", Struct::new([(1, Value::Struct(database))]), exists).await?;
        }
        Ok(())
    }

    fn encode_table(&self, name: &TableId, table: &HiveTable, create_time: i32) -> Value {
        Value::Struct(Struct::new([
            (1, Value::text(&name.table)),
            (2, Value::text(&name.database)),
            (3, Value::text(table.owner.as_ref().unwrap_or(&self.user))),
            (4, Value::I32(create_time)),
            (7, encode_storage(&table.storage)),
            (8, encode_columns(&table.partition_keys)),
            (9, Value::TextMap(table.parameters.clone())),
            (12, Value::text(table.table_type)),
        ]))
    }
}

#[async_trait]
impl Metastore for HiveMetastore {
    async fn get_table(&self, name: &TableId) -> Result<Option<serde_json::Value>> {
        let no_such_table = Some(2);
        let request = Struct::new([(1, Value::Struct(with_name(name, [])))]);
        // Hive 2.3 has added the first call, and Hive 4.0.1 has removed the second.
        let table = match self.connections.call("get_table_req", request).await? {
            Reply::UnknownMethod => {
                let result = self.call("get_table", with_name(name, []), no_such_table).await?;
                result.and_then(|result| result.child(0).cloned())
            }
            reply => {
                let result = result_of("get_table_req", reply, no_such_table)?;
                result.and_then(|result| result.child(0)?.child(1).cloned())
            }
        };
        Ok(table.map(|table| {
            json!({
                "Owner": table.text(3),
                "CreateTime": table.number(4),
                "StorageDescriptor": {"Columns": decode_columns(table.child(7).map_or(&[], |storage| storage.list(1)))},
                "PartitionKeys": decode_columns(table.list(8)),
                "Parameters": table.text_map(9),
            })
        }))
    }

    async fn knows_zoned_timestamps(&self) -> Result<bool> {
        // Hive 3 has added this call too.
        let ask = || async {
            let reply = self.connections.call("get_catalogs", Struct::default()).await;
            reply.map(|reply| !matches!(reply, Reply::UnknownMethod))
        };
        self.is_hive_3_or_later.get_or_try_init(ask).await.copied()
    }

    async fn create_table(&self, name: &TableId, table: &HiveTable) -> Result<bool> {
        self.create_missing_database(&name.database).await?;
        let (arguments, exists) = (Struct::new([(1, self.encode_table(name, table, 0))]), Some(1));
        Ok(self.call("create_table", arguments, exists).await?.is_some())
    }

    async fn alter_table(&self, name: &TableId, table: &HiveTable, current: &serde_json::Value) -> Result<bool> {
        let mut context = BTreeMap::from([("DO_NOT_UPDATE_STATS".to_owned(), "true".to_owned())]);
        if let Some(location) = current["Parameters"][METADATA_LOCATION].as_str() {
            context.insert("expected_parameter_key".into(), METADATA_LOCATION.into());
            context.insert("expected_parameter_value".into(), location.into());
        }
        let table = self.encode_table(name, table, current["CreateTime"].as_i64().unwrap_or(0) as i32);
        let arguments = with_name(name, [(3, table), (4, Value::Struct(Struct::new([(1, Value::TextMap(context))])))]);
        let method = "alter_table_with_environment_context";
        match self.connections.call(method, arguments).await? {
            Reply::Threw { message, .. } if message.contains(CONFLICT_MESSAGE) => Ok(false),
            reply => result_of(method, reply, None).map(|_| true),
        }
    }

    async fn drop_table(&self, name: &TableId) -> Result<()> {
        let (deletes_data, no_such_table) = (Value::Bool(false), Some(1));
        self.call("drop_table", with_name(name, [(3, deletes_data)]), no_such_table).await.map(drop)
    }

    async fn list_partitions(&self, name: &TableId) -> Result<BTreeSet<Vec<String>>> {
        let no_limit = Value::I16(-1);
        let result =
            self.call("get_partition_names", with_name(name, [(3, no_limit)]), None).await?.unwrap_or_default();
        // A partition's name is `key=value/key=value`, with percent-encoded values.
        let value = |part: &str| unescape_name(part.split_once('=').map_or(part, |(_, value)| value));
        let values = |name: &Value| match name {
            Value::Text(name) => Some(name.split('/').map(value).collect()),
            _ => None,
        };
        Ok(result.list(0).iter().filter_map(values).collect())
    }

    async fn add_partitions(&self, name: &TableId, partitions: &[Partition]) -> Result<()> {
        let encode = |partition: &Partition| {
            Struct::new([
                (1, Value::texts(&partition.values)),
                (2, Value::text(&name.database)),
                (3, Value::text(&name.table)),
                (6, encode_storage(&partition.storage)),
                (7, Value::TextMap([("DO_NOT_UPDATE_STATS".to_owned(), "true".to_owned())].into())),
            ])
        };
        for batch in partitions.chunks(PARTITIONS_PER_CALL) {
            let (if_absent, returns_partitions) = (Value::Bool(true), Value::Bool(false));
            let batch = Value::structs(batch.iter().map(&encode));
            let request = with_name(name, [(3, batch), (4, if_absent), (5, returns_partitions)]);
            self.call("add_partitions_req", Struct::new([(1, Value::Struct(request))]), None).await?;
        }
        Ok(())
    }

    async fn drop_partitions(&self, name: &TableId, partitions: &[Vec<String>]) -> Result<()> {
        for values in partitions {
            let (deletes_data, no_such_partition) = (Value::Bool(false), Some(1));
            let arguments = with_name(name, [(3, Value::texts(values)), (4, deletes_data)]);
            self.call("drop_partition", arguments, no_such_partition).await?;
        }
        Ok(())
    }
}

fn result_of(method: &str, reply: Reply, expected: Option<i16>) -> Result<Option<Struct>> {
    match reply {
        Reply::Returned(result) => Ok(Some(result)),
        Reply::Threw { id, .. } if Some(id) == expected => Ok(None),
        Reply::Threw { message, .. } => Err(Error::setup(format!("the metastore refuses `{method}`: {message}")).help(
            "check that the metastore allows the table's name, can reach the warehouse, and lets $HADOOP_USER_NAME make tables",
        )),
        Reply::UnknownMethod => Err(Error::unreachable(format!("the server has no call `{method}`"))
            .help("name the port of a Hive metastore, which is usually 9083")),
    }
}

/// A struct whose first two fields are the names of the database and the table.
fn with_name<const N: usize>(name: &TableId, others: [(i16, Value); N]) -> Struct {
    Struct::new([(1, Value::text(&name.database)), (2, Value::text(&name.table))].into_iter().chain(others))
}

fn encode_storage(storage: &Storage) -> Value {
    let serde = &storage.serde_info;
    let serde = [(2, Value::text(serde.serialization_library)), (3, Value::TextMap(serde.parameters.clone()))];
    let no_buckets = Value::I32(-1);
    Value::Struct(Struct::new([
        (1, encode_columns(&storage.columns)),
        (2, Value::text(&storage.location)),
        (3, Value::text(storage.input_format)),
        (4, Value::text(storage.output_format)),
        (6, no_buckets),
        (7, Value::Struct(Struct::new(serde))),
        (8, Value::texts(&[])),
        (9, Value::structs([])),
        (10, Value::TextMap(BTreeMap::new())),
    ]))
}

fn encode_columns(columns: &[HiveColumn]) -> Value {
    Value::structs(columns.iter().map(|column| {
        let comment = column.comment.as_ref().map(|comment| (3, Value::text(comment)));
        Struct::new([(1, Value::text(&column.name)), (2, Value::text(&column.type_name))].into_iter().chain(comment))
    }))
}

fn decode_columns(columns: &[Value]) -> Vec<serde_json::Value> {
    let decode = |column: &Value| match column {
        Value::Struct(column) => Some(json!({"Name": column.text(1), "Comment": column.text(3)})),
        _ => None,
    };
    columns.iter().filter_map(decode).collect()
}
