// Fetches the explanation of the current image, which includes its recomputed verdict.

import { requestJson } from "./api.js";
import { getElement } from "./dom.js";
import { renderSections } from "./panels.js";
import { waitForRuleCheck } from "./rule_editor.js";
import { debounceTask } from "./scheduling.js";
import {
  PENDING_VERDICT, getCurrentImage, getDisplayedVerdict, getExplanationKey, getFacts, hasCurrentExplanation, state,
} from "./state.js";
import { renderExplanation } from "./view.js";

let lastRequest;

/** Discards the response if the image, a fact or a rule has changed since the request. */
async function loadExplanation() {
  const image = getCurrentImage(), key = getExplanationKey();
  if (lastRequest?.key !== key) {
    lastRequest = { key, response: requestJson("explain", { image: image.id, facts: getFacts(image) }) };
    lastRequest.response.catch(() => (lastRequest = null));
  }
  const explanation = await lastRequest.response;
  if (key !== getExplanationKey() || hasCurrentExplanation()) return;
  state.explanation = { ...explanation, key };
  getElement("traits").inert = false;
  renderExplanation();
}

/** Takes the debounce delay in milliseconds. */
export const scheduleExplanation = debounceTask(async (isStale) => {
  try {
    await loadExplanation();
  } catch (error) {
    if (isStale()) return;
    renderSections([["No explanation", [[error.message]]]]);
    getElement("traits").replaceChildren();
  }
});

/** Resolves to the displayed verdict after pending rule checks and explanation requests have completed. */
export async function waitForVerdict() {
  await waitForRuleCheck();
  while (getDisplayedVerdict() === PENDING_VERDICT) await loadExplanation();
  return getDisplayedVerdict();
}
