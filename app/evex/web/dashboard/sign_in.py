"""Who may see the dashboard and act in it. No capability opens it."""

import secrets
import time
from uuid import UUID

from itsdangerous import BadSignature, Signer
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from evex.core.capabilities import signer
from evex.core.errors import EvexError
from evex.core.messages import digest
from evex.missions.authority import Authority
from evex.service.keys import signing_secrets
from evex.settings import Settings
from evex.web.guards import Refusal, bearer, is_host_token, prefix_of

LINK_SEC = 120
VISIT_SEC = 12 * 3600
CSRF_HEADER = "x-csrf-token"


class SignIn:
    def __init__(self, settings: Settings, authority: Authority) -> None:
        self._settings = settings
        self._authority = authority
        keys, token = signing_secrets(settings), settings.secrets.host_token
        # A new host token signs everyone out.
        epoch = digest(token and token.get_secret_value())
        self._cookies, self._proofs = signer(keys, f"cookie.{epoch}"), signer(keys, "csrf")
        self._cookie_name = f"evex-{self._proofs.get_signature('name').hex()[:8]}"  # two installs may share a host
        self._codes: dict[str, float] = {}

    def new_link(self, service_url: str) -> str:
        """It works once, and only briefly."""
        now = time.time()
        self._codes = {code: expires_at for code, expires_at in self._codes.items() if now < expires_at}
        self._codes[code := secrets.token_urlsafe(32)] = now + LINK_SEC
        admin_port = self._settings.server.admin_port
        return f"{f'http://127.0.0.1:{admin_port}' if admin_port else service_url}/sign-in?code={code}"

    def redeem(self, code: str) -> bool:
        return time.time() < self._codes.pop(code, 0)

    def welcome(self, request: Request) -> Response:
        """Browsers send a cookie to every port of a host, and agents write local servers too.

        So the cookie alone can only read. Acting takes a proof, which goes where only this origin's script can get it.
        """
        visit = f"{int(time.time()) + VISIT_SEC}-{secrets.token_hex(8)}"
        response = RedirectResponse(f"{prefix_of(request)}/#proof={self._proofs.get_signature(visit).decode()}", 303)
        secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        cookie = self._cookies.sign(visit).decode()
        response.set_cookie(self._cookie_name, cookie, VISIT_SEC, secure=secure, httponly=True, samesite="strict")
        return response

    async def farewell(self, visit: str, response: Response) -> None:
        """Every replica then refuses the cookie, wherever else it has gone."""
        await self._authority.revoke(_id_of(visit))
        response.delete_cookie(self._cookie_name)

    async def may_read(self, request: Request) -> bool:
        return is_host_token(self._settings, bearer(request)) or await self._visit(request) is not None

    async def require_reader(self, request: Request) -> None:
        if not await self.may_read(request):
            raise Refusal(401, EvexError("SIGN_IN_REQUIRED", "Send the host token, or run `evex dashboard`."))

    async def require_person(self, request: Request) -> str:
        """Their visit."""
        if (visit := await self._visit(request)) is None:
            raise Refusal(401, EvexError("SIGN_IN_REQUIRED", "You are signed out. Reload the page."))
        if not self._proofs.verify_signature(visit, request.headers.get(CSRF_HEADER, "")):
            raise Refusal(403, EvexError("CSRF_REFUSED", "This tab may only look. Sign in again to act."))
        return visit

    async def _visit(self, request: Request) -> str | None:
        visit = _unsigned(self._cookies, request.cookies.get(self._cookie_name, ""))
        if not visit or time.time() >= int(visit.partition("-")[0]):
            return None
        try:
            await self._authority.require_unrevoked(_id_of(visit))
        except EvexError:
            return None
        return visit


def _id_of(visit: str) -> str:
    return str(UUID(digest(visit)))


def _unsigned(cookies: Signer, cookie: str) -> str | None:
    try:
        return cookies.unsign(cookie).decode()
    except BadSignature:
        return None
