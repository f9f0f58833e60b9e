// Saves, undoes and confirms decisions. The page updates optimistically, and rolls back if a save fails.

import { requestJson } from "./api.js";
import { scheduleExplanation } from "./explanation.js";
import { moveToIndex, openQueue, refreshOverview } from "./navigation.js";
import { clearNotification, clearSaveFailure, isNewLabelWarningDisplayed, showNotification, showSaveFailure } from "./notification.js";
import { imagesById } from "./queue.js";
import { findLabelOption, getCurrentImage, getFacts, hasFacts, selectedFacts, state } from "./state.js";
import { renderExplanation, renderPage } from "./view.js";

const revisionsById = new Map(); // from the latest response to a save
const lastSavesById = new Map();
let lastSave = Promise.resolve();

// Identifies this tab's undo stack. A reload keeps the id; a duplicated tab inherits the storage, and needs a new id.
if (performance.getEntriesByType("navigation")[0].type !== "reload") sessionStorage.tab = crypto.randomUUID();
const tabId = sessionStorage.tab;

/** Posts `buildBody()` to `path` after all earlier saves have completed. `ids` are the images that it changes. */
function postChange(path, buildBody, ids = []) {
  state.pendingSaveCount++;
  const response = lastSave.then(() => requestJson(path, { ...buildBody(), tab: tabId }));
  ids.forEach((id) => lastSavesById.set(id, response));
  function storeItems({ items = [], decided = state.overview.decided }) {
    for (const item of items) {
      revisionsById.set(item.id, item.revision);
      // The optimistic label of a later save must not be overwritten.
      if (!ids.length || lastSavesById.get(item.id) === response) imagesById.set(item.id, item);
    }
    state.overview.decided = decided;
  }
  lastSave = response.then(storeItems, storeItems).finally(() => {
    state.pendingSaveCount--;
    renderPage();
  });
  return response;
}

/**
 * Saves `label` for `images`, each with its own facts. A null `label` deletes their decisions.
 * Then moves to `nextIndex`, unless it is null.
 */
export async function saveDecision(label, images = [getCurrentImage()], nextIndex = state.queue.index + 1) {
  const ids = images.map(({ id }) => id), snapshots = images.map((image) => ({ ...image }));
  clearSaveFailure(ids);
  if (!isNewLabelWarningDisplayed()) clearNotification();
  if (label === null) ids.forEach((id) => selectedFacts.delete(id));
  const facts = label === null ? {} : Object.fromEntries(images.map((image) => [image.id, getFacts(image)]));
  // The server uses the revisions to refuse overwriting a decision that this tab has not displayed.
  const getRevisions = () => Object.fromEntries(snapshots.map(({ id, revision }) => [id, revisionsById.get(id) ?? revision]));
  const response = postChange("decide", () => ({ images: ids, label, facts, revisions: getRevisions() }), ids);
  images.forEach((image) => (image.label = label));
  response.then(
    () => (state.overview.unconfirmedCount || (label && !findLabelOption(label))) && refreshOverview(),
    (error) => {
      if (error.items) ids.forEach((id) => imagesById.get(id).label !== null && selectedFacts.delete(id));
      else snapshots.forEach((image) => imagesById.set(image.id, image));
      showSaveFailure(snapshots[0], error);
      scheduleExplanation(0);
    },
  );
  // The server refuses a label that contradicts the selected facts, and the image must then stay selected.
  if (images.some(hasFacts) && !(await response.then(() => true, () => false))) return;
  if (nextIndex === null) return;
  if (nextIndex >= state.queue.size) showNotification("That was the last photo of this queue.", "known");
  await moveToIndex(nextIndex);
}

/** If `image` has a decision, the change is saved immediately. */
export async function toggleFact(image, name, value) {
  const { [name]: oldValue, ...otherFacts } = getFacts(image);
  selectedFacts.set(image.id, oldValue === value ? otherFacts : { ...otherFacts, [name]: value });
  if (state.explanation) renderExplanation();
  scheduleExplanation(0);
  if (image.label !== null) await saveDecision(image.label, [image], null);
}

export async function undoDecision() {
  const { items, index } = await postChange("undo", () => ({ queue: state.queue.name }));
  await lastSave;
  items.forEach(({ id }) => selectedFacts.delete(id));
  showNotification(items.length ? "" : "There is nothing to undo.", "known");
  refreshOverview();
  if (items.length) await (index === null ? openQueue("all", items[0].id) : moveToIndex(index));
}

export async function confirmDecisions() {
  const question = "These decisions were saved without a hash of their images. Are the files at their paths still those images, and not another card's?";
  if (!confirm(question)) return;
  await postChange("confirm", () => ({}));
  await lastSave;
  location.reload();
}
