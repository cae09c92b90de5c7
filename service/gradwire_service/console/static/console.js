// Shows the view that the address names: #playground, #models, #models/NAME or #jobs.

import { byId, keyField, reporting } from "./common.js";
import { showJobs } from "./jobs.js";
import { showModels } from "./models.js";
import { showPlayground } from "./playground.js";

const VIEWS = { playground: showPlayground, models: showModels, jobs: showJobs };
const POLL_MS = 700;
let visit = 0;

async function show() {
  const mine = ++visit;
  const [asked, name = ""] = location.hash.slice(1).split("/");
  const view = Object.hasOwn(VIEWS, asked) ? asked : "playground";
  for (const id in VIEWS) byId(id).hidden = id !== view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  }
  await reporting(() => VIEWS[view](decodeURIComponent(name)));
  while (view === "jobs") {
    await new Promise((wake) => setTimeout(wake, POLL_MS));
    if (mine !== visit) return;
    if (!document.hidden) await reporting(showJobs);
  }
}

addEventListener("hashchange", show);
keyField.addEventListener("change", show);
show();
