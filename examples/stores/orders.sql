CREATE TABLE orders AS
SELECT n AS id, n % 20 + 1 AS store, 20 + n * 37 % 101 + n % 20 AS amount FROM generate_series(1, 2000) AS n;
