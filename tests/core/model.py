"""A naive replay buffer: lists of dicts, and the rules of the manual written out plainly."""

from dataclasses import dataclass, field


class Lost(Exception):
    """A window needs a step that is gone."""


@dataclass
class Model:
    capacity: int | None
    is_fifo: bool
    has_next_obs: bool
    max_uses: int | None
    awaits_checkpoints: bool = False
    history: dict = field(default_factory=dict)  # Every step ever offered, by stream.
    live: dict = field(default_factory=dict)  # By id, oldest first.
    latest: dict = field(default_factory=dict)  # Each stream's newest episode.
    endings: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    highest: float = 1.0
    about: dict = field(default_factory=dict)  # The store's own metadata.
    extras: dict = field(default_factory=dict)  # Whether each field that was added is computed.
    recorded: set = field(default_factory=set)  # The ids that this writer gave.
    left_open: set = field(default_factory=set)  # By a crash, and not gone on since.

    def add(self, step_id, values, stream, priority=None):
        steps = self.history.setdefault(stream, [])
        last = steps[-1] if steps else None
        if last and self.has_next_obs and last["next_obs"] != values["obs"]:
            self.cut(stream)
        if last and self.endings.get(last["episode"]) == "open":
            episode = last["episode"]
        else:
            episode = len(self.endings)
        flags = [name for name in ("terminated", "truncated") if values[name]]
        self.endings[episode] = flags[0] if flags else "open"
        step = {**values, "id": step_id, "episode": episode, "stream": stream, "at": len(steps)}
        steps.append(step)
        self.latest[stream] = episode
        self.recorded.add(step_id)
        self.left_open.discard(episode)
        if step_id >= 0:
            step["priority"], step["uses"] = self.highest if priority is None else priority, 0
            self.highest = max(self.highest, step["priority"])
            self.live[step_id] = step
        self.evict()

    def evict(self):
        while self.is_fifo and self.capacity and len(self.live) > self.capacity:
            del self.live[next(iter(self.live))]

    def cut(self, stream):
        for last in self.history.get(stream, [])[-1:]:
            if self.endings.get(last["episode"]) == "open":
                self.end(last["episode"])

    def end(self, episode):
        self.endings[episode] = "cut"
        if episode in self.left_open:
            self.left_open.remove(episode)
            self.metadata[episode] = self.metadata.get(episode, {}) | {"interrupted": True}

    def crash(self):
        for episode, steps in self.episodes().items():
            if self.endings[episode] == "open" and steps[-1]["id"] in self.recorded:
                self.left_open.add(episode)

    def remove(self, ids):
        count = sum(self.live.pop(step_id, None) is not None for step_id in ids)
        if count and not self.live:
            self.highest = 1.0
        return count

    def delete(self, ids):
        """By hand, which also ends an open episode that it empties."""
        touched = [self.live[step_id] for step_id in ids if step_id in self.live]
        count, left = self.remove(step["id"] for step in touched), self.episodes()
        for step in touched:
            if step["episode"] not in left and self.endings[step["episode"]] == "open":
                self.endings[step["episode"]] = "cut"
        return count

    def trim(self, episode, start, stop):
        """What is trimmed away belongs to no episode."""
        kept = self.episodes()[episode][start:stop]
        for step in self.history[kept[0]["stream"]]:
            if step["episode"] == episode and not kept[0]["at"] <= step["at"] <= kept[-1]["at"]:
                self.remove([step["id"]])
                step["episode"] = None
                if step["at"] > kept[-1]["at"]:
                    self.end(episode)

    def count_uses(self, ids):
        drawn = [self.live[step_id] for step_id in ids if step_id >= 0]
        for step in drawn:
            step["uses"] += 1
            assert step["uses"] <= (self.max_uses or step["uses"])
        if not self.awaits_checkpoints:
            self.acknowledge()

    def unspent(self):
        return [s for s in self.live.values() if not self.max_uses or s["uses"] < self.max_uses]

    def acknowledge(self):
        self.remove(self.live.keys() - {step["id"] for step in self.unspent()})
        for step in self.live.values():
            step["lasting_uses"] = step["uses"]

    def take_back_uses(self):
        for step in self.live.values():
            step["uses"] = step.get("lasting_uses", 0)

    def run(self, step, count, direction=1, across=False):
        """The step, and up to `count` of its neighbours on one side."""
        steps, result = self.history[step["stream"]], [step]
        for distance in range(1, count + 1):
            at = step["at"] + direction * distance
            if not 0 <= at < len(steps) or (steps[at]["episode"] != step["episode"] and not across):
                break
            if steps[at]["id"] not in self.live:
                raise Lost
            result.append(steps[at])
        return result

    def shifted(self, step, shift):
        """The step at a shift, with the edges repeating, and whether it is real."""
        run = self.run(step, abs(shift), 1 if shift > 0 else -1)
        return run[-1], len(run) == abs(shift) + 1

    def transition(self, step, n_step, gamma, stack, shifts):
        ahead = self.run(step, n_step - 1)
        last, frames = ahead[-1], range(1 - (stack or 1), 1)
        own = "obs", "action", "text", "items", "score", "label"
        result = {name: step[name] for name in own}
        result |= {name: last[name] for name in ("terminated", "truncated", "next_obs")}
        result["reward"] = sum(each["reward"] * gamma**k for k, each in enumerate(ahead))
        result["discount"] = 0.0 if last["terminated"] else gamma ** len(ahead)
        if stack:
            result["obs"] = [self.shifted(step, shift)[0]["obs"] for shift in frames]
            newest = [self.shifted(last, shift)[0]["obs"] for shift in frames]
            result["next_obs"] = [*newest[1:], last["next_obs"]]
        if shifts:
            found = [self.shifted(step, shift) for shift in shifts]
            result["action"] = [each["action"] for each, _ in found]
            result["valid"] = [real for _, real in found]
        return result

    def sequence(self, step, length, pad, across):
        run = self.run(step, length - 1, across=across)
        if len(run) < length and not pad:
            raise Lost
        return run

    def eligible(self, window, steps=None):
        """Each step that has its window, and that window."""
        found = {}
        for step in self.unspent() if steps is None else steps:
            try:
                found[step["id"]] = window(step)
            except Lost:
                continue
        return found

    def episodes(self):
        found = {}
        for step in self.live.values():
            found.setdefault(step["episode"], []).append(step)
        return dict(sorted(found.items()))

    def curated(self):
        """What a rewind must not lose of each step."""
        return {
            step_id: (step["score"], repr(self.metadata.get(step["episode"]) or None))
            for step_id, step in self.live.items()
        }

    def is_first(self, step):
        return (
            not step["at"]
            or self.history[step["stream"]][step["at"] - 1]["episode"] != step["episode"]
        )

    def is_whole(self, steps):
        offered = [
            s for s in self.history[steps[0]["stream"]] if s["episode"] == steps[0]["episode"]
        ]
        return len(offered) == len(steps)
