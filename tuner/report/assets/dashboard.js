"use strict";

// Keeps the overview current, and adds a status bar to optuna-dashboard's pages.
(() => {
  const POLL_INTERVAL_MS = 3000;
  const READ_ONLY_MESSAGE_MS = 10000;
  const fetchOriginal = window.fetch.bind(window);

  const bar = document.createElement("div");
  bar.id = "tuner-status";
  bar.role = "status";
  bar.style.cssText =
    "position: fixed; inset: auto 0 0; z-index: 2000; padding: 8px 16px; color: white;" +
    "background: #1c2330; font: 14px/1.4 system-ui, sans-serif; overflow-wrap: anywhere";
  const link = Object.assign(document.createElement("a"), { href: "/", textContent: "Overview" });
  link.style.cssText = "margin-right: 16px; color: #9fd3f5";
  const message = document.createElement("span");
  bar.append(link, message);
  let messageExpiry = 0;

  function showMessage(text, durationMs = 0) {
    if (Date.now() < messageExpiry && !durationMs) return;
    messageExpiry = Date.now() + durationMs;
    message.textContent = text;
    bar.style.background = durationMs ? "#9c3d00" : "#1c2330";
    bar.hidden = Boolean(overview) && !text;
    document.body.style.paddingBottom = `${bar.offsetHeight}px`;
  }

  async function fetchText(path) {
    const response = await fetchOriginal(path);
    if (!response.ok) throw new Error(await response.text());
    return response.text();
  }

  async function refresh() {
    const studyId = location.pathname.match(/^\/dashboard\/studies\/(\d+)/)?.[1];
    try {
      if (overview) {
        const page = new DOMParser().parseFromString(await fetchText("/"), "text/html");
        const { innerHTML } = page.getElementById("overview");
        if (innerHTML !== overview.innerHTML) overview.innerHTML = innerHTML;
      }
      showMessage(studyId ? await fetchText(`/tuner/status/${studyId}`) : "");
    } catch (error) {
      showMessage(`This page is out of date: ${error.message}`);
    }
  }

  async function poll() {
    if (!document.hidden) await refresh();
    setTimeout(poll, POLL_INTERVAL_MS);
  }

  // optuna-dashboard reports a refused edit without the server's reason.
  window.fetch = async (...parameters) => {
    const response = await fetchOriginal(...parameters);
    if (response.status === 405) {
      showMessage((await response.clone().json()).reason, READ_ONLY_MESSAGE_MS);
    }
    return response;
  };

  const overview = document.getElementById("overview");
  bar.hidden = Boolean(overview);
  document.body.append(bar);
  window.navigation?.addEventListener("navigatesuccess", refresh);
  poll();
})();
