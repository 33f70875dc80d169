// Follows our links without loading Streamlit again: it redraws when the history changes.
// Without this they are still ordinary links.
window.followRightsizerLink ??= (event) => {
  const link = event.target.closest?.('.rs a[href^="./"]');
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  dispatchEvent(new PopStateEvent("popstate"));
  if (!link.closest(".switch")) document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
};
document.addEventListener("click", window.followRightsizerLink);
