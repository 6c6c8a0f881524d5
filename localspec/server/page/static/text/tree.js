// Describes elements with plain objects, and changes the page only where a description differs from the last one.
// Making thousands of real nodes for each token is slow, and it would end a selection or a click in them.
// A tree is a string, a `tag` or a `widget`.

export const tag = (name, attributes, children) => ({name, attributes, children});

/** An element that `make` gives, and that is left alone while its `key` stays the same. */
export const widget = (key, make) => ({name: key, attributes: {}, children: [], make});

export function patch(parent, before, after) {
  let node = parent.firstChild;
  for (let index = 0; index < Math.max(before.length, after.length); index++) {
    const next = node?.nextSibling;
    if (index >= before.length) parent.appendChild(build(after[index]));
    else if (index >= after.length) node.remove();
    else if (before[index] !== after[index]) update(node, before[index], after[index]);
    node = next;
  }
}

function build(tree) {
  if (typeof tree === "string") return new Text(tree);
  if (tree.make) return tree.make();
  const node = document.createElement(tree.name);
  for (const [name, value] of Object.entries(tree.attributes)) node.setAttribute(name, value);
  patch(node, [], tree.children);
  return node;
}

function update(node, before, after) {
  if (typeof before === "string" && typeof after === "string" && after.startsWith(before)) {
    node.appendData(after.slice(before.length));
  } else if (before.name && before.name === after.name && haveSameAttributes(before, after)) {
    patch(node, before.children, after.children);
  } else {
    node.replaceWith(build(after));
  }
}

function haveSameAttributes(one, other) {
  return JSON.stringify(one.attributes) === JSON.stringify(other.attributes);
}
