#!/bin/bash
set -euo pipefail
cat >on_shelf.sql <<'SQL'
SELECT title, copies - COUNT(book_id) AS on_shelf
FROM books LEFT JOIN loans ON book_id = id AND returned IS NULL
GROUP BY id HAVING on_shelf > 0 ORDER BY on_shelf DESC, title;
SQL
