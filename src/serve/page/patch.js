// Updates the document to match a newly built tree, and touches only what differs. The nodes that stay keep the
// reader's selection, focus and scroll position. Elements in a list are matched by their `data-key`.

/** The user opens and closes `details` elements, so a refresh must not remove this attribute. */
const USER_SET_ATTRIBUTE = "open";

/** @type {(parent: Node) => Map<string, ChildNode>} */
const childrenByKey = (parent) => {
  /** @type {Map<string, number>} */
  const counts = new Map();
  const entries = [...parent.childNodes].map((child) => {
    const kind = `${child.nodeName} ${(child instanceof Element && child.getAttribute("data-key")) || ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return /** @type {const} */ ([`${counts.get(kind)} ${kind}`, child]);
  });
  return new Map(entries);
};

/** @type {(node: Node, wanted: Node) => void} */
const patchNode = (node, wanted) => {
  if (!(node instanceof Element && wanted instanceof Element)) {
    if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== USER_SET_ATTRIBUTE) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, wanted);
};

/** @type {(parent: Node, wanted: Node) => void} */
export const patchChildren = (parent, wanted) => {
  const [present, fresh] = [childrenByKey(parent), childrenByKey(wanted)];
  for (const [key, child] of present) if (!fresh.has(key)) child.remove();
  const selected = getSelection()?.anchorNode ?? null;
  let next = parent.firstChild;
  for (const [key, newChild] of fresh) {
    const child = present.get(key) ?? newChild;
    if (child !== newChild) patchNode(child, newChild);
    // Moving a node clears the selection in it, so the nodes before it are taken out instead, and put back later.
    while (next && next !== child && child.parentNode === parent && child.contains(selected)) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
};
