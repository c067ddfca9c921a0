#!/bin/bash
set -euo pipefail
cat >prune.sh <<'SCRIPT'
#!/bin/bash
cd -- "$1" || exit 2
find . -maxdepth 1 -type f -name '*.bak' -printf '%T@ %p\0' | sort -znr | tail -zn "+$(($2 + 1))" |
    cut -zd' ' -f2- | xargs -0r rm --
SCRIPT
