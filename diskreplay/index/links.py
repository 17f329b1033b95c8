"""Kernels that add steps to the index and remove them.

`tables` is the tuple that `Index.tables_for_kernels` makes. Every changed record is marked dirty,
and every removed position is noted in `removed`, whose first entry counts them.
"""

from typing import Any

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.lookup import find
from diskreplay.native.intrinsics import kernel
from diskreplay.native.rng import next_below
from diskreplay.storage.tail import TAIL

# An arriving step's `event` is how it ends its episode, plus any of these.
ENDING = 3
BEGINS = 4
CUTS_PREVIOUS = 8
BEGINS_ON_FINAL_OBS = 16

# The episode reservoir keeps an upper bound on the live keys in each block of this many records.
KEY_BLOCK = 256


@kernel
def find_boundaries(streams: Array, owners: Array, obs: Array, after: Array, events: Array) -> None:
    """Complete `events` from the digests of `obs` and `next_obs`, which may be empty."""
    for i in range(len(events)):
        stream = streams[owners[i]]
        continues = len(obs) == 0 or obs[i] == stream.digest
        if stream.ended != r.OPEN:
            events[i] |= BEGINS
            if len(obs) and continues and stream.ended != r.CUT:
                events[i] |= BEGINS_ON_FINAL_OBS
        elif not continues:
            events[i] |= BEGINS | CUTS_PREVIOUS
        stream.ended = events[i] & ENDING
        stream.awaits_reset = stream.ended != r.OPEN
        if len(after):
            stream.digest = after[i]


@kernel
def cut_episode(tables: Any, owner: int) -> None:
    steps, step_marks, episodes, episode_marks, streams, _, _, _, _, counters = tables[:10]
    stream = streams[owner]
    record = find(episodes, counters[r.EPISODES], stream.episode)
    episodes[record].ended = r.CUT
    episode_marks[record] = 1
    if stream.last >= 0 and not stream.gap:
        steps[stream.last].flags |= r.LAST
        step_marks[stream.last] = 1


@kernel
def _unlink(tables: Any, at: int, shift: int) -> None:
    steps, step_marks, episodes, episode_marks, streams, stream_marks = tables[:6]
    segments, segment_marks, _, counters, removed = tables[6:11]
    step = steps[at]
    step.flags &= ~r.LIVE
    step_marks[at] = 1
    record = find(episodes, counters[r.EPISODES], step.episode)
    episode = episodes[record]
    episode.live -= 1
    if episode.first == at:
        episode.first = step.after if episode.live else -1
    episode_marks[record] = 1
    if step.before >= 0:
        steps[step.before].after = step.after
        steps[step.before].flags |= r.GAP_AFTER
        step_marks[step.before] = 1
    if step.after >= 0:
        steps[step.after].before = step.before
        steps[step.after].flags |= r.GAP_BEFORE
        step_marks[step.after] = 1
    else:
        streams[episode.stream].last = step.before
        streams[episode.stream].gap = 1
        stream_marks[episode.stream] = 1
    if step.row < TAIL:
        segments[step.row >> shift] -= 1
        segment_marks[step.row >> shift] = 1
    counters[r.LIVE_STEPS] -= 1
    counters[r.LIVE_EPISODES] -= episode.live == 0
    while counters[r.HEAD] < counters[r.END] and not steps[counters[r.HEAD]].flags & r.LIVE:
        counters[r.HEAD] += 1
    removed[0] += 1
    if removed[0] < len(removed):
        removed[removed[0]] = at


@kernel
def _evict(tables: Any, at: int, shift: int) -> None:
    uses, counters = tables[8], tables[9]
    counters[r.EVICTED] += 1
    counters[r.USES_AT_EVICTION] += uses[at]
    _unlink(tables, at, shift)


@kernel
def remove(tables: Any, positions: Array, shift: int, by_hand: bool) -> int:
    """Remove those of the positions that are live, and say how many were."""
    steps, counters = tables[0], tables[9]
    before = counters[r.LIVE_STEPS]
    for at in positions:
        if at >= 0 and steps[at].flags & r.LIVE:
            if by_hand:
                counters[r.DELETED] += 1
                _unlink(tables, at, shift)
            else:
                _evict(tables, at, shift)
    return before - counters[r.LIVE_STEPS]


@kernel
def _largest_key(episodes: Array, count: int, bounds: Array) -> int:
    """Search the block with the highest bound, lowering it, until a bound proves exact."""
    while True:
        block = 0
        for other in range((count + KEY_BLOCK - 1) // KEY_BLOCK):
            block = other if bounds[other] > bounds[block] else block
        largest, key = 0, -1
        for record in range(block * KEY_BLOCK, min((block + 1) * KEY_BLOCK, count)):
            if episodes[record].live and episodes[record].key > key:
                largest, key = record, episodes[record].key
        if key == bounds[block]:
            return largest
        bounds[block] = key


@kernel
def _evict_episode(tables: Any, shift: int) -> None:
    """Evict the episode with the largest key, and turn away larger keys from now on."""
    _, _, episodes, _, streams, stream_marks, _, _, _, counters = tables[:10]
    episode = episodes[_largest_key(episodes, counters[r.EPISODES], tables[11])]
    while episode.live:
        _evict(tables, episode.first, shift)
    # An episode too long to fit by itself must not shut out all that follow it.
    counters[r.THRESHOLD] = episode.key if counters[r.LIVE_STEPS] else r.NO_THRESHOLD
    if streams[episode.stream].episode == episode.id:
        streams[episode.stream].turned_away = 1
        stream_marks[episode.stream] = 1


@kernel
def evict_down_to(tables: Any, generator: Array, rule: int, capacity: int, shift: int) -> None:
    steps, counters = tables[0], tables[9]
    while counters[r.LIVE_STEPS] > capacity:
        at = counters[r.HEAD]
        if rule == r.EPISODE_RESERVOIR:
            _evict_episode(tables, shift)
            continue
        if rule == r.STEP_RESERVOIR:
            at += next_below(generator, counters[r.END] - at)
        if steps[at].flags & r.LIVE:
            _evict(tables, at, shift)


@kernel
def _begin_episode(tables: Any, generator: Array, rule: int, owner: int) -> None:
    _, _, episodes, _, streams, _, _, _, _, counters = tables[:10]
    episode = episodes[counters[r.EPISODES]]
    episode.id = counters[r.NEXT_EPISODE]
    episode.key = next_below(generator, 2**53) if rule == r.EPISODE_RESERVOIR else 0
    episode.length, episode.live, episode.first, episode.stream = 0, 0, -1, owner
    streams[owner].episode = episode.id
    streams[owner].turned_away = episode.key >= counters[r.THRESHOLD]
    counters[r.EPISODES] += 1
    counters[r.NEXT_EPISODE] += 1


@kernel
def _link(tables: Any, record: int, row: int, event: int) -> None:
    steps, step_marks, episodes, _, streams, _, _, _, uses, counters = tables[:10]
    at, episode = counters[r.END], episodes[record]
    step, stream = steps[at], streams[episode.stream]
    step.id, step.row, step.episode = counters[r.NEXT_ID], row, episode.id
    step.before, step.after = stream.last, -1
    step.flags = r.LIVE | r.GAP_BEFORE * stream.gap | r.FIRST * (event & BEGINS != 0)
    step.flags |= r.LAST * (event & ENDING != r.OPEN) | r.TERMINAL * (
        event & ENDING == r.TERMINATED
    )
    uses[at] = 0
    if stream.last >= 0:
        steps[stream.last].after = at
        step_marks[stream.last] = 1
    stream.last, stream.gap = at, 0
    if episode.live == 0:
        episode.first = at
        tables[11][record // KEY_BLOCK] = max(tables[11][record // KEY_BLOCK], episode.key)
        counters[r.LIVE_EPISODES] += 1
    episode.live += 1
    for counter in (r.END, r.NEXT_ID, r.LIVE_STEPS, r.ADDED):
        counters[counter] += 1


@kernel
def place(
    tables: Any,
    generator: Array,
    rule: int,
    capacity: int,
    shift: int,
    owners: Array,
    events: Array,
    slot: int,
    ids: Array,
) -> int:
    """Offer steps that lie in the tail from `slot` on. Stops at the limit; returns how many."""
    steps, step_marks, episodes, episode_marks, streams, stream_marks, _, _, _, counters = tables[
        :10
    ]
    for i in range(len(events)):
        if counters[r.END] == counters[r.LIMIT]:
            return i
        stream = streams[owners[i]]
        stream_marks[owners[i]] = 1
        if events[i] & CUTS_PREVIOUS:
            cut_episode(tables, owners[i])
        if events[i] & BEGINS:
            _begin_episode(tables, generator, rule, owners[i])
        record = find(episodes, counters[r.EPISODES], stream.episode)
        episodes[record].length += 1
        episodes[record].ended = events[i] & ENDING
        episode_marks[record] = 1
        counters[r.OFFERED] += 1
        admit = not stream.turned_away
        if rule == r.STEP_RESERVOIR and counters[r.LIVE_STEPS] >= capacity:
            admit = next_below(generator, counters[r.OFFERED]) < capacity
            evict_down_to(tables, generator, rule, capacity - admit, shift)
        ids[i] = counters[r.NEXT_ID] if admit else -1
        if admit:
            _link(tables, record, TAIL + slot + i, events[i])
            if counters[r.LIVE_STEPS] > capacity:
                evict_down_to(tables, generator, rule, capacity, shift)
        else:
            stream.gap = 1
            if stream.last >= 0:
                steps[stream.last].flags |= r.GAP_AFTER
                step_marks[stream.last] = 1
    return len(events)


@kernel
def relocate(tables: Any, positions: Array, rows: Array, shift: int) -> None:
    """Point steps at their rows in a new segment."""
    steps, step_marks, _, _, _, _, segments, segment_marks = tables[:8]
    for i in range(len(positions)):
        if positions[i] >= 0:
            step = steps[positions[i]]
            if step.row < TAIL:
                segments[step.row >> shift] -= 1
                segment_marks[step.row >> shift] = 1
            step.row = rows[i]
            segments[step.row >> shift] += 1
            segment_marks[step.row >> shift] = 1
            step_marks[positions[i]] = 1


@kernel
def renumber(links: Array, kept_so_far: Array) -> None:
    """A dead record's stale link may lead anywhere."""
    for i in range(len(links)):
        links[i] = kept_so_far[links[i]] - 1 if 0 <= links[i] < len(kept_so_far) else -1
