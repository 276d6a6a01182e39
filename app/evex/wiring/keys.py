"""What is built from the secrets."""

from typing import TYPE_CHECKING

from evex.core.capabilities import Capabilities
from evex.core.errors import EvexError
from evex.missions.signed_files import SignedFiles
from evex.missions.tokens import Tokens
from evex.settings import CurrentSettings, Settings
from evex.system.files import own_secret

if TYPE_CHECKING:
    from evex.openhands.client import OpenHandsClient


def open_control(settings: CurrentSettings) -> tuple[SignedFiles, Tokens]:
    secrets = signing_secrets(settings())
    files = SignedFiles(settings().workspace_root / "control", secrets)
    return files, Tokens(Capabilities(secrets), files, settings)


def openhands_client(settings: Settings) -> "OpenHandsClient | None":
    if not settings.openhands.url:
        return None
    from evex.openhands.client import OpenHandsClient  # a laptop's daemon need not wait for its libraries

    key = settings.secrets.openhands_api_key
    return OpenHandsClient(settings.openhands.url, key.get_secret_value() if key else None)


def signing_secrets(settings: Settings) -> list[str]:
    """The secrets that verify, with the one that signs last."""
    secrets = settings.secrets
    if secrets.messaging_secret:
        current = secrets.messaging_secret.get_secret_value()
    elif settings.allowed_roots:
        current = own_secret(settings.state_dir / "messaging.key")
    else:
        raise EvexError(
            "SECRET_MISSING",
            "EVEX_MESSAGING_SECRET is not set. Set it to a long random string, such as `openssl rand -hex 32` prints.",
        )
    return [*secrets.previous_secrets.get_secret_value().replace(",", " ").split(), current]
