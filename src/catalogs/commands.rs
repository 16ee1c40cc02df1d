//! Updates entries for a command that has changed tables. A command lacks the pipeline's settings, so it finds the
//! catalogs in the lake, and their secrets in the environment, which must [trust](super::access) them. A catalog that
//! fails only causes a warning.

use std::collections::BTreeMap;

use super::access::Access;
use super::files::CatalogFolder;
use super::registrar::{OnFailure, Permission, Registrar, Registration, Target};
use super::running::TableRole;
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Kind, Result};
use crate::storage::Folder;
use crate::table::TableFolder;

/// Returns each catalog of the warehouse that has some of the wanted tables, with those tables.
async fn registered(
    warehouse: &Folder,
    env: &Environment,
    is_wanted: impl Fn(&TableId) -> bool,
) -> Result<Vec<(Registrar, Vec<TableFolder>)>> {
    let mut found = Vec::new();
    for folder in CatalogFolder::all(warehouse).await? {
        let mut tables = Vec::new();
        for id in folder.marked_tables().await?.iter().filter(|id| is_wanted(id)) {
            tables.push(TableFolder::open(warehouse, id, env).await?);
        }
        if tables.is_empty() {
            continue;
        }
        if folder.warehouse_url == warehouse.url() {
            found.push((Registrar::new(folder, &Access::default(), Permission::UpdateOnly), tables));
        } else {
            let (address, original) = (&folder.address, &folder.warehouse_url);
            tracing::warn!("the entries in {address} are left alone, because they are for the warehouse {original}");
        }
    }
    Ok(found)
}

/// Brings the entries that these tables have up to date.
pub async fn update_entries(warehouse: &Folder, env: &Environment, roles: &BTreeMap<TableId, TableRole>) -> Result<()> {
    for (registrar, tables) in registered(warehouse, env, |id| roles.contains_key(id)).await? {
        for table in tables {
            let id = table.id.clone();
            let update = async {
                let target = match roles.get(&id) {
                    // The pipeline removes the entry of a dropped table. It may also be creating the table again.
                    Some(TableRole::Dropped) => return Ok(()),
                    role => Target::read(table, role == Some(&TableRole::Followed)).await?,
                };
                registrar.update(&target, &mut Registration::default()).await
            };
            let Err(error) = update.await else { continue };
            let (catalog, help) = (registrar.address(), error.remedy().unwrap_or_default());
            tracing::warn!("the entry of {id} in {catalog} is behind until its pipeline updates it: {error}; {help}");
            if error.kind() == Kind::Unreachable {
                break;
            }
        }
    }
    Ok(())
}

/// Removes the entries that these tables have.
pub async fn remove_entries(
    warehouse: &Folder,
    env: &Environment,
    tables: &[&TableId],
    on_failure: OnFailure,
) -> Result<()> {
    for (registrar, tables) in registered(warehouse, env, |id| tables.contains(&id)).await? {
        registrar.withdraw(&tables, on_failure).await?;
    }
    Ok(())
}
