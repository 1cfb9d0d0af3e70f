// A very small virtual DOM. Updates arrive several times a second, so elements are changed in
// place: a button keeps its focus, and a click that spans an update still lands.
// Strings only ever become text nodes and attribute values, so users' names stay text.

/** Describes an element. `selector` is a tag with classes, such as "div.wb-row". */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children };
}

/** Makes the children of `parent` match `children`: descriptions, text, or elements to keep. */
export function patch(parent, children) {
  const wanted = children.flat(Infinity);
  wanted.forEach((child, index) => {
    const present = parent.childNodes[index];
    const node = reconcile(present, child);
    if (!present) parent.append(node);
    else if (node !== present) present.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const drawn = new WeakMap();
const create = (tag) => (["svg", "path"].includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag));

function reconcile(node, child) {
  if (child instanceof Node) return child;
  if (!child?.tag) {
    // An absent child holds its place as empty text, so that its siblings are not rebuilt.
    const text = child == null || child === false ? "" : String(child);
    if (node?.nodeType !== Node.TEXT_NODE) return document.createTextNode(text);
    if (node.data !== text) node.data = text;
    return node;
  }
  let before = node && drawn.get(node);
  if (before === child) return node;
  if (before?.tag !== child.tag) [node, before] = [create(child.tag), null];
  for (const name in { ...before?.props, ...child.props }) {
    if (before?.props[name] !== child.props[name]) assign(node, name, child.props[name]);
  }
  patch(node, child.children);
  drawn.set(node, child);
  return node;
}

function assign(node, name, value) {
  if (name.startsWith("on") || name === "checked" || name === "selected") node[name] = value ?? null;
  else if (name === "value") {
    const typing = node === document.activeElement && node.type === "text";
    if (!typing) node.value = value ?? "";
  } else if (name.startsWith("aria-") && value != null) node.setAttribute(name, String(value));
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
