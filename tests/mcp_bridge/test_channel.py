"""The test plays the daemon here, to stop it at moments that a real one passes too quickly."""

import json
import socket

import pytest

from mcp_bridge import handshake
from mcp_bridge.channel import Channel
from mcp_bridge.framing import dump, notification
from mcp_bridge.link import Link


class Ends:
    def __init__(self):
        self.daemons = []
        self.delivered = []
        self.channel = Channel(self, lambda message, frame: self.delivered.append(json.loads(frame)))

    def connect(self):
        ours, theirs = socket.socketpair()
        self.daemons.append(theirs)
        return Link(ours)

    def host_sends(self, **message):
        self.channel.send(message, dump(message))

    def daemon_sends(self, **message):
        self.daemons[-1].sendall(dump(message) + b"\n")
        self.channel.receive()

    def daemon_reads(self):
        return [json.loads(line) for line in self.daemons[-1].recv(2**16, socket.MSG_DONTWAIT).splitlines()]


@pytest.fixture
def ends():
    ends = Ends()
    ends.host_sends(id=0, method="initialize")
    ends.daemon_sends(id=0, result={})
    ends.daemon_reads()
    ends.delivered.clear()
    return ends


def test_only_requests_that_were_not_begun_go_to_the_next_daemon(ends):
    for number in (1, 2, 3):
        ends.host_sends(id=number, method="tools/call")
    ends.host_sends(**notification("notifications/cancelled", requestId=3))
    ends.daemon_sends(**notification(handshake.CLOSING, begun=[1]))

    replay, initialized, resent = ends.daemon_reads()
    assert (replay["method"], initialized["method"], resent["id"]) == ("initialize", "notifications/initialized", 2)
    ends.daemon_sends(id=replay["id"], result={})
    [failed] = ends.delivered
    assert (failed["id"], failed["result"]["structuredContent"]["error"]["code"]) == (1, "DAEMON_LOST")


def test_a_request_that_could_not_be_written_is_sent_again_and_one_that_could_is_not(ends):
    ends.host_sends(id=1, method="tools/call")
    ends.daemons[0].close()
    ends.host_sends(id=2, method="tools/call")
    assert [message["id"] for message in ends.delivered] == [1]
    assert [message["id"] for message in ends.daemon_reads() if message["method"] == "tools/call"] == [2]


def test_a_late_answer_cannot_pass_for_the_answer_to_the_next_daemons_question(ends):
    ends.daemon_sends(id=1, method="elicitation/create")
    ends.daemons[0].close()
    ends.channel.receive()
    ends.host_sends(id=5, method="ping")
    ends.daemon_reads()
    ends.daemon_sends(id=1, method="elicitation/create")
    old, withdrawal, new = ends.delivered
    assert withdrawal["params"] == {"requestId": old["id"]}

    ends.host_sends(id=old["id"], result={"action": "accept"})
    ends.host_sends(id=new["id"], result={"action": "decline"})
    assert ends.daemon_reads() == [{"id": 1, "result": {"action": "decline"}}]
