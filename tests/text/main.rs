//! Language models' data and commands. Every model and tokenizer is made here, and the hub is a mock on localhost.

#[allow(dead_code)] // Other test crates use the rest.
#[path = "../models/fixtures.rs"]
mod fixtures;
#[allow(dead_code, unused_macros)] // Other test crates use the rest.
#[path = "../training/ranks.rs"]
mod ranks;

mod chat;
mod commands;
mod documents;
mod hub;
mod order;
mod support;
mod token_files;
mod training;
