import csv

with open("/app/revenue.csv", newline="") as file:
    found = [(row["region"], float(row["revenue"])) for row in csv.DictReader(file)]
assert found == [("north", 2410.38), ("west", 2279.23), ("south", 1923.62), ("east", 1849.77)], found
