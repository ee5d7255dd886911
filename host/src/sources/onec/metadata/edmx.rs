//! Reading the types that `$metadata` declares, unchanged.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use quick_xml::events::BytesStart;
use serde::{Deserialize, Serialize};

use crate::model::{MAX_KEY_COLUMNS, excerpt};
use crate::sources::onec::xml::{self, Xml, XmlResult, refuse};

/// What 1C puts before the names of its own types.
pub const NAMESPACE: &str = "StandardODATA.";
/// The most fields of an object and all its parts. Many parts of one wide type would otherwise take any amount of memory.
pub const MAX_FIELDS: usize = 20_000;
/// A large base has under 10,000. References beyond this number get no readable name.
const MAX_LINKS: usize = 200_000;

/// Its JSON is stored in the warehouse, so a change here must still read what earlier versions wrote.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Edmx {
    pub entities: BTreeMap<String, EdmxType>,
    pub complex: BTreeMap<String, EdmxType>,
    /// By entity and field: the entity that the reference points at.
    #[serde(default)]
    pub links: BTreeMap<String, BTreeMap<String, String>>,
}

/// A link is declared in two places, which can come in any order.
#[derive(Default)]
struct LinkParts {
    /// The entity, the field, and the association with its role.
    navigations: Vec<(String, String, (String, String))>,
    /// The entity of each association's role.
    ends: HashMap<(String, String), String>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EdmxType {
    /// Empty in a complex type.
    pub key: Vec<String>,
    pub properties: Vec<EdmxProperty>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EdmxProperty {
    pub name: Box<str>,
    pub ty: Box<str>,
}

impl EdmxType {
    /// Its table parts, or the rows of its record set.
    pub fn collections(&self) -> impl Iterator<Item = &EdmxProperty> {
        self.properties.iter().filter(|property| property.row_type().is_some())
    }

    pub fn property(&self, name: &str) -> Option<&EdmxProperty> {
        self.properties.iter().find(|property| *property.name == *name)
    }
}

impl EdmxProperty {
    /// The name of the type of a collection's items, if they are not primitive.
    pub fn row_type(&self) -> Option<&str> {
        self.ty.strip_prefix("Collection(")?.strip_suffix(')')?.strip_prefix(NAMESPACE)
    }
}

enum EdmxElement {
    /// Only its children matter.
    Wrapper,
    Entity(String),
    Complex(String),
    KeyField(String),
    Property(EdmxProperty),
    /// The field, and the association with its role.
    Navigation(String, (String, String)),
    Association(String),
    /// The role and its entity.
    End(String, String),
}

fn element(tag: &BytesStart<'_>) -> Option<EdmxElement> {
    // A name with a control character cannot name a table or a column, so its data goes to quarantine.
    let name =
        || xml::attribute(tag, "Name").filter(|name| !name.contains(char::is_control)).map(String::from);
    let short = |attribute| Some(xml::attribute(tag, attribute)?.trim_start_matches(NAMESPACE).to_owned());
    match xml::name(tag) {
        "NavigationProperty" => {
            Some(EdmxElement::Navigation(name()?, (short("Relationship")?, short("ToRole")?)))
        }
        "Association" => name().map(EdmxElement::Association),
        "End" => Some(EdmxElement::End(short("Role")?, short("Type")?)),
        "DataServices" | "Schema" | "Key" => Some(EdmxElement::Wrapper),
        "EntityType" => name().map(EdmxElement::Entity),
        "ComplexType" => name().map(EdmxElement::Complex),
        "PropertyRef" => xml::attribute(tag, "Name").map(|name| EdmxElement::KeyField(name.into())),
        "Property" => {
            let ty = xml::attribute(tag, "Type").unwrap_or_default().into();
            name().map(|name| EdmxElement::Property(EdmxProperty { name: name.into(), ty }))
        }
        _ => None,
    }
}

pub fn read(input: impl Read) -> XmlResult<Edmx> {
    let mut xml = Xml::new(input)?;
    let root = xml.root(|tag| excerpt(xml::name(tag), 60))?;
    if root != "Edmx" {
        return refuse(format!("has the root <{root}>, not <Edmx>"));
    }
    let (mut edmx, mut parts) = (Edmx::default(), LinkParts::default());
    read_types(&mut xml, &mut edmx, &mut parts)?;
    xml.finish()?;
    for (entity, field, end) in parts.navigations {
        if let Some(target) = parts.ends.get(&end).cloned() {
            edmx.links.entry(entity).or_default().insert(field, target);
        }
    }
    Ok(edmx)
}

fn read_types(xml: &mut Xml<impl Read>, edmx: &mut Edmx, links: &mut LinkParts) -> XmlResult<()> {
    while let Some(found) = xml.child(element)? {
        match found {
            Some(EdmxElement::Wrapper) => read_types(xml, edmx, links)?,
            Some(EdmxElement::Entity(name)) => {
                read_members(xml, &name, edmx.entities.entry(name.clone()).or_default(), links)?
            }
            Some(EdmxElement::Complex(name)) => {
                read_members(xml, &name, edmx.complex.entry(name.clone()).or_default(), links)?
            }
            Some(EdmxElement::Association(name)) => {
                read_members(xml, &name, &mut EdmxType::default(), links)?
            }
            _ => xml.skip()?,
        }
    }
    Ok(())
}

fn read_members(
    xml: &mut Xml<impl Read>,
    owner: &str,
    members: &mut EdmxType,
    links: &mut LinkParts,
) -> XmlResult<()> {
    while let Some(element) = xml.child(element)? {
        let EdmxType { key, properties } = members;
        match element {
            Some(EdmxElement::Wrapper) => {
                read_members(xml, owner, members, links)?;
                continue;
            }
            // One past each limit is enough for the object to be refused.
            Some(EdmxElement::KeyField(name)) if key.len() <= MAX_KEY_COLUMNS && !key.contains(&name) => {
                key.push(name)
            }
            Some(EdmxElement::Property(property)) if properties.len() <= MAX_FIELDS => {
                properties.push(property)
            }
            Some(EdmxElement::Navigation(field, end)) if links.navigations.len() < MAX_LINKS => {
                links.navigations.push((owner.to_owned(), field, end))
            }
            Some(EdmxElement::End(role, entity)) if links.ends.len() < 2 * MAX_LINKS => {
                links.ends.insert((owner.to_owned(), role), entity);
            }
            _ => {}
        }
        xml.skip()?;
    }
    Ok(())
}
