// Renders the current image with its overlays, and the thumbnails.

import { getImageUrl } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatName } from "./format.js";

const frame = getElement("frame"), imageElement = getElement("image");
let thumbnailsById = new Map(); // the visible elements are reused, so that rendering does not reload their images

/** `heatmap` is null, or has a `url`, a `name` and the `box` that it covers. */
export function renderImage(image, heatmap) {
  Object.assign(getElement("file-name"), { textContent: `\u200e${image.input}\u200e`, title: image.input });
  const url = getImageUrl(image.id, "large");
  if (imageElement.getAttribute("src") !== url) {
    frame.className = "loading"; // hides the previous image, which must not appear with this verdict
    imageElement.src = url;
  }
  setOverlayBox(getElement("changed-region"), image.changedBox);
  setOverlayBox(getElement("heatmap"), heatmap?.box);
  getElement("legend").hidden = !heatmap;
  if (!heatmap) return;
  getElement("heatmap").src = heatmap.url;
  getElement("legend").textContent = `Where it saw: ${formatName(heatmap.name).replace(".", " ")}`;
}

/** Renders the loaded images at `indices` of `queue`. A click calls `selectIndex`. */
export function renderThumbnails(queue, indices, getLabelTitle, selectIndex) {
  const entries = indices.filter((index) => queue.getImage(index)).map((index) => {
    const image = queue.getImage(index), { id, label, verdict } = image;
    const thumbnail = thumbnailsById.get(id) ?? createThumbnail(image);
    Object.assign(thumbnail, { ariaCurrent: index === queue.index, onclick: () => selectIndex(index) });
    thumbnail.className = label === null ? verdict.status : "decided";
    thumbnail.lastChild.textContent = label === null ? verdict.headline : `✓ ${getLabelTitle(label)}`;
    return [id, thumbnail];
  });
  thumbnailsById = new Map(entries);
  getElement("thumbnails").replaceChildren(...thumbnailsById.values());
}

function createThumbnail({ id, input }) {
  const image = createElement("img", { src: getImageUrl(id, "small"), alt: "" });
  return createElement("button", { tabIndex: -1, title: input }, image, createElement("span"));
}

/** `box` is [left, top, width, height] in fractions of the image. Without one, `overlay` is hidden. */
function setOverlayBox(overlay, box) {
  overlay.hidden = !box;
  if (box) ["left", "top", "width", "height"].forEach((property, index) => (overlay.style[property] = `${100 * box[index]}%`));
}

imageElement.onload = imageElement.onerror = ({ type, target }) => {
  getElement("image-error").hidden = type === "load";
  frame.className = type === "load" ? "" : "loading";
  frame.style.setProperty("--aspect-ratio", target.naturalWidth / target.naturalHeight || 1);
};
