import json
import re
import subprocess

import pytest

from tests.rigs import BIN
from tests.rigs.gateway import Gateway, Refused
from tests.rigs.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.real]

TOO_OLD = r"version 1\.55\.0.*Upgrade.*1\.56"


async def test_a_server_that_is_too_old_is_refused_until_it_is_upgraded(openhands, tmp_path):
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, openhands_url=proxy.url) as gateway:
        proxy.rewrite = lambda data: re.sub(rb'"version":"1\.\d\d\.\d"', b'"version":"1.55.0"', data)
        main = await gateway.main()
        with pytest.raises(Refused, match=f"OPENHANDS_TOO_OLD.*{TOO_OLD}"):
            await main.create("job")
        assert (await gateway.as_host("GET", "/readyz")).json()["error"]["code"] == "OPENHANDS_TOO_OLD"
        doctor = subprocess.run([BIN / "evex", "doctor", "--json"], env=gateway.env, capture_output=True, text=True)
        assert doctor.returncode == 1
        assert re.search(TOO_OLD, json.dumps(json.loads(doctor.stdout)))

        proxy.rewrite = bytes
        assert (await main.create("job"))["status"] == "started"
