"""What is done to one robot's values on their way into a mixture's batch, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.cotraining.forms import Form, width_of
from diskreplay.cotraining.measurement import Report, measured
from diskreplay.cotraining.robot import Robot
from diskreplay.cotraining.scales import Scale
from diskreplay.errors import UsageError

Columns = dict[str, Array]

_NO_SHIFT = np.zeros(1, np.int64)


class Recipe:
    """`forms` and `offsets` are the mixture's, and `shifts` the offsets in the robot's steps."""

    def __init__(
        self, robot: Robot, forms: Mapping[str, Form], offsets: Columns, fps: float | None
    ) -> None:
        self.robot, self.forms, self.scales = robot, forms, dict[str, Scale]()
        self.shifts = {name: robot.shifts(each, fps) for name, each in offsets.items()}
        for name, reference in robot.relative.items():
            if name not in forms:
                raise UsageError(f"relative names {name!r}, which is not among the fields")
            if reference.name in robot.relative:
                raise UsageError(f"field {reference.name!r} is relative, so no other can be to it")
        self._references = {each.name for each in robot.relative.values()}
        wanted = dict.fromkeys([*forms, *sorted(self._references)])
        self._names = [name for name in wanted if name in robot.fields]

    def measure(self) -> dict[str, Report]:
        shifts = {name: self.shifts.get(name, _NO_SHIFT) for name in self._normalised()}
        return measured(self.robot, shifts)

    def normalise_by(self, statistics: Mapping[str, Any], method: str) -> None:
        self.scales = {
            name: Scale.of(name, statistics.get(name), method, width_of(self.robot.fields[name]))
            for name in self._normalised()
        }

    def rows(self, source: Any, steps: Any) -> tuple[Columns, Columns]:
        """The fields of some drawn steps, and for those with offsets, which entries are real."""
        distinct = {name: self._distinct_shifts(name) for name in self._names}
        windows, count = self.robot.read(source, steps, distinct), len(steps.ids)
        now = {n: windows[n].values[:, distinct[n].searchsorted(0)] for n in self._references}
        columns, valid = self._absent(count), {}
        for name in self.forms.keys() & windows.keys():
            values = self._converted(name, windows[name].values, now)
            places = distinct[name].searchsorted(self.shifts.get(name, 0))
            columns[name] = values[:, places]
            if name in self.shifts:
                valid[name] = windows[name].valid[:, places]
        for name in self.forms:
            if self.forms[name].kind == "text" and self.robot.gives_task(name):
                columns[name] = self.robot.tasks(source, name, columns[name], steps.episode_ids)
        lacking = {name: np.zeros((count, len(each)), bool) for name, each in self.shifts.items()}
        return columns | self._presence(columns, (count,)), lacking | valid

    def prepared(self, given: Mapping[str, Any]) -> tuple[Columns, tuple[int, ...]]:
        """Some of the robot's fields as `rows` gives them, and the dimensions before a step's."""
        stored = self.robot.stored
        # The mixture's name serves too, unless the robot has another field of that name.
        keys = {
            name: stored[name] if stored[name] in given or name in stored.values() else name
            for name in self._names
        }
        keys = {name: key for name, key in keys.items() if key in given}
        if not keys:
            known = ", ".join(stored[name] for name in self._names)
            raise UsageError(f"the observation has none of the fields {known}")
        values = {name: self._checked(name, given[key]) for name, key in keys.items()}
        leads = {name: self._lead(name, each) for name, each in values.items()}
        # A single text says nothing of the batch's size.
        lead = self._batch_shape({n: leads[n] for n in leads if values[n].dtype != object} or leads)
        columns = self._absent(*lead)
        for name, each in values.items():
            now = {}
            if (pair := self.robot.relative.get(name)) and pair.name in values:
                now[pair.name] = self._now(name, leads[name], values[pair.name], leads[pair.name])
            columns[name] = self._converted(name, each, now)
        if "task" in columns and "task" not in stored and "task" in given:
            columns["task"] = np.array(given["task"], object)
        for name in (n for n in self.forms if n in columns and self.forms[n].kind == "text"):
            if not columns[name].ndim:  # One instruction holds for the whole batch.
                columns[name] = np.full(lead, columns[name], object)
        return columns | self._presence(columns, lead), lead

    def restored(self, name: str, values: Array, reference: Array | None) -> Array:
        if name not in self._names or not self._is_vector(name):
            raise UsageError(f"{name!r} is not one of its vectors in this mixture")
        result = self._unscaled(name, values)
        if pair := self.robot.relative.get(name):
            if reference is None:
                raise UsageError(
                    f"field {name!r} is relative, so restore needs the prepared {pair.name!r}"
                )
            reference = self._unscaled(pair.name, reference)
            now = self._now(name, result.shape[:-1], reference, reference.shape[:-1])
            result = np.where(pair.mask, result + _spread(pair.name, now, result), result)
        field = self.robot.fields[name]
        return _nearest(result, field.dtype).reshape(*result.shape[:-1], *field.shape)

    def _batch_shape(self, leads: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        shortest = min(leads.values(), key=len)
        are_chunks = all(
            name in self.shifts and lead[-1:] == self.shifts[name].shape
            for name, lead in leads.items()
        )
        return shortest[:-1] if are_chunks else shortest

    def _now(
        self, name: str, lead: tuple[int, ...], reference: Array, its_lead: tuple[int, ...]
    ) -> Array:
        """What field `name` is relative to, at the drawn step, though it comes with its offsets."""
        other, is_chunk = self.robot.relative[name].name, name in self.shifts
        shifts = self.shifts.get(other)
        if shifts is None or its_lead[-1:] != shifts.shape or len(its_lead) + is_chunk <= len(lead):
            return reference
        if is_chunk and its_lead == lead and lead[-1:] != self.shifts[name].shape:
            raise UsageError(
                f"the {len(shifts)} rows of {other!r} may be a batch or its offsets; give whole "
                f"chunks of {name!r}"
            )
        if 0 not in shifts:
            raise UsageError(
                f"the offsets of {other!r} lack 0, so give its value at the drawn step"
            )
        return reference.take(shifts.tolist().index(0), axis=len(its_lead) - 1)

    def _is_vector(self, name: str) -> bool:
        return name in self._references or self.forms[name].kind == "vector"

    def _normalised(self) -> list[str]:
        fields = self.robot.fields
        floats = (n for n in self._names if fields[n].dtype.kind == "f" and width_of(fields[n]))
        return [name for name in floats if self._is_vector(name)]

    def _distinct_shifts(self, name: str) -> Array:
        """Each step is read and converted once, though a slow robot's may come several times."""
        shifts = self.shifts.get(name, _NO_SHIFT)
        return np.unique(np.append(shifts, 0) if name in self._references else shifts)

    def _absent(self, *lead: int) -> Columns:
        return {
            name: form.blank(*lead, *(self.shifts[name].shape if name in self.shifts else ()))
            for name, form in self.forms.items()
            if name not in self.robot.fields
        }

    def _presence(self, columns: Columns, lead: tuple[int, ...]) -> Columns:
        result = {}
        for name in (name for name in self.forms if name in columns):
            present = self.forms[name].presence(self.robot.fields.get(name), *lead)
            if self.forms[name].kind == "text":  # A tag may stand in for a field.
                present = present | (columns[name].reshape(*lead, -1) != "").any(axis=-1)
            result[f"present/{name}"] = present
        return result

    def _converted(self, name: str, values: Array, now: Columns) -> Array:
        field = self.robot.fields[name]
        if self._is_vector(name):
            values = self._flat(name, values)
            if pair := self.robot.relative.get(name):
                if pair.name not in now:
                    raise UsageError(
                        f"field {name!r} is relative to {pair.name!r}, which is missing"
                    )
                reference = _spread(pair.name, self._flat(pair.name, now[pair.name]), values)
                values = np.where(pair.mask, values - reference, values)
            values = self.scales[name].applied(values) if name in self.scales else values
        return self.forms[name].fitted(values, field) if name in self.forms else values

    def _lead(self, name: str, values: Array) -> tuple[int, ...]:
        return values.shape[: values.ndim - len(self.robot.fields[name].shape)]

    def _flat(self, name: str, values: Array) -> Array:
        shape = *self._lead(name, values), width_of(self.robot.fields[name])
        return values.reshape(shape).astype(np.float64)

    def _checked(self, name: str, given: Any) -> Array:
        field = self.robot.fields[name]
        is_text = name in self.forms and self.forms[name].kind == "text"
        values = (
            np.array(given, object) if is_text else checks.numbers(name, given, "biuf", "numbers")
        )
        is_camera = name in self.forms and self.forms[name].kind == "camera"
        if values.shape[len(self._lead(name, values)) :] != field.shape or (
            is_camera and values.dtype != np.uint8
        ):
            raise UsageError(
                f"field {name!r} was recorded as {field.dtype} of shape {field.shape}, not as "
                f"{values.dtype} of shape {values.shape}"
            )
        return values if is_text or self._is_vector(name) else values.astype(field.dtype)

    def _unscaled(self, name: str, values: Array) -> Array:
        width = width_of(self.robot.fields[name])
        if not values.ndim or values.shape[-1] < width:
            raise UsageError(
                f"field {name!r} needs {width} elements, not a shape of {values.shape}"
            )
        values = values[..., :width].astype(np.float64)
        return self.scales[name].undone(values) if name in self.scales else values


def _nearest(values: Array, dtype: np.dtype[Any]) -> Array:
    """A prediction just outside an integer type's range must not wrap to its other end."""
    if dtype.kind == "f":
        return values.astype(dtype)
    if dtype.kind == "b":
        return values > 0.5
    limits = np.iinfo(dtype)
    below_overflow = np.nextafter(float(limits.max + 1), 0)  # The cast rounds it down.
    return np.rint(values).clip(limits.min, below_overflow).astype(dtype)


def _spread(name: str, reference: Array, values: Array) -> Array:
    """One step's reference, shaped to apply to each row of that step's chunk."""
    lead = reference.shape[:-1]
    if lead != values.shape[: len(lead)] or reference.ndim > values.ndim:
        raise UsageError(
            f"{name!r} must be the value at the drawn step, one for each of the values' "
            f"{values.shape[:-1]} rows or chunks, not {lead}"
        )
    return reference.reshape(*lead, *[1] * (values.ndim - reference.ndim), -1)
