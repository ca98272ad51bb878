// Keeps each section's video, drawing and plots on the same frame. Users' text is only in the HTML, never here.
"use strict";

const MARGIN = { l: 40, r: 6, t: 2, b: 18 }; // of every plot, in pixels
const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
// A line joins only neighbouring frames, so values that mostly stand alone are drawn as dots.
const isSparse = (values) =>
  2 * values.filter((value, at) => value !== null && values[at + 1] === null).length > values.filter((value) => value !== null).length;
const isTouch = matchMedia("(pointer: coarse)").matches;

function embeddedFile(section, name, type) {
  const pieces = [...section.querySelectorAll(`script[data-file="${name}"]`)].map((element) => {
    const text = atob(element.textContent);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    element.remove();
    return bytes;
  });
  return new Blob(pieces, { type });
}

// Clears a canvas, gives it the screen's own pixels, and returns a pen for which it is `width` wide.
function penFor(canvas, width) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.width / width);
  return pen;
}

// Draws the paths, lanes and leads over the video. overlay.py says how each frame's numbers are laid out.
class Overlay {
  constructor(canvas, layout, numbers, lines) {
    Object.assign(this, { canvas, layout, numbers, lines });
  }

  draw(frame, isPaused) {
    const { width, points, lanes, row, rows } = this.layout;
    const pen = (this.pen = penFor(this.canvas, width));
    pen.lineJoin = "round";
    this.lines.forEach((line) => {
      if (line.isOff || (line.colour === "own" && !isPaused)) return; // a qlog has it on few frames, so it would flicker
      const start = (frame * rows + line.place) * row;
      const shape = (number, count = points) => this.points(start + 2 * points * number, count);
      pen.strokeStyle = pen.fillStyle = line.colour === "car" ? "#fff" : colourOf(line.colour);
      const band = [...shape(0), ...shape(1).reverse()];
      if (line.isModel) this.trace(band, 0.14, 0);
      pen.setLineDash(line.isModel ? [] : [width / 100, width / 100]);
      const thickness = width / (line.place ? 360 : 190); // the first model still shows where others cover it
      for (const edge of [0, 1]) this.trace(shape(edge), 0.95, thickness);
      for (let lane = 0; lane < lanes; lane++) {
        this.trace(shape(2 + lane), this.numbers[start + row - lanes + lane] / 110, width / 400);
      }
      pen.setLineDash([]);
      this.lead(shape(2 + lanes, 2));
    });
  }

  points(start, count) {
    const found = [];
    for (let at = start; at < start + 2 * count; at += 2) {
      if (this.numbers[at] !== this.layout.hidden) found.push([this.numbers[at], this.numbers[at + 1]]);
    }
    return found;
  }

  // Fills the shape if `thickness` is 0.
  trace(points, opacity, thickness) {
    const pen = this.pen;
    pen.globalAlpha = opacity;
    pen.beginPath();
    for (const point of points) pen.lineTo(...point);
    if (!thickness) return pen.fill();
    pen.lineWidth = thickness;
    pen.stroke();
  }

  // Draws a box of a car's size on the lead's two rear corners.
  lead(corners) {
    if (corners.length < 2) return;
    const [[left, y], [right]] = corners;
    const top = y - 0.8 * (right - left);
    this.trace([[left, y], [left, top], [right, top], [right, y], [left, y]], 1, this.layout.width / 330);
  }
}

class Plot {
  constructor(figure, plot, replay) {
    Object.assign(this, { plot, replay, area: figure.querySelector(".plot") });
    this.playhead = figure.querySelector(".playhead");
    this.readouts = [...figure.querySelectorAll("output")];
  }

  async draw() {
    const { lines, data, span } = this.replay;
    const traces = lines.map((line, index) => ({
      y: this.plot.values[index] ?? [],
      dx: 1 / data.rate,
      x0: 0,
      visible: !line.isOff,
      mode: !line.isModel && isSparse(this.plot.values[index] ?? []) ? "markers" : "lines",
      marker: { color: colourOf(line.colour), size: 4 },
      line: { color: colourOf(line.colour), width: line.isModel ? 1.6 : 1.1, dash: line.style === "dotted" ? "2px,2px" : "solid" },
    }));
    const axis = { gridcolor: colourOf("rule"), zerolinecolor: colourOf("rule") };
    const unjudged = { x0: 0, x1: data.firstJudged / data.rate, yref: "paper", y0: 0, y1: 1, layer: "below" };
    const layout = {
      margin: MARGIN,
      height: this.area.clientHeight,
      width: this.area.clientWidth,
      showlegend: false,
      hovermode: false,
      dragmode: isTouch ? false : "zoom", // a finger must be able to scroll the page
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: "system-ui, sans-serif", size: 10, color: colourOf("soft") },
      xaxis: { ...axis, range: [...span], ticksuffix: " s", zeroline: false },
      yaxis: { ...axis, range: [...this.plot.range], fixedrange: true, nticks: 4 },
      shapes: [{ ...unjudged, type: "rect", fillcolor: colourOf("shade"), line: { width: 0 } }],
    };
    await Plotly.react(this.area, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
  }

  listen() {
    const { area, replay } = this;
    area.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) replay.zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
    // Plotly covers the page while the button is down, so a click is told from a drag here.
    let lastClick = -Infinity;
    area.addEventListener("pointerdown", (down) => {
      const released = (up) => {
        if (Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > 5) return;
        if (up.timeStamp - lastClick < 350) return replay.zoom(replay.whole);
        lastClick = up.timeStamp;
        const share = (up.clientX - area.getBoundingClientRect().left - MARGIN.l) / this.width;
        replay.seek(Math.round((replay.span[0] + share * (replay.span[1] - replay.span[0])) * replay.data.rate));
      };
      addEventListener("pointerup", released, { once: true, capture: true });
    }, { capture: true });
  }

  get width() {
    return this.area.clientWidth - MARGIN.l - MARGIN.r;
  }

  show(frame) {
    const { span, data, lines } = this.replay;
    const share = (frame / data.rate - span[0]) / (span[1] - span[0]);
    this.playhead.hidden = !(share >= 0 && share <= 1);
    this.playhead.style.left = `${MARGIN.l + share * this.width}px`;
    this.readouts.forEach((readout, index) => {
      const values = this.plot.values[index];
      readout.parentElement.hidden = !values || lines[index].isOff;
      readout.textContent = values?.[frame]?.toFixed(this.plot.digits).replace(/^-(?=[0.]*$)/, "") ?? "\u2013";
    });
  }
}

class Replay {
  constructor(section) {
    this.section = section;
    this.data = JSON.parse(this.find(".data").textContent);
    this.lines = this.data.lines.map((line) => ({ ...line, isOff: false }));
    this.span = this.whole = [0, Math.max(this.data.frames - 1, 1) / this.data.rate];
    this.frame = 0;
    this.video = this.find("video");
    this.plots = this.findAll("figure").map((figure, index) => new Plot(figure, this.data.plots[index], this));
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  findAll(selector) {
    return [...this.section.querySelectorAll(selector)];
  }

  async start() {
    this.video.src = URL.createObjectURL(embeddedFile(this.section, "video", "video/mp4"));
    const numbers = new Int16Array(await embeddedFile(this.section, "overlay").arrayBuffer());
    if (numbers.length) this.overlay = new Overlay(this.find(".screen canvas"), this.data.overlay, numbers, this.lines);
    await this.draw();
    this.plots.forEach((plot) => plot.listen());
    this.listen();
    this.followAddress();
    this.section.classList.add("ready");
  }

  listen() {
    const { video } = this;
    // While it plays, the browser tells which picture is on the screen, so the drawing never lags behind it.
    const onPicture = (_, { mediaTime }) => {
      if (!video.paused && !video.seeking) this.show(Math.round(mediaTime * this.data.rate));
      video.requestVideoFrameCallback(onPicture);
    };
    video.requestVideoFrameCallback?.(onPicture);
    video.ontimeupdate = () => {
      if (video.paused || !video.requestVideoFrameCallback) this.show(Math.floor(video.currentTime * this.data.rate));
    };
    video.onplay = video.onpause = () => (this.find(".play").textContent = video.paused ? "Play" : "Pause");
    video.onerror = () => (this.find(".screen").dataset.error = "This browser cannot play H.264 video");
    this.find(".play").onclick = this.find(".screen").onclick = () => this.playOrPause();
    this.find(".strip input").oninput = (event) => this.seek(event.target.valueAsNumber);
    this.find("select").onchange = (event) => (video.playbackRate = Number(event.target.value));
    this.findAll(".legend input").forEach((box, index) => {
      box.checked = true;
      box.onchange = () => {
        this.lines[index].isOff = !box.checked;
        this.draw();
      };
    });
    for (const link of this.findAll(".moments a")) link.onclick = () => this.stopAt(Number(link.dataset.frame));
    addEventListener("hashchange", () => this.followAddress());
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
  }

  // An address that ends in "#driving-240" opens the page at that frame.
  followAddress() {
    const [, kind, frame] = location.hash.match(/^#(\w+)-(\d+)$/) ?? [];
    if (kind === this.section.id) this.stopAt(Number(frame));
  }

  playOrPause() {
    if (this.video.paused) this.video.play();
    else this.video.pause();
  }

  stopAt(frame) {
    this.video.pause();
    this.seek(frame);
    this.find(".screen").scrollIntoView({ block: "nearest" });
  }

  seek(frame) {
    this.show(frame);
    this.video.currentTime = (this.frame + 0.5) / this.data.rate; // the middle of a frame is safe from rounding
  }

  zoom(span) {
    this.span = span;
    this.draw();
  }

  async draw() {
    await Promise.all(this.plots.map((plot) => plot.draw()));
    const strip = this.find(".strip canvas");
    const pen = penFor(strip, strip.clientWidth);
    const step = strip.clientWidth / this.data.frames;
    pen.fillStyle = colourOf("amber");
    pen.globalAlpha = 0.55;
    pen.beginPath();
    this.data.differences.forEach((share, frame) => pen.rect(frame * step, strip.clientHeight, step, -share * strip.clientHeight));
    pen.fill();
    this.show(this.frame);
  }

  show(wanted) {
    const frame = (this.frame = clamp(wanted, 0, this.data.frames - 1));
    const tenths = Math.floor((10 * frame) / this.data.rate);
    this.find(".clock").textContent = `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
    this.find(".strip input").value = frame;
    for (const link of this.findAll(".moments a")) link.classList.toggle("current", Number(link.dataset.frame) === frame);
    this.plots.forEach((plot) => plot.show(frame));
    this.overlay?.draw(frame, this.video.paused);
  }
}

const replays = [...document.querySelectorAll("section")].map((section) => new Replay(section));
replays.forEach((replay) => replay.start());
addEventListener("keydown", (event) => {
  const replay = replays.find(({ section }) => section.getBoundingClientRect().bottom > innerHeight / 2) ?? replays.at(-1);
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("button, select, summary, [type=checkbox]")) return;
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) replay.seek(replay.frame + step * (event.shiftKey ? replay.data.rate : 1));
  else if (event.key === " ") replay.playOrPause();
  else return;
  event.preventDefault();
});
