#![no_main]

inlet_fuzz::target!(PROTOBUF);
