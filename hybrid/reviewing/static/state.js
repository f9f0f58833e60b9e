// The page's mutable state, and the values derived from it.

import { formatName } from "./format.js";
import { PAGE_SIZE, imagesById } from "./queue.js";

export const STRIP_LENGTH = 9;
export const PENDING_VERDICT = { status: "muted", headline: "Working it out…", probability: "", reasons: [], top: [] };

export const state = {
  overview: null,
  queue: null,
  explanation: null,
  heatmapName: null, // null selects the explanation's subject
  isHeatmapVisible: false,
  isGridVisible: false,
  hasEditedRules: false,
  rulesVersion: 0,
  pendingSaveCount: 0,
};

/** Facts selected in this tab, by image id. They override the image's saved facts. */
export const selectedFacts = new Map();

export const getCurrentImage = () => state.queue.currentImage;
export const getFacts = (image) => selectedFacts.get(image.id) ?? image.facts;
export const hasFacts = (image) => Object.keys(getFacts(image)).length > 0;
export const hasUnsavedFacts = () =>
  selectedFacts.keys().map((id) => imagesById.get(id)).some((image) => image.label === null && hasFacts(image));

/** Identifies every input of an explanation. */
export const getExplanationKey = (image = getCurrentImage()) => JSON.stringify([image.id, getFacts(image), state.rulesVersion]);
export const hasCurrentExplanation = () => state.explanation?.key === getExplanationKey();

/** The recorded verdict applies until the user changes a fact or a rule. */
export const isVerdictRecomputed = (image = getCurrentImage()) =>
  image.verdict.status !== "error" && (state.hasEditedRules || hasFacts(image));

export function getDisplayedVerdict() {
  if (!isVerdictRecomputed()) return getCurrentImage().verdict;
  return hasCurrentExplanation() ? state.explanation.verdict : PENDING_VERDICT;
}

export const findLabelOption = (label) => state.overview.labels.find((option) => option.label === label);
export const getLabelTitle = (label) => findLabelOption(label)?.title ?? (formatName(label) || "no label");

/** Returns the queue indices of the thumbnails in the grid or the strip. */
export function listVisibleIndices() {
  const { queue } = state;
  if (state.isGridVisible) return queue.listIndices(queue.index - (queue.index % PAGE_SIZE), PAGE_SIZE);
  return queue.listIndices(Math.max(0, Math.min(queue.index - 2, queue.size - STRIP_LENGTH)), STRIP_LENGTH);
}
