"""The messages that go down to a Child, with what it needs to know to act on them."""

from evex.core.messages import Message
from evex.core.missions import Child, Mission
from evex.core.model import Json
from evex.core.worktrees import Worktree

MISSION_KEY = "mission"

_WRITER = "Change only what the mission allows."
_READER = "Your role is read-only: change no file, commit or branch."
_DEPUTY = (
    "Change nothing yourself: hand the work out with create_child. Then end your turn; "
    "each Child's message will start a new one. Your Children may write only if you have allowed_mutations."
)
_REPORT = (
    "`environment` says what you have to work with. When you are done, call send_to_parent with a new message_key "
    "and a summary whose first line would do for a commit, and end your turn. "
    "If you need a decision, call request_user_decision and end your turn; the answer comes as RESUME_MISSION."
)


def mission_message(child: Child, mission: Mission) -> Message:
    conduct = _DEPUTY if child.role == "deputy" else _READER if child.read_only else _WRITER
    return child.message(
        "MISSION",
        MISSION_KEY,
        role=child.role,
        checkout_path=str(child.worktree.path),
        instructions=f"You are a Child agent. Carry out this mission in checkout_path. {conduct} {_REPORT}",
        mission=mission.model_dump(mode="json", exclude_defaults=True),
    )


def with_checkout(mission: Message, worktree: Worktree) -> Message:
    """In place of the checkout that was asked for, the one that was made."""
    checkout = {"branch": worktree.branch, "head_sha": worktree.base_sha}
    if not worktree.from_path:  # a path is the user's checkout, in which the Child has nothing to do
        checkout["repository"] = worktree.repository
    return mission.with_fields(mission=mission.fields["mission"] | {"checkout": checkout})


def resume_message(child: Child, key: str, context: Json) -> Message:
    instructions = f"Go on with your mission, without redoing what is done. The context widens nothing. {_REPORT}"
    return child.message("RESUME_MISSION", key, instructions=instructions, context=context)


def cancel_message(child: Child, key: str, reason: str | None) -> Message:
    instructions = "Stop now. Use no tool and undo nothing. Reply with the one word: stopped."
    return child.message("CANCEL_MISSION", key, instructions=instructions, reason=reason)
