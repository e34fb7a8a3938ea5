import pytest

from catto_jax import tasks


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("4", 3),
        ("**4.5** stars", 4),
        ("I give it 2 out of 5.", 1),
        ("On a scale of 1 to 5, it is a 3/5", 2),
        ("Five (very positive)", 4),
        ("This one gets two stars", 1),
        ("One cannot say", None),
        ("2 or 3", None),
        ("10", None),
        ("good", None),
    ],
)
def test_ratings(text, index):
    assert tasks.number_between(1, 5)(text) == index


def test_names():
    read = tasks.one_of(["bad", "good", "very good"])
    texts = ["Very good!", "It is GOOD.", "good and bad", "not bad", "goodness"]
    assert list(map(read, texts)) == [2, 1, None, None, None]
    assert read("It isn't that bad") is None
    assert list(map(tasks.one_of(["-1", "1", "A", "A+"]), ["-1", "1", "a+"])) == [0, 1, 3]
    with pytest.raises(ValueError, match="must differ"):
        tasks.one_of(["yes", "Yes!"])


def test_a_response_that_cannot_be_read_casts_no_vote_and_costs_the_most():
    task = tasks.Classification(prompt="", classes=["low", "mid", "high"], loss="l2")
    votes = task.vote(["low"], ["mid", "?", "Mid", "low"], {"a": "mid", "b": "?"})
    assert votes == ([[1, 2, 0]], [0], {"a": 1, "b": 4})


def test_the_commonest_answer_is_the_one_to_give_or_withhold():
    samples = ["Paris", "paris.", "Lyon", "I don't know", "I do not know", "I don't know", ""]
    single = {"right": "In Paris", "wrong": "Lyon", "shy": "I don't know."}
    votes = tasks.AnswerOrAbstain(prompt="", risk=0.75).vote(["Paris"], samples, single)
    assert votes == ([[4, 2]], [1], {"right": -1, "wrong": 3, "shy": 0})


def test_each_listed_item_is_a_decision():
    samples = ["Pets: a cat, dog and fish", "Sure, here:\n1. Dog 2. Car", "..."]
    votes = tasks.Sets(prompt="").vote(["cat", "dog", "bird"], samples, {"greedy": "dog, rock"})
    # The candidates are car, cat, dog, fish and rock.
    assert votes == ([[1, 1], [1, 1], [0, 2], [1, 1], [2, 0]], [0, 1, 1, 0, 0], {"greedy": 2})


@pytest.mark.parametrize("thought", ["<think>Answer: A, 2, bad</think>\n", "A, 2, bad</think>"])
def test_no_task_reads_a_thought(thought):
    assert tasks.letter_of(4)(f"{thought}C") == 2
    assert tasks.number_between(1, 5)(f"{thought}4") == 3
    assert tasks.one_of(["bad", "good"])(f"{thought}good") == 1
    own = tasks.Classification(prompt="", classes=["no", "yes"], read=lambda t: int(t == "yes"))
    assert own.vote(["yes"], [f"{thought}yes"], {}).counts == [[0, 1]]
    assert tasks.Sets(prompt="").vote(["cat"], [f"{thought}cat"], {}).labels == [1]
    assert tasks.AnswerOrAbstain(prompt="").vote(["cat"], [f"{thought}cat"], {}).labels == [1]
    assert not tasks.AnswerOrAbstain(prompt="").can_read("<think>A cat, or")


def test_a_rating_with_another_minus_sign():
    assert tasks.number_between(-2, 2)("−1") == 1
