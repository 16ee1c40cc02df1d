//! Identifies the connector and the database that a message comes from. This distinguishes tables of the same name.

use serde::{Deserialize, Serialize};

use super::event::Name;

/// The sender of a table's messages. A part that is `None` is unknown, and agrees with any other.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Producer<'a> {
    /// Debezium's name for the connector, or the tenant and the namespace of a Pulsar topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connector: Option<Name<'a>>,
    /// The level above the table's schema. It is a database in Postgres or SQL Server, and a container in Oracle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<Name<'a>>,
}

impl Producer<'_> {
    pub fn is_unknown(&self) -> bool {
        self.connector.is_none() && self.catalog.is_none()
    }

    #[inline]
    pub fn is_compatible_with(&self, other: &Producer) -> bool {
        are_compatible(&self.connector, &other.connector) && are_compatible(&self.catalog, &other.catalog)
    }

    /// Fills in each unknown part from `other`.
    #[inline]
    pub fn complete_from(&mut self, other: &Producer) {
        for (own_part, other_part) in [(&mut self.connector, &other.connector), (&mut self.catalog, &other.catalog)] {
            if let (None, Some(other_part)) = (&*own_part, other_part) {
                *own_part = Some(other_part.to_string().into());
            }
        }
    }

    /// Returns alternative names for this producer's lake database, in order of preference. They are needed when the
    /// `first` producer already has a table under the name in the messages.
    pub fn alternative_databases(&self, first: &Producer, database: &str) -> Vec<String> {
        let catalog = self.catalog.as_deref().filter(|_| !are_compatible(&self.catalog, &first.catalog));
        let both = self.connector.as_ref().zip(self.catalog.as_ref()).map(|(one, other)| format!("{one}_{other}"));
        let prefixes = [catalog, self.connector.as_deref(), both.as_deref()].into_iter().flatten();
        prefixes.map(|prefix| format!("{}_{database}", prefix.replace('/', "_"))).collect()
    }
}

#[inline]
fn are_compatible(one: &Option<Name>, other: &Option<Name>) -> bool {
    one.as_deref().zip(other.as_deref()).is_none_or(|(one, other)| one == other)
}
