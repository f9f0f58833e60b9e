// Renders `state`, through the stateless functions of image_viewer.js and panels.js.

import { getElement } from "./dom.js";
import { formatCount } from "./format.js";
import { renderImage, renderThumbnails } from "./image_viewer.js";
import { renderQueues, renderSections, renderTraitControls, renderVerdict } from "./panels.js";
import { imagesById } from "./queue.js";
import { enqueueTask } from "./scheduling.js";
import {
  getCurrentImage, getDisplayedVerdict, getFacts, getLabelTitle, hasCurrentExplanation, isVerdictRecomputed,
  listVisibleIndices, state,
} from "./state.js";

const PANEL_ACTIONS = { explanation: "showExplanation", traits: "showTraits", rules: "showRules" };
let handlers;

/** Takes `saveDecision`, `toggleFact`, `moveToIndex` and `openQueue`. Importing them here would be circular. */
export function setClickHandlers(clickHandlers) {
  handlers = clickHandlers;
}

const getActionButton = (action) => document.querySelector(`[data-action=${action}]`);

export function renderPage() {
  const image = getCurrentImage(), { explanation, queue } = state;
  getElement("progress").textContent = `${formatCount(queue.index + 1)} of ${formatCount(queue.size)}`;
  const name = state.heatmapName ?? explanation?.subject, url = state.isHeatmapVisible && explanation?.heatmaps[name];
  renderImage(image, url ? { name, url, box: explanation.cropBox } : null);
  getActionButton("toggleHeatmap").ariaPressed = state.isHeatmapVisible;
  getActionButton("toggleGrid").ariaPressed = state.isGridVisible;
  getActionButton("labelGrid").hidden = !state.isGridVisible;
  document.body.classList.toggle("grid-view", state.isGridVisible);

  const selectLabel = (label) => enqueueTask(() => handlers.saveDecision(label, [imagesById.get(image.id)]));
  renderVerdict(getDisplayedVerdict(), describeDecision(image), describeVerdictChange(image), selectLabel);
  getActionButton("acceptVerdict").firstChild.textContent = image.label ? "Keep " : "Accept ";
  renderVisibleThumbnails();
  renderSaveStatus();
}

export function renderVisibleThumbnails() {
  renderThumbnails(state.queue, listVisibleIndices(), getLabelTitle, (index) => enqueueTask(() => handlers.moveToIndex(index)));
}

export function renderOverview() {
  const { overview, queue } = state;
  renderQueues(overview, queue?.name, (name) => enqueueTask(() => handlers.openQueue(name)));
  Object.assign(getActionButton("confirmDecisions"), {
    hidden: !overview.unconfirmedCount,
    textContent: `Confirm older decisions (${formatCount(overview.unconfirmedCount)})`,
  });
}

export function renderExplanation() {
  const { sections, variables } = state.explanation, image = getCurrentImage();
  renderSections(sections);
  renderTraitControls(variables, { facts: getFacts(image), heatmapName: state.heatmapName }, {
    selectValue: (name, value) => enqueueTask(() => handlers.toggleFact(imagesById.get(image.id), name, value)),
    selectHeatmap(name) {
      const heatmapName = state.heatmapName === name ? null : name;
      Object.assign(state, { heatmapName, isHeatmapVisible: true, isGridVisible: false });
      renderExplanation();
    },
  });
  renderPage();
}

/** `name` is a key of `PANEL_ACTIONS`. */
export function showPanel(name) {
  for (const [panel, action] of Object.entries(PANEL_ACTIONS)) {
    getElement(panel).hidden = panel !== name;
    getActionButton(action).ariaPressed = panel === name;
  }
  document.body.classList.toggle("editing", name === "rules");
}

function renderSaveStatus() {
  const element = getElement("save-status"), decidedCount = state.overview.decided;
  const savedText = decidedCount ? `${formatCount(decidedCount)} saved to ${element.dataset.file}` : "";
  element.textContent = state.pendingSaveCount ? "Saving…" : savedText;
}

function describeDecision({ label, unconfirmedLabel }) {
  if (label !== null) return `You said: ${getLabelTitle(label)}`;
  return unconfirmedLabel !== null && `Unconfirmed: an older decision for this path says ${getLabelTitle(unconfirmedLabel)}.`;
}

function describeVerdictChange({ verdict }) {
  if (isVerdictRecomputed()) return `With your changes; on record: ${verdict.headline}. ${getDisplayedVerdict().reasons[0] ?? ""}`;
  const isDifferent = hasCurrentExplanation() && state.explanation.verdict.answer !== verdict.answer;
  return isDifferent && `The model and rules loaded here say: ${state.explanation.verdict.headline}.`;
}
