//! The `sink` block, and the sink that it stands for.

use super::lake::{LakeConfig, LakeSink};
use super::stream::kafka::{KafkaConfig, KafkaOutput};
use super::stream::values::Values;
use super::stream::{RESEND_KEY, StreamSink};
use crate::connector::{Sink, SinkContext};
use crate::error::Result;
use crate::settings::{Block, one_of};
use crate::storage::Folder;
use crate::units::parse_flag;

pub const LAKE: &str = "paimon";

pub enum SinkConfig {
    Lake(LakeConfig),
    Kafka { config: Box<KafkaConfig>, resends: bool },
    Values { config: Values, resends: bool },
}

impl SinkConfig {
    pub fn parse(block: &mut Block, mirror: bool, take_over: bool) -> Result<Self> {
        let kind = block.required("type", one_of(&[LAKE, "iceberg", "kafka", "values"]))?;
        if kind == LAKE || kind == "iceberg" {
            let config = if kind == LAKE { LakeConfig::parse(block)? } else { LakeConfig::parse_iceberg(block)? };
            return Ok(Self::Lake(config.with_take_over(take_over)));
        }
        let resends = block.optional(RESEND_KEY, parse_flag)?.unwrap_or(true);
        Ok(match kind {
            "kafka" => Self::Kafka { config: Box::new(KafkaConfig::parse(block, mirror)?), resends },
            _ => Self::Values { config: Values::parse(block)?, resends },
        })
    }

    /// The `type` of its block, which for any lake is `paimon`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Lake(_) => LAKE,
            Self::Kafka { .. } => "kafka",
            Self::Values { .. } => "values",
        }
    }

    /// For logs, so it holds no password.
    pub fn describe(&self, warehouse: &Folder) -> String {
        match self {
            Self::Lake(_) => warehouse.to_string(),
            Self::Kafka { config, .. } => format!("{}, with its checkpoints in {warehouse}", config.describe()),
            Self::Values { .. } => format!("stdout, with its checkpoints in {warehouse}"),
        }
    }

    pub fn lake(&self) -> Option<&LakeConfig> {
        if let Self::Lake(config) = self { Some(config) } else { None }
    }

    pub fn is_lake(&self) -> bool {
        matches!(self, Self::Lake(_))
    }

    /// Whether a stream shows the old row of an update, and the whole row of a delete.
    pub fn wants_old_images(&self) -> bool {
        match self {
            Self::Lake(_) => false,
            Self::Kafka { .. } => true,
            Self::Values { config, .. } => config.prints,
        }
    }

    pub fn open(&self, context: SinkContext) -> Result<Box<dyn Sink>> {
        let SinkContext { env, identity, source_can_copy_again, .. } = context;
        Ok(match self {
            Self::Lake(config) => Box::new(LakeSink::new(Some(config.clone()), &context)),
            Self::Kafka { config, resends } => Box::new(StreamSink::new(
                Box::new(KafkaOutput::new(config, identity, env)?),
                *resends && source_can_copy_again,
                &context,
            )),
            Self::Values { config, resends } => {
                Box::new(StreamSink::new(Box::new(config.clone()), *resends && source_can_copy_again, &context))
            }
        })
    }
}
