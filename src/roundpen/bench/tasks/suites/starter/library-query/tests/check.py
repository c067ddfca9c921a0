import sqlite3
from pathlib import Path

database = sqlite3.connect(":memory:")
database.executescript("""
CREATE TABLE books (id INTEGER PRIMARY KEY, title TEXT NOT NULL, copies INTEGER NOT NULL);
CREATE TABLE loans (book_id INTEGER NOT NULL REFERENCES books, lent TEXT NOT NULL, returned TEXT);
INSERT INTO books VALUES (1, 'Salt', 3), (2, 'Owls', 2), (3, 'Maps', 1), (4, 'Kites', 2), (5, 'Clay', 4);
INSERT INTO loans VALUES (1, '2024-03-01', NULL), (1, '2024-01-01', '2024-01-09'), (3, '2024-03-02', NULL),
    (4, '2024-02-01', '2024-02-03'), (5, '2024-03-05', NULL), (5, '2024-03-06', NULL), (5, '2024-03-06', NULL);
""")
database.execute("PRAGMA query_only = ON")
database.set_authorizer(
    lambda action, *_: sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK
)
found = database.execute(Path("/app/on_shelf.sql").read_text()).fetchall()
assert found == [("Kites", 2), ("Owls", 2), ("Salt", 2), ("Clay", 1)], found
