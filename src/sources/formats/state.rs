//! The state that a checkpoint stores for one table that is built from messages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Not;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::known_fields::KnownFields;
use super::late_rows::PastStatement;
use super::message_key::KeyForm;
use super::producer::Producer;
use super::removal_order::Removal;
use crate::environment::Millis;
use crate::sources::columns::InferredSchema;

/// The members of a consumer group restart from the checkpoint whenever this state changes. It must therefore hold
/// nothing that changes with every message.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// The table's columns. There are none if no row has arrived since the table was last emptied.
    #[serde(flatten)]
    pub columns: InferredSchema,
    /// For messages that inlet's own sink has written: the latest generation of each writer. A generation is a number
    /// that increases whenever that writer empties the table.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub generations: BTreeMap<String, i64>,
    #[serde(default, skip_serializing_if = "Producer::is_unknown")]
    pub producer: Producer<'static>,
    /// The database name in the table's messages. It is set only if the table is in a different lake database, because
    /// another producer's table already had the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named_database: Option<String>,
    /// The topics that the table's rows have come from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub topics: BTreeSet<String>,
    /// The table's last truncate or drop. Older messages from other partitions are skipped if they are read after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_removal: Option<Removal>,
    /// The table's latest `ALTER TABLE` statements, oldest first. They are applied to older rows that are read later.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statements: Arc<Vec<PastStatement>>,
    /// The time of the table's newest row. It shows whether a truncate, a drop or an `ALTER TABLE` would change rows
    /// that are newer than itself. It changes with almost every message, but members of a consumer group never record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest_row: Option<Millis>,
    /// Whether the table has had plain rows, which are messages that hold a row and not a change event. Tombstones
    /// delete such rows.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_plain_rows: bool,
    /// How the message keys of plain rows encode the value of the key column: as text, as a JSON string or as a binary
    /// integer. This is needed to find the row that a tombstone deletes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_form: Option<KeyForm>,
    /// Whether Debezium has sent a MongoDB update with its whole document. If so, an update without a document means
    /// that the document has been deleted since, and that update is skipped.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_whole_updates: bool,
    /// The fields of the binary schemas that the table's messages have had.
    #[serde(default, skip_serializing_if = "KnownFields::is_empty")]
    pub fields: KnownFields,
    /// Whether the records and maps that a schema declares are stored as JSON text. That is so in the tables of releases
    /// that had no nested columns, and which did not store this member.
    #[serde(default = "is_from_earlier_release", skip_serializing_if = "Clone::clone")]
    pub keeps_json_text: bool,
}

fn is_from_earlier_release() -> bool {
    true
}
