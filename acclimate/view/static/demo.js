import { Chart } from "./chart.js";
import { percent, poll, post, show, showDecisions, showPicture } from "./page.js";

// Photographs that have nothing to do with each other are unreadable at the speed of video.
const SLIDE_MILLISECONDS = 1200;

const find = (selector) => document.querySelector(selector);
const buttons = new Map();
let shownAt = -Infinity;

function showWeather({ weathers, weather, chosen }) {
  for (const name of [...weathers, null]) {
    if (!buttons.has(name)) {
      const button = find("#weather").appendChild(document.createElement("button"));
      button.textContent = name ? name[0].toUpperCase() + name.slice(1) : "Let it roll";
      button.onclick = () => post("api/weather", { weather: name });
      buttons.set(name, button);
    }
    buttons.get(name).setAttribute("aria-pressed", name === weather || name === chosen);
  }
}

function showFrame({ clear, weathered, answers }) {
  for (const [name, prediction] of Object.entries(answers)) {
    showPicture(find(`#${name} img`), name === "clear" ? clear : weathered);
    show(find(`#${name} .label`), prediction.label.split(",")[0]);
    const agrees = prediction.class_index === answers.clear.class_index;
    if (name !== "clear") show(find(`#${name} .chip`), agrees ? "Agrees" : "Differs", agrees ? "good" : "bad");
  }
}

function drawAgreement({ points, span }) {
  const from = points[0].frame;
  const chart = new Chart(find("#agreement"), from, from + span, 1.12);
  const starts = points.filter((point, index) => point.weather !== points[index - 1]?.weather);
  starts.forEach(({ frame, weather }, index) => {
    chart.band(frame, (starts[index + 1] ?? points.at(-1)).frame, weather, index % 2);
  });
  for (const share of [0, 0.5, 1]) chart.rule(share, percent(share));
  for (const [name, tone] of [["frozen", "warn"], ["adapting", "good"]]) {
    chart.line(points.map((point) => [point.frame, point[name]]), tone, 2.5);
    show(find(`#${name} .score`), percent(points.at(-1)[name]));
  }
  points.forEach(({ frame, version }, index) => {
    if (index && version && version !== points[index - 1].version) chart.dot(frame, 0, "cool");
  });
}

function render(state) {
  show(find("#setup"), `${state.model} · ${state.engine} · learning without labels`);
  show(find("#window"), `over the last ${state.window} frames`);
  showWeather(state);
  showDecisions(find(".decisions"), state.decisions);
  if (!state.frame) return show(find("#status"), "Starting", "dim");
  show(find("#status"), `${state.rate.toFixed(0)} frames/s`, "good");
  drawAgreement(state);
  if (!state.slides || performance.now() - shownAt > SLIDE_MILLISECONDS) {
    shownAt = performance.now();
    showFrame(state.frame);
  }
}

poll(() => "api/state", 250, render);
