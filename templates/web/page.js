// The bot renders all HTML. This script fetches it, patches the DOM, and sends the member's actions.

const root = new URL(document.body.dataset.root, location.href);
const resolveUrl = (path) => new URL(path, root);
const $ = (id) => document.getElementById(id);
const parseHtml = (html) => new DOMParser().parseFromString(html, "text/html");
const SESSION_KEY_STORAGE_NAME = `crewboard key ${root.pathname}`;
const MAX_LOG_LENGTH = 2_000_000;
const MAX_FILE_BYTES = 1 << 20;

let toastTimer;
function showToast(text) {
  $("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("toast").replaceChildren(), 3000 + 40 * text.length);
}

// Patches the children of `current` to match `updated`, preserving focus, scroll position and open <details>.
function patchChildren(current, updated) {
  const updatedNodes = [...updated.childNodes];
  const ids = new Set(updatedNodes.map((node) => node.id));
  for (const child of [...current.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = current.firstChild;
  for (const node of updatedNodes) {
    let match = next;
    while (node.id && match && match.id !== node.id) match = match.nextSibling;
    if (match?.nodeName !== node.nodeName || match.id !== node.id) {
      current.insertBefore(node, next);
      continue;
    }
    // Moving an element resets its state, so remove the preceding nodes without an id instead.
    while (next !== match && !next.id) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (match === next) next = next.nextSibling;
    else current.insertBefore(match, next);
    patchNode(match, node);
  }
  while (next) {
    const obsoleteNode = next;
    next = next.nextSibling;
    obsoleteNode.remove();
  }
}

function patchNode(current, updated) {
  if (current.isEqualNode(updated)) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = updated.nodeValue;
  } else if (!current.hasAttribute("data-preserve")) {
    for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
      if (name === "open") continue;
      if (updated.hasAttribute(name)) current.setAttribute(name, updated.getAttribute(name));
      else current.removeAttribute(name);
    }
    patchChildren(current, updated);
  }
}

function preserveScrollToEnd(container, change) {
  const height = container.scrollHeight;
  const wasAtEnd = height - container.scrollTop - container.clientHeight < 60;
  change();
  if (wasAtEnd && container.scrollHeight !== height) container.scrollTop = container.scrollHeight;
}

// Returns the response's data. On failure, shows the error and returns undefined.
async function postJson(path, body) {
  const sessionKey = localStorage.getItem(SESSION_KEY_STORAGE_NAME) ?? "";
  const headers = { "Content-Type": "application/json", "Crewboard-Key": sessionKey };
  let result;
  try {
    result = await (await fetch(resolveUrl(path), { method: "POST", headers, body: JSON.stringify(body) })).json();
  } catch {
    return showToast("The bot did not respond. It is safe to retry.");
  }
  if (result.ok) return result.data;
  if (result.error.code === "UNAUTHORIZED" && path !== "signin") return location.assign(resolveUrl("signin"));
  return showToast(`${result.error.message} ${result.error.hint.replaceAll("`", "")}`);
}

// Streams. A browser allows few connections to one host, so a hidden tab closes its streams.

function subscribeToEvents(url, handlers) {
  let source, cursor, timer;
  const pause = () => {
    clearTimeout(timer);
    source?.close();
  };
  const connect = () => {
    pause();
    if (document.hidden) return;
    source = new EventSource(cursor ? `${url}?after=${encodeURIComponent(cursor)}` : url);
    source.onopen = () => ($("offline").hidden = true);
    source.onerror = () => {
      pause();
      $("offline").hidden = false;
      timer = setTimeout(() => refreshPage().then(connect), 2000);
    };
    for (const [name, handle] of Object.entries(handlers)) {
      source.addEventListener(name, (event) => {
        cursor = event.lastEventId || cursor;
        handle(JSON.parse(event.data));
      });
    }
  };
  document.addEventListener("visibilitychange", connect);
  connect();
  return () => {
    pause();
    document.removeEventListener("visibilitychange", connect);
  };
}

let followedLog, stopFollowing;
function followLog() {
  const log = document.querySelector("[data-log]");
  if (log === followedLog) return;
  stopFollowing?.();
  followedLog = log;
  if (!log) return;
  let length = 0;
  const appendOutput = (text) => {
    preserveScrollToEnd(log, () => log.append(text));
    length += text.length;
    while (length > MAX_LOG_LENGTH) {
      length -= log.firstChild.length;
      log.firstChild.remove();
    }
  };
  const stop = subscribeToEvents(new URL(log.dataset.log, location.href), {
    output: appendOutput,
    ended() {
      stop();
      log.dataset.ended = "";
      refreshPage();
    },
    refused(error) {
      stop();
      appendOutput(`\n${error.message}\n`);
    },
  });
  stopFollowing = stop;
}

// Pages. Navigation preserves the chat.

let displayedUrl = location.pathname + location.search;
let pageRequestCount = 0;
async function refreshPage() {
  const requestNumber = ++pageRequestCount;
  const url = location.pathname + location.search;
  let page, response;
  try {
    response = await fetch(url);
    page = parseHtml(await response.text());
  } catch {
    return;
  }
  if (requestNumber !== pageRequestCount || response.status >= 500) return;
  if (!page.getElementById("main")) return location.reload();
  document.title = page.title;
  if ($("top")) patchChildren($("top"), page.getElementById("top"));
  if (url === displayedUrl) {
    patchChildren($("main"), page.getElementById("main"));
    // A retried job produces more output.
    if (followedLog && "ended" in followedLog.dataset && document.querySelector("#main .pill.running")) {
      followedLog.replaceWith(Object.assign(followedLog.cloneNode(), { textContent: "" }));
      delete document.querySelector("[data-log]").dataset.ended;
    }
  } else {
    displayedUrl = url;
    $("main").replaceChildren(...page.getElementById("main").childNodes);
    $("main").scrollTop = 0;
    $("main").focus();
    document.querySelector(".account").open = false;
    centerGraph();
  }
  followLog();
}

function centerGraph() {
  const graph = document.querySelector(".graph");
  if (graph) graph.scrollLeft = (graph.scrollWidth - graph.clientWidth) / 2;
}

function navigateTo(url) {
  showChat(false);
  if (url.href !== location.href) history.pushState(null, "", url);
  refreshPage();
}

// The chat.

function showChat(isShown) {
  document.body.classList.toggle("chat-open", isShown);
  if (!isShown) return;
  document.body.classList.remove("unread");
  $("transcript").scrollTop = $("transcript").scrollHeight;
}

const getLastMessage = () => $("transcript").lastElementChild;
const getLastPrivateMessage = () => [...$("transcript").querySelectorAll(".bubble:not([data-team])")].at(-1);
const isChatInView = () => $("chat").offsetParent !== null;
const getFirstLine = (bubble) => bubble.querySelector(".prewrap").textContent.split("\n")[0];

let transcriptRequestCount = 0;
function showTranscript(html) {
  const previousMessage = getLastMessage();
  preserveScrollToEnd($("transcript"), () => patchChildren($("transcript"), parseHtml(html).body));
  if (previousMessage && previousMessage !== getLastMessage() && !isChatInView()) document.body.classList.add("unread");
}

async function refreshChat() {
  const requestNumber = ++transcriptRequestCount;
  const response = await fetch(resolveUrl("chat")).catch(() => null);
  const html = response?.ok && (await response.text());
  if (html && requestNumber === transcriptRequestCount) showTranscript(html);
}

// Actions are sent one at a time, in order, and a double click counts once.
const pendingActions = new Set();
let actionQueue = Promise.resolve();
function enqueueAction(path, body, options) {
  const fingerprint = JSON.stringify([path, body]);
  if (pendingActions.has(fingerprint)) return false;
  pendingActions.add(fingerprint);
  const start = () => sendAction(fingerprint, path, body, options).finally(() => pendingActions.delete(fingerprint));
  return (actionQueue = actionQueue.then(start, start));
}

// An action without a response keeps its idempotency key, so that a retry cannot execute it twice.
let unconfirmedAction = {};
async function sendAction(fingerprint, path, body, { inBackground = false } = {}) {
  if (unconfirmedAction.fingerprint !== fingerprint) {
    unconfirmedAction = { fingerprint, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  const previousPrivateMessage = getLastPrivateMessage();
  const result = await postJson(path, { ...body, key: unconfirmedAction.key });
  if (!result) return false;
  unconfirmedAction = {};
  transcriptRequestCount++;
  showTranscript(result.transcript);
  refreshPage();
  // If there is no new message, the reply replaced the message whose button was clicked.
  const lastMessage = getLastPrivateMessage();
  const reply = (lastMessage === previousPrivateMessage && $(`message-${body.message}`)) || lastMessage;
  if (result.alert) {
    showToast(result.alert);
  } else if (inBackground && !isChatInView() && !("prompt" in reply.dataset)) {
    showToast(getFirstLine(reply));
  } else {
    showChat(true);
    // Scroll to the start of a long reply.
    $("transcript").scrollTop = Math.min($("transcript").scrollTop, reply.offsetTop - 8);
    if ("prompt" in reply.dataset && !reply.querySelector("[data-tap]")) $("text").focus();
  }
  return true;
}

let replyMessageId = null;
function setComposerChip(id, text) {
  $(id).hidden = !text;
  $(id).firstElementChild.textContent = text ?? "";
}

function setReplyTarget(bubble) {
  replyMessageId = bubble && Number(bubble.dataset.message);
  setComposerChip("replying", bubble && `Replying to: ${getFirstLine(bubble)}`);
  if (bubble) $("text").focus();
}

function clearAttachment() {
  $("file").value = "";
  setComposerChip("attached", null);
}

function resizeComposer() {
  $("text").rows = Math.min(8, $("text").value.split("\n").length);
}

const readAsBase64 = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result && (reader.result.split("base64,")[1] ?? ""));
    reader.readAsDataURL(file);
  });

async function submitMessage(event) {
  event.preventDefault();
  const [text, selectedFile] = [$("text").value, $("file").files[0]];
  if (!text.trim() && !selectedFile) return;
  if (selectedFile?.size > MAX_FILE_BYTES) return showToast("The file is larger than the limit of 1 MiB.");
  const file = selectedFile && { name: selectedFile.name, content: await readAsBase64(selectedFile) };
  if (file?.content === null) return showToast("The file could not be read. Attach it again.");
  if (!(await enqueueAction("chat/say", { text, message: replyMessageId, file }))) return;
  if ($("text").value.startsWith(text)) $("text").value = $("text").value.slice(text.length);
  resizeComposer();
  setReplyTarget(null);
  clearAttachment();
}

function handleClick(event) {
  const target = event.target.closest("a, button");
  if (!target) return;
  const { say: command, tap: buttonData, path } = target.dataset;
  const bubble = target.closest("[data-message]");
  if (command) {
    enqueueAction("chat/say", { text: command });
  } else if (buttonData) {
    const message = bubble && Number(bubble.dataset.message);
    const inBackground = !bubble && !("readOnly" in target.dataset);
    enqueueAction("chat/tap", { data: buttonData, message }, { inBackground });
  } else if ("reply" in target.dataset) {
    setReplyTarget(bubble);
  } else if (target.id === "open-chat") {
    showChat(true);
  } else if (target.id === "sign-out") {
    postJson("signout", {}).then((result) => result && location.assign(resolveUrl("signin")));
  } else if (target.matches("a") && !(event.metaKey || event.ctrlKey || event.shiftKey)) {
    // The bot's own links are relative. The browser handles absolute links in messages.
    const href = target.getAttribute("href");
    if (!path && !/^[.?]/.test(href)) return;
    event.preventDefault();
    navigateTo(path ? resolveUrl(path) : new URL(href, location.origin + displayedUrl));
  }
}

function initializeLayout() {
  centerGraph();
  document.addEventListener("click", handleClick);
  addEventListener("popstate", refreshPage);
  $("main").addEventListener("submit", (event) => {
    event.preventDefault();
    navigateTo(new URL(`?${new URLSearchParams(new FormData(event.target))}`, location.href));
  });
  $("composer").addEventListener("submit", submitMessage);
  $("text").addEventListener("input", resizeComposer);
  $("text").addEventListener("keydown", (event) => {
    // On a phone, Enter is the only way to start a new line.
    const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
    if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing) submitMessage(event);
    if (event.key === "Escape") setReplyTarget(null);
  });
  $("attach").addEventListener("click", () => $("file").click());
  $("file").addEventListener("change", () => {
    setComposerChip("attached", $("file").files[0]?.name);
    const isReply = replyMessageId || getLastPrivateMessage()?.hasAttribute("data-prompt");
    if (!$("text").value && !isReply) $("text").value = "/plan add";
    $("text").focus();
  });
  $("replying").lastElementChild.addEventListener("click", () => setReplyTarget(null));
  $("attached").lastElementChild.addEventListener("click", clearAttachment);

  // A change during a fetch is deferred until the fetch ends, or a slow connection would never catch up.
  let isStale = false;
  let isFetching = false;
  subscribeToEvents(resolveUrl("live"), {
    async changed() {
      isStale = true;
      if (isFetching) return;
      isFetching = true;
      while (isStale) {
        isStale = false;
        await Promise.all([refreshPage(), refreshChat()]);
      }
      isFetching = false;
    },
    refused: (error) => error.code === "UNAUTHORIZED" && location.reload(),
  });
}

function initializeSignIn() {
  const code = location.hash.slice(1);
  if (!code.startsWith("web_")) return;
  $("instructions").hidden = true;
  $("sign-in").hidden = false;
  $("sign-in").focus();
  $("sign-in").onclick = async () => {
    const session = await postJson("signin", { code });
    $("instructions").hidden = Boolean(session);
    if (!session) return;
    localStorage.setItem(SESSION_KEY_STORAGE_NAME, session.key);
    location.replace(root);
  };
}

if ($("sign-in")) {
  initializeSignIn();
  addEventListener("hashchange", initializeSignIn);
} else if ($("chat")) {
  initializeLayout();
} else if ($("main")) {
  // A watch link has no stream of the board's changes.
  setInterval(() => !document.hidden && refreshPage(), 5000);
}
followLog();
