import json

with open("/app/gaps.json") as file:
    found = json.load(file)
assert found == {"attic": 50, "cellar": 80, "porch": 40}, found
