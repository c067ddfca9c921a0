import json

with open("/app/weights.json") as file:
    found = json.load(file)
assert found == {
    "AL-100": 1750,
    "AM-135": 1750,
    "AN-142": 2000,
    "BL-170": 1700,
    "BM-156": 2950,
    "BN-114": 750,
    "BN-163": 3100,
    "CL-107": 1700,
    "CL-128": 300,
    "DK-177": 3400,
    "DM-121": 1100,
    "DM-149": 3800,
}, found
