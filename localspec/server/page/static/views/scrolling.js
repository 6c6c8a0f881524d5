// Follows the end of the transcript, until the reader scrolls away from it.

import {byId} from "../dom.js";

const NEAR_END = 24; // pixels
const scroller = byId("scroller");
const toEnd = byId("to-end");
let isFollowing = true;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;

/** By direction, since the text may have grown again before a scroll is reported. */
function noteScroll() {
  if (scroller.scrollTop !== lastTop) isFollowing = isAtEnd() || (isFollowing && scroller.scrollTop > lastTop);
  lastTop = scroller.scrollTop;
}

export function keepUp() {
  noteScroll();
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  toEnd.hidden = isAtEnd();
}

export function follow() {
  lastTop = scroller.scrollTop;
  isFollowing = true;
  keepUp();
}

export function stopFollowing() {
  lastTop = scroller.scrollTop;
  isFollowing = false;
}

/** Keeps `node` where it is on the screen while `change` moves what is around it. */
export function holdStill(node, change) {
  const {top} = node.getBoundingClientRect();
  stopFollowing();
  change();
  scroller.scrollTop += node.getBoundingClientRect().top - top;
  stopFollowing();
}

export function start() {
  scroller.onscroll = () => {
    noteScroll();
    toEnd.hidden = isAtEnd();
  };
  // Unfolding something should not scroll past it.
  scroller.addEventListener("click", event => event.target.closest("summary") && stopFollowing());
  toEnd.onclick = () => {
    follow();
    scroller.focus();
  };
  const sizes = new ResizeObserver(keepUp);
  sizes.observe(scroller);
  sizes.observe(byId("transcript"));
}
