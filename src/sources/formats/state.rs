//! What a checkpoint keeps of one table that is built from messages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::message_key::KeyForm;
use super::producer::Producer;
use super::removal_order::Removal;
use crate::environment::Millis;
use crate::sources::columns::Columns;

/// The members of a consumer group start again whenever this changes, so nothing in it may change with each message.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// The table's columns. If there are none, nothing of the table has been seen since it was last emptied.
    #[serde(flatten)]
    pub columns: Columns,
    /// The latest generation of each writer. See [`super::Message::generation`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub generations: BTreeMap<String, i64>,
    #[serde(default, skip_serializing_if = "Producer::is_unknown")]
    pub producer: Producer<'static>,
    /// The database that its messages name, if another producer's table has that name in the lake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named_database: Option<String>,
    /// The topics that the table's rows have come from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub topics: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_removal: Option<Removal>,
    /// The time of its newest row. Only a reader that cannot read again, and so is in no group, keeps this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest_row: Option<Millis>,
    /// Whether the table has had plain rows, which tombstones delete.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_plain_rows: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_form: Option<KeyForm>,
    /// Whether Debezium has sent an update with its whole document, and so looks them up.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_whole_updates: bool,
}
