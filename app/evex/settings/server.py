from pydantic import Field

from evex.settings.section import AbsolutePath, HttpUrl, Section


class Server(Section):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(3101, ge=0, le=65535)
    """The port to listen on; 0 picks a free one, as does a daemon that a shim started if this is unset."""
    url: HttpUrl | None = None
    """The address at which agents reach EVEX. By default, loopback at `port`."""
    admin_port: int | None = Field(None, ge=1, le=65535)
    """Moves `/capabilities` and the operator's routes to a port that a network policy can close to agents."""
    allowed_hosts: tuple[str, ...] = ()
    """Host names to answer to, besides loopback and the one in `url`."""
    socket: AbsolutePath | None = None
    """The Unix socket that the shim connects to. By default in `stateDir`; without the local path, none."""
    idle_exit_sec: float = Field(600, gt=0)
    """How long a daemon that a shim started stays up with no host and no work."""
