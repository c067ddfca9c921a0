"""Taking the password out of a database's URL, and making a file's path absolute."""

import os
import re
from urllib.parse import unquote

#: The password ends at the last "@", since people do not escape one that is part of it. A port is no password.
_WITH_PASSWORD = re.compile(
    r"(?P<user>[^:/]+://[^:/]*):(?!\d+/[^@]*\?)(?P<password>.*)(?P<host>@[^@]*)", re.DOTALL
)
_FILE = re.compile(r"(?P<scheme>(?:sqlite|duckdb)[^:/]*:///|(?!.*://))(?P<path>[^?]+)(?:\?.*)?", re.DOTALL)


def split_password(url: str) -> tuple[str, str | None]:
    if match := _WITH_PASSWORD.fullmatch(url):
        return match["user"] + match["host"], unquote(match["password"])
    return url, None


def with_password(url: str, stand_in: str) -> str:
    """Put `stand_in` in the place of the URL's password, if it has one."""
    match = _WITH_PASSWORD.fullmatch(url)
    return f"{match['user']}:{stand_in}{match['host']}" if match else url


def file_of(url: str) -> str | None:
    """The path, if `url` is one or names a SQLite or DuckDB file."""
    match = _FILE.fullmatch(url)
    return match["path"] if match else None


def anchored(url: str, folder: str = "") -> str:
    """Make the path of a database that is a file absolute. A relative one starts at `folder`."""
    if not (match := _FILE.fullmatch(url)):
        return url
    return match["scheme"] + os.path.abspath(os.path.join(folder, os.path.expanduser(match["path"])))
