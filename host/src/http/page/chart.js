/** @typedef {{ step_seconds: number, steps: { at: string, changes: number, full: number }[] }} Throughput */

/** @type {[string, Word, string][]} Each span's name in the API, and its label. */
const SPANS = [["10m", "minutes", "10"], ["1h", "hours", "1"], ["24h", "hours", "24"]];

/** The least round number at or above `value` whose half is round too. @param {number} value */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return ([1, 2, 3, 4, 6, 8].find((times) => times * unit >= value) ?? 10) * unit;
}

/** @param {Throughput} throughput @param {string} chosen */
function chart({ steps }, chosen) {
  const top = ceiling(Math.max(...steps.map((step) => step.changes + step.full)));
  const bars = steps.map(({ at, changes, full }, x) => {
    const [low, high] = [changes, full].map((rows) => (rows ? Math.max(1, (100 * rows) / top) : 0));
    return el(
      "g",
      el("title", `${clock(at)}\n${say("changes")}: ${amount(changes)}\n${say("full")}: ${amount(full)}`),
      make("rect.changes", { x: x + 0.14, y: 100 - low, width: 0.72, height: low }),
      make("rect.full", { x: x + 0.14, y: 100 - low - high, width: 0.72, height: high }),
    );
  });
  const grid = [0, 50, 100].map((y) => make("line", { x1: 0, x2: steps.length, y1: y, y2: y }));
  const frame = { viewBox: `0 0 ${steps.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": say("throughput") };
  const times = [0, 1, 2, 3, 4].flatMap((quarter) => steps[Math.round((quarter * (steps.length - 1)) / 4)] ?? []);
  const total = (/** @type {"changes" | "full"} */ kind) =>
    el(`span.${kind}`, `${say(kind)} `, el("b", amount(steps.reduce((sum, step) => sum + step[kind], 0))));
  const spans = SPANS.map(([span, unit, count]) =>
    make("button", { "data-span": span, "aria-pressed": `${span === chosen}` }, say(unit, count)),
  );
  return [
    heading("throughput", el("div.spans", ...spans)),
    el("div.legend", total("changes"), total("full")),
    el(
      "div.plot",
      el("div.scale", ...[top, top / 2, 0].map((rows) => el("span", amount(rows)))),
      make("svg", frame, ...grid, ...bars),
      el("div.times", ...times.map(({ at }) => el("span", clock(at).slice(-8, -3)))),
    ),
  ];
}
