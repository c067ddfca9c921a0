# The local backend as an ordinary user, who has no cgroups.

. "$HERE/user.sh"

fetch() { command -v bwrap >/dev/null || fail "Install bubblewrap first."; }

start() { make_home; }
