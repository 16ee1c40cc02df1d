//! The examples at the end of each command's `--help`.

pub const INLET: &str = "Examples:
  inlet check postgres://me@db:5432/shop ./lake
  inlet sync postgres://me@db:5432/shop ./lake --listen 8181
  inlet sql ./lake 'SELECT count(*) FROM public.orders'
  inlet verify postgres://me@db:5432/shop ./lake";

pub const SYNC: &str = "Examples:
  inlet sync mysql://me@db:3306/shop ./lake --once
  inlet sync postgres://me@db:5432/shop s3://bucket/lake --tables 'orders,audit_*' --views iceberg
  inlet sync kafka://broker:9092/orders s3://bucket/lake --primary-key id --group lake";

pub const RUN: &str = "Examples:
  inlet run shop.yaml --dry-run
  inlet run shop.yaml --listen 8181";

pub const CHECK: &str = "Examples:
  inlet check mysql://me@db:3306/shop
  inlet check postgres://me@db:5432/shop s3://bucket/lake
  inlet check shop.yaml --script";

pub const VERIFY: &str = "Examples:
  inlet verify postgres://me@db:5432/shop ./lake
  inlet verify shop.yaml --tables orders --repair";

pub const STATUS: &str = "Examples:
  inlet status ./lake
  inlet status s3://bucket/lake --json";

pub const SQL: &str = "Examples:
  inlet sql ./lake 'SELECT count(*) FROM shop.orders'
  inlet sql ./lake 'SELECT * FROM shop.orders' --format jsonl";

pub const CHANGES: &str = "Examples:
  inlet changes ./lake shop.orders --follow --consumer billing";

pub const TABLE: &str = "Examples:
  inlet table list ./lake
  inlet table describe ./lake shop.orders
  inlet table drop ./lake 'old_shop.*' --dry-run";

pub const RECOPY: &str = "Examples:
  inlet recopy ./lake 'shop.*'";

pub const SERVE: &str = "Examples:
  inlet serve s3://bucket/lake --listen 8181";

pub const TEARDOWN: &str = "Examples:
  inlet teardown postgres://me@db:5432/shop ./lake
  inlet teardown shop.yaml --forget";

pub const COMPLETIONS: &str = "Examples:
  inlet completions bash";

pub const SCHEMA: &str = "Examples:
  inlet schema";

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::cli::Arguments;

    #[test]
    fn every_command_has_examples_that_parse() {
        let inlet = Arguments::command();
        for command in inlet.get_subcommands().filter(|command| !command.is_hide_set()).chain([&inlet]) {
            for line in command.get_after_help().unwrap().to_string().lines().skip(1) {
                let parts = line.split('\'').enumerate();
                let words = parts
                    .flat_map(|(nth, part)| if nth % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
                assert!(Arguments::try_parse_from(words).is_ok(), "{line}");
            }
        }
    }
}
