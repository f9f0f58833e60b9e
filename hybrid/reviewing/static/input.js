// Dispatches key presses and button clicks to actions.

import { actions } from "./actions.js";
import { getElement } from "./dom.js";
import { replayKey } from "./label_picker.js";
import { moveByOffset, openAdjacentQueue } from "./navigation.js";
import { enqueueTask } from "./scheduling.js";
import { state } from "./state.js";

const GRID_COLUMN_COUNT = 6;
const getRowLength = () => (state.isGridVisible ? GRID_COLUMN_COUNT : 1);

const KEY_BINDINGS = {
  a: actions.acceptVerdict, enter: actions.acceptVerdict,
  c: actions.correctLabel, x: actions.labelAsOod, l: actions.labelGrid,
  1: () => actions.acceptCandidate(0), 2: () => actions.acceptCandidate(1), 3: () => actions.acceptCandidate(2),
  u: actions.undoDecision, delete: actions.deleteDecision, backspace: actions.deleteDecision,
  n: actions.moveToNext, arrowright: actions.moveToNext, p: actions.moveToPrevious, arrowleft: actions.moveToPrevious,
  arrowdown: () => moveByOffset(getRowLength()), arrowup: () => moveByOffset(-getRowLength()),
  "]": () => openAdjacentQueue(1), "[": () => openAdjacentQueue(-1),
  s: actions.toggleGrid, h: actions.toggleHeatmap, f: actions.openFullImage,
  w: actions.showExplanation, t: actions.showTraits, r: actions.showRules, "?": actions.showHelp,
};

/** The number of queued actions that open the label picker. While it is positive, keys are the picker's input. */
let queuedPickerCount = 0;

function enqueueAction(action, task = action) {
  const pickerCount = Number(action === actions.correctLabel || action === actions.labelGrid);
  queuedPickerCount += pickerCount;
  enqueueTask(task);
  enqueueTask(() => (queuedPickerCount -= pickerCount));
}

export function handleKeyDown(event) {
  const key = event.key.toLowerCase(), { target } = event, source = getElement("source");
  const hasCommandModifier = (event.ctrlKey || event.metaKey) && !event.altKey; // AltGr types brackets
  if (hasCommandModifier && key === "s") {
    event.preventDefault();
    return getElement("save").click();
  }
  if (document.querySelector("dialog[open]")) return;
  if (key === "escape") target.blur();
  else if (target === source || (key === "enter" && target.matches("button") && !queuedPickerCount)) return;
  if (event.altKey && !"[]".includes(key)) return;
  const action = hasCommandModifier ? key === "z" && !event.shiftKey && actions.undoDecision : KEY_BINDINGS[key];
  if (action || (queuedPickerCount && !hasCommandModifier)) event.preventDefault();
  // Auto-repeat may navigate, but must not label images.
  if (event.repeat && !key.startsWith("arrow")) return;
  enqueueAction(action, () => {
    // If an earlier action has focused a text field since this key was pressed, the key is not a shortcut.
    if (getElement("picker").open) return hasCommandModifier || replayKey(event.key);
    if (document.activeElement === source) return key === "escape" && source.blur();
    return action && action();
  });
}

export function handleClick(event) {
  const button = event.target.closest("button");
  if (event.detail) document.querySelector("button:focus")?.blur(); // so that Enter accepts after a mouse click
  if (button?.dataset.action) enqueueAction(actions[button.dataset.action]);
  if (event.target.matches("dialog")) event.target.close();
}
