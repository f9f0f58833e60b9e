// The commands of the page. A button names one in its `data-action` attribute; input.js binds keys to them.

import { getImageUrl } from "./api.js";
import { confirmDecisions, saveDecision, undoDecision } from "./decisions.js";
import { getElement } from "./dom.js";
import { scheduleExplanation, waitForVerdict } from "./explanation.js";
import { openLabelPicker } from "./label_picker.js";
import { moveByOffset, refreshOverview } from "./navigation.js";
import { openRuleEditor } from "./rule_editor.js";
import { getCurrentImage, listVisibleIndices, state } from "./state.js";
import { renderPage, showPanel } from "./view.js";

const OOD_LABEL = "none of these";
let editorReady;

/** `images` and `nextIndex` are passed to `saveDecision`. */
async function promptForLabel(prompt, images, nextIndex) {
  const { top } = await waitForVerdict().catch(() => getCurrentImage().verdict);
  const topLabels = top.map(({ label }) => label);
  openLabelPicker(prompt, state.overview.labels, topLabels, (label) => saveDecision(label, images, nextIndex));
}

function toggleDisplayFlag(flag) {
  Object.assign(state, { [flag]: !state[flag], heatmapName: null });
  renderPage();
}

function handleRulesChange({ edited }) {
  state.hasEditedRules = edited;
  state.rulesVersion++;
  renderPage();
  refreshOverview();
  scheduleExplanation(0);
}

export const actions = {
  confirmDecisions,
  undoDecision,
  async acceptVerdict() {
    if (getCurrentImage().label) return moveByOffset(1); // only an explicit correction replaces a label
    await saveDecision((await waitForVerdict()).answer ?? "");
  },
  async acceptCandidate(rank) {
    const candidate = (await waitForVerdict()).top[rank];
    if (candidate) await saveDecision(candidate.label);
  },
  correctLabel: () => promptForLabel("What is in this photo?"),
  labelAsOod: () => saveDecision(OOD_LABEL),
  deleteDecision: () => getCurrentImage().label !== null && saveDecision(null, [getCurrentImage()], state.queue.index),
  labelGrid() {
    if (!state.isGridVisible) return actions.toggleGrid(); // an image is displayed before it can be labelled
    const indices = listVisibleIndices(), images = indices.map((index) => state.queue.getImage(index));
    const undecided = images.filter((image) => image.label === null && image.verdict.status !== "error");
    if (!undecided.length) return;
    return promptForLabel(`What is in the ${undecided.length} open photos of this sheet?`, undecided, indices.at(-1) + 1);
  },
  moveToNext: () => moveByOffset(1),
  moveToPrevious: () => moveByOffset(-1),
  openFullImage: () => window.open(getImageUrl(getCurrentImage().id, "full")),
  toggleHeatmap: () => toggleDisplayFlag("isHeatmapVisible"),
  toggleGrid: () => toggleDisplayFlag("isGridVisible"),
  showExplanation: () => showPanel("explanation"),
  showTraits() {
    showPanel("traits");
    getElement("traits").querySelector(".options button")?.focus();
  },
  async showRules() {
    showPanel("rules");
    editorReady ??= openRuleEditor(handleRulesChange);
    await editorReady;
    getElement("source").focus();
  },
  showHelp: () => getElement("help").showModal(),
};
