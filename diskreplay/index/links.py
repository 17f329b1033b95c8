"""Kernels that add steps to the index and remove them.

Every changed record is marked dirty, and every removed position is noted. Every record that they
touch must be loaded first.
"""

from typing import NamedTuple

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.lookup import find
from diskreplay.index.marks import mark
from diskreplay.native.intrinsics import kernel, memcpy, prefetch
from diskreplay.native.rng import next_below
from diskreplay.storage.tail import TAIL

# An arriving step's `event` is how it ends its episode, plus any of these.
ENDING = 3
BEGINS = 4
CUTS_PREVIOUS = 8
BEGINS_ON_FINAL_OBS = 16
# A caller may also ask for its stream to be cut just before or just after it.
CUT_BEFORE = 32
CUT_AFTER = 64

# The episode reservoir keeps an upper bound on the live keys in each block of this many records.
KEY_BLOCK = 256


class Tables(NamedTuple):
    """The index as kernels take it.

    Attributes:
        removed: a count of the positions removed, and then as many of them as fit.
        key_bounds: one for each `KEY_BLOCK` episodes, or none without that reservoir.
        shift: log2 of the rows in a segment.
        fences, page_shift, episodes_start: for finding an episode by its id.
    """

    steps: Array
    step_marks: Array
    episodes: Array
    episode_marks: Array
    streams: Array
    stream_marks: Array
    segments: Array
    segment_marks: Array
    uses: Array
    counters: Array
    removed: Array
    key_bounds: Array
    shift: int
    fences: Array
    page_shift: int
    episodes_start: int


@kernel
def _record_of(tables: Tables, episode_id: int) -> int:
    start, count = tables.episodes_start, tables.counters[r.EPISODES]
    record = find(tables.episodes, tables.fences, tables.page_shift, start, count, episode_id)
    return max(record, start)  # Only a forged page can lack it.


@kernel
def _find_boundary(
    streams: Array, owner: int, obs: Array, after: Array, events: Array, i: int
) -> None:
    stream = streams[owner]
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
def find_boundaries(streams: Array, owners: Array, obs: Array, after: Array, events: Array) -> None:
    """Complete `events` from the digests of `obs` and `next_obs`, which may be empty."""
    for i in range(len(events)):
        _find_boundary(streams, owners[i], obs, after, events, i)


@kernel
def cut_episode(tables: Tables, owner: int) -> None:
    stream = tables.streams[owner]
    record = _record_of(tables, stream.episode)
    tables.episodes[record].ended = r.CUT
    mark(tables.episode_marks, record)
    if stream.last >= 0 and not stream.gap:
        tables.steps[stream.last].flags |= r.LAST
        mark(tables.step_marks, stream.last)


@kernel
def _cut_stream(tables: Tables, owner: int) -> None:
    if tables.streams[owner].ended == r.OPEN:
        cut_episode(tables, owner)
        tables.streams[owner].ended = r.CUT
    mark(tables.stream_marks, owner)


@kernel
def cut_streams(tables: Tables, owners: Array) -> None:
    for owner in owners:
        _cut_stream(tables, owner)


@kernel
def note_resets(streams: Array, marks: Array, owners: Array) -> None:
    for owner in owners:
        streams[owner].awaits_reset = r.NO
        mark(marks, owner)


@kernel
def set_edges(tables: Tables, records: Array, firsts: Array, lasts: Array, lengths: Array) -> None:
    """Have some episodes begin at a step, and be cut after another, unless that is -1."""
    for i in range(len(records)):
        tables.steps[firsts[i]].flags |= r.FIRST
        mark(tables.step_marks, firsts[i])
        tables.episodes[records[i]].length = lengths[i]
        mark(tables.episode_marks, records[i])
        if lasts[i] >= 0:
            tables.steps[lasts[i]].flags |= r.LAST
            mark(tables.step_marks, lasts[i])
            tables.episodes[records[i]].ended = r.CUT


@kernel
def _unlink(tables: Tables, at: int) -> None:
    steps, counters = tables.steps, tables.counters
    step = steps[at]
    step.flags &= ~r.LIVE
    mark(tables.step_marks, at)
    record = _record_of(tables, step.episode)
    episode = tables.episodes[record]
    episode.live -= 1
    if episode.first == at:
        episode.first = step.after if episode.live else -1
    mark(tables.episode_marks, record)
    if step.before >= 0:
        steps[step.before].after = step.after
        steps[step.before].flags |= r.GAP_AFTER
        mark(tables.step_marks, step.before)
    if step.after >= 0:
        steps[step.after].before = step.before
        steps[step.after].flags |= r.GAP_BEFORE
        mark(tables.step_marks, step.after)
    else:
        tables.streams[episode.stream].last = step.before
        tables.streams[episode.stream].gap = 1
        mark(tables.stream_marks, episode.stream)
    if step.row < TAIL:
        tables.segments[step.row >> tables.shift] -= 1
        mark(tables.segment_marks, step.row >> tables.shift)
    counters[r.LIVE_STEPS] -= 1
    counters[r.LIVE_EPISODES] -= episode.live == 0
    while counters[r.HEAD] < counters[r.END] and not steps[counters[r.HEAD]].flags & r.LIVE:
        counters[r.HEAD] += 1
    tables.removed[0] += 1
    if tables.removed[0] < len(tables.removed):
        tables.removed[tables.removed[0]] = at


@kernel
def _evict(tables: Tables, at: int) -> None:
    tables.counters[r.EVICTED] += 1
    tables.counters[r.USES_AT_EVICTION] += tables.uses[at]
    _unlink(tables, at)


@kernel
def remove(tables: Tables, positions: Array, by_hand: bool) -> tuple[int, int]:
    """Remove those of the positions that are live. Returns how many were, and their uses."""
    count = uses = 0
    for at in positions:
        if at >= 0 and tables.steps[at].flags & r.LIVE:
            count, uses = count + 1, uses + tables.uses[at]
            if by_hand:
                tables.counters[r.DELETED] += 1
                _unlink(tables, at)
            else:
                _evict(tables, at)
    return count, uses


@kernel
def _largest_key(episodes: Array, start: int, count: int, bounds: Array) -> int:
    """Search the block with the highest bound, lowering it, until a bound proves exact."""
    while True:
        block = start // KEY_BLOCK
        for other in range(block, (count + KEY_BLOCK - 1) // KEY_BLOCK):
            block = other if bounds[other] > bounds[block] else block
        largest, key = 0, -1
        for record in range(max(block * KEY_BLOCK, start), min((block + 1) * KEY_BLOCK, count)):
            if episodes[record].live and episodes[record].key > key:
                largest, key = record, episodes[record].key
        if key == bounds[block]:
            return largest
        bounds[block] = key


@kernel
def _evict_episode(tables: Tables) -> None:
    """Evict the episode with the largest key, and turn away larger keys from now on."""
    counters = tables.counters
    episode = tables.episodes[
        _largest_key(
            tables.episodes, tables.episodes_start, counters[r.EPISODES], tables.key_bounds
        )
    ]
    while episode.live:
        _evict(tables, episode.first)
    # An episode too long to fit by itself must not shut out all that follow it.
    counters[r.THRESHOLD] = episode.key if counters[r.LIVE_STEPS] else r.NO_THRESHOLD
    if tables.streams[episode.stream].episode == episode.id:
        tables.streams[episode.stream].turned_away = 1
        mark(tables.stream_marks, episode.stream)


@kernel
def evict_down_to(tables: Tables, generator: Array, rule: int, capacity: int) -> None:
    counters = tables.counters
    while counters[r.LIVE_STEPS] > capacity:
        at = counters[r.HEAD]
        if rule == r.EPISODE_RESERVOIR:
            _evict_episode(tables)
            continue
        if rule == r.STEP_RESERVOIR:
            at += next_below(generator, counters[r.END] - at)
        if at < counters[r.END] and tables.steps[at].flags & r.LIVE:
            _evict(tables, at)
        elif rule == r.FIFO:  # Only a forged page can have no live step at the head.
            return


@kernel
def _begin_episode(tables: Tables, generator: Array, rule: int, owner: int) -> None:
    counters = tables.counters
    episode = tables.episodes[counters[r.EPISODES]]
    episode.id = counters[r.NEXT_EPISODE]
    episode.key = next_below(generator, 2**53) if rule == r.EPISODE_RESERVOIR else 0
    episode.length, episode.live, episode.first, episode.stream = 0, 0, -1, owner
    tables.streams[owner].episode = episode.id
    tables.streams[owner].turned_away = episode.key >= counters[r.THRESHOLD]
    counters[r.EPISODES] += 1
    counters[r.NEXT_EPISODE] += 1


@kernel
def _link(tables: Tables, record: int, row: int, event: int) -> None:
    counters = tables.counters
    at, episode = counters[r.END], tables.episodes[record]
    step, stream = tables.steps[at], tables.streams[episode.stream]
    step.id, step.row, step.episode = counters[r.NEXT_ID], row, episode.id
    step.before, step.after = stream.last, -1
    step.flags = r.LIVE | r.GAP_BEFORE * stream.gap | r.FIRST * (event & BEGINS != 0)
    step.flags |= r.LAST * (event & ENDING != r.OPEN) | r.TERMINAL * (
        event & ENDING == r.TERMINATED
    )
    tables.uses[at] = 0
    if stream.last >= 0:
        tables.steps[stream.last].after = at
        mark(tables.step_marks, stream.last)
    stream.last, stream.gap = at, 0
    if episode.live == 0:
        episode.first = at
        if len(tables.key_bounds):
            block = record // KEY_BLOCK
            tables.key_bounds[block] = max(tables.key_bounds[block], episode.key)
        counters[r.LIVE_EPISODES] += 1
    episode.live += 1
    for counter in (r.END, r.NEXT_ID, r.LIVE_STEPS, r.ADDED):
        counters[counter] += 1


@kernel
def place(
    tables: Tables,
    generator: Array,
    rule: int,
    capacity: int,
    owners: Array,
    events: Array,
    obs: Array,
    after: Array,
    slot: int,
    ids: Array,
) -> int:
    """Offer steps that lie in the tail from `slot` on. Stops at the limit; returns how many."""
    episodes, counters = tables.episodes, tables.counters
    for i in range(len(events)):
        if counters[r.END] == counters[r.LIMIT]:
            return i
        stream = tables.streams[owners[i]]
        mark(tables.stream_marks, owners[i])
        if events[i] & CUT_BEFORE:
            _cut_stream(tables, owners[i])
        _find_boundary(tables.streams, owners[i], obs, after, events, i)
        if events[i] & CUTS_PREVIOUS:
            cut_episode(tables, owners[i])
        if events[i] & BEGINS:
            _begin_episode(tables, generator, rule, owners[i])
        record = _record_of(tables, stream.episode)
        episodes[record].length += 1
        episodes[record].ended = events[i] & ENDING
        mark(tables.episode_marks, record)
        counters[r.OFFERED] += 1
        admit = not stream.turned_away
        if rule == r.STEP_RESERVOIR and counters[r.LIVE_STEPS] >= capacity:
            admit = next_below(generator, counters[r.OFFERED]) < capacity
            evict_down_to(tables, generator, rule, capacity - admit)
        ids[i] = counters[r.NEXT_ID] if admit else -1
        if admit:
            _link(tables, record, TAIL + slot + i, events[i])
            if counters[r.LIVE_STEPS] > capacity:
                evict_down_to(tables, generator, rule, capacity)
        else:
            stream.gap = 1
            if stream.last >= 0:
                tables.steps[stream.last].flags |= r.GAP_AFTER
                mark(tables.step_marks, stream.last)
        if events[i] & CUT_AFTER:
            _cut_stream(tables, owners[i])
    return len(events)


@kernel
def copy_admitted(target: int, source: int, size: int, ids: Array) -> None:
    """Copy the values of the offered steps that got an id, end to end."""
    for i in range(len(ids)):
        if ids[i] >= 0:
            memcpy(target, source + i * size, size)
            target += size


@kernel
def relocate(tables: Tables, positions: Array, rows: Array) -> None:
    """Point steps at their rows in a new segment."""
    for i in range(len(positions)):
        if positions[i] >= 0:
            step = tables.steps[positions[i]]
            if step.row < TAIL:
                tables.segments[step.row >> tables.shift] -= 1
                mark(tables.segment_marks, step.row >> tables.shift)
            step.row = rows[i]
            tables.segments[step.row >> tables.shift] += 1
            mark(tables.segment_marks, step.row >> tables.shift)
            mark(tables.step_marks, positions[i])


@kernel
def renumber(links: Array, start: int, kept_so_far: Array) -> None:
    """A dead record's stale link may lead anywhere."""
    for i in range(len(links)):
        at = links[i] - start
        links[i] = kept_so_far[at] - 1 if 0 <= at < len(kept_so_far) else -1


@kernel
def count_uses(uses: Array, marks: Array, positions: Array) -> int:
    for at in positions:
        prefetch(uses.ctypes.data + 4 * at)
    count = 0
    for at in positions:
        if at >= 0:
            uses[at] += uses[at] < 0xFFFFFFFF
            mark(marks, at)
            count += 1
    return count
