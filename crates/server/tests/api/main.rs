//! The server over real sockets on loopback, with scripted models.

mod connections;
mod dialects;
mod guards;
mod harness;
mod load;
mod memory;
mod requests;
mod spellings;
mod state;
