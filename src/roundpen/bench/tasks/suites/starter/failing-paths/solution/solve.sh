#!/bin/bash
set -euo pipefail
zcat -f logs/* | awk '$5 >= 500 { sub(/[?"].*/, "", $4); count[$4]++ } END { for (path in count) print count[path], path }' |
    sort -k1,1nr -k2 | sed -n 1,3p >worst.txt
