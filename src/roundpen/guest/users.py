"""Doing things as the agent's user where the guest is root."""

from __future__ import annotations

import errno
import os
import pwd


class User:
    """Inside `with user:` the guest has this user's rights, and what it starts has no others.

    The block must not await. The default is whoever the guest already is.
    """

    def __init__(self, spec: str | None = None) -> None:
        name, _, group = (spec or str(os.geteuid())).partition(":")
        try:
            entry = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
            self.name, self.uid, self.gid, self.home = entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir
        except KeyError:
            if not name.isdigit():
                raise OSError(errno.EINVAL, f"The sandbox has no user {name!r}") from None
            self.name, self.uid, self.gid, self.home = name, int(name), int(name), ""
        if group:
            self.gid = int(group) if group.isdigit() else _id_of_group(group)
        self.is_other = self.uid != os.geteuid()
        if self.is_other:
            self._groups = os.getgrouplist(self.name, self.gid)
            self._own = os.getgid(), os.getgroups()

    def __enter__(self) -> None:
        if not self.is_other:
            return
        try:
            os.setgroups(self._groups)
        except PermissionError:
            raise PermissionError(errno.EPERM, f"This sandbox cannot act as the user {self.name!r}") from None
        # The saved ids stay root's, which is the way back. An exec overwrites them.
        os.setresgid(self.gid, self.gid, -1)
        os.setresuid(self.uid, self.uid, -1)

    def __exit__(self, *exception: object) -> None:
        if self.is_other:
            gid, groups = self._own
            os.setresuid(0, 0, -1)
            os.setresgid(gid, gid, -1)
            os.setgroups(groups)


def _id_of_group(name: str) -> int:
    import grp

    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise OSError(errno.EINVAL, f"The sandbox has no group {name!r}") from None
