// What the player says about its episode: the name, the figures, the tags and the metadata.

import { button, byId, counted, make, setChildren, setText } from "./common.js";
import { addCondition } from "./filter.js";

function tag({ key, value, where }) {
  const text = `${key}=${value}`;
  if (!where) return make("span", "tag", text);
  const element = button("tag", text, () => addCondition(where));
  return Object.assign(element, { title: "List only the episodes with this tag" });
}

export function showFacts(episode) {
  const facts = [
    counted(episode.length, "step"),
    episode.return && `return ${episode.return}`,
    episode.ended,
    episode.stream && `stream ${episode.stream}`,
  ];
  const store = episode.store ? ` of ${episode.store}` : "";
  setText(byId("episode-name"), `Episode ${episode.episode}${store}`);
  setText(byId("episode-facts"), facts.filter(Boolean).join(" · "));
  setChildren(byId("tags"), ...episode.tags.map(tag));
  setText(byId("metadata"), episode.metadata);
  byId("about").hidden = !episode.metadata;
}

export function showNameAlone(name) {
  setText(byId("episode-name"), name);
  setText(byId("episode-facts"), "");
  byId("tags").replaceChildren();
}
