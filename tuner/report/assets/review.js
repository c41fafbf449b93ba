"use strict";

// The label review. Only one page of cards is in the document, so its speed does not depend on
// the number of issues.
(() => {
  const getElement = (id) => document.getElementById(id);
  const cards = getElement("cards");
  if (!cards) return;

  const PAGE_SIZE = 20;
  const review = JSON.parse(getElement("review-data").textContent);
  const issues = review.issues.map(([file, given, suggested, score, split], index) => ({
    file,
    given: review.classes[given],
    suggested: review.classes[suggested],
    score,
    split,
    thumbnail: review.thumbnails[index],
  }));
  const filters = ["class", "split", "decision"].map((name) => getElement(`${name}-filter`));
  const formatCount = (count) => count.toLocaleString("en-US");

  // File name to label. The given label rejects the suggestion, and "" removes the sample.
  let decisions = new Map();
  let matches = issues;
  let activeIndex = 0;

  const DECISIONS_KEY = `tuner-review-${review.key}`;
  const VIEW_KEY = `${DECISIONS_KEY}-view`;

  function loadItem(key) {
    try {
      return JSON.parse(localStorage.getItem(key));
    } catch {
      return null;
    }
  }

  function saveItem(key, value) {
    try {
      localStorage.setItem(key, JSON.stringify(value));
    } catch {
      getElement("storage-error").hidden = false;
    }
  }

  function fillFilter(select, field) {
    const groups = Map.groupBy(issues, (issue) => issue[field]);
    for (const name of [...groups.keys()].sort()) {
      select.add(new Option(`${name} (${formatCount(groups.get(name).length)})`, name));
    }
  }

  // Filters apply when they change, so that a card does not vanish as it is decided.
  function applyFilters() {
    const [given, split, decision] = filters.map((select) => select.value);
    matches = issues.filter(
      (issue) =>
        (!given || issue.given === given) &&
        (!split || issue.split === split) &&
        (!decision || decisions.has(issue.file) === (decision === "decided")),
    );
    activeIndex = 0;
  }

  function describeDecision(issue) {
    const label = decisions.get(issue.file);
    if (label === undefined) return ["undecided", "Undecided"];
    if (label === "") return ["removed", "Removed"];
    return label === issue.given ? ["rejected", `Kept ${label}`] : ["changed", `Now ${label}`];
  }

  function createCard(issue, index) {
    const card = getElement("card-template").content.firstElementChild.cloneNode(true);
    const setText = (selector, text) => (card.querySelector(selector).textContent = text);
    const [state, description] = describeDecision(issue);
    Object.assign(card.dataset, { index, state, file: issue.file });
    if (issue.thumbnail) card.querySelector("img").src = issue.thumbnail;
    else card.querySelector("img").remove();
    setText(".given", issue.given);
    setText(".suggested", issue.suggested);
    setText(".details", `score ${issue.score.toFixed(3)} · ${issue.split} · ${issue.file}`);
    setText(".outcome span", description);
    return card;
  }

  function render({ focus = false } = {}) {
    const start = activeIndex - (activeIndex % PAGE_SIZE);
    const page = matches.slice(start, start + PAGE_SIZE);
    cards.replaceChildren(...page.map((issue, offset) => createCard(issue, start + offset)));
    const decided = issues.filter((issue) => decisions.has(issue.file));
    const changed = decided.filter((issue) => decisions.get(issue.file) !== issue.given);
    getElement("review-progress").textContent =
      `${formatCount(decided.length)} of ${formatCount(issues.length)} reviewed, ` +
      `${formatCount(changed.length)} corrected`;
    getElement("page-range").textContent = page.length
      ? `${formatCount(start + 1)}–${formatCount(start + page.length)} of ${formatCount(matches.length)}`
      : "No label matches the filters";
    getElement("previous-page").disabled = start === 0;
    getElement("next-page").disabled = start + PAGE_SIZE >= matches.length;
    if (focus) cards.children[activeIndex - start]?.focus();
  }

  function saveView() {
    const values = filters.map((select) => select.value);
    saveItem(VIEW_KEY, { filters: values, file: matches[activeIndex]?.file });
  }

  function moveTo(index) {
    activeIndex = Math.max(0, Math.min(index, matches.length - 1));
    saveView();
    render({ focus: true });
  }

  // `label` is undefined to undo the decision.
  function decide(index, label, { advance }) {
    if (label === undefined) decisions.delete(matches[index].file);
    else decisions.set(matches[index].file, label);
    saveItem(DECISIONS_KEY, [...decisions]);
    moveTo(advance && label !== undefined ? index + 1 : index);
  }

  function runAction(action, index, options) {
    const { given, suggested } = matches[index];
    decide(index, { accept: suggested, reject: given, remove: "" }[action], options);
  }

  function relabel(input, index) {
    if (review.classes.includes(input.value)) return decide(index, input.value, { advance: true });
    input.setCustomValidity("Enter one of the study's classes.");
    input.reportValidity();
  }

  // The same formula guard as tuner's other CSV files, which data.corrections removes.
  function formatCell(text) {
    const guarded = /^['\s]*[=+\-@]/.test(text) ? `'${text}` : text;
    return `"${guarded.replaceAll('"', '""')}"`;
  }

  function downloadCorrections() {
    const corrections = new Map(review.corrections);
    for (const { file, given } of issues) {
      const label = decisions.get(file) ?? given;
      if (label !== given) corrections.set(file, label);
    }
    const lines = ["file,label", ...[...corrections].map((row) => row.map(formatCell).join(","))];
    saveFile("corrections.csv", "text/csv", `${lines.join("\r\n")}\r\n`);
  }

  const getCardIndex = (event) => Number(event.target.closest(".card").dataset.index);
  const KEY_ACTIONS = { a: "accept", r: "reject", x: "remove", u: "undo" };
  const KEY_STEPS = { arrowleft: -1, arrowright: 1 };

  cards.addEventListener("click", (event) => {
    const { action } = event.target.dataset;
    if (action) runAction(action, getCardIndex(event), { advance: false });
  });
  cards.addEventListener("input", (event) => {
    event.target.setCustomValidity("");
    // Choosing from the list is no insertion of typed text, and completes the entry.
    if ([undefined, "insertReplacementText"].includes(event.inputType)) {
      relabel(event.target, getCardIndex(event));
    }
  });
  cards.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !event.key) return;
    const [key, index] = [event.key.toLowerCase(), getCardIndex(event)];
    if (event.target.matches("input")) {
      if (key === "enter") relabel(event.target, index);
      else if (key === "escape") moveTo(index);
      return;
    }
    if (key in KEY_ACTIONS) runAction(KEY_ACTIONS[key], index, { advance: true });
    else if (key in KEY_STEPS) moveTo(index + KEY_STEPS[key]);
    else if (key === "l") event.target.closest(".card").querySelector("input").focus();
    else return;
    event.preventDefault();
  });
  for (const select of filters) {
    select.addEventListener("change", () => {
      applyFilters();
      saveView();
      render();
    });
  }
  for (const [id, step] of [["previous-page", -PAGE_SIZE], ["next-page", PAGE_SIZE]]) {
    getElement(id).onclick = () => moveTo(activeIndex - (activeIndex % PAGE_SIZE) + step);
  }
  getElement("download-corrections").onclick = downloadCorrections;
  // Another tab with the same report would otherwise overwrite this one's decisions.
  addEventListener("storage", (event) => {
    if (event.key !== DECISIONS_KEY) return;
    decisions = new Map(loadItem(DECISIONS_KEY));
    render();
  });

  fillFilter(filters[0], "given");
  fillFilter(filters[1], "split");
  getElement("class-names").append(...review.classes.map((name) => new Option(name, name)));
  decisions = new Map(loadItem(DECISIONS_KEY));
  const view = loadItem(VIEW_KEY);
  filters.forEach((select, index) => (select.value = view?.filters[index] ?? ""));
  applyFilters();
  activeIndex = Math.max(0, matches.findIndex((issue) => issue.file === view?.file));
  render();
})();
