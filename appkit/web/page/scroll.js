// Keeps the end of the conversation in view, unless the user has gone back to read.

import { byId } from "./dom.js";

const NEAR_PX = 40;

const scroller = byId("scroller");
const latest = byId("latest");
let following = true;
let lastTop = 0;

const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PX;

export function scrollToEnd() {
  following = true;
  keepUp();
}

function keepUp() {
  if (following) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  latest.hidden = atEnd();
}

scroller.onscroll = () => {
  if (atEnd()) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  latest.hidden = following || atEnd();
};

// A card that the user opens must stay where they clicked it.
scroller.onclick = ({ target }) => {
  if (target.closest("summary")) following = false;
};

latest.onclick = scrollToEnd;

const sizes = new ResizeObserver(keepUp);
sizes.observe(scroller);
sizes.observe(byId("turns"));
