#![no_main]

inlet_fuzz::target!(PULSAR_ENTRIES);
