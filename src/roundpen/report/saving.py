"""Putting a page or an export on disk."""

from pathlib import Path

from roundpen.core.errors import SetupError
from roundpen.runs.bundle import check_is_no_record
from roundpen.runs.writer import replace_file

PAGE = "report.html"


def destination(output: Path, name: str) -> Path:
    """The file that a user means by `output`. If that is a folder, it is `name` in it."""
    path = output.expanduser()
    path = path / name if path.is_dir() else path
    check_is_no_record(path)
    return path


def save(content: bytes, path: Path, *, is_chosen: bool) -> Path:
    """A path that the user has not chosen may be in someone else's folder, so a link there is not followed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_chosen:
            path.write_bytes(content)
        else:
            replace_file(path, content)
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"Cannot write {path}: {reason}. Name another place with --output.") from None
    return path


def save_page(page: str, folder: Path, output: Path | None, name: str = PAGE) -> Path:
    """Write a report to `output`, or else into the folder of its run or job."""
    return save(page.encode(), destination(output, name) if output else folder / name, is_chosen=bool(output))
