// Display formats of identifiers and numbers.

export const formatName = (name) => name.replaceAll("_", " ");
export const formatCount = (count) => count.toLocaleString("en");
