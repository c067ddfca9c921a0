"""Answers a request with the profile. It runs in a process of its own."""

from __future__ import annotations

import signal
import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

from .formats import delimited, excel, parquet, records, sqlite
from .host_files import HostFiles, NotCopied
from .loading import load
from .sources import sources_in
from .summary import Group, describe, joins
from .tables import Source, Table, Unreadable

FORMATS: dict[str, Any] = {
    "delimited": delimited,
    "excel": excel,
    "parquet": parquet,
    "records": records,
    "sqlite": sqlite,
}
#: The bytes that are read of all the files together, and the fewest that are read of one.
BUDGET, MIN_BUDGET = 1024**2, 48 * 1024
MAX_READ_ALIKE = 12
MAX_GROUPS = 40


class OutOfTime(BaseException):
    """It is no `Exception`, so that no library catches it."""


class Profiler:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._shows_values = request, request["shows_values"]
        self._host = HostFiles(**request["host_files"]) if request["host_files"] else None
        self._groups: dict[Any, Group] = {}
        self._problems: list[dict[str, str]] = []
        self._members: list[Source] = []
        self._alike: dict[Any, list[Source]] = defaultdict(list)
        self._done: set[str] = set()

    def read(self) -> None:
        for path in self._request["paths"]:
            try:
                self._list(path)
            except Exception as error:
                self._report(path, path, "", error)
        # One file of each kind comes first, in case the time runs out.
        queue = [each[n] for n in range(MAX_READ_ALIKE) for each in self._alike.values() if n < len(each)]
        for source in queue:
            if len(self._groups) < MAX_GROUPS:
                self._read(source, max(BUDGET // len(queue), MIN_BUDGET))
                self._done.add(source.name)

    def stop(self, *_: object) -> None:
        """Handle the timer's signal. It is ignored until the first table has been read, or a file has failed."""
        if self._groups or self._done:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise OutOfTime

    def _list(self, path: str) -> None:
        for source in sources_in(path, self._request["encodings"].get(path), self._host):
            if source is None:
                raise Unreadable("only the first members of this archive were listed")
            if source.name != path:
                self._members.append(source)
            if kind := self._request["formats"].get(source.suffix):
                is_cheap = kind == "delimited" and not source.opener.startswith("tarfile")
                self._alike[
                    delimited.signature(source) if is_cheap else (kind, source.name.translate(_NO_DIGITS))
                ].append(source)

    def _read(self, source: Source, budget: int) -> None:
        module = FORMATS[self._request["formats"][source.suffix]]
        try:
            for table in module.tables(source, budget, self._shows_values):
                if isinstance(table, Table):
                    self._add(source, table)
                else:
                    self._report(source.path, source.name, *table)
        except Exception as error:
            self._report(source.path, source.name, "", error)
        except OutOfTime:
            self._done.add(source.name)
            self._report(
                source.path,
                source.name,
                "",
                Unreadable("the time for profiling ran out before all of it was read"),
            )
            raise

    def _add(self, source: Source, table: Table) -> None:
        try:
            if source.is_on_host and not table.stand_ins:  # the load line would open it by its path
                if not source.opener:
                    raise NotCopied
                table.sample, table.stand_ins = source.open().read(), {source.code: "io.BytesIO(sample)"}
            loaded = load(table, self._shows_values)
        except Exception as error:
            self._report(source.path, source.name, table.part, error)
            return
        line = loaded.line.replace(source.code, "")
        self._groups.setdefault((line, *loaded.frame.columns), Group()).members.append(
            (source, table, loaded)
        )

    def _report(self, path: str, name: str, part: str, error: Exception) -> None:
        """A library's message can quote the file, so only the error's type is given."""
        if isinstance(error, ImportError):
            reason = "the library that reads it is not installed"
        else:
            reason = (
                str(error) if isinstance(error, Unreadable) else f"reading it raised {type(error).__name__}"
            )
        self._problems.append({"path": path, "name": name, "part": part, "reason": reason})

    def result(self) -> dict[str, Any]:
        groups = list(self._groups.values())
        group_of = {source.name: group for group in groups for source, _, _ in group.members}
        for key, sources in self._alike.items():
            read = [group_of.get(source.name) for source in sources if source.name in self._done]
            is_uniform = isinstance(key, bytes) and read and all(group is read[0] for group in read)
            if is_uniform and read[0] and "skiprows" not in read[0].members[0][1].options:
                read[0].unread += [source for source in sources if source.name not in self._done]
        covered = {*group_of, *(source.name for group in groups for source in group.unread)}
        for source in (source for sources in self._alike.values() for source in sources):
            if source.name not in covered and source.name not in self._done:
                reason = Unreadable("profiling reached its limit of time or of files")
                self._report(source.path, source.name, "", reason)
        tables, links = [], []
        for group in groups:
            try:
                tables.append(describe(group, self._shows_values))
            except Exception as error:
                for source, table, _ in group.members:
                    self._report(source.path, source.name, table.part, error)
        with suppress(Exception):
            links = list(joins(groups)) if len(groups) > 1 else []
        members = [source.name for source in self._members if source.name not in covered]
        return {"tables": tables, "problems": self._problems, "joins": links, "other_members": members}


_NO_DIGITS = str.maketrans("", "", "0123456789")


def profile(request: dict[str, Any]) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    profiler = Profiler(request)
    # The timer starts after pandas is imported, and counts processor time, which depends less on the machine's load.
    signal.signal(signal.SIGPROF, profiler.stop)
    try:
        with suppress(OutOfTime):
            signal.setitimer(signal.ITIMER_PROF, request["seconds"], 0.01)
            try:
                profiler.read()
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    except NotCopied:
        return {"needs_copies": True}
    return profiler.result()
