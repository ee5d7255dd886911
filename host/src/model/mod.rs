//! Tables, values and names. Nothing here does I/O.

pub mod copy;
pub mod names;
pub mod quote;
pub mod table;
pub mod value;
