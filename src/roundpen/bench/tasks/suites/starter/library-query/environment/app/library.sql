CREATE TABLE books (id INTEGER PRIMARY KEY, title TEXT NOT NULL, copies INTEGER NOT NULL);
CREATE TABLE loans (book_id INTEGER NOT NULL REFERENCES books, lent TEXT NOT NULL, returned TEXT);
INSERT INTO books VALUES (1, 'Tides', 2), (2, 'Mosses', 1), (3, 'Bridges', 3);
INSERT INTO loans VALUES (1, '2024-01-04', NULL), (2, '2024-01-09', NULL), (3, '2024-02-01', '2024-02-20');
