// Ordering and debouncing of asynchronous work.

import { showNotification } from "./notification.js";

let lastTask = Promise.resolve();

/** Runs `task` after all earlier tasks, so that key order holds even if a task waits for the server. */
export function enqueueTask(task) {
  lastTask = lastTask.then(task).catch((error) => showNotification(error.message));
}

/**
 * Returns a function that runs `task` after `delayMs` without another call, and never concurrently with itself.
 * `task` receives `isStale`, which returns whether a later call has been made.
 */
export function debounceTask(task) {
  let latestCallId = 0, timerId, lastRun = Promise.resolve();
  return (delayMs) => {
    const callId = ++latestCallId, isStale = () => callId !== latestCallId;
    clearTimeout(timerId);
    timerId = setTimeout(() => (lastRun = lastRun.then(() => isStale() || task(isStale)).catch(reportError)), delayMs);
  };
}
