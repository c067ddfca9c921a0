"""A database's tables and their columns, in words."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy
from sqlalchemy.engine.reflection import ObjectKind
from sqlalchemy.exc import CompileError, OperationalError, SAWarning


@dataclass(frozen=True)
class Table:
    """`columns` has each column's type and keys, by its name. Names are spelled as a query needs them."""

    name: str
    columns: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name} {about}'.strip() for name, about in self.columns.items())})"


def reflect(engine: sqlalchemy.Engine, schemas: Sequence[str] = ()) -> list[Table]:
    """List the tables and views of the default schema, and then those of the other `schemas`. This blocks."""
    warnings.filterwarnings("ignore", "Did not recognize type", SAWarning, __name__)  # such as PostGIS's
    with engine.connect() as connection:
        inspector = sqlalchemy.inspect(connection)
        others = [
            each for each in schemas if each not in (inspector.default_schema_name, "information_schema")
        ]
        return [table for schema in (None, *others) for table in _readable_tables(schema, inspector)]


def _readable_tables(schema: str | None, inspector: sqlalchemy.Inspector) -> list[Table]:
    """One view of a table that is gone, or one table that needs an extension, must not hide all the others."""
    with suppress(OperationalError):
        return list(_tables_in(schema, inspector))
    tables: list[Table] = []
    for name in sorted([*inspector.get_table_names(schema), *inspector.get_view_names(schema)]):
        with suppress(OperationalError):
            tables += _tables_in(schema, inspector, [name])
    return tables


def _tables_in(
    schema: str | None, inspector: sqlalchemy.Inspector, names: Sequence[str] | None = None
) -> Iterator[Table]:
    quote = inspector.dialect.identifier_preparer.quote

    def spell(*parts: str | None) -> str:
        return ".".join(quote(part) for part in parts if part)

    primary_keys = inspector.get_multi_pk_constraint(schema, filter_names=names)
    foreign_keys = inspector.get_multi_foreign_keys(schema, filter_names=names)
    found = inspector.get_multi_columns(schema, filter_names=names, kind=ObjectKind.ANY)
    for table, columns in sorted(found.items()):
        about = {each["name"]: _type_name(each["type"], inspector.dialect) for each in columns}
        for name in primary_keys[table]["constrained_columns"] if table in primary_keys else ():
            about[name] += " KEY"
        for key in foreign_keys.get(table, ()):
            for name, target in zip(key["constrained_columns"], key["referred_columns"], strict=False):
                about[name] += f" -> {spell(key['referred_schema'], key['referred_table'], target)}"
        yield Table(spell(*table), {spell(name): text.strip() for name, text in about.items()})


def _type_name(kind: sqlalchemy.types.TypeEngine[Any], dialect: sqlalchemy.Dialect) -> str:
    """As the database spells it, since `str` leaves out a time zone and calls an enum text."""
    if isinstance(kind, sqlalchemy.Enum):
        return f"ENUM({', '.join(map(repr, kind.enums))})"
    with suppress(CompileError):  # it has no type, or an unknown one
        return re.sub(r" (WITHOUT TIME ZONE|COLLATE .*|CHARACTER SET .*)", "", kind.compile(dialect))
    return ""


def summarise(tables: Sequence[Table], budget: int) -> str:
    """Describe the tables in at most `budget` characters: whole while there is room, and then only by name."""
    if len(whole := "\n".join(map(str, tables))) <= budget:
        return whole or "It has no tables."
    described, named, room = [], [], budget
    for table in tables:
        if len(text := str(table)) < room - budget // 2:
            described.append(text)
            room -= len(text) + 1
        elif len(table.name) + 2 < room:
            named.append(table.name)
            room -= len(table.name) + 2
    if more := len(tables) - len(described) - len(named):
        named.append(f"and {more:,} more")
    return "\n".join([*described, f"Other tables: {', '.join(named)}."])
