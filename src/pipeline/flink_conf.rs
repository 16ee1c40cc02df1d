//! The settings of the Flink cluster that a pipeline file may carry, under `flink-conf`.

use crate::error::Result;
use crate::settings::{Block, FLINK_PREFIX, Setting, notice_ignored, parse_java_duration};

/// Turns Flink's settings into the keys of inlet that mean the same, unless the file or a flag has set those. The settings
/// of Flink's file systems move to the sink's block, where a lake takes them. `pipeline_keys.txt` ignores all others.
pub fn apply(pipeline: &mut Block, sink: &mut Block) -> Result<()> {
    for key in ["flink-conf.execution.checkpointing.interval", "execution.checkpointing.interval"] {
        let interval = pipeline.optional(key, |text| match parse_java_duration(text)?.as_millis() {
            0 => Err("it must be longer than zero".into()),
            millis => Ok(format!("{millis}ms")),
        })?;
        set_default(pipeline, key, ("checkpoint-interval", interval));
    }
    for setting in pipeline.take_prefixed("flink-conf.env.java.") {
        let key = format!("flink-conf.env.java.{}", setting.key);
        match setting.value.split_whitespace().find_map(|option| option.strip_prefix("-Duser.timezone=")) {
            Some(zone) => set_default(pipeline, &key, ("local-time-zone", Some(zone.to_owned()))),
            None => notice_ignored(&key, "inlet runs no JVM"),
        }
    }
    pipeline
        .optional("flink-conf", |text| if text.is_empty() { Ok(()) } else { Err("it takes a block of keys".into()) })?;
    let with_prefix = |setting: Setting| Setting { key: format!("{FLINK_PREFIX}{}", setting.key), ..setting };
    sink.settings.extend(pipeline.take_prefixed(FLINK_PREFIX).into_iter().map(with_prefix));
    Ok(())
}

/// Removes the settings that [`apply`] has moved to the sink's block, and that the sink has not taken.
pub fn ignore_rest(sink: &mut Block) {
    for setting in sink.settings.extract_if(.., |setting| setting.key.starts_with(FLINK_PREFIX)) {
        notice_ignored(&setting.key, "It sets up a file system of Flink");
    }
}

fn set_default(pipeline: &mut Block, flinks_key: &str, (key, value): (&str, Option<String>)) {
    let Some(value) = value else { return };
    match pipeline.peek(key) {
        None => pipeline.set(key, value),
        Some(given) if given == value => {}
        Some(_) => notice_ignored(flinks_key, &format!("`{key}` is set too")),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::pipeline::Definition;
    use crate::registry::REGISTRY;
    use crate::settings::parse_yaml;

    #[test]
    fn flinks_interval_is_the_checkpoint_interval_unless_that_is_set() {
        for (keys, seconds) in [
            ("flink-conf: {execution.checkpointing.interval: 3 min, fs.default-scheme: x}", 180),
            ("flink-conf: {execution: {checkpointing: {interval: 2000}}}", 2),
            ("execution.checkpointing.interval: 4s", 4),
            ("checkpoint-interval: 1s, flink-conf.execution.checkpointing.interval: 5s", 1),
            ("execution.checkpointing.interval: 4s, execution.checkpointing.mode: EXACTLY_ONCE", 4),
            ("flink-conf: ~", 10),
            ("local-time-zone: systemDefault", 10),
        ] {
            let text = format!("source: {{type: file, path: x}}\nsink: {{type: values}}\npipeline: {{{keys}}}");
            let blocks = parse_yaml("p.yaml", &text, &REGISTRY.key_catalog(), &|_| None).unwrap();
            let definition = Definition::parse(blocks, "state", &REGISTRY).unwrap();
            assert_eq!(definition.checkpoint_interval, Duration::from_secs(seconds), "{keys}");
        }
    }
}
