// A list of images that is fetched from the server one page at a time.

import { requestJson } from "./api.js";

export const PAGE_SIZE = Number(document.body.dataset.pageSize);

/** Every fetched image. All queues use the same objects, so a decision is visible in each. */
export const imagesById = new Map();

export class ImageQueue {
  #idsByIndex = new Map();
  #pendingPages = new Map();

  constructor(name) {
    this.name = name;
  }

  /** Opens the queue at `index`, by default at its first image without a decision. */
  static async openQueue(name, index) {
    const queue = new ImageQueue(name);
    queue.index = (await queue.#fetchPage(index)).index;
    return queue;
  }

  /** Returns undefined if the page that contains `index` is not loaded. */
  getImage(index) {
    return imagesById.get(this.#idsByIndex.get(index));
  }

  get currentImage() {
    return this.getImage(this.index);
  }

  hasIndex(index) {
    return index >= 0 && index < this.size;
  }

  /** Returns up to `length` consecutive indices from `start`, clipped to the queue's size. */
  listIndices(start, length) {
    return Array.from({ length: Math.min(length, this.size - start) }, (_, offset) => start + offset);
  }

  /** Fetches the page that contains `index`, unless it is loaded or already requested. */
  async loadPage(index) {
    const pageIndex = Math.floor(index / PAGE_SIZE), pending = this.#pendingPages;
    if (!this.hasIndex(index) || this.#idsByIndex.has(index)) return;
    if (!pending.has(pageIndex)) pending.set(pageIndex, this.#fetchPage(index).finally(() => pending.delete(pageIndex)));
    await pending.get(pageIndex);
  }

  async #fetchPage(index) {
    const page = await requestJson(`queue?${new URLSearchParams({ name: this.name, index: index ?? "" })}`);
    this.size = page.size;
    page.items.forEach((item, offset) => {
      if (!imagesById.has(item.id)) imagesById.set(item.id, item);
      this.#idsByIndex.set(page.start + offset, item.id);
    });
    return page;
  }
}
