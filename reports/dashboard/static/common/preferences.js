// What the browser remembers between visits: the theme, and each arm's colour.

const COLOR_COUNT = 8;
const MAX_REMEMBERED_ARMS = 200;
const DASH_PATTERNS = ["none", "6 3", "2 3", "8 3 2 3", "1 5"];

/** Return null in a sandboxed page, where accessing localStorage throws. */
export function getStorage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

const colorIndices = new Map(JSON.parse(getStorage()?.getItem("evalfleet-arm-colors") ?? "[]"));

/** Return the CSS class and dash pattern of each arm in `labels`. An arm keeps those of its first appearance. */
export function getArmStyles(labels) {
  for (const label of labels.filter((label) => !colorIndices.has(label))) {
    const costs = Array(COLOR_COUNT).fill(0);
    for (const [other, index] of colorIndices) costs[index] += labels.includes(other) ? MAX_REMEMBERED_ARMS : 1;
    colorIndices.set(label, costs.indexOf(Math.min(...costs)));
    getStorage()?.setItem("evalfleet-arm-colors", JSON.stringify([...colorIndices].slice(-MAX_REMEMBERED_ARMS)));
  }
  const toStyle = (index) => ({ color: `series${index}`, dashes: DASH_PATTERNS[index % DASH_PATTERNS.length] });
  return labels.map((label) => toStyle(colorIndices.get(label)));
}
