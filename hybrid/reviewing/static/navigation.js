// Selects the current queue and image, and prefetches the adjacent images.

import { getImageUrl, requestJson } from "./api.js";
import { getElement } from "./dom.js";
import { scheduleExplanation } from "./explanation.js";
import { clearNotification, isNewLabelWarningDisplayed, showNotification } from "./notification.js";
import { renderSections } from "./panels.js";
import { ImageQueue } from "./queue.js";
import { STRIP_LENGTH, state } from "./state.js";
import { renderOverview, renderPage, renderVisibleThumbnails } from "./view.js";

const PREFETCH_COUNT = 3;
const EXPLANATION_DELAY_MS = 200;

/** An `index` outside the queue leaves the current image selected. */
export async function moveToIndex(index) {
  const { queue } = state;
  if (!queue.hasIndex(index)) return renderPage();
  await queue.loadPage(index);
  queue.index = index;
  state.explanation = null;
  renderSections([["Working it out…", queue.currentImage.verdict.reasons.map((reason) => [reason])]]);
  getElement("traits").inert = true;
  renderPage();
  scheduleExplanation(EXPLANATION_DELAY_MS);
  for (const edgeIndex of [index - 2, index + STRIP_LENGTH]) {
    if (queue.hasIndex(edgeIndex) && !queue.getImage(edgeIndex)) queue.loadPage(edgeIndex).then(renderVisibleThumbnails);
  }
  for (const nextIndex of queue.listIndices(index + 1, PREFETCH_COUNT)) {
    const image = queue.getImage(nextIndex);
    if (image) new Image().src = getImageUrl(image.id, "large");
  }
}

export const moveByOffset = (offset) => moveToIndex(state.queue.index + offset);

export async function openQueue(name, index) {
  state.queue = await ImageQueue.openQueue(name, index);
  state.explanation = null;
  state.isGridVisible = name.startsWith("cluster:");
  renderOverview();
  await moveToIndex(state.queue.index);
}

/** `offset` is 1 or -1. Wraps around at either end of the list. */
export function openAdjacentQueue(offset) {
  const names = [...document.querySelectorAll("nav button")].map(({ value }) => value);
  return openQueue(names.at((names.indexOf(state.queue.name) + offset) % names.length));
}

export async function refreshOverview() {
  state.overview = await requestJson("overview");
  renderOverview();
  const newLabels = state.overview.newLabels.join(", ");
  if (newLabels) showNotification(`Before you fit again, add ${newLabels} to “classes” under Rules, and save.`, "unknown");
  else if (isNewLabelWarningDisplayed()) clearNotification();
}
