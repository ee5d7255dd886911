//! Writes Atom feeds and entries.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::behaviour::Behaviour;
use crate::config::Config;
use crate::field::{Form, Property};
use crate::layout::{Collection, Layout, RECORD_SET};
use crate::record::{Line, Record};
use crate::reply::{Outcome, Refusal, Reply};

pub(crate) const DATA_SERVICES: &str = "http://schemas.microsoft.com/ado/2007/08/dataservices";

const QUALIFIERS: &str = "<d:NumberQualifiers m:type=\"StandardODATA.NumberQualifiers\">\
    <d:AllowedSign>Any</d:AllowedSign><d:Digits>0</d:Digits><d:FractionDigits>0</d:FractionDigits>\
    </d:NumberQualifiers><d:StringQualifiers m:type=\"StandardODATA.StringQualifiers\">\
    <d:AllowedLength>Variable</d:AllowedLength><d:Length>0</d:Length></d:StringQualifiers>\
    <d:DateQualifiers m:type=\"StandardODATA.DateQualifiers\"><d:DateFractions>DateTime</d:DateFractions>\
    </d:DateQualifiers><d:BinaryDataQualifiers m:type=\"StandardODATA.BinaryDataQualifiers\">\
    <d:AllowedLength>Variable</d:AllowedLength><d:Length>0</d:Length></d:BinaryDataQualifiers>";

pub(crate) struct Atom<'a> {
    out: String,
    root: &'a str,
    config: &'a Config,
    behaviour: &'a Behaviour,
    now: String,
    is_feed: bool,
    recorder_in_rows: bool,
    /// The first property that held a character XML cannot carry.
    unwritable: Option<String>,
}

impl<'a> Atom<'a> {
    /// A document whose root is the one entry written to it.
    pub fn single(root: &'a str, config: &'a Config, behaviour: &'a Behaviour) -> Self {
        Self {
            out: String::new(),
            root,
            config,
            behaviour,
            now: chrono::Local::now().format("%Y-%m-%dT%H:%M:%S").to_string(),
            is_feed: false,
            recorder_in_rows: false,
            unwritable: None,
        }
    }

    pub fn feed(root: &'a str, config: &'a Config, behaviour: &'a Behaviour) -> Self {
        let mut atom = Self { is_feed: true, ..Self::single(root, config, behaviour) };
        atom.open_root("feed");
        atom
    }

    /// Packages repeat the recorder in every row of a set; other reads do not.
    pub fn with_recorder_in_rows(self) -> Self {
        Self { recorder_in_rows: true, ..self }
    }

    fn push(&mut self, pieces: &[&str]) {
        pieces.iter().for_each(|piece| self.out.push_str(piece));
    }

    fn open_root(&mut self, element: &str) {
        self.out += &format!(
            "<{element} xmlns=\"http://www.w3.org/2005/Atom\"\r\n\
             \t\txmlns:at=\"http://purl.org/atompub/tombstones/1.0\"\r\n\
             \t\txmlns:d=\"{DATA_SERVICES}\"\r\n\t\txmlns:m=\"{DATA_SERVICES}/metadata\"\r\n\
             \t\txml:base=\"{}/\">\r\n",
            self.root
        );
    }

    pub fn entry(&mut self, layout: &Layout, line: Line) {
        self.projected_entry(layout, layout, line);
    }

    /// An entry addressed by the key of `layout`, with only the properties of `shown`.
    pub fn projected_entry(&mut self, layout: &Layout, shown: &Layout, line: Line) {
        let (root, address) = (self.root, self.address(layout, line));
        if self.is_feed {
            self.push(&["\t<entry>\r\n"]);
        } else {
            self.open_root("entry");
        }
        self.out += &format!(
            "\t\t<id>{root}/{address}</id>\r\n\
             \t\t<category term=\"StandardODATA.{}\"\r\n\t\t\t\tscheme=\"{DATA_SERVICES}/scheme\"/>\r\n\
             \t\t<title type=\"text\"/>\r\n\t\t<updated>{}</updated>\r\n\t\t<author/>\r\n\t\t<summary/>\r\n\
             \t\t<link rel=\"edit\"\r\n\t\t\t\thref=\"{address}\"\r\n\t\t\t\ttitle=\"edit-link\"/>\r\n\
             \t\t<content type=\"application/xml\">\
             <m:properties xmlns:d=\"{DATA_SERVICES}\" xmlns:m=\"{DATA_SERVICES}/metadata\">\n",
            layout.name, self.now
        );
        let trails =
            |property: &Property| self.behaviour.recorder_type_last && property.name == "Recorder_Type";
        let (trailing, leading): (Vec<_>, Vec<_>) = wire_order(shown).partition(|property| trails(property));
        leading.into_iter().for_each(|property| self.property(property, line, "\t"));
        shown.collections.iter().for_each(|collection| self.collection(collection, line.owner));
        trailing.into_iter().for_each(|property| self.property(property, line, "\t"));
        self.push(&["</m:properties>\r\n\t\t</content>\r\n\t</entry>\r\n"]);
    }

    pub fn deleted_entry(&mut self, layout: &Layout, identity: &Record) {
        let address = self.address(layout, Line::entry(identity));
        self.out +=
            &format!("\t<at:deleted-entry ref=\"{}/{address}\" when=\"{}\"/>\r\n", self.root, self.now);
    }

    pub fn count(&mut self, total: usize) {
        self.out += &format!("\t<m:count>{total}</m:count>\r\n");
    }

    pub fn bytes(&self) -> usize {
        self.out.len()
    }

    pub fn finish(mut self) -> Outcome {
        if let Some(property) = self.unwritable {
            let message = format!("Значение свойства {property} содержит символ, недопустимый в XML");
            return Err(Refusal::new(400, -1, BASE64_STANDARD.encode(message)));
        }
        if self.is_feed {
            self.push(&["</feed>"]);
        }
        Ok(Reply::new(200, "application/atom+xml;charset=utf-8", self.out))
    }

    fn address(&self, layout: &Layout, line: Line) -> String {
        let only_key = layout.keys().count() == 1;
        let part = |key: &Property| {
            let value = self.config.wire_value(line.holder(key), key).unwrap_or_default();
            let literal = match key.form {
                Form::Guid => format!("guid'{value}'"),
                Form::Date => format!("datetime'{value}'"),
                Form::Number | Form::Boolean => value.into_owned(),
                _ => format!("'{}'", value.replace('\'', "''")),
            };
            if only_key && key.form == Form::Guid { literal } else { format!("{}={literal}", key.name) }
        };
        let key = layout.keys().map(part).collect::<Vec<_>>().join(", ");
        format!("{}({})", layout.name, escape(&key).replace('"', "&quot;"))
    }

    fn collection(&mut self, collection: &Collection, owner: &Record) {
        let Collection { name, row_type, rows: layout } = collection;
        self.push(&["\t<d:", name, " m:type=\"Collection(StandardODATA.", row_type, ")\""]);
        let rows = owner.rows(name);
        if rows.is_empty() {
            return self.push(&["/>\n"]);
        }
        self.push(&[">\n"]);
        let with_owner = self.recorder_in_rows && name == RECORD_SET;
        for row in rows {
            self.push(&["\t\t<d:element m:type=\"StandardODATA.", row_type, "\">\n"]);
            for property in wire_order(layout).filter(|property| with_owner || !property.inherited) {
                self.property(property, Line { owner, row }, "\t\t\t");
            }
            self.push(&["\t\t</d:element>\n"]);
        }
        self.push(&["\t</d:", name, ">\n"]);
    }

    fn property(&mut self, property: &Property, line: Line, indent: &str) {
        let name = property.name.as_str();
        let Some(value) = self.config.wire_value(line.holder(property), property) else {
            return self.push(&[indent, "<d:", name, " m:null=\"true\"/>\n"]);
        };
        if value.chars().any(is_illegal) {
            self.unwritable.get_or_insert_with(|| name.into());
        }
        if property.form == Form::TypeDescription {
            self.push(&[indent, "<d:", name, " m:type=\"StandardODATA.TypeDescription\">"]);
            self.push(&["<d:Types m:type=\"Collection(Edm.String)\">"]);
            for type_name in value.split_terminator(',') {
                self.push(&["<d:element>", &escape(type_name), "</d:element>"]);
            }
            self.push(&["</d:Types>", QUALIFIERS, "</d:", name, ">\n"]);
        } else if value.is_empty() {
            self.push(&[indent, "<d:", name, "/>\n"]);
        } else {
            self.push(&[indent, "<d:", name, ">", &escape(&value), "</d:", name, ">\n"]);
        }
    }
}

/// Backwards, so that a client relying on the declared order fails.
fn wire_order(layout: &Layout) -> impl Iterator<Item = &Property> {
    layout.properties.iter().rev().filter(|property| property.form != Form::Stream)
}

fn is_illegal(character: char) -> bool {
    matches!(character, '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}')
}

pub(crate) fn escape(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, b'&' | b'<' | b'>' | b'\r')) {
        return text.into();
    }
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\r', "&#13;").into()
}
