"""`POST /actions/NAME`: a person's way in to the table of operations."""

from pydantic import RootModel
from starlette.requests import Request
from starlette.responses import Response

from evex.api.table import NOT_ALLOWED
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.operations import Call, Person
from evex.http.dashboard.sign_in import SignIn
from evex.http.guards import Refusal, read_model
from evex.wiring.service import Service

_MAX_BYTES = 2**16
_STATUSES = {NOT_ALLOWED: 404, "INVALID_ARGUMENTS": 400}


class Actions:
    def __init__(self, service: Service, sign_in: SignIn) -> None:
        self._operations = service.operations
        self._sign_in = sign_in

    async def perform(self, request: Request) -> Response:
        visit = await self._sign_in.require_person(request)
        response, name = Response(status_code=204), request.path_params["name"].replace("-", "_")
        if name == "sign_out":
            await self._sign_in.farewell(visit, response)
            return response
        arguments = await read_model(request, RootModel[Json], _MAX_BYTES)
        try:
            await self._operations.call(name, arguments.root, Call(caller=Person()))
        except EvexError as error:
            raise Refusal(_STATUSES.get(error.code, 409), error) from None
        return response
