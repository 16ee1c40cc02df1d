//! The names of the slot and the publications that a pipeline makes for itself.
//!
//! A pipeline with its own publications records its warehouse in a comment on them. A pipeline with a *given*
//! publication, one that someone else maintains, may create nothing but a slot, so the slot's name ends in digests of
//! the warehouse's location and host. By those digests, inlet recognizes a slot that a deleted pipeline of this
//! warehouse has left behind.

use crate::connector::ResourceOwner;

const PREFIX: &str = "inlet_";
const IDENTITY_DIGITS: usize = 12;
const DIGEST_DIGITS: usize = 8;

/// The name of a pipeline's main publication, and of the slot that goes with it.
pub fn pipeline_object_name(identity: &str) -> String {
    format!("{PREFIX}{identity}")
}

/// The name of the slot that goes with a given publication.
pub fn slot_name_with_location(owner: &ResourceOwner) -> String {
    format!("{}_{}", pipeline_object_name(&owner.identity), owner.location.place.digests().concat())
}

/// The parts of a name that [`pipeline_object_name`] or [`slot_name_with_location`] has made.
pub struct PipelineObjectName<'a> {
    pub identity: &'a str,
    pub digests: Option<[&'a str; 2]>,
}

impl<'a> PipelineObjectName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let is_hex = |text: &str, digits| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let name = name.strip_prefix(PREFIX)?;
        let (identity, digests) = match name.split_once('_') {
            Some((identity, place)) if is_hex(place, 2 * DIGEST_DIGITS) => {
                (identity, Some(place.split_at(DIGEST_DIGITS).into()))
            }
            _ => (name, None),
        };
        is_hex(identity, IDENTITY_DIGITS).then_some(Self { identity, digests })
    }

    /// Whether the name belongs to this pipeline. The host is not compared, because a container gets a new host name at
    /// each start.
    pub fn belongs_to(&self, owner: &ResourceOwner) -> bool {
        let [location, _] = owner.location.place.digests();
        self.identity == owner.identity && self.digests.is_none_or(|[own, _]| own == location)
    }
}

pub fn is_name_of_pipeline(name: &str, owner: &ResourceOwner) -> bool {
    PipelineObjectName::parse(name).is_some_and(|name| name.belongs_to(owner))
}
