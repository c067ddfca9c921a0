#!/bin/bash
# Usage: prune.sh FOLDER KEEP
# Of the files named *.bak directly in FOLDER, keep the KEEP most recently modified and delete the others.
# Touch nothing else. Exit with 0, also when there is nothing to delete, or with 2 if FOLDER is not a folder.
cd $1
for file in $(ls -tr | grep .bak | tail -n +$2); do
    rm $file
done
