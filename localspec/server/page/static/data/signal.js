/** Tells its listeners that something changed. */
export class Signal {
  #listeners = [];

  listen(listener) {
    this.#listeners.push(listener);
  }

  send(...details) {
    for (const listener of this.#listeners) listener(...details);
  }
}
