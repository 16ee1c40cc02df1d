#![no_main]

inlet_fuzz::target!(JSON_SCHEMA_MESSAGES);
