from pathlib import Path

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class Secrets(BaseSettings):
    """Each comes from its variable, or from the file of that name in `EVEX_SECRETS_DIR`; never from the config."""

    model_config = SettingsConfigDict(frozen=True, env_ignore_empty=True, case_sensitive=True)

    messaging_secret: SecretStr | None = Field(None, alias="EVEX_MESSAGING_SECRET")
    previous_secrets: SecretStr = Field(SecretStr(""), alias="EVEX_MESSAGING_PREVIOUS_SECRETS")
    host_token: SecretStr | None = Field(None, alias="EVEX_HOST_TOKEN")
    openhands_api_key: SecretStr | None = Field(None, alias="OPENHANDS_API_KEY")
    directory: Path | None = Field(None, alias="EVEX_SECRETS_DIR")
