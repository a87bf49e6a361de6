//! The server over real sockets on loopback, with scripted models.

mod connections;
mod defaults;
mod dialects;
mod editors;
mod families;
mod guards;
mod harness;
mod load;
mod memory;
mod pictures;
mod requests;
mod spellings;
mod state;
mod switching;
