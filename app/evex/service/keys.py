from evex.core.errors import EvexError
from evex.settings import Settings
from evex.system.files import own_secret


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
