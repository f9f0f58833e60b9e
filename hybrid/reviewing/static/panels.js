// Stateless rendering of the side panels.

import { getImageUrl } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatCount, formatName } from "./format.js";

const BOOLEAN_TITLES = { true: "yes", false: "no" };

export function renderQueues(overview, currentName, openQueue) {
  const createPreview = (id) => createElement("img", { src: getImageUrl(id, "small"), alt: "", loading: "lazy" });
  const createButton = ({ queue: name, title, size, previewIds }) =>
    createElement(
      "button",
      { value: name, ariaPressed: name === currentName, ariaLabel: previewIds && `${size} look-alikes`, onclick: () => openQueue(name) },
      createElement("span", {}, title, previewIds?.map(createPreview) ?? []),
      createElement("span", { className: "muted" }, formatCount(size)),
    );
  const { clusters, uncertainCount, imageCount, extractedCount } = overview;
  const mainQueues = [
    { queue: "uncertain", title: "Doubtful", size: uncertainCount },
    { queue: "all", title: "All photos", size: imageCount },
  ];
  getElement("queues").replaceChildren(...mainQueues.filter(({ size }) => size).map(createButton));
  getElement("answers").replaceChildren(...overview.answers.map(createButton));
  const progressText = `Comparing ${formatCount(extractedCount)} of ${formatCount(uncertainCount)}…`;
  const placeholder = createElement("p", { className: "muted" }, clusters ? "None among the doubtful." : progressText);
  getElement("clusters").replaceChildren(...(clusters?.length ? clusters.map(createButton) : [placeholder]));
}

/** `decisionText` and `note` may be false. A click on a candidate class calls `selectLabel`. */
export function renderVerdict(verdict, decisionText, note, selectLabel) {
  const createCandidate = ({ label, p: probability, percent }, index) => {
    const row = createElement(
      "button",
      { className: "candidate", onclick: () => selectLabel(label) },
      createElement("kbd", {}, String(index + 1)),
      createElement("span", {}, formatName(label)),
      createElement("i"),
      createElement("span", { className: "muted" }, percent),
    );
    row.style.setProperty("--bar-width", `${100 * probability}%`);
    return row;
  };
  getElement("verdict").className = verdict.status;
  getElement("verdict").replaceChildren(
    createElement("h2", {}, createElement("span", { id: "answer" }, verdict.headline), createElement("small", {}, verdict.probability)),
    createElement("p", { className: "muted", id: "note" }, note || verdict.reasons[0] || "It passed every check."),
    ...verdict.top.map(createCandidate),
    createElement("p", { id: "decision", hidden: !decisionText }, decisionText),
  );
}

/** `sections` are [heading, lines] pairs, and each line is [text, isQuoted]. */
export function renderSections(sections) {
  const createLine = ([text, isQuoted]) => createElement(isQuoted ? "code" : "p", {}, text);
  const elements = sections.flatMap(([heading, lines]) => [createElement("h3", {}, heading), ...lines.map(createLine)]);
  getElement("explanation").replaceChildren(...elements);
}

/** Renders a row for each trait and context in `variables`, and preserves the keyboard focus. */
export function renderTraitControls(variables, { facts, heatmapName }, { selectValue, selectHeatmap }) {
  const panel = getElement("traits"), focusedId = panel.contains(document.activeElement) && document.activeElement.id;
  const createRow = ({ name, values, predictedValue, confidence, heatmapName: traitHeatmap }) => {
    const createOption = (value) =>
      createElement(
        "button",
        {
          id: `${name}=${value}`,
          className: value === predictedValue ? "predicted" : "",
          ariaPressed: facts[name] === value,
          onclick: () => selectValue(name, value),
        },
        BOOLEAN_TITLES[value] ?? formatName(value),
      );
    const titleProperties = {
      id: `heatmap:${name}`,
      className: "title",
      title: traitHeatmap ? "Show where it looked" : "",
      disabled: !traitHeatmap,
      ariaPressed: traitHeatmap === heatmapName,
      tabIndex: -1,
      onclick: () => selectHeatmap(traitHeatmap),
    };
    return createElement(
      "div",
      {},
      createElement("button", titleProperties, formatName(name)),
      createElement("span", { className: "muted" }, name in facts ? "given" : confidence),
      createElement("span", { className: "options" }, values.map(createOption)),
    );
  };
  const hint = "What the network read is marked. Pick a value to overrule it, or a name to see where it looked.";
  panel.replaceChildren(createElement("p", { className: "muted" }, hint), ...variables.map(createRow));
  if (focusedId) getElement(focusedId)?.focus();
}
