// The controls that choose which episodes the table and the charts show.

import { button, byId, onEnter } from "./common.js";
import { change, view, watch } from "./view.js";

export const FILTER = ["ended", "where"];
export const filter = () => ({ ended: view.ended, where: view.where });

export function addCondition(condition) {
  if (!view.where.includes(condition)) change({ where: [...view.where, condition], from: "top" });
}

function chip(condition) {
  const remove = () => {
    change({ where: view.where.filter((other) => other !== condition), from: "top" });
    byId("where").focus();
  };
  return button("tag condition", condition, remove, `Remove the condition ${condition}`);
}

function show() {
  byId("ended").value = view.ended;
  byId("conditions").replaceChildren(...view.where.map(chip));
}

byId("ended").onchange = ({ target }) => change({ ended: target.value, from: "top" });
onEnter(byId("where"), (input) => {
  if (input.value.trim()) addCondition(input.value.trim());
  input.value = "";
});
watch(FILTER, show);
show();
