#!/bin/bash
chmod 700 /tests
python3 -I /tests/check.py && reward=1 || reward=0
echo "$reward" >/logs/verifier/reward.txt
