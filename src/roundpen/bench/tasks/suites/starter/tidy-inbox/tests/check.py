from pathlib import Path

EXPECTED = {
    "txt/-n.txt": "a\n",
    "txt/to do.TXT": "b\n",
    "csv/Q1 *final*.csv": "c\n",
    "gz/site.tar.gz": "d\n",
    "other/README": "e\n",
    "md/it's here.md": "f\n",
}

root = Path("/app/sorted")
found = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}
assert found == EXPECTED, found
assert not any(path.is_file() for path in Path("/app/inbox").rglob("*")), "files are left in the inbox"
