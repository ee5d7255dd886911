//! What 1C, or a web server in front of it, says in an error's body.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::error::ErrorKind;
use crate::model::excerpt;

/// The cause is at the start of the body. Dumps follow it.
pub const MAX_BYTES: u64 = 256 << 10;
const MAX_LETTERS: usize = 600;
/// How much is shown on each side of a character that XML forbids.
const SURROUNDING_LETTERS: usize = 40;

const ODATA_ERROR: &str = "an OData error";
const EXCEPTION: &str = "a server exception";
const HIDDEN: &str = "its message is not shown, since it may quote an excluded field";
const FIND_THE_OBJECT: &str = "One object contains a character that XML forbids, so the whole reply fails. To find the \
    object, run `pritok verify`, which fails on that kind of object. Then search its text fields in 1C, for the text \
    shown above or with НайтиНедопустимыеСимволыXML(). Remove the character and save the object";

const OUT_OF_MEMORY: [&str; 8] = [
    "превышен максимальный расход памяти",
    "недостаточно памяти",
    "недостаточно свободной памяти",
    "недостаточно места",
    "not enough memory",
    "insufficient memory",
    "out of memory",
    "no space left",
];
const NO_LICENCE: [&str; 2] = ["лицензи", "licens"];

#[derive(Debug, PartialEq, Eq)]
pub struct ErrorReply {
    /// What kind of body it is, if a known one.
    pub form: Option<&'static str>,
    /// OData's error code.
    pub code: Option<i32>,
    pub text: String,
    /// Whether its form shows that 1C wrote it, and not a server in front of 1C.
    pub is_from_1c: bool,
    /// If `text` quotes a field's value: a text that does not.
    pub without_data: Option<String>,
}

impl ErrorReply {
    /// Searches rather than parses, since the body may have been cut short.
    pub fn read(body: &[u8]) -> Self {
        let body = String::from_utf8_lossy(body);
        let body = body.trim_start_matches('\u{feff}').trim();
        let (form, code, texts) = find_texts(body);
        let names_1c = ["1C:Enterprise", "1С:Предприятие"].iter().any(|name| body.contains(name));
        let is_from_1c = names_1c || matches!(form, Some(ODATA_ERROR | EXCEPTION));
        let was_encoded = texts.iter().any(|text| from_base64(text).is_some());
        let mut texts: Vec<_> = texts.into_iter().map(|text| from_base64(&text).unwrap_or(text)).collect();
        texts.dedup();
        let (whole, code) = (texts.join(": "), code.and_then(|code| code.trim().parse().ok()));
        let (mut text, mut without_data) = (excerpt(&whole, MAX_LETTERS), None);
        // Other bodies, such as compressed ones, hold such characters by chance.
        let place = illegal_character(&whole).filter(|_| was_encoded || is_from_1c);
        if place.is_some() || (was_encoded && whole.contains("XML")) {
            without_data = Some(format!("{HIDDEN}. {FIND_THE_OBJECT}"));
            text = format!("{}. {}{FIND_THE_OBJECT}", text.trim_end_matches('.'), place.unwrap_or_default());
        }
        Self { form, code, text, is_from_1c, without_data }
    }

    pub fn kind(&self, status: u16) -> ErrorKind {
        let text = self.text.to_lowercase();
        let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        match status {
            // An object or a field can have that word in its name.
            _ if mentions(&NO_LICENCE) && status != 404 && self.code.is_none_or(|code| code == -1) => {
                ErrorKind::OnecBusy
            }
            401 => ErrorKind::OnecLogin,
            403 => ErrorKind::OnecForbidden,
            300..=399 | 404 => ErrorKind::OnecNotFound,
            406 | 408 | 429 | 502..=504 => ErrorKind::OnecBusy,
            500 if mentions(&OUT_OF_MEMORY) => ErrorKind::OnecOutOfMemory,
            400..=499 | 501 => ErrorKind::OnecRejected,
            _ => ErrorKind::OnecFailed,
        }
    }
}

/// The form of a body, its error code and its messages.
fn find_texts(body: &str) -> (Option<&'static str>, Option<String>, Vec<String>) {
    let lowercase = body.to_ascii_lowercase();
    let root_tag = lowercase.split('<').skip(1).find(|tag| !tag.starts_with('?')).unwrap_or_default();
    let root = root_tag.split(['>', ' ', '\t', '\r', '\n']).next().unwrap_or_default();
    let before_feed = lowercase.split("<feed").next().unwrap_or_default();
    let is_json_with = |key: &str| body.starts_with('{') && body.contains(key);
    if is_json_with("\"odata.error\"") {
        (Some(ODATA_ERROR), json_strings(body, "code").pop(), json_strings(body, "value"))
    } else if is_json_with("\"exception\"") {
        (Some(EXCEPTION), None, json_strings(body, "descr"))
    } else if root.rsplit(':').next() == Some("error") {
        (Some(ODATA_ERROR), element_texts(body, "code").pop(), element_texts(body, "message"))
    } else if root == "exception" {
        (Some(EXCEPTION), None, element_texts(body, "descr"))
    } else if body.starts_with('<') && before_feed.contains("<html") {
        (Some("an HTML page"), None, vec![page_text(body)])
    } else {
        (None, None, vec![body.to_owned()])
    }
}

fn json_strings(body: &str, key: &str) -> Vec<String> {
    let string = |after: &str| {
        let value = after.trim_start().strip_prefix(':')?;
        serde_json::Deserializer::from_str(value).into_iter().next()?.ok()
    };
    body.split(&format!("\"{key}\"")).skip(1).filter_map(string).collect()
}

fn element_texts(body: &str, name: &str) -> Vec<String> {
    let text = |piece: &str| {
        let (tag, text) = piece.split_once('>')?;
        let tag = tag.split_whitespace().next().filter(|tag| !tag.starts_with('/'))?;
        (tag.rsplit(':').next() == Some(name)).then(|| unescape(text))
    };
    body.split('<').filter_map(text).collect()
}

fn page_text(page: &str) -> String {
    let visible = |piece: &str| {
        let (tag, text) = piece.split_once('>')?;
        let tag = tag.to_ascii_lowercase();
        (!tag.starts_with("style") && !tag.starts_with("script") && !tag.starts_with("!--"))
            .then(|| unescape(text))
    };
    let text = page.split('<').filter_map(visible).collect::<Vec<_>>().join(" ");
    text.split_once("by reason:").map_or(text.as_str(), |(_, reason)| reason).to_owned()
}

fn unescape(text: &str) -> String {
    quick_xml::escape::unescape(text).map_or_else(|_| text.to_owned(), String::from)
}

/// 1C encodes a message that holds a character which XML forbids.
fn from_base64(text: &str) -> Option<String> {
    let packed = text.split_whitespace().collect::<String>().into_bytes();
    // A long message has been cut short, perhaps inside a letter.
    let whole_groups = Some(&packed[..packed.len() / 4 * 4]).filter(|groups| groups.len() >= 24)?;
    let bytes = BASE64_STANDARD.decode(whole_groups).ok()?;
    match std::str::from_utf8(&bytes) {
        Err(error) if error.error_len().is_some() => None,
        _ => Some(String::from_utf8_lossy(&bytes).into_owned()),
    }
}

/// A sentence that shows the first character that XML 1.0 forbids, in its surroundings.
fn illegal_character(text: &str) -> Option<String> {
    let is_illegal = |letter| matches!(letter, '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    let letters: Vec<_> = text.chars().collect();
    let at = letters.iter().position(|letter| is_illegal(*letter))?;
    let around =
        letters.iter().take(at + 1 + SURROUNDING_LETTERS).skip(at.saturating_sub(SURROUNDING_LETTERS));
    let show = |&letter: &char| {
        if is_illegal(letter) { format!("<U+{:04X}>", letter as u32) } else { letter.to_string() }
    };
    let (code, shown) = (letters[at] as u32, excerpt(&around.map(show).collect::<String>(), MAX_LETTERS));
    Some(format!("The character is U+{code:04X}, or Символ({code}) in 1C, here: «{shown}». "))
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::*;
    use super::*;

    #[test]
    fn every_form_of_error_gives_its_cause() {
        let encoded = BASE64_STANDARD.encode("Ошибка при записи");
        for (body, code, text) in [
            (
                "<?xml version='1.0'?><m:error xmlns:m='m'><m:code>9</m:code><m:message>Нет &lt;a&gt;</m:message></m:error>",
                Some(9),
                "Нет <a>",
            ),
            (
                r#"{"odata.error":{"code":"8","message":{"lang":"ru","value":"Нет \"типа\""}}}"#,
                Some(8),
                "Нет \"типа\"",
            ),
            (
                "\u{feff}{\"exception\":{\"descr\":\"Сбой\",\"inner\":{\"descr\":\"Причина\",\"dump\":\"AAA",
                None,
                "Сбой: Причина",
            ),
            ("<exception reason='403'><descr>Вход\r\nзапрещён</descr></exception>", None, "Вход запрещён"),
            (
                "<!DOCTYPE html><HTML><style>b{}</style><b>error</b> by reason:<br>No base</HTML>",
                None,
                "No base",
            ),
            (
                &format!("<error><code>-1</code><message>{encoded}</message></error>"),
                Some(-1),
                "Ошибка при записи",
            ),
            ("Bad Gateway", None, "Bad Gateway"),
        ] {
            let error_reply = ErrorReply::read(body.as_bytes());
            assert_eq!((error_reply.code, error_reply.text.as_str()), (code, text));
        }
    }

    #[test]
    fn an_illegal_character_is_shown_wherever_it_is_in_a_long_message_that_was_cut_short() {
        let message = format!("Ошибка: {}Чай\u{2}ник\u{1f}{}", "я".repeat(2000), "ю".repeat(2000));
        let body = format!("<error><code>-1</code><message>{}", BASE64_STANDARD.encode(message));
        for cut in 0..9 {
            let text = ErrorReply::read(&body.as_bytes()[..body.len() - cut]).text;
            let (before, after) = ("я".repeat(37), "ю".repeat(36));
            let place = format!("Символ(2) in 1C, here: «{before}Чай<U+0002>ник<U+001F>{after}»");
            assert!(text.starts_with("Ошибка: я") && text.contains(&place), "{text}");
        }
    }

    #[test]
    fn the_status_and_the_text_give_the_kind_of_error() {
        for (status, body, kind) in [
            (401, "", OnecLogin),
            (403, "Не обнаружена лицензия", OnecBusy),
            (404, "Catalog_Лицензии", OnecNotFound),
            (400, "<error><code>14</code><message>Нет поля Лицензия</message></error>", OnecRejected),
            (406, "", OnecBusy),
            (400, "", OnecRejected),
            (500, "Недостаточно памяти", OnecOutOfMemory),
            (500, "Превышен максимальный расход памяти сервера за один вызов", OnecOutOfMemory),
            (500, "Конфликт блокировок", OnecFailed),
            (504, "", OnecBusy),
        ] {
            assert_eq!(ErrorReply::read(body.as_bytes()).kind(status), kind, "{status} {body}");
        }
    }
}
