// Build a description of some elements, and bring the page into line with it. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

/** Describe an element. `tag` may have classes, as in "p.muted". Children that are null or false are left out. */
export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const { key = null, style = {}, ...attributes } = properties;
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return { name, key, style, attributes, children };
}

const described = new WeakMap();

/** Change only what differs, so that focus and selection survive, and a figure that stands still costs no painting. */
export function render(parent, ...children) {
  const wanted = children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
  const spare = new Map([...parent.childNodes].map((node, place) => [identity(described.get(node), place), node]));
  const nodes = wanted.map((child, place) => {
    const node = spare.get(identity(child, place));
    spare.delete(identity(child, place));
    return typeof child === "object" ? updateElement(node, child) : updateText(node, String(child));
  });
  spare.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (child, place) => `${child?.name ?? "text"} ${child?.key ?? `at ${place}`}`;

function updateText(node = document.createTextNode(""), text) {
  if (node.data !== text) node.data = text;
  return node;
}

function updateElement(existing, description) {
  const element = existing ?? document.createElement(description.name);
  const earlier = described.get(element) ?? { attributes: {}, style: {} };
  for (const name of Object.keys({ ...earlier.attributes, ...description.attributes })) {
    const value = description.attributes[name] ?? null;
    if (value === (earlier.attributes[name] ?? null)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...earlier.style, ...description.style })) {
    if (description.style[name] !== earlier.style[name]) element.style.setProperty(name, description.style[name] ?? "");
  }
  described.set(element, description);
  render(element, description.children);
  return element;
}

export const heading = (title, ...rest) => h("div.heading", {}, h("h2", {}, title), rest);

export const empty = (text) => h("p.empty", {}, text);

/** Describe a table that scrolls sideways in a narrow window. A title that starts with ">" has numbers under it. */
export function table(label, titles, rows) {
  const align = (column) => ({ class: titles[column].startsWith(">") ? "number" : null });
  const head = titles.map((title, column) => h("th", { scope: "col", ...align(column) }, title.replace(">", "")));
  const body = rows.map(({ cells, ...row }) =>
    h(
      "tr",
      row,
      cells.map((cell, column) => h("td", align(column), cell)),
    ),
  );
  const whole = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div.scroll", { key: "table", tabindex: 0, role: "group", "aria-label": label }, whole);
}
