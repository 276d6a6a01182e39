"""The models of the config."""

from evex.settings.root import CurrentSettings, Settings

__all__ = ["CurrentSettings", "Settings"]
