//! Decides whether a pipeline may write a table that its last checkpoint does not list.
//!
//! The pipeline may write a table that it has created, or create one in an unused folder. It may also write an empty
//! table that someone has created for it, provided that the table keeps its columns and its key. Anything else requires
//! `--take-over`. A table of another pipeline in the warehouse is refused even with that flag.

use std::collections::BTreeSet;

use super::LakeContext;
use super::options::OWNER_OPTION;
use super::stored::StoredTable;
use crate::changelog::{DEAD_LETTER_DATABASE, TableId, TableSchema};
use crate::connector::STAGING_DATABASE;
use crate::error::{Error, Result};
use crate::table::format::Settings;
use crate::table::{Layout, Options, Version, views};

/// What a pipeline finds under the name of one of its tables.
pub(super) enum Occupant {
    /// Nothing, or a table that the pipeline has created.
    None,
    /// A table that someone else has made, and that has never had a row. It has these columns.
    EmptyTable(TableSchema),
    /// A table that someone else has made and filled.
    Table,
    /// The folder holds other files, but no Paimon table. The string names one of the files.
    Files(String),
}

impl LakeContext {
    /// Fails if the pipeline cannot write the table, even with `--take-over`.
    pub(super) async fn check_writable(&self, layout: &Layout) -> Result<()> {
        if let Some(owner) = layout.schema.options.get(OWNER_OPTION).filter(|owner| **owner != self.pipeline)
            && !super::state_folder(&self.warehouse, owner).file_names().await?.is_empty()
        {
            return Err(Error::setup(format!("the table {} belongs to the pipeline `{owner}`", layout.folder.id))
                .help(format!(
                    "carry that pipeline on with --name '{owner}', or use another warehouse; if it is retired, remove it \
                     with `inlet teardown --forget`"
                )));
        }
        layout.check_writable()
    }

    pub(super) fn may_take_over(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config.take_over)
    }

    /// Fails unless the pipeline may write the table and the folders of its views. This check writes nothing.
    pub(super) async fn check_may_claim(&self, table: &StoredTable) -> Result<Occupant> {
        let id = table.id();
        // This database holds unfinished copies. It is stored in the pipeline's own folder, so it has no other owner.
        if id.database == STAGING_DATABASE {
            return Ok(Occupant::None);
        }
        let mut asked = self.options_of(id);
        self.request_catalog_views(id, &mut asked, &Settings::new());
        let asked = Options::from_stored(&asked).map(|options| options.views);
        views::check_locations(&table.folder, &asked.unwrap_or_default()).await?;
        let occupant = self.occupant(table).await?;
        let cause = match &occupant {
            Occupant::Table => format!("the table {id} exists, and the pipeline `{}` did not create it", self.pipeline),
            Occupant::Files(file) => format!("the folder of the table {id} holds someone else's files, such as {file}"),
            Occupant::None | Occupant::EmptyTable(_) => return Ok(occupant),
        };
        if self.may_take_over() { Ok(occupant) } else { Err(ownership_error(id, cause)) }
    }

    async fn occupant(&self, StoredTable { folder, layout, version }: &StoredTable) -> Result<Occupant> {
        let Some(layout) = layout else {
            return Ok(folder.find_foreign_file().await?.map_or(Occupant::None, Occupant::Files));
        };
        Ok(match self.has_created(layout, version).await? {
            true => Occupant::None,
            false if version.snapshot.is_none() => Occupant::EmptyTable(layout.schema.table_schema()),
            false => Occupant::Table,
        })
    }

    /// Whether this pipeline has created the table. The pipeline's name in the options does not prove that, since the
    /// table may come from another warehouse or from a deleted pipeline of the same name.
    pub(super) async fn has_created(&self, layout: &Layout, version: &Version) -> Result<bool> {
        Ok(layout.schema.options.get(OWNER_OPTION) == Some(&self.pipeline)
            && (version.snapshot.is_none() || version.has_checkpoint_of(&layout.folder, &self.commit_user).await?))
    }
}

/// Fails if an empty table that someone else has created would lose a column or its key.
pub(super) fn check_nothing_is_lost(id: &TableId, existing: &TableSchema, wanted: &TableSchema) -> Result<()> {
    let [existing_key, wanted_key] = [existing, wanted].map(|schema| BTreeSet::from_iter(schema.key_names()));
    let lost = match existing.columns.iter().find(|column| wanted.column(&column.name).is_none()) {
        Some(column) => format!("its column `{}`", column.name),
        None if existing_key.is_empty() || existing_key == wanted_key => return Ok(()),
        None => format!("its key ({})", existing.key_names().join(", ")),
    };
    Err(ownership_error(id, format!("the table {id}, which this pipeline did not create, would lose {lost}")))
}

fn ownership_error(id: &TableId, cause: String) -> Error {
    let workaround = match id.database == DEAD_LETTER_DATABASE {
        true => "give the pipeline another name with --name",
        false => "leave the table out with --exclude",
    };
    Error::setup(cause).help(format!(
        "use another warehouse, {workaround}, delete the table with `inlet table drop`, or let inlet have it with \
         --take-over"
    ))
}
