//! A table as a metastore describes it, with the parameters and the classes by which engines recognize each format.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use crate::catalogs::definition::{Contents, TableDefinition, items};
use crate::catalogs::{Entry, TABLE_PROPERTY};
use crate::changelog::{Column, DataType, DeclaredSize, TableId};
use crate::storage::digest;

pub const METADATA_LOCATION: &str = "metadata_location";
const TABLE_TYPE: &str = "table_type";
/// The parameter with a digest of all that inlet has put into the entry.
const DIGEST: &str = "inlet.digest";
const MAX_CHAR_LENGTH: u32 = 255;
const MAX_VARCHAR_LENGTH: u32 = 65_535;

type Parameters = BTreeMap<String, String>;

/// It serializes as Glue's `TableInput`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct HiveTable {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    pub table_type: &'static str,
    pub parameters: Parameters,
    pub partition_keys: Vec<HiveColumn>,
    #[serde(rename = "StorageDescriptor")]
    pub storage: Storage,
    /// The values and the location of each partition.
    #[serde(skip)]
    partitions: Vec<(Vec<String>, String)>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct HiveColumn {
    pub name: String,
    #[serde(rename = "Type")]
    pub type_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Storage {
    pub columns: Vec<HiveColumn>,
    pub location: String,
    pub input_format: &'static str,
    pub output_format: &'static str,
    pub serde_info: SerdeInfo,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct SerdeInfo {
    pub serialization_library: &'static str,
    pub parameters: Parameters,
}

/// It serializes as Glue's `PartitionInput`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Partition {
    pub values: Vec<String>,
    #[serde(rename = "StorageDescriptor")]
    pub storage: Storage,
}

/// The names by which engines recognize a format.
struct FormatNames {
    table_type: &'static str,
    /// A further parameter of the table.
    parameter: (&'static str, &'static str),
    input_format: &'static str,
    output_format: &'static str,
    serde: &'static str,
}

/// Paimon's connector for Hive refuses a table unless each column has exactly the type that the connector derives from
/// the table's schema. The entries of the other formats get the plain types that every engine can parse.
#[derive(Clone, Copy)]
struct TypeRules {
    keeps_lengths: bool,
    keeps_zones: bool,
}

const PAIMON: FormatNames = FormatNames {
    table_type: "PAIMON",
    parameter: ("storage_handler", "org.apache.paimon.hive.PaimonStorageHandler"),
    input_format: "org.apache.paimon.hive.mapred.PaimonInputFormat",
    output_format: "org.apache.paimon.hive.mapred.PaimonOutputFormat",
    serde: "org.apache.paimon.hive.PaimonSerDe",
};
const ICEBERG: FormatNames = FormatNames {
    table_type: "ICEBERG",
    parameter: ("storage_handler", "org.apache.iceberg.mr.hive.HiveIcebergStorageHandler"),
    input_format: "org.apache.iceberg.mr.hive.HiveIcebergInputFormat",
    output_format: "org.apache.iceberg.mr.hive.HiveIcebergOutputFormat",
    serde: "org.apache.iceberg.mr.hive.HiveIcebergSerDe",
};
/// These classes cannot read Parquet. So an engine that does not know Delta fails, instead of returning deleted rows.
const DELTA: FormatNames = FormatNames {
    table_type: "DELTA",
    parameter: ("spark.sql.sources.provider", "delta"),
    input_format: "org.apache.hadoop.mapred.SequenceFileInputFormat",
    output_format: "org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
    serde: "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
};
const HUDI: FormatNames = FormatNames {
    table_type: "HUDI",
    parameter: ("spark.sql.sources.provider", "hudi"),
    input_format: "org.apache.hudi.hadoop.HoodieParquetInputFormat",
    output_format: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat",
    serde: "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe",
};

impl HiveTable {
    pub fn new(name: &TableId, table: &TableDefinition, knows_zoned_timestamps: bool) -> Self {
        let is_paimon = matches!(table.contents, Contents::Paimon);
        let types = TypeRules { keeps_lengths: is_paimon, keeps_zones: is_paimon && knows_zoned_timestamps };
        let (names, location, keys, partitions) = match &table.contents {
            Contents::Paimon => (PAIMON, &table.lake_table, Vec::new(), Vec::new()),
            Contents::Iceberg(metadata) => (ICEBERG, &metadata.location, Vec::new(), Vec::new()),
            Contents::Delta => (DELTA, &table.lake_table, Vec::new(), Vec::new()),
            Contents::Hudi(view) => (HUDI, &view.location, view.partition_keys.clone(), view.partitions.clone()),
        };
        let parameters = [
            // A metastore deletes no file of an external table that is not to be purged.
            ("EXTERNAL", "TRUE"),
            ("external.table.purge", "false"),
            // Otherwise the metastore lists the table's folder at each change.
            ("DO_NOT_UPDATE_STATS", "true"),
            (TABLE_TYPE, names.table_type),
            (TABLE_PROPERTY, table.lake_table.as_str()),
            names.parameter,
        ];
        let mut parameters = Parameters::from(parameters.map(|(key, value)| (key.to_owned(), value.to_owned())));
        parameters.extend(table.iceberg().map(|metadata| (METADATA_LOCATION.to_owned(), metadata.url())));
        let path = ("path".to_owned(), location.clone());
        let serde_parameters = match table.contents {
            Contents::Paimon | Contents::Iceberg(_) => Parameters::new(),
            Contents::Delta => [path].into(),
            Contents::Hudi(_) => [path, ("hoodie.query.as.ro.table".into(), "false".into())].into(),
        };
        let key_column =
            |name: &String| HiveColumn { name: name.to_lowercase(), type_name: "string".into(), comment: None };
        let mut hive_table = Self {
            name: name.table.clone(),
            owner: None,
            description: None,
            table_type: "EXTERNAL_TABLE",
            parameters,
            partition_keys: keys.iter().map(key_column).collect(),
            storage: Storage {
                columns: data_columns(table, &keys, types),
                location: location.clone(),
                input_format: names.input_format,
                output_format: names.output_format,
                serde_info: SerdeInfo { serialization_library: names.serde, parameters: serde_parameters },
            },
            partitions,
        };
        let contents = json!([hive_table, hive_table.partitions]).to_string();
        hive_table.parameters.insert(DIGEST.into(), digest(&contents, 16));
        hive_table
    }

    /// The [version](Entry::version) that the entry has once this table is stored.
    pub fn version(&self) -> String {
        version_of(&json!(self.parameters))
    }

    pub fn without_version(mut self) -> Self {
        self.parameters.remove(DIGEST);
        self
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.partitions.iter().map(|(values, location)| Partition {
            values: values.clone(),
            storage: Storage { location: location.clone(), ..self.storage.clone() },
        })
    }

    /// Whether the `current` entry can be altered into this table. Otherwise it has to be dropped first.
    pub fn can_alter(&self, current: &Value) -> bool {
        let current_keys = items(&current["PartitionKeys"]).iter().map(|key| key["Name"].as_str());
        current["Parameters"][TABLE_TYPE].as_str() == self.parameters.get(TABLE_TYPE).map(String::as_str)
            && current_keys.eq(self.partition_keys.iter().map(|key| Some(key.name.as_str())))
            // The locations of the partitions are below that of the table.
            && (self.partition_keys.is_empty()
                || current["Parameters"][TABLE_PROPERTY].as_str() == self.parameters.get(TABLE_PROPERTY).map(String::as_str))
    }

    /// Adds what others have put into the `current` entry: its owner, its comments and further parameters.
    pub fn merged_with(mut self, current: &Value) -> Self {
        let text = |value: &Value| value.as_str().map(String::from);
        (self.owner, self.description) = (text(&current["Owner"]), text(&current["Description"]));
        let previous = text(&current["Parameters"][METADATA_LOCATION]);
        self.parameters.extend(previous.map(|location| ("previous_metadata_location".to_owned(), location)));
        for (key, value) in current["Parameters"].as_object().into_iter().flatten() {
            self.parameters.entry(key.clone()).or_insert_with(|| text(value).unwrap_or_default());
        }
        let columns = items(&current["StorageDescriptor"]["Columns"]).iter();
        let comments =
            BTreeMap::from_iter(columns.filter_map(|column| text(&column["Name"]).zip(text(&column["Comment"]))));
        for column in &mut self.storage.columns {
            column.comment = comments.get(&column.name).cloned();
        }
        self
    }
}

/// Converts the JSON of Glue's `Table`.
pub(super) fn to_entry(document: Value) -> Entry {
    let parameter = |key: &str| document["Parameters"][key].as_str().map(String::from);
    let (lake_table, metadata_location) = (parameter(TABLE_PROPERTY), parameter(METADATA_LOCATION));
    Entry { lake_table, metadata_location, version: version_of(&document["Parameters"]), document }
}

/// An engine that commits to an Iceberg entry changes its metadata location, but not the digest.
fn version_of(parameters: &Value) -> String {
    format!("{} {}", parameters[DIGEST], parameters[METADATA_LOCATION])
}

/// A metastore has only lower-case names, so a column whose name is then taken gets a suffix.
fn data_columns(table: &TableDefinition, partition_keys: &[String], types: TypeRules) -> Vec<HiveColumn> {
    let mut taken = BTreeSet::from_iter(partition_keys.iter().map(|key| key.to_lowercase()));
    let to_hive = |column: &Column| {
        let mut name = column.name.to_lowercase();
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        HiveColumn { name, type_name: hive_type(&column.data_type, column.size, types), comment: None }
    };
    table.columns.iter().filter(|column| !partition_keys.contains(&column.name)).map(to_hive).collect()
}

fn hive_type(data_type: &DataType, size: Option<DeclaredSize>, rules: TypeRules) -> String {
    let nested = |data_type: &DataType, size| hive_type(data_type, size, rules);
    match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::TinyInt => "tinyint".into(),
        DataType::SmallInt => "smallint".into(),
        DataType::Int => "int".into(),
        DataType::BigInt => "bigint".into(),
        DataType::Float => "float".into(),
        DataType::Double => "double".into(),
        DataType::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        DataType::String | DataType::Time => match size.filter(|_| rules.keeps_lengths) {
            Some(DeclaredSize::Fixed(length @ 1..=MAX_CHAR_LENGTH)) => format!("char({length})"),
            Some(DeclaredSize::Varying(length @ 1..=MAX_VARCHAR_LENGTH)) => format!("varchar({length})"),
            _ => "string".into(),
        },
        DataType::Bytes => "binary".into(),
        DataType::Date => "date".into(),
        DataType::TimestampTz | DataType::CoarseTimestamp { zoned: true } if rules.keeps_zones => {
            "timestamp with local time zone".into()
        }
        DataType::Timestamp | DataType::TimestampTz | DataType::CoarseTimestamp { .. } => "timestamp".into(),
        DataType::Array(element) => format!("array<{}>", nested(element, size)),
        DataType::Map(types) => format!("map<{},{}>", nested(&types[0], None), nested(&types[1], None)),
        DataType::Row(members) => {
            let member = |member: &Column| format!("{}:{}", member.name, nested(&member.data_type, member.size));
            format!("struct<{}>", Vec::from_iter(members.iter().map(member)).join(","))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paimon_table(columns: Vec<Column>) -> HiveTable {
        let table = TableDefinition { lake_table: "s3://lake/shop.db/t".into(), columns, contents: Contents::Paimon };
        HiveTable::new(&TableId::new("shop", "t"), &table, true)
    }

    #[test]
    fn columns_get_distinct_lower_case_names_and_hives_types() {
        let sized = |name, size| Column { size: Some(size), ..Column::new(name, DataType::String) };
        let row = DataType::Row(vec![Column::new("at", DataType::TimestampTz)]);
        let table = paimon_table(vec![
            sized("Name", DeclaredSize::Varying(20)),
            sized("NAME", DeclaredSize::Fixed(300)),
            Column::new("visits", DataType::Array(Box::new(row))),
        ]);
        let columns = table.storage.columns.iter().map(|column| format!("{} {}", column.name, column.type_name));
        let visits = "visits array<struct<at:timestamp with local time zone>>";
        assert_eq!(Vec::from_iter(columns), ["name varchar(20)", "name_ string", visits]);
    }

    #[test]
    fn only_paimons_entry_for_hive_3_has_zoned_timestamps() {
        for (contents, knows_zoned_timestamps) in [(Contents::Paimon, false), (Contents::Delta, true)] {
            let columns = vec![Column::new("at", DataType::TimestampTz)];
            let table = TableDefinition { lake_table: "s3://lake/shop.db/t".into(), columns, contents };
            let entry = HiveTable::new(&TableId::new("shop", "t"), &table, knows_zoned_timestamps);
            assert_eq!(entry.storage.columns[0].type_name, "timestamp");
        }
    }

    #[test]
    fn a_change_keeps_what_others_have_added_to_the_entry() {
        let (id, added) = (Column::new("id", DataType::Int), Column::new("added", DataType::Int));
        let before = paimon_table(vec![id.clone()]);
        let mut stored = json!(before);
        stored["Description"] = "Orders".into();
        stored["Parameters"]["steward"] = "sales".into();
        stored["StorageDescriptor"]["Columns"][0]["Comment"] = "The key".into();
        assert_eq!(to_entry(stored.clone()).version, before.version());

        let after = paimon_table(vec![added, id]);
        let version = after.version();
        assert!(after.can_alter(&stored) && version != before.version());
        let merged = json!(after.merged_with(&stored));
        let kept = [
            &merged["Description"],
            &merged["Parameters"]["steward"],
            &merged["StorageDescriptor"]["Columns"][1]["Comment"],
        ];
        assert_eq!(json!(kept), json!(["Orders", "sales", "The key"]));
        assert_eq!(to_entry(merged).version, version);
    }
}
