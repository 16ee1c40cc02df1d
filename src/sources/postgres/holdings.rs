//! Finds the slots and publications of all pipelines in a database, and the warehouse that each belongs to.

use std::collections::BTreeMap;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::connection::{Connection, quote_identifier, quote_literal};
use super::names::{PipelineObjectName, pipeline_object_name};
use super::slot::{self, SlotState};
use crate::connector::{CheckpointLocation, ReplicationResources, ResourceOwner, WarehouseLocation};
use crate::error::{Kind, Result};

/// The names and comments of inlet's own publications, oldest first.
const COMMENTS_SQL: &str = "
    SELECT pubname::text, obj_description(oid, 'pg_publication') FROM pg_publication
    WHERE starts_with(pubname, 'inlet_') ORDER BY age(xmin) DESC";

/// The comment on a pipeline's own publication.
#[derive(PartialEq, Serialize, Deserialize)]
struct PublicationComment {
    warehouse: CheckpointLocation,
    slot: String,
}

/// Returns the identity of each pipeline that has created a publication, with the comment on that publication.
async fn own_publications(connection: &Connection) -> Result<Vec<(String, Option<PublicationComment>)>> {
    let publication = |row: &tokio_postgres::Row| {
        let identity = PipelineObjectName::parse(row.get(0)).filter(|name| name.digests.is_none())?.identity.to_owned();
        Some((identity, row.get::<_, Option<&str>>(1).and_then(|text| serde_json::from_str(text).ok())))
    };
    Ok(connection.query_all(COMMENTS_SQL, &[]).await?.iter().filter_map(publication).collect())
}

/// Records the warehouse and the slot in a comment on the pipeline's own publication, if it has one.
pub async fn record_warehouse(connection: &Connection, owner: &ResourceOwner, slot: &str) -> Result<()> {
    let wanted = PublicationComment { warehouse: owner.location.clone(), slot: slot.to_owned() };
    let publications = own_publications(connection).await?;
    if !publications.iter().any(|(identity, found)| *identity == owner.identity && found.as_ref() != Some(&wanted)) {
        return Ok(());
    }
    let (name, text) = (
        quote_identifier(&pipeline_object_name(&owner.identity)),
        quote_literal(&serde_json::json!(wanted).to_string()),
    );
    match connection.execute(&format!("COMMENT ON PUBLICATION {name} IS {text}")).await {
        // The pipeline may have been started by another role, which then owns the publication.
        Err(error) if error.kind() == Kind::Setup => {
            tracing::warn!(
                "cannot note the warehouse on the publication {name}, so `inlet check` cannot trace it: {error}"
            );
            Ok(())
        }
        outcome => outcome,
    }
}

pub async fn list(connection: &Connection, config: &Config) -> Result<Vec<ReplicationResources>> {
    let mut slots = BTreeMap::from_iter(slot::list_in_database(connection).await?);
    let holding = |identity, whereabouts, slot: String, state: Option<SlotState>| ReplicationResources {
        identity,
        warehouse: whereabouts,
        is_named_by_user: PipelineObjectName::parse(&slot).is_none(),
        is_named_in_settings: config.slot.as_ref() == Some(&slot),
        is_being_read: state.as_ref().is_some_and(|state| state.is_active),
        description: describe(&slot, state.as_ref()),
        slot,
    };
    let mut holdings = Vec::new();
    // If two pipelines have used the same slot name, the slot belongs to the later pipeline.
    for (identity, comment) in own_publications(connection).await?.into_iter().rev() {
        let (whereabouts, slot) = match comment {
            Some(PublicationComment { warehouse, slot }) => (WarehouseLocation::Known(warehouse), Some(slot)),
            None => (WarehouseLocation::Unknown, None),
        };
        let is_its_own = |slot: &String| PipelineObjectName::parse(slot).is_none_or(|name| name.identity == identity);
        let slot = slot.filter(|slot| slots.contains_key(slot) && is_its_own(slot));
        let slot = slot.unwrap_or_else(|| pipeline_object_name(&identity));
        let state = slots.remove(&slot);
        holdings.push(holding(Some(identity), whereabouts, slot, state));
    }
    for (slot, state) in slots {
        // If the user supplies the publication, it has no comment from inlet. The slot's name then ends in digests of
        // the warehouse's location and machine.
        let name = PipelineObjectName::parse(&slot);
        let whereabouts = match name.as_ref().and_then(|name| name.digests) {
            Some(digests) => WarehouseLocation::Digests(digests.map(String::from)),
            None => WarehouseLocation::Unknown,
        };
        let identity = name.map(|name| name.identity.to_owned());
        if identity.is_some() || config.slot.as_ref() == Some(&slot) {
            holdings.push(holding(identity, whereabouts, slot, Some(state)));
        }
    }
    Ok(holdings)
}

fn describe(name: &str, slot: Option<&SlotState>) -> String {
    match slot {
        Some(slot) => {
            format!("the replication slot {name}, which holds {} of log", HumanBytes(slot.retained_bytes.unwrap_or(0)))
        }
        None => format!("the publication {name}, which has no slot"),
    }
}
