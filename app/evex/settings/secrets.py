from pathlib import Path

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class Secrets(BaseSettings):
    """Each comes from its variable, or from the file of that name in `EVEX_SECRETS_DIR`; never from the config."""

    model_config = SettingsConfigDict(frozen=True, env_ignore_empty=True, case_sensitive=True)

    messaging_secret: SecretStr | None = Field(None, alias="EVEX_MESSAGING_SECRET")
    previous_secrets: SecretStr = Field(SecretStr(""), alias="EVEX_MESSAGING_PREVIOUS_SECRETS")
    host_token: SecretStr | None = Field(None, alias="EVEX_HOST_TOKEN")
    openhands_api_key: SecretStr | None = Field(None, alias="OPENHANDS_API_KEY")
    directory: Path | None = Field(None, alias="EVEX_SECRETS_DIR")

    @field_validator("host_token", "openhands_api_key")
    @classmethod
    def _fits_a_header(cls, secret: SecretStr | None) -> SecretStr | None:
        """A blank one counts as unset: it would else match a request that has no token."""
        text = secret.get_secret_value().strip() if secret else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("it is sent in an HTTP header, so it must be one line of ASCII with no byte order mark")
        return SecretStr(text) if text else None
