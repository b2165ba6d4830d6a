"use strict";
const filter = document.getElementById("filter");
const flows = [...document.querySelectorAll(".flow")];

function applyFilter() {
  const chosen = new FormData(filter);
  const outcomes = chosen.getAll("outcome");
  const node = chosen.get("node");
  for (const flow of flows) {
    const onNode = node === "" || flow.dataset.nodes.split(" ").includes(node);
    flow.hidden = !(onNode && outcomes.includes(flow.dataset.outcome));
  }
  const shown = flows.filter((flow) => !flow.hidden).length;
  filter.querySelector("output").value = shown < flows.length ? `${shown} of ${flows.length} groups shown` : "";
}

// A link must lead somewhere, also to a flow that is folded or filtered away.
function reveal(hash) {
  const flow = document.getElementById(hash.slice(1));
  if (!flows.includes(flow)) return;
  if (flow.hidden) {
    filter.reset();
    applyFilter();
  }
  flow.open = true;
}

if (filter) {
  filter.hidden = false;
  filter.addEventListener("change", applyFilter);
  for (const link of document.querySelectorAll("a")) link.addEventListener("click", () => reveal(link.hash));
  reveal(location.hash);
}

// Paper can't be unfolded.
addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("#manifests:not([open])");
  for (const details of folded) details.open = true;
  addEventListener("afterprint", () => folded.forEach((details) => (details.open = false)), { once: true });
});
