// Adds what Streamlit's page lacks. Without this script, links are still ordinary links.
// frame.py calls this function with the path of every page.
(paths) => {
  if (window.rightsizerScript) return;
  window.rightsizerScript = true;

  const OUR_LINK = '.rs a[href^="./"]';
  const EXPORT = '[data-testid="stDownloadButton"] button';
  const find = (selector) => document.querySelector(selector);
  const main = () => find('[data-testid="stMain"]');
  const lastDrawn = () => find("[data-drawn]")?.dataset ?? {};
  const loadedPath = new URL(performance.getEntriesByType("navigation")[0].name).pathname;
  const places = new Map(); // by address: how far it was scrolled, and the link that left it

  const PATIENCE_MS = 30000;
  let turns = 0;
  // A page that comes late must not take the focus, or scroll, once the viewer clicks or types elsewhere.
  for (const type of ["pointerdown", "input"]) addEventListener(type, () => turns++, true);

  // Calls `act`, and waits until the page is drawn anew and has the element that `wanted` finds. In between,
  // the page is empty, and Streamlit says that it is not running if the run before ends just then.
  // Returns nothing if the element does not come, or if the viewer has gone on to something else.
  async function afterRedraw(act, wanted) {
    const [turn, before, deadline] = [++turns, lastDrawn().drawn, performance.now() + PATIENCE_MS];
    act();
    while (deadline > performance.now()) {
      await new Promise((resolve) => setTimeout(resolve, 25));
      if (turn !== turns) return null;
      const { drawn } = lastDrawn();
      if (drawn && drawn !== before && find('[data-test-script-state="notRunning"]') && wanted()) break;
    }
    return wanted();
  }

  // A redraw replaces links. This finds the one that took the place of a link in a `nav`.
  function successor(link) {
    const label = link.closest("nav")?.ariaLabel;
    const nav = [...document.querySelectorAll(".rs nav")].find((other) => other.ariaLabel === label);
    const links = [...(nav?.querySelectorAll("a") ?? [])];
    return links.find((other) => other.textContent === link.textContent) ?? links[0];
  }

  // Streamlit redraws when the history changes, so it need not be loaded again.
  async function follow(link) {
    const paging = link.closest(".pager");
    const stays = paging || link.closest(".switch");
    places.set(location.href, { top: main().scrollTop, href: link.href });
    const go = () => {
      history.pushState(null, "", link.href);
      if (!stays) main().scrollTo(0, 0);
      dispatchEvent(new PopStateEvent("popstate"));
    };
    const page = await afterRedraw(go, () => find(`.st-key-page-${link.pathname.split("/").pop()}`));
    if (!page) return;
    page.tabIndex = -1;
    const focused = (stays && successor(link)) || page;
    if (document.activeElement === document.body || !stays) focused.focus({ preventScroll: true });
    const list = paging && focused.closest("section, .rs");
    if (list && 0 > list.getBoundingClientRect().top) list.scrollIntoView();
  }

  addEventListener("popstate", async (event) => {
    if (!event.isTrusted) return;
    const place = places.get(location.href);
    const page = await afterRedraw(() => {}, main);
    if (!page || !place) return;
    page.scrollTo(0, place.top);
    [...document.querySelectorAll(OUR_LINK)].find((link) => link.href === place.href)?.focus({ preventScroll: true });
  });

  // The search box sends its text when it loses focus. The redraw would race with the click that caused it.
  function unsentSearch() {
    const box = find(".st-key-search input");
    return box && box.value.trim() !== (lastDrawn().search ?? "").trim() ? box : null;
  }

  document.addEventListener("mousedown", (event) => {
    if (event.target.closest?.(`${OUR_LINK}, ${EXPORT}`) && unsentSearch()) event.preventDefault();
  });

  document.addEventListener("click", async (event) => {
    const link = event.target.closest?.(OUR_LINK);
    if (event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    const box = event.isTrusted && (link?.closest(".switch") || event.target.closest?.(EXPORT)) && unsentSearch();
    if (link || box) event.preventDefault();
    if (box) {
      event.stopPropagation();
      const target = await afterRedraw(() => box.blur(), () => (link ? successor(link) : find(EXPORT)));
      target?.click();
    } else if (link) {
      follow(link);
    }
  }, true);

  // The Clipboard API exists only over HTTPS and on localhost.
  document.addEventListener("click", async (event) => {
    const button = event.target.closest?.(".rs .copy button");
    if (!button) return;
    const text = button.parentElement.querySelector("pre");
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });

  // Streamlit remembers the theme under the path that it was loaded at. This gives it to every page.
  function shareTheme() {
    const prefix = `stActiveTheme-${loadedPath}-v`;
    const key = Object.keys(localStorage).find((name) => name.startsWith(prefix));
    for (const path of key ? paths : []) {
      const other = `stActiveTheme-${new URL(`./${path}`, location).pathname}-v${key.slice(prefix.length)}`;
      localStorage.setItem(other, localStorage.getItem(key));
    }
  }
  addEventListener("pagehide", shareTheme);
  addEventListener("blur", shareTheme);
}
