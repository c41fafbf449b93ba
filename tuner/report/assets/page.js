"use strict";

const specs = JSON.parse(document.getElementById("specs").textContent);
// One size for every download, whatever the window's, so that figures match in a paper.
const DOWNLOAD_SIZE = { width: 560, height: 420 };

async function drawFigure(element) {
  const { data, layout } = structuredClone(specs[element.dataset.id]);
  // On a touch screen, dragging must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  await Plotly.newPlot(element, data, layout, { responsive: true, displayModeBar: false });
  element.closest("figure").querySelector(".download").onclick = () => downloadFigure(element);
}

// Keeps the reader's zoom, and leaves out the lines that are switched off.
async function downloadFigure(element) {
  const data = element.data.filter((trace) => trace.visible !== "legendonly");
  const figure = { data, layout: element.layout };
  const svg = await Plotly.toImage(figure, { format: "svg", imageDataOnly: true, ...DOWNLOAD_SIZE });
  saveFile(`${element.dataset.id}.svg`, "image/svg+xml", svg);
}

function saveFile(name, type, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = `${document.body.dataset.study}-${name}`;
  link.click();
}

// If the page has no clipboard access, the code is left selected.
document.getElementById("copy")?.addEventListener("click", ({ target }) => {
  const code = target.previousElementSibling;
  getSelection().selectAllChildren(code);
  navigator.clipboard?.writeText(code.textContent).then(
    () => (target.textContent = "Copied"),
    () => (target.textContent = "Selected"),
  );
});

(async () => {
  for (const element of document.querySelectorAll(".plot")) {
    await drawFigure(element);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.classList.add("drawn");
})();
