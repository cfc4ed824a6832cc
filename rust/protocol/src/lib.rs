//! The Sockets Direct Protocol as a state machine.

#![no_std]
