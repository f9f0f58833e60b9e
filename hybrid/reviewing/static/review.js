// Entry point: registers the event handlers and opens the first queue.

import { actions } from "./actions.js";
import { saveDecision, toggleFact } from "./decisions.js";
import { getElement } from "./dom.js";
import { handleClick, handleKeyDown } from "./input.js";
import { moveToIndex, openQueue, refreshOverview } from "./navigation.js";
import { hasUnsavedRules } from "./rule_editor.js";
import { enqueueTask } from "./scheduling.js";
import { hasUnsavedFacts, state } from "./state.js";
import { setClickHandlers } from "./view.js";

const CLUSTER_POLL_INTERVAL_MS = 700;

setClickHandlers({ saveDecision, toggleFact, moveToIndex, openQueue });
getElement("frame").onclick = actions.openFullImage;
addEventListener("keydown", handleKeyDown);
addEventListener("click", handleClick);
addEventListener("beforeunload", (event) => {
  if (state.pendingSaveCount || hasUnsavedRules() || hasUnsavedFacts()) event.preventDefault();
});

enqueueTask(async () => {
  await refreshOverview();
  await openQueue(state.overview.uncertainCount ? "uncertain" : "all");
  const pollClusters = () => (state.overview.clusters ? clearInterval(timerId) : refreshOverview().catch(() => {}));
  const timerId = setInterval(pollClusters, CLUSTER_POLL_INTERVAL_MS);
});
