//! Answers one request: first as the web server, then as 1C.

use hyper::Method;

use crate::atom::Atom;
use crate::behaviour::Behaviour;
use crate::metadata::{metadata, service_document};
use crate::reply::{ErrorBody, Outcome, Refusal, Reply, XML};
use crate::request::{Request, RequestKind, decode};
use crate::state::Shared;

const IIS_QUERY_BYTES: usize = 2048;
const IIS_SEGMENT_CHARS: usize = 260;
const APACHE_LINE_BYTES: usize = 8190;

pub(crate) fn answer(shared: &Shared, request: &Request) -> Reply {
    if matches!(request.kind(), RequestKind::Page | RequestKind::VirtualTable)
        && let Some(hook) = shared.before_page.lock().as_mut()
    {
        hook(&request.logged());
    }
    let behaviour = shared.behaviour.lock().clone();
    if let Some((status, message)) = web_server_error(request, &behaviour) {
        return ErrorBody::WebServerHtml.reply(status, message);
    }
    route(shared, request, &behaviour).unwrap_or_else(|refusal| {
        if refusal.status == 404 && behaviour.html_404 {
            ErrorBody::WebServerHtml.reply(404, "File or directory not found")
        } else {
            refusal.reply(request.wants_json())
        }
    })
}

fn web_server_error(request: &Request, behaviour: &Behaviour) -> Option<(u16, &'static str)> {
    let (path, query) = (request.head.uri.path(), request.query());
    let line = request.head.method.as_str().len() + path.len() + query.len() + " ? HTTP/1.1".len();
    let too_long = |segment| decode(segment).chars().count() > IIS_SEGMENT_CHARS;
    let iis = behaviour.iis;
    if iis
        && (path.split('/').any(too_long) || request.resource.contains(|c: char| c == '?' || c.is_control()))
    {
        Some((400, "Bad Request - Invalid URL"))
    } else if iis && request.resource.contains('+') {
        Some((404, "HTTP Error 404.11 - Not Found"))
    } else if iis && request.is_post_without_length() {
        Some((411, "Length Required"))
    } else if iis && query.len() > IIS_QUERY_BYTES {
        Some((404, "HTTP Error 404.15 - Not Found"))
    } else if !iis && line > APACHE_LINE_BYTES {
        Some((414, "Request-URI Too Long"))
    } else if !request.inside_root {
        Some((404, "Not Found"))
    } else if behaviour.credentials.as_ref().is_some_and(|(user, password)| !request.is_from(user, password))
    {
        Some((401, "Unauthorized"))
    } else {
        None
    }
}

fn route(shared: &Shared, request: &Request, behaviour: &Behaviour) -> Outcome {
    let kind = request.kind();
    let changes_state = matches!(kind, RequestKind::Select | RequestKind::Acknowledge | RequestKind::NewNode);
    if request.head.method != if changes_state { Method::POST } else { Method::GET } {
        return Err(Refusal::new(405, 0, "Метод не поддерживается"));
    }
    if request.query().contains('+') {
        return Err(Refusal::bad_option("Недопустимый символ + в параметрах запроса"));
    }
    let root = shared.root.as_str();
    let mut base = shared.base.lock();
    let recordings = shared.recordings.as_ref().map(|recordings| recordings.lock());
    match (kind, recordings) {
        (RequestKind::Other, _) => Ok(Reply::new(200, XML, service_document(&base.config, root))),
        (RequestKind::Metadata, Some(recordings)) => Ok(recordings.metadata()),
        (RequestKind::Metadata, None) => Ok(Reply::new(200, XML, metadata(&base.config, behaviour))),
        (RequestKind::Nodes, _) => base.list_nodes(request, root, behaviour),
        (RequestKind::NewNode, _) => base.create_node(request, behaviour),
        (RequestKind::Select, Some(recordings)) => {
            let (node, number) = base.exchange_point(request)?;
            base.nodes[node].counters.sent = number;
            recordings.package(number).map_or_else(|| Atom::feed(root, &base.config, behaviour).finish(), Ok)
        }
        (RequestKind::Select, None) => {
            let (node, number) = base.exchange_point(request)?;
            base.select_changes(node, number, root, behaviour)
        }
        (RequestKind::Acknowledge, _) => {
            let (node, number) = base.exchange_point(request)?;
            base.nodes[node].acknowledge(number);
            Ok(Reply::new(200, XML, ""))
        }
        (_, Some(_)) => Err(Refusal::unsupported("чтение наборов сущностей")),
        (_, None) => shared.reader.lock().read(&base, request, root, behaviour),
    }
}
