// The "2 / 3" between arrows, for a message that was edited or regenerated.

import {showVersion} from "../data/conversation.js";
import {element, iconButton, setText} from "../dom.js";
import {stopFollowing} from "./scrolling.js";

export class Versions {
  #previous = iconButton("previous", "Previous version");
  #next = iconButton("next", "Next version");
  #place = element("span");
  node = element("span", {className: "versions"}, this.#previous, this.#place, this.#next);

  update(chat, index, siblings) {
    const place = siblings.indexOf(index);
    this.node.hidden = siblings.length < 2;
    this.node.dataset.message = index;
    setText(this.#place, `${place + 1} / ${siblings.length}`);
    offer(this.#previous, chat, siblings[place - 1]);
    offer(this.#next, chat, siblings[place + 1]);
  }
}

function offer(arrow, chat, index) {
  const isPossible = index !== undefined && !chat.job;
  arrow.ariaDisabled = String(!isPossible);
  arrow.onclick = () => {
    if (!isPossible) return;
    stopFollowing();
    showVersion(chat.conversation, index);
    chat.commit();
    document.querySelector(`.versions[data-message="${index}"] [title="${arrow.title}"]`).focus();
  };
}
