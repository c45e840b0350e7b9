// What both pages share. Names and labels are users' text, so they only ever go in as text.

export const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export function show(element, text, tone) {
  element.textContent = text;
  element.title = text;
  if (tone) element.dataset.tone = tone;
}

export function showPicture(image, url) {
  image.hidden = !url;
  if (url) image.src = url;
}

// An address that holds a login can't be fetched, and the page's own may hold one.
const own = (path) => new URL(path, location.origin + location.pathname);

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(own(path), { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) alert(await response.text());
}

export async function poll(path, milliseconds, render) {
  const status = document.querySelector("#status");
  for (;;) {
    const state = await fetch(own(path()), { signal: AbortSignal.timeout(5000) })
      .then((response) => response.json())
      .catch(() => null);
    if (state) render(state);
    else show(status, "Not connected", "bad");
    await new Promise((resolve) => setTimeout(resolve, state ? milliseconds : 1000));
  }
}

const VERDICT_TONES = { publish: "good", hold: "dim", "roll back": "warn", reset: "bad" };

export function showDecisions(list, decisions) {
  const items = decisions.slice(-3).reverse().map(({ verdict, reason, frame }) => {
    const [item, word] = [document.createElement("li"), document.createElement("b")];
    show(word, verdict, VERDICT_TONES[verdict]);
    item.className = "clip dim";
    item.title = reason;
    item.append(word, `frame ${frame}: ${reason}`);
    return item;
  });
  list.replaceChildren(...items);
}
