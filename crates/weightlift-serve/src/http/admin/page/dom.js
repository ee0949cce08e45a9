// Describes elements, and brings the document in line with a description.
//
// A node that is still described is changed in place and never replaced. That is what keeps the focus, the selection,
// typed text, scroll positions and open <details> through every redraw. Strings only ever become text nodes.

/**
 * Describes an element. `selector` is a tag with any classes, such as "p.note".
 *
 * Of `attributes`, `key` identifies the element in a list, `style` is an object, and "on…" are handlers. A child is a
 * description, a string, a list of children, or something false for nothing.
 */
export function h(selector, attributes, ...children) {
  return { selector, attributes: attributes ?? {}, children };
}

/** For each node, the description that it has now. */
const descriptions = new WeakMap();
/** For each element, its child nodes by key. */
const childNodes = new WeakMap();

export function patch(parent, children) {
  const wanted = byKey(children, "", new Map());
  const nodes = childNodes.get(parent) ?? new Map();
  childNodes.set(parent, nodes);
  for (const [key, node] of nodes) {
    if (wanted.has(key)) continue;
    node.remove();
    nodes.delete(key);
  }
  let next = parent.firstChild;
  for (const [key, description] of wanted) {
    if (!nodes.has(key)) nodes.set(key, create(description));
    const node = nodes.get(key);
    update(node, description);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** A child with no key is known by its position, in which the children that are left out count too. */
function byKey(children, prefix, found) {
  children.forEach((child, position) => {
    if (Array.isArray(child)) byKey(child, `${prefix}${position}/`, found);
    else if (child) found.set(`${prefix}${child.selector} ${child.attributes?.key ?? position}`, child);
  });
  return found;
}

function create(description) {
  if (typeof description === "string") return document.createTextNode("");
  const [tag, ...classes] = description.selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  return element;
}

function update(node, description) {
  const previous = descriptions.get(node);
  if (previous === description) return;
  descriptions.set(node, description);
  if (typeof description === "string") {
    // Appending keeps a selection in an answer that is still arriving.
    if (description.startsWith(node.data)) node.appendData(description.slice(node.length));
    else node.data = description;
    return;
  }
  for (const name of Object.keys({ ...previous?.attributes, ...description.attributes })) {
    const value = description.attributes[name];
    if (value !== previous?.attributes[name]) setAttribute(node, name, value);
  }
  patch(node, description.children);
}

function setAttribute(element, name, value) {
  if (name === "key") return;
  if (name === "style") Object.assign(element.style, value);
  else if (name.startsWith("on")) element[name] = value;
  else if (value === undefined || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
  else element.setAttribute(name, value);
}

/** A button that keeps the focus when it stops being usable, which one with `disabled` would drop. */
export function button(text, { isUsable = true, onclick, kind, ...attributes }) {
  const state = isUsable ? { onclick } : { "aria-disabled": true, tabindex: -1 };
  return h(kind ? `button.${kind}` : "button", { type: "button", ...state, ...attributes }, text);
}
