from rawproxy.llm.errors.failure import Code, Failure, Repair
from rawproxy.routing.repairs import MAX_REMEMBERED, MAX_REPAIRS, MAX_SUBJECTS, LearnedRepairs, Repairs

WEB = ("web", "openai", "m")
FIRST = Failure(Code.BAD_REQUEST, "first")


def limit(tokens, lasting=True):
    return Repair((("max_output", tokens),), lasting)


def test_a_repair_is_remembered_for_ten_minutes_once_it_has_worked_and_for_its_subject_alone():
    learned = LearnedRepairs()
    repairs = Repairs(learned)
    repairs.add(WEB, [limit(1)], FIRST)
    repairs.add(WEB, [limit(2, lasting=False)], FIRST)
    assert learned.recall(WEB, 0) == ()
    learned.remember(WEB, repairs.made(WEB), 100)
    assert (learned.recall(WEB, 699), learned.recall(WEB, 700)) == ((limit(1),), ())
    for other in ("batch", "openai", "m"), ("web", "azure", "m"), ("web", "openai", "n"):
        assert learned.recall(other, 101) == ()


def test_using_a_repair_does_not_renew_it():
    learned = LearnedRepairs()
    learned.remember(WEB, [limit(1)], 0)
    later = Repairs(learned)
    assert later.so_far(WEB, 500) == (limit(1),)
    learned.remember(WEB, later.made(WEB), 500)
    assert learned.recall(WEB, 601) == ()


def test_what_another_request_learns_meanwhile_is_still_new_to_this_one():
    learned = LearnedRepairs()
    repairs = Repairs(learned)
    assert repairs.so_far(WEB, 0) == ()
    learned.remember(WEB, [limit(1)], 0)
    assert repairs.so_far(WEB, 1) == () and repairs.may_try(WEB, limit(1))


def test_the_table_forgets_its_oldest():
    learned = LearnedRepairs()
    for number in range(MAX_SUBJECTS + 1):
        learned.remember(("web", "p", str(number)), [limit(1)], 0)
    assert [bool(learned.recall(("web", "p", model), 0)) for model in "01"] == [False, True]
    for number in range(99):
        learned.remember(WEB, [limit(number)], 0)
    assert learned.recall(WEB, 0) == tuple(map(limit, range(99 - MAX_REMEMBERED, 99)))


def test_repairs_are_few_and_never_repeat():
    repairs = Repairs(LearnedRepairs())
    for number in range(MAX_REPAIRS):
        assert repairs.may_try(WEB, limit(number))
        repairs.add(WEB, [limit(number)], FIRST)
        assert not repairs.may_try(WEB, limit(number))
    assert not repairs.may_try(WEB, limit(99))


def test_the_client_gets_the_first_refusal_unless_the_repair_got_past_it():
    repairs = Repairs(LearnedRepairs())
    repairs.add(WEB, [limit(1)], FIRST)
    assert repairs.for_client(WEB, Failure(Code.BAD_REQUEST, "second")) == FIRST
    assert repairs.for_client(WEB, Failure(Code.RATE_LIMIT, "wait")).message == "wait"
