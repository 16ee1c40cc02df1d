#![no_main]

inlet_fuzz::target!(AVRO_MESSAGES);
