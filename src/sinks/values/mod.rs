//! Prints each event on a line of stdout, in the form of Flink CDC's `values` sink.

use std::io::Write;

use async_trait::async_trait;

use super::stream::records::{Record, Row};
use super::stream::{Output, STREAM_KEYS, StreamSink, StreamTable, parse_resend_enabled};
use crate::changelog::{TableId, escape_control_chars, value_to_text};
use crate::connector::{Sink, SinkConfig, SinkContext, SinkDescriptor};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet, one_of};
use crate::storage::Folder;
use crate::units::parse_flag;

pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    kind: "values",
    keys: &[STREAM_KEYS, KEYS],
    build: |block, _| Ok(Box::new(Values::parse(block)?)),
    // No command can open this sink from a checkpoint alone, without the pipeline's settings.
    reopen: None,
};
inventory::submit!(&DESCRIPTOR);

const KEYS: KeySet = KeySet(include_str!("keys.txt"));

#[derive(Clone)]
struct Values {
    print_enabled: bool,
    /// Whether a table is printed again in full when its rows have changed without row events.
    resend_enabled: bool,
}

impl Values {
    fn parse(block: &mut Block) -> Result<Self> {
        let resend_enabled = parse_resend_enabled(block)?;
        // This key of Flink CDC is accepted only with the value `false`, which has no effect.
        block.optional("error.on.schema.change", one_of(&["false"]))?;
        Ok(Self { print_enabled: KEYS.read(block, "print.enabled", parse_flag)?, resend_enabled })
    }

    /// Prints the lines. Control characters are escaped, so that each event is one line and no value can control the
    /// terminal.
    fn print(&self, lines: impl Iterator<Item = String>) -> Result<()> {
        let text = if self.print_enabled {
            lines.map(|line| escape_control_chars(&line) + "\n").collect()
        } else {
            String::new()
        };
        std::io::stdout().lock().write_all(text.as_bytes()).map_err(stdout_error)
    }
}

impl SinkConfig for Values {
    fn kind(&self) -> &'static str {
        DESCRIPTOR.kind
    }

    fn describe(&self, state_folder: &Folder) -> String {
        format!("stdout, with its checkpoints in {state_folder}")
    }

    fn open(&self, context: &SinkContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(StreamSink::new(Box::new(self.clone()), self.resend_enabled, context)))
    }
}

fn stdout_error(error: std::io::Error) -> Error {
    Error::setup(format!("cannot print the events: {error}"))
        .help("check the file or pipe that stdout is redirected to")
}

#[async_trait]
impl Output for Values {
    async fn open(&mut self) -> Result<()> {
        Ok(())
    }

    fn wants_old_images(&self) -> bool {
        self.print_enabled
    }

    fn destination(&self, _: &TableId) -> String {
        "stdout".into()
    }

    async fn set_schema(&mut self, StreamTable { id, schema, .. }: &StreamTable, is_new: bool) -> Result<()> {
        let columns = schema.columns.iter().enumerate().map(|(index, column)| {
            format!(
                "`{}` {}{}",
                column.name,
                column.data_type,
                if schema.key.contains(&index) { " NOT NULL" } else { "" }
            )
        });
        let (columns, key) = (Vec::from_iter(columns).join(","), schema.key_names().join(";"));
        let event = if is_new { "CreateTableEvent" } else { "SchemaChangeEvent" };
        self.print(
            [format!("{event}{{tableId={id}, schema=columns={{{columns}}}, primaryKeys={key}, options=()}}")]
                .into_iter(),
        )
    }

    async fn write(&mut self, StreamTable { id, schema, .. }: &mut StreamTable, records: &[Record<'_>]) -> Result<()> {
        let values = |row: Option<Row>| {
            let columns = row
                .iter()
                .flat_map(|row| schema.columns.iter().enumerate().map(|(index, column)| (row.value(index), column)));
            let texts = columns.map(|(value, column)| {
                value.map_or("(unchanged)".into(), |value| value_to_text(&value, &column.data_type))
            });
            Vec::from_iter(texts).join(", ")
        };
        self.print(records.iter().map(|record| {
            let (before, after, operation) = match *record {
                Record::Insert(row) => (None, Some(row), "INSERT"),
                Record::Update(old, new) => (old, Some(new), "UPDATE"),
                Record::Delete(row) => (Some(row), None, "DELETE"),
                Record::Truncate => return format!("TruncateTableEvent{{tableId={id}}}"),
                Record::Drop => return format!("DropTableEvent{{tableId={id}}}"),
            };
            format!(
                "DataChangeEvent{{tableId={id}, before=[{}], after=[{}], op={operation}, meta=()}}",
                values(before),
                values(after)
            )
        }))
    }

    async fn flush(&mut self) -> Result<()> {
        std::io::stdout().flush().map_err(stdout_error)
    }
}
