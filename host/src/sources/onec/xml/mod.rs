//! A pull reader for 1C's XML that builds no tree and needs the same memory for any document.

mod buffer;
mod leaf;
mod text;

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};

use buffer::InputBuffer;
pub use text::TextError;
use text::{CollectText, IgnoreText, TextSink};

use crate::model::excerpt;

/// 1C's own documents are under ten elements deep.
pub const MAX_DEPTH: usize = 32;
const MAX_TAG_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Debug, thiserror::Error)]
pub enum XmlError {
    /// Completes the sentence "the reply …".
    #[error("{0}")]
    Document(String),
    #[error(transparent)]
    Io(io::Error),
}

pub type XmlResult<T> = Result<T, XmlError>;

pub fn refuse<T>(reason: impl Into<String>) -> XmlResult<T> {
    Err(XmlError::Document(reason.into()))
}

const CUT_OFF: &str = "is cut off before its closing tag";

impl From<io::Error> for XmlError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Document(CUT_OFF.to_owned()),
            _ => Self::Io(error),
        }
    }
}

pub struct Xml<R> {
    reader: quick_xml::Reader<InputBuffer<R>>,
    tag_buffer: Vec<u8>,
    depth: usize,
    /// The open element closed itself, so its end is the next thing to report.
    self_closed: bool,
    /// The first byte of the last tag that was read.
    pub tag_start: u64,
    stray_text: bool,
}

impl<R: Read> Xml<R> {
    pub fn new(input: R) -> XmlResult<Self> {
        let mut buffer = InputBuffer::new(input);
        if buffer.peek(BYTE_ORDER_MARK.len())?.starts_with(BYTE_ORDER_MARK) {
            buffer.consume(BYTE_ORDER_MARK.len());
        }
        let (reader, tag_buffer) = (quick_xml::Reader::from_reader(buffer), Vec::new());
        Ok(Self { reader, tag_buffer, depth: 0, self_closed: false, tag_start: 0, stray_text: false })
    }

    /// The byte after the last tag that was read.
    pub fn position(&self) -> u64 {
        self.reader.get_ref().position()
    }

    /// Whether there was text between elements since this was last asked.
    pub fn take_stray_text(&mut self) -> bool {
        std::mem::take(&mut self.stray_text)
    }

    pub fn root<T>(&mut self, inspect: impl FnOnce(&BytesStart<'_>) -> T) -> XmlResult<T> {
        match self.child(inspect)? {
            Some(root) if !self.stray_text => Ok(root),
            _ if self.stray_text => refuse("is not XML"),
            _ => refuse("is empty"),
        }
    }

    /// After the root has closed: nothing may follow it.
    pub fn finish(&mut self) -> XmlResult<()> {
        self.stray_text = false;
        if self.child(|_| ())?.is_some() || self.stray_text {
            refuse("continues after its closing tag")
        } else {
            Ok(())
        }
    }

    /// Enters the next child of the open element, or leaves that element and gives `None`.
    #[inline]
    pub fn child<T>(&mut self, inspect: impl FnOnce(&BytesStart<'_>) -> T) -> XmlResult<Option<T>> {
        let mut blank = IgnoreText(true);
        let child = self.advance(&mut blank, inspect);
        self.stray_text |= !blank.0;
        child
    }

    /// The fast path: skips the next child if it is plain text and `take` accepts its name and text.
    /// `take` must accept only names that it knows.
    #[inline]
    pub fn take_leaf(&mut self, take: impl FnOnce(&[u8], &[u8]) -> bool) -> bool {
        let buffer = self.reader.get_mut();
        let leaf = leaf::find(buffer.buffered()).filter(|_| !self.self_closed && self.depth < MAX_DEPTH);
        let length = leaf.filter(|leaf| take(leaf.name, leaf.text)).map(|leaf| leaf.length);
        length.inspect(|length| buffer.consume(*length)).is_some()
    }

    /// Appends the open element's text to `out`, which stays within `limit` bytes, and leaves the element.
    #[inline]
    pub fn text(&mut self, out: &mut Vec<u8>, limit: usize) -> XmlResult<Result<(), TextError>> {
        Ok(match self.text_or_child(out, limit, |_| ())? {
            Ok(None) => Ok(()),
            Ok(Some(())) => {
                self.leave(self.depth - 1)?;
                Err(TextError::HasElements)
            }
            Err(error) => Err(error),
        })
    }

    /// Like [`Self::child`], but keeps the text on the way. After an error the element has been left.
    #[inline]
    pub fn text_or_child<T>(
        &mut self,
        out: &mut Vec<u8>,
        limit: usize,
        inspect: impl FnOnce(&BytesStart<'_>) -> T,
    ) -> XmlResult<Result<Option<T>, TextError>> {
        let depth = self.depth;
        let mut text = CollectText::new(out, limit);
        let child = self.advance(&mut text, inspect)?;
        let Some(error) = text.error else { return Ok(Ok(child)) };
        self.leave(depth)?;
        Ok(Err(error))
    }

    pub fn skip(&mut self) -> XmlResult<()> {
        self.leave(self.depth)
    }

    fn leave(&mut self, depth: usize) -> XmlResult<()> {
        while self.depth >= depth.max(1) {
            self.advance(&mut IgnoreText(false), |_| ())?;
        }
        Ok(())
    }

    #[inline]
    fn advance<T>(
        &mut self,
        sink: &mut impl TextSink,
        inspect: impl FnOnce(&BytesStart<'_>) -> T,
    ) -> XmlResult<Option<T>> {
        if std::mem::take(&mut self.self_closed) {
            self.depth -= 1;
            return Ok(None);
        }
        loop {
            let buffer = self.reader.get_mut();
            text::read(buffer, sink)?;
            self.tag_start = buffer.position();
            buffer.read_limit = self.tag_start + MAX_TAG_BYTES;
            self.tag_buffer.clear();
            let event = self.reader.read_event_into(&mut self.tag_buffer);
            match &event {
                Ok(Event::Start(tag) | Event::Empty(tag)) if self.depth < MAX_DEPTH => {
                    self.depth += 1;
                    self.self_closed = matches!(event, Ok(Event::Empty(_)));
                    return Ok(Some(inspect(tag)));
                }
                Ok(Event::End(_)) => {
                    self.depth = self.depth.saturating_sub(1);
                    return Ok(None);
                }
                Ok(Event::Eof) if self.depth == 0 => return Ok(None),
                _ => skip_or_refuse(event, self.tag_start, self.reader.get_mut())?,
            }
        }
    }
}

/// Skips comments and declarations. Says what is wrong with any other event.
#[cold]
fn skip_or_refuse<R: Read>(
    event: quick_xml::Result<Event<'_>>,
    at: u64,
    buffer: &mut InputBuffer<R>,
) -> XmlResult<()> {
    match event {
        Ok(Event::Start(_) | Event::Empty(_)) => refuse(format!("nests elements more than {MAX_DEPTH} deep")),
        Ok(Event::DocType(_)) => refuse("has a DTD, which 1C never sends"),
        Ok(Event::Eof) => refuse(CUT_OFF),
        Ok(Event::Decl(declaration)) => match declaration.encoding() {
            Some(Ok(name)) if !name.eq_ignore_ascii_case("utf-8") => {
                refuse(format!("is in the encoding {}, not UTF-8", excerpt(&name, 40)))
            }
            _ => Ok(()),
        },
        Ok(_) => Ok(()),
        Err(quick_xml::Error::Io(_)) if buffer.position() >= buffer.read_limit => {
            refuse("has a tag or comment of over 1 MiB")
        }
        Err(quick_xml::Error::Io(error)) => Err(io::Error::new(error.kind(), error).into()),
        Err(quick_xml::Error::Syntax(_)) if buffer.peek(1)?.is_empty() => refuse(CUT_OFF),
        Err(error) => {
            refuse(format!("is not well-formed XML at byte {at}: {}", excerpt(&error.to_string(), 200)))
        }
    }
}

#[inline]
pub fn name<'a>(tag: &'a BytesStart<'_>) -> &'a str {
    tag.local_name().into_inner()
}

pub fn attribute<'a>(tag: &'a BytesStart<'_>, name: &str) -> Option<Cow<'a, str>> {
    let mut attributes = tag.attributes();
    let mut valid = attributes.with_checks(false).map_while(Result::ok);
    let found = valid.find(|found| {
        found.key.local_name().into_inner() == name && found.key.as_namespace_binding().is_none()
    })?;
    found.normalized_value(XmlVersion::Explicit1_0).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Gives one byte at a time, so that every marker is split between reads.
    struct ByteByByte<'a>(&'a [u8]);

    impl Read for ByteByByte<'_> {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut out[..1])
        }
    }

    fn text_of(document: &str, limit: usize) -> XmlResult<Result<String, TextError>> {
        let mut xml = Xml::new(ByteByByte(document.as_bytes()))?;
        xml.root(|_| ())?;
        let mut out = Vec::new();
        let text = xml.text(&mut out, limit)?;
        xml.finish()?;
        assert!(out.len() <= limit);
        Ok(text.map(|()| String::from_utf8(out).unwrap()))
    }

    /// Names, and texts where they are valid.
    type Children = Vec<(Vec<u8>, Option<Vec<u8>>)>;

    fn children(document: &str, shortcut: bool) -> XmlResult<Children> {
        let (mut xml, mut found) = (Xml::new(document.as_bytes())?, Vec::new());
        xml.root(|_| ())?;
        loop {
            let take = |name: &[u8], text: &[u8]| {
                let is_known = shortcut && [&b"a"[..], "я".as_bytes()].contains(&name);
                found.extend(is_known.then(|| (name.to_vec(), Some(text.to_vec()))));
                is_known
            };
            if !xml.take_leaf(take) {
                let Some(name) = xml.child(|tag| name(tag).into())? else { return Ok(found) };
                let mut text = Vec::new();
                found.push((name, xml.text(&mut text, 99)?.ok().map(|()| text)));
            }
        }
    }

    proptest! {
        #[test]
        fn the_shortcut_reads_what_the_parser_reads(
            body in r"(<d:a>[1 >\r]{0,2}(&lt;)?</d:a>|<я>[я\n]?</(d:)?я>|<(d:|:|d:d:|b c:|!|\?)?a( n='/>')?/>|<a>|</a>|<!--|-->|[ \n1]){0,6}"
        ) {
            let read = |shortcut| children(&format!("<r>{body}</r>"), shortcut).map_err(|error| error.to_string());
            prop_assert_eq!(read(true), read(false));
        }
    }

    #[test]
    fn every_way_to_write_a_text_reads_the_same() {
        for document in [
            "<a> я&lt;\n]] </a>",
            "\u{feff}<?xml version='1.0' encoding='UTF-8'?>\r\n<a> я&lt;\r\n]] </a>\r\n<!-- end -->",
            "<a>&#32;&#x44F;&#60;&#10;]] </a>",
            "<a><![CDATA[ я<\r\n]] ]]></a>",
            "<a> <!-- note -->я<![CDATA[<]]>\r<![CDATA[]]]]> </a>",
        ] {
            assert_eq!(text_of(document, 99).unwrap().as_deref(), Ok(" я<\n]] "), "{document}");
        }
        assert_eq!(text_of("<a>&#13;\n<![CDATA[&amp;]]></a>", 99).unwrap().as_deref(), Ok("\r\n&amp;"));
    }

    #[test]
    fn a_bad_text_leaves_the_document_readable() {
        for (document, error) in [
            ("<a>123456789</a>", TextError::TooLong),
            ("<a><![CDATA[<b>456789]]></a>", TextError::TooLong),
            ("<a>&nbsp;</a>", TextError::BadReference),
            ("<a>1<b><c/></b><d/>2</a>", TextError::HasElements),
        ] {
            assert_eq!(text_of(document, 8).unwrap(), Err(error), "{document}");
        }
    }

    #[test]
    fn a_bad_document_is_refused_with_its_cause() {
        let deep = "<a>".repeat(MAX_DEPTH + 1);
        let long_tag = format!("<a b='{}'/>", "c".repeat(2 << 20));
        for (document, cause) in [
            (" ", "is empty"),
            ("OK", "is not XML"),
            ("<a>1", "cut off"),
            ("<a><b", "cut off"),
            ("<a><![CDATA[1]]", "cut off"),
            ("<a></b>", "not well-formed"),
            ("<a/><a/>", "continues after"),
            ("<!DOCTYPE a [<!ENTITY b 'c'>]><a/>", "has a DTD"),
            ("<?xml version='1.0' encoding='windows-1251'?><a/>", "windows-1251"),
            (&deep, "more than 32 deep"),
            (&long_tag, "over 1 MiB"),
        ] {
            let error = text_of(document, 99).unwrap_err().to_string();
            assert!(error.contains(cause), "{}: {error}", excerpt(document, 60));
        }
    }
}
