// Clients choose the names that are shown here, so everything enters the page as a text node.
"use strict";

const POLL_MS = 1000;
const SMOOTHED_SAMPLES = 5;
const HIT_RATE_SAMPLES = 60;
const SHORTEST_CHART_S = 60;
const TONES = ["bad", "warn", "violet", "tide", "good", "faint"];
const STATE_TONES = { ready: "good", draining: "warn" };
const CAUSES = {
  prefill: "enough prompts are being read to keep the engine busy",
  engine_queue: "one more request would wait in the engine's own queue",
  slots: "every sequence slot is taken",
  kv: "the KV cache has no room for the next prompt",
  streams: "one more request would slow the running answers too much",
  reserved: "room is being made for an earlier, larger request",
  cache: "an agent's history would evict others that are about to return",
  busy: "the engine has just refused or failed a request",
  breaker: "the engine keeps failing, and its breaker is open",
  no_engine: "no engine is ready",
};

const byId = (id) => document.getElementById(id);
const words = (name) => name.replaceAll("_", " ");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const amount = (number) => (number === null ? "–" : compact(number));
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${compact(seconds)} s`;
  return seconds < 7200 ? `${compact(seconds / 60)} min` : `${compact(seconds / 3600)} h`;
}

function html(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function bar(share, tone) {
  const filling = html("i", "");
  filling.style.width = `${100 * Math.min(share, 1)}%`;
  return html("span", `bar ${tone}`, filling);
}

// A heading that starts with "#" is that of a column of numbers.
function fillTable(id, headings, rows, ifEmpty) {
  const kinds = headings.map((heading) => (heading.startsWith("#") ? "number" : ""));
  const row = (tag, cells) => html("tr", "", ...cells.map((cell, n) => html(tag, kinds[n], ...[cell].flat())));
  if (!rows.length) return byId(id).replaceChildren(html("tr", "", html("th", "", ifEmpty)));
  const head = row("th", headings.map((heading) => heading.replace("#", "")));
  byId(id).replaceChildren(head, ...rows.map((cells) => row("td", cells)));
}

// The rate of a counter at each moment, over the few samples before it.
function rates(history, read) {
  return history.map((moment, n) => {
    const earlier = history[Math.max(0, n - SMOOTHED_SAMPLES)];
    return (read(moment) - read(earlier)) / (moment.time_s - earlier.time_s || 1);
  });
}

function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= number);
}

// Each layer lies on those before it.
function drawChart(id, history, layers) {
  const [left, right, top, bottom] = [40, 372, 8, 112];
  const endS = history.at(-1).time_s;
  const spanS = Math.max(SHORTEST_CHART_S, endS - history[0].time_s);
  const stacked = (count) => history.map((_, n) => sum(layers.slice(0, count).map((layer) => layer.values[n])));
  const most = roundUp(Math.max(2, ...stacked(layers.length)));
  const x = (n) => right - ((endS - history[n].time_s) / spanS) * (right - left);
  const y = (value) => bottom - (value / most) * (bottom - top);
  const points = (count) => stacked(count).map((value, n) => `${x(n).toFixed(1)},${y(value).toFixed(1)}`);
  const grid = [0, most / 2, most].flatMap((value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
  ]);
  const areas = layers.map(({ tone }, n) => [
    svg("polygon", { class: tone, points: [...points(n + 1), ...points(n).reverse()].join(" ") }),
    svg("polyline", { class: tone, points: points(n + 1).join(" ") }),
  ]);
  const axis = [
    svg("text", { x: left, y: bottom + 15 }, `${duration(Math.round(spanS))} ago`),
    svg("text", { x: right, y: bottom + 15, "text-anchor": "end" }, "now"),
  ];
  const attributes = { class: "chart", viewBox: "0 0 374 134", role: "img", "aria-label": id };
  byId(id).replaceChildren(
    svg("svg", attributes, ...grid, ...areas.reverse().flat(), ...axis),
    html("div", "legend", ...layers.map(({ name, tone }) => html("span", tone, name))),
  );
}

function showTrends(status) {
  const { history } = status;
  const good = rates(history, (moment) => moment.good_tokens);
  const wasted = rates(history, (moment) => moment.tokens - moment.good_tokens);
  const refusals = Object.keys(history.at(-1).refusals)
    .map((reason, n) => ({
      name: words(reason),
      tone: TONES[n % TONES.length],
      values: rates(history, (moment) => moment.refusals[reason] ?? 0),
    }))
    .filter((layer) => sum(layer.values));
  drawChart("goodput", history, [
    { name: "in time", tone: "good", values: good },
    { name: "late or cut short", tone: "faint", values: wasted },
  ]);
  drawChart("refusals", history, refusals);
  drawChart("depth", history, [{ name: "waiting", tone: "tide", values: history.map((each) => each.waiting) }]);
  showTiles(status, good.at(-1), wasted.at(-1), sum(refusals.map((layer) => layer.values.at(-1))));
}

function showTiles(status, good, wasted, refused) {
  const tile = (name, value, note, tone = "") =>
    html("div", `card ${tone}`, html("small", "", name), html("strong", "", value), html("small", "", note));
  const [model, demand] = Object.entries(status.demand).sort((a, b) => b[1] - a[1])[0] ?? ["no model yet", 0];
  const longestS = Math.max(0, ...status.queue.map((group) => group.longest_wait_s));
  const ready = status.engines.filter((engine) => engine.state === "ready").length;
  const resident = sum(status.engines.map((engine) => engine.resident_sessions));
  const recent = status.history.slice(-HIT_RATE_SAMPLES);
  const gained = (counter) => recent.at(-1)[counter] - recent[0][counter];
  byId("tiles").replaceChildren(
    tile("Demand over capacity", `${demand.toFixed(2)}×`, model, demand > 1 ? "warn" : ""),
    tile("Goodput", amount(good), `tokens a second, ${percent(good, good + wasted)} of all`),
    tile("Running", amount(status.running), `on ${ready} of ${status.engines.length} engines`),
    tile("Waiting", amount(status.waiting), status.waiting ? `for up to ${duration(longestS)}` : "requests"),
    tile("Refused", amount(refused), "requests a second", refused ? "bad" : ""),
    tile("Resident sessions", amount(resident), `${amount(status.waiting_sessions)} more wait for room`),
    tile("Cache hits", percent(gained("cache_hit_tokens"), gained("cache_query_tokens")), "in the last minute"),
  );
}

function showHolds({ holds, waiting }) {
  const items = holds.map(({ model, cause, engines }) => {
    const where = engines ? `${model}, ${engines} ${engines > 1 ? "engines" : "engine"}` : model;
    const pill = html("span", `pill ${engines ? "warn" : "bad"}`, cause);
    return html("li", "", pill, `${where}: ${CAUSES[cause] ?? "this cap is reached"}.`);
  });
  const otherwise = waiting
    ? "No engine is full. Requests wait for one that holds their prefix, or that can meet their target."
    : "Nothing waits.";
  byId("holds").replaceChildren(...(items.length ? items : [html("li", "muted", otherwise)]));
}

function engineRow(engine) {
  const meter = ({ name, used, most }) => {
    const label = html("span", "", words(name.replace(/^max_(.*?)(_requests|_tokens)$/, "$1 cap")));
    const reading = html("span", "", `${amount(used)} / ${amount(most)}`);
    const tone = engine.held_by.includes(name) || used >= most ? "warn" : "tide";
    return html("div", "meter", html("div", "", label, reading), bar(used / most, tone));
  };
  const kind = [engine.dialect, engine.role.replace("plain", ""), engine.models.slice(0, 3).join(", ")];
  return [
    [engine.url, html("small", "", engine.problem ?? kind.filter(Boolean).join(" · "))],
    html("span", `pill ${STATE_TONES[engine.state] ?? "bad"}`, words(engine.state)),
    html("div", "meters", ...engine.limits.map(meter)),
    amount(engine.prefill_tokens_per_s),
    amount(engine.decode_tokens_per_s),
    duration(engine.report_age_s),
  ];
}

function showTables({ engines, queue, tenants }) {
  const largest = Math.max(...queue.map((group) => group.requests));
  const queueRow = (group) => [
    `${group.priority ?? "any"}${group.batch ? " (batch)" : ""}`,
    group.tenant,
    bar(group.requests / largest, "tide"),
    amount(group.requests),
    duration(group.longest_wait_s),
  ];
  const tenantRow = ([name, totals]) => [
    name,
    amount(totals.requests),
    percent(totals.good_requests, totals.requests),
    percent(totals.refused, totals.requests),
    amount(totals.prompt_tokens + totals.output_tokens),
  ];
  const engineHeadings = ["Engine", "State", "Load against limits", "#Prefill tok/s", "#Decode tok/s", "#Report age"];
  fillTable("engines", engineHeadings, engines.map(engineRow), "No engine is named yet.");
  fillTable("queue", ["Priority", "Tenant", "", "#Requests", "#Longest wait"], queue.map(queueRow), "Nothing waits.");
  const tenantHeadings = ["Tenant", "#Requests", "#In time", "#Refused", "#Tokens"];
  fillTable("tenants", tenantHeadings, Object.entries(tenants).map(tenantRow), "No request has ended yet.");
}

function showState(state, problem) {
  byId("state").textContent = words(state);
  byId("state").className = `pill ${STATE_TONES[state] ?? "bad"}`;
  byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
  byId("board").classList.toggle("stale", state === "unreachable");
}

function show(status) {
  const about = [
    status.ttft_slo_ms && `first token within ${duration(status.ttft_slo_ms / 1000)}`,
    status.tpot_slo_ms && `${duration(status.tpot_slo_ms / 1000)} between tokens`,
    `up for ${duration(status.uptime_s)}`,
  ];
  byId("about").textContent = about.filter(Boolean).join(" · ");
  showState(status.state, status.reload_problem && `The last reload was refused: ${status.reload_problem}`);
  showTrends(status);
  showHolds(status);
  showTables(status);
}

// Returns whether to ask again. After a 401, the form does.
async function refresh() {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const answer = await fetch("status.json", { headers, signal: AbortSignal.timeout(10 * POLL_MS) });
  const body = await answer.json();
  byId("board").hidden = !answer.ok;
  byId("login").hidden = answer.status !== 401;
  if (answer.ok) {
    show(body);
  } else if (answer.status === 401) {
    sessionStorage.removeItem("key");
    showState("locked", key && "That is not the admin key.");
    byId("key").focus();
  } else {
    showState("off", body.error.message);
  }
  return answer.status !== 401;
}

async function poll() {
  const goesOn = await refresh().catch((error) => {
    showState("unreachable", `The gateway does not answer (${error.message}).`);
    return true;
  });
  if (goesOn) setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold every character, and a key holds only these.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("login").reset();
  byId("login").hidden = true;
  poll();
});
poll();
