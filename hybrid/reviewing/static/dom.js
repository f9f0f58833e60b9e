// Element lookup and creation.

export const getElement = (id) => document.getElementById(id);

/** String children become text nodes, so a file name or rule is never parsed as markup. Falsy children are skipped. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}
