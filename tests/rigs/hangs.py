"""Makes pytest-timeout end a hung async test, and a hung teardown after a failure, while the other tests go on."""

import signal

import pytest

_SETTINGS = pytest.StashKey()


class Hung(SystemExit):
    """An event loop logs any other exception from a signal handler, and keeps waiting."""


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    armed = yield
    report = signal.getsignal(signal.SIGALRM)

    def interrupt(number, frame):
        try:
            report(number, frame)
        except pytest.fail.Exception as timeout:
            raise Hung(timeout.msg) from None

    if callable(report):
        item.stash[_SETTINGS] = settings
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)  # again, if cancelling hangs too
    return armed


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if settings := item.stash.get(_SETTINGS, None):  # pytest-timeout stops its clock at the first failure
        item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
