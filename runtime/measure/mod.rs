//! What collectives and whole steps cost: the probes and the suite, after scripts of Cptz's nccl-learning course.

pub mod probes;
pub mod suite;
