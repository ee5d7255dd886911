/**
 * @typedef {"ok" | "warning" | "failing"} Level
 * @typedef {{ level: Level, code: string, schema: string, subject: string, summary: string, detail: ?string, remedy: string }} Problem
 * @typedef {{ schema: string, plan: string, node: string, has_reader: boolean, caught_up_at: ?string, is_stale: boolean,
 *   received_no: number, last_package_at: ?string, error: ?string }} Source
 * @typedef {{ schema: string, object: string, table: ?string, rows: ?number, changed_at: ?string, error: ?string,
 *   state: string, doubt: ?string, found_equal_at: ?string,
 *   load: "never" | "queued" | "loading" | "paused" | "failed" | "loaded", entries_read: ?number, entries_expected: ?number,
 *   last_full_load_dt: ?string, last_full_load_rows_modified: ?number }} OnecObject
 * @typedef {{ schema: string, source: string, source_table: string, target_table: string, mode: string, enabled: boolean,
 *   error: ?string, last_success_at: ?string, rows_copied: ?number, full_load_is_ordered: boolean, is_stale: boolean,
 *   has_reader: boolean, doubt: ?string, found_equal_at: ?string }} Table
 * @typedef {{ schema: string, name: string, plugin_version: ?string, on: string[], writes: string[], enabled: boolean,
 *   has_runner: boolean, waiting_for: string[], last_error: ?string, is_rebuilding: boolean, is_due: boolean, rebuild_cursor: ?string,
 *   lag_seconds: number, last_full_rebuild_dt: ?string, whole_because: ?string, refresh: ?string }} Handler
 * @typedef {{ schema: string, object: string, entries: number, oldest_at: string, last_id: number, last_reason: string }} Waiting
 * @typedef {{ version: string, at: string, level: Level, problems: Problem[], schemas: string[], sources: Source[],
 *   objects: OnecObject[], tables: Table[], handlers: Handler[], quarantine: Waiting[] }} Status
 */

const SIGNS = { ok: "M7 12.5l3.4 3.4L17 9", warning: "M12 7v6M12 17v.1", failing: "M8.5 8.5l7 7M15.5 8.5l-7 7", idle: "M8 12h8" };
/** A handler that is behind by less is only doing its work. */
const NOTABLE_LAG = 5;

/** By the database's clock, since the reader's may be wrong. @param {Status} status @param {?string} moment */
function ago(status, moment) {
  if (!moment) return "—";
  return make("time", { title: clock(moment) }, say("ago", duration((Date.parse(status.at) - Date.parse(moment)) / 1000)));
}

/** Names the schema only where there are several. @param {Status} status @param {string} schema @param {?string} name */
function placed(status, schema, name) {
  return status.schemas.length > 1 ? `${schema}.${name ?? ""}` : name;
}

/** @param {(?string)[]} moments @returns {?string} None if any is missing. */
function earliest(moments) {
  return moments.includes(null) ? null : (moments.toSorted((one, other) => Date.parse(one ?? "") - Date.parse(other ?? ""))[0] ?? null);
}

/** @param {keyof typeof SIGNS} tone @param {Word} title @param {Child} text @param {Child[]} tools */
function verdict(tone, title, text, ...tools) {
  const sign = make("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, make("circle", { cx: 12, cy: 12, r: 12 }), make("path", { d: SIGNS[tone] }));
  return el(`div.verdict.${tone}`, sign, el("div", el("h1", say(title)), el("p.faint", text)), ...tools);
}

/** Says which part has failed. @param {Status} status @returns {Word} */
function headline({ level, problems }) {
  const codes = problems.filter((problem) => problem.level === "failing").map(({ code }) => code);
  if (codes.some((code) => code.includes("doubt"))) return "dataInDoubt";
  return level === "failing" && codes.every((code) => code.startsWith("handler_")) ? "handlerFailing" : level;
}

/** @param {Status} status @param {OnecObject | Table} one */
function dataNotes(status, { doubt, found_equal_at }) {
  if (doubt) return [make("span.badge.failing", { title: doubt }, say("inDoubt"))];
  return found_equal_at ? [el("small", say("foundEqual"), " ", ago(status, found_equal_at))] : [];
}

/** @param {Status} status */
function verdictSection(status) {
  const caughtUp = earliest(status.sources.map((source) => source.caught_up_at));
  const problems = status.problems.map(({ level, code, schema, subject, summary, detail, remedy }) => {
    const translated = language === "ru" ? PROBLEMS[code] : undefined;
    const title = translated ? filled(translated[0], subject) : summary;
    const place = status.schemas.length > 1 && ` (${say("schema", schema)})`;
    return el(`div.problem.${level}`, el("h3", title, place), detail && errorText(detail), el("p", ...withCode(translated?.[1] ?? remedy)));
  });
  const behind = new Set(status.problems.filter(({ code }) => code.startsWith("handler_")).map(({ schema, subject }) => `${schema}.${subject}`));
  const handlers = behind.size > 0 && say("handlersBehind", amount(behind.size), amount(status.handlers.length));
  const text = [caughtUp && say("caughtUp", clock(caughtUp)), handlers].filter(Boolean).join(" ");
  return [verdict(status.level, headline(status), text), ...problems];
}

/** @param {Status} status @param {?string} name @param {Element} state @param {?string} since @param {Word} caption @param {[Word, ...Child[]][]} facts */
function sourceCard(status, name, state, since, caption, facts) {
  const list = facts.flatMap(([title, ...value]) => [el("dt", say(title)), el("dd", ...value)]);
  const figure = el("p.figure", since ? ago(status, since) : say("never"));
  return el("div.source", el("div", el("h3", name), state), figure, el("p.faint", say(caption)), el("dl", ...list));
}

/** @param {Source} source */
function sourceState({ error, has_reader, is_stale, caught_up_at }) {
  if (error) return badge("failing", "failed");
  if (!has_reader) return badge("warning", "unread");
  if (is_stale) return badge("failing", "stale");
  return caught_up_at ? badge("ok", "fresh") : badge("busy", "starting");
}

/** @param {Table[]} tables */
function tablesState(tables) {
  if (tables.some((one) => one.error)) return badge("failing", "failed");
  if (tables.some((one) => !one.has_reader)) return badge("warning", "unread");
  if (tables.some((one) => one.is_stale)) return badge("failing", "stale");
  return tables.every((one) => one.last_success_at) ? badge("ok", "fresh") : badge("busy", "starting");
}

/** @param {Status} status */
function sourcesSection(status) {
  const exchanges = status.sources.map((source) =>
    sourceCard(status, `1C · ${placed(status, source.schema, source.plan)}`, sourceState(source), source.caught_up_at, "sinceCaughtUp", [
      ["lastPackage", source.last_package_at && `${say("packageNumber", amount(source.received_no))}, `, ago(status, source.last_package_at)],
      ["node", el("code", source.node)],
    ]),
  );
  const enabled = status.tables.filter((one) => one.enabled);
  const servers = [...new Set(enabled.map((one) => one.source))].map((source) => {
    const tables = enabled.filter((one) => one.source === source);
    const since = earliest(tables.map((one) => one.last_success_at));
    return sourceCard(status, `SQL Server · ${source}`, tablesState(tables), since, "sinceAllRan", [["tableCount", amount(tables.length)]]);
  });
  return exchanges.length + servers.length ? [heading("sources"), ...exchanges, ...servers] : [];
}

/** `Catalog_Склады` as a 1C administrator knows it. @param {string} object */
function objectName(object) {
  const kind = object.split("_")[0];
  if (!Object.hasOwn(CLASSES, kind)) return [el("b", object)];
  const title = language === "ru" ? CLASSES[kind] : kind.replaceAll(/\B[A-Z]/g, (capital) => ` ${capital.toLowerCase()}`);
  return [el("b", object.slice(kind.length + 1)), el("span.faint", ` · ${title}`)];
}

/** @param {Status} status @param {OnecObject} object */
function loadState(status, object) {
  const { load, entries_read: read, entries_expected: expected, last_full_load_dt, last_full_load_rows_modified } = object;
  /** @type {Record<typeof load, Tone>} */
  const tones = { never: "idle", queued: "busy", loading: "busy", paused: "warning", failed: "failing", loaded: "ok" };
  const state = el("div.state", badge(tones[load], load));
  if (load === "loaded") {
    state.append(el("small", ago(status, last_full_load_dt), `, ${say("modified", amount(last_full_load_rows_modified ?? 0))}`));
  } else if (read !== null && expected) {
    const most = Math.max(read, expected);
    state.append(make("progress", { value: read, max: most }), el("small", say("readOf", amount(read), amount(most))));
  } else if (read !== null) {
    state.append(el("small", amount(read)));
  }
  state.append(...dataNotes(status, object));
  return state;
}

/** The place of each object in the list. It is kept until the search changes, so that no row jumps away from the reader. */
const listed = { filter: "", places: new Map() };

/** `Справочник.Склады`, as 1C's own language writes it. @param {string} object */
function russianName(object) {
  const kind = object.split("_")[0];
  return `${CLASSES[kind] ?? kind}.${object.slice(kind.length + 1)}`;
}

/** @param {string} text */
function searchable(text) {
  return text.toLowerCase().replaceAll(" ", "").replaceAll("ё", "е").replaceAll("_", ".");
}

/** @param {Status} status @param {string} filter */
function matchingObjects(status, filter) {
  const matching = status.objects.filter((one) => searchable(`${one.object}|${one.table}|${russianName(one.object)}`).includes(searchable(filter)));
  if (listed.filter !== filter) Object.assign(listed, { filter, places: new Map() });
  const order = ["failed", "loading", "paused", "queued"].toReversed();
  const key = (/** @type {OnecObject} */ one) => `${one.schema}.${one.object}`;
  // A long list begins with the loads that have not ended.
  const unplaced = matching.filter((one) => !listed.places.has(key(one)));
  if (matching.length > 8) unplaced.sort((one, other) => order.indexOf(other.load) - order.indexOf(one.load));
  for (const one of unplaced) listed.places.set(key(one), listed.places.size);
  return matching.sort((one, other) => listed.places.get(key(one)) - listed.places.get(key(other)));
}

/** @param {Status} status @param {string} filter */
function objectsTable(status, filter) {
  const rows = matchingObjects(status, filter).map((one) => [
    [...objectName(one.object), el("small", placed(status, one.schema, one.table))],
    [one.rows === null ? "—" : amount(one.rows)],
    [ago(status, one.changed_at)],
    [loadState(status, one)],
    [actionButton("objects", one.schema, one.object, "full-load", ["queued", "loading"].includes(one.load))],
  ]);
  if (!rows.length) return el("p.faint", say(filter ? "noMatch" : "noObjects"));
  return table([["object"], ["rows", "number"], ["changed", "number"], ["fullLoad"], [null, "actions"]], rows);
}

/** @param {Status} status */
function tablesSection(status) {
  const rows = status.tables.map((one) => {
    const mode = `mode-${one.mode}`;
    const requested = one.full_load_is_ordered && badge("busy", "reloadRequested");
    return [
      [el("b", one.source_table), el("span.faint", ` · ${isWord(mode) ? say(mode) : one.mode}`), el("small", placed(status, one.schema, one.target_table))],
      [el("div.state", one.enabled ? tablesState([one]) : badge("idle", "disabled"), requested, ...dataNotes(status, one))],
      [ago(status, one.last_success_at)],
      [one.rows_copied === null ? "—" : amount(one.rows_copied)],
      [actionButton("tables", one.schema, one.target_table, "force-full", !one.enabled || one.full_load_is_ordered)],
    ];
  });
  return rows.length ? [heading("tables"), table([["table"], ["state"], ["lastSuccess", "number"], ["copied", "number"], [null, "actions"]], rows)] : [];
}

/** @param {Handler} handler */
function handlerState({ enabled, has_runner, waiting_for, last_error, is_rebuilding, is_due, lag_seconds }) {
  if (!enabled) return [badge("idle", "disabled"), is_rebuilding ? badge("warning", "rebuildRequested") : is_due && badge("warning", "stale")];
  if (waiting_for.length) return [badge("warning", "waiting"), el("small", waiting_for.join(", "))];
  if (last_error) return [badge("failing", "failed")];
  if (!has_runner) return [badge("warning", "unrun")];
  if (is_rebuilding) return [badge("busy", "rebuilding")];
  return [lag_seconds > NOTABLE_LAG ? badge("busy", "due") : badge("ok", "current")];
}

// An output can read thousands.
const TABLES_SHOWN = 10;

/** @param {Status} status */
function handlersSection(status) {
  const rows = status.handlers.map((one) => [
    [
      el("b", placed(status, one.schema, one.name)),
      one.plugin_version && el("span.faint", ` · ${one.plugin_version}`),
      el("small", one.on.slice(0, TABLES_SHOWN).join(", "), one.on.length > TABLES_SHOWN && ` +${one.on.length - TABLES_SHOWN}`, one.writes.length > 0 && ` → ${one.writes.join(", ")}`),
    ],
    [
      el("div.state", ...handlerState(one), one.rebuild_cursor && el("small", say("doneUpTo", one.rebuild_cursor))),
      one.whole_because && el("small", say("wholeBecause", one.whole_because)),
      one.refresh && el("small", say("refreshedOn", one.refresh)),
      one.last_error && errorText(one.last_error),
    ],
    [duration(one.lag_seconds)],
    [ago(status, one.last_full_rebuild_dt)],
    [actionButton("handlers", one.schema, one.name, "rebuild"), actionButton("handlers", one.schema, one.name, one.enabled ? "disable" : "enable")],
  ]);
  return rows.length ? [heading("handlers"), table([["handler"], ["state"], ["lag", "number"], ["lastRebuild", "number"], [null, "actions"]], rows)] : [];
}

/** @param {Status} status */
function quarantineSection(status) {
  if (!status.quarantine.length) return status.sources.length ? [heading("quarantine"), el("p.faint", say("emptyQuarantine"))] : [];
  const rows = status.quarantine.map((one) => [
    objectName(one.object),
    [amount(one.entries)],
    [ago(status, one.oldest_at)],
    [one.last_reason, el("small", el("code", `pritok quarantine show ${one.last_id}`, status.schemas.length > 1 && ` --db-schema ${one.schema}`))],
  ]);
  return [heading("quarantine"), table([["object"], ["entries", "number"], ["oldest", "number"], ["reason"]], rows)];
}
