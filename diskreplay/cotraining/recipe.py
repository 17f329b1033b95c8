"""What is done to one robot's values on their way into a mixture's batch, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay import checks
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
        keys = {name: stored[name] if stored[name] in given else name for name in self._names}
        keys = {name: key for name, key in keys.items() if key in given}
        if not keys:
            known = ", ".join(stored[name] for name in self._names)
            raise UsageError(f"the observation has none of the fields {known}")
        values = {name: self._checked(name, given[key]) for name, key in keys.items()}
        leads = {name: self._lead(name, each) for name, each in values.items()}
        lead = min(leads.values(), key=len)
        if all(
            name in self.shifts and own[-1:] == self.shifts[name].shape
            for name, own in leads.items()
        ):
            lead = lead[:-1]
        columns = self._absent(*lead)
        columns |= {name: self._converted(name, each, values) for name, each in values.items()}
        if "task" in columns and "task" not in stored and "task" in given:
            columns["task"] = np.array(given["task"], object)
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
            result = (
                result
                + _spread(pair.name, self._unscaled(pair.name, reference), result) * pair.mask
            )
        field = self.robot.fields[name]
        result = result if field.dtype.kind == "f" else np.rint(result)
        return result.reshape(*result.shape[:-1], *field.shape).astype(field.dtype)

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
        field, is_text = (
            self.robot.fields[name],
            name in self.forms and self.forms[name].kind == "text",
        )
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


def _spread(name: str, reference: Array, values: Array) -> Array:
    """One step's reference, shaped to apply to each row of that step's chunk."""
    lead = reference.shape[:-1]
    if lead != values.shape[: len(lead)] or reference.ndim > values.ndim:
        raise UsageError(
            f"{name!r} must be the value at the drawn step, one for each of the values' "
            f"{values.shape[:-1]} rows or chunks, not {lead}"
        )
    return reference.reshape(*lead, *[1] * (values.ndim - reference.ndim), -1)
