// Shows a chart's values where it is pointed at, touched, or stepped through with the arrow keys.
for (const figure of document.querySelectorAll("figure[data-stops]")) {
  const stops = JSON.parse(figure.dataset.stops);
  const [svg, cursor, readout] = ["svg", ".cursor", ".readout"].map((x) => figure.querySelector(x));
  let at = stops.length - 1;

  const show = (index) => {
    at = Math.max(0, Math.min(index, stops.length - 1));
    const [x, y, heading, texts] = stops[at];
    cursor.setAttribute("transform", `translate(${x} ${y ?? 0})`);
    readout.querySelector("strong").textContent = heading;
    readout.querySelectorAll("data").forEach((cell, i) => (cell.textContent = texts[i]));
    readout.classList.toggle("left", x > svg.viewBox.baseVal.width / 2);
    figure.classList.add("reading");
  };
  const hide = () => figure.classList.remove("reading");
  const point = (event) => {
    const { x, y } = new DOMPoint(event.x, event.y).matrixTransform(svg.getScreenCTM().inverse());
    const gaps = stops.map((stop) => Math.hypot(stop[0] - x, (stop[1] ?? y) - y));
    show(gaps.indexOf(Math.min(...gaps)));
  };

  svg.tabIndex = 0;
  svg.role = "application";
  svg.ariaLabel += ". The arrow keys give its values.";
  svg.onpointerdown = svg.onpointermove = point;
  svg.onpointerleave = (event) => event.pointerType === "touch" || hide();
  svg.onfocus = () => show(at);
  svg.onblur = svg.onpointercancel = hide;
  svg.onkeydown = (event) => {
    const tenth = Math.ceil(stops.length / 10);
    const step = {
      ArrowLeft: -1, ArrowRight: 1, PageUp: -tenth, PageDown: tenth, Home: -Infinity, End: Infinity,
    }[event.key];
    if (event.key === "Escape") hide();
    if (step && !(event.altKey || event.ctrlKey || event.metaKey)) {
      show(at + step);
      event.preventDefault();
    }
  };
}

// The live view reloads itself. That waits while somebody reads a chart.
window.navigation?.addEventListener("navigate", (event) => {
  if (event.navigationType === "reload" && document.querySelector(".reading")) {
    event.preventDefault();
    setTimeout(() => location.reload(), 1000);
  }
});
