//! Fields of 1C objects, and the OData properties each one turns into.

use crate::record::{EMPTY_DATE, EMPTY_GUID};

/// The 1C type of a field `F`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `Edm.String`.
    String,
    /// `Edm.Boolean`.
    Boolean,
    /// `Edm.DateTime`.
    Date,
    /// `Edm.Int16`.
    Int16,
    /// `Edm.Int32`.
    Int32,
    /// `Edm.Int64`.
    Int64,
    /// `Edm.Double`: any fractional number.
    Double,
    /// `F_Key`, pointing at the named object.
    Reference(String),
    /// `Edm.Guid` without the `_Key` suffix.
    Uuid,
    /// `Edm.String` holding a member's name.
    Enumeration,
    /// `F` and `F_Type`.
    Composite,
    /// `F` (a stream, never sent), `F_Base64Data`, and a MIME type in `F_Type`.
    ValueStorage,
    /// The complex `TypeDescription`. Its value in a record is a comma-separated list of types.
    TypeDescription,
    /// Declared with this type name, and sent as text.
    Edm(String),
}

impl Kind {
    /// A reference to `object`.
    pub fn reference(object: &str) -> Self {
        Self::Reference(object.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Attribute,
    Dimension,
    Resource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub name: String,
    pub kind: Kind,
    pub role: Role,
    /// An accounting field kept once for the debit side and once for the credit side.
    pub split: bool,
}

/// What a property holds, as far as sending and comparing it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Text,
    Number,
    Boolean,
    Date,
    Guid,
    CompositeValue,
    CompositeType,
    Stream,
    TypeDescription,
}

#[derive(Clone, Debug)]
pub(crate) struct Property {
    pub name: String,
    pub edm: String,
    pub form: Form,
    /// The object a reference points at.
    pub target: Option<String>,
    pub key: bool,
    /// In a row: the value is that of the row's owner or recorder.
    pub inherited: bool,
}

impl Property {
    pub fn empty_value(&self) -> &'static str {
        match self.form {
            Form::Number => "0",
            Form::Boolean => "false",
            Form::Date => EMPTY_DATE,
            Form::Guid => EMPTY_GUID,
            Form::CompositeType => "StandardODATA.Undefined",
            _ => "",
        }
    }
}

impl Field {
    pub fn new(name: &str, kind: Kind, role: Role) -> Self {
        Self { name: name.into(), kind, role, split: false }
    }

    pub fn attribute(name: &str, kind: Kind) -> Self {
        Self::new(name, kind, Role::Attribute)
    }

    /// The same field under its name plus `suffix`, as virtual tables and the two sides name it.
    pub fn suffixed(&self, suffix: &str) -> Self {
        Self::new(&format!("{}{suffix}", self.name), self.kind.clone(), self.role)
    }

    pub fn properties(&self) -> Vec<Property> {
        if self.split {
            return ["Dr", "Cr"].iter().flat_map(|side| self.suffixed(side).properties()).collect();
        }
        let property = |suffix: &str, edm: &str, form| Property {
            name: format!("{}{suffix}", self.name),
            edm: edm.into(),
            form,
            target: None,
            key: false,
            inherited: false,
        };
        match &self.kind {
            Kind::String | Kind::Enumeration => vec![property("", "Edm.String", Form::Text)],
            Kind::Boolean => vec![property("", "Edm.Boolean", Form::Boolean)],
            Kind::Date => vec![property("", "Edm.DateTime", Form::Date)],
            Kind::Int16 => vec![property("", "Edm.Int16", Form::Number)],
            Kind::Int32 => vec![property("", "Edm.Int32", Form::Number)],
            Kind::Int64 => vec![property("", "Edm.Int64", Form::Number)],
            Kind::Double => vec![property("", "Edm.Double", Form::Number)],
            Kind::Uuid => vec![property("", "Edm.Guid", Form::Guid)],
            Kind::Reference(target) => {
                vec![Property { target: Some(target.clone()), ..property("_Key", "Edm.Guid", Form::Guid) }]
            }
            Kind::Composite => vec![
                property("", "Edm.String", Form::CompositeValue),
                property("_Type", "Edm.String", Form::CompositeType),
            ],
            Kind::ValueStorage => vec![
                property("", "Edm.Stream", Form::Stream),
                property("_Base64Data", "Edm.Binary", Form::Text),
                property("_Type", "Edm.String", Form::Text),
            ],
            Kind::TypeDescription => {
                vec![property("", "StandardODATA.TypeDescription", Form::TypeDescription)]
            }
            Kind::Edm(name) => vec![property("", name, Form::Text)],
        }
    }
}
