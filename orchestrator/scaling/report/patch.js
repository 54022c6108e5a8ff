// Changing only the nodes that differ, so that focus, selections, scrolling and open menus outlast an update.

/** A node is known by its id, or else by its kind and its number among those of that kind. */
function byKey(nodes) {
  const [keyed, counts] = [new Map(), new Map()];
  let previous = "";
  for (const node of nodes) {
    const isElement = node.nodeType === Node.ELEMENT_NODE;
    const kind = isElement ? [node.tagName, node.id, node.dataset.group, node.name].join("|") : `after ${previous}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const key = `${kind} ${counts.get(kind)}`;
    keyed.set(key, node);
    if (isElement) previous = key;
  }
  return keyed;
}

function patchChildren(parent, children) {
  const [present, wanted] = [byKey(parent.childNodes), byKey(children)];
  for (const [key, node] of present) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, node] of wanted) {
    const kept = present.get(key);
    if (kept) patch(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? node, next);
  }
}

/** What has `data-drawn` is filled by the page's scripts, and is left to them. */
function patch(node, wanted) {
  if (node.isEqualNode(wanted) || node.hasAttribute?.("data-drawn")) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const chosen = node.options && node.value;
  patchChildren(node, wanted.childNodes);
  if (node.options && [...node.options].some((option) => option.value === chosen)) node.value = chosen;
}
