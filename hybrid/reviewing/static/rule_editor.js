// The rule editor. After each pause in typing, the server parses, verifies and then applies the text.

import { requestJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatCount } from "./format.js";
import { debounceTask } from "./scheduling.js";

const CHECK_DELAY_MS = 300;
const STATUS_CLASSES = { failed: "error", undecided: "error", warning: "unknown", passed: "known" };
const source = getElement("source"), gutter = getElement("line-numbers");
let savedText = "", path = "", errorLines = new Set(), pendingCheck = null, lastSave = Promise.resolve();

// A text area converts CRLF to LF.
export const hasUnsavedRules = () => source.value !== savedText.replaceAll("\r\n", "\n");

/** Resolves when the text in the editor has been applied or rejected. */
export const waitForRuleCheck = () => pendingCheck?.promise;

/** Loads the rule text. Calls `handleRulesChange` with the server's response whenever rules are applied or saved. */
export async function openRuleEditor(handleRulesChange) {
  const scheduleCheck = debounceTask(async (isStale) => {
    const edit = { text: source.value };
    try {
      const { diagnostics } = await requestJson("rules/parse", edit), errorCount = diagnostics.length;
      if (isStale()) return;
      if (errorCount) return renderStatus("error", `${errorCount} error${errorCount > 1 ? "s" : ""}`, diagnostics);
      renderStatus("muted", "Proving…", []);
      const report = await requestJson("rules/verify", edit);
      if (isStale()) return;
      if (!report.ok) return renderStatus("error", "A check fails, so these rules are not in use", report.diagnostics);
      renderStatus("muted", "Setting the limits anew…", report.diagnostics);
      handleRulesChange(await requestJson("rules/apply", edit));
      if (!isStale()) renderStatus("known", `In use: all ${formatCount(report.checkCount)} checks pass`);
    } catch (error) {
      renderStatus("error", error.message);
    } finally {
      if (!isStale()) {
        pendingCheck.resolve();
        pendingCheck = null;
      }
    }
  });

  async function saveRules() {
    await waitForRuleCheck(); // otherwise the check's status would overwrite that of the save
    const text = source.value;
    if (!hasUnsavedRules()) return;
    try {
      handleRulesChange(await requestJson("rules/save", { text, base_text: savedText }));
      savedText = text;
      renderStatus("known", `Saved to ${path}`);
    } catch (error) {
      renderStatus("error", `Not saved. ${error.message.split("\n")[0].replace(/:$/, ".")}`);
    }
  }

  ({ text: savedText, path } = await requestJson("rules/text"));
  Object.assign(source, { value: savedText, readOnly: false, selectionStart: 0, selectionEnd: 0 });
  source.onscroll = () => (gutter.scrollTop = source.scrollTop);
  source.oninput = () => {
    pendingCheck ??= Promise.withResolvers();
    renderStatus("muted", "Checking…");
    scheduleCheck(CHECK_DELAY_MS);
  };
  Object.assign(getElement("save"), { onclick: () => (lastSave = lastSave.then(saveRules)), title: `Save to ${path}` });
  source.oninput();
}

/** Without `diagnostics`, the previous list stays. */
function renderStatus(className, message, diagnostics) {
  Object.assign(getElement("rule-status"), { className, textContent: message });
  Object.assign(getElement("save"), { disabled: !hasUnsavedRules(), className: hasUnsavedRules() ? "primary" : "" });
  if (diagnostics) {
    errorLines = new Set(diagnostics.filter(({ status }) => status === "failed").flatMap(({ lines }) => lines));
    getElement("diagnostics").replaceChildren(...diagnostics.map(createDiagnosticItem));
  }
  // Consecutive lines without an error use one text node: a file may have 100,000 lines.
  const lineNumbers = source.value.split("\n").map((_, index) => index + 1), nodes = [""];
  for (const lineNumber of lineNumbers) {
    if (errorLines.has(lineNumber)) nodes.push(createElement("mark", {}, `${lineNumber}\n`), "");
    else nodes[nodes.length - 1] += `${lineNumber}\n`;
  }
  gutter.replaceChildren(...nodes);
  gutter.scrollTop = source.scrollTop;
}

function createDiagnosticItem({ status, title, message, quotes, lines }) {
  return createElement(
    "li",
    { className: STATUS_CLASSES[status], onclick: () => lines.length && selectLine(lines[0]) },
    createElement("b", {}, title),
    ` ${message}`,
    quotes.map((quote) => createElement("code", {}, quote)),
  );
}

function selectLine(lineNumber) {
  const lines = source.value.split("\n");
  const start = lines.slice(0, lineNumber - 1).reduce((offset, line) => offset + line.length + 1, 0);
  source.focus();
  source.setSelectionRange(start, start + (lines[lineNumber - 1] ?? "").length);
  source.scrollTop = (lineNumber - 4) * parseFloat(getComputedStyle(source).lineHeight);
}
