"""Roles, and the principal on whose behalf a call runs."""

from typing import Literal

import msgspec

from colibri.core.entries import is_agent_match
from colibri.core.errors import Forbidden
from colibri.core.sanitize import truncate_name

Permission = Literal["read", "read_all", "write", "metrics", "operate"]
"""`read` covers the principal's own records, and `operate` requires direct store access."""

ROLE_PERMISSIONS: dict[str, frozenset[Permission]] = {
    "agent": frozenset({"read", "write"}),
    "collaborator": frozenset({"read", "read_all", "write"}),
    "auditor": frozenset({"read", "read_all", "metrics"}),
    "monitor": frozenset({"metrics"}),
}
ROLES = tuple(ROLE_PERMISSIONS)
DEFAULT_ROLE = "agent"

_DESCRIPTIONS: dict[Permission, str] = {
    "read": "read records",
    "read_all": "read other agents' records",
    "write": "write",
    "metrics": "read metrics",
}


class Principal(msgspec.Struct, frozen=True, gc=False):
    """The identity of a caller. A local caller has no role, and supplies its own `agent_id`."""

    agent_id: str = ""
    role: str | None = None
    token_id: str = ""

    @property
    def owner(self) -> str | None:
        """The agent whose records alone it may read, or None if it may read everything."""
        return None if self.has_permission("read_all") else self.agent_id

    def has_permission(self, permission: Permission) -> bool:
        return self.role is None or permission in ROLE_PERMISSIONS.get(self.role, ())

    def check_permission(self, permission: Permission) -> None:
        if not self.has_permission(permission):
            roles = [role for role in ROLES if permission in ROLE_PERMISSIONS[role]]
            raise Forbidden(
                f"A token with the role {self.role} cannot {_DESCRIPTIONS[permission]}; use one "
                f"with the role {' or '.join(roles)}."
                if roles
                else "No token can perform this operation; run the command where the store is."
            )

    def check_agent_id(self, agent_id: str) -> None:
        """Raise Forbidden unless this principal may write as `agent_id`."""
        if self.role and not is_agent_match(agent_id, self.agent_id):
            raise Forbidden(
                f"This token writes as {self.agent_id!r} or {self.agent_id + '/NAME'!r}, not as "
                f"{agent_id!r:.80}; omit agent_id."
            )

    def qualify_agent_id(self, name: str | None) -> str:
        """Return the `agent_id` for an event whose source identifies its agent as `name`."""
        if not name:
            return self.agent_id
        if not self.role or is_agent_match(name, self.agent_id):
            return name
        agent_id = truncate_name(f"{self.agent_id}/{name}")
        return agent_id if is_agent_match(agent_id, self.agent_id) else self.agent_id
