import { Chart } from "./chart.js";
import { percent, poll, post, show, showDecisions, showPicture } from "./page.js";

const HEALTH_TONES = { ok: "good", degraded: "warn", down: "bad" };
const GATE = { true: ["Admitted", "good"], false: ["Not admitted", "warn"], null: ["Not examined", "dim"] };
const GUARD_ROWS = [["published", "new", "good"], ["held", "hold", "dim"], ["rolled_back", "back", "warn"]];
const SHORTEST_SPAN = 30;

const find = (selector) => document.querySelector(selector);
const cards = new Map();
let page = 0;

function newCard(camera) {
  const card = find("#camera").content.firstElementChild.cloneNode(true);
  const control = (action) => post("api/control", { camera, action });
  const pause = card.querySelector(".pause");
  pause.onclick = () => control(pause.getAttribute("aria-pressed") === "true" ? "resume" : "pause");
  card.querySelector(".reset").onclick = () =>
    confirm(`Forget all that ${camera} has learned?`) && control("reset");
  show(card.querySelector("h2"), camera);
  find("#cameras").append(card);
  cards.set(camera, card);
  return card;
}

function drawCharts(card, { history, version }, { now, span }) {
  const from = Math.min(now - SHORTEST_SPAN, Math.max(now - span, history[0]?.time ?? now));
  const series = (key) => history.map((point) => [point.time, point[key]]);
  const highest = (key, least) => Math.ceil(Math.max(least, ...history.map((point) => point[key])));
  const chart = (name, top, caption) => {
    show(card.querySelector(`.${name} b`), caption ?? "–");
    return new Chart(card.querySelector(`.${name} canvas`), from, now, top);
  };
  const last = history.at(-1) ?? {};
  chart("confidence", 1, percent(last.confidence))
    .rule(0, "0").rule(1, "100%").line(series("confidence"), "good");
  chart("shift", highest("shift", 2), last.shift?.toFixed(2))
    .rule(0, "0").rule(1, "1").line(series("shift"), "warn");
  const rate = highest("rate", 1);
  chart("rate", rate, last.rate?.toFixed(1)).rule(0, "0").rule(rate, rate).line(series("rate"), "cool");
  const guard = chart("guard", 2, version ? `version ${version}` : "source model");
  GUARD_ROWS.forEach(([key, label, tone], row) => {
    guard.rule(2 - row, label);
    for (const point of history) if (point[key]) guard.dot(point.time, 2 - row, tone);
  });
}

function showCamera(camera, state) {
  const card = cards.get(camera.name) ?? newCard(camera.name);
  const part = (selector) => card.querySelector(selector);
  const { prediction } = camera;
  if (!camera.up) show(part(".state"), "Down", "bad");
  else if (camera.paused) show(part(".state"), "Learning paused", "warn");
  else show(part(".state"), camera.version ? "Adapted" : "Source model", camera.version ? "good" : "dim");
  show(part(".pause"), camera.paused ? "Resume learning" : "Pause learning");
  part(".pause").setAttribute("aria-pressed", camera.paused);
  part(".pause").disabled = state.method === "none";
  showPicture(part("img"), camera.picture);
  part(".picture p").hidden = camera.up && Boolean(camera.picture);
  const absence = camera.up ? "The picture stays on its worker" : "Waiting for a picture";
  show(part(".picture p"), camera.error ?? absence);
  show(part(".label"), prediction?.label ?? "–");
  part(".bar div").style.width = percent(prediction?.confidence ?? 0);
  const doubt = prediction?.unknown ? ", but like no known class" : "";
  show(part(".sure"), prediction ? `${percent(prediction.confidence)} confident${doubt}` : "");
  show(part(".gate"), ...GATE[camera.admitted]);
  for (const figure of card.querySelectorAll("[data-of]")) {
    show(figure, Math.round(camera.summary[figure.dataset.of]).toLocaleString());
  }
  drawCharts(card, camera, state);
  showDecisions(part(".decisions"), camera.decisions);
}

function render(state) {
  const { status, cameras, cameras_up: up, sidecar_failure: failure } = state.health;
  show(find("#setup"), `${state.model} · ${state.method} · ${state.engine}`);
  show(find("#status"), `${up} of ${cameras} up`, HEALTH_TONES[status]);
  find("#notice").hidden = !failure;
  show(find("#notice"), `Learning is restarting, as ${failure}. The last good states serve on.`);
  find("#pager").hidden = state.pages === 1;
  show(find("#page"), `${state.page + 1} of ${state.pages}`);
  find("#previous").onclick = () => (page = Math.max(0, state.page - 1));
  find("#next").onclick = () => (page = state.page + 1);
  for (const [name, card] of cards) {
    if (!state.cameras.some((camera) => camera.name === name)) {
      card.remove();
      cards.delete(name);
    }
  }
  for (const camera of state.cameras) showCamera(camera, state);
}

poll(() => `api/state?page=${page}`, 250, render);
