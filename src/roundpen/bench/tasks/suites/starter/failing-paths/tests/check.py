from pathlib import Path

found = [line.split() for line in Path("/app/worst.txt").read_text().strip().splitlines()]
assert found == [["20", "/search"], ["11", "/pay"], ["10", "/cart"]], found
