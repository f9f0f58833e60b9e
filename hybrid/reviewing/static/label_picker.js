// The dialog for entering a label, with completion.

import { createElement, getElement } from "./dom.js";
import { enqueueTask } from "./scheduling.js";

const MAX_DISPLAYED_OPTIONS = 8;
const MATCH_RANK_STEP = 10; // exceeds every index in `topLabels`, so that match quality is the primary sort key
const dialog = getElement("picker"), searchInput = getElement("search");
const normalizeText = (text) => text.toLowerCase().replaceAll(/[\s_-]+/g, " ").trim();

let handleKey;

/**
 * Enqueues `submitLabel(label)`, unless the dialog is dismissed.
 * `options` have a `label` and a `title`. Among equal matches, those in `topLabels` come first.
 */
export function openLabelPicker(prompt, options, topLabels, submitLabel) {
  let matches = [], selectedIndex = 0;

  /** Closes the dialog, and returns the task that submits `option`. */
  function chooseOption(option) {
    dialog.close();
    searchInput.blur();
    return () => submitLabel(option.label);
  }

  function renderOptions() {
    const createOption = (option, index) =>
      createElement(
        "li",
        { role: "option", ariaSelected: index === selectedIndex, onclick: () => enqueueTask(chooseOption(option)) },
        option.title,
      );
    getElement("label-options").replaceChildren(...matches.map(createOption));
  }

  function filterOptions() {
    const query = normalizeText(searchInput.value);
    const computeRank = ({ label, title }) => {
      const names = [normalizeText(label), normalizeText(title)];
      const matchRank = names.includes(query) ? 0 : names.some((name) => name.startsWith(query)) ? 1 : 2;
      return MATCH_RANK_STEP * matchRank + (topLabels.includes(label) ? topLabels.indexOf(label) : MATCH_RANK_STEP - 1);
    };
    matches = options.filter(({ title }) => normalizeText(title).includes(query));
    matches = matches.sort((first, second) => computeRank(first) - computeRank(second)).slice(0, MAX_DISPLAYED_OPTIONS);
    // Without an exact match, Enter saves the query: "fox" must not become "arctic fox", nor "cat" "cattle".
    if (/[\p{L}\p{N}]/u.test(query) && !matches.some((option) => computeRank(option) < MATCH_RANK_STEP)) {
      matches.unshift({ label: query, title: `New class: ${query}`, isNew: true });
    }
    selectedIndex = 0;
    renderOptions();
  }

  /** Returns the task to run, if `key` submits an option. */
  handleKey = (key) => {
    const offset = { ArrowDown: 1, ArrowUp: matches.length - 1 }[key];
    if (key === "Enter") return matches.length ? chooseOption(matches[selectedIndex]) : undefined;
    if (key === "Escape") return dialog.close();
    if (offset !== undefined) {
      selectedIndex = (selectedIndex + offset) % matches.length;
      return renderOptions();
    }
    if (key === "Tab") searchInput.value = matches.slice(selectedIndex).find(({ isNew }) => !isNew)?.title ?? searchInput.value;
    else if (key === "Backspace") searchInput.value = searchInput.value.slice(0, -1);
    else if (key.length === 1) searchInput.value += key;
    filterOptions();
  };

  getElement("prompt").textContent = prompt;
  Object.assign(searchInput, { value: "", oninput: filterOptions });
  searchInput.onkeydown = (event) => {
    if (event.isComposing || !["ArrowDown", "ArrowUp", "Enter", "Tab"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    const task = handleKey(event.key);
    if (task) enqueueTask(task);
  };
  filterOptions();
  dialog.showModal();
}

/** Passes the open dialog a `key` that was pressed before it opened. */
export const replayKey = (key) => handleKey(key)?.();
