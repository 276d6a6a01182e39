"""What each role may do."""

from typing import Literal

Role = Literal["spec", "plan-author", "writer", "repair", "reviewer", "qa", "waiter", "deputy"]

WRITING_ROLES = frozenset({"spec", "plan-author", "writer", "repair"})
READ_ONLY_ROLES = frozenset({"reviewer", "qa", "waiter"})
RUNTIME_ROLES = frozenset({"qa", "repair"})

# An action is the name of a tool, but for the one that only a Stop hook holds.
MAIN_ACTIONS = frozenset({"create_child", "cancel_mission", "resume_mission", "list_children"})
CHILD_ACTIONS = frozenset({"send_to_parent", "request_user_decision", "publish_navigation_links"})
HOOK_ACTION = "completion_hook"


def actions_of(role: Role) -> frozenset[str]:
    return CHILD_ACTIONS | MAIN_ACTIONS if role == "deputy" else CHILD_ACTIONS
