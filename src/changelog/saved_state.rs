//! The state that one component, such as the source or the sink, stores in a checkpoint record.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::error::{Error, Result};

/// JSON that is read only by the component that wrote it. It is kept as text, because a parsed tree takes twenty times
/// the memory.
///
/// Two states are equal if their text is equal. A saved type must therefore serialize in a fixed order, and cannot
/// contain hash maps.
#[derive(Clone, Debug)]
pub struct SavedState(Arc<RawValue>);

impl SavedState {
    pub fn from_value(state: &impl Serialize) -> Result<Self> {
        Ok(Self(to_raw_value(state).map_err(Error::internal)?.into()))
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.0.get()).map_err(Error::internal)
    }

    pub fn read_or_default<T: DeserializeOwned + Default>(state: Option<&Self>) -> Result<T> {
        state.map_or_else(|| Ok(T::default()), Self::read)
    }
}

impl PartialEq for SavedState {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

impl Serialize for SavedState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SavedState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer).map(|text| Self(text.into()))
    }
}
