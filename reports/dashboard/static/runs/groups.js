// Rates by a task's tag or a row's field, and the display and filtering of those fields in lists.
import { h, renderTable, sanitizeText, setChildren, updateChildren, waitForPointerRelease } from "../common/dom.js";
import { formatCount, formatScore, pluralize, truncateText } from "../common/format.js";
import { renderRate } from "../common/marks.js";
import { buildUrl, getRoute, renderError, updateRoute } from "../common/route.js";
import { NotEmbeddedError, loadDocument } from "../common/source.js";
import { renderExcerpt } from "../common/text.js";

export const formatFields = (fields) =>
  Object.entries(fields)
    .filter(([, values]) => values.length)
    .map(([name, values]) => `${name}: ${values.join(", ")}`);

export const renderFieldList = (fields, query) =>
  formatFields(fields).map((text) => h("small.subtitle", renderExcerpt(text, query, 60)));

/** Return the list scope of the group in the URL. Without `value`, it is the cases that lack the field. */
export function getGroupScope() {
  const { field, value } = getRoute().parameters;
  const getValues = (item) => (Object.hasOwn(item.fields, field) ? item.fields[field] : []);
  const test = (item) => (value ? getValues(item).includes(value) : !getValues(item).length);
  return field && { label: `${field}: ${value ?? "(none)"}`, parameters: ["field", "value"], test };
}

function renderGroupTable(run, field, groups, arms) {
  const hasScores = arms.some((arm) => arm.has_partial_credit);
  const renderGroup = (group) =>
    group && [
      group.pass_at_1 == null ? renderRate(null, null, group.interval) : renderRate(group.pass_at_1, group.interval),
      hasScores && h("small.subtitle", `mean score ${formatScore(group.mean_score)}`),
      group.errors > 0 && h("small.subtitle", pluralize(group.errors, "error")),
    ];
  const rows = [...Map.groupBy(groups, (group) => group.value)].map(([value, members]) => [
    h("a", { href: buildUrl(["run", run], { by: field, field, value }) }, truncateText(value ?? "(none)", 80)),
    formatCount(Math.max(...members.map((group) => group.cases))),
    ...arms.map((arm) => renderGroup(members.find((group) => group.arm === arm.label))),
  ]);
  return renderTable([` ${field}`, "#Cases", ...arms.map((arm) => ` ${arm.label}`)], rows, "stacked.groups");
}

/** Return an element that is empty until its `update(arms)` finds fields to group by. */
export function createGroups(run) {
  const [root, body] = [h("div"), h("div")];
  let [fields, buttons, arms] = [null, [], []];
  const getSelectedField = () => fields.find((name) => name === getRoute().parameters.by) ?? fields[0];

  async function showField() {
    const field = getSelectedField();
    for (const button of buttons) button.setAttribute("aria-pressed", button.dataset.id === sanitizeText(field));
    const content = await loadDocument("run", run, "groups", fields.indexOf(field)).then(
      ({ groups }) => renderGroupTable(run, field, groups, arms),
      renderError,
    );
    await waitForPointerRelease(body);
    if (field === getSelectedField()) updateChildren(body, content);
  }

  async function update(currentArms) {
    arms = currentArms;
    if (!fields) {
      try {
        ({ fields } = await loadDocument("run", run, "groups"));
      } catch (error) {
        return setChildren(root, !(error instanceof NotEmbeddedError) && renderError(error));
      }
      const selectField = (by) => (updateRoute({ by }), showField());
      buttons = fields.map((name) =>
        h("button", { "data-id": name, onclick: () => selectField(name) }, truncateText(name, 30)),
      );
    }
    if (!fields.length) return setChildren(root);
    await showField();
    if (body.isConnected) return root;
    const choices = h("div.segments", { role: "group", "aria-label": "Field" }, buttons);
    const hint = h("p.hint", "Each group's pass@1, with its own 95% interval. Click a group for its cases.");
    return setChildren(root, h("section", h("div.tools", h("h2", "Rates by"), choices), body, hint));
  }
  return Object.assign(root, { update });
}
