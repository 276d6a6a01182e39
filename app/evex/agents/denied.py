"""The files that the agents' own rules keep from them, for text that EVEX itself puts in a prompt. Blocks."""

from collections.abc import Callable
from pathlib import Path

from evex.agents import claude_config, codex_config, gemini_config
from evex.agents.instructions import text_of
from evex.agents.patterns import matcher
from evex.agents.place import Place


def denied_by_any_agent(place: Place) -> Callable[[Path], bool]:
    """A session can be handed to another agent, so the rules of all count."""
    tests = [claude_config.restrictions(place).denies, codex_config.read_config(place).denies]
    tests += [matcher(text_of(file).splitlines(), folder) for file, folder in gemini_config.ignore_files(place)]
    return lambda path: any(denies(path) for denies in tests)
