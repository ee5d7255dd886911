//! Reading a feed: each entry goes to its object's tables, or to quarantine.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use quick_xml::events::BytesStart;
use quick_xml::name::{NamespaceError, NamespaceResolver, ResolveResult};

use super::address::EntryAddress;
use super::entry::EntryReader;
use super::notes::{Expected, PageNotes};
use super::redact;
use super::row::{Deviation, Mismatches};
use crate::model::{EntryKey, excerpt};
use crate::sources::onec::metadata::layout::Layout;
use crate::sources::onec::metadata::{Metadata, NAMESPACE};
use crate::sources::onec::reply::ReplyReader;
use crate::sources::onec::xml::{self, Xml, XmlResult, refuse};
use crate::warehouse::{Batch, Group, Reject};

const ATOM: &str = "http://www.w3.org/2005/Atom";
const TOMBSTONES: &str = "http://purl.org/atompub/tombstones/1.0";
const ODATA_METADATA: &str = "http://schemas.microsoft.com/ado/2007/08/dataservices/metadata";

/// The children of a feed that Atom defines and that carry no data.
const DESCRIPTIVE: &str = "author category contributor generator icon id logo rights subtitle title updated";
const MAX_ADDRESS_BYTES: usize = 64 << 10;
const MAX_NAME_LETTERS: usize = 300;

#[derive(Clone)]
pub struct ParseRules {
    pub metadata: Arc<Metadata>,
    pub expected: Expected,
    pub max_row_bytes: usize,
    pub refused: Refused,
    /// The object whose entries are listed in [`Feed::ranges`].
    pub located: Option<String>,
}

impl ParseRules {
    pub fn new(metadata: Arc<Metadata>, expected: Expected, max_row_bytes: usize) -> Self {
        Self { metadata, expected, max_row_bytes, refused: Refused::default(), located: None }
    }
}

/// What the warehouse cannot store, each with the reason.
#[derive(Debug, Clone, Default)]
pub struct Refused {
    pub objects: HashMap<String, String>,
    /// By the entry's number.
    pub entries: HashMap<u32, String>,
    /// For the entries in which a number looks like a string.
    pub retyped: Option<String>,
}

pub struct Feed {
    pub batch: Batch,
    pub mismatches: Mismatches,
    pub notes: PageNotes,
    pub ranges: Vec<EntryRange>,
}

/// Where a valid entry is in the reply.
#[derive(Debug, Clone)]
pub struct EntryRange {
    pub entry: u32,
    pub bytes: Range<u64>,
}

enum FeedChild {
    Feed,
    Entry,
    Deleted(Option<EntryAddress>),
    Descriptive,
    /// Completes the sentence "the reply …".
    Invalid(String),
}

fn classify(tag: &BytesStart<'_>, namespaces: &NamespaceResolver) -> FeedChild {
    let namespace = match namespaces.resolve_element(tag.name()).0 {
        ResolveResult::Bound(namespace) => namespace.into_inner(),
        _ => "",
    };
    let unknown = |name: &str| FeedChild::Invalid(format!("has the unknown element <{name}> in its feed"));
    match (namespace, xml::name(tag)) {
        (ATOM, "feed") => FeedChild::Feed,
        (ATOM, "entry") => FeedChild::Entry,
        (TOMBSTONES, "deleted-entry") => {
            FeedChild::Deleted(xml::attribute(tag, "ref").and_then(|at| EntryAddress::parse(&at)))
        }
        // A link to a next page means that this is not the whole of the reply.
        (ATOM, "link") if xml::attribute(tag, "rel").as_deref() == Some("next") => {
            unknown("link rel=\"next\"")
        }
        (ATOM, "link") | (ODATA_METADATA, "count") => FeedChild::Descriptive,
        (ATOM, name) if DESCRIPTIVE.split(' ').any(|known| known == name) => FeedChild::Descriptive,
        _ => unknown(&excerpt(tag.name().into_inner(), 60)),
    }
}

/// Reads a reply to its closing tag. An error means that nothing in it can be trusted.
pub fn read(input: ReplyReader, rules: &ParseRules, batch: Batch) -> XmlResult<Feed> {
    let (reply, reply_to_search) = (input.again(), input.again());
    let mut xml = Xml::new(input)?;
    let mut namespaces = NamespaceResolver::default();
    let (root, envelope) = xml.root(|tag| {
        let root = namespaces.push(tag).map(|()| classify(tag, &namespaces));
        (root, tag.replace('\0', ""))
    })?;
    let is_entry = matches!(root, Ok(FeedChild::Entry)) && rules.expected == Expected::Entry;
    if !matches!(root, Ok(FeedChild::Feed)) && !is_entry {
        return refuse(format!("is not an Atom feed: it begins with <{}>", excerpt(&envelope, 120)));
    }

    let (mismatches, notes, ranges) = Default::default();
    let feed = Feed { batch, mismatches, notes, ranges };
    let entry = EntryReader::new(rules.max_row_bytes);
    let mut reader = FeedReader { reply, reply_to_search, rules, feed, layouts: HashMap::new(), entry };
    if is_entry {
        reader.feed.batch.envelope = format!("feed xmlns='{ATOM}'");
        reader.read_entry(&mut xml)?;
        return xml.finish().map(|()| reader.finish());
    }
    reader.feed.batch.envelope = envelope;
    loop {
        let child = xml.child(|tag| namespaces.with(tag, |namespaces| classify(tag, namespaces)))?;
        if xml.take_stray_text() {
            return refuse("has text between its entries");
        }
        let invalid = |error: NamespaceError| {
            FeedChild::Invalid(format!("has a bad namespace: {}", excerpt(&error.to_string(), 200)))
        };
        let Some(child) = child else { return xml.finish().map(|()| reader.finish()) };
        match child.unwrap_or_else(invalid) {
            FeedChild::Entry => reader.read_entry(&mut xml)?,
            FeedChild::Deleted(address) => reader.read_deleted(&mut xml, address)?,
            FeedChild::Descriptive => xml.skip()?,
            FeedChild::Feed => return refuse("has a feed inside its feed"),
            FeedChild::Invalid(reason) => return refuse(reason),
        }
    }
}

struct FeedReader<'a> {
    /// Reads the bytes of a rejected entry again.
    reply: ReplyReader,
    /// Searches those bytes for excluded fields.
    reply_to_search: ReplyReader,
    rules: &'a ParseRules,
    feed: Feed,
    layouts: HashMap<String, Rc<Layout>>,
    entry: EntryReader,
}

#[derive(Default)]
struct EntryHeader {
    address: Vec<u8>,
    object: Option<String>,
    /// Set once the properties have been read.
    layout: Option<Result<Rc<Layout>, String>>,
}

impl EntryHeader {
    fn address(&self) -> Option<EntryAddress> {
        EntryAddress::parse(std::str::from_utf8(&self.address).ok()?)
    }

    fn object(&self) -> String {
        let name = self.object.clone().or_else(|| Some(self.address()?.object));
        excerpt(&name.unwrap_or_default(), MAX_NAME_LETTERS)
    }
}

enum EntryChild {
    Address,
    Category(Option<String>),
    Content,
    Properties,
    Other,
}

fn classify_in_entry(tag: &BytesStart<'_>) -> EntryChild {
    match xml::name(tag) {
        "id" => EntryChild::Address,
        "category" => EntryChild::Category(
            xml::attribute(tag, "term").and_then(|term| Some(term.strip_prefix(NAMESPACE)?.to_owned())),
        ),
        "content" => EntryChild::Content,
        "properties" => EntryChild::Properties,
        _ => EntryChild::Other,
    }
}

impl FeedReader<'_> {
    fn finish(mut self) -> Feed {
        self.entry.mismatches.names.append(&mut self.feed.mismatches.names);
        Feed { mismatches: self.entry.mismatches, ..self.feed }
    }

    /// Also prepares the entry reader for an entry of the object.
    fn begin(&mut self, object: &str) -> Result<Rc<Layout>, String> {
        if object.is_empty() {
            return Err("the entry does not name its type".to_owned());
        }
        if let Some(reason) = self.rules.refused.objects.get(object) {
            return Err(reason.clone());
        }
        let layout = match self.layouts.get(object) {
            Some(layout) => layout.clone(),
            None => {
                let layout = Rc::new(self.rules.metadata.layout(object)?);
                self.layouts.entry(object.to_owned()).or_insert(layout).clone()
            }
        };
        self.entry.begin(&layout);
        Ok(layout)
    }

    fn read_entry(&mut self, xml: &mut Xml<impl Read>) -> XmlResult<()> {
        let start = xml.tag_start;
        let mut header = EntryHeader::default();
        self.read_children(xml, &mut header)?;
        xml.take_stray_text();

        let bytes = start..xml.position();
        let layout = header.layout.take().unwrap_or_else(|| Err("the entry has no properties".to_owned()));
        let (reason, key) = match layout {
            Ok(layout) => match self.entry.finish(&layout, &mut self.feed.batch)? {
                Ok(group) => return self.accept(&layout, group, bytes),
                Err(reason) => {
                    self.entry.note_mismatches(&layout);
                    let fits = |key: &EntryKey| key.len() == layout.object.tables[0].group_len;
                    (reason, self.entry.key(&layout).or_else(|| header.address()?.key().filter(fits)))
                }
            },
            Err(reason) => (reason, header.address().and_then(|address| address.key())),
        };
        self.reject(Reject { object: header.object(), key, reason }, &header.address, bytes)
    }

    fn read_children(&mut self, xml: &mut Xml<impl Read>, header: &mut EntryHeader) -> XmlResult<()> {
        while let Some(part) = xml.child(classify_in_entry)? {
            match part {
                EntryChild::Address => {
                    if xml.text(&mut header.address, MAX_ADDRESS_BYTES)?.is_err() {
                        header.address.clear();
                    }
                }
                EntryChild::Content => self.read_children(xml, header)?,
                EntryChild::Properties => {
                    let layout = match header.layout {
                        None => self.begin(&header.object()),
                        Some(_) => Err("the entry has two sets of properties".to_owned()),
                    };
                    match header.layout.insert(layout) {
                        Ok(layout) => self.entry.read(xml, layout, &mut self.feed.batch)?,
                        Err(_) => xml.skip()?,
                    }
                }
                EntryChild::Category(object) => {
                    header.object = header.object.take().or(object);
                    xml.skip()?;
                }
                EntryChild::Other => xml.skip()?,
            }
        }
        Ok(())
    }

    fn read_deleted(&mut self, xml: &mut Xml<impl Read>, address: Option<EntryAddress>) -> XmlResult<()> {
        let start = xml.tag_start;
        xml.skip()?;
        let address = address.unwrap_or(EntryAddress { object: String::new(), fields: None });
        let object = excerpt(&address.object, MAX_NAME_LETTERS);
        let (reason, key) = match self.begin(&object) {
            Ok(layout) => match self.entry.delete(&layout, &address, &mut self.feed.batch)? {
                Ok(group) => return self.accept(&layout, group, start..xml.position()),
                Err(reason) => {
                    self.entry.note_mismatches(&layout);
                    (reason, self.entry.key(&layout))
                }
            },
            Err(reason) => (reason, address.key()),
        };
        self.reject(Reject { object, key, reason }, &[], start..xml.position())
    }

    fn accept(&mut self, layout: &Layout, group: Group, bytes: Range<u64>) -> XmlResult<()> {
        let (object, entry) = (&layout.object.name, self.feed.batch.entries + 1);
        let Refused { entries, retyped, .. } = &self.rules.refused;
        let retyped = retyped.as_ref().filter(|_| self.entry.deviation == Deviation::Retyped);
        if let Some(reason) = entries.get(&entry).or(retyped) {
            let reject = Reject { object: object.clone(), key: Some(group.key), reason: reason.clone() };
            return self.reject(reject, &[], bytes);
        }
        if self.rules.located.as_ref() == Some(object) {
            self.feed.ranges.push(EntryRange { entry, bytes });
        }
        if self.entry.deviation != Deviation::None && !self.feed.mismatches.names.contains(object) {
            self.feed.mismatches.names.insert(object.clone());
        }
        let notes = &mut self.feed.notes;
        match &self.rules.expected {
            Expected::Package => {}
            Expected::Page(Some(field)) => notes.stored(layout, &group.key, self.entry.date(layout, field)),
            _ => notes.stored(layout, &group.key, None),
        }
        Ok(self.feed.batch.accept(&layout.object, &group)?)
    }

    fn reject(&mut self, reject: Reject, address: &[u8], bytes: Range<u64>) -> XmlResult<()> {
        let metadata = &self.rules.metadata;
        if !reject.object.is_empty() && metadata.is_table_excluded(&reject.object) {
            // It is counted, since a package that holds nothing else must be acknowledged too.
            self.feed.batch.entries += 1;
            return Ok(());
        }
        if !reject.object.is_empty() && !self.layouts.contains_key(&reject.object) {
            self.entry.mismatches.add_name(reject.object.clone());
        }
        if self.rules.expected != Expected::Package {
            self.feed.notes.rejected(reject.key.as_ref(), address, bytes.end - bytes.start);
        }
        let mut excluded = Vec::new();
        if !metadata.exclusions.is_empty() {
            let entry = self.reply_to_search.range(bytes.clone())?;
            excluded = redact::excluded_ranges(entry, &reject.object, &metadata.exclusions)?;
        }
        Ok(self.feed.batch.reject(reject, redact::SkipRanges::new(self.reply.range(bytes)?, excluded))?)
    }
}
