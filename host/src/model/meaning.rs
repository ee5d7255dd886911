//! What `$metadata` says about a table of 1C besides its columns. A source records it, and the views read it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Ends the 1C name of the table that holds the sub-conto of an accounting register.
pub const EXT_DIMENSIONS: &str = "_ExtDimensions";

/// Its JSON is stored, so a change here must still read what earlier versions wrote.
/// A field is named without `_Key`, and a field of an accounting register also without `Dr` or `Cr`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meaning {
    /// The object itself, or the owner of a table part.
    pub object: String,
    /// All that `$metadata` declares, named as OData sends them.
    pub properties: Vec<String>,
    /// The object that each reference points at, as far as 1C publishes that object.
    pub targets: BTreeMap<String, String>,
    /// Of an accumulation or an accounting register.
    pub dimensions: Vec<String>,
    pub resources: Vec<String>,
    pub has_balance: bool,
    /// How many sub-conto one side of an accounting entry can have.
    pub ext_dimension_slots: usize,
}
