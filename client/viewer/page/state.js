// The view, which lives in the URL, and the requests to the server.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const STOPPED =
  "The viewer has stopped. Run shoal view again, and open the address that it prints.";

// What the server last said of the results as a whole.
let overview = null;

const currentView = () => new URLSearchParams(location.search);

// A change is a value, a list of values, or null to remove the key.
function viewWith(changes) {
  const view = currentView();
  for (const [key, values] of Object.entries(changes)) {
    view.delete(key);
    for (const value of [values].flat())
      if (value !== null && value !== "") view.append(key, value);
  }
  return view;
}

function go(changes, { replace = false, state = null } = {}) {
  const url = `?${viewWith(changes)}`;
  if (url === `?${currentView()}`) return;
  if (!replace) rememberPlace();
  history[replace ? "replaceState" : "pushState"](state, "", url);
  showView();
}

// A link to another view, which also opens in a new tab.
function viewLink(attributes, changes, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return element("a", { href: `?${viewWith(changes)}`, onclick, ...attributes }, children);
}

// Returns the changes that remove every filter.
function withoutFilters() {
  const keys = [...currentView().keys()].filter((key) => !["token", "tab", "sort"].includes(key));
  return Object.fromEntries(keys.map((key) => [key, null]));
}

async function request(path, query, signal) {
  const params = new URLSearchParams(query);
  params.set("token", TOKEN);
  let response;
  try {
    response = await fetch(`${path}?${params}`, { signal });
  } catch (error) {
    throw signal?.aborted ? error : new Error(STOPPED);
  }
  if (response.status === 403) throw new Error(STOPPED);
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(answer.error), { status: response.status });
}

const ask = async (question, query, signal) =>
  (await request(`api/${question}`, query, signal)).json();

// Returns a function that gives a signal, and aborts the one that it gave before.
function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
