import { colour } from "./page.js";

const MARGIN = { left: 36, right: 4, top: 10, bottom: 8 };

// Clears its canvas. Values are in the data's units: x from `from` to `to`, and y from 0 to `top`.
export class Chart {
  constructor(canvas, from, to, top) {
    const { clientWidth: width, clientHeight: height } = canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.pen, { font: "11px system-ui", textBaseline: "middle", lineJoin: "round" });
    const [across, down] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
    this.x = (x) => MARGIN.left + (across * Math.max(0, x - from)) / (to - from);
    this.y = (y) => MARGIN.top + down * (1 - y / top);
    Object.assign(this, { from, to, top });
  }

  rule(y, label) {
    this.line([[this.from, y], [this.to, y]], "line", 1);
    this.text(label, MARGIN.left - 6, this.y(y), "right");
    return this;
  }

  text(words, x, y, textAlign) {
    Object.assign(this.pen, { fillStyle: colour("dim"), textAlign }).fillText(words, x, y);
  }

  // A point whose y is null leaves a gap.
  line(points, tone, lineWidth = 2) {
    const pen = Object.assign(this.pen, { strokeStyle: colour(tone), lineWidth });
    pen.beginPath();
    points.forEach(([x, y], index) => {
      if (y != null) pen[points[index - 1]?.[1] == null ? "moveTo" : "lineTo"](this.x(x), this.y(y));
    });
    pen.stroke();
    return this;
  }

  dot(x, y, tone) {
    this.pen.fillStyle = colour(tone);
    this.pen.beginPath();
    this.pen.arc(this.x(x), this.y(y), 3.5, 0, 2 * Math.PI);
    this.pen.fill();
  }

  band(from, to, label, shaded) {
    const [left, width] = [this.x(from), this.x(to) - this.x(from)];
    this.pen.fillStyle = shaded ? "#ffffff0a" : "transparent";
    this.pen.fillRect(left, this.y(this.top), width, this.y(0) - this.y(this.top));
    if (width > 36) this.text(label, left + width / 2, this.y(this.top) + 8, "center");
  }
}
