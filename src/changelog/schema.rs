//! A table's columns and key.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::DataType;

/// The database that holds the dead-letter tables, in which bad messages are stored.
pub const DEAD_LETTER_DATABASE: &str = "dead_letters";
/// The name of the column that keeps the source's text of each value that does not fit its own column's type.
pub const UNFIT_COLUMN: &str = "_unfit";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: DataType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<DeclaredSize>,
}

impl Column {
    pub fn new(name: impl Into<String>, data_type: DataType) -> Self {
        Self { name: name.into(), data_type, size: None }
    }

    /// Returns the column's type in SQL syntax, including its size.
    pub fn declared_type(&self) -> String {
        let zone = " WITH LOCAL TIME ZONE";
        match (&self.data_type, self.size) {
            (DataType::String, Some(DeclaredSize::Fixed(length @ 1..))) => format!("CHAR({length})"),
            (DataType::String, Some(DeclaredSize::Varying(length @ 1..))) => format!("VARCHAR({length})"),
            (DataType::Bytes, Some(DeclaredSize::Fixed(length @ 1..))) => format!("BINARY({length})"),
            (DataType::Bytes, Some(DeclaredSize::Varying(length @ 1..))) => format!("VARBINARY({length})"),
            (DataType::Time, Some(DeclaredSize::Digits(digits))) => format!("TIME({digits})"),
            (DataType::Timestamp, Some(DeclaredSize::Digits(digits @ 4..=6)))
            | (DataType::CoarseTimestamp { zoned: false }, Some(DeclaredSize::Digits(digits @ ..=3))) => {
                format!("TIMESTAMP({digits})")
            }
            (DataType::TimestampTz, Some(DeclaredSize::Digits(digits @ 4..=6)))
            | (DataType::CoarseTimestamp { zoned: true }, Some(DeclaredSize::Digits(digits @ ..=3))) => {
                format!("TIMESTAMP({digits}){zone}")
            }
            (DataType::Array(_), _) => format!("ARRAY<{}>", self.element().declared_type()),
            (data_type, _) => data_type.to_string(),
        }
    }

    /// Returns an array column with its type replaced by the element type. The `size` is kept, because it already
    /// describes the elements. Any other column is returned unchanged.
    pub fn element(&self) -> Self {
        let data_type = if let DataType::Array(element) = &self.data_type { element } else { &self.data_type };
        Self { data_type: data_type.clone(), ..self.clone() }
    }
}

/// The length or precision in a declared type such as `VARCHAR(20)`. It affects only the declared type, and never
/// changes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeclaredSize {
    /// `CHAR(n)` or `BINARY(n)`.
    Fixed(u32),
    /// `VARCHAR(n)` or `VARBINARY(n)`.
    Varying(u32),
    /// The number of fractional-second digits in a time or a timestamp.
    Digits(u8),
}

impl DeclaredSize {
    pub fn from_declared_type(declared: &str) -> Option<Self> {
        let (name, rest) = declared.split_once('(')?;
        let number = rest.split_once(')')?.0;
        match name {
            "CHAR" | "BINARY" => number.parse().ok().map(Self::Fixed),
            "VARCHAR" | "VARBINARY" => number.parse().ok().map(Self::Varying),
            "TIME" | "TIMESTAMP" => number.parse().ok().map(Self::Digits),
            _ => None,
        }
    }

    /// Returns a size at which readers neither truncate nor pad values of size `one` or `other`. `None` stands for the
    /// largest size.
    pub fn common_size(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        match (one?, other?) {
            (one, other) if one == other => Some(one),
            (Self::Digits(one), Self::Digits(other)) => Some(Self::Digits(one.max(other))),
            (Self::Fixed(one) | Self::Varying(one), Self::Fixed(other) | Self::Varying(other)) => {
                Some(Self::Varying(one.max(other)))
            }
            _ => None,
        }
    }
}

/// A table's columns and primary key. Key columns never hold NULL. All other columns may, because a delete carries only
/// its key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSchema {
    pub columns: Vec<Column>,
    /// Indexes into `columns`, in key order. Without a key, rows may repeat.
    pub key: Vec<usize>,
}

impl TableSchema {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().map(|&index| self.columns[index].name.clone()).collect()
    }
}

/// Whether this is the [`UNFIT_COLUMN`]. Its name has extra trailing underscores if the source table already has a
/// column of that name.
pub fn is_unfit_column(column: &Column) -> bool {
    column.data_type == DataType::String && column.name.trim_end_matches('_') == UNFIT_COLUMN
}

/// Whether Paimon reserves this name for one of its system columns.
pub fn is_reserved_name(name: &str) -> bool {
    name.starts_with("_KEY_") || name == "_SEQUENCE_NUMBER" || name == "_VALUE_KIND"
}

/// Prefixes an underscore to a name that Paimon reserves. A name that already looks like an escaped one, such as
/// `__VALUE_KIND`, gets an underscore too, so that two columns never end up with the same name.
#[inline]
pub fn escape_reserved_name(name: &str) -> Cow<'_, str> {
    let underscores = name.len() - name.trim_start_matches('_').len();
    if underscores > 0 && is_reserved_name(&name[underscores - 1..]) { format!("_{name}").into() } else { name.into() }
}
