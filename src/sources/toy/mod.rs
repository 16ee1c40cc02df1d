//! The smallest source, as an example and for tests. It inserts the numbers from 1 to `up-to` into `toy.numbers`.

use std::sync::Arc;

use async_trait::async_trait;

use crate::changelog::{
    BatchBuilder, Change, Column, DataType, Datum, Position, RowKind, SavedState, SourceState, TableId, TableSchema,
};
use crate::connector::{BarrierRequest, Link, Source, SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::settings::KeySet;
use crate::units::parse_count;

const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "toy",
    title: "the toy",
    url: UrlForm {
        schemes: &["toy"],
        example: "toy://3",
        set_keys: |block, _scheme, rest| {
            block.set("up-to", rest);
            Ok(())
        },
    },
    keys: &[KEYS],
    selection_keys: &[],
    can_copy_again: false,
    build: |block, _| Ok(Arc::new(Counter { up_to: KEYS.read(block, "up-to", |text| parse_count(text, 0))? })),
};
inventory::submit!(&DESCRIPTOR);

struct Counter {
    up_to: u32,
}

#[async_trait]
impl Source for Counter {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        format!("toy://{}", self.up_to)
    }

    fn default_name(&self) -> String {
        "toy".into()
    }

    async fn check(&self) -> Result<()> {
        Ok(())
    }

    async fn run(&self, Link { context, output, mut requests, .. }: Link) -> Result<()> {
        let table = TableId::new("toy", "numbers");
        let schema = Arc::new(TableSchema { columns: vec![Column::new("number", DataType::BigInt)], key: vec![0] });
        let already_sent: u32 = match &context.resume_state {
            Some(state) => {
                output.send_resumed(&table, schema.clone()).await?;
                state.details.read()?
            }
            None => {
                output.send_change(&table, Change::Schema(schema.clone())).await?;
                0
            }
        };

        let mut rows = BatchBuilder::new(&schema);
        for number in already_sent + 1..=self.up_to {
            rows.push(0, &Datum::Integer(number.into()))?;
            rows.end_row(RowKind::Insert);
        }
        output.send_rows(&table, Some(&mut rows)).await?;

        // The pipeline asks for a *barrier* when it wants a checkpoint. A barrier holds the state from which the source
        // would resume. Nothing more will come, so every barrier has the same state.
        let sent = already_sent.max(self.up_to);
        let state = SourceState { position: Position(sent.to_string()), details: SavedState::from_value(&sent)? };
        while !context.once && requests.next().await != BarrierRequest::Stop {
            context.metrics.lag.set_read_up_to(context.env.now());
            output.send_barrier(state.clone(), false).await?;
        }
        // `true` marks the last barrier. With `--once`, it is the only one.
        output.send_barrier(state, true).await
    }
}
