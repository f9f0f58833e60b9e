// The message bar above the image.

import { getElement } from "./dom.js";

const bar = getElement("notification");
let failedImageId = null;

/** `status` is a CSS class. While a save failure is displayed, only another error replaces it. */
export function showNotification(text, status = "error") {
  if (failedImageId !== null && !(text && status === "error")) return;
  Object.assign(bar, { textContent: text, hidden: !text, className: status });
}

export const clearNotification = () => showNotification("");
export const isNewLabelWarningDisplayed = () => bar.className === "unknown";

/** The message stays until it is clicked or the image is saved again, so that fast typing cannot hide it. */
export function showSaveFailure(image, error) {
  failedImageId = image.id;
  showNotification(`Not saved: ${image.input}. ${error.message}`);
}

export function clearSaveFailure(imageIds) {
  if (imageIds.includes(failedImageId)) failedImageId = null;
}

bar.onclick = () => {
  failedImageId = null;
  clearNotification();
};
