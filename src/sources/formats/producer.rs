//! Which connector and which database a message is from, beyond the two parts of its table's name.

use serde::{Deserialize, Serialize};

use super::event::Name;

/// The sender of a table's messages. A part that is `None` is unknown, and agrees with any other.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Producer<'a> {
    /// Debezium's name for the connector, or the tenant and the namespace of a Pulsar topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connector: Option<Name<'a>>,
    /// What holds the table's schema: a database of Postgres or SQL Server, or a container of Oracle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<Name<'a>>,
}

impl Producer<'_> {
    pub fn is_unknown(&self) -> bool {
        self.connector.is_none() && self.catalog.is_none()
    }

    #[inline]
    pub fn agrees_with(&self, other: &Producer) -> bool {
        agree(&self.connector, &other.connector) && agree(&self.catalog, &other.catalog)
    }

    /// Takes the parts that only the other has.
    #[inline]
    pub fn complete_from(&mut self, other: &Producer) {
        for (own, told) in [(&mut self.connector, &other.connector), (&mut self.catalog, &other.catalog)] {
            if let (None, Some(told)) = (&*own, told) {
                *own = Some(told.to_string().into());
            }
        }
    }

    /// Other names for this producer's lake database, the best first. They are needed when the `first` producer has
    /// taken the name that the messages give.
    pub fn databases_apart_from(&self, first: &Producer, database: &str) -> Vec<String> {
        let catalog = self.catalog.as_deref().filter(|_| !agree(&self.catalog, &first.catalog));
        let both = self.connector.as_ref().zip(self.catalog.as_ref()).map(|(one, other)| format!("{one}_{other}"));
        let prefixes = [catalog, self.connector.as_deref(), both.as_deref()].into_iter().flatten();
        prefixes.map(|prefix| format!("{}_{database}", prefix.replace('/', "_"))).collect()
    }
}

#[inline]
fn agree(one: &Option<Name>, other: &Option<Name>) -> bool {
    one.as_deref().zip(other.as_deref()).is_none_or(|(one, other)| one == other)
}
