//! Cascades, whose causes must be in the lake's types, as the rows that they are to find are.

use super::{Log, Shape, Tables};
use crate::changelog::{Cascade, Change, Reference, TableId};
use crate::error::{Error, Result};

impl<L: Log> Tables<L> {
    /// Whether the lake can match a foreign key's columns as the source does.
    pub fn can_match(&self, reference: &Reference) -> bool {
        let (Some(child), Some(parent)) = (self.get(&reference.child), self.get(&reference.parent)) else {
            return false;
        };
        let (child, parent) = (&child.plan, &parent.plan);
        reference.columns.iter().zip(&reference.parent_columns).all(|(&ours, &theirs)| {
            let same_type = child.schema.columns[ours].data_type == parent.schema.columns[theirs].data_type;
            same_type && child.is_exact(ours) && parent.is_exact(theirs)
        })
    }

    /// To be called at the start of a copy. If cascades can reach the table, the sink is told ahead of its rows.
    pub async fn warn_of_cascades(&self, id: &TableId) -> Result<()> {
        match self.shape(id).is_some_and(|shape| shape.takes_cascades()) {
            true => self.announce(id, Change::Cascade(Cascade::notice())).await,
            false => Ok(()),
        }
    }

    /// Takes causes in decoded values. It may overtake the parent's rows.
    pub async fn announce_cascade(&self, parent: &TableId, mut cascade: Cascade) -> Result<()> {
        let Some(table) = self.get(parent) else { return Ok(()) };
        for cause in &mut cascade.causes {
            let columns = &cascade.references[cause.reference].parent_columns;
            for (value, &column) in
                cause.new.iter_mut().chain([&mut cause.old]).flat_map(|it| it.iter_mut().zip(columns))
            {
                *value = table.plan.value(column, value).ok_or_else(|| {
                    Error::data(format!("a foreign key refers to a value of {parent} that its lake type cannot hold"))
                        .help("correct `type-mapping`")
                })?;
            }
        }
        self.announce(parent, Change::Cascade(cascade)).await
    }
}
