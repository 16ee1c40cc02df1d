//! Fetches the documents of updates, for collections that keep no post-images.
//!
//! The server's own `updateLookup` takes a query for each update, and returns a later version, which would tear
//! transactions. Here the updates of a stretch share their queries, which read a snapshot at the stretch's end.

use std::collections::{BTreeMap, HashSet};

use bson::{Bson, Document, RawDocument, doc};
use futures::TryStreamExt;

use super::collection::id_of;
use super::connection::{Connection, code, documents};
use super::copy::key_of;
use super::events::write;
use super::log::MongoLog;
use super::time::ClusterTime;
use crate::changelog::{RowKind, TableId};
use crate::error::{Kind, Result};
use crate::sources::database::Tables;
use crate::sources::documents::{ID, malformed};
use crate::units::MIB;

const BYTES_OF_IDS_IN_A_QUERY: usize = MIB;

pub struct Lookups {
    /// The keys whose last event so far is an update without its document.
    wanted: BTreeMap<TableId, HashSet<Vec<u8>>>,
    /// Documents newer than the stream have been read, and it is past them from here on.
    pub exact_from: ClusterTime,
    run_began: ClusterTime,
    warned: HashSet<(TableId, bool)>,
}

impl Lookups {
    pub fn new(now: ClusterTime) -> Self {
        Self { wanted: BTreeMap::new(), exact_from: ClusterTime::default(), run_began: now, warned: HashSet::new() }
    }

    pub fn want(&mut self, id: &TableId, key: &RawDocument) -> Result<()> {
        self.wanted.entry(id.clone()).or_default().insert(key_of(key)?.into_bytes());
        Ok(())
    }

    pub fn forget(&mut self, id: &TableId, document: &RawDocument) -> Result<()> {
        if let Some(keys) = self.wanted.get_mut(id) {
            keys.remove(key_of(document)?.as_bytes());
        }
        Ok(())
    }

    pub fn forget_all(&mut self, id: &TableId) {
        self.wanted.remove(id);
    }

    /// `time` is that of the last event so far.
    pub async fn run(
        &mut self,
        time: ClusterTime,
        connection: &Connection,
        tables: &mut Tables<MongoLog>,
    ) -> Result<()> {
        for (id, keys) in std::mem::take(&mut self.wanted) {
            let (mut ids, mut bytes) = (Vec::new(), 0);
            for (nth, key) in keys.iter().enumerate() {
                ids.push(Bson::try_from(id_of(RawDocument::from_bytes(key).map_err(malformed)?)?).map_err(malformed)?);
                bytes += key.len();
                if bytes > BYTES_OF_IDS_IN_A_QUERY || nth + 1 == keys.len() {
                    let query = doc! {"find": &id.table, "filter": {ID: {"$in": std::mem::take(&mut ids)}}, "batchSize": i32::MAX};
                    self.fetch(&id, query, time, connection, tables).await?;
                    bytes = 0;
                }
            }
        }
        Ok(())
    }

    async fn fetch(
        &mut self,
        id: &TableId,
        mut query: Document,
        time: ClusterTime,
        connection: &Connection,
        tables: &mut Tables<MongoLog>,
    ) -> Result<()> {
        query.insert("readConcern", doc! {"level": "snapshot", "atClusterTime": time});
        if read(id, query.clone(), connection, tables).await?.is_ok() {
            return Ok(());
        }
        // The server keeps snapshots for five minutes. A document that is gone by now has its delete ahead.
        query.insert("readConcern", doc! {"level": "majority", "afterClusterTime": time});
        match read(id, query, connection, tables).await?.map_err(|error| connection.explain(error)) {
            // So has a collection that is gone.
            Err(error) if error.kind() != Kind::Data => return Err(error),
            _ => {}
        }
        // Holding checkpoints back for newer events too could hold them for ever.
        let is_backlog = time <= self.run_began;
        if is_backlog {
            self.exact_from = connection.now().await?;
        }
        if self.warned.insert((id.clone(), is_backlog)) {
            let effect = match is_backlog {
                true => "the next checkpoint waits until the backlog is read",
                false => "until the pipeline has caught up, a checkpoint can show part of a transaction",
            };
            tracing::warn!(
                "the server no longer has the versions that updates of {id} made, so {effect}; \
                 changeStreamPreAndPostImages on the collection prevents this"
            );
        }
        Ok(())
    }
}

/// The inner error is the server's refusal.
async fn read(
    id: &TableId,
    query: Document,
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
) -> Result<mongodb::error::Result<()>> {
    let refused = |error| if code(&error).is_some() { Ok(Err(error)) } else { Err(connection.explain(error)) };
    let mut batches = match connection.cursor(&id.database, query).await {
        Ok(batches) => batches,
        Err(error) => return refused(error),
    };
    loop {
        let batch = match batches.try_next().await {
            Ok(Some(batch)) => batch,
            Ok(None) => return Ok(Ok(())),
            Err(error) => return refused(error),
        };
        for document in documents(&batch)? {
            write(tables, id, document?, RowKind::Update).await?;
        }
    }
}
