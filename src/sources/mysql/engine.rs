//! Classifies storage engines by whether a table's row events describe the rows that it really holds.

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Engine {
    InnoDb,
    /// Stores the rows that it logs, like InnoDB, but has no snapshots and no foreign keys. MyISAM is an example.
    #[default]
    Plain,
    /// Loses its rows when the server restarts. The binlog does not always record that.
    Memory,
    /// Logs rows but does not store them.
    Blackhole,
    /// Presents the rows of several MyISAM tables, called its members. A change is logged only for the table that the
    /// statement wrote to.
    Merge,
    /// Presents rows that are stored outside this server and can be changed there.
    Remote,
}

impl Engine {
    pub fn from_name(name: &str) -> Self {
        match name.to_lowercase().as_str() {
            "innodb" => Self::InnoDb,
            "memory" => Self::Memory,
            "blackhole" => Self::Blackhole,
            "mrg_myisam" => Self::Merge,
            "federated" | "connect" | "spider" | "sphinx" | "oqgraph" => Self::Remote,
            _ => Self::Plain,
        }
    }

    pub fn logs_its_rows(self) -> bool {
        matches!(self, Self::InnoDb | Self::Plain | Self::Memory)
    }

    /// Whether unique indexes really are unique. Rows that come from other tables can violate them.
    pub fn enforces_keys(self) -> bool {
        !matches!(self, Self::Merge | Self::Remote)
    }
}
