"""`retry_first` repeats a target after a passing failure, before the next target has its try."""

import pytest

from rawproxy.llm.errors.failure import Code, Failure

ROUTE = "to: [p, q], retry_first: 2, retries: 0"


def providers_tried(router, failure):
    return "".join(each.target.provider.name for each in router.fail(router.request(), failure))


@pytest.mark.parametrize("code", [Code.OVERLOADED, Code.UPSTREAM_ERROR, Code.TRUNCATED, Code.TIMEOUT, Code.RATE_LIMIT])
def test_a_passing_failure_is_repeated_at_each_target(router_of, code):
    assert providers_tried(router_of(1, ROUTE), Failure(code, "")) == "pppqqq"


@pytest.mark.parametrize(
    ("failure", "tried"),
    [
        (Failure(Code.AUTH_FAILED, ""), "pq"),
        (Failure(Code.MODEL_NOT_FOUND, ""), "pq"),
        (Failure(Code.RATE_LIMIT, "", retry_after_s=30), "pq"),
        (Failure(Code.BAD_REQUEST, ""), "p"),
    ],
)
def test_what_a_short_wait_cannot_cure_is_not_repeated(router_of, failure, tried):
    assert providers_tried(router_of(1, ROUTE), failure) == tried


def test_the_repeat_waits_as_asked_and_keeps_its_replica(router_of):
    router = router_of(3, ROUTE)
    request = router.request()
    first = request.next(router.now)
    failure = Failure(Code.RATE_LIMIT, "", retry_after_s=1.5)
    first.failed(failure, router.now)
    request.failed(first, failure, router.now)
    assert request.next(router.now).seconds == 1.5
    assert request.next(router.now + 1.5).selection == first.selection


def test_an_outage_is_not_multiplied(router_of):
    router = router_of(1, "to: p, retry_first: 5, retries: 0")
    tries = sum(len(providers_tried(router, Failure(Code.OVERLOADED, ""))) for _ in range(100))
    assert tries <= 100 + 20 + 100 // 5
